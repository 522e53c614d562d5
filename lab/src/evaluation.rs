//! From a model's scored completions of a task to its figures. The unit of every interval is the prompt.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use stagger_common::Trajectory;

use crate::statistics::{Estimate, mean};

/// For each row of a task, the greedy completion and any sampled ones.
pub struct Answers {
    pub greedy: Vec<Vec<Trajectory>>,
    pub sampled: Vec<Vec<Trajectory>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scores {
    pub greedy: Option<Estimate>,
    pub mean: Option<Estimate>,
    /// The chance that one of k samples has a reward of at least 1, by k.
    pub pass_at: BTreeMap<String, Estimate>,
    pub length: Option<f64>,
    pub unscored: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub greedy: Option<Estimate>,
    pub mean: Option<Estimate>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskResult {
    pub task: String,
    pub on_task: bool,
    pub rows: usize,
    #[serde(flatten)]
    pub scores: Scores,
    pub base: Option<Scores>,
    pub change: Option<Change>,
    /// From the model to the base, in nats an answer.
    pub kl: Option<Estimate>,
}

fn rewards(group: &[Trajectory]) -> impl Iterator<Item = f64> {
    group.iter().filter_map(|sample| sample.reward)
}

/// The unbiased estimate of Chen et al. 2021: one less the chance that k of the samples are all wrong.
fn pass_at(k: usize, group: &[Trajectory]) -> Option<f64> {
    let (count, wrong) = (rewards(group).count(), rewards(group).filter(|reward| *reward < 1.0).count());
    (count >= k)
        .then(|| 1.0 - (0..k).map(|drawn| wrong.saturating_sub(drawn) as f64 / (count - drawn) as f64).product::<f64>())
}

impl Answers {
    pub fn scores(&self) -> Scores {
        let over = |groups: &[Vec<Trajectory>], figure: &dyn Fn(&[Trajectory]) -> Option<f64>| {
            Estimate::of_scores(&groups.iter().filter_map(|group| figure(group)).collect::<Vec<_>>())
        };
        let size = self.sampled.first().map_or(0, Vec::len);
        let ks = (1..=size).filter(|k| k.is_power_of_two() || *k == size);
        let as_chance = |Estimate { mean, low, high }| Estimate {
            mean,
            low: low.map(|low| low.max(0.0)),
            high: high.map(|high| high.min(1.0)),
        };
        Scores {
            greedy: over(&self.greedy, &|group| mean(rewards(group))),
            mean: over(&self.sampled, &|group| mean(rewards(group))),
            pass_at: ks
                .filter_map(|k| Some((k.to_string(), as_chance(over(&self.sampled, &|group| pass_at(k, group))?))))
                .collect(),
            length: mean(self.drawn().iter().flatten().map(|sample| sample.tokens.len() as f64)),
            unscored: self
                .greedy
                .iter()
                .chain(&self.sampled)
                .flatten()
                .filter(|sample| sample.reward.is_none())
                .count(),
        }
    }

    /// The sampled completions or, if there are none, the greedy ones.
    pub fn drawn(&self) -> &[Vec<Trajectory>] {
        if self.sampled.is_empty() { &self.greedy } else { &self.sampled }
    }

    /// Paired by row, which removes the rows' own differences from the interval.
    pub fn change_from(&self, base: &Self) -> Change {
        let paired = |ours: &[Vec<Trajectory>], theirs: &[Vec<Trajectory>]| {
            let gains = ours.iter().zip(theirs).filter_map(|(a, b)| Some(mean(rewards(a))? - mean(rewards(b))?));
            Estimate::of(&gains.collect::<Vec<_>>())
        };
        Change { greedy: paired(&self.greedy, &base.greedy), mean: paired(&self.sampled, &base.sampled) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pass_at_k_counts_the_subsets_with_a_right_answer() {
        let group = [1.0, 0.0, 0.5, 1.0, 0.0].map(|reward| {
            let mut sample = Trajectory::default();
            sample.reward = Some(reward);
            sample
        });
        for (k, expected) in [(1, 0.4), (2, 0.7), (3, 0.9), (4, 1.0)] {
            assert!((pass_at(k, &group).unwrap() - expected).abs() < 1e-12);
        }
        assert_eq!(pass_at(6, &group), None);
    }
}
