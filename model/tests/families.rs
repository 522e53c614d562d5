//! Each model in tests/fixtures/pytorch/families against what transformers computes for it.

mod support;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde_json::{Value, json};
use stagger_common::config::{Kernels, Precision};
use stagger_common::{Content, Trajectory};
use stagger_model::{
    Architecture, Chunk, Compute, Decoder, Destination, Draw, Feed, Graphs, Keep, Output, Packed, SharedPrompt, Source,
    TableStart, Values,
};
use support::expected::{Expected, assert_gradients, assert_pass, native};
use support::{load, pack, prefill, to_train};
use tch::{Device, Kind, Tensor};

const FAMILIES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/pytorch/families");

fn folders() -> Vec<PathBuf> {
    std::fs::read_dir(FAMILIES).unwrap().map(|entry| entry.unwrap().path()).collect()
}

const INTERPRETED: [(Kernels, Device); 1] = [(Kernels::Interpreted, Device::Cpu)];

/// Every model with each of these `forms`, in fp32.
fn each_case(forms: &[(Kernels, Device)], check: impl Fn(&str, &Source, &Expected, Kernels, Compute)) {
    // A vision tower changes nothing in the kernels, and the interpreter is slow.
    let is_needed = |folder: &PathBuf| forms != INTERPRETED || !folder.to_string_lossy().ends_with("-vision");
    for folder in folders().into_iter().filter(is_needed) {
        let source = Source::open(folder.to_str().unwrap()).unwrap();
        let expected = serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
        for &(kernels, device) in forms {
            let name = format!("{} with {kernels} kernels", folder.display());
            check(&name, &source, &expected, kernels, Compute { device, kind: Kind::Float });
        }
    }
}

#[test]
fn greedy_tokens_are_those_of_transformers() {
    check_greedy_tokens(&native());
}

#[test]
fn interpreted_greedy_tokens_are_those_of_transformers() {
    check_greedy_tokens(&INTERPRETED);
}

fn check_greedy_tokens(forms: &[(Kernels, Device)]) {
    each_case(forms, |name, source, Expected { groups, greedy, .. }, kernels, compute| {
        let decoder = Decoder::load(source, compute, kernels).unwrap();
        let rows: Vec<Vec<u32>> =
            (0..).zip(groups).map(|(at, (prompt, _))| (100 * at..).take(prompt.len()).collect()).collect();
        let prompts: Vec<_> = groups.iter().zip(&rows).map(|((tokens, _), rows)| (&tokens[..], &rows[..])).collect();
        let mut cache = decoder.new_cache(200, 200);
        let draws = [Draw { temperature: 0.0, uniform: 0.0 }; 2];
        let logits = prefill(&decoder, &mut cache, &prompts);
        let (mut drawn, mut graphs) = (decoder.sample(&logits, &draws), Graphs::new(&decoder));
        assert!(graphs.is_some() || kernels != Kernels::Interpreted);
        let steps = if kernels == Kernels::Interpreted { 3 } else { greedy[0].len() - 1 };
        let expected = |step: usize| [greedy[0][step], greedy[1][step]];
        for step in 0..=steps {
            assert_eq!([drawn[0].token, drawn[1].token], expected(step), "token {step} of {name}");
            let feeds = [0, 1].map(|table| {
                let position = rows[table].len() + step;
                Feed { token: drawn[table].token, position, table, row: (100 * table + position) as u32 }
            });
            drawn = match &mut graphs {
                _ if step == steps => break,
                Some(graphs) => graphs.start(&decoder, &cache, &feeds, &draws, &[]).unwrap().wait(),
                None => decoder.sample(&decoder.feed(&mut cache, &feeds), &draws),
            };
        }
    });
}

#[test]
fn a_sequence_that_is_extended_in_chunks_has_the_log_probabilities_of_transformers_wherever_it_is_cut() {
    each_case(&native(), check_cuts);
}

#[test]
fn interpreted_chunks_have_the_log_probabilities_of_transformers() {
    each_case(&INTERPRETED, |name, source, expected, kernels, compute| {
        let has_own_path = ["gemma3", "qwen3.5"].iter().any(|family| name.contains(family));
        has_own_path.then(|| check_cuts(name, source, expected, kernels, compute));
    });
}

