//! A branch's rows beside its parent's: where it goes on in their order, and whether those that it holds out are new.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Map, Value};
use stagger_common::Config;
use stagger_common::files::read_json;
use stagger_common::terminal::warn;
use stagger_task::data::{Data, Shift};

use super::{FILE, Parent};
use crate::job::Job;

/// That of the run in `out`, which is none unless it is a branch.
pub fn shift(out: &Path) -> Result<Shift> {
    let record: Option<Value> = out.join(FILE).exists().then(|| read_json(&out.join(FILE))).transpose()?;
    let stored = record.and_then(|record| record.get("shift").cloned());
    Ok(stored.map(serde_json::from_value).transpose()?.unwrap_or_default())
}

/// The rows that the parent trained on, unless they are gone or have changed since.
fn rows_of(parent: &Parent) -> Option<Data> {
    let data = Job::resolve(&parent.config.to_overrides()).and_then(|job| job.training_data()).ok()?;
    let data = Data { shift: shift(&parent.folder).ok()?, ..data };
    (data.fingerprint() == parent.checkpoint.data_fingerprint()).then_some(data)
}

/// The branch goes on at the parent's place in each order of rows that it keeps, and begins any other at its start.
pub(super) fn shift_for(
    parent: &Parent,
    branch: &Config,
    data: &Data,
    changed: &Map<String, Value>,
    has_same_rows: bool,
) -> Result<Shift> {
    let (before, earlier) = (&parent.config, shift(&parent.folder)?);
    let keeps = |key: &str| !changed.contains_key(key);
    let shares = |config: &Config| Vec::from_iter(config.data.all.iter().filter_map(|source| source.share));
    let places = |data: &Data| Vec::from_iter(data.train.iter().map(|row| (row.part, row.line)));
    // The same rows have another fingerprint under another reward or system prompt.
    let keeps_rows = (has_same_rows && shares(before) == shares(branch))
        || (keeps("data") && rows_of(parent).is_some_and(|own| places(&own) == places(data)));

    let step = parent.checkpoint.version().0 as i64;
    let moved = |is_kept: bool, earlier: i64, rows_a_step: fn(&Config) -> usize| {
        let place = if is_kept && keeps("seed") { step * rows_a_step(before) as i64 + earlier } else { 0 };
        place - step * rows_a_step(branch) as i64
    };
    Ok(Shift {
        train: moved(keeps_rows, earlier.train, |config| config.prompts_per_step),
        pretraining: moved(keeps("pretrain.data"), earlier.pretraining, |config| config.pretrain.rows),
    })
}

/// Refuses held-out prompts that the parent or its own parents have trained on, which would flatter the branch.
pub(super) fn check_held_out(parent: Parent, data: &Data) -> Result<()> {
    if data.held_out.is_empty() || data.fingerprint() == parent.checkpoint.data_fingerprint() {
        return Ok(());
    }
    for run in std::iter::successors(Some(parent), |run| Parent::of(&run.config).ok()?) {
        let name = run.folder.display();
        let Some(own) = rows_of(&run) else {
            warn(format!("the rows of {name} are gone or changed, so the held-out prompts are taken to be new to it"));
            continue;
        };
        let batch = run.config.prompts_per_step as u64;
        let slots = run.config.first_version() * batch..run.checkpoint.version().0 * batch;
        let trained = HashSet::<_>::from_iter(slots.map(|slot| own.train[own.pick(slot, 0, run.config.seed)].asked));
        let seen = data.held_out.iter().filter(|row| trained.contains(&row.asked)).count();
        ensure!(
            seen == 0,
            "{name} has trained on {seen} of the {} prompts that would be held out; give `eval.data` others, \
             or set `eval.every=0` or `eval.allow_overlap=true`",
            data.held_out.len()
        );
    }
    Ok(())
}
