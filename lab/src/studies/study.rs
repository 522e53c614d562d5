//! What a study is: a sweep with an analysis after it, or a calculation.

use std::path::Path;

use anyhow::Result;
use stagger_common::config::Overrides;

use super::analysis::Analysis;
use super::runner::Runner;
use crate::sweep::Sweep;

pub struct Study {
    pub name: &'static str,
    pub title: &'static str,
    pub question: &'static str,
    pub method: Method,
}

#[derive(Clone, Copy)]
pub enum Method {
    Trains(&'static dyn Training),
    Calculates(&'static dyn Calculation),
}

/// A study that is a sweep with an analysis after it. Only the recipe and the analysis are needed.
pub trait Training {
    /// The name and the text of `runs.csv`, `settings.toml` and any other file that they need.
    fn recipe(&self) -> &'static [(&'static str, &'static str)];

    fn analyse(&self, sweep: &Sweep, folder: &Path) -> Result<Analysis>;

    /// How many seeds it runs, unless the user names them.
    fn seeds(&self) -> u32 {
        3
    }

    /// Refuses settings that do not suit the study, or completes them. It writes nothing.
    fn check(&self, _settings: &mut Overrides, _recipe: &Path, _runner: &dyn Runner) -> Result<()> {
        Ok(())
    }

    /// Makes whatever the runs need, in the study's `folder`.
    fn prepare(&self, _settings: &mut Overrides, _recipe: &Path, _folder: &Path, _runner: &dyn Runner) -> Result<()> {
        Ok(())
    }

    /// The parts of [`Self::measure`] that `--stage` can run one at a time.
    fn stages(&self) -> &'static [&'static str] {
        &[]
    }

    /// Measures the trained models: one stage for every run or, with none named, whatever each run still lacks.
    fn measure(&self, _sweep: &Sweep, _folder: &Path, _stage: Option<&str>, _runner: &dyn Runner) -> Result<()> {
        Ok(())
    }
}

/// A study that trains nothing.
pub trait Calculation {
    /// The only settings that it reads.
    fn settings(&self) -> &'static [&'static str];

    fn calculate(&self, given: &Overrides, seeds: &[u32]) -> Result<Analysis>;
}

/// The files of this name in a study's folder under `recipes/studies`.
macro_rules! recipe {
    ($study:literal: $($file:literal),*) => {
        &[$(($file, include_str!(concat!("../../../recipes/studies/", $study, "/", $file)))),*]
    };
}
pub(super) use recipe;

impl Study {
    pub fn training(&self) -> Result<&'static dyn Training> {
        match self.method {
            Method::Trains(training) => Ok(training),
            Method::Calculates(_) => anyhow::bail!("`{}` trains nothing, and so has no recipe", self.name),
        }
    }
}