/// The first group's first completion, cut in two places each time and at last everywhere. The interpreter tries once.
fn check_cuts(name: &str, source: &Source, expected: &Expected, kernels: Kernels, compute: Compute) {
    let Expected { groups, log_probs, .. } = expected;
    let tries = if kernels == Kernels::Interpreted { 1 } else { usize::MAX };
    let decoder = Decoder::load(source, compute, kernels).unwrap();
    let (prompt, completions) = &groups[0];
    let ids = [&prompt[..], &completions[0]].concat();
    let rows = Vec::from_iter((0..ids.len() as u32).rev());
    let last = ids.len() - 1;
    // A group takes LongRoPE's factors by its longest completion.
    let reach = prompt.len() + completions.iter().map(Vec::len).max().unwrap();
    let in_two_places = (1..last).map(|cut| BTreeSet::from([0, cut, prompt.len() + cut % completions[0].len(), last]));
    for cuts in in_two_places.chain([BTreeSet::from_iter(0..=last)]).take(tries) {
        let mut cache = decoder.new_cache(ids.len(), ids.len());
        cache.reserve_tables(1, ids.len());
        decoder.set_tables(&mut cache, &[TableStart { table: 0, rows: &[], prompt: reach, images: &[] }]);
        for (&position, &end) in cuts.iter().zip(cuts.iter().skip(1)) {
            let chunk = Chunk { table: 0, position, tokens: &ids[position..end], rows: &rows[position..end] };
            let ours = decoder.extend(&mut cache, &[chunk]).unwrap().log_softmax(1, Kind::Float);
            let Some(theirs) = end.checked_sub(prompt.len()).map(|at| f64::from(log_probs[at])) else { continue };
            let ours = ours.double_value(&[0, ids[end].into()]);
            assert!((ours - theirs).abs() < 1e-4, "{name} gives {ours}, not {theirs}, at {end} of {cuts:?}");
        }
    }
}

#[test]
fn parts_that_share_a_prefix_compute_it_once_and_give_what_they_give_apart() {
    each_case(&native(), check_shared_parts);
}

#[test]
fn interpreted_linear_attention_forks_wherever_parts_do() {
    each_case(&INTERPRETED, |name, source, expected, kernels, compute| {
        name.contains("qwen3.5").then(|| check_shared_parts(name, source, expected, kernels, compute));
    });
}

/// The second part forks from the first, the third from the second, and the last lies within the first.
fn check_shared_parts(name: &str, source: &Source, _: &Expected, kernels: Kernels, compute: Compute) {
    let parts: [(&[u32], usize); 4] =
        [(&[5, 6, 7, 8, 9, 10], 3), (&[5, 6, 7, 20, 21, 22], 4), (&[5, 6, 7, 20, 30, 31, 32], 5), (&[5, 6, 40], 1)];
    let trajectory = |parts: &[(&[u32], usize)]| {
        let mut content = Content::default();
        parts.iter().for_each(|(ids, observed)| content.push_part(ids, std::iter::once(0..*observed)));
        Trajectory::new(content).unwrap()
    };
    let [together, apart] = [vec![trajectory(&parts)], Vec::from_iter(parts.chunks(1).map(trajectory))].map(|all| {
        let decoder = Decoder::new(to_train(Values::Stored(source), compute, 0), kernels).unwrap();
        let packed = Packed::of(
            &[SharedPrompt { prompt: &[3, 4], images: &[], trajectories: all.iter().collect() }],
            compute.device,
        );
        let (log_probs, tape) =
            decoder.forward(&packed, Output::LogProbs(1.0), Keep::Activations, &mut |_| Ok(())).unwrap();
        decoder.backward(tape, &log_probs.cos(), &mut |_| Ok(())).unwrap();
        (packed.rows(), log_probs, Tensor::cat(&decoder.weights.gradients.as_ref().unwrap().kept(), 0))
    });
    assert_eq!((together.0, apart.0), (2 + 5 + 2 + 2, 2 + 5 + 5 + 6 + 2));
    assert!(together.1.allclose(&apart.1, 0.0, 1e-4, false), "{name}");
    assert!(((together.2 - &apart.2).norm() / apart.2.norm()).double_value(&[]) < 1e-4, "{name}");
}

#[test]
fn log_probabilities_and_gradients_are_those_of_pytorch() {
    check_gradients(&native());
}

#[test]
fn interpreted_log_probabilities_and_gradients_are_those_of_pytorch() {
    check_gradients(&INTERPRETED);
}

fn check_gradients(forms: &[(Kernels, Device)]) {
    each_case(forms, |name, source, expected, kernels, compute| {
        let decoder = Decoder::new(to_train(Values::Stored(source), compute, 0), kernels).unwrap();
        let packed = pack(&expected.groups, compute.device);
        assert_pass(name, &decoder, &packed, kernels, expected);
    });
}

