//! A learner from its start to its end. Every learner takes this path, whether `launch` starts it, a scheduler does, or
//! it shares its process with the rollout server.

use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use serde_json::json;
use stagger_common::config::Algo;
use stagger_common::records::Role;
use stagger_coordinator::{Coordinator, Ending, RlOrchestrator, ServedModel, Service, SupervisedOrchestrator};
use stagger_learner::Trainer;
use stagger_learner::checkpoint::Checkpoint;
use stagger_model::{Collective, ModelFiles, Scorer, export_over, runtime};
use stagger_proto::Access;
use stagger_rollout::Server;
use stagger_task::Tokenizer;
use stagger_task::data::Data;
use tch::{Kind, Tensor};
use tracing::info;

use super::resume;
use crate::job::Job;
use crate::prometheus;
use crate::tuning::{self, Tuning};

/// A reward model's offset is its mean score over at most this many rows.
const CENTRING_ROWS: usize = 256;

pub struct Learner<'a> {
    pub job: &'a Job,
    /// Its rank on this host, which offsets its Prometheus port.
    pub local_rank: usize,
    pub threads: usize,
    pub sizes: Sizes,
    pub out: &'a Path,
    pub checkpoint: Option<&'a Checkpoint>,
    pub interrupted: &'a AtomicBool,
}

/// Who fits the kernels and the micro-batch to the device.
pub enum Sizes {
    /// The launcher has, knowing every role on it.
    Given(Tuning),
    /// The learner must, and shares it with this many processes, itself included.
    Measured { sharing: usize },
}

/// What only learner 0 has.
pub struct Head<'a> {
    pub data: Data,
    pub rollouts: Rollouts<'a>,
}

pub enum Rollouts<'a> {
    /// Opens the socket that the servers dial. It is called only once the model is loaded.
    Remote(Box<dyn FnOnce() -> Result<(TcpListener, Access)> + 'a>),
    /// Both roles take turns on this thread, so that each has all the cores and neither spins against the other.
    Local,
}

