//! Writes folders that transformers and PEFT load as they are.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, View};
use serde_json::json;
use stagger_common::records::{ADAPTER_FOLDER, MODEL_FOLDER};
use stagger_task::hub::Repository;
use stagger_task::{ModelFolder, Tokenizer};
use tch::{Kind, Tensor};

use crate::files::peft;
use crate::files::source::{HEAD, INDEX_FILE, MERGED, WEIGHTS_FILE};
use crate::files::stored::text_name;
use crate::weights::lora;
use crate::{Buckets, Frozen, Lora, ModelFiles, Source, Weights, device};

const SHARD_BYTES: usize = 5_000_000_000;
const GENERATION_FILE: &str = "generation_config.json";

struct Stored<'a> {
    shape: Vec<usize>,
    dtype: Dtype,
    values: Contents<'a>,
}

enum Contents<'a> {
    /// Worked out, and fetched from the device, only as they are written.
    Trained { tensor: Tensor, adapter: Option<Adapter> },
    /// Of another tower, as its base has them.
    Untouched(&'a [u8]),
}

struct Adapter {
    down: Tensor,
    up: Tensor,
    scale: f64,
}

impl<'a> Stored<'a> {
    fn new(tensor: Tensor, kind: Kind, adapter: Option<Adapter>) -> Self {
        let shape = tensor.size().iter().map(|&size| size as usize).collect();
        let dtype = if kind == Kind::BFloat16 { Dtype::BF16 } else { Dtype::F32 };
        Self { shape, dtype, values: Contents::Trained { tensor, adapter } }
    }

    fn untouched(view: &TensorView<'a>) -> Self {
        Self { shape: view.shape().to_vec(), dtype: view.dtype(), values: Contents::Untouched(view.data()) }
    }
}

impl View for Stored<'_> {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let values = match &self.values {
            Contents::Untouched(bytes) => return (*bytes).into(),
            Contents::Trained { tensor, adapter: Some(Adapter { down, up, scale }) } => {
                lora::merged(tensor, down, up, *scale)
            }
            Contents::Trained { tensor, .. } => {
                tensor.to_kind(if self.dtype == Dtype::BF16 { Kind::BFloat16 } else { Kind::Float })
            }
        };
        let mut bytes = vec![0; self.data_len()];
        device::copy_out(&values, &mut bytes);
        bytes.into()
    }

    fn data_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

/// Writes the model into `run`. Under LoRA it also writes the adapter, whose base is `origin`. The model is then the sum
/// of the two in fp32, since bf16 would round most of the adapter away.
///
/// `source` is the model that `origin` named. Its small files and its other towers go into the export as they are.
pub fn export(source: &Source, weights: &Weights, origin: &str, run: &Path) -> Result<()> {
    let mut files = source.files.clone();
    let is_nested = source.architecture.is_nested;
    if let Some(Frozen { lora, .. }) = &weights.frozen {
        replace(&run.join(ADAPTER_FOLDER), |folder| write_adapter(&weights.trained, lora, origin, is_nested, folder))?;
        files.amend(json!({MERGED: true}))?;
    }
    let mut parameters = parameters(weights);
    let dtype = if parameters[0].1.dtype == Dtype::BF16 { "bfloat16" } else { "float32" };
    // Transformers 5 reads the first, and 4 the second.
    files.amend(json!({"dtype": dtype, "torch_dtype": dtype}))?;
    if is_nested {
        let mut text = files.json("config.json")?["text_config"].take();
        text["dtype"] = dtype.into();
        text["torch_dtype"] = dtype.into();
        files.amend(json!({"text_config": text}))?;
        parameters = among_towers(parameters, source)?;
    }
    list_stop_tokens(&mut files)?;
    replace(&run.join(MODEL_FOLDER), |folder| {
        write_weights(parameters, folder, SHARD_BYTES)?;
        for (name, bytes) in &files.0 {
            let path = folder.join(name);
            std::fs::create_dir_all(path.parent().unwrap_or(folder))?;
            std::fs::write(path, bytes)?;
        }
        Ok(())
    })
}

/// Every tensor that `base` has, under its own name, with the trained values wherever there are some.
fn among_towers<'a>(trained: Vec<(String, Stored<'a>)>, base: &'a Source) -> Result<Vec<(String, Stored<'a>)>> {
    let mut trained = BTreeMap::from_iter(trained);
    let mut whole = Vec::new();
    for (name, view) in base.stored()? {
        match trained.remove(&text_name(&name)) {
            Some(values) => whole.push((name, values)),
            // A stored copy of a tied embedding would now be out of date.
            None if text_name(&name) == HEAD => {}
            None => whole.push((name, Stored::untouched(&view))),
        }
    }
    let lost = trained.keys().next();
    lost.map_or(Ok(whole), |name| anyhow::bail!("the base model has no place for {name}"))
}

fn parameters<'a>(weights: &Weights) -> Vec<(String, Stored<'a>)> {
    let kind = if weights.frozen.is_some() { Kind::Float } else { weights.trained.compute().kind };
    let adapter = |name: &str| {
        let module = name.strip_suffix(".weight")?;
        let halves = ["A", "B"].map(|half| format!("{module}.lora_{half}.weight"));
        let [down, up] = halves.map(|half| weights.trained.stacked(&half, &half));
        Some(Adapter { down: down?, up: up?, scale: weights.frozen.as_ref()?.lora.scale() })
    };
    weights
        .of_model()
        .named()
        .map(|(name, tensor)| (name.to_owned(), Stored::new(tensor, kind, adapter(name))))
        .collect()
}

