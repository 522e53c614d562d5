//! The staleness rule: what may start, and what trains next. A pure state machine, with no I/O, clock or tensors,
//! which the learner, the simulator and the property tests all drive. `docs/staleness.md` gives the rules.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use stagger_common::config::{Late, Staleness, Tis};
use stagger_common::{Config, Slot, Status, Task, Version};

use crate::curriculum::Rest;
use crate::governor::{Backlog, Drift, Governor, Phase};

/// A slot's last attempt is accepted however stale, and masked, so that nothing spins.
pub(crate) const LAST_ATTEMPT: u32 = 3;

#[derive(Clone, Debug)]
pub struct Rules {
    /// Groups in a step.
    pub batch: u64,
    pub steps: u64,
    pub staleness: Staleness,
    /// For `auto`: the largest bound, and whether the loss keeps the learner near its sampler.
    pub max_staleness: u64,
    pub has_trust_region: bool,
    pub late: Late,
    pub run_ahead: u64,
    pub deterministic: bool,
    pub lease_timeout_s: f64,
    /// Steps between evaluations, or 0, and the prompts in each.
    pub eval_every: u64,
    pub eval_prompts: u64,
}

impl Rules {
    pub fn new(config: &Config, eval_prompts: usize) -> Self {
        Self {
            batch: config.prompts_per_step as u64,
            steps: config.steps,
            staleness: config.staleness,
            max_staleness: config.max_staleness,
            has_trust_region: config.tis == Tis::Trust && config.loss.function.is_empty(),
            late: config.late,
            run_ahead: config.rollout.run_ahead,
            deterministic: config.deterministic,
            lease_timeout_s: config.rollout.lease_timeout_s,
            eval_every: config.eval.every,
            eval_prompts: eval_prompts as u64,
        }
    }

    /// How many steps before its own a slot opens, unless the run chooses that as it goes.
    pub(crate) fn ahead(&self) -> Option<u64> {
        match self.staleness {
            Staleness::Bounded(k) => Some(k),
            Staleness::Auto => None,
            Staleness::Unbounded => Some(self.run_ahead),
        }
    }

    fn evaluates(&self, version: Version) -> bool {
        self.eval_every > 0 && (version.0.is_multiple_of(self.eval_every) || version.0 == self.steps)
    }
}

/// One connection of one rollout server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServerId(pub u64);

/// A lease, before its prompt is filled in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grant {
    pub server: ServerId,
    pub task: Task,
    /// The oldest version that may sample the group or, when pinned, the only one.
    pub version: Version,
    pub pinned: bool,
}

/// A finished training group.
#[derive(Clone, Debug)]
pub struct Entry<G> {
    pub slot: Slot,
    pub attempt: u32,
    pub oldest: Version,
    /// Too stale to train on, and out of attempts.
    pub masked: bool,
    pub group: G,
}

/// What became of a result.
#[derive(Debug, PartialEq)]
pub enum Outcome<G> {
    Kept,
    /// Another result for this task came first, or there never was such a task.
    Ignored,
    /// No lease allowed these versions.
    WrongVersions,
    /// A whole evaluation ended with this result.
    Evaluated(Version, Vec<G>),
}

/// All of a ledger that outlives a restart. Groups that were not trained on are sampled again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub version: Version,
    /// Slots from this one on are untouched.
    opened: u64,
    /// The slots before that which are not trained, each with its attempt.
    untrained: Vec<(Slot, u32)>,
    /// The version whose evaluation is under way.
    pub evaluating: Option<Version>,
    /// No lease names an older version. A branch lacks those that its parent had let go.
    #[serde(default)]
    earliest: Version,
    /// The curriculum's.
    #[serde(default)]
    pub(crate) rests: BTreeSet<Rest>,
}

impl Position {
    /// For a run that samples nothing.
    pub fn after(version: Version) -> Self {
        Self { version, ..Self::default() }
    }

    /// Where a run with other settings begins. It has the versions from `earliest` on, and evaluates the one that it starts from.
    pub fn branch(self, config: &Config, earliest: Version, has_same_rows: bool) -> Self {
        Self {
            version: self.version,
            opened: self.version.0 * config.prompts_per_step as u64,
            untrained: Vec::new(),
            evaluating: (config.eval.every > 0 && !config.algo.is_supervised()).then_some(self.version),
            earliest,
            rests: if has_same_rows { self.rests } else { BTreeSet::new() },
        }
    }

    pub(crate) fn with_first_attempts(self) -> Self {
        Self { untrained: self.untrained.iter().map(|&(slot, _)| (slot, 0)).collect(), ..self }
    }
}

#[derive(Default)]
struct Server {
    version: Option<Version>,
    credit: u64,
    idle_credit: u64,
    granted: u64,
    progress: u64,
    /// When each of its leases expires.
    leases: BTreeMap<Task, f64>,
    expiries: u64,
}

