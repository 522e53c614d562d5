//! Where a model comes from: the binary, a folder, or the Hugging Face Hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde::Deserialize;
use tch::Kind;

use crate::{Architecture, bridge};

pub(crate) const WEIGHTS_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";
/// What a model has besides its weights. All of it goes into an export unchanged.
const SMALL_FILES: [&str; 11] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
];

/// A model's config and tokenizer files, by name.
#[derive(Clone, Debug, Default)]
pub struct ModelFiles(pub BTreeMap<String, Bytes>);

impl ModelFiles {
    pub(crate) fn get(&self, name: &str) -> Option<&[u8]> {
        self.0.get(name).map(|bytes| bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
    }

    pub(crate) fn required(&self, name: &str) -> Result<&[u8]> {
        self.get(name)
            .with_context(|| format!("there is no {name}; save the model and its tokenizer with transformers"))
    }

    /// Null when the file is absent.
    pub(crate) fn json(&self, name: &str) -> Result<serde_json::Value> {
        serde_json::from_slice(self.get(name).unwrap_or(b"null")).with_context(|| name.to_owned())
    }

    pub fn architecture(&self) -> Result<Architecture> {
        Architecture::from_json(self.required("config.json")?).context("config.json")
    }
}

/// A model whose files are at hand, and whose weights have the names and shapes that its config promises.
pub struct Source {
    pub files: ModelFiles,
    pub architecture: Architecture,
    /// Absent for the built-in model.
    pub folder: Option<PathBuf>,
    shards: Vec<(String, Bytes)>,
}

impl Source {
    pub const TINY: &str = "tiny";

    /// Opens `tiny`, a folder or a Hub id, which is downloaded into the cache that Python shares.
    pub fn open(model: &str) -> Result<Self> {
        let open = || match model.split_once('/') {
            _ if model == Self::TINY => Self::tiny(),
            _ if Path::new(model).is_dir() => Self::from_folder(Path::new(model)),
            _ if Path::new(model).exists() => bail!("this is a file; give the folder that holds config.json"),
            Some((owner, name)) if owner.starts_with(char::is_alphanumeric) && !name.contains('/') => {
                Self::from_folder(&download(owner, name)?)
            }
            _ => bail!("there is no such folder; give `tiny`, a folder, or a Hub id such as owner/name"),
        };
        open().with_context(|| format!("cannot load the model `{model}`"))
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
        let source = Self { files, architecture, folder: Some(folder.to_owned()), shards };
        source.tensors()?;
        Ok(source)
    }

    /// The type and the bytes of each parameter, in the order of the architecture's buckets.
    pub(crate) fn tensors(&self) -> Result<Vec<(Kind, &[u8])>> {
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
            Ok((kind, tensor.data()))
        };
        self.architecture.buckets().into_iter().flatten().map(find).collect()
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
    let offline = std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| matches!(&*value.to_lowercase(), "1" | "true"));
    let repository = hf_hub::HFClientSync::new()?.model(owner, name);
    let fetch = |patterns: &[&str]| {
        let patterns = patterns.iter().map(|pattern| pattern.to_string()).collect();
        let request = repository.snapshot_download().allow_patterns(patterns).local_files_only(offline);
        request.send().map_err(|error| {
            anyhow!("it is no folder, and the Hub did not give it ({error}); check the name, HF_TOKEN and the network")
        })
    };
    // An unsupported model is refused before its weights are fetched.
    small_files(&fetch(&SMALL_FILES)?)?.architecture()?;
    fetch(&["model*.safetensors", INDEX_FILE])
}
