//! The plan for GPUs that are not here, and the check of the host's memory before a run.

use serde_json::{Value, json};

use crate::harness::Place;

/// With the configs of Qwen2.5 in `1.5b`, `7b` and `32b`, of Qwen3 in `8b` and `qwen3-32b`, and of Llama 3.3 in `70b`.
fn with_shapes() -> Place {
    let place = Place::new();
    for (name, family, vocabulary, [hidden, inner, layers, heads, kv_heads]) in [
        ("1.5b", "qwen2", 151_936, [1536, 8960, 28, 12, 2]),
        ("7b", "qwen2", 152_064, [3584, 18_944, 28, 28, 4]),
        ("8b", "qwen3", 151_936, [4096, 12_288, 36, 32, 8]),
        ("32b", "qwen2", 152_064, [5120, 27_648, 64, 40, 8]),
        ("qwen3-32b", "qwen3", 151_936, [5120, 25_600, 64, 64, 8]),
        ("70b", "llama", 128_256, [8192, 28_672, 80, 64, 8]),
    ] {
        let config = json!({
            "model_type": family, "vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": inner,
            "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
            "tie_word_embeddings": name == "1.5b", "head_dim": 128,
        });
        place.write(&format!("{name}/config.json"), config.to_string());
    }
    place
}

#[test]
fn a_plan_needs_only_a_config_and_finds_the_smallest_layout() {
    let place = with_shapes();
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
    let alone = "--learners 1 --gpus-per-rollout 1 --lora-rank 8";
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
fn a_gpu_gets_the_batch_and_the_lengths_that_fill_it_unless_the_user_chose() {
    let place = with_shapes();
    let batch = |flags: &str| {
        let batch = place.run(&format!("plan --json --model {flags}")).json()["batch"].take();
        ["prompts_per_step", "group_size", "max_new_tokens"].map(|name| batch[name].as_u64().unwrap())
    };
    // By hand: a token takes 28,672 bytes of cache, so 512 sequences of 2,048 on average take 30 GB beside 3 GB of weights.
    assert_eq!(batch("1.5b --gpu-gb 80"), [64, 8, 4096]);
    // Here it takes 147,456 bytes. Beside 16 GB of weights, 256 sequences of 1,024 fit in 39 GB, and twice that does not.
    assert_eq!(batch("8b --gpu-gb 80"), [32, 8, 2048]);
    assert_eq!(batch("8b --gpu-gb 141"), [32, 8, 4096]);
    assert_eq!(batch("8b --gpu-gb 80 --prompts-per-step 3 --max-new-tokens 100"), [3, 8, 100]);
    assert!(place.run("plan --model 8b --gpu-gb 80").ok().stdout.contains("2048"));
}

#[test]
fn the_check_before_a_run_counts_the_host_s_copies_of_the_weights() {
    let (place, layout) = (Place::new(), "--rollouts 4096 --learners 4096 --device cpu");
    let refusal = place.run(layout).stderr;
    let (_, needed) = refusal.split_once("8192 processes need at least ").unwrap_or_else(|| panic!("{refusal}"));
    let needed: f64 = needed.split(' ').next().unwrap().parse().unwrap();

    let roles = place.run(&format!("plan --json {layout}")).json()["roles"].take();
    let of_role = |role: &Value| role["processes"].as_f64().unwrap() * role["state_gb"].as_f64().unwrap();
    let copies = needed - 8192.0 * 0.15 - roles.as_array().unwrap().iter().map(of_role).sum::<f64>();
    // Each server holds one version on its host, of 84,288 weights in fp32.
    assert!((copies - 4096.0 * 4.0 * 84_288e-9).abs() < 0.1, "{copies} of {needed} for {roles}");
}

#[test]
fn large_models_fit_the_gpus_that_people_have_and_a_plan_says_what_does_not() {
    let place = with_shapes();
    let plan = |flags: &str| place.run(&format!("plan --json --max-new-tokens 2048 --model {flags}")).json();
    let cluster = plan("70b --gpu-gb 80 --learners 24 --rollouts 2");
    assert!(cluster["fits"] == true && cluster["layout"]["gpus"] == 32, "{cluster}");
    // By hand: 70.55e9 parameters take 141 GB in bf16, and 847 GB with their masters' moments.
    assert!(cluster["layout"]["learner_host_gb"].as_f64() < Some(20.0), "{cluster}");
    assert!((846.0..847.0).contains(&cluster["checkpoint_gb"].as_f64().unwrap()), "{cluster}");

    let alone = "--single-node --lora-rank 16";
    for flags in ["qwen3-32b --gpu-gb 80", "8b --gpu-gb 16 --base-precision int4"] {
        let found = plan(&format!("{flags} {alone}"));
        assert!(found["fits"] == true && found["cheapest_layout"]["gpus"] == 1, "{found}");
    }
    // In bf16 the base leaves room for only one sequence.
    let roomy = plan(&format!("qwen3-32b --gpu-gb 80 {alone}"))["cheapest_layout"].take();
    assert!(roomy["flags"] == "--single-node --base-precision int8" && roomy["sequences_at_once"].as_u64() > Some(8));
    let unrounded = plan(&format!("8b --gpu-gb 16 {alone}"));
    assert!(unrounded["too_large"].as_str().unwrap().contains("for its weights"), "{unrounded}");
    let cheapest = unrounded["cheapest_layout"]["flags"].as_str().unwrap();
    assert!(cheapest.contains("--base-precision") && unrounded["cheapest_layout"]["gpus"] == 1, "{unrounded}");
    assert_eq!(plan(&format!("8b --gpu-gb 16 --lora-rank 16 {cheapest}"))["fits"], true);

    let never = plan("70b --gpu-gb 8");
    assert!(never["cheapest_layout"].is_null() && never["too_large"].as_str().unwrap().starts_with("however many"));
}
