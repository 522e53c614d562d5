//! A study's files: the runs of its sweep, the settings under them, and any rewards.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use stagger_common::config::Overrides;
use stagger_common::files::read_text;
use stagger_lab::studies::Training;

use crate::job::Job;
use crate::sweep::{self, Row};

/// A folder that holds those files.
pub struct Recipe(pub PathBuf);

impl Recipe {
    /// Copies the study's own files, or those of `from`, into `folder`. Its own never replace any that are there.
    pub fn place(study: &dyn Training, from: Option<&Path>, folder: &Path) -> Result<Self> {
        let mut files: Vec<(OsString, Vec<u8>)> =
            study.recipe().iter().map(|&(name, text)| (name.into(), text.into())).collect();
        if let Some(from) = from {
            for (name, _) in files.drain(..) {
                ensure!(
                    from.join(&name).is_file(),
                    "{} has no {}; begin with `--copy`",
                    from.display(),
                    name.display()
                );
            }
            for entry in from.read_dir()?.flatten().filter(|entry| entry.path().is_file()) {
                files.push((entry.file_name(), std::fs::read(entry.path())?));
            }
        }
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
            settings.insert("reward", self.located(settings.text("reward")))?;
        }
        Ok(settings)
    }

    /// In a cell, `{reward}` stands for the reward that the settings give.
    pub fn rows(&self, settings: &Overrides) -> Result<Vec<Row>> {
        let (config, path) = (Job::resolve(settings)?.config, self.0.join("runs.csv"));
        let is_plain = matches!(&config.reward.terms[..], [term] if term.weight == 1.0);
        let text = read_text(&path)?;
        ensure!(is_plain || !text.contains("{reward}"), "this study takes one `--reward`, with no weight");
        sweep::parse(&text, &path.to_string_lossy(), &|cell| {
            self.located(cell).replace("{reward}", &config.reward.to_string())
        })
    }

    fn located(&self, text: &str) -> String {
        text.replace("{recipe}", &self.0.to_string_lossy())
    }
}
