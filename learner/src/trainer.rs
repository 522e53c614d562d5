//! The training loop, which every learner runs. Learner 0 also leads: it finds each batch and publishes each version.

use anyhow::{Result, bail};
use prost::Message;
use stagger_common::records::StepMetrics;
use stagger_common::{Config, Snapshot, Version};
use stagger_model::{Collective, Compute, Decoder, Source, Weights};
use stagger_proto::wire::Batch;

use crate::{Leader, Policy, step};

/// What learner 0 tells all learners to do next.
pub(crate) enum Command {
    /// No batch yet. Saying so keeps the others' collectives from timing out.
    Wait,
    Train(Batch),
    Stop,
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

    /// Trains until the run is over. Rank 0, and no other, brings the leader.
    pub fn run(&mut self, mut leader: Option<&mut Leader>) -> Result<()> {
        loop {
            let command = leader.as_mut().map_or(Ok(Command::Wait), |leader| leader.next())?;
            match self.share(command)? {
                Command::Wait => {}
                Command::Train(batch) => {
                    let metrics = self.step(&batch)?;
                    if let Some(leader) = &mut leader {
                        leader.publish(self.snapshot(), &batch, metrics)?;
                    }
                }
                Command::Stop => return Ok(()),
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
            Command::Stop => vec![1],
            Command::Train(batch) => [vec![2], batch.encode_to_vec()].concat(),
        };
        Ok(match &self.policy.collective.broadcast(bytes)?[..] {
            [0] => Command::Wait,
            [1] => Command::Stop,
            [2, batch @ ..] => Command::Train(Batch::decode(batch)?),
            _ => bail!("learner 0 sent an unknown command"),
        })
    }
}
