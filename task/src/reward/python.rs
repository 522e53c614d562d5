//! A user's Python function, in worker processes that are replaced when they hang or die.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use stagger_common::config::PythonItem;
use stagger_common::{Config, Trajectory};

use super::{Case, Pool, Score, Verdict};
use crate::python::{REWARDS, START_UP, Worker, source_of};

pub fn pool(
    config: &Config,
    PythonItem { file, name }: &PythonItem,
    verdicts: &Sender<Verdict>,
) -> Result<(Pool, Loaded)> {
    let source = source_of(file)?;
    let start = Start {
        python: config.rewards.python.clone(),
        request: json!({"path": file, "function": name, "source": source, "has_environments": !config.env.classes.is_empty()}),
        timeout: Duration::from_secs_f64(config.rewards.timeout_s),
    };
    let ((first, loaded), steps) = (start.worker()?, config.steps);
    let scorer = |mut worker: Option<Worker>| {
        let start = start.clone();
        move |case: &Case, samples: Range<usize>| {
            let own = worker
                .take()
                .filter(Worker::takes_work)
                .map_or_else(|| start.worker().map(|(worker, _)| worker), Ok)?;
            let own_samples = &case.samples[samples.clone()];
            let call = json!({
                "row": case.row, "answer": case.answer, "texts": &case.texts[samples.clone()], "steps": steps,
                "ids": &case.ids[samples],
                "episodes": own_samples.iter().filter_map(episode_of).collect::<Vec<_>>(),
                "step": own_samples[0].versions.last().copied().unwrap_or_default(),
            });
            let reply = own.ask_within::<Vec<Score>>(call, start.timeout);
            worker = own.takes_work().then_some(own);
            reply
        }
    };
    let workers = [Some(first)].into_iter().chain(std::iter::repeat_with(|| None)).take(config.rewards.python_workers);
    Ok((Pool::new(workers.map(scorer), loaded.takes_groups, verdicts), loaded))
}

fn episode_of(sample: &Trajectory) -> Option<Value> {
    let own = sample.episode.as_ref()?;
    Some(json!({"prompt": own.prompt, "messages": own.messages, "turns": own.turns, "environment": own.environment}))
}

/// How each worker of one reward starts.
#[derive(Clone)]
struct Start {
    python: String,
    request: Value,
    timeout: Duration,
}

#[derive(Deserialize)]
pub struct Loaded {
    takes_groups: bool,
    /// Its own, and the neighbours that it imported.
    pub files: Vec<PathBuf>,
    /// The names by which it may read an environment, unless it cannot be given one.
    pub attributes: Option<Vec<String>>,
}

impl Start {
    fn worker(&self) -> Result<(Worker, Loaded)> {
        let worker = Worker::start(&self.python, &REWARDS)?;
        let loaded = worker.ask_within(self.request.clone(), self.timeout.max(START_UP))?;
        Ok((worker, loaded))
    }
}
