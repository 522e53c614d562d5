//! Settings in layers: defaults, then a file, then flags.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use toml::{Table, Value};

use super::{Config, FORMAT, Setting};
use crate::files::read_text;

static SETTINGS: LazyLock<Vec<Setting>> = LazyLock::new(Config::settings);

/// Where PPO's defaults differ from those declared, which are GRPO's.
const PPO: &str = "advantage = {baseline = 'none', divide_by_std = false, whiten = true}
kl.place = 'reward'";

macro_rules! recipes {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../recipes/algorithms/", $name, ".toml")))),*] };
}
const RECIPES: [(&str, &str); 7] = recipes!("grpo", "dr-grpo", "dapo", "rloo", "reinforce++", "gspo", "cispo");

/// The settings that somebody has given, by key. Every key in it is known.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides(BTreeMap<String, Value>);

impl Overrides {
    pub fn from_file(path: &Path) -> Result<Self> {
        Self::from_toml(&read_text(path)?).with_context(|| path.display().to_string())
    }

    pub fn from_toml(text: &str) -> Result<Self> {
        let mut table: Table = text.parse().map_err(|error: toml::de::Error| {
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
            anyhow!("line {}: {}", before.split(|byte| *byte == b'\n').count(), error.message())
        })?;
        if let Some(format) = table.remove("format") {
            ensure!(
                format.as_integer().is_some_and(|format| (1..=FORMAT.into()).contains(&format)),
                "this Stagger reads format {FORMAT}, and the file has format {format}; upgrade Stagger"
            );
        }
        let mut overrides = Self::default();
        for (name, value) in table {
            match value {
                Value::Table(section) => section
                    .into_iter()
                    .try_for_each(|(key, value)| overrides.insert(&format!("{name}.{key}"), value))?,
                value => overrides.insert(&name, value)?,
            }
        }
        Ok(overrides)
    }

    /// The setting with this key. `-` may stand for `_`, and case is ignored.
    pub fn setting(key: &str) -> Result<&'static Setting> {
        let key = key.trim().to_lowercase().replace('-', "_");
        if let Some(setting) = SETTINGS.iter().find(|setting| setting.key == key) {
            return Ok(setting);
        }
        let leaf = |key: &str| key.rsplit('.').next().unwrap_or_default().to_owned();
        if matches!(leaf(&key).as_str(), "top_p" | "top_k") {
            bail!(
                "there is no `{key}`: a truncated sampler would bias every importance ratio; use `temperature`, or `launch eval`"
            );
        }
        let distance = |setting: &&Setting| {
            let whole = strsim::damerau_levenshtein(&setting.key, &key);
            (whole.min(strsim::damerau_levenshtein(&leaf(&setting.key), &leaf(&key))), whole)
        };
        let nearest = match leaf(&key).as_str() {
            "learning_rate" => "lr",
            _ => &SETTINGS.iter().min_by_key(distance).expect("there are settings").key,
        };
        bail!("unknown setting `{key}`; did you mean `{nearest}`?")
    }

    /// Sets a value as it is typed in a flag or a cell: text needs no quotes.
    pub fn set(&mut self, key: &str, text: &str) -> Result<()> {
        let value = match Self::setting(key)? {
            Setting { is_text: true, .. } => text.into(),
            Setting { default: Value::String(_), .. } => text.to_lowercase().into(),
            _ => (text.parse().map(Value::Integer).ok())
                .or_else(|| text.parse().map(Value::Float).ok())
                .or_else(|| text.to_lowercase().parse().map(Value::Boolean).ok())
                .unwrap_or_else(|| text.into()),
        };
        self.insert(key, value)
    }

    /// A recipe brings its settings into this layer, under those that the layer gives itself.
    pub fn insert(&mut self, key: &str, value: impl Into<Value>) -> Result<()> {
        let (key, value) = (&Self::setting(key)?.key, value.into());
        if let Some(name) = value.as_str().filter(|name| key == "recipe" && !name.is_empty()) {
            let recipe = RECIPES.iter().find(|(own, _)| own.eq_ignore_ascii_case(name));
            let recipe = recipe
                .with_context(|| format!("there is no recipe `{name}` among {:?}", RECIPES.map(|(name, _)| name)))?;
            *self = Self::from_toml(recipe.1)?.then(self);
        }
        self.0.insert(key.clone(), value);
        Ok(())
    }

    pub fn contains(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// As a config file.
    pub fn to_toml(&self) -> String {
        self.0.iter().map(|(key, value)| format!("{key} = {value}\n")).collect()
    }

    /// These settings, with `later` winning wherever both have one.
    pub fn then(mut self, later: &Self) -> Self {
        self.0.extend(later.0.clone());
        self
    }

    /// The defaults with these settings on top, each of the right type and in range.
    pub fn resolve(&self) -> Result<Config> {
        let (mut table, ppo) = (Table::new(), self.0.get("algo").and_then(Value::as_str) == Some("ppo"));
        let mut all = Self::from_toml(if ppo { PPO } else { "" })?.then(self).0;
        if ppo && all["kl.place"].as_str() == Some("reward") {
            all.entry("kl.estimator".into()).or_insert("k1".into());
        }
        for (key, value) in &all {
            match key.split_once('.') {
                None => table.insert(key.clone(), value.clone()),
                Some((section, key)) => {
                    let section = table.entry(section).or_insert(Table::new().into());
                    section.as_table_mut().expect("sections are tables").insert(key.into(), value.clone())
                }
            };
        }
        let config: Config = serde_path_to_error::deserialize(table).map_err(|error| {
            let key = error.path().to_string();
            let message = error.inner().message();
            let expected = message.find("expected").map_or(message, |start| &message[start..]);
            let expected = expected.replace("usize", "u64").replace("u64", "a whole number from 0");
            let given = self.0.get(&key).map(Value::to_string).unwrap_or_default();
            anyhow!("`{key}` cannot be {given}: {}", expected.replace("f64", "a number"))
        })?;
        config.check_ranges()?;
        Ok(config)
    }
}

impl Config {
    /// Reads a resolved config, such as a run folder's.
    pub fn from_toml(text: &str) -> Result<Self> {
        Overrides::from_toml(text)?.resolve()
    }

    pub fn from_file(path: &Path) -> Result<Self> {
        Overrides::from_file(path)?.resolve().with_context(|| path.display().to_string())
    }

    /// Every setting with its value, in the order declared.
    pub fn values(&self) -> Vec<(&'static str, Value)> {
        let table = Value::try_from(self).expect("settings are plain values");
        let value = |key: &str| key.split('.').fold(&table, |value, part| &value[part]).clone();
        SETTINGS.iter().map(|setting| (setting.key.as_str(), value(&setting.key))).collect()
    }
}