pub struct Ledger<G> {
    rules: Rules,
    /// The next step to be taken, and the newest published version.
    step: u64,
    latest: Version,
    earliest: Version,
    /// Slots from this one on are untouched.
    opened: u64,
    /// The latest version when each step opened, until the step is published. Under `auto`, that is its oldest.
    openings: BTreeMap<u64, Version>,
    governor: Governor,
    /// Tasks that lack a result: those that nobody holds, and the holder of each other.
    unleased: BTreeSet<Task>,
    leased: BTreeMap<Task, ServerId>,
    /// In order of arrival.
    ready: Vec<Entry<G>>,
    evaluation: Option<(Version, BTreeMap<u64, G>)>,
    servers: BTreeMap<ServerId, Server>,
    joined: u64,
}

impl<G> Ledger<G> {
    /// A ledger for which version 0 is published.
    pub fn new(rules: Rules) -> Self {
        let evaluating = Some(Version(0)).filter(|version| rules.evaluates(*version));
        Self::resume(rules, &Position { evaluating, ..Position::default() })
    }

    pub fn resume(rules: Rules, position: &Position) -> Self {
        let open_steps = position.version.0..position.opened / rules.batch;
        // Their groups are sampled again, from this version on, and under a limit that may have been lowered.
        let oldest = |step: u64| position.version.max(Version(step.saturating_sub(rules.max_staleness)));
        let mut ledger = Self {
            openings: open_steps.map(|step| (step, oldest(step))).collect(),
            governor: Governor::new(rules.max_staleness, rules.has_trust_region),
            rules,
            step: position.version.0,
            latest: position.version,
            earliest: position.earliest,
            opened: position.opened,
            unleased: position.untrained.iter().map(|&(slot, attempt)| Task::Train { slot, attempt }).collect(),
            leased: BTreeMap::new(),
            ready: Vec::new(),
            evaluation: None,
            servers: BTreeMap::new(),
            joined: 0,
        };
        ledger.open(position.evaluating);
        ledger
    }

    /// Where a resumed run would begin. Ask between a publication and the next take.
    pub fn position(&self) -> Position {
        let open = self.unleased.iter().chain(self.leased.keys()).filter_map(|task| match *task {
            Task::Train { slot, attempt } => Some((slot, attempt)),
            Task::Eval { .. } => None,
        });
        let untrained: BTreeSet<_> = open.chain(self.ready.iter().map(|entry| (entry.slot, entry.attempt))).collect();
        Position {
            version: self.latest,
            opened: self.opened,
            untrained: untrained.into_iter().collect(),
            evaluating: self.evaluation.as_ref().map(|(version, _)| *version),
            earliest: self.earliest,
            rests: BTreeSet::new(),
        }
    }

    /// The oldest version whose tokens `step` may train on. This is the one definition of freshness.
    fn oldest_for(&self, step: u64) -> Version {
        match self.rules.staleness {
            Staleness::Bounded(k) => Version(step.saturating_sub(k)),
            // A step that is not open when the one before it is taken opens with its own version.
            Staleness::Auto => self.openings.get(&step).copied().unwrap_or(Version(step)),
            Staleness::Unbounded => Version(0),
        }
    }

    /// The bound on the lag in a step that is open and not yet published. It never changes.
    pub fn bound(&self, step: u64) -> Option<u64> {
        match self.rules.staleness {
            Staleness::Bounded(k) => Some(k),
            Staleness::Auto => Some(step - self.oldest_for(step).0),
            Staleness::Unbounded => None,
        }
    }

    /// How many of the next step's groups have come.
    pub(crate) fn ready_groups(&self) -> usize {
        let is_next = |entry: &&Entry<G>| self.rules.late != Late::Wait || entry.slot.0 / self.rules.batch == self.step;
        self.ready.iter().filter(is_next).count().min(self.rules.batch as usize)
    }

    pub(crate) fn is_evaluating(&self) -> bool {
        self.evaluation.is_some()
    }

    pub fn join(&mut self) -> ServerId {
        self.joined += 1;
        self.servers.insert(ServerId(self.joined), Server::default());
        ServerId(self.joined)
    }

    pub fn leave(&mut self, id: ServerId) {
        for task in self.servers.remove(&id).unwrap_or_default().leases.into_keys() {
            self.leased.remove(&task);
            self.unleased.insert(task);
        }
    }

    /// Takes in a heartbeat. Returns whether the server has made progress, which is what renews its leases.
    pub fn heartbeat(&mut self, id: ServerId, status: &Status, now: f64) -> bool {
        let Some(server) = self.servers.get_mut(&id) else { return false };
        let moved = std::mem::replace(&mut server.progress, status.progress) != status.progress;
        (server.version, server.credit) = (status.version.filter(|version| *version <= self.latest), status.credit);
        server.idle_credit = status.idle_credit;
        for task in status.held.iter().filter(|_| moved) {
            server.leases.entry(*task).and_modify(|expiry| *expiry = now + self.rules.lease_timeout_s);
        }
        moved
    }

