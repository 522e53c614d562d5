//! Does for a study whatever takes a model or a run.

use std::path::{Path, PathBuf};

use anyhow::Result;
use stagger_common::config::Overrides;
use stagger_common::random::Seed;
use stagger_common::records::MODEL_FOLDER;
use stagger_lab::evaluation::TaskResult;
use stagger_lab::studies::{Evaluation, ModelInfo, Runner, ScoredText};
use stagger_model::load_rewards;
use stagger_task::Prompt;
use stagger_task::data::{Row, Use};

use crate::console::failure::Failure;
use crate::job::Job;
use crate::job::presets::is_tiny;
use crate::sampling::Completions;
use crate::sampling::evaluate::{Trial, sample_and_score};
use crate::sweep::{self, Options, Request};

pub struct Launcher<'a> {
    pub options: &'a Options,
    /// The study's folder.
    pub out: &'a Path,
}

impl Runner for Launcher<'_> {
    fn inspect(&self, settings: &Overrides) -> Result<ModelInfo> {
        let job = Job::to_sample(settings)?;
        Ok(ModelInfo { is_tiny: is_tiny(&job.source.architecture), config: job.config })
    }

    fn fine_tune(&self, settings: Overrides, folder: &Path) -> Result<PathBuf> {
        let rows = vec![sweep::Row { id: "base".into(), ..sweep::Row::default() }];
        let request = Request { rows, base: settings, command: "sft".into(), study: None };
        let mut model = PathBuf::new();
        let done = sweep::execute(Some(request), &self.options.preparing(folder.into()), |sweep, folder| {
            model = sweep.experiments[0].folder(folder).join(MODEL_FOLDER);
            Ok(())
        });
        done.map(|()| model).map_err(|error| match error.downcast_ref() {
            Some(Failure::Interrupted(_)) => Failure::resumable(self.out).into(),
            _ => error,
        })
    }

    fn sample(&self, settings: &Overrides, rows: u64, samples: usize) -> Result<Vec<Vec<ScoredText>>> {
        let job = Job::to_sample(settings)?;
        job.start_runtime();
        let all = job.reader(Use::Score).for_training()?.train;
        let rows = Vec::from_iter((0..rows).map(|at| all[Seed::new(0).walk(at, all.len() as u64) as usize].clone()));
        let completions = Completions::new(&job, &rows, samples, job.config.temperature, None)?;
        let groups = sample_and_score(&job, &rows, completions, &mut load_rewards(&job.config, job.compute)?)?;
        let texts = groups.iter().map(|group| {
            group
                .iter()
                .map(|sample| (job.tokenizer.decode(&sample.tokens), sample.reward.unwrap_or_default()))
                .collect()
        });
        Ok(texts.collect())
    }

    fn complete(&self, settings: &Overrides, texts: &[&str]) -> Result<Vec<String>> {
        let job = Job::to_sample(settings)?;
        let row =
            |text: &&str| Ok(Row { prompt: job.tokenizer.encode(&Prompt::Text((*text).into()))?, ..Row::default() });
        let rows = texts.iter().map(row).collect::<Result<Vec<_>>>()?;
        Completions::new(&job, &rows, 1, 0.0, None)?
            .map(|samples| Ok(job.tokenizer.decode(&samples?[0].tokens)))
            .collect()
    }

    fn evaluate(&self, evaluation: &Evaluation) -> Result<TaskResult> {
        let Evaluation { settings, base, on_task, held_out_only, most_rows } = evaluation;
        if *on_task {
            say!("evaluating {}", settings.resolve()?.model);
        }
        let mut trial = Trial::new(settings, *on_task, Some(base), *most_rows)?;
        if *held_out_only {
            trial.rows = trial.job.reader(Use::Score).for_training()?.held_out;
        }
        trial.job.start_runtime();
        Ok(trial.run(None)?.0)
    }
}
