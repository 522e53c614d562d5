//! The training loop, which every learner runs. Learner 0 also has the orchestrator, which finds each batch.

use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use stagger_common::Batch;
use stagger_common::config::Algo;
use stagger_common::records::StepMetrics;
use stagger_common::{Config, Snapshot, Version, pulse};
use stagger_coordinator::{Command, Ending, Orchestrator, ResumeState, Shelf, StepResult, TokenDetails};
use stagger_model::{Compute, Decoder, Holding, Lora, Mesh, Peak, Reach, Source, Values, Weights};
use stagger_task::PythonAdvantage;

use crate::Trainable;
use crate::checkpoint::{Checkpoint, GivenUp, Ready, Saving, Served, Standby};
use crate::economy::Economy;
use crate::own_loss::OwnLoss;

/// This many steps in a row without an update stop the run.
const MAX_SKIPPED: u32 = 3;

pub struct Trainer {
    pub(crate) config: Rc<Config>,
    pub(crate) economy: Economy,
    pub policy: Trainable,
    pub critic: Option<Trainable>,
    pub(crate) reference: Option<Decoder>,
    pub(crate) teacher: Option<Decoder>,
    pub(crate) own_loss: Option<OwnLoss>,
    /// On rank 0 alone.
    pub(crate) own_advantage: Option<PythonAdvantage>,
    pub mesh: Mesh,
    pub shelf: Arc<Shelf>,
    pub(crate) version: Version,
    /// Of the last step's samples.
    pub(crate) advantages: Vec<Option<f64>>,
    /// The last step's samples, under `learner.log_tokens`.
    pub(crate) token_details: Vec<TokenDetails>,
    peak: Option<Peak>,
    standby: Standby,
}

impl Trainer {
    pub fn new(config: &Config, source: &Source, compute: Compute, mut mesh: Mesh) -> Result<Self> {
        metrics::describe_counter!("stagger_steps_total", "Training steps that this learner has finished");
        metrics::counter!("stagger_steps_total").absolute(0);
        mesh.shard(config.learner.shard);
        let partition = mesh.partition();
        let policy = Trainable::load(config, source, Lora::new(config.lora_rank, &config.lora), compute, partition)?;
        // Copies of the policy share its tower, and what that has made of each image.
        let sight = &policy.decoder.weights.sight;
        let critic = || {
            let start =
                if config.critic.model.is_empty() { source.clone() } else { Source::open(&config.critic.model)? };
            let mut critic = Trainable::load(config, &start.into_scorer()?, None, compute, partition)?;
            if config.critic.model.is_empty() {
                critic.decoder.weights.sight.clone_from(sight);
            }
            anyhow::Ok(critic)
        };
        let fixed =
            |source: &Source| Weights::load(Values::Stored(source), Holding { partition, ..Holding::plain(compute) });
        let decoder = |weights| anyhow::Ok(Decoder::new(weights, config.kernels)?.reaching(Reach::of(config)));
        let reference = || {
            let mut weights = policy.decoder.weights.base().map_or_else(|| fixed(source), Ok)?;
            weights.sight.clone_from(sight);
            decoder(weights)
        };
        let teacher = || decoder(fixed(&Source::open(&config.teacher)?)?);
        Ok(Self {
            config: Rc::new(config.clone()),
            economy: Economy::of(config),
            peak: Peak::of(compute),
            reference: config.has_reference().then(reference).transpose()?,
            critic: (config.algo == Algo::Ppo).then(critic).transpose()?,
            teacher: (!config.teacher.is_empty()).then(teacher).transpose()?,
            own_loss: OwnLoss::load(config)?,
            own_advantage: if mesh.rank() == 0 { PythonAdvantage::load(config)? } else { None },
            policy,
            mesh,
            shelf: Arc::default(),
            version: Version(0),
            advantages: Vec::new(),
            token_details: Vec::new(),
            standby: Standby::default(),
        })
    }

    /// What training changes, in the sampler's precision. Every rank must call this. Rank 0 gets what it holds, which must
    /// be kept or given up before the next step. With sharded weights, the others put their slices on their shelves.
    pub fn publish(&mut self) -> Option<Snapshot> {
        let own = (self.mesh.rank() == 0 || self.is_sharded()).then(|| self.policy.publisher.publish(self.version))?;
        if self.mesh.rank() == 0 {
            return Some(own);
        }
        self.shelf.add(Arc::new(own));
        None
    }

