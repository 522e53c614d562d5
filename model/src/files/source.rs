//! Where a model comes from: the binary, a folder, or the Hugging Face Hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use safetensors::{SafeTensors, tensor::TensorView};
use serde::Deserialize;
use serde_json::{Value, json};
use stagger_common::{pulse, terminal};
use stagger_task::ModelFolder;
use stagger_task::hub::Repository;
use tch::Tensor;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::Architecture;
use crate::architecture::config_file::Keys;
use crate::bridge::MappedFile;
use crate::family::{CLASSIFIER, text_config};
use crate::files::peft::{self, Adapter};
use crate::files::stored::{StoredTensor, text_name};

/// The field of config.json which says that the weights are a base and an adapter, added up in fp32.
pub(crate) const MERGED: &str = "has_merged_adapter";
pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";
/// An adapter's base may be an adapter in turn, up to this depth.
const MAX_ADAPTERS: usize = 8;
pub(crate) const WEIGHTS_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";
/// What a model has besides its weights. All of it goes into an export unchanged.
const SMALL_FILES: [&str; 15] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
];

/// The files of a built-in model, with its weights last.
macro_rules! embedded {
    ($folder:literal) => { embedded!($folder: "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors") };
    ($folder:literal: $($name:literal),*) => { [$(($name, &include_bytes!(concat!("../../", $folder, "/", $name))[..])),*] };
}

/// A model's config and tokenizer files, by name.
#[derive(Clone, Debug, Default)]
pub struct ModelFiles(pub BTreeMap<String, Bytes>);

impl ModelFolder for ModelFiles {
    fn stored(&self, name: &str) -> Option<&[u8]> {
        self.0.stored(name)
    }
}

impl ModelFiles {
    /// Those of a folder or a Hub id, which needs no more than a config.json. No weights are fetched. Nothing, for a model that
    /// is built in or an adapter.
    pub fn without_weights(model: &str) -> Result<Option<Self>> {
        let folder = match Repository::parse(model) {
            _ if model != Source::TINY && Path::new(model).is_dir() => model.into(),
            Some(repository) => repository.model(&["config.json", peft::CONFIG_FILE])?,
            None => return Ok(None),
        };
        (!folder.join(peft::CONFIG_FILE).exists()).then(|| small_files(&folder)).transpose()
    }

    /// Sets the fields of `changes` in config.json.
    pub fn amend(&mut self, changes: Value) -> Result<()> {
        self.amend_file("config.json", changes)
    }

    pub(crate) fn amend_file(&mut self, file: &str, changes: Value) -> Result<()> {
        let mut config = self.json(file)?;
        changes.as_object().into_iter().flatten().for_each(|(name, value)| config[name] = value.clone());
        self.0.insert(file.into(), format!("{config:#}\n").into());
        Ok(())
    }

    pub fn architecture(&self) -> Result<Architecture> {
        Architecture::from_json(self.required("config.json")?).context("config.json")
    }
}

/// A model whose files are at hand, and whose weights have the names and shapes that its config promises.
#[derive(Clone)]
pub struct Source {
    pub files: ModelFiles,
    pub architecture: Architecture,
    /// Absent for the built-in model.
    pub folder: Option<PathBuf>,
    shards: Vec<(String, Bytes)>,
    /// Those of the shards that are files.
    maps: Vec<MappedFile>,
    /// Added to the shards' weights, in this order.
    adapters: Vec<Adapter>,
    /// Of config.json as it is stored.
    config_hash: u64,
    /// The head is that of a new scorer, and starts at 0.
    lacks_head: bool,
}

impl Source {
    pub const TINY: &str = "tiny";
    pub const TINY_CALCULATOR: &str = "tiny-calculator";

    /// Opens `tiny`, a folder or a Hub id, which is downloaded into the cache that Python shares.
    pub fn open(model: &str) -> Result<Self> {
        Self::open_within(model, 0)
    }

    /// `depth` counts the adapters that lie over it.
    fn open_within(model: &str, depth: usize) -> Result<Self> {
        let open = || {
            let folder = match Repository::parse(model) {
                _ if model == Self::TINY => return Self::built_in(embedded!("tiny")),
                // The user's own folder of this name wins.
                _ if model == Self::TINY_CALCULATOR && !Path::new(model).is_dir() => {
                    return Self::built_in(embedded!("tiny-calculator"));
                }
                _ if Path::new(model).is_dir() => model.into(),
                _ if Path::new(model).exists() => bail!("this is a file; give the folder that holds config.json"),
                Some(repository) => download(repository)?,
                _ => bail!("there is no such folder; give `tiny`, a folder, or a Hub id such as owner/name"),
            };
            let mut source = match folder.join(peft::CONFIG_FILE).exists() {
                true => Self::from_adapter(&folder, depth)?,
                false => Self::from_folder(&folder)?,
            };
            source.untie_a_stored_head()?;
            let _ = source.parameters()?;
            Ok(source)
        };
        open().with_context(|| format!("cannot load the model `{model}`"))
    }

