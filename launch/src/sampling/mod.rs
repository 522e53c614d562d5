//! Samples stored rows, and sizes an engine for a command, in the way that training does.

pub mod evaluate;
pub mod judging;
pub mod team;

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::Value;
use stagger_common::activity::Activity;
use stagger_common::config::Demand;
use stagger_common::random::Seed;
use stagger_common::records::Role;
use stagger_common::tools::ToolCounts;
use stagger_common::{ToolUse, Trajectory};
use stagger_model::{Reach, runtime};
use stagger_rollout::{Engine, Nucleus, Request, Rollouts};
use stagger_task::data::Row;
use tch::Cuda;

use crate::console::failure::{preflight, with_memory_advice};
use crate::console::output::printable;
use crate::job::{Job, placement};
use crate::sizing::{ranks, tuning};

/// A CPU decodes no faster with more.
const CPU_LANES: usize = 64;

/// What so many `prompts` ask of an engine, with `samples` of each.
pub fn demand(job: &Job, prompts: usize, samples: usize) -> Demand {
    let useful_lanes = if job.compute.device.is_cuda() { 2 * prompts * samples } else { CPU_LANES };
    Demand { useful_lanes, ..job.config.demand_of_groups(samples, samples) }
}

pub fn engine(job: &Job, demand: Demand) -> Result<Engine> {
    engine_reaching(job, demand, Reach::of(&job.config))
}

pub fn engine_reaching(job: &Job, demand: Demand, reach: Reach) -> Result<Engine> {
    let Job { config, source, compute, .. } = job;
    let config = &ranks::settled(config, demand, &source.architecture, compute.device, Cuda::device_count() as usize);
    preflight(|| ranks::check_precision(config, compute.device))?;
    if config.threads == 0 {
        runtime::start((job.threads() / config.gpus_per_rollout).max(1), config.deterministic);
    }
    let devices = placement::devices(compute.device, 0, config.gpus_per_rollout);
    let tuning = tuning::tune(config, demand, &source.files, *compute, &[(Role::Rollout, devices.clone())])?[0];
    advised(|| team::start(config, &devices, tuning, None)?.engine(source, demand, reach))
}

/// Each row's samples, in the order of the rows.
pub struct Completions<'a> {
    pub rollouts: Rollouts<usize>,
    rows: &'a [Row],
    samples: usize,
    seed: Seed,
    /// How many of the rows have started, and how many have been given out.
    started: usize,
    given: usize,
    finished: BTreeMap<usize, Vec<Trajectory>>,
    /// Each tool's calls, until all rows have been given out.
    tool_uses: Vec<ToolUse>,
    activity: Activity,
}

impl<'a> Completions<'a> {
    pub fn new(job: &Job, rows: &'a [Row], samples: usize, temperature: f64, nucleus: Option<Nucleus>) -> Result<Self> {
        let activity = Activity::begin("loading the model");
        let engine = engine(job, demand(job, rows.len(), samples))?;
        let mut rollouts = Rollouts::new(&job.config, &job.source.files, engine)?;
        rollouts.sampling.temperature = temperature;
        rollouts.sampling.nucleus = nucleus.or(rollouts.sampling.nucleus);
        let seed = Seed::new(job.config.seed).named("generate");
        Ok(Self {
            rollouts,
            rows,
            samples,
            seed,
            started: 0,
            given: 0,
            finished: BTreeMap::new(),
            tool_uses: Vec::new(),
            activity,
        })
    }

    fn watch_tools(&mut self, samples: &[Trajectory]) {
        let episodes = samples.iter().flat_map(|sample| &sample.episode);
        self.tool_uses.extend(episodes.flat_map(|episode| episode.tool_uses.clone()));
        if self.given == self.rows.len() {
            let tools = ToolCounts::of_uses(self.tool_uses.iter());
            for warning in tools.iter().filter_map(|(name, counts)| counts.warning(name)) {
                say!("warning: {}", printable(&warning));
            }
        }
    }

    fn step(&mut self) -> Result<()> {
        while let Some(row) = self.rows.get(self.started).filter(|_| self.rollouts.room() >= self.samples) {
            let seed = self.seed.branch(self.started as u64);
            let request = Request::new(row.prompt.clone(), self.samples, self.rollouts.sampling.clone(), seed);
            self.rollouts.submit(self.started, Request { images: row.images.clone(), ..request }, &row.context);
            self.started += 1;
        }
        self.activity.set(format!(
            "sampling: {} of {} rows are done",
            self.given + self.finished.len(),
            self.rows.len()
        ));
        advised(|| self.rollouts.step()).map(|groups| self.finished.extend(groups))
    }
}

impl Iterator for Completions<'_> {
    type Item = Result<Vec<Trajectory>>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.given < self.rows.len() {
            if let Some(samples) = self.finished.remove(&self.given) {
                self.given += 1;
                self.watch_tools(&samples);
                return Some(Ok(samples));
            } else if let Err(error) = self.step() {
                return Some(Err(error));
            }
        }
        None
    }
}

pub fn advised<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    runtime::guard(work).map_err(|error| with_memory_advice(error, None))
}

/// Adds an episode's messages, whatever was logged, and any error to a sample's line of output.
pub fn with_messages(mut record: Value, sample: &Trajectory) -> Value {
    if let Some(episode) = &sample.episode {
        record["messages"] = serde_json::from_str(&episode.messages).unwrap_or_default();
    }
    if let Some(error) = &sample.error {
        record["error"] = error.as_str().into();
    }
    if !sample.logged.is_empty() {
        record["logged"] = Value::from_iter(sample.logged_values());
    }
    record
}
