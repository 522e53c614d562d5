//! Where a model comes from: the binary, a folder, or the Hugging Face Hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use safetensors::{SafeTensors, tensor::TensorView};
use serde::Deserialize;
use serde_json::{Value, json};
use stagger_common::{pulse, run_model};
use stagger_task::hub::Repository;
use stagger_task::{ModelFolder, Tokenizer};
use tch::Kind;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::Architecture;
use crate::architecture::config_file::Keys;
use crate::bridge::MappedFile;
use crate::family::{CLASSIFIER, text_config};
use crate::files::encoded;
use crate::files::names::{EMBEDDING, HEAD, Tensors, divide_experts, own_name};
use crate::files::peft::change::Changes;
use crate::files::peft::{self, Adapter};
use crate::files::stored::{StoredTensor, shape_of};

/// Fields of config.json. Each says that weights in fp32 may differ from a base in bf16 by less than bf16 can hold:
/// they are that base and an adapter added up, or they were trained from it in fp32.
pub(crate) const MERGED: &str = "has_merged_adapter";
pub(crate) const TRAINED_IN_FP32: &str = "was_trained_in_fp32";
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
            _ if model != Source::TINY && run_model::is_run(model) => run_model::of(model)?.into(),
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

    /// As [`Self::amend`], and in the text model's own config too, since each class of transformers reads only one.
    pub fn amend_text_model(&mut self, changes: Value) -> Result<()> {
        if let Some(Value::Object(mut text)) = self.json("config.json")?.get_mut("text_config").map(Value::take) {
            text.extend(changes.as_object().cloned().unwrap_or_default());
            self.amend(json!({"text_config": text}))?;
        }
        self.amend(changes)
    }

    pub fn amend_file(&mut self, file: &str, changes: Value) -> Result<()> {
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
    /// The name of the model that has the whole weights, beneath any adapters.
    pub(crate) origin: String,
    shards: Vec<(String, Bytes)>,
    /// The shards need hold only one of the embedding and the output layer.
    is_stored_tied: bool,
    /// Those of the shards that are files.
    maps: Vec<MappedFile>,
    /// Added to the shards' weights, in this order.
    adapters: Vec<Adapter>,
    /// Of config.json as it is stored.
    config_hash: u64,
    /// The head is that of a new scorer, and starts at 0.
    pub(super) lacks_head: bool,
    /// The shards are in FP8 or MXFP4, and the config gave these sides for the blocks of the former.
    pub(super) is_encoded: bool,
    pub(super) fp8_block: Option<[i64; 2]>,
}

impl Source {
    pub const TINY: &str = "tiny";
    pub const TINY_CALCULATOR: &str = "tiny-calculator";
    pub const TINY_LONG: &str = "tiny-long";

    /// Opens `tiny`, a folder or a Hub id, which is downloaded into the cache that Python shares.
    pub fn open(model: &str) -> Result<Self> {
        Self::open_within(model, 0)
    }

    /// What opens it again with no network: its folder, or a built-in model's name.
    pub fn place(&self) -> String {
        self.folder.as_ref().map_or(self.origin.clone(), |folder| folder.to_string_lossy().into())
    }

    /// `depth` counts the adapters that lie over it.
    fn open_within(model: &str, depth: usize) -> Result<Self> {
        let open = || {
            let folder = match Repository::parse(model) {
                _ if model == Self::TINY => return Self::built_in(model, embedded!("tiny")),
                // The user's own folder of this name wins.
                _ if model == Self::TINY_CALCULATOR && !Path::new(model).is_dir() => {
                    return Self::built_in(model, embedded!("tiny-calculator"));
                }
                _ if model == Self::TINY_LONG && !Path::new(model).is_dir() => {
                    return Self::built_in(model, embedded!("tiny-long"));
                }
                _ if run_model::is_run(model) => return Self::open_within(&run_model::of(model)?, depth),
                _ if Path::new(model).is_dir() => model.into(),
                _ if Path::new(model).exists() => bail!("this is a file; give the folder that holds config.json"),
                Some(repository) => download(repository)?,
                _ => bail!("there is no such folder; give `tiny`, a folder, or a Hub id such as owner/name"),
            };
            let source = match folder.join(peft::CONFIG_FILE).exists() {
                true => Self::from_adapter(model, &folder, depth)?,
                false => Self::from_folder(model, &folder)?,
            };
            let _ = source.found()?;
            Ok(source)
        };
        open().with_context(|| format!("cannot load the model `{model}`"))
    }