    /// Its base lies beside it or, if not, where its config says.
    fn from_adapter(folder: &Path, depth: usize) -> Result<Self> {
        ensure!(depth < MAX_ADAPTERS, "the adapters' bases go round in a circle");
        let adapter = Adapter::open(folder)?;
        let mut source = if [WEIGHTS_FILE, INDEX_FILE].iter().any(|name| folder.join(name).exists()) {
            Self::from_folder(folder)?
        } else {
            Self::open_within(&adapter.base, depth + 1).context("it is an adapter, and needs its base")?
        };
        let own = small_files(folder)?.0.into_iter().filter(|(name, _)| name != "config.json");
        source.files.0.extend(own);
        source.files.amend(json!({MERGED: true}))?;
        source.adapters.push(adapter);
        Ok(Self { folder: Some(folder.to_owned()), ..source })
    }

    /// As in transformers, an output layer that differs from the embedding wins over a config that ties the two.
    fn untie_a_stored_head(&mut self) -> Result<()> {
        let stored = self.by_text_name()?;
        let differ = stored.get(HEAD).zip(stored.get(EMBEDDING)).is_some_and(|(a, b)| a.data() != b.data());
        if self.architecture.tied && !self.architecture.scorer && differ {
            terminal::warn(format!("config.json has `tie_word_embeddings`, but {HEAD} differs, and is used"));
            self.files.amend(json!({"tie_word_embeddings": false}))?;
            self.architecture.tied = false;
        }
        Ok(())
    }

    pub(crate) fn has_merged_adapter(&self) -> bool {
        self.files.json("config.json").is_ok_and(|config| config[MERGED] == true)
    }

    /// The same model as a sequence classifier with one output, if it is not one already.
    pub fn into_scorer(mut self) -> Result<Self> {
        if !self.architecture.scorer {
            if self.architecture.is_nested {
                // A scorer is a new model, and leaves the other towers behind.
                let text = text_config(&Keys(serde_json::from_slice(self.files.required("config.json")?)?))?;
                self.files.0.insert("config.json".into(), Value::from(text.0).to_string().into());
                self.architecture.is_nested = false;
            }
            let class = format!("{}{CLASSIFIER}", self.architecture.class);
            self.files
                .amend(json!({"architectures": [class], "id2label": {"0": "score"}, "label2id": {"score": 0}}))?;
            (self.architecture.scorer, self.lacks_head) = (true, true);
        }
        Ok(self)
    }

    fn built_in(all: [(&str, &'static [u8]); 4]) -> Result<Self> {
        let [small @ .., weights] = all.map(|(name, bytes)| (name.to_owned(), Bytes::from_static(bytes)));
        Self::new(ModelFiles(small.into()), None, vec![weights])
    }

    fn new(files: ModelFiles, folder: Option<PathBuf>, shards: Vec<(String, Bytes)>) -> Result<Self> {
        let architecture = files.architecture()?;
        let config_hash = xxh3_64(files.required("config.json")?);
        Ok(Self {
            files,
            architecture,
            folder,
            shards,
            maps: Vec::new(),
            adapters: Vec::new(),
            config_hash,
            lacks_head: false,
        })
    }

    fn from_folder(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let files = small_files(folder)?;
        files.architecture()?;
        let names = if folder.join(WEIGHTS_FILE).exists() {
            BTreeSet::from([WEIGHTS_FILE.to_owned()])
        } else {
            let index = std::fs::read(folder.join(INDEX_FILE))
                .map_err(|_| anyhow!("there is no {WEIGHTS_FILE}; save the model with safetensors weights"))?;
            serde_json::from_slice::<Index>(&index).context(INDEX_FILE)?.weight_map.into_values().collect()
        };
        let map = |name: &String| MappedFile::open(&folder.join(name)).with_context(|| format!("cannot read {name}"));
        let maps = names.iter().map(map).collect::<Result<Vec<_>>>()?;
        let shards = names.into_iter().zip(maps.iter().cloned().map(Bytes::from_owner)).collect();
        Ok(Self { maps, ..Self::new(files, Some(folder.to_owned()), shards)? })
    }

    /// Every tensor of every shard, by name.
    pub(crate) fn stored(&self) -> Result<BTreeMap<String, TensorView<'_>>> {
        let mut stored = BTreeMap::new();
        for (name, bytes) in &self.shards {
            let shard = SafeTensors::deserialize(bytes);
            stored.extend(shard.with_context(|| format!("{name} is damaged; download or save it again"))?.tensors());
        }
        Ok(stored)
    }

    fn by_text_name(&self) -> Result<BTreeMap<String, TensorView<'_>>> {
        Ok(self.stored()?.into_iter().map(|(name, tensor)| (text_name(&name), tensor)).collect())
    }

