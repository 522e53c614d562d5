//! Models as other libraries save them, and exports as those will read them.

mod support;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use stagger_common::config::{Kernels, Precision};
use stagger_model::{Buckets, Compute, Decoder, Destination, Source, Values, Weights, export};
use support::{load, to_train};
use tch::{Device, Kind, Tensor};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/pytorch");
const CONFIG: &str = "adapter_config.json";

/// A folder with the files of these fixtures, in which one JSON `file` has some `changes`.
fn copy(fixtures: &[&str], file: &str, changes: Value) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in fixtures.iter().flat_map(|name| std::fs::read_dir(format!("{FIXTURES}/{name}")).unwrap().flatten()) {
        std::fs::write(folder.path().join(entry.file_name()), std::fs::read(entry.path()).unwrap()).unwrap();
    }
    let mut config = read(folder.path().join(file));
    changes.as_object().unwrap().iter().for_each(|(name, value)| config[name] = value.clone());
    std::fs::write(folder.path().join(file), config.to_string()).unwrap();
    folder
}

fn read(path: PathBuf) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn open(folder: &Path) -> Result<Source, String> {
    Source::open(folder.to_str().unwrap()).map_err(|error| format!("{error:#}"))
}

fn on_cpu(kind: Kind) -> Compute {
    Compute { device: Device::Cpu, kind }
}

fn logits(folder: &Path) -> Tensor {
    support::logits(&Decoder::load(&open(folder).unwrap(), on_cpu(Kind::Float), Kernels::Auto).unwrap())
}

fn peft_s_logits() -> BTreeMap<String, Tensor> {
    Tensor::read_safetensors(format!("{FIXTURES}/adapters/logits.safetensors")).unwrap().into_iter().collect()
}

fn adapter(name: &str) -> PathBuf {
    Path::new(FIXTURES).join("adapters").join(name)
}

fn is_close(ours: &Tensor, expected: &Tensor) -> bool {
    ours.size() == expected.size() && ours.allclose(expected, 0.0, 2e-4, false)
}

/// With an adapter whose every `B` has this value.
fn adapted(source: &Source, kind: Kind, value: f64) -> Weights {
    let weights = to_train(Values::Stored(source), on_cpu(kind), 2);
    for (name, mut half) in weights.trained.named() {
        if name.contains("lora_B") {
            let _ = half.fill_(value);
        }
    }
    weights
}

#[test]
fn every_kind_of_adapter_gives_peft_s_logits() {
    let expected = peft_s_logits();
    assert_eq!(expected.len(), 14);
    for (name, expected) in &expected {
        assert!(is_close(&logits(&adapter(name)), expected), "{name}");
    }
    let beside = copy(&["adapters/dora", "families/mistral"], CONFIG, json!({"base_model_name_or_path": "gone"}));
    assert!(is_close(&logits(beside.path()), &expected["dora"]));
}

#[test]
fn an_adapter_that_an_earlier_release_trained_over_another_is_added_to_it() {
    let config = json!({
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": adapter("patterns"), "revision": null,
        "r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "up_proj"],
    });
    let earlier = copy(&["adapters/over-another"], CONFIG, json!({}));
    std::fs::write(earlier.path().join(CONFIG), config.to_string()).unwrap();
    let query = |folder: &Path| {
        let source = open(folder).unwrap();
        source
            .parameters(Kind::Float)
            .unwrap()
            .find(|(name, _)| name.contains("q_proj.weight"))
            .unwrap()
            .1
            .to_kind(Kind::Float)
    };
    let base = query(&Path::new(FIXTURES).join("families/olmo2"));
    assert!(is_close(&query(earlier.path()), &(query(&adapter("patterns")) + query(&adapter("over-another")) - base)));
}

#[test]
fn a_run_from_any_adapter_writes_one_over_a_whole_model_and_both_exports_are_what_it_trained() {
    for name in peft_s_logits().keys().filter(|name| *name != "classifier") {
        let (source, run) = (open(&adapter(name)).unwrap(), tempfile::tempdir().unwrap());
        let weights = adapted(&source, Kind::Float, 0.01);
        export(
            &source,
            &weights,
            &mut stagger_model::Mesh::alone(),
            Destination { precision: Precision::Fp32, ..Destination::run(run.path()) },
        )
        .unwrap();
        let trained = support::logits(&Decoder::new(weights, Kernels::Auto).unwrap());
        assert!(!is_close(&trained, &logits(&adapter(name))), "{name}");
        assert!(["model", "adapter"].iter().all(|own| is_close(&logits(&run.path().join(own)), &trained)), "{name}");

        let config = read(run.path().join("adapter").join(CONFIG));
        let base = Path::new(config["base_model_name_or_path"].as_str().unwrap());
        assert!(base.join("config.json").exists() && !base.join(CONFIG).exists(), "{name}");
        assert_eq!(base.ends_with("families/olmo2"), ["patterns", "over-another"].contains(&name.as_str()), "{name}");
    }
}