    /// Frees the tasks of expired leases. Their holders are not told, and may still deliver first.
    pub fn expire(&mut self, now: f64) {
        for server in self.servers.values_mut() {
            for (task, _) in server.leases.extract_if(.., |_, expiry| *expiry <= now) {
                self.leased.remove(&task);
                self.unleased.insert(task);
                // It gets nothing more until it is heard from, and then only after the others.
                (server.credit, server.expiries) = (0, server.expiries + 1);
            }
        }
    }

    /// Every lease that may start now. Ask after each change, since `auto` times the run by these calls.
    pub fn grant(&mut self, now: f64) -> Vec<Grant> {
        let mut grants = self.deal(now);
        while self.rules.staleness == Staleness::Auto {
            self.governor.enter(self.phase(), now);
            if !self.governor.raise() {
                break;
            }
            self.open(None);
            grants.extend(self.deal(now));
        }
        grants
    }

    fn phase(&self) -> Phase {
        let is_idle = |server: &Server| server.granted < server.idle_credit.min(server.credit);
        let has_more = self.opened < self.rules.steps * self.rules.batch;
        let servers_idle = has_more && self.unleased.is_empty() && self.servers.values().any(is_idle);
        match self.latest.0 < self.step {
            true => Phase::Training { step: self.step, servers_idle },
            false if servers_idle && self.ready_steps() == 0 => Phase::Starved,
            false => Phase::Waiting,
        }
    }

    /// How many steps could be taken from the groups that are ready.
    fn ready_steps(&self) -> u64 {
        let batch = self.rules.batch;
        let count = |step: u64| self.ready.iter().filter(|entry| entry.slot.0 / batch == step).count() as u64;
        match self.rules.late {
            Late::Wait => (self.step..).take_while(|step| count(*step) == batch).count() as u64,
            Late::Drop => self.ready.len() as u64 / batch,
        }
    }

    /// Lowest task first, and to each server at most an even share.
    fn deal(&mut self, now: f64) -> Vec<Grant> {
        let mut grants = Vec::new();
        if self.unleased.is_empty() {
            return grants;
        }
        let share = (self.unleased.len() + self.leased.len()).div_ceil(self.servers.len().max(1));
        let has_room = |server: &Server| server.granted < server.credit && server.leases.len() < share;
        let turn = |id: ServerId, server: &Server| (server.leases.len(), server.expiries, id);
        let eager = self.servers.iter().filter(|(_, server)| has_room(server));
        let mut turns: BTreeSet<_> = eager.map(|(id, server)| turn(*id, server)).collect();
        while let (Some(&task), Some((.., id))) = (self.unleased.first(), turns.pop_first()) {
            let (version, pinned) = self.terms(task);
            let server = self.servers.get_mut(&id).expect("turns are for known servers");
            // A server that is too far behind for this task is so for every later one.
            if pinned || server.version >= Some(version) {
                self.unleased.remove(&task);
                self.leased.insert(task, id);
                server.leases.insert(task, now + self.rules.lease_timeout_s);
                server.granted += 1;
                grants.push(Grant { server: id, task, version, pinned });
                turns.extend(has_room(server).then(|| turn(id, server)));
            }
        }
        grants
    }

    /// Takes in a group whose tokens came from `versions`. The first result for a task wins, whoever sends it.
    pub fn finish(&mut self, task: Task, versions: RangeInclusive<Version>, group: G) -> Outcome<G> {
        if !self.unleased.contains(&task) && !self.leased.contains_key(&task) {
            return Outcome::Ignored;
        }
        let (version, pinned) = self.terms(task);
        if *versions.end() > self.latest || (pinned && versions != (version..=version)) {
            return Outcome::WrongVersions;
        }
        self.close(task);
        match task {
            Task::Train { slot, attempt } => {
                self.ready.push(Entry { slot, attempt, oldest: *versions.start(), masked: false, group });
                self.replace_stale(self.ready.len() - 1);
            }
            Task::Eval { index, .. } => {
                self.evaluation.as_mut().expect("its task was open").1.insert(index, group);
                let whole = self.evaluation.take_if(|(_, groups)| groups.len() as u64 == self.rules.eval_prompts);
                if let Some((version, groups)) = whole {
                    return Outcome::Evaluated(version, groups.into_values().collect());
                }
            }
        }
        Outcome::Kept
    }