    /// Tells models of one shape apart, from a little of each parameter, whichever way they are sharded.
    pub fn fingerprint(&self) -> Result<u64> {
        self.hash(4096, 0)
    }

    /// Differs if any weight does, or config.json.
    pub fn content_hash(&self) -> Result<u64> {
        self.hash(usize::MAX, self.config_hash)
    }

    fn hash(&self, bytes_of_each: usize, seed: u64) -> Result<u64> {
        let mut hash = Xxh3::with_seed(seed);
        for tensor in self.stored()?.values() {
            pulse::beat();
            hash.update(&tensor.data()[..bytes_of_each.min(tensor.data().len())]);
        }
        for adapter in &self.adapters {
            hash.update(&adapter.weights);
            hash.update(&adapter.alpha.to_le_bytes());
        }
        Ok(hash.digest())
    }

    /// What another host's copy of a model must agree on, by the name of each part.
    pub fn identity(files: &ModelFiles, fingerprint: u64) -> [(&'static str, u64); 3] {
        let hash = |name: &str| xxh3_64(files.file(name).unwrap_or_default());
        [("config.json", hash("config.json")), ("tokenizer.json", hash("tokenizer.json")), ("weights", fingerprint)]
    }

    /// Each stored parameter with its name, in the order of the architecture's buckets, read as it is taken.
    pub fn parameters(&self) -> Result<impl Iterator<Item = (String, Tensor)>> {
        let stored = self.by_text_name()?;
        let mut wanted = self.architecture.buckets().concat();
        wanted.pop_if(|_| self.lacks_head);
        let find = |(name, shape): &(String, Vec<i64>)| {
            // A model saved without its output layer has no `model.` prefix, and a tied pair may be stored as either.
            let tensor = stored.get(name).or_else(|| stored.get(name.strip_prefix("model.")?));
            let tensor = tensor.or_else(|| stored.get(HEAD).filter(|_| name == EMBEDDING && self.architecture.tied));
            let tensor = tensor.with_context(|| format!("the weights lack {name}, which config.json calls for"))?;
            Ok((name.clone(), StoredTensor::new(name, tensor, shape)?))
        };
        let found = wanted.iter().map(find).collect::<Result<Vec<_>>>()?;
        if self.lacks_head && !self.architecture.tied {
            // A scorer has no use for the output layer, which an adapter may change all the same.
            wanted.push((HEAD.into(), vec![self.architecture.vocabulary, self.architecture.hidden]));
        }
        let changes = self.adapters.iter().map(|adapter| adapter.changes(&wanted)).collect::<Result<Vec<_>>>()?;
        Ok(found.into_iter().map(move |(name, tensor)| {
            let own = changes.iter().filter_map(|changes| changes.get(&name));
            let parameter = own.fold(tensor.read(), |parameter, change| change.apply(parameter));
            self.maps.iter().for_each(MappedFile::release_pages);
            (name, parameter)
        }))
    }
}

fn small_files(folder: &Path) -> Result<ModelFiles> {
    let read = |name: &str| {
        let bytes = std::fs::read(folder.join(name)).with_context(|| format!("cannot read {name}"))?;
        Ok((name.to_owned(), bytes.into()))
    };
    SMALL_FILES.into_iter().filter(|name| folder.join(name).exists()).map(read).collect::<Result<_>>().map(ModelFiles)
}

fn download(repository: Repository) -> Result<PathBuf> {
    let folder = repository.model(&[&SMALL_FILES[..], &[peft::CONFIG_FILE]].concat())?;
    // An unsupported model is refused before its weights are fetched.
    if !folder.join(peft::CONFIG_FILE).exists() {
        small_files(&folder)?.architecture()?;
    }
    repository.model(&["model*.safetensors", INDEX_FILE, peft::WEIGHTS_FILE])
}
