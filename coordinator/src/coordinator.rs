//! The thin shell around the ledger on learner 0: a clock, a lock, the prompts, the published weights, and a queue
//! of orders to each server. gRPC handlers and the training loop meet here.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use stagger_common::messages::Invalid;
use stagger_common::records::{Evaluation, Span};
use stagger_common::{Config, Group, Lease, Order, Report, Slot, Snapshot, Task, Trajectory, Version};
use stagger_proto::wire::RunStatus;
use stagger_task::Failures;
use stagger_task::data::Data;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tracing::info;

use crate::curriculum::Curriculum;
use crate::ledger::{Entry, Grant, Ledger, Outcome, Position, Rules, ServerId};
use crate::scoring::{Incidents, Refusal, flat_reward, mean_by_source, mean_logged, mean_scores, rewards_of};
use crate::timeline::Timeline;
use crate::transfers::Versions;
use crate::{Drift, Standings};

pub struct Coordinator {
    pub(crate) config: Config,
    pub(crate) data: Data,
    state: Mutex<State>,
    /// Signalled when a group arrives.
    arrived: Condvar,
}

struct State {
    ledger: Ledger<Vec<Trajectory>>,
    curriculum: Curriculum,
    standings: Standings,
    /// 0, or the lowest that any sample has had. An evaluation counts a lost one as that.
    worst_reward: f64,
    /// Each version that may still be fetched, and when it was published.
    snapshots: BTreeMap<Version, (Arc<Snapshot>, f64)>,
    /// Short queues: the ledger grants no more than a server has room for.
    outboxes: BTreeMap<ServerId, UnboundedSender<Order>>,
    /// When the first lease went out. Start-up is not training time.
    began: Option<Instant>,
    /// The training time before a resume.
    earlier_s: f64,
    last_progress: Instant,
    stopped: bool,
    timeline: Timeline,
    evaluations: Vec<Evaluation>,
    sync_bytes: u64,
    failures: Failures,
    /// Why scoring has ended the run, if it has.
    fatal: Option<String>,
    /// Kept until their slot is trained, so that they count for that step, whenever they came.
    refusals: BTreeMap<Slot, Vec<Refusal>>,
    /// Of the last step.
    metrics: BTreeMap<String, f64>,
}

/// The coordinator's part of a checkpoint.
pub struct ResumeState {
    pub position: Position,
    pub time_s: f64,
    /// The versions before the latest that leases may still name, and when each was published.
    pub served: BTreeMap<Version, (Arc<Snapshot>, f64)>,
}

/// What stood in the slots of one step.
#[derive(Default)]
pub(crate) struct Slots {
    pub tasks: Vec<Task>,
    /// The index of each one's row.
    pub rows: Vec<usize>,
    /// The groups that were there before.
    pub refusals: Vec<Refusal>,
    pub resting_prompts: Option<u64>,
    /// On the step's lag.
    pub bound: Option<u64>,
}

/// What happened on the servers' side since it was last asked for.
pub(crate) struct Activity {
    pub spans: Vec<Span>,
    pub busy_s: f64,
    pub bandwidth_share: Option<f64>,
    pub prefix_hit_share: Option<f64>,
    pub servers: usize,
    pub evaluations: Vec<Evaluation>,
    pub sync_bytes: u64,
    pub rewards: Incidents,
}

impl State {
    fn now(&self) -> f64 {
        self.earlier_s + self.began.map_or(0.0, |began| began.elapsed().as_secs_f64())
    }

    fn send(&self, id: ServerId, order: Order) {
        // A server that has gone leaves through its own handler.
        if let Some(outbox) = self.outboxes.get(&id) {
            let _ = outbox.send(order);
        }
    }

    fn latest(&self) -> &Arc<Snapshot> {
        &self.snapshots.last_key_value().expect("the latest version is always kept").1.0
    }
}

