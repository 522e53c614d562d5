//! What learner 0's training loop asks of whoever decides what it trains on.

use anyhow::Result;
use stagger_common::records::StepMetrics;
use stagger_common::{Batch, Snapshot, Version};

use crate::ResumeState;

/// Finds each batch, and takes in each step's result. Only learner 0 has one.
pub trait Orchestrator {
    /// What all learners are to do, now that their weights are at `version`.
    fn next_command(&mut self, version: Version) -> Result<Command>;

    fn finish_step(&mut self, batch: &Batch, result: StepResult) -> Result<()>;

    /// Its part of a checkpoint.
    fn resume_state(&mut self) -> Result<ResumeState>;

    /// Stored beside that, so that a resume can tell whether the data has changed.
    fn data_fingerprint(&self) -> u64;
}

pub enum Command {
    /// No batch yet. Saying so keeps the other learners' collectives from timing out.
    Wait,
    Train(Batch),
    End(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Finished,
    Interrupted,
}

pub struct StepResult {
    /// Those that only the learners' passes can give.
    pub metrics: StepMetrics,
    /// The new version. It may be a view of the learner's own tensors, which the next step changes.
    pub weights: Snapshot,
    /// When the batch brought held-out rows.
    pub held_out: Option<HeldOut>,
    /// For every trajectory of the batch: the mean over its trained tokens, unless it was masked.
    pub advantages: Vec<Option<f64>>,
    /// For every trajectory of the batch that has tokens, under `learner.log_tokens`.
    pub token_details: Vec<TokenDetails>,
}

/// A supervised model's figures on rows that it was not trained on.
#[derive(Clone, Copy)]
pub struct HeldOut {
    pub loss: f64,
    /// The chance that a sampled answer is exactly right, or the share of pairs in the right order.
    pub accuracy: f64,
}

/// What the learner found for each trained token of one trajectory.
#[derive(Clone)]
pub struct TokenDetails {
    /// Before this step.
    pub logprobs: Vec<f32>,
    /// Absent when the trajectory is masked.
    pub advantages: Option<Vec<f64>>,
}
