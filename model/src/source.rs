//! Where a model comes from: the binary, a folder, or the Hugging Face Hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde::Deserialize;
use serde_json::{Value, json};
use stagger_task::{ModelFolder, hub};
use tch::{Device, Kind, Tensor};

use crate::architecture::CLASSIFIER;
use crate::{Architecture, bridge};

pub(crate) const WEIGHTS_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";
/// What a model has besides its weights. All of it goes into an export unchanged.
const SMALL_FILES: [&str; 12] = [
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
];

/// A model's config and tokenizer files, by name.
#[derive(Clone, Debug, Default)]
pub struct ModelFiles(pub BTreeMap<String, Bytes>);

impl ModelFolder for ModelFiles {
    fn stored(&self, name: &str) -> Option<&[u8]> {
        self.0.stored(name)
    }
}

impl ModelFiles {
    /// Sets the fields of `changes` in config.json.
    pub fn amend(&mut self, changes: Value) -> Result<()> {
        let mut config = self.json("config.json")?;
        changes.as_object().into_iter().flatten().for_each(|(name, value)| config[name] = value.clone());
        self.0.insert("config.json".into(), format!("{config:#}\n").into());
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
    /// The head is that of a new scorer, and starts at 0.
    lacks_head: bool,
}

impl Source {
    pub const TINY: &str = "tiny";

    /// Opens `tiny`, a folder or a Hub id, which is downloaded into the cache that Python shares.
    pub fn open(model: &str) -> Result<Self> {
        let open = || match hub::id(model) {
            _ if model == Self::TINY => Self::tiny(),
            _ if Path::new(model).is_dir() => Self::from_folder(Path::new(model)),
            _ if Path::new(model).exists() => bail!("this is a file; give the folder that holds config.json"),
            Some((owner, name)) => Self::from_folder(&download(owner, name)?),
            _ => bail!("there is no such folder; give `tiny`, a folder, or a Hub id such as owner/name"),
        };
        open().with_context(|| format!("cannot load the model `{model}`"))
    }

    /// The same model as a sequence classifier with one output, if it is not one already.
    pub fn into_scorer(mut self) -> Result<Self> {
        if !self.architecture.scorer {
            let family = self.files.json("config.json")?["model_type"].as_str().unwrap_or_default().to_owned();
            let class = format!("{}{}{CLASSIFIER}", family[..1].to_uppercase(), &family[1..]);
            self.files
                .amend(json!({"architectures": [class], "id2label": {"0": "score"}, "label2id": {"score": 0}}))?;
            (self.architecture.scorer, self.lacks_head) = (true, true);
        }
        Ok(self)
    }

    fn tiny() -> Result<Self> {
        macro_rules! embedded {
            ($($name:literal),*) => { [$(($name.to_owned(), Bytes::from_static(include_bytes!(concat!("../tiny/", $name))))),*] };
        }
        let files = ModelFiles(embedded!("config.json", "tokenizer.json", "tokenizer_config.json").into());
        Ok(Self {
            architecture: files.architecture()?,
            files,
            folder: None,
            shards: embedded!("model.safetensors").into(),
            lacks_head: false,
        })
    }

    fn from_folder(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let files = small_files(folder)?;
        let architecture = files.architecture()?;
        let names = if folder.join(WEIGHTS_FILE).exists() {
            BTreeSet::from([WEIGHTS_FILE.to_owned()])
        } else {
            let index = std::fs::read(folder.join(INDEX_FILE))
                .map_err(|_| anyhow!("there is no {WEIGHTS_FILE}; save the model with safetensors weights"))?;
            serde_json::from_slice::<Index>(&index).context(INDEX_FILE)?.weight_map.into_values().collect()
        };
        let map = |name: String| {
            let map = bridge::map_file(&folder.join(&name)).with_context(|| format!("cannot read {name}"))?;
            Ok((name, Bytes::from_owner(map)))
        };
        let shards = names.into_iter().map(map).collect::<Result<_>>()?;
        let source = Self { files, architecture, folder: Some(folder.to_owned()), shards, lacks_head: false };
        let _ = source.parameters()?;
        Ok(source)
    }

    /// Tells models of one shape apart, from a little of each parameter, whichever way they are sharded.
    pub fn fingerprint(&self) -> Result<u64> {
        let mut starts = BTreeMap::new();
        for (_, bytes) in &self.shards {
            let tensors = SafeTensors::deserialize(bytes)?.tensors().into_iter();
            starts.extend(
                tensors.map(|(name, tensor)| (name, tensor.data().iter().take(4096).copied().collect::<Vec<u8>>())),
            );
        }
        Ok(xxhash_rust::xxh3::xxh3_64(&starts.into_values().collect::<Vec<_>>().concat()))
    }

    /// What another host's copy of a model must agree on, by the name of each part.
    pub fn identity(files: &ModelFiles, fingerprint: u64) -> [(&'static str, u64); 3] {
        let hash = |name: &str| xxhash_rust::xxh3::xxh3_64(files.file(name).unwrap_or_default());
        [("config.json", hash("config.json")), ("tokenizer.json", hash("tokenizer.json")), ("weights", fingerprint)]
    }

    /// Each stored parameter with its name, in the order of the architecture's buckets, read as it is taken.
    pub fn parameters(&self) -> Result<impl Iterator<Item = (String, Tensor)>> {
        let mut stored: BTreeMap<String, TensorView> = BTreeMap::new();
        for (name, bytes) in &self.shards {
            let shard = SafeTensors::deserialize(bytes);
            stored.extend(shard.with_context(|| format!("{name} is damaged; download or save it again"))?.tensors());
        }
        let find = |(name, shape): (String, Vec<i64>)| {
            // A model saved without its output layer has no `model.` prefix.
            let tensor = stored.get(&name).or_else(|| stored.get(name.strip_prefix("model.")?));
            let tensor = tensor.with_context(|| format!("the weights lack {name}, which config.json calls for"))?;
            let found: Vec<i64> = tensor.shape().iter().map(|&size| size as i64).collect();
            ensure!(found == shape, "{name} has shape {found:?}, and config.json calls for {shape:?}");
            let kind = match tensor.dtype() {
                Dtype::F32 => Kind::Float,
                Dtype::BF16 => Kind::BFloat16,
                Dtype::F16 => Kind::Half,
                other => bail!("{name} has type {other:?}; use weights in fp32, bf16 or fp16"),
            };
            Ok((name, shape, kind, tensor.data()))
        };
        let mut wanted = self.architecture.buckets().concat();
        wanted.pop_if(|_| self.lacks_head);
        Ok(wanted.into_iter().map(find).collect::<Result<Vec<_>>>()?.into_iter().map(|(name, shape, kind, bytes)| {
            let tensor = Tensor::empty(shape, (kind, Device::Cpu));
            bridge::copy_in(&tensor, bytes);
            (name, tensor)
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

fn download(owner: &str, name: &str) -> Result<PathBuf> {
    // An unsupported model is refused before its weights are fetched.
    small_files(&hub::model(owner, name, &SMALL_FILES)?)?.architecture()?;
    hub::model(owner, name, &["model*.safetensors", INDEX_FILE])
}
