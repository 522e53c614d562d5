//! The event loop: servers that decode all their sequences in step, one learner, and the ledger between them.

use std::collections::{BTreeMap, BTreeSet};

use stagger_common::config::Staleness;
use stagger_common::{Config, Status, Task, Version};
use stagger_coordinator::Drift;
use stagger_coordinator::ledger::{Grant, Ledger, Rules, ServerId};

use super::{Layout, Prediction, Workload};

/// The bits of a time or a length. For numbers from 0 up they sort as the numbers do.
type Key = u64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Published,
    Arrived(Version),
    SequenceEnded(ServerId),
}

#[derive(Default)]
struct Server {
    /// Decode steps done by `since`, which may lie ahead while it prefills or swaps.
    steps: f64,
    since: f64,
    /// The step at which each sequence ends, with its task and its index.
    sequences: BTreeSet<(Key, Task, usize)>,
    /// Each running group's first version, its tokens, and how many of its sequences are left.
    groups: BTreeMap<Task, (Version, f64, usize)>,
    received: u64,
    /// The time of its entry among the events.
    due: Option<Key>,
}

pub struct Cluster<'a> {
    workload: &'a Workload,
    layout: &'a Layout,
    group_size: usize,
    /// A group is its number of tokens.
    ledger: Ledger<f64>,
    servers: BTreeMap<ServerId, Server>,
    events: BTreeSet<(Key, Event)>,
    now: f64,
    /// The version that the servers hold.
    held: Version,
    lane_s: f64,
}

impl<'a> Cluster<'a> {
    pub fn new(workload: &'a Workload, layout: &'a Layout, staleness: Staleness) -> Self {
        let config = Config {
            prompts_per_step: layout.batch,
            steps: layout.steps,
            late: layout.late,
            staleness,
            max_staleness: layout.max_staleness,
            ..Config::default()
        };
        let mut ledger = Ledger::new(Rules::new(&config, 0));
        let servers = (0..layout.rollouts).map(|_| (ledger.join(), Server::default())).collect();
        let (events, group_size) = ([(0, Event::Arrived(Version(0)))].into(), workload.group_size());
        Self { workload, layout, group_size, ledger, servers, events, now: 0.0, held: Version(0), lane_s: 0.0 }
    }

    pub fn run(mut self) -> Prediction {
        let Layout { rollouts, learners, lanes, batch, steps, .. } = *self.layout;
        // The end and the tokens of each step taken.
        let (mut taken, mut lag, mut training_s) = (Vec::<(f64, f64)>::new(), 0, 0.0);
        let mut bounds = 0;
        while !self.ledger.is_over() {
            let (at, event) = self.events.pop_first().expect("the ledger never deadlocks");
            self.now = f64::from_bits(at);
            match event {
                Event::Published => {
                    let version = Version(taken.len() as u64);
                    self.ledger.publish(version, Drift::default());
                    self.events.insert(((self.now + self.workload.transfer_s).to_bits(), Event::Arrived(version)));
                }
                Event::Arrived(version) => {
                    let pause = if version == self.held { 0.0 } else { self.workload.swap_s };
                    self.held = version;
                    for id in self.servers.keys().copied().collect::<Vec<_>>() {
                        self.change(id, |server| server.since += pause);
                    }
                }
                Event::SequenceEnded(id) => self.end_sequence(id),
            }
            // All that happens at one instant happens before anything is decided.
            if self.events.first().is_some_and(|(next, _)| *next == at) {
                continue;
            }
            if let Some(entries) = self.ledger.take() {
                let costs = &self.workload.group_train_s;
                let duration = costs[taken.len() % costs.len()] * batch as f64 / learners as f64;
                lag += entries.iter().map(|entry| taken.len() as u64 - entry.oldest.0).sum::<u64>();
                bounds += self.ledger.bound(taken.len() as u64).unwrap_or_default();
                taken.push((self.now + duration, entries.iter().map(|entry| entry.group).sum()));
                training_s += duration;
                self.events.insert(((self.now + duration).to_bits(), Event::Published));
            }
            self.ledger.grant(self.now).into_iter().for_each(|grant| self.start(grant));
        }
        let (groups, (start, counted)) =
            (steps as f64 * batch as f64, if steps > 1 { (taken[0].0, &taken[1..]) } else { (0.0, &taken[..]) });
        Prediction {
            time_s: self.now,
            samples_per_s: groups * self.group_size as f64 / self.now,
            tokens_per_s: counted.iter().map(|(_, tokens)| tokens).sum::<f64>() / (self.now - start),
            lag_mean: lag as f64 / groups,
            bound_mean: bounds as f64 / steps as f64,
            lane_utilisation: self.lane_s / (self.now * (rollouts * lanes) as f64),
            learner_utilisation: training_s / self.now,
        }
    }

    fn start(&mut self, Grant { server, task, .. }: Grant) {
        let Task::Train { slot, attempt } = task else { unreachable!("a simulation evaluates nothing") };
        let (workload, version) = (self.workload, self.held);
        let (prompt, lengths) = workload.group(slot.0, attempt);
        self.change(server, |server| {
            server.received += 1;
            server.since += prompt * workload.prefill_token_s;
            server.groups.insert(task, (version, lengths.iter().sum(), lengths.len()));
            for (index, length) in lengths.iter().enumerate() {
                server.sequences.insert((
                    (server.steps + (length - workload.free_tokens()).max(0.0)).to_bits(),
                    task,
                    index,
                ));
            }
        });
    }

    fn end_sequence(&mut self, id: ServerId) {
        let mut finished = None;
        self.change(id, |server| {
            let (_, task, _) = server.sequences.pop_first().expect("the event is for this sequence");
            let (version, tokens, left) = server.groups.remove(&task).expect("its group is running");
            if left == 1 {
                finished = Some((task, version, tokens));
            } else {
                server.groups.insert(task, (version, tokens, left - 1));
            }
        });
        if let Some((task, version, tokens)) = finished {
            self.ledger.finish(task, version..=self.held, tokens);
        }
    }

    /// Brings a server up to now, changes it, and tells the ledger and the event queue.
    fn change(&mut self, id: ServerId, change: impl FnOnce(&mut Server)) {
        let (server, [fixed, each]) = (self.servers.get_mut(&id).expect("no server leaves"), self.workload.decode_s);
        let step_s = |server: &Server| fixed + each * server.sequences.len() as f64;
        if self.now > server.since {
            if !server.sequences.is_empty() {
                server.steps += (self.now - server.since) / step_s(server).max(f64::MIN_POSITIVE);
                self.lane_s += (self.now - server.since) * server.sequences.len() as f64;
            }
            server.since = self.now;
        }
        change(server);

        if let Some(due) = server.due {
            self.events.remove(&(due, Event::SequenceEnded(id)));
        }
        let first_end = server.sequences.first().map(|(end, ..)| f64::from_bits(*end));
        server.due = first_end.map(|end| (server.since + (end - server.steps).max(0.0) * step_s(server)).to_bits());
        self.events.extend(server.due.map(|due| (due, Event::SequenceEnded(id))));
        let credit =
            server.received + (self.layout.lanes.saturating_sub(server.sequences.len()) / self.group_size) as u64;
        let status = Status { version: Some(self.held), credit, idle_credit: credit, ..Status::default() };
        self.ledger.heartbeat(id, &status, self.now);
    }
}
