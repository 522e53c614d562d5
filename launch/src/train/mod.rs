//! `launch`: one training run, from its checks to its summary.

pub mod access;
pub mod branch;
pub mod fit;
mod holders;
pub mod inputs;
pub mod learner;
mod plan;
mod process;
pub mod progress;
pub mod prometheus;
pub mod resume;
pub mod run_folder;
mod supervisor;
pub mod worker;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail, ensure};
use inputs::Inputs;
use learner::{Head, Learner, Servers, Tuner};
pub use plan::Plan;
use serde_json::json;
use stagger_common::activity::Activity;
use stagger_common::config::{Algo, Overrides, Staleness};
use stagger_common::records::CONFIG_FILE;
use stagger_common::{Config, Slot, Task, migrate};
use stagger_coordinator::Ending;
use stagger_lab::{Run, report};
use stagger_learner::checkpoint::{self, Checkpoint};
use stagger_model::{Mesh, runtime};
use stagger_task::{Following, Wandb};

use self::run_folder::RunFolder;
use crate::console::failure::{Failure, preflight, with_memory_advice};
use crate::console::output::{self, printable};
use crate::console::settings::Settings;
use crate::console::signals;
use crate::job::Job;
use crate::sizing::tuning::{self, Tuning};

#[derive(clap::Args)]
pub struct Arguments {
    /// The run's folder, which is never overwritten [default: runs/DATE-TIME]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Go on with the run in --out, from its newest whole checkpoint
    #[arg(long, requires = "out")]
    pub resume: bool,
    /// Print the resolved settings, the placement and the first prompt, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    /// End when the program at the other end of standard input does.
    #[arg(long, hide = true)]
    pub tethered: bool,
    #[command(flatten)]
    pub door: access::Door,
    #[command(flatten)]
    pub settings: Settings,
}

/// A run whose folder is claimed, and wound back to its checkpoint.
pub struct Start {
    pub plan: Plan,
    pub folder: RunFolder,
    pub checkpoint: Option<Checkpoint>,
    /// Sends the last of the run's records when it is dropped.
    pub wandb: Option<Following>,
}

/// `algo` is what a supervised command stands for.
pub fn run(arguments: &Arguments, algo: Option<Algo>) -> Result<()> {
    if arguments.tethered {
        signals::stay_tethered(None)?;
    }
    let implied = |given: &mut Overrides| {
        let is_shut = arguments.door.listen.is_none() || !given.resolve()?.single_node;
        ensure!(is_shut, "`--single-node` takes no rollout servers; leave out `--listen`");
        let Some(algo) = algo else { return Ok(()) };
        ensure!(
            !given.contains("algo") || given.resolve()?.algo == algo,
            "`launch {algo}` takes no other `algo`; leave it out"
        );
        given.insert("algo", algo.to_string())
    };
    let Some(Start { plan, folder, checkpoint, wandb }) = start(arguments, implied, fit::check)? else { return Ok(()) };
    if !plan.job.config.algo.is_supervised() {
        let Config { staleness, max_staleness, .. } = &plan.job.config;
        let most = if *staleness == Staleness::Auto { format!(", up to {max_staleness}") } else { String::new() };
        say!("{}; staleness {staleness}{most}", plan.placement.headline());
    }
    let Job { config, source, compute, .. } = &plan.job;
    let units = Vec::from_iter(plan.placement.seats.iter().map(|seat| (seat.role, seat.devices())));
    let measuring = Activity::begin("checking the kernels and the memory");
    let tunings = tuning::tune(&plan.placement.applied_to(config), config.demand(), &source.files, *compute, &units)?;
    drop(measuring);
    let interrupted = signals::interruption()?;
    let ending = if plan.job.config.single_node {
        runtime::guard(|| single_node(plan, tunings[0], &folder, checkpoint.as_ref(), &interrupted))
    } else {
        let Plan { job, placement, .. } = &plan;
        supervisor::supervise(job, placement, &tunings, &folder, &arguments.door, checkpoint, &interrupted)
    };
    drop(wandb);
    end(ending, &folder.path, arguments.json)
}

