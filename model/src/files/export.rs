//! Writes folders that transformers and PEFT load as they are.
//!
//! All learners take part. They go through the buckets together, and each writes some tensors of each, so that none ever
//! holds more of a sharded model than it does in training.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use stagger_common::config::Precision;
use stagger_common::pulse;
use stagger_common::records::{ADAPTER_FOLDER, MODEL_FOLDER};
use stagger_task::{ModelFolder, Tokenizer};
use tch::{Kind, Tensor};

use crate::architecture::spec::{Named, Stack};
use crate::files::encoded::{self, Encoded};
use crate::files::names::{EMBEDDING, HEAD, own_name};
use crate::files::peft::change::Change;
use crate::files::peft::{self, writing};
use crate::files::source::{MERGED, TRAINED_IN_FP32};
use crate::files::stored::{StoredTensor, bytes_of, round_without_bias, shape_of};
use crate::files::writing::{Described, TensorFiles};
use crate::{Frozen, Lora, Mesh, ModelFiles, Source, Weights};

const SHARD_BYTES: usize = 5_000_000_000;
/// So many numbers are copied out at a time, since an embedding may take gigabytes.
const WRITTEN_AT_ONCE: i64 = 1 << 25;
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

/// One tensor of an export. Its values are worked out, and fetched from the device, only as it is written.
struct Entry<'a> {
    described: Described,
    /// The bucket at whose turn it is written.
    bucket: usize,
    contents: Contents<'a>,
}

enum Contents<'a> {
    /// Some of the model's own, end to end, with any adapters merged in.
    Trained(Vec<Named>),
    /// Of another tower, which its base has in FP8.
    Encoded(Encoded<'a>),
    /// Of another tower, as its base has it, and with whatever the adapters of that base do to it.
    Untouched(TensorView<'a>, Vec<Change<'a>>),
}

fn describe(name: &str, shape: &[i64], kind: Kind) -> Described {
    let dtype = if kind == Kind::BFloat16 { Dtype::BF16 } else { Dtype::F32 };
    Described { name: name.into(), dtype, shape: shape.iter().map(|size| *size as usize).collect() }
}

/// `name` seeds the rounding.
fn narrowed(name: &str, exact: Tensor, dtype: Dtype) -> Tensor {
    match (dtype, exact.kind()) {
        (Dtype::BF16, Kind::BFloat16) => exact,
        (Dtype::BF16, _) => round_without_bias(name, &exact).to_kind(Kind::BFloat16),
        _ => exact.to_kind(Kind::Float),
    }
}

impl Entry<'_> {
    fn write(&self, weights: &Weights, files: &TensorFiles) -> Result<()> {
        pulse::beat();
        let Described { name, dtype, .. } = &self.described;
        let values = match &self.contents {
            Contents::Trained(tensors) => return self.write_trained(tensors, weights, files),
            Contents::Untouched(view, changes) if changes.is_empty() => return files.write(name, 0, view.data()),
            Contents::Untouched(view, changes) => {
                let stored = StoredTensor::new(name, view, &shape_of(view))?.read();
                changes.iter().fold(stored, |tensor, change| change.apply(tensor))
            }
            Contents::Encoded(encoded) => encoded.read(),
        };
        files.write(name, 0, &bytes_of(&narrowed(name, values, *dtype)))
    }

    fn write_trained(&self, tensors: &[Named], weights: &Weights, files: &TensorFiles) -> Result<()> {
        let mut written = 0;
        for tensor in tensors {
            let orientation = weights.architecture.orientation(&tensor.0);
            for (index, piece) in weights.merged(tensor).enumerate() {
                pulse::beat();
                let stored = orientation.to_stored(if orientation.is_transposed { piece.unsqueeze(0) } else { piece });
                let seed = if index == 0 { tensor.0.clone() } else { format!("{} {index}", tensor.0) };
                for values in narrowed(&seed, stored, self.described.dtype).reshape(-1).split(WRITTEN_AT_ONCE, 0) {
                    let bytes = bytes_of(&values);
                    files.write(&self.described.name, written, &bytes)?;
                    written += bytes.len();
                }
            }
        }
        Ok(())
    }
}

