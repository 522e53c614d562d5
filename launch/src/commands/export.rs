//! `launch export`: a kept checkpoint, as the model that the run would have left had it ended there.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use stagger_common::config::{Algo, Kernels, Overrides, Precision, Shard};
use stagger_common::records::{ADAPTER_FOLDER, CONFIG_FILE, MODEL_FOLDER};
use stagger_common::{Config, migrate};
use stagger_coordinator::Standings;
use stagger_learner::Trainer;
use stagger_learner::checkpoint::Checkpoint;
use stagger_model::{Compute, Destination, Holding, Lora, Mesh, Source, Storage, Values, Weights, export};
use tch::{Device, Kind};

use crate::console::failure::preflight;
use crate::console::output;
use crate::job::Job;
use crate::train::inputs::Inputs;
use crate::train::{learner, resume};

#[derive(clap::Args)]
pub struct Arguments {
    /// A run's folder
    run: PathBuf,
    /// A kept step's number, `best` by its held-out score, or `last`
    #[arg(long, value_name = "STEP", default_value = "last")]
    step: String,
    /// A new folder for the model; under LoRA, the adapter goes into `adapter` within it
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The model's: `fp32`, with every digit that training kept, `bf16`, or `auto` for what the run would have written
    #[arg(long, value_name = "TYPE", default_value = "auto", value_parser = ["auto", "fp32", "bf16"])]
    precision: String,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { run, step, out, precision, json }: &Arguments) -> Result<()> {
    let (job, checkpoint) = preflight(|| {
        ensure!(run.join(CONFIG_FILE).exists(), "{} holds no run", run.display());
        let is_free = !out.exists() || out.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        ensure!(is_free, "{} is not empty; give `--out` a new folder", out.display());
        let config = resume::stored(run, &Overrides::default())?.resolve()?;
        let checkpoint = Checkpoint::find(run, &config, step)?.checked()?;
        let source = Source::open(&config.model)?;
        let compute = Compute { device: Device::Cpu, kind: Kind::Float }.with(config.precision);
        let job = Job::new(config, source, compute)?;
        ensure!(
            Inputs::read(run)?.map(|inputs| inputs.has_model(&job.source)).transpose()? != Some(false),
            "`{}` has changed since the run began, and the export needs it as it was",
            job.config.model
        );
        Ok((job, checkpoint))
    })?;
    job.start_runtime();
    let whole = std::path::absolute(out)?;
    let around = whole.parent().unwrap_or(&whole);
    let scratch = std::fs::create_dir_all(around).and_then(|()| tempfile::tempdir_in(around));
    let scratch = scratch.with_context(|| format!("cannot write in {}", around.display()))?;
    let precision = serde_json::from_value(json!(precision))?;
    write(&job, run, &checkpoint, Destination { folder: scratch.path(), home: out, precision })?;
    let [model, adapter] = [MODEL_FOLDER, ADAPTER_FOLDER].map(|name| scratch.path().join(name));
    if adapter.exists() {
        std::fs::rename(adapter, model.join(ADAPTER_FOLDER))?;
    }
    std::fs::rename(model, out).with_context(|| format!("cannot write {}", out.display()))?;

    let (standings, number) = (Standings::read(run, &job.config)?, checkpoint.version().0);
    if step == "best" && standings.best(0) == Some(0) {
        say!("warning: no step scored better than the model that the run began with");
    }
    let score = standings.0.get(&number);
    let mut result = json!({"model": out, "step": number});
    if job.config.algo.is_supervised() {
        result["held_out_loss"] = json!(score.map(|score| -score));
    } else {
        result["held_out_reward"] = json!(score);
    }
    output::fields(*json, &result)
}

fn write(job: &Job, run: &Path, checkpoint: &Checkpoint, to: Destination) -> Result<()> {
    let Job { config, source, compute, .. } = job;
    if config.algo == Algo::RewardModel {
        // Its offset comes from scoring the run's rows.
        let mut config = Config { kernels: Kernels::Auto, ..config.clone() };
        config.learner.shard = Shard::Optimizer;
        let data = job.training_data()?;
        resume::check_data(job, &data, Some(checkpoint).filter(|_| !migrate::may_have_misread(run)))?;
        let mut trainer = Trainer::new(&config, source, *compute, Mesh::alone())?;
        trainer.restore(checkpoint)?;
        return learner::export(job, &mut trainer, learner::centring_rows(&data), to);
    }
    let lora = Lora::new(config.lora_rank, &config.lora);
    let compute = if to.precision == Precision::Fp32 { compute.with(Precision::Fp32) } else { *compute };
    let storage = if lora.is_some() { Storage::of_learner(config, compute) } else { Storage::PLAIN };
    let weights = Weights::load(Values::Stored(source), Holding { lora, storage, ..Holding::plain(compute) })?;
    checkpoint.read_weights(&weights.trained)?;
    export(source, &weights, &mut Mesh::alone(), to)
}
