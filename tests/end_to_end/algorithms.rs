use serde_json::json;

use crate::harness::{FIXTURES, Place, column, mean};

fn gain(place: &Place, run: &str) -> f64 {
    let rewards = column(&place.metrics(run), "reward");
    mean(&rewards[rewards.len() - 20..]) - mean(&rewards[..5])
}

#[test]
fn ppo_learns_on_two_servers_and_two_learners() {
    let place = Place::new();
    place.run("--algo ppo --rollouts 2 --learners 2 --steps 250 --out run").ok();
    assert!(gain(&place, "run") > 0.1, "{}", gain(&place, "run"));
    assert!(mean(&column(&place.metrics("run"), "explained_variance")[150..]) > 0.0, "the critic beats a constant");
}

#[test]
fn by_default_a_lag_of_four_learns_about_as_much_as_none() {
    let place = Place::new();
    let [synchronous, stale] = [0, 4].map(|k| {
        let flags = "--single-node --deterministic --threads 1 --steps 250 --set eval.every=250 --set eval.prompts=500";
        place.run(&format!("{flags} --staleness {k} --out k{k} --json")).json()["held_out_reward"].as_f64().unwrap()
    });
    // Token TIS ends about 0.15 below, and seeds differ by about 0.03.
    assert!(stale > synchronous - 0.06 && synchronous > 0.87, "{stale} against {synchronous}");
    assert_eq!(column(&place.metrics("k0"), "trust_masked_share"), [0.0; 250]);
}

#[test]
fn the_token_log_gives_a_step_s_metrics_again_and_changes_no_weight() {
    let place = Place::new();
    let flags = "--deterministic --threads 1 --learners 2 --staleness 2 --steps 6 --prompts-per-step 8 --lr 1e-3";
    place.run(&format!("{flags} --out plain")).ok();
    place.run(&format!("{flags} --set learner.log_tokens=true --out logged")).ok();
    assert!(place.read("plain/model/model.safetensors") == place.read("logged/model/model.safetensors"));
    let (samples, last) = (place.rows("logged/tokens.jsonl"), place.metrics("logged").remove(5));
    assert!(samples.len() == 6 * 64 && !place.path("plain/tokens.jsonl").exists());

    let (mut gaps, mut masked) = (Vec::new(), Vec::new());
    for sample in samples.iter().filter(|sample| sample["step"] == 6 && sample["advantage"] != 0.0) {
        let list = |name: &str| -> Vec<f64> { serde_json::from_value(sample[name].clone()).unwrap() };
        let direction = sample["advantage"].as_f64().unwrap().signum();
        assert_eq!([list("learner_logprobs").len(), list("sampler_logprobs").len()], [list("tokens").len(); 2]);
        for (learner, sampler) in list("learner_logprobs").into_iter().zip(list("sampler_logprobs")) {
            gaps.push((learner - sampler).abs());
            masked.push(f64::from(direction * (learner.exp() - sampler.exp()) > 0.2));
        }
        assert_eq!(list("lags"), vec![2.0; list("tokens").len()]);
    }
    assert!((mean(&gaps) - last["logprob_gap_mean"].as_f64().unwrap()).abs() < 1e-4, "{last}");
    assert!(mean(&masked) > 0.0 && last["trust_masked_share"] == mean(&masked), "{last}");
}

#[test]
fn every_recipe_learns() {
    let place = Place::new();
    for recipe in ["grpo", "dr-grpo", "dapo", "rloo", "reinforce++", "gspo", "cispo"] {
        place.run(&format!("--recipe {recipe} --single-node --threads 1 --steps 150 --out {recipe}")).ok();
        assert!(gain(&place, recipe) > 0.06, "{recipe}: {}", gain(&place, recipe));
    }
}

#[test]
fn lora_learns_sends_only_adapters_and_exports_the_merged_model() {
    let place = Place::new();
    place.run("--lora-rank 4 --steps 200 --staleness 0 --set kl.watch=true --set eval.every=200 --out run").ok();
    let metrics = place.metrics("run");
    assert!(gain(&place, "run") > 0.08 && metrics[0]["kl"] == 0.0 && metrics[199]["kl"].as_f64() > Some(0.0));
    assert!(column(&metrics, "logprob_gap_max").iter().all(|gap| *gap < 1e-3));
    let adapter = place.read("run/adapter/adapter_model.safetensors").len() as f64;
    assert!(adapter < 50e3 && column(&metrics, "sync_bytes").iter().all(|sent| *sent <= 2.0 * adapter));
    let merged = place.run("eval --model run/model --rows 256 --temperature 0 --json").json();
    assert_eq!(merged["tasks"][0]["greedy"]["mean"], place.rows("run/eval.jsonl")[1]["reward"]);
}

