//! A run folder read back, and its few headline numbers.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use stagger_common::Config;
use stagger_common::records::{CONFIG_FILE, Evaluation, Record, StepMetrics, tokens_per_s};
use stagger_coordinator::{Standings, SupervisedMetrics};

use crate::Health;
use crate::statistics::mean;

pub struct Run {
    pub folder: PathBuf,
    pub config: Config,
    pub steps: Vec<StepMetrics>,
    pub evaluations: Vec<Evaluation>,
    /// A supervised run has these in place of `steps`.
    pub supervised: Vec<SupervisedMetrics>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Summary {
    pub steps: u64,
    /// The mean over the first tenth of the steps, and over the last; at most 20 steps each.
    pub first_reward: Option<f64>,
    pub reward: Option<f64>,
    /// Held out, before the first step and after the last. A run that is not over has no final one.
    pub start_reward: Option<f64>,
    pub held_out_reward: Option<f64>,
    pub tokens_per_s: Option<f64>,
    pub lag_mean: Option<f64>,
    pub lag_max: Option<u64>,
    pub time_s: Option<f64>,
    /// The step with the best held-out score, and whether the run stopped because none after it was better.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_step: Option<u64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stopped_early: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub teacher_kl: Option<f64>,
    /// Of a supervised run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_out_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
}

impl Run {
    pub fn open(folder: &Path) -> Result<Self> {
        let steps = StepMetrics::read_all(folder)?;
        let is_supervised = steps.first().is_some_and(|step| step.completion_tokens == 0);
        Ok(Self {
            folder: folder.to_owned(),
            config: Config::from_file(&folder.join(CONFIG_FILE))?,
            steps: if is_supervised { Vec::new() } else { steps },
            supervised: if is_supervised { SupervisedMetrics::read_all(folder)? } else { Vec::new() },
            evaluations: Evaluation::read_all(folder)?,
        })
    }

    /// The steps over which the first and the final reward are taken.
    pub(crate) fn window(&self) -> usize {
        self.steps.len().div_ceil(10).min(20)
    }

    /// Those that the launcher gave, or would have given, as the run went.
    pub fn warnings(&self) -> Vec<String> {
        let mut health = Health::new(&self.config);
        let mut warnings: Vec<String> = self.steps.iter().flat_map(|step| health.observe(step)).collect();
        warnings.extend(self.evaluations.iter().filter_map(|evaluation| health.observe_evaluation(evaluation)));
        warnings
    }

    pub fn summary(&self) -> Summary {
        let (steps, window) = (&self.steps, self.window());
        let held_out = |step: u64| self.evaluations.iter().find(|one| one.step == step).and_then(Standings::score);
        let rewards = || steps.iter().map(|step| step.reward);
        let last_supervised = self.supervised.last();
        let last_step = self.config.first_version() + (steps.len() + self.supervised.len()) as u64;
        let standings = match last_supervised {
            Some(_) => Standings::of_supervised(&self.supervised),
            None if self.config.is_unrewarded() => Standings::default(),
            None => Standings::of(&self.evaluations),
        };
        let stopped_early = last_step < self.config.steps && standings.has_stalled(&self.config);
        Summary {
            steps: last_step,
            best_step: standings.best(0),
            stopped_early,
            teacher_kl: mean(steps.iter().rev().take(window).filter_map(|step| step.teacher_kl)),
            first_reward: mean(rewards().take(window)),
            reward: mean(rewards().rev().take(window)),
            start_reward: held_out(self.config.first_version()),
            held_out_reward: held_out(if stopped_early { last_step } else { self.config.steps }),
            tokens_per_s: tokens_per_s(steps).filter(|rate| *rate > 0.0),
            lag_mean: mean(steps.iter().filter_map(|step| step.lag_mean)),
            lag_max: steps.iter().filter_map(|step| step.lag_max).max(),
            time_s: steps.last().map(|step| step.time_s).or(last_supervised.map(|step| step.time_s)),
            loss: last_supervised.and_then(|step| step.loss),
            held_out_loss: last_supervised.and_then(|step| step.held_out_loss),
            accuracy: last_supervised.and_then(|step| step.accuracy),
        }
    }
}
