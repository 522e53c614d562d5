//! Scores a stream of cases outside a training run, and reports what failed.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use stagger_common::Trajectory;
use stagger_task::{Case, Failures, Rewards};

/// No more cases are taken while this many wait for a score.
const AHEAD: usize = 1024;

/// Gives `take` each case's scored samples, in order. Scoring overlaps whatever makes the cases.
pub fn in_order(
    rewards: &mut Rewards<usize>,
    cases: impl Iterator<Item = Result<Case>>,
    mut take: impl FnMut(Vec<Trajectory>) -> Result<()>,
) -> Result<()> {
    let mut cases = cases.enumerate().fuse();
    let mut scored = BTreeMap::new();
    let mut taken = 0;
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

pub fn report(Failures { seen, failed, lost, passed_over, last_error, .. }: &Failures) -> Result<()> {
    let last = last_error.as_deref().unwrap_or_default();
    ensure!(lost < seen, "{last}; scoring failed for all {seen} completions");
    if *passed_over > 0 {
        say!("warning: the reward gave no score to {passed_over} of {seen} completions, which are left out");
    }
    if *failed > 0 {
        say!("warning: scoring failed for {failed} of {seen} completions; {}", crate::console::output::printable(last));
    }
    Ok(())
}
