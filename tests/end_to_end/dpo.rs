//! `launch dpo`, against three steps of TRL's `DPOTrainer`.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tch::{Kind, Tensor};

use crate::harness::{FIXTURES, Place, are_close, column};

const DPO: &str = "dpo --model FIXTURES/pytorch/qwen2 --data rows.jsonl --threads 1";
const AS_TRL: &str = "--beta 0.3 --prompts-per-step 4 --lr 0.05 --set optimizer.eps=1 --set eval.every=0";

fn with_rows(rows: impl IntoIterator<Item = Value>) -> Place {
    let place = Place::new();
    place.write("rows.jsonl", String::from_iter(rows.into_iter().map(|row| format!("{row}\n"))));
    place
}

#[test]
fn losses_gradients_and_weights_are_trl_s_in_each_layout_on_sharded_learners_and_over_a_resume() {
    let all: Value = serde_json::from_slice(&std::fs::read(format!("{FIXTURES}/pytorch/dpo.json")).unwrap()).unwrap();
    let sharded = "--learners 3 --set learner.shard=parameters --set learner.micro_batch_tokens=8";
    for (layout, steps, flags) in [("text", 3, ""), ("chat", 3, sharded), ("whole", 2, "")] {
        let expected = &all[layout];
        let place = with_rows(expected["rows"].as_array().unwrap().clone());
        place.run(&format!("{DPO} {AS_TRL} --steps {steps} {flags} --out run")).ok();
        if steps < 3 {
            place.run("dpo --resume --steps 3 --out run").ok();
        }
        for name in ["loss", "grad_norm"] {
            let ours = column(&place.metrics("run"), name);
            let theirs: Vec<f64> = serde_json::from_value(expected[name].clone()).unwrap();
            assert!(are_close(&ours, &theirs, 1e-4 * theirs[0]), "{layout}: {name} is {ours:?}, not {theirs:?}");
        }
        let [before, after] = [format!("{FIXTURES}/pytorch/qwen2").into(), place.path("run/model")]
            .map(|model| BTreeMap::from_iter(Tensor::read_safetensors(model.join("model.safetensors")).unwrap()));
        for (name, digest) in expected["changes"].as_object().unwrap() {
            let change = (after[name].to_kind(Kind::Double) - &before[name]).view(-1);
            let wave = Tensor::arange(change.size()[0], tch::kind::DOUBLE_CPU).cos();
            let ours = [change.norm(), change.dot(&wave)].map(|own| own.double_value(&[]));
            let theirs: Vec<f64> = serde_json::from_value(digest.clone()).unwrap();
            assert!(
                are_close(&ours, &theirs, 1e-3 * theirs[0] + 2e-6),
                "{layout}: {name} has {ours:?}, not {theirs:?}"
            );
        }
    }
}

#[test]
fn adapters_learn_a_preference_that_holds_for_held_out_prompts() {
    let place = with_rows((0..60).map(|n| json!({"prompt": format!("{n}?"), "chosen": " yes", "rejected": " no"})));
    place
        .run(&format!("{DPO} --lora-rank 4 --lr 3e-3 --steps 10 --prompts-per-step 8 --set eval.every=10 --out run"))
        .ok();
    let metrics = place.metrics("run");
    // The policy starts as its reference.
    assert!(are_close(&column(&metrics[..1], "loss"), &[2f64.ln()], 1e-6), "{metrics:?}");
    assert!(metrics[9]["accuracy"] == 1.0 && metrics[9]["held_out_loss"].as_f64().unwrap() < 0.5, "{metrics:?}");
    assert!(place.path("run/adapter/adapter_config.json").exists());
    let whole = |answer: &str| json!([{"role": "user", "content": "Well?"}, {"role": "assistant", "content": answer}]);
    for (file, start) in [("seen.jsonl", "I say"), ("held.jsonl", "We say")] {
        place.write(
            file,
            json!({"chosen": whole(&format!("{start} yes")), "rejected": whole(&format!("{start} no"))}).to_string(),
        );
    }
    let leaky = "dpo --model FIXTURES/pytorch/qwen2 --data seen.jsonl --set eval.data=held.jsonl --dry-run";
    place.refuses(leaky, "repeat a held-out prompt");
    place.refuses(&format!("{DPO} --beta 0 --dry-run"), "`beta` of 0");
    place.refuses("--beta 0.1 --dry-run", "`--kl-beta`");
}
