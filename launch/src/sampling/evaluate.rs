//! Measures a model on one task, and against a base.

use anyhow::{Result, ensure};
use stagger_common::config::Overrides;
use stagger_common::{Config, Trajectory, TrajectoryGroup};
use stagger_lab::evaluation::{Answers, TaskResult};
use stagger_lab::statistics::Estimate;
use stagger_model::{Decoder, Packed, Reach, SharedPrompt, load_rewards};
use stagger_rollout::Nucleus;
use stagger_task::data::{Row, Use};
use stagger_task::{Case, Failures, Rewards};

use super::{Completions, judging};
use crate::job::{Job, warn_of_rows};

/// One task, checked and ready. It takes `group_size` samples of each row, at `temperature`.
pub struct Trial {
    pub job: Job,
    pub rows: Vec<Row>,
    on_task: bool,
    base: Option<Job>,
    rewards: Rewards<usize>,
}

impl Trial {
    pub fn new(given: &Overrides, on_task: bool, base: Option<&str>, most_rows: usize) -> Result<Self> {
        let job = Job::to_sample(given)?;
        let (mut rows, skipped) = job.reader(Use::Score).for_testing(&job.config.data)?;
        warn_of_rows(skipped, &rows);
        rows.truncate(most_rows);
        job.check_programs()?;
        let base = base.map(|base| {
            let mut given = job.config.to_overrides();
            given.insert("model", base)?;
            let other = Job::to_sample(&given)?;
            ensure!(job.shares_tokens_with(&other.source)?, "`{base}` has another tokenizer; evaluate it on its own");
            Ok(other)
        });
        Ok(Self { base: base.transpose()?, rewards: load_rewards(&job.config, job.compute)?, job, rows, on_task })
    }

    /// The figures, and the model's own completions.
    pub fn run(&mut self, nucleus: Option<Nucleus>) -> Result<(TaskResult, Answers)> {
        let Self { job, rows, on_task, base, rewards } = self;
        let answers = answer(job, rows, rewards, nucleus)?;
        let theirs = base.as_ref().map(|base| answer(base, rows, rewards, nucleus)).transpose()?;
        let result = TaskResult {
            task: job.config.data.to_string(),
            on_task: *on_task,
            rows: rows.len(),
            scores: answers.scores(),
            base: theirs.as_ref().map(Answers::scores),
            change: theirs.map(|theirs| answers.change_from(&theirs)),
            kl: base.as_ref().map(|base| divergence([job, base], rows, answers.drawn())).transpose()?.flatten(),
        };
        Ok((result, answers))
    }
}

fn answer(job: &Job, rows: &[Row], rewards: &mut Rewards<usize>, nucleus: Option<Nucleus>) -> Result<Answers> {
    let Config { group_size, temperature, .. } = job.config;
    let greedy = sample_and_score(job, rows, Completions::new(job, rows, 1, 0.0, None)?, rewards)?;
    let mut sample =
        || sample_and_score(job, rows, Completions::new(job, rows, group_size, temperature, nucleus)?, rewards);
    Ok(Answers { greedy, sampled: if temperature > 0.0 { sample()? } else { Vec::new() } })
}

pub fn sample_and_score(
    job: &Job,
    rows: &[Row],
    completions: Completions,
    rewards: &mut Rewards<usize>,
) -> Result<Vec<Vec<Trajectory>>> {
    completions.rollouts.keep_for(rewards);
    let case = |row: &Row, samples| Case::of_samples(row.context.clone(), row.answer.clone(), samples, &job.tokenizer);
    let cases = rows.iter().zip(completions).map(|(row, samples)| Ok(case(row, samples?)));
    let mut groups = Vec::new();
    let mut failures = Failures::default();
    judging::in_order(rewards, cases, |samples| {
        failures.observe(&samples, job.config.rewards.max_failures)?;
        groups.push(samples);
        Ok(())
    })?;
    judging::report(&failures).map(|()| groups)
}

/// At each token of the model's own answers, the exact KL over the vocabulary at temperature 1; summed by answer.
fn divergence(jobs: [&Job; 2], rows: &[Row], groups: &[Vec<Trajectory>]) -> Result<Option<Estimate>> {
    let [ours, theirs] = jobs.map(|Job { config, source, compute, .. }| {
        Decoder::load(source, *compute, stagger_common::config::Kernels::Auto)
            .map(|decoder| decoder.reaching(Reach::of(config)))
    });
    let ours = ours?;
    let theirs = theirs?;
    let of_row = |(row, group): (&Row, &Vec<Trajectory>)| {
        let sampled = group.iter().filter(|sample| !sample.tokens.is_empty()).cloned().collect();
        let TrajectoryGroup { prompt, samples: group, images, .. } =
            TrajectoryGroup::of_samples(&row.prompt, &row.images, sampled);
        if group.is_empty() {
            return None;
        }
        let shared = SharedPrompt { prompt: &prompt, images: &images, trajectories: group.iter().collect() };
        let packed = Packed::of(&[shared], ours.compute().device);
        Some(ours.divergence(&theirs, &packed).sum(tch::Kind::Double).double_value(&[]) / group.len() as f64)
    };
    Ok(Estimate::of(&rows.iter().zip(groups).filter_map(of_row).collect::<Vec<_>>()))
}
