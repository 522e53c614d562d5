//! The examples that are written on other people's packages, each with the real package.

use serde_json::Value;

use crate::harness::{FIXTURES, Place, column, install};

const EXACT: &str =
    "--single-node --threads 1 --staleness 0 --precision fp32 --set eval.every=0 --set episodes.python_workers=1";

/// The learner agrees with the sampler on every token, which it could not if any had been made again from its text.
fn trained(place: &Place, run: &str, steps: usize) -> Vec<Value> {
    let metrics = place.metrics(run);
    let gaps = Vec::from_iter(metrics.iter().filter_map(|step| step["logprob_gap_max"].as_f64()));
    assert!(metrics.len() == steps && !gaps.is_empty() && gaps.iter().all(|gap| *gap < 1e-3), "{run}: {gaps:?}");
    let samples = place.rows(&format!("{run}/samples.jsonl"));
    assert!(samples.iter().all(|sample| sample["reward"].is_number()), "{run}: {samples:?}");
    metrics
}

#[test]
fn agents_on_three_frameworks_train_with_the_sampler_s_own_ids() {
    let packages = "openai==3.76.1 openai-agents==0.30.0 smolagents==1.26.0 langchain==1.7.1 langchain-openai==1.8.11";
    let place = Place::with_packages(&install(&format!("frameworks {packages}")));
    for name in ["openai_agents", "langchain"] {
        let agent = format!("python:FIXTURES/../../examples/with_{name}.py:solve");
        place
            .run(&format!("{EXACT} --data calculator --steps 2 --prompts-per-step 2 --agent {agent} --out {name}"))
            .ok();
        let metrics = trained(&place, name, 2);
        assert!(column(&metrics, "tool_calls")[0] > 0.0 && column(&metrics, "restarts") == [0.0; 2], "{name}");
    }

    // smolagents writes a prompt of thousands of characters, and reads back each call as plain text.
    for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        place.write(
            &format!("long/{file}"),
            std::fs::read(format!("{FIXTURES}/../../model/tiny-calculator/{file}")).unwrap(),
        );
    }
    place.write(
        "long/config.json",
        place.text("long/config.json").replace(r#"embeddings": 512"#, r#"embeddings": 8192"#),
    );
    let agent = "python:FIXTURES/../../examples/with_smolagents.py:solve";
    let sizes = "--steps 1 --prompts-per-step 1 --group-size 4 --max-new-tokens 80 --set prompts.max_tokens=5000";
    let all = "--set learner.skip_zero_advantage=false";
    place.run(&format!("{EXACT} --model long --data calculator {sizes} {all} --agent {agent} --out smolagents")).ok();
    let step = trained(&place, "smolagents", 1).remove(0);
    assert!(step["prefix_hit_share"].as_f64() > Some(0.7) && step["restarts"].as_u64() > Some(0), "{step}");
}

/// The package installs its harness's own environment with `uv`, for which it needs this machine's settings.
#[test]
fn a_taskset_of_verifiers_trains_on_its_own_rows_and_scores_by_token_ids_and_with_a_tool() {
    let home = install("verifiers verifiers==0.4.0 renderers==0.1.12 uv==0.14.0");
    let mut place = Place::with_packages(&home);
    let is_for_downloads = |name: &str| {
        ["SSL_", "UV_"].iter().any(|start| name.starts_with(start)) || name.to_lowercase().ends_with("_proxy")
    };
    for (name, value) in std::env::vars().filter(|(name, _)| is_for_downloads(name)) {
        place = place.with(name.leak(), value);
    }
    let place = place
        .with("HOME", format!("{home}/home"))
        .with("PATH", format!("{home}/bin:/usr/bin:/bin"))
        .with("PYTHONPATH", format!("{FIXTURES}/../../examples"));
    let common = format!("{EXACT} --model tiny-calculator --env verifiers:sums-taskset --steps 1 --prompts-per-step 1");
    let common = format!("{common} --group-size 4 --set learner.skip_zero_advantage=false");
    for (run, has_tool) in [("ids", false), ("tool", true)] {
        place
            .run(&format!(r#"{common} --set episodes.verifiers={{"taskset":{{"has_tool":{has_tool}}}}} --out {run}"#))
            .ok();
        assert!(trained(&place, run, 1)[0]["logged"]["characters"].as_f64() > Some(0.0));
        let first = place.rows(&format!("{run}/samples.jsonl"))[0]["prompt"].as_str().unwrap().to_owned();
        let start = if has_tool { "<tool>calculator<user>What is " } else { "<user>What is " };
        assert!(first.starts_with(start) && first.ends_with("?<eos><assistant>"), "{first}");
    }
    place.refuses("--model tiny-calculator --env verifiers:missing --out none", "taskset 'missing' not found");
}
