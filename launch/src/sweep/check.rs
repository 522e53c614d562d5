//! Turns a request into checked experiments, and tells which of them an earlier sweep has already run.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use stagger_common::Config;
use stagger_common::config::{Judge, Overrides};
use stagger_lab::sweep::{Experiment, Status, Sweep};

use super::{Request, Row};
use crate::job::Job;
use crate::train::{Plan, fit, placement};

/// The defaults of the first release that have since changed.
const FORMER_DEFAULTS: &str = "tis = 'token-tis'\nlearner.micro_batch_tokens = 1280\nrollout.cache_gb = 8.0";

/// Those that the `earlier` sweep ran this experiment with or, if the experiment is new, its first. A resumed sweep keeps
/// them, since its runs would otherwise count as changed, or be compared with runs of another kind.
fn former_defaults(earlier: Option<&Sweep>, id: &str) -> Result<Overrides> {
    let all = earlier.map_or(&[][..], |earlier| &earlier.experiments);
    // Where the correction is varied, the first experiment's says nothing about a new one's.
    let first = all.first().filter(|_| earlier.is_some_and(|earlier| !earlier.varied.iter().any(|key| key == "tis")));
    let mut kept = Overrides::default();
    if let Some(experiment) = all.iter().find(|experiment| experiment.id == id).or(first) {
        let former = Overrides::from_toml(FORMER_DEFAULTS)?;
        let pairs = Config::from_toml(&experiment.config)?.values().into_iter().zip(former.resolve()?.values());
        for ((key, value), _) in pairs.filter(|(stored, default)| former.contains(stored.0) && stored == default) {
            kept.insert(key, value)?;
        }
    }
    Ok(kept)
}

/// Puts every row through the checks of its own command.
pub fn check(
    Request { rows, base, command, study }: Request,
    parallel: usize,
    earlier: Option<&Sweep>,
) -> Result<Sweep> {
    let (mut experiments, mut varied, mut checked) =
        (Vec::<Experiment>::new(), Vec::new(), Vec::<(Overrides, Config, u64)>::new());
    let mut folders = HashMap::new();
    for row in rows {
        let mut given = former_defaults(earlier, &row.id)?.then(&base).then(&row.overrides()?);
        if command != "train" {
            given.insert("algo", command.clone())?;
        }
        let Config { seed, threads, deterministic, single_node, .. } =
            given.resolve().with_context(|| row.origin.clone())?;
        if threads == 0 && deterministic && single_node {
            // Such a run writes its threads into its config, and has only its share of the cores.
            given.insert("threads", (placement::cores().len() / parallel).max(1) as i64)?;
        }
        // No check depends on the seed.
        given.insert("seed", 0)?;
        if !checked.iter().any(|(earlier, ..)| *earlier == given) {
            let Plan { job, data, .. } = prepare(given.clone()).with_context(|| row.origin.clone())?;
            let fingerprint = data.fingerprint() ^ rewards_fingerprint(&job.config)?;
            checked.push((given.clone(), job.config, fingerprint));
        }
        let (_, config, data_fingerprint) =
            checked.iter().find(|(earlier, ..)| *earlier == given).cloned().expect("it is checked");
        let Row { id, name, phase, cells, origin } = row;
        for (key, _) in cells {
            varied.extend((key != "seed" && !varied.contains(&key)).then_some(key));
        }
        let config = Config { seed, ..config }.to_toml();
        let experiment = Experiment { id, name, phase, config, data_fingerprint, status: Status::Pending, error: None };
        if let Some(first) =
            folders.insert(experiment.folder(Path::new("")).to_string_lossy().to_lowercase(), origin.clone())
        {
            bail!("{origin}: the id `{}` is too like that of {first}; give each its own", experiment.id);
        }
        experiments.push(experiment);
    }
    Ok(Sweep::new(command, study, varied, experiments))
}

/// Unless told otherwise, each run is evaluated at its start and its end, which takes nothing from its throughput.
fn prepare(mut given: Overrides) -> Result<Plan> {
    let config = Job::resolve(&given)?.config;
    if !given.contains("eval.every") && config.eval.every == 0 && !config.algo.is_supervised() {
        given.insert("eval.every", config.steps as i64)?;
    }
    let plan = Plan::new(&given)?;
    fit::check(&plan).map(|()| plan)
}

/// Differs when the file of a Python reward does, and is 0 without one.
fn rewards_fingerprint(config: &Config) -> Result<u64> {
    let mut fingerprint = 0;
    for term in config.reward_terms()?.into_iter().filter(|_| !config.algo.is_supervised()) {
        if let Judge::Python { file, .. } = term.judge {
            fingerprint = xxhash_rust::xxh3::xxh3_64_with_seed(&std::fs::read(file)?, fingerprint);
        }
    }
    Ok(fingerprint)
}

/// Keeps the status of each experiment that has not changed. Also returns the folders of those that have.
pub fn carry_over(mut sweep: Sweep, earlier: Option<&Sweep>, out: &Path) -> (Sweep, Vec<PathBuf>) {
    let (earlier, mut changed) = (earlier.filter(|earlier| earlier.command == sweep.command), Vec::new());
    for new in sweep.experiments.iter_mut().filter(|new| new.folder(out).exists()) {
        // Read as settings, a config from an earlier release gains the defaults of any added since.
        let meaning =
            |experiment: &Experiment| (Config::from_toml(&experiment.config).ok(), experiment.data_fingerprint);
        match earlier
            .iter()
            .flat_map(|earlier| &earlier.experiments)
            .find(|old| old.id == new.id && meaning(old) == meaning(new))
        {
            Some(old) => (new.status, new.error) = (old.status, old.error.clone()),
            None => changed.push(new.folder(out)),
        }
    }
    (sweep, changed)
}
