//! Sharded parameters and an offloaded optimizer through whole runs, and servers that relay weights.

use nix::sys::signal::Signal;

use crate::harness::{Place, are_close, column, mean, signal};

const SHARDED: &str = "--set learner.shard=parameters";

#[test]
fn a_sharded_run_repeats_resumes_under_any_layout_and_exports_what_an_unsharded_one_does() {
    let place = Place::new();
    let common = "--deterministic --prompts-per-step 6 --set learner.micro_batch_tokens=100 --checkpoint-every 2";
    let loss = |run: &str| column(&place.metrics(run), "loss");
    place.run(&format!("{common} --steps 6 --out whole")).ok();
    let stderr = place.run(&format!("{common} --steps 6 --learners 3 {SHARDED} --out sharded")).ok().stderr;
    assert!(stderr.contains("learner.shard=parameters"), "{stderr}");
    place.run(&format!("{common} --steps 6 --learners 3 --rollouts 2 {SHARDED} --out again")).ok();
    assert!(place.read("sharded/model/model.safetensors") == place.read("again/model/model.safetensors"));

    place.run(&format!("{common} --steps 2 --learners 2 --out mixed")).ok();
    place
        .run(&format!("--resume --steps 4 --learners 4 {SHARDED} --set learner.offload_optimizer=true --out mixed"))
        .ok();
    place.run("--resume --steps 6 --single-node --threads 1 --out mixed").ok();
    for run in ["sharded", "mixed"] {
        assert!(are_close(&loss(run), &loss("whole"), 1e-4), "{run}");
        assert!(place.distance("whole", run) < 1e-4, "{run}");
    }
}

#[test]
fn a_sharded_base_and_a_sharded_reward_model_are_exported_whole() {
    let place = Place::new();
    place.write(
        "pairs.jsonl",
        (0..5)
            .map(|a| format!("{{\"prompt\": \"{a}+1=\", \"chosen\": \"{}\", \"rejected\": \"77\"}}\n", a + 1))
            .collect::<String>(),
    );
    let [whole, sharded] = [("whole", ""), ("sharded", SHARDED)].map(|(run, flag)| {
        place.run(&format!("reward-model --data pairs.jsonl --learners 2 --steps 3 {flag} --out {run}")).ok();
        place
            .run(&format!("--deterministic --lora-rank 2 --kl-beta 0.1 --learners 2 --steps 2 {flag} --out lora-{run}"))
            .ok();
        place.write("scored.jsonl", r#"{"prompt": "3+1=", "completion": "4"}"#);
        place.run(&format!("score --data scored.jsonl --reward model:{run}/model --json")).lines()[0]["reward"]
            .as_f64()
            .unwrap()
    });
    assert!(whole != 0.0 && (whole - sharded).abs() < 1e-4, "{whole} {sharded}");
    assert!(place.read("lora-whole/model/model.safetensors") == place.read("lora-sharded/model/model.safetensors"));
}

#[test]
fn servers_that_relay_spare_learner_0_and_survive_the_loss_of_their_upstream() {
    let place = Place::new();
    let common = "--deterministic --rollouts 4 --staleness 0 --steps 30 --prompts-per-step 8";
    place.run(&format!("{common} --out direct")).ok();
    let mut run = place.start(&format!("{common} --set rollout.relay_fanout=1 --out relayed"));
    run.reach("relayed", 20);
    let log = |rank: &usize| place.text(&format!("relayed/logs/rollout-{rank}.log"));
    let first = (0..4).find(|rank| log(rank).contains("from the learner")).unwrap();
    signal(place.workers("relayed", "rollout")[first], Signal::SIGKILL);
    run.wait().ok();
    assert!(place.read("direct/model/model.safetensors") == place.read("relayed/model/model.safetensors"));
    // Each step changes every fp32 weight, so a transfer is the whole model: 84,288 weights.
    let copies = mean(&column(&place.metrics("relayed"), "sync_bytes")[10..20]) / (4.0 * 84_288.0);
    assert!((0.9..2.0).contains(&copies), "{copies}");
}
