use serde_json::{Value, json};

use crate::harness::{FIXTURES, Place, column};

#[test]
fn bad_input_gets_one_line_and_leaves_nothing_behind() {
    let place = Place::new();
    place.write("broken.jsonl", "{\"prompt\": \"1+1=\", \"answer\": 2}\n{\"prompt\": \n");
    place.write("words.jsonl", "{\"prompt\": \"1+x=\", \"answer\": 2}\n");
    place.write("long.jsonl", json!({"prompt": "1".repeat(300), "answer": 2}).to_string());
    place.write("gpt/config.json", r#"{"model_type": "gpt2"}"#);
    place.write("cut/config.json", std::fs::read(format!("{FIXTURES}/pytorch/qwen2/config.json")).unwrap());
    place.write(
        "cut/model.safetensors",
        &std::fs::read(format!("{FIXTURES}/pytorch/qwen2/model.safetensors")).unwrap()[..9000],
    );
    for (arguments, expected) in [
        ("--set learner.epoch=2", "did you mean `learner.epochs`?"),
        ("--config none.toml", "cannot read none.toml"),
        ("--model gpt", "the architecture `gpt2` is not supported"),
        ("--model cut", "model.safetensors is damaged"),
        ("--model ./nowhere", "there is no such folder"),
        ("--data none.jsonl", "there is no file none.jsonl"),
        ("--data broken.jsonl", "broken.jsonl, line 2"),
        ("--data words.jsonl", "no token for 'x'"),
        ("--data long.jsonl", "line 1: the prompt has 300 tokens"),
        ("--set prompts.chat=always", "no chat template"),
        ("--reward luck", "there is no reward `luck`"),
        ("--temperature 0 --model never/fetched", "greedy samples have no gradient"),
        ("--algo ppo --set advantage.baseline=mean", "PPO's baseline is its critic"),
        ("--group-size 1", "`group_size` must be at least 2"),
        ("--set critic.warmup_steps=3", "only PPO has a critic"),
        ("--recipe cispo --set loss.dual_clip=3", "no dual clip"),
        ("--recipe best", "there is no recipe `best`"),
        ("--reward model:tiny", "is no reward model"),
        ("sft --kl-beta 0.1", "supervised training has no KL"),
        ("--lr -1", "`lr` is -1"),
        ("--resume", "holds no run to resume"),
        ("--device cuda", "`--device cuda` needs"),
    ] {
        if arguments != "--device cuda" || !tch::Cuda::is_available() {
            place.refuses(&format!("{arguments} --out run"), expected);
        }
        assert!(!place.path("run").exists(), "{arguments}");
    }
}

#[test]
fn a_dry_run_shows_the_prompt_and_prints_a_config_that_loads() {
    let place = Place::new();
    let plain = place.run("--model FIXTURES/pytorch/llama --lr 0.5 --set lr=0.25 --rollouts 3 --dry-run").ok().stdout;
    assert!(plain.contains("#   <bos><start>system") && plain.contains("rollout 2: threads"), "{plain}");
    place.write("saved.toml", plain);
    let resolved = place.run("--config saved.toml --dry-run --json").json();
    assert_eq!((&resolved["config"]["lr"], &resolved["config"]["rollouts"]), (&json!(0.25), &json!(3)));
    assert!(resolved["first_prompt"]["text"].as_str().unwrap().contains("What is"));
    assert!(!place.path("runs").exists());
}

#[test]
fn sft_teaches_answers_that_generate_then_gives_in_order() {
    let (place, pairs) = (Place::new(), [("1=", "54321"), ("22+3=", "7"), ("9~", "90-1")]);
    place.write(
        "pairs.jsonl",
        pairs.map(|(prompt, answer)| format!("{}\n", json!({"prompt": prompt, "completion": answer}))).concat(),
    );
    let settings = "--set sft.from_scratch=true --set sft.target_accuracy=0.9 --set eval.every=5 --set eval.data=pairs.jsonl \
         --set eval.allow_overlap=true";
    let summary = place
        .run(&format!("sft --data pairs.jsonl --threads 1 --prompts-per-step 3 {settings} --out sft --json"))
        .json();
    assert!(summary["steps"].as_u64() < Some(1000) && summary["accuracy"].as_f64() >= Some(0.9), "{summary}");
    assert!((column(&place.metrics("sft"), "loss")[0] - 16f64.ln()).abs() < 0.2, "random weights guess evenly");

    let lines = place.run("generate --model sft/model --data pairs.jsonl --temperature 0 --json").ok().stdout;
    let rows: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(rows.iter().map(|row| &row["text"]).collect::<Vec<_>>(), pairs.map(|(_, answer)| answer));
    assert_eq!((&rows[1]["prompt_ids"], &rows[1]["completion_ids"]), (&json!([2, 2, 10, 3, 11]), &json!([7, 15])));
    assert_eq!(rows[1]["logprobs"].as_array().unwrap().len(), 2);
}

#[test]
fn the_built_in_model_s_recipe_resolves() {
    assert_eq!(
        Place::new().run("sft --config FIXTURES/../../recipes/tiny.toml --dry-run --json").json()["config"]["steps"],
        5000
    );
}

#[test]
fn a_template_variable_changes_the_prompt() {
    let place = Place::new();
    for name in ["config.json", "model.safetensors", "tokenizer.json"] {
        place.write(&format!("m/{name}"), std::fs::read(format!("{FIXTURES}/pytorch/qwen2/{name}")).unwrap());
    }
    place.write("m/chat_template.jinja", "{{ '<start>think' if thinking else '<start>speak' }}");
    for (flag, expected) in [("", "<start>speak"), (r#"--set prompts.variables={"thinking":true}"#, "<start>think")] {
        assert_eq!(place.run(&format!("--model m {flag} --dry-run --json")).json()["first_prompt"]["text"], expected);
    }
}

#[test]
fn doctor_runs_a_collective_and_the_cuda_backend_is_linked() {
    let report = Place::new().run("doctor --device cpu --learners 3 --json").json();
    assert_eq!((&report["collective"], &report["ranks"], &report["status"]), (&json!("gloo"), &json!(3), &json!("ok")));
    let library = report["libtorch"].as_str().unwrap().split_once(" from ").unwrap().1;
    assert_eq!(report["libtorch_has_cuda"], std::path::Path::new(library).with_file_name("libtorch_cuda.so").exists());
}

#[test]
fn a_cap_on_instructions_reaches_our_kernels_and_libtorch_s() {
    let report = Place::new().with("STAGGER_MAX_ISA", "plain").run("doctor --device cpu --json").json();
    assert_eq!((&report["cpu_instructions"], &report["libtorch_instructions"]), (&json!("plain"), &json!("default")));
    assert_eq!((&report["precision"], &report["kernel_problem"]), (&json!("fp32"), &json!(null)));
    Place::new().with("STAGGER_MAX_ISA", "avx3").refuses("doctor", "STAGGER_MAX_ISA is \"avx3\"");
}

#[test]
fn the_gpu_check_s_comparisons_pass_when_rehearsed_on_the_cpu() {
    let scripts = format!("{}/../../scripts", crate::harness::FIXTURES);
    let checks = ["--device", "cpu", "--only", "collective", "graphs_match_eager_decoding", "gradients_match_the_cpu"];
    let mut python = std::process::Command::new("python3");
    let ended = python
        .arg(format!("{scripts}/checks/gpu.py"))
        .args(checks)
        .env("PYTHONPATH", &scripts)
        .env("LAUNCH", env!("CARGO_BIN_EXE_launch"))
        .output()
        .unwrap();
    let lines = String::from_utf8_lossy(&ended.stdout);
    assert!(ended.status.success() && lines.matches(r#""passed": true"#).count() == 3, "{lines}");
}
