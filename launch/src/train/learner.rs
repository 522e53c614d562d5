//! A learner from its start to its end. Every learner takes this path, whether `launch` starts it, a scheduler does, or
//! it shares its process with the rollout server.

use std::net::{IpAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use serde_json::json;
use stagger_common::TrajectoryGroup;
use stagger_common::config::Algo;
use stagger_common::records::Role;
use stagger_coordinator::{Base, Coordinator, Ending, RlOrchestrator, ServedModel, Service, SupervisedOrchestrator};
use stagger_learner::Trainer;
use stagger_learner::checkpoint::Checkpoint;
use stagger_model::{Destination, Mesh, Scorer, Source, Storage, runtime};
use stagger_proto::Access;
use stagger_rollout::{Origin, Server, Setup};
use stagger_task::Tokenizer;
use stagger_task::data::Data;
use tch::{Kind, Tensor};
use tracing::info;

use super::{branch, holders, prometheus, resume};
use crate::job::Job;
use crate::sizing::shapes;
use crate::sizing::tuning::{self, Tuning};

/// A reward model's offset is its mean score over at most this many rows.
const CENTRING_ROWS: usize = 256;

pub struct Learner<'a> {
    pub job: &'a Job,
    /// Its rank on this host, which offsets its Prometheus port.
    pub local_rank: usize,
    /// Its address among the learners.
    pub host: IpAddr,
    pub threads: usize,
    pub tuner: Tuner,
    pub out: &'a Path,
    pub checkpoint: Option<&'a Checkpoint>,
    pub interrupted: &'a Arc<AtomicBool>,
}

/// Who fits the kernels and the micro-batch to the device.
pub enum Tuner {
    /// The launcher has, knowing every role on it.
    Given(Tuning),
    /// The learner must, and shares it with this many processes, itself included.
    Measured { sharing: usize },
}

/// What only learner 0 has.
pub struct Head<'a> {
    pub data: Data,
    pub servers: Servers<'a>,
}

pub enum Servers<'a> {
    /// Opens the socket that the servers dial. It is called only once the model is loaded.
    Remote(Box<dyn FnOnce() -> Result<(TcpListener, Access)> + 'a>),
    /// Both roles take turns on this thread, so that each has all the cores and neither spins against the other.
    Local,
}