#[test]
fn the_balancing_loss_has_the_gradient_of_transformers() {
    let checked = std::cell::Cell::new(0);
    each_case(&native(), |name, source, expected, kernels, compute| {
        let Some(digests) = &expected.balancing else { return };
        let decoder = Decoder::new(to_train(Values::Stored(source), compute, 0), kernels).unwrap();
        let packed = pack(&expected.groups[1..], compute.device);
        let (log_probs, mut tape) =
            decoder.forward(&packed, Output::LogProbs(1.0), Keep::Input, &mut |_| Ok(())).unwrap();
        tape.balance(1.0);
        decoder.backward(tape, &log_probs.zeros_like(), &mut |_| Ok(())).unwrap();
        assert_gradients(name, &decoder, digests, 1e-3);
        checked.set(checked.get() + 1);
    });
    assert!(checked.get() >= 4);
}

#[test]
fn an_export_keeps_every_tensor_under_its_own_name_and_an_adapter_loads_over_its_base() {
    let compute = Compute { device: Device::Cpu, kind: Kind::BFloat16 };
    for folder in folders() {
        let (origin, run) = (folder.to_str().unwrap(), tempfile::tempdir().unwrap());
        let source = Source::open(origin).unwrap();
        let read =
            |folder: PathBuf| BTreeMap::from_iter(Tensor::read_safetensors(folder.join("model.safetensors")).unwrap());
        stagger_model::export(
            &source,
            &load(&source, compute),
            &mut stagger_model::Mesh::alone(),
            Destination::run(run.path()),
        )
        .unwrap();
        assert!(read(run.path().join("model")) == read(folder.clone()), "{origin}");

        let adapted = to_train(Values::Stored(&source), compute, 2);
        adapted.trained.kept().iter().for_each(|bucket| drop(bucket.shallow_clone().fill_(0.125)));
        let exactly = Destination { precision: Precision::Fp32, ..Destination::run(run.path()) };
        stagger_model::export(&source, &adapted, &mut stagger_model::Mesh::alone(), exactly).unwrap();
        let [merged, over_base, base] =
            [run.path().join("model"), run.path().join("adapter"), folder.clone()].map(|folder| {
                let source = Source::open(folder.to_str().unwrap()).unwrap();
                load(&source, Compute { kind: Kind::Float, ..compute }).trained.kept()
            });
        assert!(merged == over_base && merged != base, "{origin}");
    }
}

#[test]
fn an_adapter_for_qwen3_5_has_the_names_of_both_classes_that_load_its_base() {
    let source = Source::open(&format!("{FAMILIES}/qwen3.5-vision")).unwrap();
    let (compute, run) = (Compute { device: Device::Cpu, kind: Kind::Float }, tempfile::tempdir().unwrap());
    stagger_model::export(
        &source,
        &to_train(Values::Stored(&source), compute, 2),
        &mut stagger_model::Mesh::alone(),
        Destination::run(run.path()),
    )
    .unwrap();
    let stored =
        BTreeMap::from_iter(Tensor::read_safetensors(run.path().join("adapter/adapter_model.safetensors")).unwrap());
    let config = std::fs::read(run.path().join("adapter/adapter_config.json")).unwrap();
    let pattern = serde_json::from_slice::<Value>(&config).unwrap()["target_modules"].take();
    let targets = regex::Regex::new(&format!("^{}$", pattern.as_str().unwrap())).unwrap();
    for module in ["model.layers.1.self_attn.q_proj", "model.language_model.layers.1.self_attn.q_proj"] {
        assert!(targets.is_match(module) && stored.contains_key(&format!("base_model.model.{module}.lora_A.weight")));
    }
    assert!(!targets.is_match("model.vision_tower.encoder.layers.0.self_attn.q_proj"));
}

/// That of a fixture, in which `changes` are set or, if null, taken out.
fn architecture(family: &str, changes: Value) -> Architecture {
    let mut config: Value =
        serde_json::from_slice(&std::fs::read(format!("{FAMILIES}/{family}/config.json")).unwrap()).unwrap();
    let keys = config.as_object_mut().unwrap();
    for (key, value) in changes.as_object().unwrap() {
        if value.is_null() {
            keys.remove(key)
        } else {
            keys.insert(key.clone(), value.clone())
        };
    }
    Architecture::from_json(config.to_string().as_bytes()).unwrap()
}

