//! A model's small files: its configs, its tokenizer and its chat template.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::Value;

pub trait ModelFolder {
    /// A file's bytes, as they are stored.
    fn stored(&self, name: &str) -> Option<&[u8]>;

    fn file(&self, name: &str) -> Option<&[u8]> {
        self.stored(name).map(|bytes| bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
    }

    fn required(&self, name: &str) -> Result<&[u8]> {
        self.file(name)
            .with_context(|| format!("there is no {name}; save the model and its tokenizer with transformers"))
    }

    /// Null when the file is absent.
    fn json(&self, name: &str) -> Result<Value> {
        serde_json::from_slice(self.file(name).unwrap_or(b"null")).with_context(|| name.to_owned())
    }
}

impl<Contents: AsRef<[u8]>> ModelFolder for BTreeMap<String, Contents> {
    fn stored(&self, name: &str) -> Option<&[u8]> {
        self.get(name).map(AsRef::as_ref)
    }
}
