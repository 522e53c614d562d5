//! What `--resume` goes on from, and which settings may differ.

use std::path::Path;
use std::sync::Once;

use anyhow::{Result, ensure};
use stagger_common::Config;
use stagger_common::config::{Overrides, Schedule};
use stagger_common::records::{CONFIG_FILE, MODEL_FOLDER};
use stagger_lab::Run;
use stagger_learner::checkpoint::Checkpoint;
use stagger_task::Tokenizer;
use stagger_task::data::{Data, Reader};

use super::Plan;
use crate::job::Job;

/// Settings that decide where and how fast a run goes, but not what it computes.
const FREE: [&str; 19] = [
    "rollouts",
    "learners",
    "single_node",
    "device",
    "threads",
    "kernels",
    "checkpoint_every",
    "learner.micro_batch_tokens",
    "learner.activation_checkpointing",
    "learner.logged_samples",
    "learner.log_tokens",
    "learner.keep_checkpoints",
    "learner.max_restarts",
    "learner.timeout_s",
    "rollout.lanes",
    "rollout.cache_gb",
    "rollout.cuda_graphs",
    "rollout.max_restarts",
    "rollout.lease_timeout_s",
];

/// The run's own settings, if it has begun, with those `given` on top.
pub fn settings(out: &Path, given: &Overrides) -> Result<Overrides> {
    if !out.join(CONFIG_FILE).exists() {
        return Ok(given.clone());
    }
    let mut stored = Overrides::from_file(&out.join(CONFIG_FILE))?;
    // Asking for one layout takes back the other.
    if given.contains("single_node") {
        stored.insert("rollouts", 1)?;
        stored.insert("learners", 1)?;
    } else if given.contains("rollouts") || given.contains("learners") {
        stored.insert("single_node", false)?;
    }
    Ok(stored.then(given))
}

pub fn plan(out: &Path, given: &Overrides) -> Result<(Plan, Option<Checkpoint>)> {
    let (before, plan) = (Config::from_file(&out.join(CONFIG_FILE))?, Plan::new(&settings(out, given)?)?);
    check_meaning(&before, &plan.job.config)?;
    let checkpoint = newest(out)?;
    check_data(&plan.job, &plan.data, checkpoint.as_ref())?;
    ensure!(
        plan.job.config.steps == before.steps || !finished_unsaved(out, &before, checkpoint.as_ref())?,
        "{0} finished with no checkpoint to go on from; start a new run with `--model {0}/model`",
        out.display()
    );
    Ok((plan, checkpoint))
}

/// Whether the run reached its end and kept no checkpoint of it, so that resuming would only erase its records.
pub fn finished_unsaved(out: &Path, config: &Config, checkpoint: Option<&Checkpoint>) -> Result<bool> {
    let unsaved = checkpoint.is_none_or(|saved| config.checkpoint_every == 0 && saved.version().0 < config.steps);
    Ok(unsaved
        && out.join(MODEL_FOLDER).exists()
        && (Run::open(out)?.summary().steps == config.steps || config.sft.target_accuracy > 0.0))
}

pub fn check_data(job: &Job, data: &Data, checkpoint: Option<&Checkpoint>) -> Result<()> {
    let Some(stored) = checkpoint.map(Checkpoint::data_fingerprint).filter(|stored| *stored != data.fingerprint())
    else {
        return Ok(());
    };
    let tokenizer = &Tokenizer::of_first_release(&job.source.files)?.with_variables(&job.config.prompts.variables)?;
    let as_first_read = Reader { tokenizer, ..job.training_reader() }.for_training();
    ensure!(
        as_first_read.is_ok_and(|data| data.fingerprint() == stored),
        "the rows of {} have changed since the run began; put them back, or start a new run",
        job.config.data
    );
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        say!(
            "warning: the release that began this run tokenized some of its rows wrongly; it goes on with the right ids"
        );
    });
    Ok(())
}

pub fn newest(out: &Path) -> Result<Option<Checkpoint>> {
    Checkpoint::newest(out, |damage| say!("warning: {damage}; using an older one"))
}

fn check_meaning(before: &Config, now: &Config) -> Result<()> {
    // A decaying rate depends on the number of steps.
    let extended = now.steps > before.steps && now.optimizer.schedule == Schedule::Constant;
    for ((key, old), (_, new)) in before.values().into_iter().zip(now.values()) {
        ensure!(
            old == new
                || FREE.contains(&key)
                || ["tls.", "rewards.", "prometheus."].iter().any(|section| key.starts_with(section))
                || (key == "steps" && extended),
            "`{key}` was {old} and cannot become {new} in a resumed run; leave it out, or start a new run"
        );
    }
    Ok(())
}