    /// Its base lies beside it or, if not, where its config says.
    fn from_adapter(model: &str, folder: &Path, depth: usize) -> Result<Self> {
        ensure!(depth < MAX_ADAPTERS, "the adapters' bases go round in a circle");
        let adapter = Adapter::open(folder)?;
        let within = folder.join(peft::BASE_FOLDER);
        let base = if [WEIGHTS_FILE, INDEX_FILE].iter().any(|name| folder.join(name).exists()) {
            Self::from_folder(model, folder)?
        } else if Path::new(&adapter.base).ends_with(peft::BASE_FOLDER) && within.is_dir() {
            Self::from_folder(&within.to_string_lossy(), &within)?
        } else {
            Self::open_within(&adapter.base, depth + 1).context("it is an adapter, and needs its base")?
        };
        let mut source = Self { folder: Some(folder.to_owned()), ..base.with_adapter(adapter)? };
        let own = small_files(folder)?;
        // A template in a file of its own would win over the one in the adapter's config.
        if !own.json("tokenizer_config.json")?["chat_template"].is_null() {
            source.files.0.retain(|name, _| !name.contains("chat_template"));
        }
        source.files.0.extend(own.0.into_iter().filter(|(name, _)| name != "config.json"));
        Ok(source)
    }

    /// An adapter may also resize the vocabulary, make the model a classifier, or part a tied pair.
    fn with_adapter(mut self, mut adapter: Adapter) -> Result<Self> {
        adapter.is_base_tied = self.architecture.tied;
        if adapter.is_classifier()? {
            self = Self { lacks_head: false, ..self.into_scorer()? };
        }
        let resized = adapter.vocabulary()?.filter(|own| *own != self.architecture.vocabulary);
        if let Some(vocabulary) = resized {
            self.files.amend_text_model(json!({"vocab_size": vocabulary}))?;
            self.architecture = self.files.architecture()?;
        }
        ensure!(
            adapter.vocabulary_of_factors()?.is_none_or(|own| own == self.architecture.vocabulary),
            "the adapter was trained on a resized vocabulary, and holds none of its new rows; save it with \
             `embed_tokens` and `lm_head` in `modules_to_save`"
        );
        self.files.amend(json!({MERGED: true}))?;
        self.adapters.push(adapter);
        let changes = self.changes()?;
        ensure!(
            resized.is_none()
                || self.architecture.scorer
                || [EMBEDDING, HEAD].iter().all(|name| changes.contains_key(*name)),
            "the adapter resizes the vocabulary, and holds only one of `embed_tokens` and `lm_head`, so the other's new \
             rows would be random; save it with both among its targets or in `modules_to_save`"
        );
        if changes.get(EMBEDDING) != changes.get(HEAD) {
            self.untie()?;
        }
        Ok(self)
    }

    fn untie(&mut self) -> Result<()> {
        if self.architecture.tied && !self.architecture.scorer {
            self.architecture.tied = false;
            self.files.amend_text_model(json!({"tie_word_embeddings": false}))?;
        }
        Ok(())
    }

    /// Whether rounding its weights to the nearest bf16 number might undo its training.
    pub(crate) fn has_fine_changes(&self) -> bool {
        self.files.json("config.json").is_ok_and(|config| config[MERGED] == true || config[TRAINED_IN_FP32] == true)
    }

