//! The training loop, which every learner runs. Learner 0 also has the orchestrator, which finds each batch.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use prost::Message;
use stagger_common::config::Algo;
use stagger_common::records::StepMetrics;
use stagger_common::{Config, Snapshot, Version, pulse};
use stagger_coordinator::{Command, Ending, Orchestrator, StepResult, TokenDetails};
use stagger_model::{Buckets, Collective, Compute, Decoder, HostBuffers, Peak, Published, Source, Weights};
use stagger_proto::wire::Batch;
use stagger_task::PythonAdvantage;
use tch::Kind;

use crate::Trainable;
use crate::checkpoint::{Checkpoint, Saving};
use crate::compat::with_lessons;
use crate::own_loss::OwnLoss;
use crate::trainable::is_sharded;

/// This many steps in a row without an update stop the run.
const MAX_SKIPPED: u32 = 3;

pub struct Trainer {
    pub(crate) config: Config,
    pub policy: Trainable,
    pub critic: Option<Trainable>,
    pub(crate) reference: Option<Decoder>,
    pub(crate) teacher: Option<Decoder>,
    pub(crate) own_loss: Option<OwnLoss>,
    /// On rank 0 alone.
    pub(crate) own_advantage: Option<PythonAdvantage>,
    pub collective: Collective,
    pub(crate) version: Version,
    /// The last step's samples, under `learner.log_tokens`.
    pub(crate) token_details: Vec<TokenDetails>,
    /// For the versions that it publishes.
    buffers: HostBuffers,
    peak: Option<Peak>,
}

impl Trainer {
    pub fn new(config: &Config, source: &Source, compute: Compute, collective: Collective) -> Result<Self> {
        metrics::describe_counter!("stagger_steps_total", "Training steps that this learner has finished");
        metrics::counter!("stagger_steps_total").absolute(0);
        let policy = Trainable::load(config, source, compute, &collective)?;
        let frozen = |source: &Source| match is_sharded(config, &collective) {
            true => Weights::load_sharded(source, compute, &collective),
            false => Weights::load(source, compute),
        };
        let reference = || policy.decoder.weights.base(&source.architecture).map_or_else(|| frozen(source), Ok);
        let reference = config.has_reference().then(reference).transpose()?;
        let critic = || {
            let start = if config.critic.model.is_empty() {
                source.clone()
            } else {
                Source::open_for(config, &config.critic.model)?
            };
            Trainable::load(&Config { lora_rank: 0, ..config.clone() }, &start.into_scorer()?, compute, &collective)
        };
        let decoder = |source: &Source, weights| {
            Decoder::with_kernels(&source.architecture, weights, config.kernels).map(|decoder| decoder.for_run(config))
        };
        let teacher = || Source::open(&config.teacher).and_then(|teacher| decoder(&teacher, frozen(&teacher)?));
        let sampler_kind = compute.with(config.rollout.precision).kind;
        Ok(Self {
            buffers: HostBuffers::new(policy.decoder.weights.trained.byte_len_as(sampler_kind)),
            peak: Peak::of(compute),
            config: config.clone(),
            critic: (config.algo == Algo::Ppo).then(critic).transpose()?,
            reference: reference.map(|weights| decoder(source, weights)).transpose()?,
            teacher: (!config.teacher.is_empty()).then(teacher).transpose()?,
            own_loss: OwnLoss::load(config)?,
            own_advantage: if collective.rank() == 0 { PythonAdvantage::load(config)? } else { None },
            policy,
            collective,
            version: Version(0),
            token_details: Vec::new(),
        })
    }

    /// What servers start from: the weights as they are now and, under LoRA, the base. Every rank must call this, and only
    /// rank 0 gets them.
    #[doc(hidden)]
    pub fn for_servers(&mut self) -> Result<Option<(Snapshot, Option<Snapshot>)>> {
        let (latest, kind) = (self.published()?.inspect(Snapshot::keep), self.sampler_kind());
        let Some((_, base)) = &self.policy.decoder.weights.frozen else {
            return Ok(latest.map(|latest| (latest, None)));
        };
        let buffers = HostBuffers::new(base.byte_len_as(kind));
        let frozen = Published::gathered(self.version, base, kind, &buffers, &mut self.collective)?;
        Ok(latest.map(|latest| (latest, frozen)))
    }

    /// This version, on rank 0. Every rank must call this. Whole weights are left in place.
    fn published(&mut self) -> Result<Option<Snapshot>> {
        let (weights, kind) = (&self.policy.decoder.weights.trained, self.sampler_kind());
        if weights.is_sharded() && !self.config.algo.is_supervised() {
            return Published::gathered(self.version, weights, kind, &self.buffers, &mut self.collective);
        }
        Ok((self.collective.rank() == 0).then(|| self.snapshot_in_place()))
    }

    /// The policy's weights in the host's memory, on rank 0, if they are sharded. Every rank must call this.
    #[doc(hidden)]
    pub fn gathered_weights(&mut self) -> Result<Option<Weights>> {
        let Decoder { weights, architecture, .. } = &self.policy.decoder;
        if is_sharded(&self.config, &self.collective) {
            weights.gathered(&self.config, architecture, &mut self.collective)
        } else {
            Ok(None)
        }
    }

