//! Which of a run's checkpoints stay.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::Mutex;

use anyhow::Result;
use stagger_common::{Config, Version};
use stagger_coordinator::Standings;

use super::{PRUNED, list, remove};

/// `evaluating` is the version whose evaluation is under way.
pub fn prune(run: &Path, config: &Config, evaluating: Option<Version>) -> Result<()> {
    // The checkpoint of a stop may end together with the one before it.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let all = list(run)?;
    let mut kept = recent(config, all.keys().copied());
    if config.eval.keep_best {
        let mut standings = Standings::read(run, config)?;
        standings.0.retain(|step, _| all.contains_key(step));
        kept.extend(standings.best(0).into_iter().chain(evaluating.map(|version| version.0)));
    }
    Ok(all.iter().filter(|(step, _)| !kept.contains(step)).try_for_each(|(_, folder)| remove_unless_held(folder))?)
}

/// One that an export or a new branch holds is left for the next time.
fn remove_unless_held(folder: &Path) -> std::io::Result<()> {
    let lock = File::open(folder)?;
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        return Ok(());
    }
    // Under its own name it is whole or gone.
    let pruned = folder.with_file_name(PRUNED);
    remove(&pruned)?;
    std::fs::rename(folder, &pruned)?;
    remove(&pruned)
}

/// The newest of all, and the newest few of those that were not saved only for their evaluation.
fn recent(config: &Config, steps: impl DoubleEndedIterator<Item = u64> + Clone) -> BTreeSet<u64> {
    let is_regular = |step: &u64| {
        !config.eval.keep_best
            || !config.evaluates(*step)
            || step.is_multiple_of(config.checkpoint_every)
            || [config.first_version(), config.steps].contains(step)
    };
    let newest = steps.clone().next_back();
    steps.rev().filter(is_regular).take(config.learner.keep_checkpoints).chain(newest).collect()
}