/// Writes the model. Under LoRA that is the base with the adapter merged in, and the adapter is written too.
///
/// `source` is the model that the run began with. Its small files and its other towers go into the export. Every rank
/// must call this.
pub fn export(source: &Source, weights: &Weights, mesh: &mut Mesh, to: Destination) -> Result<()> {
    let mut files = source.files.clone();
    if files.file("tokenizer.json").is_some() {
        files.amend_file("tokenizer_config.json", Tokenizer::portable_config(&files)?)?;
        list_stop_tokens(&mut files)?;
    }
    let is_from_bf16 = source.has_bf16_values()?;
    let mut compute = weights.trained.compute();
    if let Some(Frozen { lora, .. }) = &weights.frozen {
        replace(&to.folder.join(ADAPTER_FOLDER), mesh, |folder, mesh| {
            write_adapter(source, weights, lora, &files, mesh, Destination { folder, ..to })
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
    replace(&to.folder.join(MODEL_FOLDER), mesh, |folder, mesh| write_model(source, weights, kind, files, mesh, folder))
}

fn write_model(
    source: &Source,
    weights: &Weights,
    kind: Kind,
    mut files: ModelFiles,
    mesh: &mut Mesh,
    folder: &Path,
) -> Result<()> {
    let dtype = if kind == Kind::BFloat16 { "bfloat16" } else { "float32" };
    // Transformers 5 reads the first, and 4 the second.
    files.amend_text_model(json!({"dtype": dtype, "torch_dtype": dtype}))?;
    let mut entries = parameters(weights, kind);
    if source.architecture.is_nested {
        entries = among_towers(entries, source, kind)?;
    }
    if mesh.rank() == 0 {
        write_small_files(&files, folder)?;
    }
    write_weights(entries, weights, mesh, folder, SHARD_BYTES)
}

fn write_adapter(
    source: &Source,
    weights: &Weights,
    lora: &Lora,
    files: &ModelFiles,
    mesh: &mut Mesh,
    Destination { folder, home, .. }: Destination,
) -> Result<()> {
    let (beneath, base) = match writing::products_of(source)? {
        Some(beneath) => (beneath, source.origin.clone()),
        // No adapter over the first model gives the start of this run, so that start is written whole.
        None => {
            let start = weights.base().context("adapters have a base")?;
            let kind = start.trained.compute().kind;
            write_model(source, &start, kind, files.clone(), mesh, &folder.join(peft::BASE_FOLDER))?;
            let base = std::path::absolute(home)?.join(ADAPTER_FOLDER).join(peft::BASE_FOLDER);
            (Default::default(), base.to_string_lossy().into_owned())
        }
    };
    if mesh.rank() > 0 {
        return Ok(());
    }
    let adapter = writing::adapter_of(weights, lora, beneath, &base)?;
    let described = adapter.tensors.iter().map(|(name, tensor)| describe(name, &tensor.size(), Kind::Float));
    let file = TensorFiles::new(folder, [(peft::WEIGHTS_FILE.into(), described.collect())])?;
    file.create()?;
    adapter.tensors.iter().try_for_each(|(name, tensor)| file.write(name, 0, &bytes_of(tensor)))?;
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
fn among_towers<'a>(trained: Vec<Entry<'a>>, base: &'a Source, kind: Kind) -> Result<Vec<Entry<'a>>> {
    let mut trained = BTreeMap::from_iter(trained.into_iter().map(|entry| (entry.described.name.clone(), entry)));
    let mut changes = base.changes()?;
    let renamed = |entry: Entry<'a>, name: String| Entry { described: Described { name, ..entry.described }, ..entry };
    // A tied pair may be stored under the output layer's name alone.
    if !trained.contains_key(HEAD) && !base.stored()?.iter().any(|(name, _)| own_name(name) == EMBEDDING) {
        let embedding = trained.remove(EMBEDDING);
        trained.extend(embedding.map(|values| (HEAD.to_owned(), values)));
    }
    let mut whole = Vec::new();
    let stored = base.stored()?;
    for (name, view) in stored.clone().into_iter().filter(|(name, _)| !(base.is_encoded && encoded::is_scale(name))) {
        let own = own_name(&name);
        if let Some(entry) = trained.remove(&own) {
            whole.push(renamed(entry, name));
        } else if let Some(Stack { tensors, shape, .. }) = base.architecture.stacks().find(|stack| stack.joined == own)
        {
            let bucket = tensors.iter().filter_map(|(part, _)| trained.remove(part)).fold(0, |_, part| part.bucket);
            whole.push(Entry {
                described: describe(&name, shape, kind),
                bucket,
                contents: Contents::Trained(tensors.clone()),
            });
        } else if let Some(encoded) = Encoded::find(&stored, &name, &shape_of(&view), base.fp8_block)? {
            whole.push(Entry {
                described: describe(&name, &shape_of(&view), kind),
                bucket: 0,
                contents: Contents::Encoded(encoded),
            });
        // A stored copy of a tied embedding would now be out of date.
        } else if own != HEAD {
            let changes = changes.remove(&own).unwrap_or_default();
            let mut described = describe(&name, &shape_of(&view), kind);
            if changes.is_empty() {
                described.dtype = view.dtype();
            }
            whole.push(Entry { described, bucket: 0, contents: Contents::Untouched(view, changes) });
        }
    }
    // The base has no output layer if an adapter has parted it from the embedding.
    let has_prefix = whole.iter().any(|entry| entry.described.name.starts_with("language_model.model."));
    let prefix = if has_prefix { "language_model." } else { "" };
    whole.extend(trained.remove(HEAD).map(|head| renamed(head, format!("{prefix}{HEAD}"))));
    let lost = trained.keys().next();
    lost.map_or(Ok(whole), |name| anyhow::bail!("the base model has no place for {name}"))
}

fn parameters<'a>(weights: &Weights, kind: Kind) -> Vec<Entry<'a>> {
    let mut entries = Vec::new();
    for (bucket, tensors) in weights.architecture.buckets().into_iter().enumerate() {
        let entry = |tensor: Named| Entry {
            described: describe(&tensor.0, &weights.architecture.orientation(&tensor.0).stored_shape(&tensor.1), kind),
            bucket,
            contents: Contents::Trained(vec![tensor]),
        };
        entries.extend(tensors.into_iter().map(entry));
    }
    entries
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

/// `folder` appears, or is replaced, only once `fill` has made the new one whole on every rank.
fn replace(folder: &Path, mesh: &mut Mesh, fill: impl FnOnce(&Path, &mut Mesh) -> Result<()>) -> Result<()> {
    let partial = folder.with_extension("partial");
    let write = || -> Result<()> {
        std::fs::create_dir_all(&partial)?;
        fill(&partial, mesh)?;
        mesh.meet()?;
        if mesh.rank() > 0 {
            return Ok(());
        }
        if folder.exists() {
            std::fs::remove_dir_all(folder)?;
        }
        Ok(std::fs::rename(&partial, folder)?)
    };
    write().with_context(|| format!("cannot write {}", folder.display()))
}

fn write_weights(
    entries: Vec<Entry>,
    weights: &Weights,
    mesh: &mut Mesh,
    folder: &Path,
    most_bytes: usize,
) -> Result<()> {
    let files =
        TensorFiles::of_model(folder, entries.iter().map(|entry| entry.described.clone()).collect(), most_bytes)?;
    if mesh.rank() == 0 {
        files.create()?;
    }
    mesh.meet()?;
    // Listing the folder makes a network file system look again.
    folder.read_dir()?.for_each(drop);
    let (rank, size) = (mesh.rank(), mesh.size());
    for bucket in 0..weights.blocks.len() + 2 {
        weights.of_model().enter(mesh, bucket)?;
        let in_turn = (bucket..).zip(entries.iter().filter(|entry| entry.bucket == bucket));
        in_turn.filter(|(turn, _)| turn % size == rank).try_for_each(|(_, entry)| entry.write(weights, &files))?;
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
        write_weights(parameters(&weights, Kind::Float), &weights, &mut Mesh::alone(), folder.path(), 100_000).unwrap();
        std::fs::write(folder.path().join("config.json"), &tiny.files.0["config.json"]).unwrap();
        assert!(folder.path().join("model-00004-of-00004.safetensors").exists());
        let again = Source::open(folder.path().to_str().unwrap()).unwrap();
        assert!(load(&again).trained.kept() == weights.trained.kept());
    }
}
