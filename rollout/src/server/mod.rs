//! A rollout server without its I/O: orders go in, reports come out. gRPC and single-node mode both drive it.

pub mod client;
mod fetcher;
pub mod follower;
mod relay;
pub mod supply;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use stagger_common::random::Seed;
use stagger_common::{Config, Group, Lease, Order, Report, Snapshot, Status, Task, Version, pulse};
use stagger_model::{ModelFiles, Sight, load_rewards};
use stagger_task::{Case, Rewards};
use tracing::warn;

use crate::engine::runner::Runner;
use crate::rollouts::Rollouts;
use crate::sampler::Request;
use crate::setup::{Origin, Setup};

/// How long a server with nothing to sample waits for a score, before it looks at its orders again.
const WAIT: Duration = Duration::from_millis(2);

pub struct Server {
    config: Config,
    rank: u32,
    rollouts: Rollouts<Task>,
    rewards: Rewards<Task>,
    /// The version in the engine, and the newest on offer.
    version: Option<Version>,
    latest: Option<Version>,
    /// The request on its way, and weights that arrived but cannot go in yet.
    fetching: Option<Option<Version>>,
    fetched: Option<Arc<Snapshot>>,
    /// Leases that wait for the right weights, and those in the engine.
    queued: BTreeMap<Task, Lease>,
    started: BTreeMap<Task, Lease>,
    received: u64,
    progress: u64,
    /// What the last status offered, and when it was sent.
    reported: Option<(Offer, Instant)>,
}

/// The part of a status whose change is news to the learner.
#[derive(Clone, Copy, PartialEq)]
struct Offer {
    version: Option<Version>,
    credit: u64,
    received: u64,
    has_idle_lanes: bool,
}

impl Server {
    /// Takes this tower in place of any that came with its weights.
    pub fn see_with(&mut self, sight: Option<Sight>) {
        self.runner().decoder.weights.sight = sight;
    }

    pub fn new(setup: Setup, files: &ModelFiles, origin: Origin, rank: u32) -> Result<Self> {
        let config = &setup.config.clone();
        let rewards = load_rewards(config, setup.compute)?;
        metrics::describe_counter!("stagger_sampled_tokens_total", "Tokens that this server has decoded");
        metrics::describe_counter!("stagger_paused_sequences_total", "Times that a full cache has paused a sequence");
        metrics::describe_gauge!("stagger_weights_version", "The version of the weights that this server samples with");
        metrics::describe_gauge!("stagger_free_lanes", "Sequences that this server has room for");
        let rollouts = Rollouts::new(config, files, setup.engine_of_run(files, origin)?)?;
        rollouts.keep_for(&rewards);
        Ok(Self {
            rollouts,
            config: config.clone(),
            rank,
            rewards,
            version: None,
            latest: None,
            fetching: None,
            fetched: None,
            queued: BTreeMap::new(),
            started: BTreeMap::new(),
            received: 0,
            progress: 0,
            reported: None,
        })
    }

    pub fn weight_bytes(&self) -> usize {
        self.rollouts.engine.runner.decoder.weights.version_len()
    }

    fn runner(&mut self) -> &mut Runner {
        &mut self.rollouts.engine.runner
    }

    /// The newest version that it has heard of.
    pub(crate) fn latest(&self) -> Version {
        self.latest.unwrap_or_default()
    }

    /// The longest time that may pass between turns.
    pub fn heartbeat(&self) -> Duration {
        Duration::from_secs_f64((self.config.rollout.lease_timeout_s / 4.0).min(0.5))
    }

    /// Whether a turn would do anything before another order arrives.
    pub fn is_busy(&self) -> bool {
        !self.started.is_empty() || self.rewards.pending().len() > 0
    }

    pub fn receive(&mut self, order: Order) {
        match order {
            Order::Lease(lease) => {
                self.received += 1;
                if !self.started.keys().chain(self.rewards.pending()).any(|task| *task == lease.task) {
                    self.queued.insert(lease.task, lease);
                }
            }
            Order::Latest(version) => self.latest = Some(version),
            Order::Weights(snapshot) => {
                if let (Some(Some(gone)), None) = (self.fetching.take(), &snapshot) {
                    // The learner keeps every version that is still needed, so others have served these leases.
                    self.queued.retain(|_, lease| !lease.pinned || lease.version != gone);
                }
                self.fetched = snapshot;
            }
            Order::Stop => self.queued.clear(),
        }
    }

