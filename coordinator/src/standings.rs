//! A run's held-out scores by step: which is the best, and whether they have stopped rising.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use stagger_common::Config;
use stagger_common::records::{Evaluation, Record};

use crate::SupervisedMetrics;

/// Higher is better: a reward, or the negative of a supervised run's loss.
#[derive(Default)]
pub struct Standings(pub BTreeMap<u64, f64>);

impl Standings {
    pub fn read(run: &Path, config: &Config) -> Result<Self> {
        if config.algo.is_supervised() {
            return Ok(Self::of_supervised(&SupervisedMetrics::read_all(run)?));
        }
        Ok(if config.is_unrewarded() { Self::default() } else { Self::of(&Evaluation::read_all(run)?) })
    }

    pub fn of(evaluations: &[Evaluation]) -> Self {
        let mut standings = Self::default();
        evaluations.iter().for_each(|evaluation| standings.add(evaluation));
        standings
    }

    /// What an evaluation can claim. One that lost samples does not get the mean of the rest, and one that lost all has nothing.
    pub fn score(evaluation: &Evaluation) -> Option<f64> {
        (evaluation.prompts > 0).then(|| evaluation.reward_floor.unwrap_or(evaluation.reward))
    }

    /// Where only its losses keep an evaluation from being the best, it is left out, so that an outage does not end a run.
    pub fn add(&mut self, evaluation: &Evaluation) {
        let best = self.best(0).map(|step| self.0[&step]);
        let is_in_doubt = |score: &f64| best.is_some_and(|best| *score <= best && best < evaluation.reward);
        self.0
            .extend(Self::score(evaluation).filter(|score| !is_in_doubt(score)).map(|score| (evaluation.step, score)));
    }

    pub fn of_supervised(steps: &[SupervisedMetrics]) -> Self {
        Self(steps.iter().filter_map(|step| Some((step.step, -step.held_out_loss?))).collect())
    }

    /// The earliest of the best steps from `first` on.
    pub fn best(&self, first: u64) -> Option<u64> {
        self.0.range(first..).rev().max_by(|a, b| a.1.total_cmp(b.1)).map(|(step, _)| *step)
    }

    /// How many evaluations have come after the best.
    pub fn since_best(&self) -> usize {
        self.best(0).map_or(0, |best| self.0.range(best + 1..).count())
    }

    pub fn has_stalled(&self, config: &Config) -> bool {
        config.eval.patience > 0 && self.since_best() >= config.eval.patience
    }
}
