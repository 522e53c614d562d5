//! A study's files: the runs of its sweep, the settings under them, and any rewards.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use stagger_common::config::Overrides;
use stagger_common::files::read_text;

use crate::job::Job;
use crate::sweep::{self, Row};

macro_rules! files {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!(concat!("../../../recipes/studies/", $path)))),*] };
}
const FILES: &[(&str, &str)] = files!(
    "sync-vs-async/runs.csv",
    "sync-vs-async/settings.toml",
    "reward-hacking/runs.csv",
    "reward-hacking/settings.toml",
    "reward-hacking/rewards.py",
    "entropy/runs.csv",
    "entropy/settings.toml",
    "rlhf/runs.csv",
    "rlhf/settings.toml",
    "rlhf/rewards.py",
    "precision/runs.csv",
    "precision/settings.toml",
    "precision/base.toml",
);

/// A folder that holds those files.
pub struct Recipe(pub PathBuf);

impl Recipe {
    /// Copies the study's own files, or those of `from`, into `folder`. Its own never replace any that are there.
    pub fn place(study: &str, from: Option<&Path>, folder: &Path) -> Result<Self> {
        let own: Vec<_> = FILES
            .iter()
            .filter_map(|(path, text)| Some((path.strip_prefix(study)?.strip_prefix('/')?, *text)))
            .collect();
        ensure!(!own.is_empty(), "`{study}` trains nothing, and so has no recipe");
        let read = |(name, text): (&'static str, &str)| {
            Ok((name, from.map_or(Ok(text.into()), |from| read_text(&from.join(name)))?))
        };
        let files = own.into_iter().map(read).collect::<Result<Vec<_>>>()?;
        std::fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
        for (name, text) in files.iter().filter(|(name, _)| from.is_some() || !folder.join(name).exists()) {
            std::fs::write(folder.join(name), text)?;
        }
        Ok(Self(std::path::absolute(folder)?))
    }

    /// With the user's settings on top.
    pub fn settings(&self, given: &Overrides) -> Result<Overrides> {
        let mut settings = Overrides::from_file(&self.0.join("settings.toml"))?.then(given);
        if settings.contains("rollouts") || settings.contains("learners") {
            settings.insert("single_node", given.resolve()?.single_node)?;
        }
        if settings.contains("reward") {
            settings.insert("reward", self.located(&settings.resolve()?.reward))?;
        }
        Ok(settings)
    }

    /// In a cell, `{reward}` stands for the reward that the settings give.
    pub fn rows(&self, settings: &Overrides) -> Result<Vec<Row>> {
        let (reward, path) = (Job::resolve(settings)?.config.reward, self.0.join("runs.csv"));
        sweep::parse(&self.located(&read_text(&path)?).replace("{reward}", &reward), &path.to_string_lossy())
    }

    fn located(&self, text: &str) -> String {
        text.replace("{recipe}", &self.0.to_string_lossy())
    }
}
