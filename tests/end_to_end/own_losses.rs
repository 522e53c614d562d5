//! A loss and advantages from Python, and a teacher.

use crate::harness::{FIXTURES, Place, are_close, column, mean};

const SMALL: &str = "--deterministic --threads 1 --prompts-per-step 8 --steps 4";
const FUNCTIONS: &str = r#"
import os, torch

def grpo(logprobs, old_logprobs, advantages):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)

def whole(logprobs, old_logprobs, sampler_logprobs, reference_logprobs, advantages, sequence):
    assert sequence.dtype == torch.int64 and sequence[0] == 0
    gap = reference_logprobs - logprobs
    weight = (old_logprobs - sampler_logprobs).exp().clamp(max=2)
    return weight * grpo(logprobs, old_logprobs, advantages) + 0.5 * (gap.exp() - gap - 1)

def standardized(rewards, lengths):
    assert lengths.min() >= 1
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6)

def imitate(logprobs):
    return -logprobs

calls = 0
def fickle(logprobs, **others):
    global calls
    calls += 1
    loss, fault = grpo(logprobs, others["old_logprobs"], others["advantages"]), os.environ.get("FAULT")
    if calls < 3 or not fault:
        return loss
    return {"shape": loss.mean(), "nan": loss * torch.nan, "detached": loss.detach()}[fault]
"#;

#[test]
fn grpo_in_python_gives_the_built_in_weights() {
    let place = Place::with_clients();
    place.write("own.py", FUNCTIONS);
    for (name, common, built_in, own) in [
        // The correction and the KL that the function does not take are added around it.
        ("plain", "--learners 2 --set learner.epochs=2 --kl-beta 0.1", "", "--loss python:own.py:grpo"),
        (
            "whole",
            "--single-node --staleness 2",
            "--tis token-tis --kl-beta 0.5",
            "--loss python:own.py:whole --advantage python:own.py:standardized",
        ),
    ] {
        place.run(&format!("{SMALL} {common} {built_in} --out {name}")).ok();
        place.run(&format!("{SMALL} {common} {own} --out own-{name}")).ok();
        let [theirs, ours] = [name, &format!("own-{name}")].map(|run| place.metrics(run));
        for field in ["loss", "grad_norm"] {
            let (theirs, ours) = (column(&theirs, field), column(&ours, field));
            assert!(are_close(&theirs, &ours, 1e-4), "{name}: {theirs:?} {ours:?}");
        }
        assert!(place.distance(name, &format!("own-{name}")) < 1e-5, "{name}");
    }
    let skips = |name: &str| {
        let plan = place.run(&format!("--loss python:own.py:{name} --dry-run --json")).json();
        plan["config"]["learner"]["skip_zero_advantage"].as_bool().unwrap()
    };
    assert!(skips("grpo") && !skips("imitate"));
}

#[test]
fn a_loss_that_fails_names_the_cause_and_leaves_a_run_that_resumes() {
    let place = Place::with_clients();
    place.write("own.py", FUNCTIONS);
    let flags = format!("{SMALL} --single-node --checkpoint-every 1 --loss python:own.py:fickle");
    for (fault, expected) in [
        ("shape", "must return a number for each token"),
        ("nan", "returned NaN or infinity"),
        ("detached", "does not depend on `logprobs`"),
        ("other", "KeyError: 'other' ("),
    ] {
        let ended = place.start_with(&format!("{flags} --out {fault}"), &[("FAULT", fault)]).wait();
        assert!(ended.code == Some(1) && ended.stderr.lines().last().unwrap().contains(expected), "{}", ended.stderr);
        assert!(ended.stderr.contains("Traceback") && place.metrics(fault).len() == 2, "{}", ended.stderr);
    }
    assert!(place.run("--resume --out nan").ok().stderr.contains("resuming after step 2"));
    place.refuses("--loss python:own.py:standardized", "it takes `rewards`, which is none of logprobs");
}

#[test]
fn a_teacher_alone_brings_an_untrained_model_most_of_the_way_to_it() {
    let place = Place::new();
    place.run("sft --single-node --threads 1 --steps 250 --lr 1e-3 --out teacher").ok();
    let score = |model: &str| {
        let result = place.run(&format!("eval --model {model} --threads 1 --samples 4 --json")).json();
        result["tasks"][0]["mean"]["mean"].as_f64().unwrap_or_else(|| panic!("{result}"))
    };
    // These rows have no answers.
    let rows = (0..2000).map(|n| format!("{{\"prompt\": \"{}+{}=\"}}\n", n * 37 % 100, n / 20));
    place.write("prompts.jsonl", rows.collect::<String>());
    let flags = "--single-node --threads 1 --data prompts.jsonl --group-size 2 --prompts-per-step 64 --steps 300";
    let stderr = place.run(&format!("{flags} --teacher teacher/model --out student")).ok().stderr;
    let [start, student, teacher] = ["tiny", "student/model", "teacher/model"].map(score);
    assert!(teacher > start + 0.2 && student - start > 0.5 * (teacher - start), "{start} {student} {teacher}");
    let kl = column(&place.metrics("student"), "teacher_kl");
    assert!(mean(&kl[280..]) < 0.5 * mean(&kl[..20]) && !stderr.contains("warning"), "{stderr}");
}

#[test]
fn a_teacher_with_other_tokens_or_another_stop_token_is_refused() {
    let place = Place::new();
    place.refuses("--teacher tiny-calculator", "has another tokenizer");
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        place.write(&format!("chat/{name}"), std::fs::read(format!("{FIXTURES}/../../model/tiny/{name}")).unwrap());
    }
    place.run("--teacher chat --dry-run").ok();
    place.write("chat/generation_config.json", r#"{"eos_token_id": 5}"#);
    place.refuses("--teacher chat", "add 5 to `eos_token_id`");
}
