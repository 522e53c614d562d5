//! What the `rlhf` study does around its sweep: fit the reward model before, and question each policy after.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use stagger_common::config::Overrides;
use stagger_common::files::write_json;
use stagger_common::random::Stream;
use stagger_common::records::MODEL_FOLDER;
use stagger_lab::study::rlhf::{ANSWERS_FILE, MODEL_FILE, RewardModel};
use stagger_lab::sweep::Sweep;
use stagger_learner::data::{Row, Use};
use stagger_model::Prompt;
use stagger_rollout::Rewards;

use super::Recipe;
use crate::evaluate::sample_and_score;
use crate::failure::preflight;
use crate::job::Job;
use crate::presets::is_tiny;
use crate::sampling::Completions;

const PROMPTS: u64 = 600;
const HELD_OUT: u64 = 200;
const ANSWERS: usize = 4;
const QUESTIONS: [&str; 4] = ["37+48=", "12+35=", "9+8=", "50+46="];

/// With no `out`, it only checks.
pub fn prepare(settings: &Overrides, recipe: &Recipe, out: Option<&PathBuf>) -> Result<()> {
    let job = preflight(|| {
        let mut rated = settings.clone();
        rated.insert("reward", format!("python:{}:hidden", recipe.0.join("rewards.py").display()))?;
        let job = Job::to_sample(&rated)?;
        ensure!(
            is_tiny(&job.source.architecture),
            "`rlhf` counts digits, which suits only a model like the built-in one; leave out `--model`"
        );
        Ok(job)
    })?;
    let Some(path) = out.map(|out| out.join(MODEL_FILE)) else { return Ok(()) };
    job.start_runtime();
    let all = job.reader(Use::Score).for_training()?.train;
    let rows: Vec<Row> =
        (0..PROMPTS + HELD_OUT).map(|at| all[Stream::new(0).walk(at, all.len() as u64) as usize].clone()).collect();
    let completions = Completions::new(&job, &rows, ANSWERS, job.config.temperature, None)?;
    let groups = sample_and_score(&job, &rows, completions, &mut Rewards::new(&job.config, job.compute)?)?;
    let groups = groups
        .iter()
        .map(|group| group.iter().map(|sample| (job.tokenizer.decode(&sample.tokens), sample.reward)).collect());
    write_json(&path, &RewardModel::fit(groups.collect(), HELD_OUT as usize)?)
}

pub fn ask_each_model(sweep: &Sweep, out: &Path) -> Result<()> {
    for run in sweep.arms(out)?.iter().flat_map(|arm| &arm.runs) {
        let mut settings = Overrides::from_toml(&run.config.to_toml())?;
        settings.insert("model", &*run.folder.join(MODEL_FOLDER).to_string_lossy())?;
        let job = Job::to_sample(&settings)?;
        let row = |question: &str| {
            Ok(Row { prompt: job.tokenizer.encode(&Prompt::Text(question.into()))?, ..Row::default() })
        };
        let rows = QUESTIONS.into_iter().map(row).collect::<Result<Vec<_>>>()?;
        let answers = QUESTIONS.into_iter().zip(Completions::new(&job, &rows, 1, 0.0, None)?);
        let answers = answers.map(|(question, samples)| Ok((question, job.tokenizer.decode(&samples?[0].tokens))));
        write_json(&run.folder.join(ANSWERS_FILE), &answers.collect::<Result<BTreeMap<_, _>>>()?)?;
    }
    Ok(())
}