    /// What training changes, in the sampler's precision.
    pub fn snapshot(&self) -> Snapshot {
        self.for_sampler(&self.policy.decoder.weights.trained)
    }

    /// Under LoRA, the base.
    pub fn frozen(&self) -> Option<Snapshot> {
        self.policy.decoder.weights.frozen.as_ref().map(|(_, base)| self.for_sampler(base))
    }

    /// As [`Self::snapshot`], but this thread only starts a copy.
    pub fn start_snapshot(&self) -> Snapshot {
        let snapshot = self.snapshot_in_place();
        snapshot.keep();
        snapshot
    }

    /// For a sampler on this thread, with no copy at all. It must be kept or given up before the next step.
    pub fn snapshot_in_place(&self) -> Snapshot {
        let weights = &self.policy.decoder.weights.trained;
        Published::snapshot(self.version, weights, self.sampler_kind(), &self.buffers)
    }

    /// As [`Self::frozen`], for a sampler on this thread.
    pub fn frozen_in_place(&self) -> Option<Snapshot> {
        let (_, base) = self.policy.decoder.weights.frozen.as_ref()?;
        let buffers = HostBuffers::new(base.byte_len_as(self.sampler_kind()));
        Some(Published::snapshot(self.version, base, self.sampler_kind(), &buffers))
    }

    fn for_sampler(&self, weights: &Buckets) -> Snapshot {
        Snapshot::new(self.version, weights.to_bytes(self.sampler_kind()))
    }

    fn sampler_kind(&self) -> Kind {
        self.policy.decoder.compute().with(self.config.rollout.precision).kind
    }

    /// The policy, then any critic.
    pub(crate) fn models(&self) -> impl Iterator<Item = &Trainable> {
        [&self.policy].into_iter().chain(&self.critic)
    }

    /// Takes up the state in a checkpoint, whatever the number of learners that saved it.
    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        checkpoint.restore(self)?;
        self.version = checkpoint.version();
        Ok(())
    }

    /// Trains until the run in `folder` is over or interrupted. Rank 0, and no other, brings the orchestrator.
    pub fn train(&mut self, folder: &Path, mut orchestrator: Option<&mut dyn Orchestrator>) -> Result<Ending> {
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
                    let metrics = self.step(&batch)?;
                    let rows = with_lessons(&batch.evaluation, &batch.held_out);
                    let held_out = (!rows.is_empty()).then(|| self.evaluate(&rows)).transpose()?;
                    skipped = if metrics.grad_norm.is_none() && metrics.skipped_updates > 0 { skipped + 1 } else { 0 };
                    if let Some((weights, orchestrator)) = self.published()?.zip(orchestrator.as_mut()) {
                        let token_details = std::mem::take(&mut self.token_details);
                        orchestrator.finish_step(&batch, StepResult { metrics, weights, held_out, token_details })?;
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
                Command::End(ending) => (Some(ending), every > 0 || ending == Ending::Interrupted),
            };
            if save && saved != self.version {
                saving.take().map(Saving::wait).transpose()?;
                let state = orchestrator.as_mut().map(|own| anyhow::Ok((own.resume_state()?, own.data_fingerprint())));
                saving = Some(Saving::start(folder, self, state.transpose()?)?);
                saved = self.version;
            }
            if let Some(ending) = ending {
                saving.map(Saving::wait).transpose()?;
                self.collective.part();
                return Ok(ending);
            }
        }
    }

    /// Trains on one batch, which every rank must be given.
    pub fn step(&mut self, batch: &Batch) -> Result<StepMetrics> {
        let start = Instant::now();
        // Those of any evaluation since the last step.
        self.take_flops();
        let supervised = with_lessons(&batch.supervised, &batch.lessons);
        let metrics = match self.config.algo {
            Algo::Sft | Algo::RewardModel => self.supervised_step(&supervised)?,
            Algo::Grpo | Algo::Ppo => self.reinforcement_step(batch, &supervised)?,
        };
        self.version.0 += 1;
        metrics::counter!("stagger_steps_total").absolute(self.version.0);
        let could = self.peak.map_or(0.0, |peak| peak.flops_per_s * start.elapsed().as_secs_f64());
        let [done, could] = self.collective.sum([self.take_flops(), could])?;
        Ok(StepMetrics { step: self.version.0, learner_peak_share: (could > 0.0).then(|| done / could), ..metrics })
    }

    fn take_flops(&self) -> f64 {
        let trained = self.models().map(|model| &model.decoder);
        trained.chain(&self.reference).chain(&self.teacher).map(Decoder::take_flops).sum()
    }

    /// Rank 0's command, on every rank.
    fn broadcast(&mut self, command: Command) -> Result<Command> {
        let bytes = match command {
            Command::Wait => vec![0],
            Command::End(Ending::Finished) => vec![1],
            Command::End(Ending::Interrupted) => vec![2],
            Command::Train(batch) => [vec![3], batch.encode_to_vec()].concat(),
        };
        Ok(match &self.collective.broadcast(bytes)?[..] {
            [0] => Command::Wait,
            [1] => Command::End(Ending::Finished),
            [2] => Command::End(Ending::Interrupted),
            [3, batch @ ..] => Command::Train(Batch::decode(batch)?),
            _ => bail!("learner 0 sent an unknown command"),
        })
    }
}