    /// Whether each learner has only its slices of a version.
    pub fn is_sharded(&self) -> bool {
        !self.policy.decoder.weights.trained.is_whole()
    }

    /// As [`Self::publish`], at the start of a run, with any older versions that the `checkpoint` has kept.
    pub fn first_versions(
        &mut self,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Option<(Snapshot, Option<ResumeState>)>> {
        let is_holder = self.mesh.rank() == 0 || self.is_sharded();
        let resumed = checkpoint.filter(|_| is_holder).map(|own| own.resume_state(&mut self.policy)).transpose()?;
        let Some(latest) = self.publish() else {
            resumed
                .into_iter()
                .flat_map(|state| state.served.into_values())
                .for_each(|(older, _)| self.shelf.add(older));
            return Ok(None);
        };
        Ok(Some((latest, resumed)))
    }

    /// This rank's part of the older versions that the `state` of rank 0 has. The other ranks let all the rest go.
    fn older_versions(&mut self, state: Option<&ResumeState>) -> Result<Vec<Arc<Snapshot>>> {
        let older = Vec::from_iter(state.iter().flat_map(|state| state.served.values().map(|(own, _)| own.clone())));
        if !self.is_sharded() {
            return Ok(older);
        }
        let numbers = self.mesh.broadcast(older.iter().flat_map(|own| own.version().0.to_le_bytes()).collect())?;
        let needed = Vec::from_iter(numbers.as_chunks().0.iter().map(|number| Version(u64::from_le_bytes(*number))));
        Ok(if state.is_some() { older } else { self.shelf.keep(self.version, &needed) })
    }

    /// Takes up the state in a checkpoint, whatever the number of learners that saved it.
    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let mut models = Vec::from_iter([&mut self.policy].into_iter().chain(&mut self.critic));
        checkpoint.restore(&mut models, &mut self.mesh)?;
        self.version = checkpoint.version();
        Ok(())
    }

    /// Trains until the run in `folder` is over or `interrupted`. Rank 0, and no other, brings the orchestrator.
    pub fn train(
        &mut self,
        folder: &Path,
        interrupted: &Arc<AtomicBool>,
        mut orchestrator: Option<&mut dyn Orchestrator>,
    ) -> Result<Ending> {
        self.standby = Standby::watching(interrupted);
        let every = self.config.checkpoint_every;
        let mut saved = self.version;
        let mut skipped = 0;
        let mut saving: Option<Saving> = None;
        loop {
            pulse::beat();
            saving.take_if(|saving| saving.is_done()).map(Saving::wait).transpose()?;
            let command = orchestrator.as_mut().map_or(Ok(Command::Wait), |own| own.next_command(self.version))?;
            let (ending, save) = match self.broadcast(command)? {
                Command::Wait => continue,
                Command::Train(batch) => {
                    let mut metrics = match self.step(&batch) {
                        Err(error) if error.is::<GivenUp>() => continue,
                        result => result?,
                    };
                    let rows = &batch.evaluation;
                    let held_out = (!rows.is_empty()).then(|| self.evaluate(rows)).transpose()?;
                    skipped = if metrics.grad_norm.is_none() && metrics.skipped_updates > 0 { skipped + 1 } else { 0 };
                    let weights = match self.config.algo.is_supervised() {
                        true => Some(Snapshot::new(self.version, Vec::new())),
                        false => self.publish(),
                    };
                    if self.is_sharded() && !self.config.algo.is_supervised() {
                        // No server hears of this version before every learner has its slices ready.
                        metrics.sync_bytes = Some(self.mesh.sum([self.shelf.take_sent_bytes() as f64])?[0] as u64);
                    }
                    if let Some((weights, orchestrator)) = weights.zip(orchestrator.as_mut()) {
                        let token_details = std::mem::take(&mut self.token_details);
                        let advantages = std::mem::take(&mut self.advantages);
                        let result = StepResult { metrics, weights, held_out, advantages, token_details };
                        orchestrator.finish_step(&batch, result)?;
                    }
                    ensure!(
                        skipped < MAX_SKIPPED,
                        "the gradient was not finite in {skipped} steps in a row; lower `lr`"
                    );
                    // Any version that is evaluated may turn out to be the best.
                    let step = self.version.0;
                    let is_due =
                        step.is_multiple_of(every) || (self.config.eval.keep_best && self.config.evaluates(step));
                    // The last step's checkpoint waits for the last evaluation.
                    (None, every > 0 && is_due && step < self.config.steps)
                }
                Command::End(ending) if self.standby.is_saving_instead(&mut self.mesh)? => (Some(ending), false),
                Command::End(ending) => (Some(ending), every > 0 || ending == Ending::Interrupted),
            };
            self.standby.withdrawn = None;
            if saved != self.version && (save || ending.is_none()) {
                if save {
                    saving.take().map(Saving::wait).transpose()?;
                }
                let state = orchestrator.as_mut().map(|own| anyhow::Ok((own.resume_state()?, own.data_fingerprint())));
                let head = state.transpose()?;
                let served = Served { older: self.older_versions(head.as_ref().map(|(state, _)| state))?, head };
                let Self { config, policy, critic, mesh, version, standby, .. } = self;
                let mut models = Vec::from_iter([policy].into_iter().chain(critic));
                if save {
                    saving = Some(Saving::start(folder, *version, &mut models, mesh, config, served)?);
                    saved = *version;
                } else {
                    standby.offer(Ready::new(folder, *version, &models, mesh, config, served));
                }
            }
            if let Some(ending) = ending {
                saving.map(Saving::wait).transpose()?;
                self.standby.wait()?;
                self.mesh.part();
                return Ok(ending);
            }
        }
    }

