//! `launch eval`: scores with intervals on several tasks, and what changed from a base.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use stagger_common::files::write_atomically;
use stagger_lab::evaluation::{Answers, Scores, TaskResult};
use stagger_lab::statistics::Estimate;
use stagger_rollout::Nucleus;

use crate::console::failure::preflight;
use crate::console::output;
use crate::console::settings::Settings;
use crate::job::presets::of_data;
use crate::sampling::evaluate::Trial;
use crate::sampling::with_messages;

#[derive(clap::Args)]
pub struct Arguments {
    /// Another task that the model was trained for, besides --data
    #[arg(long, value_name = "DATA")]
    on_task: Vec<String>,
    /// A task that it was not trained for, such as `subtraction` or `reversal`
    #[arg(long, value_name = "DATA")]
    off_task: Vec<String>,
    /// Also give the change in score from this model, and the KL to it
    #[arg(long, value_name = "MODEL")]
    base: Option<String>,
    /// Use only the first N rows of each task
    #[arg(long, value_name = "N")]
    rows: Option<std::num::NonZero<usize>>,
    /// Samples of each row, besides the greedy answer; --temperature 0 takes none [default: --group-size]
    #[arg(long, value_name = "N")]
    samples: Option<u32>,
    /// Sample from the likeliest tokens that hold this share of the mass
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// Sample from this many likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<std::num::NonZero<usize>>,
    /// Write every completion to this new JSONL file
    #[arg(long, value_name = "FILE")]
    completions: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// End when the program at the other end of standard input does.
    #[arg(long, hide = true)]
    tethered: bool,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { on_task, off_task, base, rows, samples, top_p, top_k, completions, json, settings, .. } = arguments;
    if arguments.tethered {
        crate::console::signals::stay_tethered(None)?;
    }
    let mut trials = preflight(|| {
        ensure!(top_p.is_none_or(|p| p > 0.0 && p <= 1.0), "`--top-p` must be above 0, and at most 1");
        if let Some(path) = completions {
            ensure!(!path.exists(), "{} exists; give `--completions` a new file", path.display());
            ensure!(
                std::path::absolute(path)?.parent().is_some_and(|folder| folder.is_dir()),
                "there is no folder for {}",
                path.display()
            );
        }
        let mut given = settings.overrides()?;
        samples.iter().try_for_each(|samples| given.insert("group_size", *samples))?;
        // Each task is put to the same model, though one of them may bring it.
        given.insert("model", of_data(&given)?.then(&given).resolve()?.model)?;
        let first = (given.contains("data") || on_task.is_empty()).then_some(given.resolve()?.data.to_string());
        let tasks =
            first.iter().chain(on_task).map(|task| (task, true)).chain(off_task.iter().map(|task| (task, false)));
        let trial = |(task, on_task): (&String, bool)| {
            given.insert("data", task.clone())?;
            Trial::new(&given, on_task, base.as_deref(), rows.map_or(usize::MAX, usize::from))
        };
        tasks.map(trial).collect::<Result<Vec<_>>>()
    })?;
    trials[0].job.start_runtime();
    let nucleus = Nucleus::of(top_k.map(usize::from), *top_p);
    let (mut results, mut lines) = (Vec::new(), String::new());
    for trial in &mut trials {
        say!("{}: {} rows", output::printable(trial.job.config.data.as_str()), trial.rows.len());
        let (result, answers) = trial.run(nucleus)?;
        results.push(result);
        if let Some(path) = completions {
            lines.extend(records(trial, &answers).map(|record| format!("{record}\n")));
            write_atomically(path, &lines)?;
        }
    }
    if *json {
        return output::line(json!({"model": trials[0].job.config.model, "base": base, "tasks": results}));
    }
    output::table(&results.iter().flat_map(rows_of).collect::<Vec<_>>())
}

fn records(Trial { job, rows, .. }: &Trial, answers: &Answers) -> impl Iterator<Item = Value> {
    let groups = [(true, &answers.greedy), (false, &answers.sampled)].into_iter();
    let groups =
        groups.flat_map(move |(greedy, groups)| rows.iter().zip(groups).map(move |(row, group)| (greedy, row, group)));
    groups.flat_map(move |(greedy, row, group)| {
        group.iter().map(move |sample| {
            let record = json!({
                "task": job.config.data, "row": row.line, "greedy": greedy, "completion": job.tokenizer.answer_of(sample),
                "completion_ids": sample.after_opening(), "answer": row.answer, "reward": sample.reward,
            });
            with_messages(record, sample)
        })
    })
}

fn rows_of(TaskResult { task, on_task, scores, base, change, kl, .. }: &TaskResult) -> Vec<Value> {
    const VALUE: &str = "value (95% interval)";
    let kind = if *on_task { "on-task" } else { "off-task" };
    let row = |measure: &str, figure: &dyn Fn(&Scores) -> Option<Estimate>, change: Option<Estimate>| {
        let [score, base, change] = [Some(figure(scores)?), base.as_ref().and_then(figure), change]
            .map(|found| found.map(|found| format!("{found:.3}")));
        Some(json!({"task": task, "kind": kind, "measure": measure, VALUE: score, "base": base, "change": change}))
    };
    let mut ks: Vec<&String> = scores.pass_at.keys().collect();
    ks.sort_by_key(|k| k.len());
    let passes = ks.into_iter().map(|k| row(&format!("pass@{k}"), &|scores| scores.pass_at.get(k).copied(), None));
    let kl = row("KL an answer", &|own| kl.filter(|_| std::ptr::eq(own, scores)), None);
    let greedy = row("greedy", &|scores| scores.greedy, change.as_ref().and_then(|change| change.greedy));
    let mean = row("mean", &|scores| scores.mean, change.as_ref().and_then(|change| change.mean));
    let unscored = (scores.unscored > 0 || base.as_ref().is_some_and(|base| base.unscored > 0)).then(|| {
        let base = base.as_ref().map(|base| base.unscored);
        json!({"task": task, "kind": kind, "measure": "unscored, and left out", VALUE: scores.unscored, "base": base, "change": null})
    });
    [greedy, mean].into_iter().chain(passes).chain([kl, unscored]).flatten().collect()
}