fn single_node(
    Plan { job, data, placement, .. }: Plan,
    tuning: Tuning,
    folder: &RunFolder,
    checkpoint: Option<&Checkpoint>,
    interrupted: &Arc<AtomicBool>,
) -> Result<Ending> {
    let out = &folder.path;
    output::log_to(Mutex::new(folder.log("single-node")?));
    supervisor::write_workers(out, placement.seats.iter().map(|seat| (seat, std::process::id())))?;
    let threads = job.threads();
    let tuner = Tuner::Given(tuning);
    let learner = Learner {
        job: &job,
        local_rank: 0,
        host: Ipv4Addr::LOCALHOST.into(),
        threads,
        tuner,
        out,
        checkpoint,
        interrupted,
    };
    let head = Head { data, servers: Servers::Local };
    progress::watch(out, &job.config, interrupted, || learner.run(Mesh::alone(), Some(head)))
}

/// Nothing, if the command is already done: by a dry run, or because the run had finished.
pub fn start(
    arguments: &Arguments,
    implied: impl FnOnce(&mut Overrides) -> Result<()>,
    fits: impl FnOnce(&Plan) -> Result<()>,
) -> Result<Option<Start>> {
    let _checking = Activity::general("checking the model, the data and the rewards");
    let out = run_folder::choose(arguments.out.as_deref());
    // A run that was killed before it wrote anything is resumed by starting it.
    let resumed = arguments.resume && out.join(CONFIG_FILE).exists();
    let (mut plan, inputs, mut checkpoint) = preflight(|| {
        let mut given = arguments.settings.for_training()?;
        let is_lost = arguments.resume && !resumed && given == Overrides::default();
        ensure!(!is_lost, "{} holds no run to resume; check `--out`", out.display());
        implied(&mut given)?;
        let fits = |plan: &Plan| {
            prometheus::check(&plan.job.config.prometheus, &plan.job.config.tls).and_then(|()| fits(plan))
        };
        if resumed {
            let (plan, inputs, checkpoint) = resume::plan(&out, &given)?;
            return fits(&plan).map(|()| (plan, Some(inputs), checkpoint));
        }
        run_folder::check_unused(&out)?;
        let plan = Plan::new(&branch::settings(&given)?)?;
        branch::check(&plan)?;
        fits(&plan).map(|()| (plan, None, None))
    })?;
    if arguments.dry_run {
        return describe(&plan, arguments.json).map(|()| None);
    }
    if plan.job.config.parent().is_some() {
        branch::copy_inputs(&mut plan.job.config, &out)?;
    }
    let folder = preflight(|| RunFolder::claim(&out, &plan.job.config, resumed))?;
    migrate::checkpoints(&out, plan.data.fingerprint())?;
    checkpoint = checkpoint.map(|checked| Checkpoint::open(&checked.folder)).transpose()?;
    inputs.map_or_else(|| Inputs::of(&plan, &out), Ok)?.save(&out)?;
    let config = &plan.job.config;
    let follow = || Wandb::find(config)?.map(|wandb| wandb.follow(config, &out)).transpose();
    if resumed && resume::finished_unsaved(&out, config, checkpoint.as_ref())? {
        say!("{} is already finished", out.display());
        drop(follow()?);
        return conclude(&out, arguments.json).map(|()| None);
    }
    let is_new = checkpoint.is_none();
    if is_new {
        checkpoint = preflight(|| branch::begin(&plan, &out))?;
    }
    checkpoint::rewind(&out, checkpoint.as_ref())?;
    if checkpoint.as_ref().is_none_or(|checkpoint| checkpoint.version().0 < plan.job.config.steps) {
        folder.set_export_aside()?;
    }
    announce(&plan, &out);
    match &checkpoint {
        Some(_) if is_new => {}
        Some(checkpoint) => say!("resuming after step {}", checkpoint.version()),
        None if resumed && !arguments.tethered => say!("there is no checkpoint, so the run starts from step 0"),
        None if arguments.resume && !resumed => {
            say!("{} held no run to resume, so this starts from step 0", out.display())
        }
        None => {}
    }
    Ok(Some(Start { wandb: follow()?, plan, folder, checkpoint }))
}