    /// Comes before the passes of each update. After a step's first, the last whole step is gone. A stop then saves the updates so
    /// far in its place, which a deterministic run cannot go on from, so that finishes the step.
    pub(crate) fn before_passes(&mut self) {
        let Self { config, policy, critic, mesh, standby, .. } = self;
        if let Some(earlier) = standby.withdrawn.take().filter(|_| !config.deterministic) {
            standby.offer(earlier.renewed(&Vec::from_iter([policy].into_iter().chain(critic)), mesh, config));
        }
    }

    /// Comes between those passes and the update.
    pub(crate) fn before_update(&mut self) -> Result<()> {
        if self.standby.is_saving_instead(&mut self.mesh)? { Err(GivenUp.into()) } else { Ok(()) }
    }

    /// Trains on one batch, which every rank must be given.
    pub fn step(&mut self, batch: &Batch) -> Result<StepMetrics> {
        let start = Instant::now();
        // Those of any evaluation since the last step.
        self.take_flops();
        let metrics = match self.config.algo {
            Algo::Sft | Algo::Dpo | Algo::RewardModel => self.supervised_step(&batch.supervised)?,
            Algo::Grpo | Algo::Ppo => self.reinforcement_step(batch)?,
        };
        self.version.0 += 1;
        metrics::counter!("stagger_steps_total").absolute(self.version.0);
        let could = self.peak.map_or(0.0, |peak| peak.flops_per_s * start.elapsed().as_secs_f64());
        let [done, could] = self.mesh.sum([self.take_flops(), could])?;
        Ok(StepMetrics { step: self.version.0, learner_peak_share: (could > 0.0).then(|| done / could), ..metrics })
    }

    fn take_flops(&self) -> f64 {
        let trained = [&self.policy].into_iter().chain(&self.critic).map(|model| &model.decoder);
        trained.chain(&self.reference).chain(&self.teacher).map(Decoder::take_flops).sum()
    }

    /// Rank 0's command, on every rank.
    fn broadcast(&mut self, command: Command) -> Result<Command> {
        let bytes = match command {
            Command::Wait => vec![0],
            Command::End(Ending::Finished) => vec![1],
            Command::End(Ending::Interrupted) => vec![2],
            Command::Train(batch) => [vec![3], batch.encode()].concat(),
        };
        Ok(match &self.mesh.broadcast(bytes)?[..] {
            [0] => Command::Wait,
            [1] => Command::End(Ending::Finished),
            [2] => Command::End(Ending::Interrupted),
            [3, batch @ ..] => Command::Train(Batch::decode(batch)?),
            _ => bail!("learner 0 sent an unknown command"),
        })
    }
}
