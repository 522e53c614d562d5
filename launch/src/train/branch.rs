//! `--from RUN[:STEP]`: a new run that starts from another's checkpoint and settings. The parent is only read.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use stagger_common::config::{Algo, Overrides, Rule};
use stagger_common::files::write_json;
use stagger_common::records::CONFIG_FILE;
use stagger_common::terminal::warn;
use stagger_common::{Config, migrate};
use stagger_learner::checkpoint::Checkpoint;

use super::inputs::Inputs;
use super::{Plan, resume};

const FILE: &str = "parent.json";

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
    let step = Checkpoint::find(&folder, &parent, step)?.version();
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
    fn changes(&self, branch: &Config) -> Vec<(String, Value, Value)> {
        let pairs = self.config.shown_values().into_iter().zip(branch.shown_values());
        let differing = pairs.filter(|(old, new)| old != new && !["from", "passes"].contains(&&*old.0));
        differing.map(|((key, old), (_, new))| (key, old, new)).collect()
    }
}

/// Refuses what cannot go on from the parent's checkpoint.
pub fn check(Plan { job, .. }: &Plan) -> Result<()> {
    let now = &job.config;
    let Some(parent) = Parent::of(now)? else { return Ok(()) };
    let (before, changes, step) = (&parent.config, parent.changes(now), now.first_version());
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
    let holds_out_others = before.eval.every == 0
        || changes.iter().any(|(key, ..)| ["data", "eval.data", "eval.prompts"].contains(&&**key));
    if holds_out_others && now.eval.every > 0 && now.eval.data.is_empty() && !now.data.is_built_in() {
        warn(
            "the parent may have trained on rows that are now held out, which would flatter them; set `eval.data`"
                .into(),
        );
    }
    Ok(())
}

/// Gives a branch in `out` its first checkpoint, and the record of where it came from. Any other run gets nothing.
pub fn begin(Plan { job, data, .. }: &Plan, out: &Path) -> Result<Option<Checkpoint>> {
    let Some(parent) = Parent::of(&job.config)? else { return Ok(None) };
    let changes = parent.changes(&job.config).into_iter();
    let changed = Map::from_iter(changes.map(|(key, old, new)| (key, json!({"from": old, "to": new}))));
    let step = parent.checkpoint.version();
    let stored = parent.checkpoint.data_fingerprint();
    let was_misread = stored != data.fingerprint()
        && parent.config.data == job.config.data
        && migrate::may_have_misread(&parent.folder);
    if was_misread {
        migrate::warn_of_misreading();
    }
    let has_same_rows = stored == data.fingerprint() || was_misread;
    let names = changed.keys().map(String::as_str).chain((!has_same_rows).then_some("the rows")).collect::<Vec<_>>();
    let names = if names.is_empty() { "nothing".into() } else { names.join(", ") };
    say!("branching from {} after step {step}; changed: {names}", parent.folder.display());
    let record = json!({"parent": parent.folder, "step": step, "changed": changed, "same_rows": has_same_rows});
    write_json(&out.join(FILE), &record)?;
    parent.checkpoint.checked()?.branch(out, &parent.config, &job.config, data.fingerprint(), has_same_rows).map(Some)
}
