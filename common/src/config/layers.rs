//! Settings in layers: defaults, then a file, then flags.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use toml::{Table, Value};

use super::keys::{self, Keys};
use super::{Config, Rule, SETTINGS, Setting};
use crate::files::read_text;
use crate::{hints, migrate};

/// Where PPO's defaults differ from those declared, which are GRPO's.
const PPO: &str = "advantage = {baseline = 'none', divide_by_std = false, whiten = true}
kl.place = 'reward'";
const GRPO: &str = "advantage = {baseline = 'mean', divide_by_std = true, whiten = false}
kl = {place = 'loss', estimator = 'k3'}";

macro_rules! recipes {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../recipes/algorithms/", $name, ".toml")))),*] };
}
const RECIPES: [(&str, &str); 7] = recipes!("grpo", "dr-grpo", "dapo", "rloo", "reinforce++", "gspo", "cispo");

/// The settings that somebody has given, by key. Every key in it is known.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides(BTreeMap<String, Value>);

impl Overrides {
    pub fn from_file(path: &Path) -> Result<Self> {
        let mut overrides = Self::from_toml(&read_text(path)?).with_context(|| path.display().to_string())?;
        if let Some(Value::String(reward)) = overrides.0.get_mut("reward")
            && let Some(whole) = path.parent().and_then(|folder| Keys::of(folder).whole("", reward))
        {
            *reward = whole;
        }
        Ok(overrides)
    }

    pub fn from_toml(text: &str) -> Result<Self> {
        // So that a text of several lines is the same prompt whichever system saved the file.
        let text = text.replace("\r\n", "\n");
        let mut table: Table = text.parse().map_err(|error: toml::de::Error| {
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
            anyhow!("line {}: {}", before.split(|byte| *byte == b'\n').count(), error.message())
        })?;
        migrate::settings(&mut table)?;
        let (mut overrides, mut seen) = (Self::default(), BTreeSet::new());
        for (key, value) in table.into_iter().flat_map(|(key, value)| Self::flattened(key, value)) {
            let setting = &Self::setting(&key)?.key;
            ensure!(seen.insert(setting), "`{setting}` is given twice, once as `{key}`; give it once");
            overrides.insert(&key, value)?;
        }
        Ok(overrides)
    }

    fn flattened(key: String, value: Value) -> Vec<(String, Value)> {
        match value {
            Value::Table(section) if !key.contains('.') || Self::setting(&key).is_err() => section
                .into_iter()
                .flat_map(|(inner, value)| Self::flattened(format!("{key}.{inner}"), value))
                .collect(),
            value => vec![(key, value)],
        }
    }