impl Coordinator {
    /// `latest` is version 0, or the version of `resumed`.
    pub fn new(config: &Config, data: Data, latest: Snapshot, resumed: Option<ResumeState>) -> Self {
        let mut rules = Rules::new(config, data.held_out.len());
        if config.single_node {
            // The one server pauses whenever the learner works, and cannot be lost without it.
            rules.lease_timeout_s = f64::INFINITY;
        }
        let rests = resumed.as_ref().map(|resumed| resumed.position.rests.clone()).unwrap_or_default();
        let curriculum = Curriculum::new(config, &rules, data.train.len(), rests);
        let (ledger, earlier_s, mut snapshots) = match resumed {
            // Refused groups are sampled and refused once more, so that they are counted as in an unbroken run.
            Some(ResumeState { position, time_s, served }) if config.deterministic => {
                (Ledger::resume(rules, &position.with_first_attempts()), time_s, served)
            }
            Some(ResumeState { position, time_s, served }) => (Ledger::resume(rules, &position), time_s, served),
            None => (Ledger::new(rules), 0.0, BTreeMap::new()),
        };
        snapshots.insert(latest.version(), (Arc::new(latest), earlier_s));
        let state = State {
            ledger,
            curriculum,
            standings: Standings::default(),
            worst_reward: 0.0,
            snapshots,
            earlier_s,
            outboxes: BTreeMap::new(),
            began: None,
            last_progress: Instant::now(),
            stopped: false,
            timeline: Timeline::default(),
            evaluations: Vec::new(),
            sync_bytes: 0,
            failures: Failures::default(),
            fatal: None,
            refusals: BTreeMap::new(),
            metrics: BTreeMap::new(),
        };
        Self { config: config.clone(), data, state: Mutex::new(state), arrived: Condvar::new() }
    }

    pub fn join(&self) -> (ServerId, UnboundedReceiver<Order>) {
        let mut state = self.lock();
        let (id, (outbox, orders)) = (state.ledger.join(), unbounded_channel());
        state.outboxes.insert(id, outbox);
        state.send(id, if state.stopped { Order::Stop } else { Order::Latest(state.latest().version()) });
        (id, orders)
    }

    pub fn leave(&self, id: ServerId) {
        let mut state = self.lock();
        state.outboxes.remove(&id);
        state.ledger.leave(id);
        self.deal(&mut state);
        self.arrived.notify_all();
    }

    pub fn report(&self, id: ServerId, report: Report) -> Result<(), Invalid> {
        let mut state = self.lock();
        let now = state.now();
        match report {
            Report::Status(status) => {
                if state.ledger.heartbeat(id, &status, now) {
                    state.last_progress = Instant::now();
                }
                if state.began.is_some() {
                    state.timeline.add(status.rank, status.effort, now);
                }
            }
            Report::Group(group) => {
                self.take_in(&mut state, group)?;
                self.arrived.notify_all();
            }
            Report::Fetch(version) => state.send(id, Order::Weights(find(&state, version))),
        }
        self.deal(&mut state);
        Ok(())
    }

