//! Sharded parameters and an offloaded optimizer through whole runs, servers that relay weights, and the plan for GPUs that are not here.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{Place, column, mean, signal};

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
        assert!(loss(run).iter().zip(loss("whole")).all(|(a, b)| (a - b).abs() < 1e-4), "{run}");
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
fn a_plan_needs_only_a_config_and_finds_the_smallest_layout() {
    let place = Place::new();
    for (name, [hidden, inner, layers, heads, kv_heads]) in
        [("7b", [3584, 18_944, 28, 28, 4]), ("32b", [5120, 27_648, 64, 40, 8])]
    {
        let config = json!({
            "model_type": "qwen2", "vocab_size": 152_064, "hidden_size": hidden, "intermediate_size": inner,
            "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        });
        place.write(&format!("{name}/config.json"), config.to_string());
    }
    let plan = |flags: &str| place.run(&format!("plan --gpu-gb 80 --json --model {flags}")).json();
    for (model, enough) in [("7b", 2), ("32b", 8)] {
        let (fitting, short) =
            (plan(&format!("{model} --learners {enough}")), plan(&format!("{model} --learners {}", enough - 1)));
        assert!(fitting["fits"] == true && fitting["layout"]["shard"] == "parameters", "{fitting}");
        assert!(short["fits"] == false && short["smallest_layout"]["learners"] == enough, "{short}");
    }
    assert_eq!(plan("7b --learners 2 --set learner.shard=optimizer")["fits"], false);
    assert_eq!(plan("7b --learners 8")["layout"]["activation_checkpointing"], false);
    let offloaded = plan("7b --single-node --set learner.offload_optimizer=true");
    assert!(offloaded["fits"] == true && offloaded["roles"][0]["host_gb"].as_f64().unwrap() < 128.0, "{offloaded}");

    // By hand: Qwen2.5-32B has 32.76e9 parameters, which take 65.5 GB frozen, and 18 bytes each as one learner's critic.
    let state_gb = |flags: &str, role: usize| plan(&format!("7b {flags}"))["roles"][role]["state_gb"].as_f64().unwrap();
    let alone = "--learners 1 --lora-rank 8";
    for (other, role, gb) in
        [("--teacher 32b", 0, 65.5), ("--reward model:32b", 1, 65.5), ("--algo ppo --set critic.model=32b", 0, 589.7)]
    {
        let more = state_gb(&format!("{alone} {other}"), role) - state_gb(alone, role);
        assert!((more - gb).abs() < 0.1 && plan(&format!("7b {alone} {other}"))["fits"] == false, "{other}: {more}");
    }
    assert_eq!(plan(&format!("7b {alone} --teacher 7b --reward model:7b"))["fits"], true);
    let unread = place.run("plan --gpu-gb 80 --model 7b --teacher ./missing").ok();
    assert!(unread.stderr.contains("taken to be as large as the policy"), "{}", unread.stderr);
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
