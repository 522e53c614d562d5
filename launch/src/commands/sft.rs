//! `launch sft`: supervised fine-tuning in one process.

use std::sync::atomic::Ordering;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use stagger_common::config::Overrides;
use stagger_common::records::{CHECKPOINTS_FOLDER, CONFIG_FILE, MODEL_FOLDER, Record};
use stagger_learner::Policy;
use stagger_learner::data::Data;
use stagger_learner::supervised::{self, SftMetrics};
use stagger_model::{Collective, export};

use crate::cli::RunArgs;
use crate::failure::{Failure, preflight};
use crate::job::Job;
use crate::presets::Purpose;
use crate::run_folder::{self, RunFolder};
use crate::train::progress::Bar;
use crate::{output, signals};

/// Every check that comes before training.
pub fn prepare(given: &Overrides) -> Result<(Job, Data)> {
    let job = Job::resolve(Purpose::Supervise, given)?;
    let config = &job.config;
    ensure!(config.learners == 1, "`launch sft` runs in one process; leave out `--learners`");
    ensure!(config.temperature > 0.0, "`launch sft` needs a `temperature` above 0; leave it at 1");
    ensure!(config.sft.target_accuracy == 0.0 || config.eval.every > 0, "`sft.target_accuracy` needs `eval.every` too");
    let data = job.data()?;
    for (row, answer) in supervised::answered(data.train.iter().chain(&data.held_out), &job.tokenizer)? {
        let (len, context) = (row.prompt.len() + answer.len(), job.source.architecture.context);
        ensure!(len <= context, "line {} has {len} tokens, and the model holds {context}; shorten it", row.line);
    }
    Ok((job, data))
}

pub fn run(arguments: &RunArgs) -> Result<()> {
    if arguments.tethered {
        signals::stay_tethered(None)?;
    }
    let out = run_folder::choose(arguments.out.as_deref());
    let (job, data) = preflight(|| {
        let given = arguments.settings.overrides()?;
        if !arguments.resume {
            return run_folder::check_unused(&out).and_then(|()| prepare(&given));
        }
        // There are no checkpoints, so an unfinished run starts over.
        ensure!(!out.join(CHECKPOINTS_FOLDER).exists(), "{} holds an RL run; resume it without `sft`", out.display());
        ensure!(!out.join(MODEL_FOLDER).exists(), "{} is finished; choose another `--out`", out.display());
        prepare(&Overrides::from_file(&out.join(CONFIG_FILE))?.then(&given))
    })?;
    let config = &job.config;
    if arguments.dry_run {
        return if arguments.json { output::line(json!({"config": config})) } else { output::line(config.to_toml()) };
    }
    let folder = preflight(|| RunFolder::claim(&out, config, arguments.resume))?;
    SftMetrics::retain(&out, |_| false)?;

    job.start_runtime();
    let mut policy = Policy::load(config, &job.source, job.compute, Collective::alone())?;
    let (interrupted, mut bar, mut last) = (signals::interruption()?, Bar::new(config.steps), json!({}));
    supervised::train(&mut policy, config, &data, &job.tokenizer, |metrics| {
        if interrupted.load(Ordering::Relaxed) {
            bail!(Failure::Interrupted(format!("stopped at step {}, with no model written", metrics.step)));
        }
        bar.show(metrics.step, format!("loss {:.3}", metrics.loss.unwrap_or(f64::NAN)));
        let SftMetrics { step, loss, accuracy, time_s, .. } = metrics;
        last =
            json!({"status": "done", "steps": step, "loss": loss, "accuracy": accuracy, "time_s": time_s, "out": out});
        SftMetrics::append(&folder.path, &[metrics])
    })?;
    drop(bar);
    export(&job.source.files, &policy.decoder.weights, &folder.path.join(MODEL_FOLDER))?;
    stagger_lab::report::write(&out)?;
    output::fields(arguments.json, &last)
}
