//! `--from RUN[:STEP]`: a new run that starts from another's checkpoint and settings. The parent is only read.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use stagger_common::config::{Algo, Overrides, Rule};
use stagger_common::files::{read_json, write_json};
use stagger_common::records::CONFIG_FILE;
use stagger_common::terminal::warn;
use stagger_common::{Config, migrate};
use stagger_learner::checkpoint::Checkpoint;
use stagger_task::data::{Data, Shift};

use super::inputs::Inputs;
use super::{Plan, inherited, resume};
use crate::job::Job;

const FILE: &str = "parent.json";

/// The checkpoints that this process has chosen to branch from. A parent that is still going does not prune them meanwhile.
static HELD: Mutex<Vec<Checkpoint>> = Mutex::new(Vec::new());

fn hold(checkpoint: Checkpoint) {
    let mut held = HELD.lock().expect("nothing panics under this lock");
    held.retain(|other| other.folder != checkpoint.folder);
    held.push(checkpoint);
}

pub fn let_go() {
    HELD.lock().expect("nothing panics under this lock").clear();
}

/// The run's folder and the step. A folder's own name may have a colon in it.
fn split(from: &str) -> Result<(PathBuf, &str)> {
    let parts = from.rsplit_once(':').filter(|_| !Path::new(from).join(CONFIG_FILE).exists());
    let (folder, step) = parts.unwrap_or((from, "last"));
    Ok((std::path::absolute(folder)?.components().collect(), step))
}

/// With `from` among them, the parent's settings under those `given`, and `from` as a full path and a number.
pub fn settings(given: &Overrides) -> Result<Overrides> {
    let from = given.text("from");
    if from.is_empty() {
        return Ok(given.clone());
    }
    let (folder, step) = split(from)?;
    ensure!(folder.join(CONFIG_FILE).exists(), "{} holds no run to branch from; check `--from`", folder.display());
    let stored = resume::stored(&folder, given)?;
    let parent = stored.resolve()?;
    let checkpoint = Checkpoint::find(&folder, &parent, step)?;
    let step = checkpoint.version();
    hold(checkpoint);
    // What the parent had no use for must not silence what is given now. Its passes are already in its `steps`.
    let gives_way = |key: &str| match key {
        "passes" => true,
        "distill.reward_weight" => given.contains("reward") && parent.distill.reward_weight == 0.0,
        "eval.every" => given.contains("eval.data") && parent.eval.every == 0,
        "tools" => given.contains("data") && parent.tools.is_empty(),
        _ => false,
    };
    let mut all = stored.without(gives_way).then(given);
    all.insert("from", format!("{}:{step}", folder.display()))?;
    Ok(all)
}

/// Whether the `from` that is given could have begun the `stored` run. Its parent may have gone on since, so `last` and
/// `best` stand for any step.
pub fn has_same_parent(stored: &Config, given: &Overrides) -> Result<bool> {
    let from = given.text("from");
    if from.is_empty() {
        return Ok(false);
    }
    let (folder, step) = split(from)?;
    Ok(stored.parent().is_some_and(|(own, first)| folder == Path::new(own) && step.parse().unwrap_or(first) == first))
}

/// A run that is a branch has these, until it has a checkpoint of its own.
struct Parent {
    folder: PathBuf,
    config: Config,
    checkpoint: Checkpoint,
}

impl Parent {
    fn of(branch: &Config) -> Result<Option<Self>> {
        let Some((folder, step)) = branch.parent() else { return Ok(None) };
        let folder = PathBuf::from(folder);
        let config = resume::stored(&folder, &Overrides::default()).context("cannot read the parent run")?.resolve()?;
        let checkpoint = Checkpoint::find(&folder, &config, &step.to_string())?;
        Ok(Some(Self { folder, config, checkpoint }))
    }

    /// Each setting that differs, with both its values.
    fn changes(&self, branch: &Config) -> Result<Vec<(String, Value, Value)>> {
        let (before, now) = (inherited::without_runs(&self.config)?, inherited::without_runs(branch)?);
        let shown = self.config.shown_values().into_iter().zip(branch.shown_values());
        let differs = before.shown_values().into_iter().zip(now.shown_values()).map(|(old, new)| old != new);
        let differing =
            shown.zip(differs).filter(|((old, _), differs)| *differs && !["from", "passes"].contains(&&*old.0));
        Ok(differing.map(|(((key, old), (_, new)), _)| (key, old, new)).collect())
    }

    /// The branch goes on at the parent's place in each order of rows that it keeps, and begins any other at its start.
    fn shift_for(&self, branch: &Config, changed: &Map<String, Value>, has_same_rows: bool) -> Result<Shift> {
        let (before, own, step) = (&self.config, shift(&self.folder)?, self.checkpoint.version().0 as i64);
        let keeps = |keys: &[&str]| !keys.iter().any(|key| changed.contains_key(*key));
        // The same files give another fingerprint under another reward or prompt, and still have the same order.
        let reads_otherwise = changed.keys().any(|key| Overrides::setting(key).is_ok_and(|own| own.has(Rule::Reads)));
        let shares = |config: &Config| Vec::from_iter(config.data.all.iter().filter_map(|source| source.share));
        let keeps_rows = (has_same_rows && shares(before) == shares(branch))
            || (reads_otherwise && keeps(&["data"]) && !self.holds_out_others(branch));
        let moved = |is_kept: bool, earlier: i64, [old_rows, new_rows]: [usize; 2]| {
            let place = if is_kept && keeps(&["seed"]) { step * old_rows as i64 + earlier } else { 0 };
            place - step * new_rows as i64
        };
        Ok(Shift {
            train: moved(keeps_rows, own.train, [before, branch].map(|config| config.prompts_per_step)),
            pretraining: moved(
                keeps(&["pretrain.data"]),
                own.pretraining,
                [before, branch].map(|config| config.pretrain.rows),
            ),
        })
    }

