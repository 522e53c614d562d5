//! Orchestrates a supervised run: chooses each step's rows, and keeps the records.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use stagger_common::records::{Record, StepMetrics};
use stagger_common::{Batch, Config, Version};
use stagger_task::data::Data;

use crate::dashboard::Dashboard;
use crate::ledger::Position;
use crate::{Command, Ending, Orchestrator, ResumeState, Standings, StepResult};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SupervisedMetrics {
    pub step: u64,
    pub time_s: f64,
    /// Null in the file when it is not finite.
    pub loss: Option<f64>,
    pub grad_norm: Option<f64>,
    pub lr: f64,
    pub held_out_loss: Option<f64>,
    pub accuracy: Option<f64>,
}

impl Record for SupervisedMetrics {
    const FILE: &str = StepMetrics::FILE;
}

pub struct SupervisedOrchestrator<'a> {
    config: &'a Config,
    data: Data,
    fingerprint: u64,
    folder: PathBuf,
    dashboard: Dashboard,
    interrupted: &'a AtomicBool,
    last: SupervisedMetrics,
    standings: Standings,
    /// When the step in training began.
    began: Instant,
}

impl<'a> SupervisedOrchestrator<'a> {
    /// Goes on after the last step in the folder's records.
    pub fn new(config: &'a Config, data: Data, folder: &Path, interrupted: &'a AtomicBool) -> Result<Self> {
        let last = SupervisedMetrics::read_all(folder)?.pop().unwrap_or_default();
        let dashboard = Dashboard::new::<SupervisedMetrics>(folder, last.time_s)?;
        Ok(Self {
            config,
            fingerprint: data.fingerprint(),
            data,
            dashboard,
            folder: folder.to_owned(),
            interrupted,
            last,
            standings: Standings::read(folder, config)?,
            began: Instant::now(),
        })
    }
}

impl Orchestrator for SupervisedOrchestrator<'_> {
    fn next_command(&mut self, version: Version) -> Result<Command> {
        let (Config { steps, sft, prompts_per_step, seed, .. }, step) = (self.config, version.0 + 1);
        let is_accurate = sft.target_accuracy > 0.0 && self.last.accuracy >= Some(sft.target_accuracy);
        if step > *steps || is_accurate || self.standings.has_stalled(self.config) {
            return Ok(Command::End(Ending::Finished));
        } else if self.interrupted.load(Ordering::Relaxed) {
            return Ok(Command::End(Ending::Interrupted));
        }
        let due = self.config.evaluates(step);
        Ok(Command::Train(Batch {
            supervised: self.data.supervised_batch(version, *prompts_per_step, *seed),
            evaluation: self.data.held_out.iter().filter(|_| due).flat_map(|row| row.groups.clone()).collect(),
            ..Batch::default()
        }))
    }

    fn finish_step(&mut self, _: &Batch, StepResult { metrics, held_out, .. }: StepResult) -> Result<()> {
        let StepMetrics { step, loss, grad_norm, lr, .. } = metrics;
        let time_s = self.last.time_s + std::mem::replace(&mut self.began, Instant::now()).elapsed().as_secs_f64();
        let held_out_loss = held_out.map(|figures| figures.loss);
        let accuracy = held_out.map(|figures| figures.accuracy);
        self.last = SupervisedMetrics { step, time_s, loss, grad_norm, lr, held_out_loss, accuracy };
        self.standings.0.extend(held_out_loss.filter(|loss| loss.is_finite()).map(|loss| (step, -loss)));
        self.dashboard.show("train", &self.last)?;
        SupervisedMetrics::append(&self.folder, std::slice::from_ref(&self.last))
    }

    fn resume_state(&mut self) -> Result<ResumeState> {
        let position = Position::after(Version(self.last.step));
        Ok(ResumeState { position, time_s: self.last.time_s, served: BTreeMap::new() })
    }

    fn data_fingerprint(&self) -> u64 {
        self.fingerprint
    }
}
