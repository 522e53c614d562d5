//! What the learner makes of rewards as they arrive: which groups are of no use, what failed, and the means.

use std::collections::BTreeMap;

use stagger_common::config::Reward;
use stagger_common::{Logged, Trajectory};
use stagger_task::data::Row;

/// A group that was of no use, so that its slot got another prompt.
pub struct Refusal {
    pub row: usize,
    /// The reward of all its samples, if that was the reason.
    pub flat: Option<f64>,
    pub unscored: usize,
}

/// What happened since a step last asked.
pub struct Incidents {
    /// Samples for which a reward failed, and the last error.
    pub failures: u64,
    pub error: Option<String>,
}

/// The reward that all of a group's scored samples have, if they have the same.
pub fn flat_reward(samples: &[Trajectory]) -> Option<f64> {
    let mut rewards = samples.iter().filter_map(|sample| sample.reward);
    rewards.next().filter(|first| rewards.all(|reward| reward == *first))
}

/// The mean of each named score, where there are several.
pub fn mean_scores<'a>(reward: &Reward, samples: impl Iterator<Item = &'a Trajectory>) -> BTreeMap<String, f64> {
    let mean = |(name, all): (&str, Vec<f64>)| (name.to_owned(), all.iter().sum::<f64>() / all.len() as f64);
    scores_by_name(reward, samples).into_iter().filter(|_| reward.terms.len() > 1).map(mean).collect()
}

/// The standard deviation of each named score that was given, also where it is the only one.
pub fn score_stds<'a>(reward: &Reward, samples: impl Iterator<Item = &'a Trajectory>) -> BTreeMap<String, f64> {
    scores_by_name(reward, samples).into_iter().filter_map(|(name, all)| Some((name.to_owned(), std(&all)?))).collect()
}

fn scores_by_name<'a>(reward: &Reward, samples: impl Iterator<Item = &'a Trajectory>) -> BTreeMap<&str, Vec<f64>> {
    let mut by_name = BTreeMap::<&str, Vec<f64>>::new();
    for (term, score) in samples.flat_map(|sample| reward.terms.iter().zip(&sample.scores)) {
        if let Some(score) = score {
            by_name.entry(&term.name).or_default().push(*score);
        }
    }
    by_name
}

/// The standard deviation, which is exactly 0 for values that are all the same.
pub fn std(values: &[f64]) -> Option<f64> {
    let (first, count) = (values.first()?, values.len() as f64);
    let offset = values.iter().map(|value| value - first).sum::<f64>() / count;
    Some((values.iter().map(|value| (value - first - offset).powi(2)).sum::<f64>() / count).sqrt())
}

/// The mean of each logged name whose values are numbers, or true and false.
pub fn mean_logged<'a>(samples: impl Iterator<Item = &'a Trajectory>) -> BTreeMap<String, f64> {
    let mut sums = BTreeMap::<&str, [f64; 2]>::new();
    for Logged { name, json, weight } in samples.flat_map(|sample| &sample.logged) {
        if let Some(value) = json.parse::<f64>().ok().or_else(|| json.parse::<bool>().ok().map(f64::from)) {
            let [sum, weights] = sums.entry(name).or_default();
            *sum += weight * value;
            *weights += weight;
        }
    }
    let means = sums.into_iter().map(|(name, [sum, weights])| (name.to_owned(), sum / weights));
    means.filter(|(_, mean)| mean.is_finite()).collect()
}

/// The mean of the rewards that come with each source's name.
pub fn mean_by_source<'a>(rewards: impl Iterator<Item = (&'a str, f64)>) -> BTreeMap<String, f64> {
    let mut by_source = BTreeMap::<&str, Vec<f64>>::new();
    rewards.for_each(|(source, reward)| by_source.entry(source).or_default().push(reward));
    by_source.into_iter().map(|(source, all)| (source.into(), all.iter().sum::<f64>() / all.len() as f64)).collect()
}

/// Those of the samples that were scored, each with its row's source.
pub fn rewards_of<'a>(row: &'a Row, samples: &'a [Trajectory]) -> impl Iterator<Item = (&'a str, f64)> {
    samples.iter().filter_map(|sample| Some((&*row.source, sample.reward?)))
}
