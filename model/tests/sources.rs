//! Models as other libraries save them, and exports as those will read them.

mod support;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use stagger_common::config::Kernels;
use stagger_model::{Buckets, Compute, Decoder, Source, Values, export};
use support::{load, to_train};
use tch::{Device, Kind, Tensor};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/pytorch");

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

#[test]
fn an_adapter_gives_peft_s_logits_alone_and_beside_its_base() {
    let expected = read(format!("{FIXTURES}/adapter/expected.json").into());
    let expected = Tensor::from_slice(&serde_json::from_value::<Vec<f32>>(expected["logits"].clone()).unwrap());
    let base = json!({"base_model_name_or_path": format!("{FIXTURES}/qwen2")});
    for (fixtures, changes) in [(&["adapter"][..], base), (&["adapter", "qwen2"], json!({}))] {
        assert!(logits(copy(fixtures, "adapter_config.json", changes).path()).allclose(&expected, 0.0, 1e-4, false));
    }
    assert!(!logits(&Path::new(FIXTURES).join("qwen2")).allclose(&expected, 0.0, 0.1, false));
}

#[test]
fn an_adapter_that_would_be_applied_wrongly_is_refused() {
    for (fixtures, changes, expected) in [
        (&["adapter"][..], json!({"base_model_name_or_path": "gone"}), "it is an adapter, and needs its base"),
        (&["adapter", "qwen2"], json!({"use_dora": true}), "`use_dora` is not supported"),
        (&["adapter", "qwen2"], json!({"init_lora_weights": "pissa"}), "`init_lora_weights` is not supported"),
        (&["adapter", "qwen3"], json!({}), "lora_B.weight has shape"),
    ] {
        let refusal = open(copy(fixtures, "adapter_config.json", changes).path()).err().unwrap();
        assert!(refusal.contains(expected), "{refusal}");
    }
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
    export(&source, &load(&source, on_cpu(Kind::Float)), "", folder.path()).unwrap();
    let written = read(folder.path().join("model/generation_config.json"));
    assert_eq!((&written["eos_token_id"], &written["top_k"]), (&json!([1, 5]), &json!(7)));
}

#[test]
fn a_small_adapter_on_a_bf16_base_survives_the_export_and_a_load_in_bf16() {
    let (source, run) = (Source::open("tiny").unwrap(), tempfile::tempdir().unwrap());
    let weights = to_train(Values::Stored(&source), on_cpu(Kind::BFloat16), 2);
    for (_, up) in weights.trained.named().filter(|(name, _)| name.contains("lora_B")) {
        let _ = up.shallow_clone().fill_(2e-5);
    }
    export(&source, &weights, "tiny", run.path()).unwrap();
    let flat = |all: &Buckets| {
        Tensor::cat(&Vec::from_iter(all.named().map(|(_, tensor)| tensor.flatten(0, -1).to_kind(Kind::Double))), 0)
    };
    let base = flat(&weights.frozen.as_ref().unwrap().base);
    let change = |kind| flat(&load(&open(&run.path().join("model")).unwrap(), on_cpu(kind)).trained) - &base;
    let exact = change(Kind::Float);
    let kept = |change: Tensor| (change.dot(&exact) / exact.dot(&exact)).double_value(&[]);
    let nearest = (&base + &exact).to_kind(Kind::BFloat16).to_kind(Kind::Double) - &base;
    assert!(kept(nearest) < 0.5 && (kept(change(Kind::BFloat16)) - 1.0).abs() < 0.05);
}
