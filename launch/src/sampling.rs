//! Completes stored rows with the engine that training uses.

use std::collections::BTreeMap;

use anyhow::Result;
use stagger_common::messages::Effort;
use stagger_common::random::Stream;
use stagger_common::records::Role;
use stagger_common::{Config, Trajectory};
use stagger_model::{Decoder, Weights, runtime};
use stagger_rollout::{Engine, Limits, Nucleus, Request};
use stagger_task::data::Row;

use crate::failure::with_memory_advice;
use crate::job::Job;
use crate::tuning;

/// A CPU decodes no faster with more.
const CPU_LANES: usize = 64;

/// Each row's samples, in the order of the rows.
pub struct Completions {
    engine: Engine<usize>,
    finished: BTreeMap<usize, Vec<Trajectory>>,
    rows: std::ops::Range<usize>,
}

impl Completions {
    pub fn new(job: &Job, rows: &[Row], samples: usize, temperature: f64, nucleus: Option<Nucleus>) -> Result<Self> {
        let Job { config, source, tokenizer, compute } = job;
        let mut sized = Config { group_size: samples, prompts_per_step: rows.len(), rollouts: 1, ..config.clone() };
        sized.eval.samples = samples;
        sized.rollout.lanes = match config.rollout.lanes {
            0 if compute.device.is_cuda() => 0,
            0 => samples.max(CPU_LANES),
            lanes => samples.max(lanes),
        };
        let sized = tuning::tune_own(&sized, &source.files, *compute, Role::Rollout, 1)?.adopt(&sized);
        let limits = Limits { nucleus, ..Limits::new(&sized, &source.architecture, *compute) };
        let mut engine = advised(|| {
            let decoder = Decoder::with_kernels(&source.architecture, Weights::load(source, *compute)?, sized.kernels)?;
            Ok(Engine::new(decoder, tokenizer.stop_ids(), limits))
        })?;
        for (index, row) in rows.iter().enumerate() {
            let stream = Stream::new(config.seed).named("generate").branch(index as u64);
            engine.submit(index, Request { prompt: row.prompt.clone(), samples, temperature, stream });
        }
        Ok(Self { engine, finished: BTreeMap::new(), rows: 0..rows.len() })
    }

    pub fn effort(&mut self) -> Effort {
        self.engine.take_effort()
    }

    pub fn pauses(&self) -> u64 {
        self.engine.pauses()
    }
}

fn advised<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    runtime::guard(work).map_err(|error| with_memory_advice(error, None))
}

impl Iterator for Completions {
    type Item = Result<Vec<Trajectory>>;

    fn next(&mut self) -> Option<Self::Item> {
        let index = self.rows.next()?;
        while !self.finished.contains_key(&index) {
            match advised(|| self.engine.step()) {
                Ok(groups) => self.finished.extend(groups),
                Err(error) => return Some(Err(error)),
            }
        }
        self.finished.remove(&index).map(Ok)
    }
}