    fn take_in(&self, state: &mut State, group: Group) -> Result<(), Invalid> {
        let ((mut oldest, mut newest), Group { task, mut samples }) = (group.versions(), group);
        if samples.iter().all(|sample| sample.versions.is_empty()) {
            // Every episode failed before its first turn, so no version is to blame.
            oldest = state.ledger.terms(task).0;
            newest = oldest;
        }
        if let Err(fatal) = state.failures.observe(&samples, self.config.rewards.max_failures) {
            state.fatal = Some(fatal.to_string());
        }
        if let (Some(error), true) = (samples.iter().find_map(Trajectory::loss_of_reward), self.config.deterministic) {
            state.fatal = Some(format!("{error}; going on without that score would change a deterministic run"));
        }
        let is_forfeit = |sample: &Trajectory| sample.episode.as_ref().is_some_and(|episode| episode.is_forfeit);
        let earned = samples.iter().filter(|sample| !is_forfeit(sample)).filter_map(|sample| sample.reward);
        state.worst_reward = earned.fold(state.worst_reward, f64::min);
        // A forfeit ranks last in its group, and an evaluation's group is often one sample. What has arrived depends on timing.
        if matches!(task, Task::Eval { .. }) && !self.config.deterministic {
            let unscored = samples.iter_mut().filter(|own| is_forfeit(own) && own.scores.iter().all(Option::is_none));
            unscored.for_each(|sample| sample.reward = sample.reward.map(|_| state.worst_reward));
        }
        let flat = flat_reward(&samples).filter(|_| self.config.advantage.filter_flat);
        let useless = flat.is_some() || samples.iter().all(|sample| sample.reward.is_none());
        if state.fatal.is_some() {
            return Ok(());
        } else if let Task::Train { slot, attempt } = task
            && useless
            && state.ledger.refuse(task)
        {
            let unscored = samples.iter().filter(|sample| sample.reward.is_none()).count();
            let row = state.curriculum.row(&self.data, slot, attempt);
            state.refusals.entry(slot).or_default().push(Refusal { row, flat, unscored });
            return Ok(());
        }
        match state.ledger.finish(task, oldest..=newest, samples) {
            Outcome::Kept => {}
            Outcome::Ignored => info!("ignored a second result for {task:?}"),
            Outcome::WrongVersions => {
                return Err(Invalid(format!("no lease allowed versions {oldest} to {newest} for {task:?}")));
            }
            Outcome::Evaluated(version, groups) => {
                let evaluation = self.summarize(state, version, &groups);
                evaluation.iter().for_each(|evaluation| state.standings.add(evaluation));
                state.evaluations.extend(evaluation);
            }
        }
        Ok(())
    }

    /// Nothing, if no sample was to be scored.
    fn summarize(&self, state: &State, version: Version, groups: &[Vec<Trajectory>]) -> Option<Evaluation> {
        let samples = || groups.iter().flatten().filter(|sample| sample.reward.is_some());
        let losses = Vec::from_iter(groups.iter().flatten().filter_map(Trajectory::loss_of_reward));
        let (scored, lost) = (samples().count() as f64, losses.len() as f64);
        let (total, worst) = (samples().filter_map(|sample| sample.reward).sum::<f64>(), state.worst_reward);
        let by_row = self.data.held_out.iter().zip(groups);
        (scored + lost > 0.0).then(|| Evaluation {
            step: version.0,
            time_s: state.snapshots[&version].1,
            reward: total / scored.max(1.0),
            length: samples().map(|sample| sample.trained_len() as f64).sum::<f64>() / scored.max(1.0),
            prompts: groups.iter().filter(|group| group.iter().any(|sample| sample.reward.is_some())).count(),
            lost_samples: losses.len(),
            reward_floor: (scored > 0.0 && lost > 0.0).then(|| (total + lost * worst) / (scored + lost)),
            error: losses.last().map(|error| (*error).to_owned()),
            scores: mean_scores(&self.config.reward, samples()),
            logged: mean_logged(samples()),
            rewards_by_source: mean_by_source(by_row.flat_map(|(row, samples)| rewards_of(row, samples))),
        })
    }

    /// Takes in the evaluations from before a resume.
    pub(crate) fn recall(&self, earlier: Standings) {
        self.lock().standings.0.extend(earlier.0);
    }

    /// Whether the held-out reward has stopped rising, or the evaluation under way may show that. Training waits for such a
    /// one, so that the step at which a run stops does not depend on timing.
    fn may_stop_early(&self, State { standings, ledger, .. }: &State) -> bool {
        let under_way = usize::from(ledger.is_evaluating() && !standings.0.is_empty());
        self.config.eval.patience > 0 && standings.since_best() + under_way >= self.config.eval.patience
    }

    fn has_ended(&self, state: &State) -> bool {
        state.ledger.is_over() || state.standings.has_stalled(&self.config)
    }

