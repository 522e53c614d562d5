//! Turns a request into checked experiments, and tells which of them an earlier sweep has already run.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use stagger_common::config::{DeviceChoice, Overrides, PythonItem, Rule};
use stagger_common::{Config, migrate};
use stagger_lab::sweep::{Experiment, Status, Sweep};

use super::{Request, Row};
use crate::job::{Job, paths, placement, settle};
use crate::train::inputs::Inputs;
use crate::train::{Plan, branch, fit};

/// The defaults that this experiment or, if it is new, the `earlier` sweep's first had, and that need not be today's or
/// this GPU's. With others, its runs would count as changed, or be compared with runs of another kind.
fn kept_defaults(earlier: Option<&Sweep>, own: Option<&Experiment>) -> Result<Overrides> {
    let first = earlier.and_then(|earlier| earlier.experiments.first());
    let Some(experiment) = own.or(first) else { return Ok(Overrides::default()) };
    let mut kept = Overrides::from_toml(&experiment.kept_defaults)?;
    let stored = Config::from_toml(&experiment.config)?;
    if stored.device == DeviceChoice::Cuda {
        kept.insert("prompts_per_step", stored.prompts_per_step as i64)?;
        kept.insert("max_new_tokens", stored.max_new_tokens as i64)?;
    }
    // Where a setting is varied, the first experiment's says nothing of a new one's.
    let is_varied = |key: &str| own.is_none() && earlier.is_some_and(|sweep| sweep.varied.iter().any(|own| own == key));
    let is_of_another_kind = ["model", "data", "algo"].into_iter().any(is_varied);
    let adapts = |key: &str| ["precision", "prompts_per_step", "max_new_tokens"].contains(&key);
    Ok(kept.without(|key| is_varied(key) || (is_of_another_kind && adapts(key))))
}

/// Puts every row through the checks of its own command.
pub fn check(
    Request { rows, base, command, study }: Request,
    parallel: usize,
    earlier: Option<&Sweep>,
) -> Result<Sweep> {
    let earlier_by_id = by_id(earlier);
    let mut givens = Vec::new();
    let mut all_kept = Vec::new();
    for row in &rows {
        let own = earlier_by_id.get(&*row.id).copied();
        let kept = kept_defaults(earlier, own)?;
        all_kept.push(kept.to_toml());
        let mut given = kept.then(&base).then(&row.overrides()?);
        given = as_branch(given, own.or(earlier.and_then(|earlier| earlier.experiments.first())))
            .with_context(|| row.origin.clone())?;
        if command != "train" {
            given.insert("algo", command.clone())?;
        }
        let Config { threads, deterministic, single_node, .. } = given.resolve().with_context(|| row.origin.clone())?;
        if threads == 0 && deterministic && single_node {
            // Such a run writes its threads into its config, and has only its share of the cores.
            given.insert("threads", (placement::cores().len() / parallel).max(1) as i64)?;
        }
        givens.push(given);
    }
    let mut experiments = Vec::new();
    let mut varied = Vec::new();
    let mut folders = HashMap::new();
    let resolved = resolve_all(&givens, &rows)?.into_iter().zip(all_kept);
    for (((config, data_fingerprint), kept_defaults), row) in resolved.zip(rows) {
        let Row { id, name, phase, cells, origin } = row;
        for (key, _) in cells {
            varied.extend((key != "seed" && !varied.contains(&key)).then_some(key));
        }
        let experiment = Experiment {
            id,
            name,
            phase,
            config,
            kept_defaults,
            data_fingerprint,
            may_be_misread: false,
            status: Status::Pending,
            error: None,
        };
        if let Some(first) =
            folders.insert(experiment.folder(Path::new("")).to_string_lossy().to_lowercase(), origin.clone())
        {
            bail!("{origin}: the id `{}` is too like that of {first}; give each its own", experiment.id);
        }
        experiments.push(experiment);
    }
    Ok(Sweep::new(command, study, varied, experiments))
}

/// With `from` among them, the parent's settings under those `given`. A resumed sweep keeps the step of its `earlier` experiment.
fn as_branch(mut given: Overrides, earlier: Option<&Experiment>) -> Result<Overrides> {
    if !given.contains("from") {
        return Ok(given);
    }
    if let Some(stored) = earlier.map(|experiment| Config::from_toml(&experiment.config)).transpose()?
        && branch::has_same_parent(&stored, &given)?
    {
        given.insert("from", stored.from)?;
    }
    let all = branch::settings(&given)?;
    // Runs that are compared must all reach their end, and be evaluated there.
    let is_unevaluated = all.resolve()?.eval.every == 0;
    Ok(all.without(|key| !given.contains(key) && (key == "eval.patience" || (key == "eval.every" && is_unevaluated))))
}

