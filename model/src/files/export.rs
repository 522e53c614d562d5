//! Writes folders that transformers and PEFT load as they are.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, View};
use serde_json::json;
use stagger_common::config::Precision;
use stagger_common::pulse;
use stagger_common::records::{ADAPTER_FOLDER, MODEL_FOLDER};
use stagger_task::{ModelFolder, Tokenizer};
use tch::{Kind, Tensor};

use crate::files::names::{EMBEDDING, HEAD, own_name};
use crate::files::peft::{self, writing};
use crate::files::source::{INDEX_FILE, MERGED, TRAINED_IN_FP32, WEIGHTS_FILE};
use crate::files::stored::{StoredTensor, round_without_bias, shape_of};
use crate::weights::lora::Factors;
use crate::{Frozen, Lora, ModelFiles, Source, Weights, device};

const SHARD_BYTES: usize = 5_000_000_000;
const GENERATION_FILE: &str = "generation_config.json";

#[derive(Clone, Copy)]
pub struct Destination<'a> {
    /// Gets the model's folder and, under LoRA, the adapter's.
    pub folder: &'a Path,
    /// The folder in which the adapter's will lie in the end.
    pub home: &'a Path,
    /// Of the model.
    pub precision: Precision,
}

impl<'a> Destination<'a> {
    pub fn run(folder: &'a Path) -> Self {
        Self { folder, home: folder, precision: Precision::Auto }
    }
}

struct Stored<'a> {
    shape: Vec<usize>,
    dtype: Dtype,
    values: Contents<'a>,
}

enum Contents<'a> {
    /// Worked out, and fetched from the device, only as they are written.
    Trained { name: String, tensor: Tensor, adapter: Option<Factors> },
    /// Of another tower, as its base has them.
    Untouched(&'a [u8]),
}

impl<'a> Stored<'a> {
    fn named(name: &str, tensor: Tensor, kind: Kind, adapter: Option<Factors>) -> (String, Self) {
        let shape = tensor.size().iter().map(|&size| size as usize).collect();
        let dtype = if kind == Kind::BFloat16 { Dtype::BF16 } else { Dtype::F32 };
        (name.into(), Self { shape, dtype, values: Contents::Trained { name: name.into(), tensor, adapter } })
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
        pulse::beat();
        let (name, exact) = match &self.values {
            Contents::Untouched(bytes) => return (*bytes).into(),
            Contents::Trained { name, tensor, adapter: Some(adapter) } => (name, adapter.added_to(tensor)),
            Contents::Trained { name, tensor, adapter: None } => (name, tensor.shallow_clone()),
        };
        let values = match (self.dtype, exact.kind()) {
            (Dtype::BF16, Kind::BFloat16) => exact,
            (Dtype::BF16, _) => round_without_bias(name, &exact).to_kind(Kind::BFloat16),
            _ => exact.to_kind(Kind::Float),
        };
        let mut bytes = vec![0; self.data_len()];
        device::copy_out(&values, &mut bytes);
        bytes.into()
    }

