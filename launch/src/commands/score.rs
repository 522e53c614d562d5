//! `launch score`: the reward of each stored completion, exactly as training would give it.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::json;
use stagger_common::Trajectory;
use stagger_model::load_rewards;
use stagger_task::data::Use;
use stagger_task::{Case, Failures};

use crate::console::failure::preflight;
use crate::console::output;
use crate::console::settings::Settings;
use crate::job::Job;
use crate::sampling::{judging, with_messages};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print a line of JSON for each row: row, reward, scores, error and anything logged
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (job, rows, mut rewards, has_model) = preflight(|| {
        let mut given = arguments.settings.overrides()?;
        // The model decides only whether a question is a user's message, so a reward model decides for itself.
        if let (Some(model), false) = (given.resolve()?.reward.models().next(), given.contains("model")) {
            given.insert("model", model.as_str())?;
        }
        let job = Job::resolve(&given)?;
        job.start_runtime();
        let rows = job.reader(Use::Score).read_completed(&job.config.data)?;
        let rewards = load_rewards(&job.config, job.compute)?;
        Ok((job, rows, rewards, given.contains("model")))
    })?;
    let terms = &job.config.reward.terms;
    let lines = Vec::from_iter(rows.iter().map(|(row, _)| row.line));
    let cases = rows.into_iter().map(|(row, text)| {
        // The built-in tokenizer's ids would mislead a reward that counts tokens.
        let tokens = if has_model { job.tokenizer.encode_answer(&text)? } else { Vec::new() };
        Ok(Case {
            row: row.context,
            answer: row.answer,
            texts: vec![text],
            ids: vec![tokens.clone()],
            samples: vec![Trajectory::of_tokens(tokens)],
        })
    });
    let (mut lines, mut failures, mut table) = (lines.into_iter(), Failures::default(), Vec::new());
    judging::in_order(&mut rewards, cases, |samples| {
        let Trajectory { reward, scores, error, .. } = &samples[0];
        let named = terms.iter().map(|term| &term.name).zip(scores);
        let scores: BTreeMap<_, _> = named.filter(|(_, score)| score.is_some()).collect();
        let mut row = json!({"row": lines.next(), "reward": reward, "scores": scores, "error": error});
        if arguments.json {
            output::line(with_messages(row, &samples[0]))?;
        } else {
            row["scores"] = (terms.len() > 1).then(|| row["scores"].take()).into();
            table.push(row);
        }
        failures.observe(&samples, job.config.rewards.max_failures)
    })?;
    if !arguments.json {
        let rewards: Vec<f64> = table.iter().filter_map(|row| row["reward"].as_f64()).collect();
        output::table(&table)?;
        output::line(format!(
            "mean {:.4} over {} scored rows",
            rewards.iter().sum::<f64>() / rewards.len() as f64,
            rewards.len()
        ))?;
    }
    judging::report(&failures)
}
