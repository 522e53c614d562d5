//! What the `precision` study does around its sweep: make a base before, and measure each model after.

use std::path::{Path, PathBuf};

use anyhow::Result;
use stagger_common::config::Overrides;
use stagger_common::files::write_json;
use stagger_common::records::MODEL_FOLDER;
use stagger_lab::Run;
use stagger_lab::compare::{ETA, compare};
use stagger_lab::study::precision::{COMPARISON_FILE, EVALUATION_FILE};
use stagger_lab::sweep::Sweep;
use stagger_learner::data::{Use, is_built_in};
use stagger_model::Source;

use super::Recipe;
use crate::evaluate::Trial;
use crate::failure::{Failure, preflight};
use crate::job::Job;
use crate::sweep::{self, Options, Request, Row};

const OFF_TASK: [&str; 2] = ["subtraction", "reversal"];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Stage {
    Train,
    Evaluate,
    Sparsity,
    Analyse,
}

/// With no `out`, it trains no base.
pub fn prepare(settings: &mut Overrides, recipe: &Recipe, options: &Options, out: Option<&PathBuf>) -> Result<()> {
    let config = preflight(|| Job::resolve(settings))?.config;
    if config.eval.every == 0 && config.eval.data.is_empty() && !is_built_in(&config.data) {
        // A run holds rows of a file out only if it evaluates.
        settings.insert("eval.every", config.steps as i64)?;
    }
    let Some(out) = out.filter(|_| config.model == Source::TINY) else { return Ok(()) };
    let (rows, base) =
        (vec![Row { id: "base".into(), ..Row::default() }], Overrides::from_file(&recipe.0.join("base.toml"))?);
    sweep::execute(
        Some(Request { rows, base, command: "sft".into(), study: None }),
        &options.preparing(out.join("base")),
        |sweep, folder| {
            settings.insert("model", &*sweep.experiments[0].folder(folder).join(MODEL_FOLDER).to_string_lossy())
        },
    )
    .map_err(|error| match error.downcast_ref() {
        Some(Failure::Interrupted(_)) => Failure::resumable(out).into(),
        _ => error,
    })
}

/// One stage for every run or, with none named, whatever each run still lacks.
pub fn measure(sweep: &Sweep, out: &Path, stage: Option<Stage>) -> Result<()> {
    for run in sweep.arms(out)?.iter().flat_map(|arm| &arm.runs).filter(|run| run.folder.join(MODEL_FOLDER).exists()) {
        let model = run.folder.join(MODEL_FOLDER).to_string_lossy().into_owned();
        let is_due = |own, file: &str| stage.map_or(!run.folder.join(file).exists(), |stage| stage == own);
        if is_due(Stage::Evaluate, EVALUATION_FILE) {
            say!("evaluating {model}");
            evaluate(run, &model)?;
        }
        if is_due(Stage::Sparsity, COMPARISON_FILE) {
            let found = compare(&Source::open(&run.config.model)?, &Source::open(&model)?, tch::Kind::BFloat16, ETA)?;
            write_json(&run.folder.join(COMPARISON_FILE), &found)?;
        }
    }
    Ok(())
}

/// Every model is measured in fp32 and with the same draws, so that only its weights differ.
fn evaluate(run: &Run, model: &str) -> Result<()> {
    let (mut config, eval) = (run.config.clone(), &run.config.eval);
    (config.group_size, config.temperature, config.seed, config.model) =
        (eval.samples, eval.temperature, 0, model.into());
    config.precision = stagger_common::config::Precision::Fp32;
    let on_task = if eval.data.is_empty() { &run.config.data } else { &eval.data };
    let mut results = Vec::new();
    for (index, task) in [on_task.as_str()].into_iter().chain(OFF_TASK).enumerate() {
        let mut settings = Overrides::from_toml(&config.to_toml())?;
        settings.insert("data", task)?;
        if index > 0 {
            settings =
                settings.then(&Overrides::from_toml("reward = 'math'\nprompts = {column = '', answer_column = ''}")?);
        }
        let mut trial = Trial::new(&settings, index == 0, Some(&run.config.model), eval.prompts)?;
        if index == 0 && eval.every > 0 {
            trial.rows = trial.job.reader(Use::Score).for_training()?.held_out;
        }
        trial.job.start_runtime();
        results.push(trial.run(None)?.0);
    }
    write_json(&run.folder.join(EVALUATION_FILE), &results)
}