/// Each row's whole config, and the fingerprint of its data. Rows that read the same inputs share one reading.
fn resolve_all(givens: &[Overrides], rows: &[Row]) -> Result<Vec<(String, u64)>> {
    let mut firsts = HashMap::new();
    let first_alike = |(index, given): (usize, &Overrides)| {
        (*firsts.entry(given.clone().with_rule(Rule::Reads).to_toml()).or_insert(index), index)
    };
    let order: BTreeSet<(usize, usize)> = givens.iter().enumerate().map(first_alike).collect();
    let (mut resolved, mut current) = (vec![Default::default(); givens.len()], None::<(Plan, u64)>);
    for (first, index) in order {
        let mut resolve = || -> Result<_> {
            let given = &givens[index];
            if index == first {
                let plan = Plan::new(&with_evaluation(given, &Job::resolve(given)?)?)?;
                let fingerprint = plan.data.fingerprint() ^ rewards_fingerprint(&plan.job.config)?;
                current = Some((plan, fingerprint));
            }
            let (plan, fingerprint) = current.as_mut().expect("the first of its kind came before");
            plan.vary(&with_evaluation(given, &plan.job)?)?;
            branch::check(plan)?;
            fit::check(plan).map(|()| (plan.job.config.to_toml(), *fingerprint))
        };
        resolved[index] = resolve().with_context(|| rows[index].origin.clone())?;
    }
    Ok(resolved)
}

/// Unless told otherwise, each run is evaluated at its start and its end, which takes nothing from its throughput.
fn with_evaluation(given: &Overrides, job: &Job) -> Result<Overrides> {
    let config = settle(given, &job.source.architecture, job.compute)?;
    let mut given = given.clone();
    if !given.contains("eval.every") && config.eval.every == 0 && !config.algo.is_supervised() {
        given.insert("eval.every", config.steps as i64)?;
    }
    Ok(given)
}

fn by_id(sweep: Option<&Sweep>) -> HashMap<&str, &Experiment> {
    sweep.iter().flat_map(|sweep| &sweep.experiments).map(|experiment| (&*experiment.id, experiment)).collect()
}

/// Differs when the file of a Python reward does, and is 0 without one.
fn rewards_fingerprint(config: &Config) -> Result<u64> {
    let mut fingerprint = 0;
    for file in paths::reward_files(config).into_iter().filter(|file| !PythonItem::is_module(file)) {
        fingerprint = xxhash_rust::xxh3::xxh3_64_with_seed(&std::fs::read(file)?, fingerprint);
    }
    Ok(fingerprint)
}

/// Keeps the status of each experiment that has not changed. Also returns the folders of those that have.
pub fn carry_over(mut sweep: Sweep, earlier: Option<&Sweep>, out: &Path) -> Result<(Sweep, Vec<PathBuf>)> {
    let earlier = by_id(earlier.filter(|earlier| earlier.command == sweep.command));
    let mut changed = Vec::new();
    let mut hashes = BTreeMap::new();
    for new in sweep.experiments.iter_mut().filter(|new| new.folder(out).exists()) {
        let mut is_same = |old: &Experiment| -> Result<bool> {
            let before = Config::from_toml(&old.config)?;
            let now = Config::from_toml(&new.config)?;
            let has_same_inputs = match Inputs::read(&new.folder(out))? {
                Some(inputs) => {
                    inputs.has_models_of(&now, &mut hashes)? && inputs.changed_reward_files(&now).is_empty()
                }
                None => paths::models(&before) == paths::models(&now),
            };
            let has_same_settings = has_same_inputs && paths::without_places(&before)? == paths::without_places(&now)?;
            if has_same_settings {
                paths::warn_of_new_keys(&before, &now);
            }
            let has_same_rows = old.data_fingerprint == new.data_fingerprint;
            let was_misread = has_same_settings && !has_same_rows && old.may_be_misread && before.data == now.data;
            if was_misread {
                migrate::warn_of_misreading();
            }
            Ok(has_same_settings && (has_same_rows || was_misread))
        };
        match earlier.get(&*new.id) {
            Some(old) if is_same(old)? => (new.status, new.error) = (old.status, old.error.clone()),
            _ => changed.push(new.folder(out)),
        }
    }
    Ok((sweep, changed))
}

/// For a sweep that goes on as it is stored: finds the inputs that have moved along with it, and refuses edited rewards,
/// with which the runs to come could not be compared with those that were made.
pub fn take_up(mut sweep: Sweep, out: &Path) -> Result<Sweep> {
    let mut runs = sweep.experiments.iter().map(|experiment| experiment.folder(out));
    let Some((inputs, run)) = runs.find_map(|run| Some((Inputs::read(&run).ok()??, run))) else { return Ok(sweep) };
    let has_work_left = sweep.experiments.iter().any(|experiment| experiment.status != Status::Done);
    for experiment in &mut sweep.experiments {
        let stored = Config::from_toml(&experiment.config)?;
        let mut config = stored.clone();
        inputs.follow(&mut config, &run)?;
        if let Some(own) = Inputs::read(&experiment.folder(out))?.filter(|_| has_work_left)
            && let Some(file) = own.changed_reward_files(&config).iter().find(|file| file.exists())
        {
            bail!(
                "{} has changed since the sweep began; put it back, or give the sweep's file or grid again, to repeat its runs",
                file.display()
            );
        }
        if config != stored {
            experiment.config = config.to_toml();
        }
    }
    Ok(sweep)
}
