//! From a step's rewards to each token's advantage. `docs/algorithms.md` gives the formulas.

use stagger_common::config::{Algo, Baseline, Estimator, Place};
use stagger_common::{Config, Trajectory};
use stagger_task::GroupRewards;

/// A scored trajectory, and what the step has worked out for each trained token. What it has not is empty.
pub struct Episode<'a> {
    /// Episodes of one group lie next to each other.
    pub group: usize,
    pub prompt: &'a [u32],
    pub trajectory: &'a Trajectory,
    /// It counts in its group's baseline, and nowhere else.
    pub masked: bool,
    /// Log-probabilities by the learner before this step, and by the starting model.
    pub old: Vec<f32>,
    pub reference: Vec<f32>,
    pub teacher: Vec<f32>,
    /// The critic's, before this step.
    pub values: Vec<f32>,
    pub advantages: Vec<f64>,
    /// The critic's targets.
    pub returns: Vec<f64>,
}

/// Fills in every episode's advantages and returns.
pub fn estimate(config: &Config, episodes: &mut [Episode]) {
    for group in episodes.chunk_by_mut(|a, b| a.group == b.group) {
        let rewards: Vec<Vec<f64>> = group.iter().map(|episode| token_rewards(config, episode)).collect();
        if config.advantage.baseline == Baseline::None {
            group.iter_mut().zip(&rewards).for_each(|(episode, rewards)| gae(config, episode, rewards));
        } else {
            let totals: Vec<f64> = rewards.iter().map(|rewards| rewards.iter().sum()).collect();
            for (episode, advantage) in group.iter_mut().zip(against_group(config, &totals)) {
                episode.advantages = vec![advantage; episode.trajectory.trained_len()];
            }
        }
    }
    whiten(config, episodes);
}

/// What the user's own function makes advantages from.
pub fn group_rewards(config: &Config, episodes: &[Episode]) -> Vec<GroupRewards> {
    let of_group = |group: &[Episode]| GroupRewards {
        rewards: group.iter().map(|episode| token_rewards(config, episode).iter().sum()).collect(),
        lengths: group.iter().map(|episode| episode.trajectory.trained_len()).collect(),
    };
    episodes.chunk_by(|a, b| a.group == b.group).map(of_group).collect()
}

/// As [`estimate`], from that function's advantage for each episode.
pub fn adopt(config: &Config, episodes: &mut [Episode], advantages: Vec<f64>) {
    for (episode, advantage) in episodes.iter_mut().zip(advantages) {
        episode.advantages = vec![advantage; episode.trajectory.trained_len()];
    }
    whiten(config, episodes);
}

fn whiten(config: &Config, episodes: &mut [Episode]) {
    if config.advantage.whiten {
        let trained = || episodes.iter().filter(|episode| !episode.masked);
        let all: Vec<f64> = trained().flat_map(|episode| episode.advantages.iter().copied()).collect();
        let ([mean, variance], flat) = (moments(&all), all_equal(&all));
        for advantage in episodes.iter_mut().flat_map(|episode| &mut episode.advantages) {
            *advantage = if flat { 0.0 } else { (*advantage - mean) / (variance + 1e-8).sqrt() };
        }
    }
}

/// The score, less any penalty for length, on the last token; and any KL penalty on each.
fn token_rewards(config: &Config, Episode { trajectory, old, reference, .. }: &Episode) -> Vec<f64> {
    let (len, beta, settings) = (trajectory.trained_len(), config.kl_weight(Place::Reward), &config.advantage);
    let kl = |index: usize| match (config.kl.estimator, f64::from(old[index] - reference[index])) {
        (Estimator::K1, gap) => gap,
        (Estimator::K2, gap) => gap * gap / 2.0,
        (Estimator::K3, gap) => (-gap).min(crate::objective::MAX_LOG_RATIO).exp_m1() + gap,
    };
    let mut rewards: Vec<f64> = (0..len).map(|index| if beta > 0.0 { -beta * kl(index) } else { 0.0 }).collect();
    let room = 1.0 - len as f64 / config.most_sampled_tokens() as f64;
    let overlong = if room < settings.overlong_share { 1.0 - room / settings.overlong_share } else { 0.0 };
    rewards[len - 1] += trajectory.reward - settings.overlong_penalty * overlong;
    rewards
}

fn against_group(config: &Config, rewards: &[f64]) -> Vec<f64> {
    // The mean of equal rewards need not equal them, and dividing by their deviation would magnify the residue.
    if all_equal(rewards) {
        return vec![0.0; rewards.len()];
    }
    let (count, [mean, variance]) = (rewards.len() as f64, moments(rewards));
    let leave_out = if config.advantage.baseline == Baseline::LeaveOneOut { count / (count - 1.0) } else { 1.0 };
    let spread = if config.advantage.divide_by_std { variance.sqrt() + 1e-6 } else { 1.0 };
    rewards.iter().map(|reward| leave_out * (reward - mean) / spread).collect()
}

/// Without a critic, this is the discounted sum of the rewards to come.
fn gae(config: &Config, episode: &mut Episode, rewards: &[f64]) {
    let (gamma, lambda) =
        (config.advantage.gamma, if config.algo == Algo::Ppo { config.advantage.lambda } else { 1.0 });
    let value = |index: usize| f64::from(episode.values.get(index).copied().unwrap_or(0.0));
    let (mut advantages, mut later) = (vec![0.0; rewards.len()], 0.0);
    for (index, reward) in rewards.iter().enumerate().rev() {
        later = reward + gamma * value(index + 1) - value(index) + gamma * lambda * later;
        advantages[index] = later;
    }
    episode.returns = advantages.iter().enumerate().map(|(index, advantage)| advantage + value(index)).collect();
    episode.advantages = advantages;
}

/// The share of the returns' variance that the values account for.
pub fn explained_variance(episodes: &[Episode]) -> Option<f64> {
    let pairs = episodes.iter().flat_map(|episode| episode.returns.iter().zip(&episode.values));
    let (returns, errors): (Vec<f64>, Vec<f64>) = pairs.map(|(to, value)| (*to, to - f64::from(*value))).unzip();
    (!all_equal(&returns)).then(|| 1.0 - moments(&errors)[1] / moments(&returns)[1])
}

/// The mean, and the sample variance.
fn moments(values: &[f64]) -> [f64; 2] {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    [mean, values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0)]
}

fn all_equal(values: &[f64]) -> bool {
    values.iter().all(|value| *value == values[0])
}

impl<'a> Episode<'a> {
    pub fn new(group: usize, prompt: &'a [u32], trajectory: &'a Trajectory, masked: bool) -> Self {
        let (old, reference, teacher, values, advantages, returns) = Default::default();
        Self { group, prompt, trajectory, masked, old, reference, teacher, values, advantages, returns }
    }
}

#[cfg(test)]
mod tests {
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
        let samples: Vec<_> =
            rewards.iter().map(|&reward| Trajectory { tokens: vec![0], reward, ..Trajectory::default() }).collect();
        let mut episodes: Vec<_> = samples.iter().map(|sample| Episode::new(0, &[], sample, false)).collect();
        estimate(&Config::from_toml(settings).unwrap(), &mut episodes);
        episodes.iter().map(|episode| episode.advantages[0]).collect()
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
            assert!(found.iter().zip([first, -first, -first, first]).all(|(a, b)| (a - b).abs() < 1e-4), "{settings}");
        }
    }
}
