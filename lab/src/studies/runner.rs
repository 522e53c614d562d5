//! What a study may ask of the launcher, which alone can start runs and sample from models.

use std::path::{Path, PathBuf};

use anyhow::Result;
use stagger_common::Config;
use stagger_common::config::Overrides;

use crate::evaluation::TaskResult;

pub trait Runner {
    /// What these settings come to, once the defaults have adapted to their model.
    fn inspect(&self, settings: &Overrides) -> Result<ModelInfo>;

    /// Runs `launch sft` as a sweep of one run in `folder`, unless that is done, and returns the model's folder.
    fn fine_tune(&self, settings: Overrides, folder: &Path) -> Result<PathBuf>;

    /// Draws `samples` answers to each of `rows` training rows, which are always the same ones, and scores them.
    fn sample(&self, settings: &Overrides, rows: u64, samples: usize) -> Result<Vec<Vec<ScoredText>>>;

    /// The greedy answer to each text.
    fn complete(&self, settings: &Overrides, texts: &[&str]) -> Result<Vec<String>>;

    fn evaluate(&self, evaluation: &Evaluation) -> Result<TaskResult>;
}

pub struct ModelInfo {
    pub config: Config,
    /// It is of the built-in model's size.
    pub is_tiny: bool,
}

/// An answer, and its reward.
pub type ScoredText = (String, f64);

/// As `launch eval`, on the `model` and the `data` of its settings.
pub struct Evaluation<'a> {
    pub settings: Overrides,
    pub base: &'a str,
    pub on_task: bool,
    /// Takes the rows that training held out, and not the whole of a file.
    pub held_out_only: bool,
    pub most_rows: usize,
}
