//! Safetensors files whose headers are written first. Their tensors can then come in any order, and from any learner.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;

use crate::files::source::{INDEX_FILE, WEIGHTS_FILE};

#[derive(Clone)]
pub(crate) struct Described {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Described {
    fn byte_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

/// Where each of some tensors goes.
pub(crate) struct TensorFiles {
    folder: PathBuf,
    /// Each one's name, its header, and its whole length.
    files: Vec<(String, Vec<u8>, usize)>,
    /// By the tensor's name: its file, and its place there.
    places: BTreeMap<String, (usize, usize)>,
}

impl TensorFiles {
    /// A model's, each with about `most_bytes` at most.
    pub fn of_model(folder: &Path, tensors: Vec<Described>, most_bytes: usize) -> Result<Self> {
        let mut shards = Vec::<Vec<Described>>::new();
        let mut left = 0;
        for tensor in tensors {
            if tensor.byte_len() > left {
                shards.push(Vec::new());
                left = most_bytes;
            }
            left = left.saturating_sub(tensor.byte_len());
            shards.last_mut().expect("a shard was just begun").push(tensor);
        }
        let count = shards.len();
        let name = |number: usize| match count {
            1 => WEIGHTS_FILE.to_owned(),
            _ => format!("model-{number:05}-of-{count:05}.safetensors"),
        };
        Self::new(folder, (1..).map(name).zip(shards))
    }

    pub fn new(folder: &Path, files: impl IntoIterator<Item = (String, Vec<Described>)>) -> Result<Self> {
        let mut all = Self { folder: folder.into(), files: Vec::new(), places: BTreeMap::new() };
        for (file, mut tensors) in files {
            // The widest types come first, which leaves every tensor aligned.
            tensors.sort_by(|a, b| b.dtype.cmp(&a.dtype).then(a.name.cmp(&b.name)));
            let mut end = 0;
            let info = |tensor: Described| {
                let data_offsets = (end, end + tensor.byte_len());
                end = data_offsets.1;
                (tensor.name, TensorInfo { dtype: tensor.dtype, shape: tensor.shape, data_offsets })
            };
            let infos = Vec::from_iter(tensors.into_iter().map(info));
            let mut text =
                serde_json::to_vec(&Metadata::new(Some([("format".into(), "pt".into())].into()), infos.clone())?)?;
            text.resize(text.len().next_multiple_of(8), b' ');
            let header = [&(text.len() as u64).to_le_bytes()[..], &text].concat();
            all.places.extend(
                infos.into_iter().map(|(name, own)| (name, (all.files.len(), header.len() + own.data_offsets.0))),
            );
            all.files.push((file, header.clone(), header.len() + end));
        }
        Ok(all)
    }

    /// Makes the files, with room for their tensors, and the index if there are several.
    pub fn create(&self) -> Result<()> {
        for (name, header, len) in &self.files {
            let mut file = File::create(self.folder.join(name))?;
            file.write_all(header)?;
            file.set_len(*len as u64)?;
            file.sync_all()?;
        }
        if self.files.len() > 1 {
            let total_size: usize = self.files.iter().map(|(_, header, len)| len - header.len()).sum();
            let weight_map =
                BTreeMap::from_iter(self.places.iter().map(|(name, (file, _))| (name, &self.files[*file].0)));
            let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
            std::fs::write(self.folder.join(INDEX_FILE), format!("{index:#}\n"))?;
        }
        Ok(())
    }

    /// Some `bytes` of a tensor, after so many others.
    pub fn write(&self, tensor: &str, after: usize, bytes: &[u8]) -> Result<()> {
        let (file, place) = self.places[tensor];
        let file = File::options().write(true).open(self.folder.join(&self.files[file].0))?;
        file.write_all_at(bytes, (place + after) as u64)?;
        // A network's file system may only now say that it is full, and the gap would load as zeros.
        Ok(file.sync_data()?)
    }
}
