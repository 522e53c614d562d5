use std::collections::HashMap;

use serde_json::Value;
use tch::{Kind, Tensor};

use crate::harness::{FIXTURES, Place, column, mean};

#[test]
fn eval_s_figures_follow_from_its_completions_and_compare_matches_a_plain_calculation() {
    let place = Place::new();
    place.run("--single-node --threads 1 --steps 100 --out run").ok();
    let flags = "--base tiny --off-task reversal --samples 4 --completions all.jsonl --json";
    let (result, all) = (place.run(&format!("eval --model run/model {flags}")).json(), place.rows("all.jsonl"));
    let own = |greedy: bool| {
        column(
            &all.iter().filter(|row| row["task"] == "addition" && row["greedy"] == greedy).cloned().collect::<Vec<_>>(),
            "reward",
        )
    };
    let (sums, sampled, figure) = (&result["tasks"][0], own(false), |value: &Value| value["mean"].as_f64().unwrap());
    let any: Vec<f64> = sampled.chunks(4).map(|group| group.contains(&1.0).into()).collect();
    for (ours, expected) in
        [(&sums["greedy"], mean(&own(true))), (&sums["mean"], mean(&sampled)), (&sums["pass_at"]["4"], mean(&any))]
    {
        assert!(
            (figure(ours) - expected).abs() < 1e-9 && ours["low"].as_f64() < Some(expected),
            "{ours} against {expected}"
        );
    }
    assert!((figure(&sums["change"]["mean"]) - figure(&sums["mean"]) + figure(&sums["base"]["mean"])).abs() < 1e-9);
    assert!(sums["change"]["mean"]["low"].as_f64() > Some(0.0) && sums["kl"]["low"].as_f64() > Some(0.0), "{sums}");
    assert!(result["tasks"][1]["on_task"] == false && figure(&result["tasks"][1]["greedy"]) < 0.05);

    let same = &place.run("eval --base tiny --top-k 1 --rows 100 --json").json()["tasks"][0];
    assert!(figure(&same["kl"]) == 0.0 && figure(&same["mean"]) == figure(&same["greedy"]), "{same}");

    let flat = |path: std::path::PathBuf| {
        let tensors: HashMap<_, _> = Tensor::read_safetensors(path).unwrap().into_iter().collect();
        let mut names: Vec<_> = tensors.keys().filter(|name| name.starts_with("model.layers.1.")).collect();
        names.sort();
        Tensor::cat(&names.iter().map(|name| tensors[*name].view(-1)).collect::<Vec<_>>(), 0)
            .to_kind(Kind::BFloat16)
            .to_kind(Kind::Double)
    };
    let (a, b) = (
        flat(format!("{FIXTURES}/../../model/tiny/model.safetensors").into()),
        flat(place.path("run/model/model.safetensors")),
    );
    let layer = &place.run("compare tiny run/model --json").json()["layers"][2];
    assert_eq!(
        layer["unchanged"],
        (&a - &b).abs().le_tensor(&(a.abs().maximum(&b.abs()) * 1e-3)).sum(Kind::Int64).int64_value(&[])
    );
    assert!(
        (layer["relative_update"].as_f64().unwrap() - ((&a - &b).norm() / a.norm()).double_value(&[])).abs() < 1e-12
    );
    place.refuses("compare tiny FIXTURES/pytorch/qwen2", "compare a model with its own base");
}

#[test]
fn an_evaluation_that_loses_samples_claims_only_what_it_scored() {
    let place = Place::with_python();
    place
        .write("held.jsonl", String::from_iter((0..4).map(|n| format!("{{\"prompt\": \"{n}=\", \"answer\": {n}}}\n"))));
    // Half of the held-out rows are solved. The others fail at step 2, and all do at step 4.
    let reward = "def judge(completions, answer, trainer_state, **_):
    step, row = trainer_state.global_step, int(answer[0])
    if len(completions) == 1 and (step == 4 or step == 2 and row >= 2):
        raise ConnectionError('no judge')
    return [-float(row >= 2)] * len(completions)";
    place.write("judge.py", reward);
    let flags = "--single-node --threads 1 --prompts-per-step 2 --steps 4 --reward python:judge.py:judge --json";
    let ended =
        place.run(&format!("{flags} --set eval.data=held.jsonl --set eval.every=1 --set eval.patience=3 --out run"));
    for step in [2, 4] {
        assert!(ended.stderr.contains(&format!("step {step}: the held-out evaluation lost")), "{}", ended.stderr);
    }
    let summary = ended.json();
    assert!(summary["best_step"] == 0 && summary["steps"] == 4 && summary["held_out_reward"].is_null(), "{summary}");
    let partial = &place.rows("run/eval.jsonl")[2];
    let found = ["prompts", "lost_samples", "reward", "reward_floor"].map(|name| partial[name].as_f64().unwrap());
    assert_eq!(found, [2.0, 2.0, 0.0, -0.5]);
}