#[test]
fn each_kind_of_run_resumes_to_the_bit() {
    let place = Place::new();
    for (index, flags) in [
        "--algo ppo --kl-beta 0.1 --learners 2 --set pretrain.data=addition --set optimizer.warmup_steps=5",
        "--lora-rank 2 --kl-beta 0.1 --precision bf16",
        "--precision bf16-pure --single-node",
        "--algo sft --learners 2",
    ]
    .iter()
    .enumerate()
    {
        let common = format!("{flags} --deterministic --threads 1 --prompts-per-step 4");
        place.run(&format!("{common} --steps 6 --out whole{index}")).ok();
        place.run(&format!("{common} --steps 3 --out cut{index}")).ok();
        place.run(&format!("--resume --steps 6 --out cut{index}")).ok();
        for file in ["model/model.safetensors", "checkpoints/step-00000006/optimizer-0.bin"] {
            assert!(
                place.read(&format!("whole{index}/{file}")) == place.read(&format!("cut{index}/{file}")),
                "{file} with {flags}"
            );
        }
    }
    let [whole, cut] =
        ["whole0", "cut0"].map(|run| ["value_loss", "kl", "lr"].map(|name| column(&place.metrics(run), name)));
    assert_eq!(whole, cut);
}

#[test]
fn a_conversation_of_ten_turns_has_the_assistant_only_loss_of_trl() {
    let (place, fixture) = (Place::new(), |name: &str| std::fs::read(format!("{FIXTURES}/{name}")).unwrap());
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        place.write(&format!("model/{name}"), fixture(&format!("pytorch/qwen2/{name}")));
    }
    place.write("model/chat_template.jinja", fixture("templates/marked.jinja"));
    let mut config: serde_json::Value = serde_json::from_slice(&place.read("model/config.json")).unwrap();
    config["max_position_embeddings"] = 4096.into();
    place.write("model/config.json", config.to_string());
    let expected = &serde_json::from_slice::<serde_json::Value>(&fixture("pytorch/chats.json")).unwrap()["ten_turns"];
    place.write("chat.jsonl", json!({"messages": expected["messages"]}).to_string());
    let sft = "sft --model model --data chat.jsonl --steps 1 --prompts-per-step 1";
    place.run(&format!("{sft} --out run")).ok();
    let loss = column(&place.metrics("run"), "loss")[0];
    assert!((loss - expected["loss"].as_f64().unwrap()).abs() < 1e-5, "{loss}");
    assert!(place.run(&format!("{sft} --dry-run")).ok().stdout.ends_with("# Trained on: \"it is 10<end>\\n\"\n"));
}

#[test]
fn a_sampler_in_another_precision_shows_as_mismatch() {
    let place = Place::new();
    place.run("--staleness 0 --steps 2 --set rollout.precision=bf16 --out run").ok();
    assert!(column(&place.metrics("run"), "logprob_gap_max").iter().all(|gap| (5e-3..1.0).contains(gap)));
}

#[test]
fn a_reward_model_learns_a_preference_is_centred_and_then_steers_ppo() {
    let place = Place::new();
    let pair = |n: u32| (format!("{}+{}=", n % 89, n % 97), format!("{}7", n % 6), format!("{}{}", n % 5, n % 7));
    let rows = (0..200).map(pair).map(|(prompt, chosen, rejected)| {
        format!("{}\n", json!({"prompt": prompt, "chosen": chosen, "rejected": rejected}))
    });
    place.write("pairs.jsonl", rows.collect::<String>());
    let summary = place.run("reward-model --data pairs.jsonl --learners 2 --steps 40 --out rm --json").json();
    assert!(summary["accuracy"].as_f64() > Some(0.9), "{summary}");

    let rows = (0..200)
        .map(pair)
        .flat_map(|(prompt, a, b)| [a, b].map(|text| format!("{}\n", json!({"prompt": prompt, "completion": text}))));
    place.write("both.jsonl", rows.collect::<String>());
    let scores = column(&place.run("score --data both.jsonl --reward model:rm/model --json").lines(), "reward");
    assert!(mean(&scores).abs() < 0.05 && scores[0] > scores[1] + 0.5, "{} {:?}", mean(&scores), &scores[..2]);

    place.run("--algo ppo --reward model:rm/model --set critic.model=rm/model --steps 40 --out ppo").ok();
    assert!(gain(&place, "ppo") > 0.2, "{}", gain(&place, "ppo"));
    place.refuses("--model rm/model", "is a reward model");
    place.refuses("--algo ppo --model FIXTURES/pytorch/qwen2 --set critic.model=rm/model", "another tokenizer");
}

#[test]
fn filtering_a_constant_reward_ends_every_step_and_says_why() {
    let place = Place::new();
    place.write("never.jsonl", r#"{"prompt": "1+1=", "answer": "x"}"#);
    let stderr = place
        .run("--recipe dapo --data never.jsonl --prompts-per-step 4 --staleness 0 --steps 3 --out run")
        .ok()
        .stderr;
    assert!(stderr.contains("12 groups were replaced") && stderr.contains("(mean 0)"), "{stderr}");
    assert_eq!(column(&place.metrics("run"), "filtered_groups"), [12.0; 3]);
}