    fn holds_out_others(&self, branch: &Config) -> bool {
        let held_out = |config: &Config| {
            let Config { data, eval, .. } = inherited::without_runs(config).ok()?;
            (eval.every > 0).then_some((data, eval.data, eval.prompts))
        };
        held_out(&self.config) != held_out(branch)
    }

    /// Refuses held-out prompts that the parent has trained on, which would flatter the branch.
    fn check_held_out(&self, data: &Data) -> Result<()> {
        let Ok(mut earlier) = Job::resolve(&self.config.to_overrides()).and_then(|job| job.training_data()) else {
            warn("the parent's rows cannot be read, so the held-out prompts are taken to be new to it".into());
            return Ok(());
        };
        earlier.shift = shift(&self.folder)?;
        let Config { prompts_per_step, seed, .. } = self.config;
        let slots = 0..self.checkpoint.version().0 * prompts_per_step as u64;
        let trained = HashSet::<usize>::from_iter(slots.map(|slot| earlier.pick(slot, 0, seed)));
        let prompts = HashSet::<&[u32]>::from_iter(trained.into_iter().map(|row| &earlier.train[row].prompt[..]));
        let seen =
            data.held_out.iter().filter(|row| !row.prompt.is_empty() && prompts.contains(&row.prompt[..])).count();
        ensure!(
            seen == 0,
            "the parent has trained on {seen} of the {} prompts that would be held out; give `eval.data` others, or set `eval.every=0` or `eval.allow_overlap=true`",
            data.held_out.len()
        );
        Ok(())
    }
}

/// That of the run in `out`, which is none unless it is a branch.
pub fn shift(out: &Path) -> Result<Shift> {
    let record: Option<Value> = out.join(FILE).exists().then(|| read_json(&out.join(FILE))).transpose()?;
    let stored = record.and_then(|record| record.get("shift").cloned());
    Ok(stored.map(serde_json::from_value).transpose()?.unwrap_or_default())
}

/// Refuses what cannot go on from the parent's checkpoint.
pub fn check(Plan { job, data, .. }: &Plan) -> Result<()> {
    let now = &job.config;
    let Some(parent) = Parent::of(now)? else { return Ok(()) };
    let (before, changes, step) = (&parent.config, parent.changes(now)?, now.first_version());
    let remedy = "use `launch export`, and start a new run with `--model`";
    let is_fixed = |key: &str| Overrides::setting(key).is_ok_and(|setting| setting.has(Rule::FixedInBranch));
    if let Some((key, old, new)) = changes.iter().find(|(key, ..)| is_fixed(key)) {
        anyhow::bail!("`{key}` was {old} and cannot become {new} in a branch; {remedy}");
    }
    ensure!(
        before.algo == now.algo || !(before.algo.is_supervised() || now.algo.is_supervised()),
        "a run of `{}` cannot branch into `{}`; {remedy}",
        before.algo,
        now.algo
    );
    ensure!(
        before.critic.model == now.critic.model || before.algo != Algo::Ppo || now.algo != Algo::Ppo,
        "a branch goes on with its parent's critic; leave out `critic.model`"
    );
    let has_model = Inputs::read(&parent.folder)?.map(|inputs| inputs.has_model(&job.source)).transpose()?;
    ensure!(
        has_model.unwrap_or(before.model == now.model),
        "`{}` is not the model that the parent began with; give that one, or leave out `--model`",
        now.model
    );
    ensure!(
        now.steps > step || (now.steps == step && changes.is_empty()),
        "the branch begins after step {step}, and `steps` counts from the parent's start; give `--steps` above {step}"
    );
    for (key, _, new) in changes.iter().filter(|(key, ..)| key.ends_with("warmup_steps")) {
        ensure!(
            new.as_u64().is_none_or(|steps| steps == 0 || steps > step),
            "`{key}` counts from the parent's start, so {new} would be over before the branch begins; add {step} to it"
        );
    }
    if !data.held_out.is_empty() && !now.eval.allow_overlap && parent.holds_out_others(now) && !now.data.is_built_in() {
        parent.check_held_out(data)?;
    }
    Ok(())
}

/// Gives a branch in `out` its first checkpoint, and the record of where it came from. Any other run gets nothing.
pub fn begin(Plan { job, data, .. }: &Plan, out: &Path) -> Result<Option<Checkpoint>> {
    let Some(parent) = Parent::of(&job.config)? else { return Ok(None) };
    let changes = parent.changes(&job.config)?.into_iter();
    let changed = Map::from_iter(changes.map(|(key, old, new)| (key, json!({"from": old, "to": new}))));
    let step = parent.checkpoint.version();
    let stored = parent.checkpoint.data_fingerprint();
    let was_misread =
        stored != data.fingerprint() && !changed.contains_key("data") && migrate::may_have_misread(&parent.folder);
    if was_misread {
        migrate::warn_of_misreading();
    }
    let has_same_rows = stored == data.fingerprint() || was_misread;
    let names = changed.keys().map(String::as_str).chain((!has_same_rows).then_some("the rows")).collect::<Vec<_>>();
    let names = if names.is_empty() { "nothing".into() } else { names.join(", ") };
    say!("branching from {} after step {step}; changed: {names}", parent.folder.display());
    let shift = parent.shift_for(&job.config, &changed, has_same_rows)?;
    let record =
        json!({"parent": parent.folder, "step": step, "changed": changed, "same_rows": has_same_rows, "shift": shift});
    let_go();
    write_json(&out.join(FILE), &record)?;
    parent.checkpoint.checked()?.branch(out, &parent.config, &job.config, data.fingerprint(), has_same_rows).map(Some)
}
