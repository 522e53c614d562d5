//! Which of a run's checkpoints stay.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use stagger_common::{Config, Version};
use stagger_coordinator::Standings;

use super::{list, remove};

/// `evaluating` is the version whose evaluation is under way.
pub fn prune(run: &Path, config: &Config, evaluating: Option<Version>) -> Result<()> {
    let all = list(run)?;
    let mut kept = recent(config, all.keys().copied());
    if config.eval.keep_best {
        let mut standings = Standings::read(run, config)?;
        standings.0.retain(|step, _| all.contains_key(step));
        kept.extend(standings.best(0).into_iter().chain(evaluating.map(|version| version.0)));
    }
    Ok(all.iter().filter(|(step, _)| !kept.contains(step)).try_for_each(|(_, folder)| remove(folder))?)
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