/// Training stops at the stop token of the tokenizer and of both configs, and transformers at those of one config alone.
fn list_stop_tokens(files: &mut ModelFiles) -> Result<()> {
    if files.file("tokenizer.json").is_none() || files.architecture()?.scorer {
        return Ok(());
    }
    let mut ids = Tokenizer::new(files)?.stop_ids().to_vec();
    let mut seen = BTreeSet::new();
    ids.retain(|id| seen.insert(*id));
    let read = files.json(if files.file(GENERATION_FILE).is_some() { GENERATION_FILE } else { "config.json" })?;
    let listed = &read["eos_token_id"];
    if ids.iter().all(|id| listed == id || listed.as_array().is_some_and(|listed| listed.contains(&json!(id)))) {
        return Ok(());
    }
    // With that mark, transformers would take the ids from config.json again.
    let fields = json!({
        "eos_token_id": ids,
        "bos_token_id": read["bos_token_id"],
        "pad_token_id": read["pad_token_id"],
        "_from_model_config": false,
    });
    files.amend_file(GENERATION_FILE, fields)
}

/// `folder` appears, or is replaced, only once `fill` has made the new one whole.
fn replace(folder: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let partial = folder.with_extension("partial");
    let write = || -> Result<()> {
        std::fs::create_dir_all(&partial)?;
        fill(&partial)?;
        if folder.exists() {
            std::fs::remove_dir_all(folder)?;
        }
        Ok(std::fs::rename(&partial, folder)?)
    };
    write().with_context(|| format!("cannot write {}", folder.display()))
}

fn write_file<'a>(tensors: impl IntoIterator<Item = (String, Stored<'a>)>, path: &Path) -> Result<()> {
    Ok(safetensors::serialize_to_file(tensors, Some([("format".into(), "pt".into())].into()), path)?)
}

fn write_adapter(adapters: &Buckets, lora: &Lora, origin: &str, is_nested: bool, folder: &Path) -> Result<()> {
    let mut tensors = Vec::new();
    let mut modules = Vec::new();
    for (name, tensor) in adapters.named() {
        let path = if is_nested { name.replacen("model.", "model.language_model.", 1) } else { name.to_owned() };
        tensors.push((format!("base_model.model.{path}"), Stored::new(tensor, adapters.compute().kind, None)));
        modules.extend(name.rsplit('.').nth(2).filter(|module| !modules.contains(module)));
    }
    write_file(tensors, &folder.join(peft::WEIGHTS_FILE))?;
    // A vision tower has modules of the same names.
    let targets =
        if is_nested { json!(format!(r".*language_model\..*\.({})", modules.join("|"))) } else { json!(modules) };
    let repository = Repository::parse(origin).filter(|_| !Path::new(origin).exists());
    let config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": repository.map_or(origin.into(), Repository::id),
        "revision": repository.and_then(|repository| repository.revision),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": targets,
    });
    Ok(std::fs::write(folder.join(peft::CONFIG_FILE), format!("{config:#}\n"))?)
}

fn write_weights(parameters: Vec<(String, Stored)>, folder: &Path, shard_bytes: usize) -> Result<()> {
    let total_size: usize = parameters.iter().map(|(_, stored)| stored.data_len()).sum();
    let mut shards = Vec::<Vec<(String, Stored)>>::new();
    let mut left = 0;
    for (name, stored) in parameters {
        if stored.data_len() > left {
            shards.push(Vec::new());
            left = shard_bytes;
        }
        left = left.saturating_sub(stored.data_len());
        shards.last_mut().expect("a shard was just begun").push((name, stored));
    }
    let count = shards.len();
    let mut weight_map = BTreeMap::new();
    for (index, shard) in shards.into_iter().enumerate() {
        let numbered = format!("model-{:05}-of-{count:05}.safetensors", index + 1);
        let file = if count == 1 { WEIGHTS_FILE.to_owned() } else { numbered };
        weight_map.extend(shard.iter().map(|(name, _)| (name.clone(), file.clone())));
        write_file(shard, &folder.join(file))?;
    }
    if count > 1 {
        let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
        std::fs::write(folder.join(INDEX_FILE), format!("{index:#}\n"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Compute, Holding, Values};

    #[test]
    fn a_sharded_export_loads_again() {
        let tiny = Source::open("tiny").unwrap();
        let folder = tempfile::tempdir().unwrap();
        let compute = Compute { device: tch::Device::Cpu, kind: Kind::Float };
        let load = |source| Weights::load(Values::Stored(source), Holding::plain(compute)).unwrap();
        let weights = load(&tiny);
        write_weights(parameters(&weights), folder.path(), 100_000).unwrap();
        std::fs::write(folder.path().join("config.json"), &tiny.files.0["config.json"]).unwrap();
        assert!(folder.path().join("model-00004-of-00004.safetensors").exists());
        let again = Source::open(folder.path().to_str().unwrap()).unwrap();
        assert!(load(&again).trained.kept() == weights.trained.kept());
    }
}