#[test]
fn the_original_context_at_the_top_of_a_config_wins_wherever_it_does_in_transformers() {
    let original = "original_max_position_embeddings";
    for family in
        ["../llama", "../qwen3", "mistral", "olmo2", "smollm3", "qwen2-yarn", "qwen3-moe", "granite-moe", "qwen3.5"]
    {
        let with = |within: Option<u32>, at_top: Option<u32>| {
            let rope = json!({"rope_type": "yarn", "factor": 64.0, "rope_theta": 300.0, original: within});
            architecture(family, json!({"rope_scaling": null, "rope_parameters": rope, original: at_top}))
        };
        let expected = with(Some(32), None);
        assert!(with(None, Some(32)) == expected && with(Some(256), Some(32)) == expected, "{family}");
        assert!(with(Some(256), None) != expected, "{family}");
    }
    // It does not for settings that are given by layer type.
    let scaled = json!({"rope_type": "yarn", "factor": 4.0});
    let gemma = |at_top: Option<u32>| architecture("gemma3", json!({"rope_scaling": scaled, original: at_top}));
    assert_eq!(gemma(Some(32)), gemma(None));
}

#[test]
fn gemma_4_s_heads_are_read_as_they_were_released_and_as_transformers_saves_them() {
    let released = json!({"per_layer_config": null, "global_head_dim": 12, "num_global_key_value_heads": 1});
    assert_eq!(architecture("gemma4-moe", released), architecture("gemma4-moe", json!({})));
}

#[test]
fn a_window_holds_in_a_context_that_yarn_has_made_longer() {
    // The fixture's window is 5 tokens, and its YaRN makes room for 512.
    let short = architecture("qwen2-yarn", json!({"max_position_embeddings": 5}));
    assert_eq!(short, architecture("qwen2-yarn", json!({})));
}

#[test]
fn the_padding_token_is_the_one_that_transformers_gives_the_embedding() {
    let with = |family, id: Option<i64>| architecture(family, json!({"pad_token_id": id}));
    assert!(with("gemma3", None) == with("gemma3", Some(0)) && with("olmo2", None) == with("olmo2", Some(1)));
    assert!(
        with("mistral", Some(-1)) == with("mistral", Some(274)) && with("mistral", None) != with("mistral", Some(0))
    );
    assert_eq!(with("gemma3-vision", Some(9)), with("gemma3-vision", None));
}

#[test]
fn an_option_that_changes_the_arithmetic_and_is_not_implemented_is_refused_by_name() {
    for (family, key, value, expected) in [
        ("../qwen2", "model_type", json!("gpt2"), "`gpt2` is not supported"),
        ("../qwen2", "rope_parameters", json!({"type": "dynamic", "factor": 4.0}), "`dynamic` is not supported"),
        ("qwen2-yarn", "rope_scaling", json!({"type": "linear", "factor": 4.0}), "stands beside `rope_parameters`"),
        ("../qwen2", "quantization_config", json!({"quant_method": "gptq"}), "quantized by `gptq`"),
        ("../qwen2", "num_key_value_heads", json!(3), "cannot share"),
        ("gemma3", "final_logit_softcapping", json!(30.0), "final_logit_softcapping"),
        ("gemma3", "attn_logit_softcapping", json!(50.0), "attn_logit_softcapping"),
        ("gemma3", "use_bidirectional_attention", json!(true), "use_bidirectional_attention"),
        ("gemma3", "hidden_activation", json!("relu"), "`relu`"),
        ("gemma3", "layer_types", json!(["chunked_attention", "full_attention"]), "`chunked_attention`"),
        ("olmo2", "rope_scaling", json!({"type": "dynamic", "factor": 2}), "`dynamic`"),
        (
            "olmo2",
            "rope_scaling",
            json!({"type": "yarn", "factor": 2, "llama_4_scaling_beta": 1}),
            "llama_4_scaling_beta",
        ),
        (
            "phi3",
            "rope_parameters",
            json!({"type": "su", "short_factor": [1], "long_factor": [1]}),
            "has 1 numbers for 6",
        ),
        ("qwen3.5", "model_type", json!("qwen3_next"), "`qwen3_next`"),
        ("qwen3-moe", "num_experts_per_tok", json!(9), "there are 5 experts"),
        ("granite-moe", "model_type", json!("granitemoehybrid"), "`granitemoehybrid`"),
    ] {
        let mut config: Value =
            serde_json::from_slice(&std::fs::read(format!("{FAMILIES}/{family}/config.json")).unwrap()).unwrap();
        config[key] = value;
        config.as_object_mut().unwrap().remove("partial_rotary_factor");
        let error = format!("{:#}", Architecture::from_json(config.to_string().as_bytes()).unwrap_err());
        assert!(error.contains(expected), "{error}");
    }
}