    /// Runs one step of the engine, with the weights that its leases call for.
    pub fn turn(&mut self) -> Result<Vec<Report>> {
        pulse::beat();
        let mut reports = Vec::new();
        self.prepare(&mut reports)?;
        // In one process weights come at once, and the engine's own may be the learner's, which have changed already.
        if self.config.single_node && self.fetching.is_some() {
            return Ok(reports);
        }
        // Waiting for a score or a tool counts too, since each of those has a deadline of its own.
        self.progress += u64::from(self.is_busy());
        let had_room = self.rollouts.engine.pauses() == 0;
        let ended = self.rollouts.step()?;
        if had_room && self.rollouts.engine.pauses() > 0 {
            warn!("the KV cache is full, so sequences are paused and computed again; see `rollout.cache_gb`");
        }
        if !ended.is_empty() {
            for (task, samples) in ended {
                let Lease { row, answer, .. } = self.started.remove(&task).expect("the engine runs started leases");
                self.rewards.submit(task, Case::of_samples(row, answer, samples, &self.rollouts.chat.tokenizer));
            }
            // A lease that ended may have been all that held up a swap.
            self.prepare(&mut reports)?;
        }
        let scored = self.rewards.collect(if self.started.is_empty() { WAIT } else { Duration::ZERO });
        reports.extend(scored.into_iter().map(|(task, samples)| Report::Group(Group { task, samples })));
        self.report_status(&mut reports);
        Ok(reports)
    }

    fn prepare(&mut self, reports: &mut Vec<Report>) -> Result<()> {
        self.swap_if_safe()?;
        while let Some(next) = self.queued.first_entry()
            && self.version.is_some_and(|version| suits(next.get(), version))
        {
            let lease = next.remove();
            self.rollouts.submit(lease.task, self.request(&lease), &lease.row);
            self.started.insert(lease.task, lease);
        }
        if let (Some(wanted), None, None) = (self.wanted(), self.fetching, &self.fetched) {
            self.fetching = Some(wanted);
            reports.push(Report::Fetch(wanted));
        }
        Ok(())
    }

    /// The weights to have next, if they are not those in use: an exact version, or the newest.
    fn wanted(&self) -> Option<Option<Version>> {
        match self.queued.values().next() {
            Some(next) if next.pinned => (self.version != Some(next.version)).then_some(Some(next.version)),
            _ => (!self.config.deterministic && self.latest > self.version).then_some(None),
        }
    }

    fn swap_if_safe(&mut self) -> Result<()> {
        let Some(snapshot) = self.fetched.take() else { return Ok(()) };
        let version = snapshot.version();
        let useful = match self.wanted() {
            Some(Some(exact)) => exact == version,
            Some(None) => Some(version) > self.version,
            None => false,
        };
        // Running sequences never move to older weights, and pinned ones never move at all.
        let blocks = |lease: &Lease| lease.pinned || Some(version) < self.version;
        if useful && self.started.values().any(blocks) {
            self.fetched = Some(snapshot);
        } else if useful {
            self.rollouts.engine.swap(&snapshot)?;
            self.version = Some(version);
        }
        Ok(())
    }

    fn request(&self, lease: &Lease) -> Request {
        let root = Seed::new(self.config.seed);
        let mut sampling = self.rollouts.sampling.clone();
        let seed = match lease.task {
            Task::Train { slot, attempt } => root.named("train").branch(slot.0).branch(attempt.into()),
            Task::Eval { index, .. } => {
                sampling.temperature = self.config.eval.temperature;
                root.named("eval").branch(index)
            }
        };
        let samples = lease.task.samples(&self.config);
        Request {
            task: Some(lease.task),
            images: lease.images.clone(),
            ..Request::new(lease.prompt.clone(), samples, sampling, seed)
        }
    }

    fn report_status(&mut self, reports: &mut Vec<Report>) {
        let queued: usize = self.queued.keys().map(|task| task.samples(&self.config)).sum();
        let credit_for = |room: usize| self.received + (room.saturating_sub(queued) / self.config.group_size) as u64;
        let credit = credit_for(self.rollouts.room());
        let idle_credit = credit_for(self.rollouts.engine.free_lanes()).min(credit);
        let Self { rank, version, received, progress, .. } = *self;
        let offer = Offer { version, credit, received, has_idle_lanes: idle_credit > received };
        let is_current = |(reported, at): (Offer, Instant)| reported == offer && at.elapsed() < self.heartbeat();
        if reports.is_empty() && self.reported.is_some_and(is_current) {
            return;
        }
        self.reported = Some((offer, Instant::now()));
        let held = self.started.keys().chain(self.queued.keys()).chain(self.rewards.pending()).copied().collect();
        let effort = self.rollouts.engine.take_effort();
        metrics::counter!("stagger_sampled_tokens_total").increment(effort.decode_tokens);
        metrics::counter!("stagger_paused_sequences_total").absolute(self.rollouts.engine.pauses());
        metrics::gauge!("stagger_weights_version").set(version.unwrap_or_default().0 as f64);
        metrics::gauge!("stagger_free_lanes").set(self.rollouts.engine.free_lanes() as f64);
        // The effort goes first, so that it is counted in the step that its groups complete.
        reports.insert(0, Report::Status(Status { rank, version, credit, idle_credit, held, progress, effort }));
    }
}

fn suits(lease: &Lease, version: Version) -> bool {
    if lease.pinned { version == lease.version } else { version >= lease.version }
}