#[test]
fn an_adapter_s_changes_to_a_vision_tower_reach_the_export() {
    let (source, run) = (open(&adapter("tower")).unwrap(), tempfile::tempdir().unwrap());
    export(
        &source,
        &load(&source, on_cpu(Kind::Float)),
        &mut stagger_model::Mesh::alone(),
        Destination::run(run.path()),
    )
    .unwrap();
    let tensor = |file: PathBuf, end: &str| {
        let is_it = |name: &str| name.contains("vision_tower") && name.ends_with(end);
        Tensor::read_safetensors(file).unwrap().into_iter().find(|(name, _)| is_it(name)).unwrap().1
    };
    let [down, up] =
        ["lora_A.weight", "lora_B.weight"].map(|end| tensor(adapter("tower/adapter_model.safetensors"), end));
    let base = tensor(Path::new(FIXTURES).join("families/gemma3-vision/model.safetensors"), "v_proj.weight");
    assert!(is_close(
        &tensor(run.path().join("model/model.safetensors"), "v_proj.weight"),
        &(base + up.mm(&down) * 1.5)
    ));
}

#[test]
fn an_adapter_that_would_be_applied_wrongly_is_refused() {
    let on = |family: &str| json!({"base_model_name_or_path": format!("{FIXTURES}/families/{family}")});
    for (name, changes, expected) in [
        ("patterns", on("gone"), "it is an adapter, and needs its base"),
        ("patterns", on("mistral"), "lora_B.weight has shape"),
        ("patterns", json!({"alora_invocation_tokens": [5]}), "`alora_invocation_tokens` is not supported"),
        ("patterns", json!({"init_lora_weights": "loftq"}), "`init_lora_weights` is loftq"),
        ("patterns", json!({"alpha_pattern": {"(?!q)_proj": 1}}), "`alpha_pattern` cannot be read"),
        ("patterns", json!({"peft_type": "IA3"}), "of type \"IA3\""),
        ("classifier", json!({"task_type": "TOKEN_CLS"}), "`task_type` is TOKEN_CLS"),
        ("new-tokens", json!({"trainable_token_indices": [280, 8]}), "tokens below 280"),
        ("joined-experts", on("smollm3"), "fits nothing in its base"),
    ] {
        let refusal = open(copy(&[&format!("adapters/{name}")], CONFIG, changes).path()).err().unwrap();
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn experts_that_are_stored_joined_are_the_same_model() {
    let folder = copy(&["families/qwen3-moe"], "config.json", json!({}));
    let (file, before) = (folder.path().join("model.safetensors"), logits(folder.path()));
    let mut stored = BTreeMap::from_iter(Tensor::read_safetensors(&file).unwrap());
    for (joined, modules) in [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"])] {
        let mut take = |expert, module| stored.remove(&format!("model.layers.0.mlp.experts.{expert}.{module}.weight"));
        let each =
            (0..5).map(|expert| Tensor::cat(&Vec::from_iter(modules.iter().flat_map(|own| take(expert, own))), 0));
        let whole = Tensor::stack(&Vec::from_iter(each), 0);
        stored.insert(format!("model.layers.0.mlp.experts.{joined}"), whole);
    }
    Tensor::write_safetensors(&Vec::from_iter(stored), &file).unwrap();
    assert!(logits(folder.path()).equal(&before));
}

#[test]
fn a_stored_head_wins_over_a_config_that_says_tied() {
    let tied = copy(&["qwen3"], "config.json", json!({"tie_word_embeddings": true}));
    assert!(logits(tied.path()).equal(&logits(&Path::new(FIXTURES).join("qwen3"))));
    assert_eq!(open(tied.path()).unwrap().files.architecture().unwrap(), open(tied.path()).unwrap().architecture);
}

#[test]
fn an_export_lists_every_stop_token_for_transformers() {
    let folder = copy(&["qwen2"], "generation_config.json", json!({"eos_token_id": 5, "top_k": 7}));
    let source = open(folder.path()).unwrap();
    export(
        &source,
        &load(&source, on_cpu(Kind::Float)),
        &mut stagger_model::Mesh::alone(),
        Destination::run(folder.path()),
    )
    .unwrap();
    let written = read(folder.path().join("model/generation_config.json"));
    assert_eq!((&written["eos_token_id"], &written["top_k"]), (&json!([1, 5]), &json!(7)));
    assert_eq!(read(folder.path().join("model/tokenizer_config.json"))["tokenizer_class"], "PreTrainedTokenizerFast");
}

fn flat(all: &Buckets) -> Tensor {
    Tensor::cat(&Vec::from_iter(all.named().map(|(_, tensor)| tensor.flatten(0, -1).to_kind(Kind::Double))), 0)
}

fn nearest(values: &Tensor) -> Tensor {
    values.to_kind(Kind::BFloat16).to_kind(Kind::Double)
}

/// How much of the way from `base` to `exact` the `found` weights have come.
fn share_kept(base: &Tensor, exact: &Tensor, found: &Tensor) -> f64 {
    let change = exact - base;
    ((found - base).dot(&change) / change.dot(&change)).double_value(&[])
}

/// The tiny model, saved in bf16 into this folder.
fn in_bf16(folder: &Path) -> Source {
    let tiny = Source::open("tiny").unwrap();
    export(&tiny, &load(&tiny, on_cpu(Kind::BFloat16)), &mut stagger_model::Mesh::alone(), Destination::run(folder))
        .unwrap();
    open(&folder.join("model")).unwrap()
}

#[test]
fn a_small_adapter_on_a_bf16_base_survives_in_a_program_that_rounds_the_export_to_the_nearest() {
    let [first, run] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let source = in_bf16(first.path());
    let values = |name: &str, kind| flat(&load(&open(&run.path().join(name)).unwrap(), on_cpu(kind)).trained);
    let base = flat(&load(&source, on_cpu(Kind::Float)).trained);
    for kind in [Kind::BFloat16, Kind::Float] {
        export(&source, &adapted(&source, kind, 2e-5), &mut stagger_model::Mesh::alone(), Destination::run(run.path()))
            .unwrap();
        let exact = values("adapter", Kind::Float);
        assert!(share_kept(&base, &exact, &nearest(&exact)) < 0.5);
        let merged = nearest(&values("model", Kind::Float));
        assert!((share_kept(&base, &exact, &merged) - 1.0).abs() < 0.05);
        assert!(values("adapter", Kind::BFloat16).equal(&merged));
    }
}

#[test]
fn a_small_change_in_fp32_to_a_bf16_base_is_exported_exactly_and_survives_being_narrowed() {
    let [first, run] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let source = in_bf16(first.path());
    let weights = load(&source, on_cpu(Kind::Float));
    let base = flat(&weights.trained);
    weights.trained.kept().iter_mut().for_each(|bucket| *bucket *= 1.001);
    let exact = flat(&weights.trained);
    assert!(nearest(&exact).equal(&base));
    let exported = |precision, kind| {
        export(
            &source,
            &weights,
            &mut stagger_model::Mesh::alone(),
            Destination { precision, ..Destination::run(run.path()) },
        )
        .unwrap();
        flat(&load(&open(&run.path().join("model")).unwrap(), on_cpu(kind)).trained)
    };
    assert!(exported(Precision::Auto, Kind::Float).equal(&exact));
    for narrowed in [exported(Precision::Auto, Kind::BFloat16), nearest(&exported(Precision::Bf16, Kind::Float))] {
        assert!((share_kept(&base, &exact, &narrowed) - 1.0).abs() < 0.15);
    }
}

#[test]
fn checkpoints_in_fp8_and_mxfp4_give_the_logits_that_transformers_does() {
    for name in ["fp8", "mxfp4"] {
        let folder = copy(&["qwen2", &format!("encoded/{name}")], "config.json", json!({}));
        let expected: Vec<f32> = serde_json::from_value(read(folder.path().join("logits.json"))).unwrap();
        assert!(logits(folder.path()).allclose(&Tensor::from_slice(&expected), 0.0, 1e-3, false), "{name}");
    }
    let other = copy(&["qwen2"], "config.json", json!({"quantization_config": {"quant_method": "awq"}}));
    assert!(open(other.path()).err().unwrap().contains("quantized by `awq`"));
}
