//! From a step's rewards to each token's advantage. `docs/algorithms.md` gives the formulas.

use stagger_common::Config;
use stagger_common::config::{Advantage, Algo, Baseline, Estimator, Place};
use stagger_task::GroupRewards;

use crate::sample::Sample;

pub struct AdvantageSettings {
    pub advantage: Advantage,
    /// Of the KL in each token's reward.
    pub kl_weight: f64,
    kl_estimator: Estimator,
    has_critic: bool,
    /// The most that a sample may have, against which its length is penalised.
    most_tokens: usize,
}

impl AdvantageSettings {
    pub fn of(config: &Config) -> Self {
        Self {
            advantage: config.advantage.clone(),
            kl_weight: config.kl_weight(Place::Reward),
            kl_estimator: config.kl.estimator,
            has_critic: config.algo == Algo::Ppo,
            most_tokens: config.most_sampled_tokens(),
        }
    }
}

/// Fills in every sample's advantages and returns.
pub fn estimate(settings: &AdvantageSettings, samples: &mut [Sample]) {
    for group in samples.chunk_by_mut(Sample::same_group) {
        let rewards: Vec<Vec<f64>> = group.iter().map(|sample| token_rewards(settings, sample)).collect();
        if settings.advantage.baseline == Baseline::None {
            group.iter_mut().zip(&rewards).for_each(|(sample, rewards)| gae(settings, sample, rewards));
        } else {
            let totals: Vec<f64> = rewards.iter().map(|rewards| rewards.iter().sum()).collect();
            for (sample, advantage) in group.iter_mut().zip(against_group(settings, &totals)) {
                sample.advantages = vec![advantage; sample.trajectory.trained_len()];
            }
        }
    }
    whiten(settings, samples);
}

/// What the user's own function makes advantages from.
pub fn group_rewards(settings: &AdvantageSettings, samples: &[Sample]) -> Vec<GroupRewards> {
    let of_group = |group: &[Sample]| GroupRewards {
        rewards: group.iter().map(|sample| token_rewards(settings, sample).iter().sum()).collect(),
        lengths: group.iter().map(|sample| sample.trajectory.trained_len()).collect(),
    };
    samples.chunk_by(Sample::same_group).map(of_group).collect()
}

/// As [`estimate`], from that function's advantage for each sample.
pub fn adopt(settings: &AdvantageSettings, samples: &mut [Sample], advantages: Vec<f64>) {
    for (sample, advantage) in samples.iter_mut().zip(advantages) {
        sample.advantages = vec![advantage; sample.trajectory.trained_len()];
    }
    whiten(settings, samples);
}

fn whiten(settings: &AdvantageSettings, samples: &mut [Sample]) {
    if settings.advantage.whiten {
        let trained = || samples.iter().filter(|sample| !sample.masked);
        let all: Vec<f64> = trained().flat_map(|sample| sample.advantages.iter().copied()).collect();
        let mean = mean(&all);
        let variance = variance(&all);
        let flat = all_equal(&all);
        for advantage in samples.iter_mut().flat_map(|sample| &mut sample.advantages) {
            *advantage = if flat { 0.0 } else { (*advantage - mean) / (variance + 1e-8).sqrt() };
        }
    }
}

/// The score, less any penalty for length, on the last token; and any KL penalty on each.
fn token_rewards(settings: &AdvantageSettings, Sample { trajectory, old, reference, .. }: &Sample) -> Vec<f64> {
    let len = trajectory.trained_len();
    let beta = settings.kl_weight;
    let Advantage { overlong_share, overlong_penalty, .. } = settings.advantage;
    let kl = |index: usize| match (settings.kl_estimator, f64::from(old[index] - reference[index])) {
        (Estimator::K1, gap) => gap,
        (Estimator::K2, gap) => gap * gap / 2.0,
        (Estimator::K3, gap) => (-gap).min(crate::objective::MAX_LOG_RATIO).exp_m1() + gap,
    };
    let mut rewards: Vec<f64> = (0..len).map(|index| if beta > 0.0 { -beta * kl(index) } else { 0.0 }).collect();
    let room = 1.0 - len as f64 / settings.most_tokens as f64;
    let overlong = if room < overlong_share { 1.0 - room / overlong_share } else { 0.0 };
    rewards[len - 1] += trajectory.reward.unwrap_or_default() - overlong_penalty * overlong;
    rewards
}

