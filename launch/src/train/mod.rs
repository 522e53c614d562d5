//! `launch`: one training run, from its checks to its summary.

pub mod fit;
pub mod placement;
mod plan;
mod process;
pub mod progress;
mod resume;
mod roles;
mod supervisor;
pub mod worker;

use std::path::Path;

use anyhow::{Result, bail, ensure};
pub use plan::Plan;
use serde_json::json;
use stagger_common::config::{Algo, Overrides};
use stagger_common::records::CONFIG_FILE;
use stagger_common::{Slot, Task};
use stagger_lab::{Run, report};
use stagger_learner::Ending;
use stagger_learner::checkpoint;

use crate::cli::RunArgs;
use crate::failure::{Failure, preflight};
use crate::output::{self, printable};
use crate::run_folder::{self, RunFolder};
use crate::signals;

/// `algo` is what a supervised command stands for.
pub fn run(arguments: &RunArgs, algo: Option<Algo>) -> Result<()> {
    if arguments.tethered {
        signals::stay_tethered(None)?;
    }
    let out = run_folder::choose(arguments.out.as_deref());
    // A run that was killed before it wrote anything is resumed by starting it.
    let resumed = arguments.resume && out.join(CONFIG_FILE).exists();
    let (plan, checkpoint) = preflight(|| {
        let mut given = arguments.settings.overrides()?;
        let is_lost = arguments.resume && !resumed && given == Overrides::default();
        ensure!(!is_lost, "{} holds no run to resume; check `--out`", out.display());
        if let Some(algo) = algo {
            ensure!(
                !given.contains("algo") || given.resolve()?.algo == algo,
                "`launch {algo}` takes no other `algo`; leave it out"
            );
            given.insert("algo", algo.to_string())?;
        }
        if resumed {
            return resume::plan(&out, &given);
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
        "{} ({parameters} parameters, {}) on {} rows, into {}",
        config.model,
        config.precision,
        data.train.len(),
        out.display()
    );
    if config.algo.is_supervised() {
        say!("learners {}; {} rows held out", config.learners, data.held_out.len());
    } else {
        say!("{}; staleness {}", placement.headline(), config.staleness);
    }
}

/// The plain form is a valid config file, with the rest as comments.
fn describe(Plan { job, data, placement }: &Plan, json: bool) -> Result<()> {
    let row = data.row(Task::Train { slot: Slot(0), attempt: 0 }, job.config.seed);
    let ids = row.lesson.parts.last().map_or(row.prompt.clone(), |part| [&part.prompt[..], &part.completion].concat());
    let prompt = job.tokenizer.show(&ids);
    if json {
        let first = json!({"text": prompt, "ids": ids, "answer": row.answer});
        return output::line(json!({"config": job.config, "placement": placement, "first_prompt": first}));
    }
    output::line(format!("{}\n# Placement: {}", job.config.to_toml(), placement.headline()))?;
    placement.seats.iter().try_for_each(|seat| output::line(format!("#   {seat}")))?;
    output::line(format!(
        "# The first of {} prompts, as the model will see it ({} tokens):",
        data.train.len(),
        ids.len()
    ))?;
    prompt.lines().try_for_each(|line| output::line(format!("#   {}", printable(line))))
}