    /// The setting with this key. `-` may stand for `_`, and case is ignored.
    pub fn setting(key: &str) -> Result<&'static Setting> {
        let key = key.trim().to_lowercase().replace('-', "_");
        // A section's name stands for its function, as in `--loss python:FILE:FUNCTION`.
        let is_named = |setting: &&Setting| setting.key == key || setting.key.strip_suffix(".function") == Some(&key);
        if let Some(setting) = SETTINGS.iter().find(is_named) {
            return Ok(setting);
        }
        if matches!(key.rsplit('.').next(), Some("top_p" | "top_k")) {
            bail!(
                "there is no `{key}`: a truncated sampler would bias every importance ratio; use `temperature`, or `launch eval`"
            );
        }
        match hints::settings_meant_by(&key).join("` or `").as_str() {
            "" => bail!("unknown setting `{key}`; `launch settings` lists them all"),
            meant => bail!("unknown setting `{key}`; did you mean `{meant}`?"),
        }
    }

    /// Sets a value as it is typed in a flag or a cell: text needs no quotes.
    pub fn set(&mut self, key: &str, text: &str) -> Result<()> {
        let number = text.parse().map(Value::Integer).ok().or_else(|| text.parse().map(Value::Float).ok());
        let value = match (Self::setting(key)?, number) {
            (Setting { is_text: true, .. }, _) => text.into(),
            (_, Some(number)) => number,
            (Setting { default: Value::String(_), .. }, None) => text.to_lowercase().into(),
            (_, None) => text.to_lowercase().parse().map_or_else(|_| text.into(), Value::Boolean),
        };
        self.insert(key, value)
    }

    /// A recipe brings its settings into this layer, under those that the layer gives itself.
    pub fn insert(&mut self, key: &str, value: impl Into<Value>) -> Result<()> {
        let setting = Self::setting(key)?;
        let key = &setting.key;
        let mut value = value.into();
        if let (true, Ok(several)) = (setting.has(Rule::Repeats), value.clone().try_into::<Vec<String>>()) {
            value = setting.joined(&several).into();
        }
        if key == "recipe" {
            let mut recipe = Self::of_recipe(value.as_str().unwrap_or_default())?;
            self.drop_bundle_of(key, &value);
            recipe.0.append(&mut self.0);
            *self = recipe;
        }
        self.0.insert(key.clone(), value);
        Ok(())
    }

    fn of_recipe(name: &str) -> Result<Self> {
        let recipe = RECIPES.iter().find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|(_, toml)| *toml);
        let names = RECIPES.map(|(name, _)| name);
        let recipe = recipe.or(name.is_empty().then_some(""));
        Self::from_toml(recipe.with_context(|| format!("there is no recipe `{name}` among {names:?}"))?)
    }

    /// Before `recipe` or `algo` gets a `new` value, takes out what the old one brought, so that the two do not blend.
    /// A value that differs from the old one's was somebody's own choice, and stays.
    fn drop_bundle_of(&mut self, key: &str, new: &Value) {
        let Some(old) = self.0.get(key).filter(|old| *old != new).and_then(Value::as_str) else { return };
        let brought = match (key, old) {
            ("recipe", name) => Self::of_recipe(name),
            (_, "ppo") => Self::from_toml(&format!("{PPO}\nkl.estimator = 'k1'")),
            _ if new.as_str() == Some("ppo") => Self::from_toml(GRPO),
            _ => return,
        };
        let brought = brought.expect("a recipe is checked when it is set").0;
        self.0.retain(|key, value| brought.get(key) != Some(value));
    }

    pub fn contains(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// A setting of text, or nothing if it is not given.
    pub fn text(&self, key: &str) -> &str {
        self.0.get(key).and_then(Value::as_str).unwrap_or_default()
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
        for (key, value) in later.0.iter().filter(|(key, _)| ["recipe", "algo"].contains(&key.as_str())) {
            self.drop_bundle_of(key, value);
        }
        if later.contains("steps") {
            self.0.remove("passes");
        }
        // So that any run's config can be repeated with `--deterministic`.
        if later.is_deterministic() && self.text("staleness") == "auto" {
            self.0.remove("staleness");
        }
        self.0.extend(later.0.clone());
        self
    }

    fn is_deterministic(&self) -> bool {
        self.0.get("deterministic").and_then(Value::as_bool) == Some(true)
    }

    /// Without the settings that `is_left_out`.
    pub fn without(mut self, is_left_out: impl Fn(&str) -> bool) -> Self {
        self.0.retain(|key, _| !is_left_out(key));
        self
    }

    /// Only the settings that have this rule.
    pub fn with_rule(self, rule: Rule) -> Self {
        self.without(|key| !Self::setting(key).is_ok_and(|setting| setting.has(rule)))
    }

    /// The defaults with these settings on top, each of the right type and in range.
    pub fn resolve(&self) -> Result<Config> {
        let mut table = Table::new();
        let ppo = self.0.get("algo").and_then(Value::as_str) == Some("ppo");
        let mut all = Self::from_toml(if ppo { PPO } else { "" })?.then(self).0;
        if ppo && all["kl.place"].as_str() == Some("reward") {
            all.entry("kl.estimator".into()).or_insert("k1".into());
        }
        if self.is_deterministic() {
            all.entry("staleness".into()).or_insert(1.into());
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
            // serde says what it found before what it expected. A text's own error may quote the user.
            let is_serde_s = message.starts_with("invalid ") || message.starts_with("unknown variant");
            let expected = message.rfind("expected ").filter(|_| is_serde_s).map_or(message, |start| &message[start..]);
            let in_words = [("usize", "a whole number from 0"), ("u64", "a whole number from 0"), ("f64", "a number")];
            let word = in_words.iter().find(|(name, _)| expected.strip_prefix("expected ") == Some(name));
            let expected = word.map_or(expected.into(), |(_, words)| format!("expected {words}"));
            let given = keys::hidden(&self.0.get(&key).map(Value::to_string).unwrap_or_default());
            anyhow!("`{key}` cannot be {given}: {expected}")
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

    /// As [`Self::values`], for people and other programs: without keys, and with `inf` as text, since JSON lacks it.
    pub fn shown_values(&self) -> serde_json::Map<String, serde_json::Value> {
        let shown = |value: Value| {
            if value.as_float() == Some(f64::INFINITY) { "inf".into() } else { serde_json::json!(value) }
        };
        self.without_keys().values().into_iter().map(|(setting, value)| (setting.key.clone(), shown(value))).collect()
    }

    /// Every setting with its value, in the order declared.
    pub fn values(&self) -> Vec<(&'static Setting, Value)> {
        let table = Value::try_from(self).expect("settings are plain values");
        let value = |key: &str| key.split('.').fold(&table, |value, part| &value[part]).clone();
        SETTINGS.iter().map(|setting| (setting, value(&setting.key))).collect()
    }

    /// As if somebody had given every setting.
    pub fn to_overrides(&self) -> Overrides {
        Overrides(self.values().into_iter().map(|(setting, value)| (setting.key.clone(), value)).collect())
    }
}
