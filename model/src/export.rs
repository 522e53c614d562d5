//! Writes folders that transformers and PEFT load as they are.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use safetensors::{Dtype, View};
use serde_json::json;
use stagger_common::records::{ADAPTER_FOLDER, MODEL_FOLDER};
use tch::{Kind, Tensor};

use crate::source::{INDEX_FILE, WEIGHTS_FILE};
use crate::{Buckets, Lora, ModelFiles, Weights, bridge};

const SHARD_BYTES: usize = 5_000_000_000;

/// A parameter whose bytes are fetched from the device only as they are written.
struct Stored<'a> {
    tensor: &'a Tensor,
    shape: Vec<usize>,
}

impl<'a> Stored<'a> {
    fn new(tensor: &'a Tensor) -> Self {
        Self { tensor, shape: tensor.size().iter().map(|&size| size as usize).collect() }
    }
}

impl View for Stored<'_> {
    fn dtype(&self) -> Dtype {
        if self.tensor.kind() == Kind::BFloat16 { Dtype::BF16 } else { Dtype::F32 }
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let mut bytes = vec![0; self.data_len()];
        bridge::copy_out(self.tensor, &mut bytes);
        bytes.into()
    }

    fn data_len(&self) -> usize {
        self.tensor.numel() * self.tensor.kind().elt_size_in_bytes()
    }
}

/// Writes the model into `run`. Under LoRA it writes the adapter, then merges it into the base, in place, so that
/// the weights must not be used again. `origin` names the base for PEFT.
pub fn export(files: &ModelFiles, weights: &Weights, origin: &str, run: &Path) -> Result<()> {
    let mut whole = &weights.trained;
    if let Some((lora, base)) = &weights.frozen {
        replace(&run.join(ADAPTER_FOLDER), |folder| write_adapter(&weights.trained, *lora, origin, folder))?;
        lora.merge(&weights.trained, base);
        whole = base;
    }
    let (mut files, dtype) =
        (files.clone(), if whole.compute().kind == Kind::BFloat16 { "bfloat16" } else { "float32" });
    // Transformers 5 reads the first, and 4 the second.
    files.amend(json!({"dtype": dtype, "torch_dtype": dtype}))?;
    replace(&run.join(MODEL_FOLDER), |folder| {
        write_weights(whole, folder, SHARD_BYTES)?;
        for (name, bytes) in &files.0 {
            let path = folder.join(name);
            std::fs::create_dir_all(path.parent().unwrap_or(folder))?;
            std::fs::write(path, bytes)?;
        }
        Ok(())
    })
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

fn write_adapter(adapters: &Buckets, lora: Lora, origin: &str, folder: &Path) -> Result<()> {
    let tensors =
        adapters.named().iter().map(|(name, tensor)| (format!("base_model.model.{name}"), Stored::new(tensor)));
    write_file(tensors, &folder.join("adapter_model.safetensors"))?;
    let config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    });
    Ok(std::fs::write(folder.join("adapter_config.json"), format!("{config:#}\n"))?)
}

fn write_weights(weights: &Buckets, folder: &Path, shard_bytes: usize) -> Result<()> {
    let (mut shards, mut room) = (Vec::<Vec<(String, Stored)>>::new(), 0);
    for (name, tensor) in weights.named() {
        let stored = Stored::new(tensor);
        if stored.data_len() > room {
            shards.push(Vec::new());
            room = shard_bytes;
        }
        room = room.saturating_sub(stored.data_len());
        shards.last_mut().expect("a shard was just begun").push((name.clone(), stored));
    }
    let (count, mut weight_map) = (shards.len(), BTreeMap::new());
    for (index, shard) in shards.into_iter().enumerate() {
        let numbered = format!("model-{:05}-of-{count:05}.safetensors", index + 1);
        let file = if count == 1 { WEIGHTS_FILE.to_owned() } else { numbered };
        weight_map.extend(shard.iter().map(|(name, _)| (name.clone(), file.clone())));
        write_file(shard, &folder.join(file))?;
    }
    if count > 1 {
        let index = json!({"metadata": {"total_size": weights.byte_len()}, "weight_map": weight_map});
        std::fs::write(folder.join(INDEX_FILE), format!("{index:#}\n"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Compute, Source};

    #[test]
    fn a_sharded_export_loads_again() {
        let (tiny, folder) = (Source::open("tiny").unwrap(), tempfile::tempdir().unwrap());
        let compute = Compute { device: tch::Device::Cpu, kind: Kind::Float };
        let weights = Weights::load(&tiny, compute).unwrap().trained;
        write_weights(&weights, folder.path(), 100_000).unwrap();
        std::fs::write(folder.path().join("config.json"), &tiny.files.0["config.json"]).unwrap();
        assert!(folder.path().join("model-00004-of-00004.safetensors").exists());
        let again = Weights::load(&Source::open(folder.path().to_str().unwrap()).unwrap(), compute).unwrap();
        assert!(again.trained.to_bytes(Kind::Float) == weights.to_bytes(Kind::Float));
    }
}
