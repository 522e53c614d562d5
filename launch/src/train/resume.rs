//! What `--resume` goes on from, and which settings may differ.

use std::path::Path;

use anyhow::{Result, ensure};
use stagger_common::config::{DataSource, Overrides, Rule, Schedule};
use stagger_common::records::{CONFIG_FILE, MODEL_FOLDER};
use stagger_common::{Config, migrate};
use stagger_lab::{Run, Summary};
use stagger_learner::checkpoint::Checkpoint;
use stagger_model::Source;
use stagger_task::data::Data;

use super::inputs::{Inputs, refuse_edited};
use super::{Plan, branch};
use crate::job::{Job, paths};

/// The run's own settings, if it has begun, with those `given` on top.
pub fn settings(out: &Path, given: &Overrides) -> Result<Overrides> {
    if !out.join(CONFIG_FILE).exists() {
        return branch::settings(given);
    }
    let stored = stored(out, given)?;
    ensure!(
        given.text("from").is_empty() || branch::has_same_parent(&stored.resolve()?, given)?,
        "{} did not begin from that checkpoint; leave out `--from`",
        out.display()
    );
    branch::prefer_own_inputs(stored.then(&given.clone().without(|key| key == "from")), out)
}

/// A run's own settings, ready for those `given` to go on top.
pub fn stored(out: &Path, given: &Overrides) -> Result<Overrides> {
    let mut config = Config::from_file(&out.join(CONFIG_FILE))?;
    if let Some(inputs) = Inputs::read(out)? {
        inputs.find_again(&mut config, out)?;
    }
    let mut stored = config.to_overrides();
    // Asking for one layout takes back the other.
    if given.contains("single_node") {
        stored.insert("rollouts", 1)?;
        stored.insert("learners", 1)?;
    } else if given.contains("rollouts") || given.contains("learners") {
        stored.insert("single_node", false)?;
    }
    Ok(stored)
}

pub fn plan(out: &Path, given: &Overrides) -> Result<(Plan, Inputs, Option<Checkpoint>)> {
    let before = Config::from_file(&out.join(CONFIG_FILE))?;
    let plan = Plan::new(&settings(out, given)?)?;
    let inputs = Inputs::of(&plan, out)?;
    let checkpoint = newest(out)?;
    // A run with nothing to show starts afresh, on whatever it is given.
    let is_bound = checkpoint.is_some() || out.join(MODEL_FOLDER).exists();
    check_meaning(&before, &plan.job.config)?;
    paths::warn_of_new_keys(&before, &plan.job.config);
    if checkpoint.is_none() {
        branch::check(&plan)?;
    }
    match Inputs::read(out)?.filter(|_| is_bound) {
        Some(earlier) => inputs.check_against(&earlier, &plan.job.config)?,
        None if is_bound => check_unrecorded_inputs(&before, &plan.job.config)?,
        None => {}
    }
    let is_gone =
        before.data.places().iter().any(|place| Path::new(place).is_absolute() && !DataSource::is_present(place));
    if !(migrate::may_have_misread(out) && (plan.job.config.data == before.data || is_gone)) {
        check_data(&plan.job, &plan.data, checkpoint.as_ref())?;
    }
    ensure!(
        checkpoint.is_some() || !is_bound || !given.contains("data") || plan.job.config.data == before.data,
        "{} finished with no checkpoint, so its data cannot be checked; start a new run",
        out.display()
    );
    ensure!(
        plan.job.config.steps == before.steps || !finished_unsaved(out, &before, checkpoint.as_ref())?,
        "{0} finished with no checkpoint to go on from; start a new run with `--model {0}/model`",
        out.display()
    );
    Ok((plan, inputs, checkpoint))
}

/// Whether the run reached its end and kept no checkpoint of it, so that resuming would only erase its records.
pub fn finished_unsaved(out: &Path, config: &Config, checkpoint: Option<&Checkpoint>) -> Result<bool> {
    let unsaved = checkpoint.is_none_or(|saved| config.checkpoint_every == 0 && saved.version().0 < config.steps);
    let is_over = |summary: Summary| summary.steps == config.steps || summary.stopped_early;
    Ok(unsaved
        && out.join(MODEL_FOLDER).exists()
        && (is_over(Run::open(out)?.summary()) || config.sft.target_accuracy > 0.0))
}

pub fn check_data(job: &Job, data: &Data, checkpoint: Option<&Checkpoint>) -> Result<()> {
    ensure!(
        checkpoint.is_none_or(|checkpoint| checkpoint.data_fingerprint() == data.fingerprint()),
        "the rows of {} have changed since the run began; put them back, or start a new run",
        job.config.data
    );
    Ok(())
}

/// With no hash on record, an input in a new place is compared with the old place, if that is still there.
fn check_unrecorded_inputs(before: &Config, now: &Config) -> Result<()> {
    for (old, new) in paths::reward_files(before).into_iter().zip(paths::reward_files(now)) {
        if std::fs::read(old).is_ok_and(|before| Some(before) != std::fs::read(new).ok()) {
            refuse_edited(new.as_ref())?;
        }
    }
    for ((_, old), (_, new)) in paths::models(before).into_iter().zip(paths::models(now)).filter(|(a, b)| a != b) {
        match Source::open(&old) {
            Ok(source) => ensure!(
                source.content_hash()? == Source::open(&new)?.content_hash()?,
                "the model was `{old}` and cannot become `{new}` in a resumed run; leave it out, or start a new run"
            ),
            Err(_) => say!("warning: the run has no record of `{old}`, so `{new}` is taken to be the same model"),
        }
    }
    Ok(())
}

pub fn newest(out: &Path) -> Result<Option<Checkpoint>> {
    Checkpoint::newest(out, |damage| say!("warning: {damage}; using an older one"))
}

/// The inputs are known by their content, and so may be anywhere.
fn check_meaning(before: &Config, now: &Config) -> Result<()> {
    // A decaying rate depends on the number of steps.
    let extended = now.steps > before.steps && now.optimizer.schedule == Schedule::Constant;
    let bare = paths::without_places(before)?.values().into_iter().zip(paths::without_places(now)?.values());
    for (((setting, old), (_, new)), ((_, bare_old), (_, bare_new))) in
        before.values().into_iter().zip(now.values()).zip(bare)
    {
        let key = &setting.key;
        ensure!(
            bare_old == bare_new || setting.has(Rule::OnResume) || (key == "steps" && extended),
            "`{key}` was {old} and cannot become {new} in a resumed run; leave it out, or start a new run, which `--from` can branch from this one"
        );
    }
    Ok(())
}