    /// The learner is about to change its tensors. If the latest version is still only in those, it is copied out
    /// when a lease may name it later or the server has yet to take it in, and otherwise given up.
    pub(crate) fn settle_latest(&self) {
        let state = self.lock();
        let latest = state.latest();
        let is_needed = state.ledger.pins(latest.version()) || Arc::strong_count(latest) > 1;
        if is_needed { latest.keep() } else { latest.give_up() }
    }

    /// The next step's groups, if they are ready within `patience`. Gives up at once when the run is over.
    pub fn take(&self, patience: Duration) -> Option<Vec<Entry<Vec<Trajectory>>>> {
        let mut taken = None;
        let waiting = |state: &mut State| {
            // In one process the sampler may read the learner's own tensors, which must stay while they are evaluated.
            let is_in_use = self.config.single_node && state.ledger.is_evaluating();
            taken = if is_in_use || self.may_stop_early(state) { None } else { state.ledger.take() };
            taken.is_none() && !self.has_ended(state)
        };
        let mut state = self.arrived.wait_timeout_while(self.lock(), patience, waiting).expect(UNPOISONED).0;
        let now = state.now();
        state.ledger.expire(now);
        self.deal(&mut state);
        taken
    }

    /// In words, for the user.
    pub(crate) fn awaited(&self) -> String {
        let (state, all) = (self.lock(), self.config.prompts_per_step);
        match state.ledger.ready_groups() {
            ready if state.ledger.is_evaluating() && ready > 0 && ready < all => {
                format!("evaluating, and sampling: {ready} of {all} groups are done")
            }
            _ if state.ledger.is_evaluating() => "evaluating on the held-out rows".into(),
            ready => format!("sampling: {ready} of {all} groups are done"),
        }
    }

    pub(crate) fn publish(&self, snapshot: Snapshot, drift: Drift) {
        let mut state = self.lock();
        let (version, now) = (snapshot.version(), state.now());
        state.last_progress = Instant::now();
        state.ledger.publish(version, drift);
        let State { snapshots, ledger, .. } = &mut *state;
        // The version before is kept as the base of deltas.
        snapshots.retain(|kept, _| ledger.needs(*kept) || (kept.0 + 1 == version.0 && !self.config.single_node));
        snapshots.insert(version, (Arc::new(snapshot), now));
        if !state.ledger.is_over() {
            state.outboxes.keys().for_each(|id| state.send(*id, Order::Latest(version)));
        }
        self.deal(&mut state);
    }

    /// With the evaluations that are done but not yet recorded, which the state no longer covers.
    pub(crate) fn resume_state(&self) -> (ResumeState, Vec<Evaluation>) {
        let mut state = self.lock();
        let (mut position, mut served) = (state.ledger.position(), state.snapshots.clone());
        position.rests.clone_from(&state.curriculum.rests);
        served.retain(|version, _| *version < position.version && state.ledger.needs(*version));
        (ResumeState { position, time_s: state.now(), served }, std::mem::take(&mut state.evaluations))
    }

    /// Tells every server that the run is over.
    pub(crate) fn stop(&self) {
        let mut state = self.lock();
        state.stopped = true;
        state.outboxes.keys().for_each(|id| state.send(*id, Order::Stop));
    }

    pub(crate) fn fatal_reward_error(&self) -> Option<String> {
        self.lock().fatal.clone()
    }

    pub(crate) fn last_reward_error(&self) -> Option<String> {
        self.lock().failures.last_loss.clone()
    }

    pub(crate) fn note(&self, metrics: BTreeMap<String, f64>) {
        self.lock().metrics = metrics;
    }

    pub(crate) fn status(&self) -> RunStatus {
        let state = self.lock();
        let (step, rollout_servers) = (state.latest().version().0, state.outboxes.len() as u32);
        RunStatus {
            step,
            steps: self.config.steps,
            rollout_servers,
            metrics: state.metrics.clone().into_iter().collect(),
        }
    }

