//! A run folder read back, and its few headline numbers.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use stagger_common::Config;
use stagger_common::records::{CONFIG_FILE, Evaluation, Record, StepMetrics, tokens_per_s};

pub struct Run {
    pub folder: PathBuf,
    pub config: Config,
    pub steps: Vec<StepMetrics>,
    pub evaluations: Vec<Evaluation>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    pub steps: u64,
    /// The mean over the first tenth of the steps, and over the last; at most 20 steps each.
    pub first_reward: Option<f64>,
    pub reward: Option<f64>,
    /// From the last evaluation.
    pub held_out_reward: Option<f64>,
    pub tokens_per_s: Option<f64>,
    pub lag_mean: Option<f64>,
    pub lag_max: Option<u64>,
    pub time_s: Option<f64>,
}

pub(crate) fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (count, total) = values.into_iter().fold((0.0, 0.0), |(count, total), value| (count + 1.0, total + value));
    (count > 0.0).then_some(total / count)
}

impl Run {
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self {
            folder: folder.to_owned(),
            config: Config::from_file(&folder.join(CONFIG_FILE))?,
            steps: StepMetrics::read_all(folder)?,
            evaluations: Evaluation::read_all(folder)?,
        })
    }

    pub fn summary(&self) -> Summary {
        let (steps, window) = (&self.steps, self.steps.len().div_ceil(10).min(20));
        let rewards = || steps.iter().map(|step| step.reward);
        Summary {
            steps: steps.len() as u64,
            first_reward: mean(rewards().take(window)),
            reward: mean(rewards().rev().take(window)),
            held_out_reward: self.evaluations.last().map(|evaluation| evaluation.reward),
            tokens_per_s: tokens_per_s(steps).filter(|rate| *rate > 0.0),
            lag_mean: mean(steps.iter().filter_map(|step| step.lag_mean)),
            lag_max: steps.iter().filter_map(|step| step.lag_max).max(),
            time_s: steps.last().map(|step| step.time_s),
        }
    }
}
