//! A quantized base under LoRA, and a quantized sampler, through whole runs.

use crate::harness::{Place, column};

const EXACT: &str = "--staleness 0 --steps 4 --lr 0.01 --threads 1 --precision fp32";

fn gaps(place: &Place, run: &str) -> Vec<f64> {
    column(&place.metrics(run), "logprob_gap_mean")
}

#[test]
fn sampler_and_learner_see_one_rounded_base_and_the_export_is_what_they_trained() {
    let place = Place::new();
    let greedy = |model: &str, flags: &str| {
        let rows = place.run(&format!("generate --model {model} --data rows.jsonl --temperature 0 --json {flags}"));
        rows.lines()[0]["logprobs"][0].as_f64().unwrap()
    };
    place.write("rows.jsonl", r#"{"prompt": "47+38="}"#);
    for bits in ["int8", "int4"] {
        let lora = format!("{EXACT} --lora-rank 4 --base-precision {bits}");
        for (name, layout) in [("one", "--single-node"), ("many", "--learners 2 --gpus-per-rollout 2")] {
            let run = format!("{bits}-{name}");
            place.run(&format!("{lora} {layout} --out {run}")).ok();
            assert!(gaps(&place, &run).iter().all(|gap| *gap < 2e-3), "{run}: {:?}", gaps(&place, &run));
        }
        // Adapters that have not moved leave the rounded base.
        place.run(&format!("{lora} --lr 0 --single-node --out {bits}")).ok();
        let rounded = greedy("tiny", &format!("--base-precision {bits}"));
        assert!((greedy(&format!("{bits}/model"), "") - rounded).abs() < 2e-3 && rounded != greedy("tiny", ""));
    }
    place.refuses("--base-precision int4 --out full", "--lora-rank");
}

#[test]
fn an_int8_sampler_follows_each_version_at_a_small_distance() {
    let place = Place::new();
    for (run, layout) in [("one", "--single-node"), ("many", "--gpus-per-rollout 2")] {
        place.run(&format!("{EXACT} --lr 0.001 --set rollout.precision=int8 {layout} --out {run}")).ok();
        assert!(gaps(&place, run).iter().all(|gap| (1e-4..0.03).contains(gap)), "{run}: {:?}", gaps(&place, run));
    }
    place.refuses("--device cpu --set rollout.precision=fp8 --out fp8", "use `int8`");
}
