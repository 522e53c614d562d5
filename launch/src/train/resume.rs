//! What `--resume` goes on from, and which settings may differ.

use std::path::Path;

use anyhow::{Result, ensure};
use stagger_common::Config;
use stagger_common::config::{Overrides, Schedule};
use stagger_common::records::CONFIG_FILE;
use stagger_lab::Run;
use stagger_learner::checkpoint::Checkpoint;

use super::Plan;

/// Settings that decide where and how fast a run goes, but not what it computes.
const FREE: [&str; 16] = [
    "rollouts",
    "learners",
    "single_node",
    "device",
    "threads",
    "checkpoint_every",
    "learner.micro_batch_tokens",
    "learner.activation_checkpointing",
    "learner.logged_samples",
    "learner.keep_checkpoints",
    "learner.max_restarts",
    "learner.timeout_s",
    "rollout.lanes",
    "rollout.cache_gb",
    "rollout.max_restarts",
    "rollout.lease_timeout_s",
];

pub fn plan(out: &Path, given: &Overrides) -> Result<(Plan, Option<Checkpoint>)> {
    ensure!(
        Run::open(out)?.supervised.is_empty(),
        "{} holds a supervised run; resume it with `launch sft`",
        out.display()
    );
    let mut stored = Overrides::from_file(&out.join(CONFIG_FILE))?;
    let before = stored.resolve()?;
    // Asking for one layout takes back the other.
    if given.contains("single_node") {
        stored.insert("rollouts", 1)?;
        stored.insert("learners", 1)?;
    } else if given.contains("rollouts") || given.contains("learners") {
        stored.insert("single_node", false)?;
    }
    let plan = Plan::new(&stored.then(given))?;
    check_meaning(&before, &plan.job.config)?;
    let checkpoint = newest(out)?;
    ensure!(
        checkpoint.as_ref().is_none_or(|checkpoint| checkpoint.data_fingerprint() == plan.data.fingerprint()),
        "the rows of {} have changed since the run began; put them back, or start a new run",
        before.data
    );
    Ok((plan, checkpoint))
}

pub fn newest(out: &Path) -> Result<Option<Checkpoint>> {
    Checkpoint::newest(out, |damage| eprintln!("warning: {damage}; using an older one"))
}

fn check_meaning(before: &Config, now: &Config) -> Result<()> {
    // A decaying rate depends on the number of steps.
    let extended = now.steps > before.steps && now.optimizer.schedule == Schedule::Constant;
    for ((key, old), (_, new)) in before.values().into_iter().zip(now.values()) {
        ensure!(
            old == new || FREE.contains(&key) || key.starts_with("tls.") || (key == "steps" && extended),
            "`{key}` was {old} and cannot become {new} in a resumed run; leave it out, or start a new run"
        );
    }
    Ok(())
}
