//! Exports of kept steps, the best checkpoint, early stopping, and `--from`.

use serde_json::{Value, json};

use crate::harness::{Place, column};

const SMALL: &str = "--deterministic --threads 1 --prompts-per-step 4";

fn kept(place: &Place, run: &str) -> Vec<u64> {
    let names = place.path(&format!("{run}/checkpoints")).read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let mut steps = Vec::from_iter(names.map(|name| name.to_str().unwrap()["step-".len()..].parse().unwrap()));
    steps.sort_unstable();
    steps
}

#[test]
fn an_exported_step_is_the_model_of_a_run_that_ended_there() {
    let place = Place::new();
    place.write("pairs.jsonl", r#"{"prompt": "1+1=", "chosen": "2", "rejected": "77"}"#);
    for (name, flags, files) in [
        ("full", "--learners 2 --precision bf16 --algo ppo", &["model.safetensors", "config.json"][..]),
        ("lora", "--single-node --lora-rank 2 --set lora.targets=v_proj,up_proj", &["model.safetensors"]),
        ("scorer", "--single-node --algo reward-model --data pairs.jsonl", &["model.safetensors", "config.json"]),
    ] {
        place.run(&format!("{SMALL} {flags} --steps 4 --checkpoint-every 2 --set eval.every=0 --out {name}-long")).ok();
        place.run(&format!("{SMALL} {flags} --steps 2 --out {name}-short")).ok();
        assert_eq!(place.run(&format!("export {name}-long --step 2 --out {name} --json")).json()["step"], 2);
        for file in files {
            assert!(
                place.read(&format!("{name}/{file}")) == place.read(&format!("{name}-short/model/{file}")),
                "{name}"
            );
        }
    }
    let adapter: Value = serde_json::from_slice(&place.read("lora/adapter/adapter_config.json")).unwrap();
    assert_eq!(adapter["target_modules"], json!(["v_proj", "up_proj"]));
    place.refuses("export full-long --step 3 --out other", "it has [2, 4]");
    place.refuses("export full-long --step best --out other", "no held-out score");
    place.refuses("export full-long --out full", "is not empty");
    place.refuses("--lora-rank 2 --set lora.targets=query", "names `query`, and this model has");
}

#[test]
fn the_best_step_is_kept_and_a_run_stops_when_none_is_better() {
    let place = Place::with_python();
    // The held-out reward peaks at step 6.
    let reward = "def peak(completions, trainer_state, **_):
    return [-abs(trainer_state.global_step - 6)] * len(completions)";
    place.write("peak.py", reward);
    let common = "--prompts-per-step 4 --reward python:peak.py:peak --set eval.every=2 --set eval.prompts=4";
    place.run(&format!("{common} --single-node --steps 20 --checkpoint-every 5 --out long")).ok();
    assert_eq!(kept(&place, "long"), [6, 15, 20]);
    let best = place.run("export long --step best --out best --json").json();
    assert_eq!((&best["step"], &best["held_out_reward"]), (&json!(6), &json!(0.0)));

    let early =
        place.run(&format!("{common} --rollouts 2 --staleness 3 --set eval.patience=2 --out early --json")).json();
    assert_eq!([&early["steps"], &early["best_step"], &early["stopped_early"]], [&json!(10), &json!(6), &json!(true)]);
    assert_eq!(early["held_out_reward"], -4.0);
    assert_eq!(place.run("--resume --out early --json").json()["steps"], 10);
    assert_eq!(place.run("--resume --set eval.patience=3 --out early --json").json()["steps"], 12);
}

#[test]
fn a_branch_with_nothing_changed_equals_its_parent_and_any_other_says_what_differs() {
    let place = Place::new();
    let flags = "--staleness 2 --kl-beta 0.1 --steps 8 --checkpoint-every 4 --set curriculum.rest_passes=1";
    place.run(&format!("{SMALL} {flags} --learners 2 --out parent")).ok();
    let files = ["config.toml", "metrics.jsonl", "checkpoints/step-00000004/state.json"];
    let before = files.map(|file| place.read(&format!("parent/{file}")));
    place.run("--from parent:4 --out same").ok();
    assert!(place.read("same/model/model.safetensors") == place.read("parent/model/model.safetensors"));
    assert_eq!(column(&place.metrics("same"), "step"), [5.0, 6.0, 7.0, 8.0]);

    // A wider bound would ask for versions that the parent no longer had.
    let changed = "--from parent:4 --single-node --lr 1e-5 --staleness 4 --prompts-per-step 6 --algo ppo --out other";
    place.run(changed).ok();
    assert_eq!(column(&place.metrics("other"), "lr"), [1e-5; 4]);
    assert_eq!(column(&place.metrics("other"), "lag_max"), [2.0, 3.0, 4.0, 4.0]);
    let record: Value = serde_json::from_slice(&place.read("other/parent.json")).unwrap();
    assert_eq!((&record["step"], &record["changed"]["lr"]), (&json!(4), &json!({"from": 3e-4, "to": 1e-5})));
    place.run(&format!("{changed} --resume --steps 9")).ok();

    let rows = place.run("sweep --from parent:4 --single-node --grid staleness=0,2 --out sweep --json").json();
    assert!(rows[0]["start_reward"].is_f64() && rows[0]["start_reward"] == rows[1]["start_reward"], "{rows}");
    assert!(rows[0]["lag_max"] == 0 && rows[1]["lag_max"] == 2 && rows[1]["held_out_reward"].is_f64(), "{rows}");
    assert_eq!(files.map(|file| place.read(&format!("parent/{file}"))), before);
    assert_eq!(
        place.run("sweep --from parent --single-node --grid staleness=0,2 --out sweep --resume --json").json(),
        rows
    );
    let planned = |flags: &str| place.run(&format!("--from parent:4 {flags} --dry-run --json")).json()["config"].take();
    assert_eq!(planned("--passes 0.01 --prompts-per-step 19")["steps"], 4 + 5);
    assert_eq!(planned("--set eval.data=reversal")["eval"]["every"], 50);
    place.refuses("--from parent:4 --algo ppo --set critic.warmup_steps=2", "add 4 to it");
    place.run("--from parent:4 --checkpoint-every 0 --out unsaved").ok();
    place.refuses("export unsaved --out stale", "kept no checkpoint of its last step");

    place.refuses("--from parent --lr 1e-5", "give `--steps` above 8");
    place.refuses("--from parent:4 --lora-rank 2", "`lora_rank` was 0");
    place.refuses("--from parent:4 --model same/model", "is not the model that the parent began with");
    place.refuses("eval --from parent", "launch export");
    std::fs::remove_dir_all(place.path("parent")).unwrap();
    place.run("--resume --steps 10 --out other").ok();
}

#[test]
fn adapters_on_some_of_the_fused_projections_compute_what_their_merged_model_does() {
    let place = Place::new();
    let common = "--single-node --threads 1 --set eval.every=9 --set eval.temperature=1";
    place.run(&format!("{common} --lora-rank 2 --set lora.targets=v_proj,up_proj --lr 3e-3 --steps 4 --out run")).ok();
    place.run(&format!("{common} --model run/model --steps 1 --out merged")).ok();
    let [adapted, merged] = ["run", "merged"].map(|run| place.rows(&format!("{run}/eval.jsonl")));
    let figures = |evaluation: &Value| [evaluation["reward"].clone(), evaluation["length"].clone()];
    assert_ne!(figures(&adapted[0]), figures(&adapted[1]));
    assert_eq!(figures(&adapted[1]), figures(&merged[0]));
}

#[test]
fn a_branch_goes_on_at_its_parent_s_place_in_the_rows_or_at_the_start_of_new_ones() {
    let place = Place::new();
    let rows = |numbers: std::ops::Range<u32>| {
        numbers.map(|n| format!("{}\n", json!({"prompt": format!("{n}+1="), "answer": n + 1})))
    };
    place.write("old.jsonl", String::from_iter(rows(10..40)));
    place.write("new.jsonl", String::from_iter(rows(50..62)));
    let prompts = |runs: &[&str]| {
        let samples = runs.iter().flat_map(|run| place.rows(&format!("{run}/samples.jsonl"))).step_by(8);
        let mut numbers = Vec::from_iter(samples.map(|sample| sample["prompt"].as_str().unwrap().replace("<bos>", "")));
        numbers.sort();
        numbers
    };
    let each_once = |numbers: std::ops::Range<u32>| Vec::from_iter(numbers.map(|n| format!("{n}+1=")));
    let batch = |size: usize| format!("--prompts-per-step {size} --set learner.logged_samples={}", 8 * size);
    place.run(&format!("--single-node --threads 1 --data old.jsonl {} --steps 3 --out a", batch(2))).ok();
    place.run(&format!("--from a {} --reward exact --steps 4 --out b", batch(5))).ok();
    place.run("--resume --steps 6 --out b").ok();
    place.run(&format!("--from b {} --steps 9 --out c", batch(3))).ok();
    assert_eq!(prompts(&["a", "b", "c"]), each_once(10..40));
    place.run("--from a --data new.jsonl --passes 1 --out d").ok();
    assert_eq!(prompts(&["d"]), each_once(50..62));

    place.refuses("--from c --steps 10 --set eval.every=1 --set eval.prompts=2", "has trained on");
    place.run("--from c --steps 10 --set eval.data=new.jsonl --dry-run").ok();
    place.refuses("--from d --passes 1 --set eval.data=old.jsonl", "a has trained on 6 of the 30");

    place.write("old.jsonl", String::from_iter(rows(10..50)));
    place.run("--from a --max-new-tokens 2 --passes 1 --out e").ok();
    assert_eq!(prompts(&["e"]), each_once(10..50));
}

#[test]
fn a_parent_that_is_still_going_keeps_the_checkpoint_that_a_branch_has_chosen() {
    let place = Place::with_python();
    let mut parent =
        place.start("--single-node --threads 1 --prompts-per-step 2 --steps 1000000 --checkpoint-every 1 --out parent");
    parent.reach("parent", 3);
    // It is loaded after the checkpoint was chosen, and waits until the parent has saved ten more.
    let reward = "import os, time
count = lambda: len(open('parent/metrics.jsonl').readlines())
first = count()
while not os.path.exists('branch') and count() < first + 10:
    time.sleep(0.01)
def f(completions): return [len(text) for text in completions]";
    place.write("slow.py", reward);
    place.run("--from parent --reward python:slow.py:f --passes 0.0001 --out branch").ok();
    parent.reach("parent", place.metrics("parent").len() + 5);
    assert!(!place.path(&format!("parent/checkpoints/step-{:08}", kept(&place, "branch")[0])).exists());
}