    fn data_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

/// Writes the model. Under LoRA that is the base with the adapter merged in, and the adapter is written too.
///
/// `source` is the model that the run began with. Its small files and its other towers go into the export.
pub fn export(source: &Source, weights: &Weights, to: Destination) -> Result<()> {
    let mut files = source.files.clone();
    if files.file("tokenizer.json").is_some() {
        files.amend_file("tokenizer_config.json", Tokenizer::portable_config(&files)?)?;
        list_stop_tokens(&mut files)?;
    }
    let is_from_bf16 = source.has_bf16_values()?;
    let mut compute = weights.trained.compute();
    if let Some(Frozen { lora, .. }) = &weights.frozen {
        replace(&to.folder.join(ADAPTER_FOLDER), |folder| {
            write_adapter(source, weights, lora, &files, folder, to.home)
        })?;
        files.amend(json!({MERGED: true}))?;
        // Servers narrow fp32 to the nearest bf16 number, which for most weights of such a base is the base's own.
        if is_from_bf16 {
            compute.kind = Kind::BFloat16;
        }
    } else if is_from_bf16 && compute.with(to.precision).kind == Kind::Float {
        files.amend(json!({TRAINED_IN_FP32: true}))?;
    }
    let kind = compute.with(to.precision).kind;
    replace(&to.folder.join(MODEL_FOLDER), |folder| write_model(source, weights, kind, files, folder))
}

fn write_model(source: &Source, weights: &Weights, kind: Kind, mut files: ModelFiles, folder: &Path) -> Result<()> {
    let dtype = if kind == Kind::BFloat16 { "bfloat16" } else { "float32" };
    // Transformers 5 reads the first, and 4 the second.
    files.amend_text_model(json!({"dtype": dtype, "torch_dtype": dtype}))?;
    let mut parameters = parameters(weights, kind);
    if source.architecture.is_nested {
        parameters = among_towers(parameters, source, kind)?;
    }
    write_small_files(&files, folder)?;
    write_weights(parameters, folder, SHARD_BYTES)
}

fn write_adapter(
    source: &Source,
    weights: &Weights,
    lora: &Lora,
    files: &ModelFiles,
    folder: &Path,
    home: &Path,
) -> Result<()> {
    let adapter = match writing::products_of(source)? {
        Some(beneath) => writing::adapter_of(weights, lora, beneath, &source.origin)?,
        // No adapter over the first model gives the start of this run, so that start is written whole.
        None => {
            let start = weights.base().context("adapters have a base")?;
            write_model(source, &start, start.trained.compute().kind, files.clone(), &folder.join(peft::BASE_FOLDER))?;
            let base = std::path::absolute(home)?.join(ADAPTER_FOLDER).join(peft::BASE_FOLDER);
            writing::adapter_of(weights, lora, Default::default(), &base.to_string_lossy())?
        }
    };
    let tensors = adapter.tensors.into_iter().map(|(name, tensor)| Stored::named(&name, tensor, Kind::Float, None));
    write_file(tensors, &folder.join(peft::WEIGHTS_FILE))?;
    // With a config.json, transformers would look for the whole model here.
    let mut files = files.clone();
    files.0.remove("config.json");
    files.0.insert(peft::CONFIG_FILE.into(), format!("{:#}\n", adapter.config).into());
    write_small_files(&files, folder)
}

fn write_small_files(files: &ModelFiles, folder: &Path) -> Result<()> {
    for (name, bytes) in &files.0 {
        let path = folder.join(name);
        std::fs::create_dir_all(path.parent().unwrap_or(folder))?;
        std::fs::write(path, bytes)?;
    }
    Ok(())
}

/// Every tensor that `base` has, under its own name, with the trained values wherever there are some.
fn among_towers<'a>(
    trained: Vec<(String, Stored<'a>)>,
    base: &'a Source,
    kind: Kind,
) -> Result<Vec<(String, Stored<'a>)>> {
    let mut trained = BTreeMap::from_iter(trained);
    let changes = base.changes()?;
    // A tied pair may be stored under the output layer's name alone.
    if !trained.contains_key(HEAD) && !base.stored()?.iter().any(|(name, _)| own_name(name) == EMBEDDING) {
        let embedding = trained.remove(EMBEDDING);
        trained.extend(embedding.map(|values| (HEAD.to_owned(), values)));
    }
    let mut whole = Vec::new();
    for (name, view) in base.stored()? {
        let own = own_name(&name);
        match (trained.remove(&own), changes.get(&own)) {
            (Some(values), _) => whole.push((name, values)),
            // A stored copy of a tied embedding would now be out of date.
            _ if own == HEAD => {}
            (None, Some(changes)) => {
                let stored = StoredTensor::new(&name, &view, &shape_of(&view))?.read();
                let changed = changes.iter().fold(stored, |tensor, change| change.apply(tensor));
                whole.push(Stored::named(&name, changed, kind, None));
            }
            (None, None) => whole.push((name, Stored::untouched(&view))),
        }
    }
    // The base has no output layer if an adapter has parted it from the embedding.
    let prefix =
        if whole.iter().any(|(name, _)| name.starts_with("language_model.model.")) { "language_model." } else { "" };
    whole.extend(trained.remove(HEAD).map(|head| (format!("{prefix}{HEAD}"), head)));
    let lost = trained.keys().next();
    lost.map_or(Ok(whole), |name| anyhow::bail!("the base model has no place for {name}"))
}

fn parameters<'a>(weights: &Weights, kind: Kind) -> Vec<(String, Stored<'a>)> {
    let adapter = |name: &str| weights.adapter(name.strip_suffix(".weight")?);
    weights.of_model().named().map(|(name, tensor)| Stored::named(name, tensor, kind, adapter(name))).collect()
}

/// Training stops at the stop token of the tokenizer and of both configs, and transformers at those of one config alone.
fn list_stop_tokens(files: &mut ModelFiles) -> Result<()> {
    if files.architecture()?.scorer {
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
        write_weights(parameters(&weights, Kind::Float), folder.path(), 100_000).unwrap();
        std::fs::write(folder.path().join("config.json"), &tiny.files.0["config.json"]).unwrap();
        assert!(folder.path().join("model-00004-of-00004.safetensors").exists());
        let again = Source::open(folder.path().to_str().unwrap()).unwrap();
        assert!(load(&again).trained.kept() == weights.trained.kept());
    }
}