    /// Gives the servers a moment to hear that the run is over.
    pub fn see_off(&self) {
        drop(self.arrived.wait_timeout_while(self.lock(), Duration::from_secs(2), |state| !state.outboxes.is_empty()));
    }

    pub(crate) fn is_over(&self) -> bool {
        self.has_ended(&self.lock())
    }

    /// Seconds since training began.
    pub(crate) fn now(&self) -> f64 {
        self.lock().now()
    }

    /// How long it has been since anything moved, and how many servers are connected.
    pub(crate) fn silence(&self) -> (Duration, usize) {
        let state = self.lock();
        (state.last_progress.elapsed(), state.outboxes.len())
    }

    /// Closes the slots of the groups that `step` trains.
    pub(crate) fn close_slots(&self, step: u64, entries: &[Entry<Vec<Trajectory>>]) -> Slots {
        let State { curriculum, refusals, ledger, .. } = &mut *self.lock();
        let rows = Vec::from_iter(entries.iter().map(|entry| curriculum.row(&self.data, entry.slot, entry.attempt)));
        let tasks =
            Vec::from_iter(entries.iter().map(|entry| Task::Train { slot: entry.slot, attempt: entry.attempt }));
        let refusals = Vec::from_iter(entries.iter().filter_map(|entry| refusals.remove(&entry.slot)).flatten());
        let flat = entries.iter().zip(&rows).filter(|(entry, _)| flat_reward(&entry.group).is_some());
        let refused = refusals.iter().filter(|refusal| refusal.flat.is_some()).map(|refusal| refusal.row);
        curriculum.observe(step, &tasks, flat.map(|(_, row)| *row).chain(refused));
        Slots { tasks, rows, refusals, resting_prompts: curriculum.resting(step), bound: ledger.bound(step - 1) }
    }

    pub(crate) fn take_activity(&self) -> Activity {
        let mut state = self.lock();
        let bandwidth_share = state.timeline.bandwidth_share();
        let prefix_hit_share = state.timeline.prefix_hit_share();
        let (spans, busy_s) = state.timeline.take();
        Activity {
            bandwidth_share,
            prefix_hit_share,
            spans,
            busy_s,
            servers: state.outboxes.len(),
            evaluations: std::mem::take(&mut state.evaluations),
            sync_bytes: std::mem::take(&mut state.sync_bytes),
            rewards: Incidents {
                failures: std::mem::take(&mut state.failures.failed),
                error: state.failures.last_error.take(),
            },
        }
    }

    fn deal(&self, state: &mut State) {
        for Grant { server, task, version, pinned } in state.ledger.grant(state.now()) {
            state.began.get_or_insert_with(Instant::now);
            let row = match task {
                Task::Train { slot, attempt } => &self.data.train[state.curriculum.row(&self.data, slot, attempt)],
                Task::Eval { index, .. } => &self.data.held_out[index as usize],
            };
            let lease = Lease {
                task,
                prompt: row.prompt.clone(),
                images: row.images.clone(),
                answer: row.answer.clone(),
                row: row.context.clone(),
                version,
                pinned,
            };
            state.send(server, Order::Lease(lease));
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect(UNPOISONED)
    }
}

impl Versions for Coordinator {
    fn find(&self, version: Option<Version>) -> Option<Arc<Snapshot>> {
        find(&self.lock(), version)
    }

    fn count_sent(&self, bytes: usize) {
        let mut state = self.lock();
        state.sync_bytes += bytes as u64;
        state.last_progress = Instant::now();
    }
}

const UNPOISONED: &str = "the coordinator has not panicked";

fn find(state: &State, version: Option<Version>) -> Option<Arc<Snapshot>> {
    version.map_or(Some(state.latest()), |version| Some(&state.snapshots.get(&version)?.0)).cloned()
}
