//! Writes a model folder that transformers loads as it is.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use safetensors::{Dtype, View};
use serde_json::json;
use tch::{Kind, Tensor};

use crate::source::{INDEX_FILE, WEIGHTS_FILE};
use crate::{ModelFiles, Weights, bridge};

const SHARD_BYTES: usize = 5_000_000_000;

/// A parameter whose bytes are fetched from the device only as they are written.
struct Stored<'a> {
    tensor: &'a Tensor,
    shape: Vec<usize>,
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

/// `folder` appears, or is replaced, only once the new one is whole.
pub fn export(files: &ModelFiles, weights: &Weights, folder: &Path) -> Result<()> {
    let partial = folder.with_extension("partial");
    let write = || -> Result<()> {
        std::fs::create_dir_all(&partial)?;
        write_weights(weights, &partial, SHARD_BYTES)?;
        for (name, bytes) in &files.0 {
            std::fs::write(partial.join(name), bytes)?;
        }
        let mut config = files.json("config.json")?;
        let dtype = if weights.embedding.kind() == Kind::BFloat16 { "bfloat16" } else { "float32" };
        // Transformers 5 reads the first, and 4 the second.
        (config["dtype"], config["torch_dtype"]) = (dtype.into(), dtype.into());
        std::fs::write(partial.join("config.json"), format!("{config:#}\n"))?;
        if folder.exists() {
            std::fs::remove_dir_all(folder)?;
        }
        Ok(std::fs::rename(&partial, folder)?)
    };
    write().with_context(|| format!("cannot write {}", folder.display()))
}

fn write_weights(weights: &Weights, folder: &Path, shard_bytes: usize) -> Result<()> {
    let (mut shards, mut room) = (Vec::<Vec<(&str, Stored)>>::new(), 0);
    for (name, tensor) in weights.named() {
        let stored = Stored { tensor, shape: tensor.size().iter().map(|&size| size as usize).collect() };
        if stored.data_len() > room {
            shards.push(Vec::new());
            room = shard_bytes;
        }
        room = room.saturating_sub(stored.data_len());
        shards.last_mut().expect("a shard was just begun").push((name, stored));
    }
    let (count, mut weight_map) = (shards.len(), BTreeMap::new());
    for (index, shard) in shards.into_iter().enumerate() {
        let numbered = format!("model-{:05}-of-{count:05}.safetensors", index + 1);
        let file = if count == 1 { WEIGHTS_FILE.to_owned() } else { numbered };
        weight_map.extend(shard.iter().map(|(name, _)| (*name, file.clone())));
        safetensors::serialize_to_file(shard, Some([("format".into(), "pt".into())].into()), &folder.join(file))?;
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
        let weights = Weights::load(&tiny, compute, 1).unwrap();
        write_weights(&weights, folder.path(), 100_000).unwrap();
        std::fs::write(folder.path().join("config.json"), tiny.files.get("config.json").unwrap()).unwrap();
        assert!(folder.path().join("model-00004-of-00004.safetensors").exists());
        let again = Weights::load(&Source::open(folder.path().to_str().unwrap()).unwrap(), compute, 1).unwrap();
        assert!(again.to_bytes() == weights.to_bytes());
    }
}
