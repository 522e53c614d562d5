//! Counts the samples whose scoring failed, and tells when that should end a run or a command.

use anyhow::{Result, ensure};
use stagger_common::Trajectory;

#[derive(Default)]
pub struct Failures {
    pub seen: u64,
    pub failed: u64,
    pub last_error: Option<String>,
    /// Those of the failures that cost a sample its reward, as a watched term's do not.
    pub lost: u64,
    pub last_loss: Option<String>,
    /// Left without a score by the reward's own choice.
    pub passed_over: u64,
    in_a_row: u64,
}

impl Failures {
    /// Takes in one group. Fails once `most` samples in a row have been lost.
    pub fn observe(&mut self, samples: &[Trajectory], most: u64) -> Result<()> {
        let before = self.in_a_row;
        for sample in samples {
            self.seen += 1;
            self.passed_over += u64::from(sample.reward.is_none() && sample.error.is_none());
            if sample.error.is_some() {
                self.failed += 1;
                self.last_error.clone_from(&sample.error);
            }
            let Some(error) = sample.loss_of_reward() else {
                self.in_a_row = 0;
                continue;
            };
            self.lost += 1;
            self.last_loss = Some(error.into());
            // One worker's death takes hundreds of episodes with it, so of those a whole group counts once.
            self.in_a_row = (self.in_a_row + 1).min(if sample.episode.is_some() { before + 1 } else { u64::MAX });
            ensure!(self.in_a_row < most, "{error}; scoring failed {most} times in a row (`rewards.max_failures`)");
        }
        Ok(())
    }
}
