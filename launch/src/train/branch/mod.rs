//! `--from RUN[:STEP]`: a new run that starts from another's checkpoint and settings. The parent is only read.

mod inherited;
mod rows;

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use stagger_common::config::{Algo, Eval, Overrides, Rule};
use stagger_common::files::write_json;
use stagger_common::records::CONFIG_FILE;
use stagger_common::{Config, migrate};
use stagger_learner::checkpoint::Checkpoint;

pub use self::inherited::{copy_inputs, prefer_own_inputs};
pub use self::rows::shift;
use super::inputs::Inputs;
use super::{Plan, resume};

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
        "eval.every" => parent.eval.every == Eval::AT_ENDS || (given.contains("eval.data") && parent.eval.every == 0),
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
    if now.eval.allow_overlap || now.data.is_built_in() { Ok(()) } else { rows::check_held_out(parent, data) }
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
    let mut edited = Inputs::read(&parent.folder)?.map(|own| own.changed_reward_files(&job.config)).unwrap_or_default();
    edited.dedup();
    let names = changed.keys().cloned().chain(edited.iter().map(|file| file.display().to_string()));
    let names = Vec::from_iter(names.chain((!has_same_rows).then(|| "the rows".into())));
    let names = if names.is_empty() { "nothing".into() } else { names.join(", ") };
    say!("branching from {} after step {step}; changed: {names}", parent.folder.display());
    let shift = rows::shift_for(&parent, &job.config, data, &changed, has_same_rows)?;
    let record = json!({
        "parent": parent.folder, "step": step, "changed": changed, "changed_files": edited, "same_rows": has_same_rows,
        "shift": shift,
    });
    let_go();
    write_json(&out.join(FILE), &record)?;
    parent.checkpoint.checked()?.branch(out, &parent.config, &job.config, data.fingerprint(), has_same_rows).map(Some)
}
