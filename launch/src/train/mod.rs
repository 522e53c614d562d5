//! `launch`: one training run, from its checks to its summary.

pub mod fit;
pub mod placement;
mod process;
pub mod progress;
mod resume;
mod roles;
mod supervisor;
pub mod worker;

use std::path::Path;

use anyhow::{Result, bail};
use placement::{Machine, Placement};
use serde_json::json;
use stagger_common::config::Overrides;
use stagger_common::records::CONFIG_FILE;
use stagger_common::{Slot, Task};
use stagger_lab::{Run, report};
use stagger_learner::Ending;
use stagger_learner::checkpoint;
use stagger_learner::data::Data;

use crate::cli::RunArgs;
use crate::failure::{Failure, preflight};
use crate::job::Job;
use crate::output::{self, printable};
use crate::presets::Purpose;
use crate::run_folder::{self, RunFolder};
use crate::signals;

/// A run that has passed every check.
pub struct Plan {
    pub job: Job,
    pub data: Data,
    pub placement: Placement,
}

impl Plan {
    pub fn new(given: &Overrides) -> Result<Self> {
        let plan = Self::of_any_size(given)?;
        fit::check(&plan).map(|()| plan)
    }

    /// With every check but that of memory.
    pub fn of_any_size(given: &Overrides) -> Result<Self> {
        let mut job = Job::resolve(Purpose::Reinforce, given)?;
        worker::access(&job.config, "")?;
        let machine = Machine::detect(job.compute);
        if job.config.deterministic && job.config.threads == 0 {
            // Threads change rounding, so their number must not follow that of the servers.
            job.config.threads = if job.config.single_node { machine.cores.len() } else { 1 };
        }
        Ok(Self { data: job.data()?, placement: Placement::new(&job.config, &machine), job })
    }
}

pub fn run(arguments: &RunArgs) -> Result<()> {
    if arguments.tethered {
        signals::stay_tethered(None)?;
    }
    let out = run_folder::choose(arguments.out.as_deref());
    // A run that was killed before it wrote anything is resumed by starting it.
    let resumed = arguments.resume && out.join(CONFIG_FILE).exists();
    let (plan, checkpoint) = preflight(|| {
        let given = arguments.settings.overrides()?;
        if resumed {
            return resume::plan(&out, &given);
        } else if arguments.resume && given == Overrides::default() {
            bail!("{} holds no run to resume; check `--out`", out.display());
        }
        run_folder::check_unused(&out)?;
        Ok((Plan::new(&given)?, None))
    })?;
    if arguments.dry_run {
        return describe(&plan, arguments.json);
    }
    let folder = preflight(|| RunFolder::claim(&out, &plan.job.config, resumed))?;
    if resumed && resume::finished_unsaved(&out, &plan.job.config, checkpoint.as_ref())? {
        say!("{} is already finished", out.display());
        return conclude(&out, arguments.json);
    }
    checkpoint::rewind(&out, checkpoint.as_ref())?;
    announce(&plan, &out);
    match &checkpoint {
        Some(checkpoint) => say!("resuming after step {}", checkpoint.version()),
        None if resumed && !arguments.tethered => say!("there is no checkpoint, so the run starts from step 0"),
        None => {}
    }

    let interrupted = signals::interruption()?;
    let ending = if plan.job.config.single_node {
        roles::single_node(plan, &folder, checkpoint.as_ref(), &interrupted)
    } else {
        supervisor::supervise(&plan.job, &plan.placement, &folder, checkpoint, &interrupted)
    };
    if !matches!(ending, Ok(Ending::Finished)) {
        // A run that failed has a report too, and its own error matters more than the report's.
        let _ = report::write(&out);
        ending?;
        let (step, out) = (checkpoint::saved_step(&out)?, out.display());
        bail!(Failure::Interrupted(format!("saved up to step {step}; go on with `launch --resume --out {out}`")));
    }
    conclude(&out, arguments.json)
}

fn conclude(out: &Path, json: bool) -> Result<()> {
    report::write(out)?;
    let mut summary = serde_json::to_value(Run::open(out)?.summary())?;
    (summary["status"], summary["out"]) = ("done".into(), json!(out));
    output::fields(json, &summary)
}

fn announce(Plan { job, data, placement }: &Plan, out: &Path) {
    let (config, parameters) = (&job.config, job.source.architecture.parameters());
    say!(
        "{} ({parameters} parameters, {}) on {} prompts, into {}",
        config.model,
        config.precision,
        data.train.len(),
        out.display()
    );
    say!("{}; staleness {}", placement.headline(), config.staleness);
}

/// The plain form is a valid config file, with the rest as comments.
fn describe(Plan { job, data, placement }: &Plan, json: bool) -> Result<()> {
    let row = data.row(Task::Train { slot: Slot(0), attempt: 0 }, job.config.seed);
    let prompt = job.tokenizer.show(&row.prompt);
    if json {
        let first = json!({"text": prompt, "ids": row.prompt, "answer": row.answer});
        return output::line(json!({"config": job.config, "placement": placement, "first_prompt": first}));
    }
    output::line(format!("{}\n# Placement: {}", job.config.to_toml(), placement.headline()))?;
    placement.seats.iter().try_for_each(|seat| output::line(format!("#   {seat}")))?;
    output::line(format!(
        "# The first of {} prompts, as the model will see it ({} tokens):",
        data.train.len(),
        row.prompt.len()
    ))?;
    prompt.lines().try_for_each(|line| output::line(format!("#   {}", printable(line))))
}
