//! Completes stored rows with the engine that training uses.

use std::collections::BTreeMap;

use anyhow::Result;
use stagger_common::messages::Effort;
use stagger_common::random::Stream;
use stagger_common::{Config, Sample};
use stagger_learner::data::Row;
use stagger_model::{Decoder, Weights};
use stagger_rollout::{Engine, Limits, Nucleus, Request};

use crate::job::Job;

/// Each row's samples, in the order of the rows.
pub struct Completions {
    engine: Engine<usize>,
    finished: BTreeMap<usize, Vec<Sample>>,
    rows: std::ops::Range<usize>,
}

impl Completions {
    pub fn new(job: &Job, rows: &[Row], samples: usize, temperature: f64, nucleus: Option<Nucleus>) -> Result<Self> {
        let Job { config, source, tokenizer, compute } = job;
        let mut sized = Config { group_size: samples, ..config.clone() };
        sized.rollout.lanes = samples.max(if config.rollout.lanes == 0 { 64 } else { config.rollout.lanes });
        let limits = Limits { nucleus, ..Limits::new(&sized, &source.architecture, *compute) };
        let mut engine = Engine::new(
            Decoder::new(&source.architecture, Weights::load(source, *compute)?),
            tokenizer.stop_ids(),
            limits,
        );
        for (index, row) in rows.iter().enumerate() {
            let stream = Stream::new(config.seed).named("generate").branch(index as u64);
            engine.submit(index, Request { prompt: row.prompt.clone(), samples, temperature, stream });
        }
        Ok(Self { engine, finished: BTreeMap::new(), rows: 0..rows.len() })
    }

    pub fn effort(&mut self) -> Effort {
        self.engine.take_effort()
    }
}

impl Iterator for Completions {
    type Item = Result<Vec<Sample>>;

    fn next(&mut self) -> Option<Self::Item> {
        let index = self.rows.next()?;
        while !self.finished.contains_key(&index) {
            match self.engine.step() {
                Ok(groups) => self.finished.extend(groups),
                Err(error) => return Some(Err(error)),
            }
        }
        self.finished.remove(&index).map(Ok)
    }
}
