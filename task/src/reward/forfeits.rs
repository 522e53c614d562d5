//! The reward of an episode that ran into a limit, or ended its process, before its own code could score it. Without one,
//! the model would learn only from the episodes that kept clear of that, and never that it is bad.

use stagger_common::Trajectory;

/// Gives each such episode of a group no more than a plain failure gets, and less than the best of the rest.
pub fn rank_last(group: &mut [Trajectory]) {
    let rewards = || group.iter().filter_map(|sample| sample.reward);
    let (lowest, best) = (rewards().fold(0.0, f64::min), rewards().reduce(f64::max));
    let reward = if best == Some(lowest) { lowest - 1.0 } else { lowest };
    for sample in group.iter_mut().filter(|sample| sample.reward.is_none()) {
        // Where the whole group has failed, the user's code is more likely to blame than the model.
        let is_doubtful = best.is_none() && sample.error.is_some();
        if sample.episode.as_ref().is_some_and(|episode| episode.is_forfeit && !episode.is_lost) && !is_doubtful {
            sample.reward = Some(reward);
        }
    }
}

#[cfg(test)]
mod tests {
    use stagger_common::Transcript;

    use super::*;

    #[test]
    fn a_forfeit_is_below_the_best_of_its_group_and_above_none() {
        for (others, expected) in
            [(&[1.0, 1.0][..], 0.0), (&[0.0, 1.0], 0.0), (&[-3.0, -2.0], -3.0), (&[0.0], -1.0), (&[], 0.0)]
        {
            let mut group = vec![Trajectory::default(); others.len() + 2];
            group[0].episode = Some(Transcript { is_forfeit: true, ..Transcript::default() });
            group[2..].iter_mut().zip(others).for_each(|(sample, reward)| sample.reward = Some(*reward));
            rank_last(&mut group);
            assert_eq!([group[0].reward, group[1].reward], [Some(expected), None], "{others:?}");
        }
    }
}
