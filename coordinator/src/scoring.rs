//! What the learner makes of rewards as they arrive: which groups are of no use, what failed, and the means.

use std::collections::BTreeMap;

use stagger_common::config::Reward;
use stagger_common::{Config, Trajectory};
use stagger_task::data::Row;

/// A group that was of no use, so that its slot got another prompt.
pub struct Refusal {
    pub row: usize,
    /// The reward of all its samples, if that was the reason.
    pub flat: Option<f64>,
    pub unscored: usize,
}

/// What happened since a step last asked.
#[derive(Default)]
pub struct Incidents {
    /// Samples for which a reward failed, and the last error.
    pub failures: u64,
    pub error: Option<String>,
}

#[derive(Default)]
pub struct Watch {
    pub incidents: Incidents,
    in_a_row: u64,
    /// Why the run cannot go on.
    pub fatal: Option<String>,
    pub last_error: Option<String>,
}

impl Watch {
    pub fn observe(&mut self, config: &Config, samples: &[Trajectory]) {
        let before = self.in_a_row;
        for Trajectory { error, unscored, episode, .. } in samples {
            if !error.is_empty() {
                (self.incidents.failures, self.incidents.error) = (self.incidents.failures + 1, Some(error.clone()));
            }
            // A term that only watches may fail and leave the sample its reward.
            if error.is_empty() || !unscored {
                self.in_a_row = 0;
                continue;
            }
            // One worker's death takes hundreds of episodes with it, so of those a whole group counts once.
            self.in_a_row = (self.in_a_row + 1).min(if episode.is_some() { before + 1 } else { u64::MAX });
            self.last_error = Some(error.clone());
            if config.deterministic {
                self.fatal = Some(format!("{error}; going on without that score would change a deterministic run"));
            } else if self.in_a_row >= config.rewards.max_failures {
                let count = config.rewards.max_failures;
                self.fatal = Some(format!("{error}; scoring failed {count} times in a row (`rewards.max_failures`)"));
            }
        }
    }
}

/// The reward that all of a group's scored samples have, if they have the same.
pub fn flat_reward(samples: &[Trajectory]) -> Option<f64> {
    let mut rewards = samples.iter().filter(|sample| !sample.unscored).map(|sample| sample.reward);
    rewards.next().filter(|first| rewards.all(|reward| reward == *first))
}

/// The mean of each named score, where there are several.
pub fn mean_scores<'a>(Reward { terms }: &Reward, samples: impl Iterator<Item = &'a Trajectory>) -> BTreeMap<String, f64> {
    let mut sums = BTreeMap::<&str, [f64; 2]>::new();
    for (term, score) in samples.flat_map(|sample| terms.iter().zip(&sample.scores)) {
        if terms.len() > 1 && !score.is_nan() {
            let [sum, count] = sums.entry(&term.name).or_default();
            (*sum, *count) = (*sum + score, *count + 1.0);
        }
    }
    sums.into_iter().map(|(name, [sum, count])| (name.to_owned(), sum / count)).collect()
}

/// The mean of the rewards that come with each source's name.
pub fn mean_by_source<'a>(rewards: impl Iterator<Item = (&'a str, f64)>) -> BTreeMap<String, f64> {
    let mut by_source = BTreeMap::<&str, Vec<f64>>::new();
    rewards.for_each(|(source, reward)| by_source.entry(source).or_default().push(reward));
    by_source.into_iter().map(|(source, all)| (source.into(), all.iter().sum::<f64>() / all.len() as f64)).collect()
}

/// Those of the samples that were scored, each with its row's source.
pub fn rewards_of<'a>(row: &'a Row, samples: &'a [Trajectory]) -> impl Iterator<Item = (&'a str, f64)> {
    samples.iter().filter(|sample| !sample.unscored).map(|sample| (&*row.source, sample.reward))
}
