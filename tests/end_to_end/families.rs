//! Each family of models through whole runs. model/tests/families.rs compares their arithmetic with transformers'.

use tch::{Kind, Tensor};

use crate::harness::{FIXTURES, Place, column};

/// With the model in `m`, prompts that are longer than its window, and a reward that tells samples apart.
pub fn place(family: &str) -> Place {
    let place = Place::with_python();
    let model = ["config.json", "model.safetensors"].map(|file| (format!("families/{family}"), file));
    let tokenizer =
        ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"].map(|file| ("qwen2".into(), file));
    for (folder, file) in model.into_iter().chain(tokenizer) {
        place.write(&format!("m/{file}"), std::fs::read(format!("{FIXTURES}/pytorch/{folder}/{file}")).unwrap());
    }
    let row = |count| format!("{{\"prompt\": \"{}\", \"chosen\": \"a\", \"rejected\": \"bc\"}}\n", "xy".repeat(count));
    place.write("rows.jsonl", [1, 8, 24, 40].map(row).concat());
    place.write("odd.py", "def odd(completion_ids, **_):\n    return [sum(ids) % 2 for ids in completion_ids]\n");
    place
}

pub const RL: &str = "--model m --data rows.jsonl --reward python:odd.py:odd --steps 2 --prompts-per-step 4 --group-size 4 \
                  --threads 1 --set learner.skip_zero_advantage=false";

pub fn all_families() -> Vec<String> {
    let folders = std::fs::read_dir(format!("{FIXTURES}/pytorch/families")).unwrap();
    folders.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn every_family_trains_with_its_sampler_and_its_learner_in_agreement() {
    for family in all_families() {
        let place = place(&family);
        place.run("reward-model --model m --data rows.jsonl --steps 1 --threads 1 --out scorer").ok();
        let ppo = "--algo ppo --set critic.model=scorer/model --kl-beta 0.1 --lora-rank 2 --precision bf16";
        for (run, flags, most) in [("full", "", 1e-4), ("lora", ppo, 0.1)] {
            place.run(&format!("{RL} --single-node --staleness 0 {flags} --out {run}")).ok();
            let metrics = place.metrics(run);
            assert!(column(&metrics, "logprob_gap_mean").iter().all(|gap| *gap < most), "{family}: {metrics:?}");
            assert!(column(&metrics, "grad_norm").iter().all(|norm| *norm > 0.0), "{family}");
        }
    }
}

#[test]
fn the_learner_replays_the_sampler_s_experts_and_counts_where_it_would_differ() {
    let place = place("granite-moe");
    let run = |name: &str, flags: &str| {
        place.run(&format!("{RL} --learners 2 --staleness 0 --lr 0 --max-new-tokens 100 {flags} --out {name}")).ok();
        place.metrics(name).remove(0)
    };
    assert_eq!(run("same", "")["expert_flip_share"], 0.0);
    // A sampler in bf16 rounds some close calls the other way.
    let replayed = run("replayed", "--set rollout.precision=bf16");
    let rerouted = run("rerouted", "--set rollout.precision=bf16 --set learner.replay_experts=false");
    let figure = |metrics: &serde_json::Value, name: &str| metrics[name].as_f64().unwrap();
    assert!((0.001..0.2).contains(&figure(&replayed, "expert_flip_share")), "{replayed}");
    assert!(figure(&replayed, "logprob_gap_max") < 0.5 * figure(&rerouted, "logprob_gap_max"), "{replayed} {rerouted}");
    assert!((1.0..7.0 / 3.0).contains(&figure(&replayed, "expert_load_max")) && replayed["idle_expert_share"] == 0.0);
}

#[test]
fn episodes_keep_their_windows_states_and_experts_from_turn_to_turn() {
    let agent = r#"
import json, urllib.request
def play(row, base_url, api_key):
    messages = [{"role": "user", "content": row["prompt"]}]
    for turn in range(4):
        body = json.dumps({"messages": messages, "stop": list("abcdefghijklm")}).encode()
        request = urllib.request.Request(base_url + "/chat/completions", body, {"Authorization": "Bearer " + api_key})
        reply = json.load(urllib.request.urlopen(request))
        messages += [reply["choices"][0]["message"], {"role": "user", "content": "more"}]
        if turn == 2:
            del messages[1:3]
"#;
    for family in ["gemma3", "phi3", "qwen3.5", "qwen3-moe"] {
        let place = place(family);
        place.write("agent.py", agent);
        place.write("m/chat_template.jinja", std::fs::read(format!("{FIXTURES}/templates/plain.jinja")).unwrap());
        place.run(&format!("{RL} --agent python:agent.py:play --staleness 0 --out run")).ok();
        for step in place.metrics("run") {
            assert!(step["turns"] == 4.0 && (16..40).contains(&step["restarts"].as_u64().unwrap()), "{family}: {step}");
            assert!(step["logprob_gap_max"].as_f64().unwrap() < 1e-3, "{family}: {step}");
            assert!(step["expert_flip_share"].as_f64().unwrap_or(0.0) < 1e-3, "{family}: {step}");
        }
    }
}

#[test]
fn the_padding_token_s_row_stays_as_it_is_over_sharded_learners() {
    let place = place("mistral");
    place.write("rows.jsonl", "{\"prompt\": \"x<start>x\", \"completion\": \"y\"}\n".repeat(2));
    let sharded = "--learners 2 --set learner.shard=parameters --set optimizer.weight_decay=0 --set eval.every=0";
    place.run(&format!("sft --model m --data rows.jsonl --steps 2 --lr 0.01 --threads 1 {sharded} --out run")).ok();
    let [before, after] = ["m", "run/model"].map(|model| {
        let all = Tensor::read_safetensors(place.path(&format!("{model}/model.safetensors"))).unwrap();
        all.into_iter().find(|(name, _)| name.contains("embed_tokens")).unwrap().1.to_kind(Kind::Float)
    });
    // The ids of `<start>`, which pads in this config, and of `x`.
    assert_eq!([2, 90].map(|id| before.get(id).equal(&after.get(id))), [true, false]);
}

#[test]
fn a_reward_model_pads_as_its_tokenizer_does_and_an_adapter_has_the_tokenizer() {
    let place = place("gemma3-vision");
    place.run("reward-model --model m --data rows.jsonl --steps 1 --threads 1 --out scorer").ok();
    let json = |file: &str| serde_json::from_slice::<serde_json::Value>(&place.read(file)).unwrap();
    assert_eq!(json("scorer/model/config.json")["pad_token_id"], 1);

    place.run(&format!("{RL} --single-node --lora-rank 2 --out run")).ok();
    assert!(place.read("run/adapter/tokenizer.json") == place.read("m/tokenizer.json"));
    place.run("export run --precision fp32 --out exact").ok();
    assert_eq!(
        ["run/model", "exact"].map(|model| json(&format!("{model}/config.json"))["dtype"].clone()),
        ["bfloat16", "float32"]
    );
}
