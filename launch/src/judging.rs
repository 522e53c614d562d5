//! Scores a stream of cases outside a training run, and keeps count of what fails.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use stagger_common::{Config, Trajectory};
use stagger_task::{Case, Rewards};

/// No more cases are taken while this many wait for a score.
const AHEAD: usize = 1024;

/// Gives `take` each case's scored samples, in order. Scoring overlaps whatever makes the cases.
pub fn in_order(
    rewards: &mut Rewards<usize>,
    cases: impl Iterator<Item = Result<Case>>,
    mut take: impl FnMut(Vec<Trajectory>) -> Result<()>,
) -> Result<()> {
    let (mut cases, mut scored, mut taken) = (cases.enumerate().fuse(), BTreeMap::new(), 0);
    loop {
        let next = (rewards.pending().len() < AHEAD).then(|| cases.next()).flatten();
        let patience = if next.is_some() { Duration::ZERO } else { Duration::from_secs(1) };
        match next {
            Some((index, case)) => rewards.submit(index, case?),
            None if rewards.pending().len() == 0 => return Ok(()),
            None => {}
        }
        scored.extend(rewards.collect(patience));
        while let Some(samples) = scored.remove(&taken) {
            take(samples)?;
            taken += 1;
        }
    }
}

#[derive(Default)]
pub struct Failures {
    seen: u64,
    failed: u64,
    /// Those of the failures that cost a sample its reward, as a watched term's do not.
    lost: u64,
    /// Left without a score by the reward's own choice.
    passed_over: u64,
    in_a_row: u64,
    last: String,
}

impl Failures {
    pub fn observe(&mut self, config: &Config, sample: &Trajectory) -> Result<()> {
        self.seen += 1;
        self.passed_over += u64::from(sample.unscored && sample.error.is_empty());
        let is_lost = sample.unscored && !sample.error.is_empty();
        (self.lost, self.in_a_row) = if is_lost { (self.lost + 1, self.in_a_row + 1) } else { (self.lost, 0) };
        if !sample.error.is_empty() {
            (self.failed, self.last) = (self.failed + 1, sample.error.clone());
        }
        let (count, last) = (self.in_a_row, &self.last);
        ensure!(
            count < config.rewards.max_failures,
            "{last}; scoring failed {count} times in a row (`rewards.max_failures`)"
        );
        Ok(())
    }

    pub fn report(&self) -> Result<()> {
        let Self { seen, failed, lost, passed_over, last, .. } = self;
        ensure!(lost < seen, "{last}; scoring failed for all {seen} completions");
        if *passed_over > 0 {
            say!("warning: the reward gave no score to {passed_over} of {seen} completions, which are left out");
        }
        if *failed > 0 {
            say!("warning: scoring failed for {failed} of {seen} completions; {}", crate::output::printable(last));
        }
        Ok(())
    }
}
