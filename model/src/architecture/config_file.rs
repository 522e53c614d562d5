//! The keys of a model's `config.json`.

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default)]
pub(crate) struct Keys(pub Map<String, Value>);

impl Keys {
    /// Nothing, if the key is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.0.get(key).filter(|value| !value.is_null());
        value.map(T::deserialize).transpose().with_context(|| format!("`{key}` cannot be read"))
    }

    pub fn need<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.with_context(|| format!("missing field `{key}`"))
    }

    /// A width or a count, which is at least 1.
    pub fn size(&self, key: &str) -> Result<i64> {
        match self.need::<u32>(key)? {
            0 => bail!("`{key}` is 0"),
            size => Ok(size.into()),
        }
    }

    pub fn is_on(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)? == Some(true))
    }

    /// The keys within one, which may be absent.
    pub fn section(&self, key: &str) -> Result<Self> {
        Ok(Self(self.get(key)?.unwrap_or_default()))
    }

    /// With the fields of `defaults` for the keys that are absent.
    pub fn over(mut self, defaults: Value) -> Self {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.0.entry(key).or_insert(value.clone());
        }
        self
    }
}
