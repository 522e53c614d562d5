//! The settings and seeds that a user laid over a study's recipe, kept so that `--resume` need not repeat them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use stagger_common::config::Overrides;
use stagger_common::config::keys::Keys;
use stagger_common::files::{read_text, write_json};

const FILE: &str = "asked.json";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Asked {
    format: u32,
    /// As a config file.
    settings: String,
    pub seeds: Vec<u32>,
}

impl Asked {
    /// What is given now wins over what the study in `resumed` was given.
    pub fn new(given: &Overrides, seeds: &[u32], resumed: Option<&PathBuf>) -> Result<Self> {
        let mut asked = Self { format: FORMAT, settings: String::new(), seeds: Vec::new() };
        if let Some(path) = resumed.map(|out| out.join(FILE)).filter(|path| path.exists()) {
            asked = serde_json::from_str(&read_text(&path)?).with_context(|| path.display().to_string())?;
            ensure!(asked.format <= FORMAT, "{} has format {}; upgrade Stagger", path.display(), asked.format);
            let keys = resumed.map(|out| Keys::of(out)).unwrap_or_default();
            asked = asked.with_reward(|shown| keys.whole(FILE, shown).unwrap_or(shown.into()))?;
        }
        let settings = asked.settings()?.then(given).to_toml();
        Ok(Self { format: FORMAT, settings, seeds: if seeds.is_empty() { asked.seeds } else { seeds.to_vec() } })
    }

    pub fn settings(&self) -> Result<Overrides> {
        Overrides::from_toml(&self.settings)
    }

    pub fn save(&self, out: &Path) -> Result<()> {
        let mut keys = Keys::of(out);
        let shown = self.with_reward(|whole| keys.hide(FILE, whole))?;
        keys.save(out)?;
        write_json(&out.join(FILE), &shown)
    }

    fn with_reward(&self, change: impl FnOnce(&str) -> String) -> Result<Self> {
        let mut settings = self.settings()?;
        if settings.contains("reward") {
            settings.insert("reward", change(settings.text("reward")))?;
        }
        Ok(Self { format: self.format, settings: settings.to_toml(), seeds: self.seeds.clone() })
    }
}