    /// Reopens the slot of a result that is of no use. Returns false, and leaves the result to [`Self::finish`], if
    /// the slot is out of attempts or the task is not an open one of training.
    pub fn refuse(&mut self, task: Task) -> bool {
        let Task::Train { slot, attempt: attempt @ ..LAST_ATTEMPT } = task else { return false };
        let open = self.close(task);
        if open {
            self.unleased.insert(Task::Train { slot, attempt: attempt + 1 });
        }
        open
    }

    /// Returns whether the task was open.
    fn close(&mut self, task: Task) -> bool {
        let holder = self.leased.remove(&task);
        if let Some(holder) = holder.and_then(|id| self.servers.get_mut(&id)) {
            holder.leases.remove(&task);
        }
        self.unleased.remove(&task) || holder.is_some()
    }

    /// The next step's groups in order of slot, once they are ready and the last step's version is published.
    pub fn take(&mut self) -> Option<Vec<Entry<G>>> {
        let (step, batch) = (self.step, self.rules.batch);
        // Evaluations go one at a time.
        let held_up = self.evaluation.is_some() && self.rules.evaluates(Version(step + 1));
        let wait = self.rules.late == Late::Wait;
        let eligible = |entry: &Entry<G>| !wait || entry.slot.0 / batch == step;
        if held_up || self.latest.0 < step || (self.ready.iter().filter(|entry| eligible(entry)).count() as u64) < batch
        {
            return None;
        }
        let mut taken: Vec<_> = self.ready.extract_if(.., |entry| eligible(entry)).take(batch as usize).collect();
        taken.sort_by_key(|entry| entry.slot);
        self.step += 1;
        self.replace_stale(0);
        Some(taken)
    }

    /// With the `drift` that the learner measured in the step that made this version.
    pub fn publish(&mut self, version: Version, drift: Drift) {
        if self.rules.staleness == Staleness::Auto {
            // Where a server has room, the leases wait for weights to reach it, and so did not open too early.
            let is_full = self.servers.values().all(|server| server.granted >= server.credit);
            let unleased = self.unleased.iter().filter(|task| is_full && matches!(task, Task::Train { .. })).count();
            let backlog = Backlog { ready: self.ready_steps(), unleased: unleased as u64 / self.rules.batch };
            self.governor.finish_step(drift, backlog);
        }
        self.openings = self.openings.split_off(&version.0);
        self.latest = version;
        self.open(Some(version).filter(|version| self.rules.evaluates(*version)));
    }

    /// Opens an evaluation, if one is given, and the slots that the latest version may sample.
    fn open(&mut self, evaluation: Option<Version>) {
        if let Some(version) = evaluation {
            self.evaluation = Some((version, BTreeMap::new()));
            self.unleased.extend((0..self.rules.eval_prompts).map(|index| Task::Eval { version, index }));
        }
        let ahead = self.rules.ahead().unwrap_or(self.governor.ahead());
        let last = (self.latest.0 + ahead + 1).min(self.rules.steps);
        self.openings.extend((self.opened / self.rules.batch..last).map(|step| (step, self.latest)));
        let end = last * self.rules.batch;
        self.unleased.extend((self.opened..end).map(|slot| Task::Train { slot: Slot(slot), attempt: 0 }));
        self.opened = self.opened.max(end);
    }

    /// Whether a lease may still name this version.
    pub fn needs(&self, version: Version) -> bool {
        version == self.latest || self.pins(version)
    }

    /// Whether one may even after a newer version is published.
    pub(crate) fn pins(&self, version: Version) -> bool {
        self.evaluation.as_ref().is_some_and(|(under_test, _)| *under_test == version)
            || (self.rules.deterministic && version >= self.oldest_for(self.step))
    }

    /// Whether every step is trained and every evaluation done.
    pub fn is_over(&self) -> bool {
        self.latest.0 >= self.rules.steps && self.evaluation.is_none()
    }

    /// A lease's version, and whether it is pinned to it.
    pub(crate) fn terms(&self, task: Task) -> (Version, bool) {
        match task {
            Task::Eval { version, .. } => (version, true),
            Task::Train { slot, .. } => {
                let oldest = self.oldest_for((slot.0 / self.rules.batch).max(self.step));
                (oldest.max(self.earliest), self.rules.deterministic)
            }
        }
    }

    /// Reopens the slots of ready groups, from index `first` on, that are too stale for the earliest step that
    /// could take them.
    fn replace_stale(&mut self, first: usize) {
        let mut ready = std::mem::take(&mut self.ready);
        let stale = Vec::from_iter(ready.extract_if(first.., |entry| {
            let own_step = if self.rules.late == Late::Wait { entry.slot.0 / self.rules.batch } else { 0 };
            entry.masked = entry.oldest < self.oldest_for(own_step.max(self.step));
            entry.masked && entry.attempt < LAST_ATTEMPT
        }));
        self.ready = ready;
        for Entry { slot, attempt, .. } in stale {
            self.unleased.insert(Task::Train { slot, attempt: attempt + 1 });
        }
    }
}