pub fn end(ending: Result<Ending>, out: &Path, json: bool) -> Result<()> {
    if !matches!(ending, Ok(Ending::Finished)) {
        // A run that failed has a report too, and its own error matters more than the report's.
        let _ = report::write(out);
        ending.map_err(|error| with_memory_advice(error, Some(out)))?;
        let step = checkpoint::saved_step(out)?;
        let out = out.display();
        bail!(Failure::Interrupted(format!("saved up to step {step}; go on with `launch --resume --out {out}`")));
    }
    conclude(out, json)
}

fn conclude(out: &Path, json: bool) -> Result<()> {
    run_folder::remove_earlier_export(out)?;
    report::write(out)?;
    let mut summary = serde_json::to_value(Run::open(out)?.summary())?;
    (summary["status"], summary["out"]) = ("done".into(), json!(out));
    output::fields(json, &summary)
}

fn announce(Plan { job, data, .. }: &Plan, out: &Path) {
    let Config { model, precision, .. } = &job.config;
    let parameters = job.source.architecture.parameters();
    let held_out =
        if data.held_out.is_empty() { String::new() } else { format!(" with {} held out", data.held_out.len()) };
    say!(
        "{model} ({parameters} parameters, {precision}) on {} rows{held_out}, into {}",
        data.train.len(),
        out.display()
    );
    let Config { algo, prompts_per_step, group_size, max_new_tokens, .. } = &job.config;
    if !algo.is_supervised() {
        say!(
            "each step has prompts_per_step={prompts_per_step} group_size={group_size} max_new_tokens={max_new_tokens}"
        );
    }
}

/// The plain form is a valid config file, with the rest as comments.
fn describe(Plan { job, data, placement, .. }: &Plan, json: bool) -> Result<()> {
    let row = data.row(Task::Train { slot: Slot(0), attempt: 0 }, job.config.seed);
    let ids = row.groups.iter().flat_map(|group| group.whole_texts()).last().unwrap_or(row.prompt.clone());
    let prompt = job.tokenizer.show(&ids);
    // Each supervised text, and the ranges of it that are trained on.
    let mut trajectories = Vec::new();
    for group in &row.groups {
        for (trajectory, ids) in group.samples.iter().zip(group.whole_texts()) {
            let spans = trajectory.trained_spans().map(|span| [span.start, span.end].map(|at| group.prompt.len() + at));
            trajectories.push((ids, Vec::from_iter(spans)));
        }
    }
    if json {
        let trajectories = Vec::from_iter(
            trajectories.iter().map(|(ids, spans)| json!({"ids": job.tokenizer.plain_ids(ids), "trained": spans})),
        );
        let first = json!({"text": prompt, "ids": job.tokenizer.plain_ids(&ids), "answer": row.answer, "trajectories": trajectories});
        return output::line(
            json!({"config": job.config.without_keys(), "placement": placement, "first_prompt": first}),
        );
    }
    output::line(format!("{}\n# Placement: {}", job.config.without_keys().to_toml(), placement.headline()))?;
    placement.seats.iter().try_for_each(|seat| output::line(format!("#   {seat}")))?;
    output::line(format!(
        "# The first of {} prompts, as the model will see it ({} tokens):",
        data.train.len(),
        ids.len()
    ))?;
    prompt.lines().try_for_each(|line| output::line(format!("#   {}", printable(line))))?;
    let mut spans = trajectories.iter().flat_map(|(ids, spans)| spans.iter().map(|[start, end]| &ids[*start..*end]));
    spans.try_for_each(|span| output::line(format!("# Trained on: {:?}", job.tokenizer.show(span))))
}