fn against_group(settings: &AdvantageSettings, rewards: &[f64]) -> Vec<f64> {
    // The mean of equal rewards need not equal them, and dividing by their deviation would magnify the residue.
    if all_equal(rewards) {
        return vec![0.0; rewards.len()];
    }
    let count = rewards.len() as f64;
    let mean = mean(rewards);
    let leave_out = if settings.advantage.baseline == Baseline::LeaveOneOut { count / (count - 1.0) } else { 1.0 };
    let spread = if settings.advantage.divide_by_std { variance(rewards).sqrt() + 1e-6 } else { 1.0 };
    rewards.iter().map(|reward| leave_out * (reward - mean) / spread).collect()
}

/// Without a critic, this is the discounted sum of the rewards to come.
fn gae(settings: &AdvantageSettings, sample: &mut Sample, rewards: &[f64]) {
    let gamma = settings.advantage.gamma;
    let lambda = if settings.has_critic { settings.advantage.lambda } else { 1.0 };
    let value = |index: usize| f64::from(sample.values.get(index).copied().unwrap_or(0.0));
    let (mut advantages, mut later) = (vec![0.0; rewards.len()], 0.0);
    for (index, reward) in rewards.iter().enumerate().rev() {
        later = reward + gamma * value(index + 1) - value(index) + gamma * lambda * later;
        advantages[index] = later;
    }
    sample.returns = advantages.iter().enumerate().map(|(index, advantage)| advantage + value(index)).collect();
    sample.advantages = advantages;
}

/// The share of the returns' variance that the values account for.
pub fn explained_variance(samples: &[Sample]) -> Option<f64> {
    let pairs = samples.iter().flat_map(|sample| sample.returns.iter().zip(&sample.values));
    let (returns, errors): (Vec<f64>, Vec<f64>) = pairs.map(|(to, value)| (*to, to - f64::from(*value))).unzip();
    (!all_equal(&returns)).then(|| 1.0 - variance(&errors) / variance(&returns))
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The sample variance.
fn variance(values: &[f64]) -> f64 {
    let mean = mean(values);
    values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (values.len() as f64 - 1.0)
}

fn all_equal(values: &[f64]) -> bool {
    values.iter().all(|value| *value == values[0])
}

#[cfg(test)]
mod tests {
    use stagger_common::{Trajectory, TrajectoryGroup};

    use super::*;

    const ESTIMATORS: [&str; 5] = [
        "",
        "advantage.divide_by_std = false",
        "advantage = {baseline = 'leave-one-out', divide_by_std = false}",
        "advantage = {baseline = 'none', divide_by_std = false, whiten = true}",
        "algo = 'ppo'",
    ];

    /// For one group of completions of one token.
    fn advantages(settings: &str, rewards: &[f64]) -> Vec<f64> {
        let mut samples = vec![Trajectory::of_tokens(vec![0]); rewards.len()];
        samples.iter_mut().zip(rewards).for_each(|(sample, reward)| sample.reward = Some(*reward));
        let groups = [TrajectoryGroup { prompt: Vec::new(), samples, ..TrajectoryGroup::default() }];
        let mut samples = Sample::all(&groups);
        estimate(&AdvantageSettings::of(&Config::from_toml(settings).unwrap()), &mut samples);
        samples.iter().map(|sample| sample.advantages[0]).collect()
    }

    #[test]
    fn equal_rewards_give_exactly_zero_and_one_outlier_stays_small() {
        for settings in ESTIMATORS {
            for rewards in [&[0.35; 8][..], &[0.1; 3], &[5.0; 3], &[7.0]] {
                assert_eq!(advantages(settings, rewards), vec![0.0; rewards.len()], "{settings}");
            }
            let outlier = advantages(settings, &[0.95, 0.35, 0.35, 0.35, 0.35, 0.35, 0.35, 0.35]);
            assert!(outlier[0] > 0.5 && outlier.iter().all(|advantage| advantage.abs() < 3.0), "{settings}");
        }
    }

    #[test]
    fn advantages_match_a_calculation_by_hand() {
        for (settings, first) in ESTIMATORS.into_iter().zip([0.86602, 0.5, 2.0 / 3.0, 0.86602, 0.86602]) {
            let found = advantages(settings, &[1.0, 0.0, 0.0, 1.0]);
            assert_eq!(found.len(), 4);
            assert!(found.iter().zip([first, -first, -first, first]).all(|(a, b)| (a - b).abs() < 1e-4), "{settings}");
        }
    }
}