impl Learner<'_> {
    /// Rank 0, and no other, brings the `head`.
    pub fn run(&self, mut collective: Mesh, head: Option<Head>) -> Result<Ending> {
        let config = &self.job.config;
        prometheus::serve(
            &config.prometheus,
            &config.tls,
            "learner",
            collective.rank(),
            self.local_rank,
            Some(self.out),
        )?;
        runtime::start(self.threads, config.deterministic);
        let tuning = self.tune(&mut collective)?;
        let mut trainer = self.load(&tuning, collective)?;
        let mut centring = Vec::new();
        let mut _shelf_service = None;
        let ending = match head {
            None => {
                if !config.algo.is_supervised() {
                    trainer.first_versions(self.checkpoint)?;
                    _shelf_service = holders::accept(&mut trainer, config, self.host)?;
                }
                trainer.train(self.out, self.interrupted, None)?
            }
            Some(Head { mut data, servers }) => {
                data.shift = branch::shift(self.out)?;
                resume::check_data(self.job, &data, self.checkpoint)?;
                centring = centring_rows(&data);
                match servers {
                    _ if config.algo.is_supervised() => self.train_supervised(&mut trainer, data)?,
                    Servers::Remote(listen) => self.train_with_servers(&mut trainer, data, listen()?)?,
                    Servers::Local => self.train_alone(&mut trainer, data, &tuning)?,
                }
            }
        };
        if ending == Ending::Finished {
            export(self.job, &mut trainer, centring, Destination::run(self.out))?;
        }
        info!("{ending:?}");
        Ok(ending)
    }

    fn tune(&self, collective: &mut Mesh) -> Result<Tuning> {
        let Job { config, source, compute, .. } = self.job;
        let mut tuning = match self.tuner {
            Tuner::Given(tuning) => tuning,
            Tuner::Measured { sharing } => tuning::tune_own(config, &source.files, *compute, Role::Learner, sharing)?,
        };
        // If one rank must shard, all do. This also keeps any from loading its model until all have measured the free memory.
        tuning.sizes.shards_parameters = collective.max([tuning.sizes.shards_parameters.into()])? == [1.0];
        // NCCL allocates its buffers when it is first used. In a backward pass, there might be no room left for them.
        collective.sum_tensor(&Tensor::zeros([1], (Kind::Float, compute.device)))?;
        Ok(tuning)
    }

    fn load(&self, tuning: &Tuning, collective: Mesh) -> Result<Trainer> {
        let Job { config, source, compute, .. } = self.job;
        let _loading = stagger_common::activity::Activity::begin("loading the model");
        info!("{}", tuning::describe(Role::Learner, tuning));
        let tuned = tuning.adopt(config, compute.device)?;
        let mut trainer = Trainer::new(&tuned, source, *compute, collective)?;
        if let Some(checkpoint) = self.checkpoint {
            trainer.restore(checkpoint)?;
        }
        if compute.device.is_cuda() && matches!(self.tuner, Tuner::Measured { .. }) {
            // libtorch keeps what it once had. So a server that joins on this GPU does not count a pass's memory as free.
            let models = shapes::of_run(config, &source.architecture);
            let bytes = tuning.sizes.pass_gb(&tuned, &models, true) * 1e9;
            drop(Tensor::f_empty([bytes as i64], (Kind::Uint8, compute.device)));
        }
        info!("loaded {} in {} on {:?}", config.model, config.precision, compute.device);
        Ok(trainer)
    }

    fn coordinator(&self, trainer: &mut Trainer, data: Data) -> Result<Arc<Coordinator>> {
        let (latest, resumed) = trainer.first_versions(self.checkpoint)?.context("only learner 0 has the ledger")?;
        if !self.job.config.single_node {
            latest.keep();
        }
        Ok(Arc::new(Coordinator::new(&self.job.config, data, latest, resumed)))
    }

    fn train_with_servers(&self, trainer: &mut Trainer, data: Data, door: (TcpListener, Access)) -> Result<Ending> {
        let (Job { config, source, compute, .. }, (listener, access)) = (self.job, door);
        let coordinator = self.coordinator(trainer, data)?;
        let (terms, holders) = holders::invite(trainer, listener.local_addr()?.ip(), self.host)?;
        let base =
            StoredBase { source: source.clone(), kind: compute.with(config.rollout.precision.unquantized()).kind };
        let model = ServedModel {
            files: source.files.0.clone(),
            vocabulary: source.architecture.vocabulary as u32,
            fingerprint: source.fingerprint()?,
            frozen: (config.lora_rank > 0).then(|| Arc::new(base) as _),
            tower: Some(Arc::new(StoredTower(source.clone()))),
            epoch: terms.epoch,
            holders,
            holders_token: terms.token,
        };
        let access =
            access.with_large_reports(source.architecture.experts_per_token() > 0 || self.job.tokenizer.sees());
        let _service = Service::start(coordinator.clone(), model, listener, access)?;
        let tokenizer = Tokenizer::new(&source.files)?;
        let mut orchestrator = RlOrchestrator::new(coordinator.clone(), tokenizer, self.out, self.interrupted, None)?;
        trainer.train(self.out, self.interrupted, Some(&mut orchestrator)).inspect(|_| coordinator.see_off())
    }

    fn train_alone(&self, trainer: &mut Trainer, data: Data, tuning: &Tuning) -> Result<Ending> {
        let Job { config, source, compute, .. } = self.job;
        let coordinator = self.coordinator(trainer, data)?;
        info!("{}", tuning::describe(Role::Rollout, tuning));
        let mut setup = Setup { config: tuning.adopt(config, compute.device)?, compute: *compute, team: None };
        // A run that had other processes may still owe an evaluation of older weights.
        let needs_older = config.lora_rank == 0 && self.checkpoint.is_some_and(Checkpoint::has_older_versions);
        let is_shared = Storage::is_shared(&setup.config, *compute);
        if is_shared && needs_older && compute.device.is_cuda() {
            // The room for that second copy must come from the cache, which always holds one sequence.
            let copy_gb = Storage::PLAIN.bytes(&source.architecture, compute.kind) / 1e9;
            setup.config.rollout.cache_gb = (setup.config.cache_gb() - copy_gb).max(f64::EPSILON);
        }
        let origin = match is_shared && !needs_older {
            true => Origin::Lent(Box::new(trainer.policy.decoder.weights.lend())),
            false => Origin::Stored(source),
        };
        let mut server = Server::new(setup, &source.files, origin, 0)?;
        server.see_with(trainer.policy.decoder.weights.sight.clone());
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
        trainer.train(self.out, self.interrupted, Some(&mut orchestrator))
    }

    fn train_supervised(&self, trainer: &mut Trainer, data: Data) -> Result<Ending> {
        let mut orchestrator = SupervisedOrchestrator::new(&self.job.config, data, self.out, self.interrupted)?;
        trainer.train(self.out, self.interrupted, Some(&mut orchestrator))
    }
}

/// In the sampler's precision.
struct StoredBase {
    source: Source,
    kind: Kind,
}

impl Base for StoredBase {
    fn byte_len(&self) -> usize {
        self.source.architecture.parameters() as usize * self.kind.elt_size_in_bytes()
    }

    fn read(&self, take: &mut dyn FnMut(&[u8]) -> bool) -> Result<()> {
        runtime::guard(|| self.source.read_bytes(self.kind, take))
    }
}

struct StoredTower(Source);

impl Base for StoredTower {
    fn byte_len(&self) -> usize {
        4 * self.0.architecture.tower_parameters() as usize
    }

    fn read(&self, take: &mut dyn FnMut(&[u8]) -> bool) -> Result<()> {
        runtime::guard(|| self.0.read_tower(take))
    }
}

pub fn centring_rows(data: &Data) -> Vec<TrajectoryGroup> {
    let rows = data.train.iter().step_by(data.train.len().div_ceil(CENTRING_ROWS));
    rows.flat_map(|row| &row.groups).cloned().collect()
}

/// Every rank takes part. A reward model gets the offset that centres its scores on `centring`.
pub fn export(job: &Job, trainer: &mut Trainer, centring: Vec<TrajectoryGroup>, to: Destination) -> Result<()> {
    let Job { config, source, .. } = job;
    let mut source = source.clone();
    trainer.mesh.stay();
    if config.algo == Algo::RewardModel {
        source.files.amend(json!({Scorer::OFFSET: trainer.mean_score(centring)?}))?;
    }
    // Training is over, and a tensor that is being written takes the room of the moments.
    trainer.policy.optimizer.moments.clear();
    stagger_model::export(&source, &trainer.policy.decoder.weights, &mut trainer.mesh, to)?;
    trainer.mesh.part();
    Ok(())
}
