//! The training loop, which every learner runs. Learner 0 also leads: it finds each batch and publishes each version.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use prost::Message;
use stagger_common::records::StepMetrics;
use stagger_common::{Config, Snapshot, Version, pulse};
use stagger_model::{Collective, Compute, Decoder, Source, Weights};
use stagger_proto::wire::Batch;

use crate::checkpoint::{self, Checkpoint};
use crate::{Leader, Policy, step};

/// This many steps in a row without an update stop the run.
const MAX_SKIPPED: u32 = 3;

/// What learner 0 tells all learners to do next.
pub(crate) enum Command {
    /// No batch yet. Saying so keeps the others' collectives from timing out.
    Wait,
    Train(Batch),
    End(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Finished,
    Interrupted,
}

pub struct Trainer {
    config: Config,
    pub policy: Policy,
    reference: Option<Decoder>,
    version: Version,
}

impl Trainer {
    pub fn new(config: &Config, source: &Source, compute: Compute, collective: Collective) -> Result<Self> {
        let reference = (config.kl_beta > 0.0).then(|| Weights::load(source, compute, 1)).transpose()?;
        Ok(Self {
            config: config.clone(),
            policy: Policy::load(config, source, compute, collective)?,
            reference: reference.map(|weights| Decoder::new(&source.architecture, weights)),
            version: Version(0),
        })
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new(self.version, self.policy.decoder.weights.to_bytes())
    }

    /// Takes up the state in a checkpoint, whatever the number of learners that saved it.
    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        checkpoint.restore(&mut self.policy)?;
        self.version = checkpoint.version();
        Ok(())
    }

    /// Trains until the run in `folder` is over or interrupted. Rank 0, and no other, brings the leader.
    pub fn run(&mut self, folder: &Path, mut leader: Option<&mut Leader>) -> Result<Ending> {
        let (every, mut saved, mut skipped) = (self.config.checkpoint_every, self.version, 0);
        loop {
            pulse::beat();
            let command = leader.as_mut().map_or(Ok(Command::Wait), |leader| leader.next())?;
            let (ending, save) = match self.share(command)? {
                Command::Wait => continue,
                Command::Train(batch) => {
                    let metrics = self.step(&batch)?;
                    skipped = if metrics.grad_norm.is_some() { 0 } else { skipped + 1 };
                    if let Some(leader) = &mut leader {
                        leader.publish(self.snapshot(), &batch, metrics)?;
                    }
                    ensure!(
                        skipped < MAX_SKIPPED,
                        "the gradient was not finite in {skipped} steps in a row; lower `lr`"
                    );
                    // The last step's checkpoint waits for the last evaluation.
                    (None, every > 0 && self.version.0.is_multiple_of(every) && self.version.0 < self.config.steps)
                }
                Command::End(ending) => (Some(ending), every > 0 || ending == Ending::Interrupted),
            };
            if save && saved != self.version {
                let lead = leader.as_mut().map(|leader| leader.standing()).transpose()?;
                checkpoint::save(folder, self.version, &mut self.policy, lead, self.config.learner.keep_checkpoints)?;
                saved = self.version;
            }
            if let Some(ending) = ending {
                self.policy.collective.part();
                return Ok(ending);
            }
        }
    }

    /// Trains on one batch, which every rank must be given.
    pub fn step(&mut self, batch: &Batch) -> Result<StepMetrics> {
        let metrics = step::train(&mut self.policy, self.reference.as_ref(), &self.config, self.version.0, batch)?;
        self.version.0 += 1;
        Ok(metrics)
    }

    /// Rank 0's command, on every rank.
    fn share(&mut self, command: Command) -> Result<Command> {
        let bytes = match command {
            Command::Wait => vec![0],
            Command::End(Ending::Finished) => vec![1],
            Command::End(Ending::Interrupted) => vec![2],
            Command::Train(batch) => [vec![3], batch.encode_to_vec()].concat(),
        };
        Ok(match &self.policy.collective.broadcast(bytes)?[..] {
            [0] => Command::Wait,
            [1] => Command::End(Ending::Finished),
            [2] => Command::End(Ending::Interrupted),
            [3, batch @ ..] => Command::Train(Batch::decode(batch)?),
            _ => bail!("learner 0 sent an unknown command"),
        })
    }
}