impl Learner<'_> {
    /// Rank 0, and no other, brings the `head`.
    pub fn run(&self, mut collective: Collective, head: Option<Head>) -> Result<Ending> {
        let config = &self.job.config;
        prometheus::serve(config, "learner", collective.rank(), self.local_rank, Some(self.out))?;
        runtime::start(self.threads, config.deterministic);
        let tuning = self.tune(&mut collective)?;
        let mut trainer = self.load(&tuning, collective)?;
        let Some(Head { data, rollouts }) = head else { return trainer.train(self.out, None) };
        resume::check_data(self.job, &data, self.checkpoint)?;
        let mut files = self.job.source.files.clone();
        let ending = match rollouts {
            _ if config.algo.is_supervised() => self.train_supervised(&mut trainer, data, &mut files)?,
            Rollouts::Remote(listen) => self.train_with_servers(&mut trainer, data, listen()?)?,
            Rollouts::Local => self.train_alone(&mut trainer, data, &tuning)?,
        };
        if ending == Ending::Finished {
            export_over(Some(&self.job.source), &files, &trainer.policy.decoder.weights, &config.model, self.out)?;
        }
        info!("{ending:?}");
        Ok(ending)
    }

    fn tune(&self, collective: &mut Collective) -> Result<Tuning> {
        let Job { config, source, compute, .. } = self.job;
        match self.sizes {
            Sizes::Given(tuning) => Ok(tuning),
            Sizes::Measured { sharing } => {
                let tuning = tuning::tune_own(config, &source.files, *compute, Role::Learner, sharing)?;
                // No rank loads its model until all have measured the free memory.
                collective.sum([0.0]).map(|_| tuning)
            }
        }
    }

    fn load(&self, tuning: &Tuning, collective: Collective) -> Result<Trainer> {
        let Job { config, source, compute, .. } = self.job;
        info!("{}", tuning::describe(Role::Learner, tuning));
        let mut trainer = Trainer::new(&tuning.adopt(config), source, *compute, collective)?;
        if let Some(checkpoint) = self.checkpoint {
            trainer.restore(checkpoint)?;
        }
        if compute.device.is_cuda() && matches!(self.sizes, Sizes::Measured { .. }) {
            // libtorch keeps what it once had. So a server that joins on this GPU does not count a pass's memory as free.
            let bytes = tuning.sizes.pass_gb(config, &source.architecture, true) * 1e9;
            drop(Tensor::f_empty([bytes as i64], (Kind::Uint8, compute.device)));
        }
        info!("loaded {} in {} on {:?}", config.model, config.precision, compute.device);
        Ok(trainer)
    }

    fn coordinator(&self, trainer: &Trainer, data: Data) -> Result<Arc<Coordinator>> {
        let resumed = self.checkpoint.map(Checkpoint::resume_state).transpose()?;
        let latest = if self.job.config.single_node { trainer.snapshot_in_place() } else { trainer.start_snapshot() };
        Ok(Arc::new(Coordinator::new(&self.job.config, data, latest, resumed)))
    }

    fn train_with_servers(&self, trainer: &mut Trainer, data: Data, door: (TcpListener, Access)) -> Result<Ending> {
        let (listener, access) = door;
        let (source, coordinator) = (&self.job.source, self.coordinator(trainer, data)?);
        let model = ServedModel {
            files: source.files.0.clone(),
            vocabulary: source.architecture.vocabulary as u32,
            fingerprint: source.fingerprint()?,
            frozen: trainer.frozen(),
        };
        let _service = Service::start(coordinator.clone(), model, listener, access)?;
        let tokenizer = Tokenizer::new(&source.files)?;
        let mut orchestrator = RlOrchestrator::new(coordinator.clone(), tokenizer, self.out, self.interrupted, None)?;
        trainer.train(self.out, Some(&mut orchestrator)).inspect(|_| coordinator.see_off())
    }

    fn train_alone(&self, trainer: &mut Trainer, data: Data, tuning: &Tuning) -> Result<Ending> {
        let Job { config, source, compute, .. } = self.job;
        let coordinator = self.coordinator(trainer, data)?;
        let base = |_| trainer.frozen_in_place().context("the learner has no frozen weights");
        info!("{}", tuning::describe(Role::Rollout, tuning));
        let mut server = Server::new(&tuning.adopt(config), &source.files, *compute, 0, base)?;
        let (id, mut orders) = coordinator.join();
        let turn = Box::new(|| {
            while let Ok(order) = orders.try_recv() {
                server.receive(order);
            }
            server.turn()?.into_iter().try_for_each(|report| Ok(coordinator.report(id, report)?))
        });
        let tokenizer = Tokenizer::new(&source.files)?;
        let mut orchestrator =
            RlOrchestrator::new(coordinator.clone(), tokenizer, self.out, self.interrupted, Some(turn))?;
        trainer.train(self.out, Some(&mut orchestrator))
    }

    /// A reward model's `files` get the offset that centres its scores.
    fn train_supervised(&self, trainer: &mut Trainer, data: Data, files: &mut ModelFiles) -> Result<Ending> {
        let config = &self.job.config;
        let rows = data.train.iter().step_by(data.train.len().div_ceil(CENTRING_ROWS));
        let texts: Vec<Vec<u32>> = rows.flat_map(|row| &row.groups).flat_map(|group| group.whole_texts()).collect();
        let mut orchestrator = SupervisedOrchestrator::new(config, data, self.out, self.interrupted)?;
        let ending = trainer.train(self.out, Some(&mut orchestrator))?;
        if ending == Ending::Finished && config.algo == Algo::RewardModel {
            let scores = trainer.policy.decoder.scores(texts.iter().map(Vec::as_slice));
            files.amend(json!({Scorer::OFFSET: scores.iter().sum::<f64>() / scores.len() as f64}))?;
        }
        Ok(ending)
    }
}
