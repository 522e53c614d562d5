//! From a group's rewards to each sample's advantage.

/// GRPO's advantage: `(R - mean) / (sample std + 1e-6)`.
pub fn grpo(rewards: &[f64]) -> Vec<f64> {
    // The mean of equal rewards need not equal them, and dividing by their deviation would magnify the residue.
    if all_equal(rewards) {
        return vec![0.0; rewards.len()];
    }
    let count = rewards.len() as f64;
    let mean = rewards.iter().sum::<f64>() / count;
    let std = (rewards.iter().map(|reward| (reward - mean).powi(2)).sum::<f64>() / (count - 1.0)).sqrt();
    rewards.iter().map(|reward| (reward - mean) / (std + 1e-6)).collect()
}

pub fn all_equal(rewards: &[f64]) -> bool {
    rewards.iter().all(|reward| *reward == rewards[0])
}

#[cfg(test)]
mod tests {
    use super::grpo;

    #[test]
    fn equal_rewards_give_exactly_zero() {
        for rewards in [&[0.35; 8][..], &[0.1; 3], &[5.0; 3], &[7.0]] {
            assert_eq!(grpo(rewards), vec![0.0; rewards.len()]);
        }
    }

    #[test]
    fn advantages_match_a_calculation_by_hand() {
        let close =
            |rewards: &[f64], expected: &[f64]| grpo(rewards).iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4);
        assert!(close(&[1.0, 0.0, 0.0, 1.0], &[0.86602, -0.86602, -0.86602, 0.86602]));
        assert!(close(&[0.95, 0.35, 0.35, 0.35, 0.35, 0.35, 0.35, 0.35], &[2.47487, -0.35355]));
    }
}
