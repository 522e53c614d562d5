//! Completes stored rows with the engine that training uses.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use stagger_common::messages::Effort;
use stagger_common::random::Stream;
use stagger_common::records::Role;
use stagger_common::{Config, Trajectory};
use stagger_model::{Decoder, Reach, runtime};
use stagger_rollout::{Engine, Episodes, Limits, Nucleus, Request};
use stagger_task::data::Row;

use crate::failure::with_memory_advice;
use crate::job::Job;
use crate::tuning;

/// A CPU decodes no faster with more.
const CPU_LANES: usize = 64;

/// How long the engine waits for an episode's next turn before it looks for episodes that have ended.
const TURN_WAIT: Duration = Duration::from_millis(2);

/// An engine for `prompts` requests of `samples` each. `config` is the job's, or differs in its lengths.
pub fn engine<Id>(
    job: &Job,
    config: &Config,
    prompts: usize,
    samples: usize,
    nucleus: Option<Nucleus>,
) -> Result<Engine<Id>> {
    let Job { source, tokenizer, compute, .. } = job;
    let mut sized = Config { group_size: samples, prompts_per_step: prompts, rollouts: 1, ..config.clone() };
    sized.eval.samples = samples;
    sized.rollout.lanes = match config.rollout.lanes {
        0 if compute.device.is_cuda() => 0,
        0 => samples.max(CPU_LANES),
        lanes => samples.max(lanes),
    };
    let sized = tuning::tune_own(&sized, &source.files, *compute, Role::Rollout, 1)?.adopt(&sized, compute.device)?;
    let limits = Limits { nucleus, ..Limits::new(&sized, &source.architecture, *compute) };
    advised(|| {
        let decoder = Decoder::load(source, *compute, sized.kernels)?;
        Engine::new(decoder.reaching(Reach::of(&job.config)), tokenizer.stop_ids(), limits)
            .stopping_at(config, &source.files)
    })
}

/// Each row's samples, in the order of the rows.
pub struct Completions {
    engine: Engine<usize>,
    episodes: Option<Episodes<usize>>,
    most_in_flight: usize,
    /// The requests that have not started, each with its row's index and context.
    waiting: VecDeque<(usize, Request, String)>,
    finished: BTreeMap<usize, Vec<Trajectory>>,
    rows: std::ops::Range<usize>,
}

impl Completions {
    pub fn new(job: &Job, rows: &[Row], samples: usize, temperature: f64, nucleus: Option<Nucleus>) -> Result<Self> {
        let config = &job.config;
        let engine = engine(job, config, rows.len(), samples, nucleus)?;
        let episodes = || Episodes::new(config, job.new_tokenizer()?, job.source.architecture.context, &engine);
        let request = |(index, row): (usize, &Row)| {
            let stream = Stream::new(config.seed).named("generate").branch(index as u64);
            (index, Request { prompt: row.prompt.clone(), samples, temperature, stream }, row.context.clone())
        };
        Ok(Self {
            episodes: config.has_episodes().then(episodes).transpose()?,
            engine,
            most_in_flight: config.episodes.in_flight.max(samples),
            waiting: rows.iter().enumerate().map(request).collect(),
            finished: BTreeMap::new(),
            rows: 0..rows.len(),
        })
    }

    fn step(&mut self) -> Result<()> {
        let Self { engine, episodes, most_in_flight, waiting, finished, .. } = self;
        if let Some(episodes) = episodes {
            while waiting.front().is_some_and(|(_, next, _)| episodes.in_flight() + next.samples <= *most_in_flight) {
                let (index, request, row) = waiting.pop_front().expect("it was just seen");
                episodes.submit(index, &request, &row, None);
            }
            engine.take_turns(TURN_WAIT);
            finished.extend(episodes.collect());
        } else {
            waiting.drain(..).for_each(|(index, request, _)| engine.submit(index, request));
        }
        advised(|| engine.step()).map(|groups| finished.extend(groups))
    }

    pub fn effort(&mut self) -> Effort {
        self.engine.take_effort()
    }

    pub fn pauses(&self) -> u64 {
        self.engine.pauses()
    }
}

pub fn advised<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    runtime::guard(work).map_err(|error| with_memory_advice(error, None))
}

impl Iterator for Completions {
    type Item = Result<Vec<Trajectory>>;

    fn next(&mut self) -> Option<Self::Item> {
        let index = self.rows.next()?;
        while !self.finished.contains_key(&index) {
            if let Err(error) = self.step() {
                return Some(Err(error));
            }
        }
        self.finished.remove(&index).map(Ok)
    }
}

/// Adds an episode's messages to its line of output.
pub fn with_messages(mut record: Value, sample: &Trajectory) -> Value {
    if let Some(episode) = &sample.episode {
        record["messages"] = serde_json::from_str(&episode.messages).unwrap_or_default();
    }
    record
}