    /// Whether the shards have no more digits than bf16, whatever their type. The embedding stands for all.
    pub(crate) fn has_bf16_values(&self) -> Result<bool> {
        let stored = self.by_own_name()?;
        let embedding = stored.get(EMBEDDING).context("the weights lack an embedding")?;
        if embedding.dtype() == safetensors::Dtype::BF16 {
            return Ok(true);
        }
        let values = StoredTensor::new(EMBEDDING, embedding, &shape_of(embedding))?.read();
        self.release_pages();
        Ok(values.to_kind(Kind::BFloat16).to_kind(values.kind()).equal(&values))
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

    /// A scorer that is to be trained on texts. As in TRL, it pads with its tokenizer's token, without which
    /// transformers could not find the ends of a batch's texts.
    pub fn into_reward_model(self) -> Result<Self> {
        let mut scorer = self.into_scorer()?;
        if let Some(id) = Tokenizer::new(&scorer.files)?.padding_id() {
            scorer.files.amend_text_model(json!({"pad_token_id": id}))?;
        }
        Ok(scorer)
    }

    fn built_in(model: &str, all: [(&str, &'static [u8]); 4]) -> Result<Self> {
        let [small @ .., weights] = all.map(|(name, bytes)| (name.to_owned(), Bytes::from_static(bytes)));
        Self::new(model, ModelFiles(small.into()), vec![weights])
    }

    fn new(model: &str, files: ModelFiles, shards: Vec<(String, Bytes)>) -> Result<Self> {
        let architecture = files.architecture()?;
        let mut source = Self {
            config_hash: xxh3_64(files.required("config.json")?),
            is_stored_tied: architecture.tied,
            files,
            architecture,
            folder: None,
            origin: model.into(),
            shards,
            maps: Vec::new(),
            adapters: Vec::new(),
            lacks_head: false,
            is_encoded: false,
            fp8_block: None,
        };
        source.forget_encoding()?;
        // As in transformers, an output layer that differs from the embedding wins over a config that ties the two.
        let stored = source.by_own_name()?;
        if source.is_stored_tied
            && stored.get(HEAD).map(TensorView::data) != stored.get(EMBEDDING).map(TensorView::data)
        {
            source.untie()?;
        }
        Ok(source)
    }

    /// From here on its weights are plain ones, and so its config must not tell an export's reader otherwise.
    fn forget_encoding(&mut self) -> Result<()> {
        let mut config = self.files.json("config.json")?;
        let mut take = |place: &str| config.pointer_mut(place)?.as_object_mut()?.shift_remove(encoded::CONFIG_KEY);
        let Some(settings) = [take(""), take("/text_config")].into_iter().flatten().find(Value::is_object) else {
            return Ok(());
        };
        self.is_encoded = true;
        self.fp8_block = serde_json::from_value(settings["weight_block_size"].clone()).ok();
        self.files.0.insert("config.json".into(), format!("{config:#}\n").into());
        Ok(())
    }

    pub(super) fn release_pages(&self) {
        self.maps.iter().for_each(MappedFile::release_pages);
    }

    fn from_folder(model: &str, folder: &Path) -> Result<Self> {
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
        Ok(Self { maps, folder: Some(folder.to_owned()), ..Self::new(model, files, shards)? })
    }

    /// Every tensor of every shard, by name.
    pub(crate) fn stored(&self) -> Result<Tensors<'_>> {
        let mut stored = BTreeMap::new();
        for (name, bytes) in &self.shards {
            let shard = SafeTensors::deserialize(bytes);
            stored.extend(shard.with_context(|| format!("{name} is damaged; download or save it again"))?.tensors());
        }
        Ok(stored)
    }

    /// A tied pair is there under both its names.
    pub(super) fn by_own_name(&self) -> Result<Tensors<'_>> {
        let mut stored = Tensors::from_iter(self.stored()?.into_iter().map(|(name, tensor)| (own_name(&name), tensor)));
        divide_experts(&mut stored, &self.architecture)?;
        for [from, to] in [[EMBEDDING, HEAD], [HEAD, EMBEDDING]] {
            if let Some(tensor) = stored.get(from).filter(|_| self.is_stored_tied).cloned() {
                stored.entry(to.into()).or_insert(tensor);
            }
        }
        Ok(stored)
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
            self.release_pages();
        }
        self.adapters.iter().for_each(|adapter| adapter.hash(&mut hash));
        Ok(hash.digest())
    }

    /// What another host's copy of a model must agree on, by the name of each part.
    pub fn identity(files: &ModelFiles, fingerprint: u64) -> [(&'static str, u64); 3] {
        let hash = |name: &str| xxh3_64(files.file(name).unwrap_or_default());
        [("config.json", hash("config.json")), ("tokenizer.json", hash("tokenizer.json")), ("weights", fingerprint)]
    }

    /// What all the adapters do to the stored tensors, those of other towers included.
    pub(crate) fn changes(&self) -> Result<Changes<'_>> {
        let Architecture { vocabulary, hidden, .. } = self.architecture;
        let mut parameters = self.stored_shapes();
        let mut others =
            BTreeMap::from_iter(self.by_own_name()?.iter().map(|(name, own)| (name.clone(), shape_of(own))));
        others.insert(HEAD.into(), vec![vocabulary, hidden]);
        parameters.iter().for_each(|(name, _)| drop(others.remove(name)));
        // A module's weight must come before its bias.
        parameters.extend(others.into_iter().rev());
        let mut all = Changes::new();
        for adapter in &self.adapters {
            for (name, changes) in adapter.changes(&self.architecture, &parameters)? {
                let earlier = all.entry(name).or_default();
                if adapter.takes_the_place_of_others() {
                    earlier.clear();
                }
                earlier.extend(changes);
            }
        }
        Ok(all)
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
