//! The ledger under random timing, with servers that are lost, freeze, lag behind or deliver late, and with restarts.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use stagger_common::config::{Late, Staleness};
use stagger_common::{Slot, Status, Task, Version};
use stagger_coordinator::Drift;
use stagger_coordinator::ledger::{Grant, Ledger, Outcome, Rules, ServerId};

struct Server {
    id: ServerId,
    lanes: usize,
    version: Version,
    frozen: bool,
    received: u64,
    progress: u64,
    /// Each lease, and the version that its first token was drawn with.
    running: Vec<(Task, Version)>,
}

/// Checks the promises with its own arithmetic, from what it knows to have happened.
struct World {
    rules: Rules,
    /// A group is the version of its oldest token.
    ledger: Ledger<Version>,
    servers: Vec<Server>,
    now: f64,
    latest: Version,
    training: bool,
    trained: BTreeSet<Slot>,
    evaluated: Vec<Version>,
    /// What the ledger gave as each step's bound when it first leased one of its slots.
    promised: BTreeMap<u64, Option<u64>>,
}

impl World {
    fn new(rules: Rules) -> Self {
        let (ledger, trained) = (Ledger::new(rules.clone()), BTreeSet::new());
        Self {
            rules,
            ledger,
            servers: vec![],
            now: 0.0,
            latest: Version(0),
            training: false,
            trained,
            evaluated: vec![],
            promised: BTreeMap::new(),
        }
    }

    fn join(&mut self, lanes: usize) {
        let (id, version) = (self.ledger.join(), self.latest);
        self.servers.push(Server { id, lanes, version, frozen: false, received: 0, progress: 0, running: vec![] });
    }

    fn heartbeat(&mut self, index: usize) {
        let server = &mut self.servers[index];
        server.progress += u64::from(!server.running.is_empty());
        let credit = server.received + server.lanes.saturating_sub(server.running.len()) as u64;
        let status = Status {
            version: Some(server.version),
            credit,
            idle_credit: credit,
            held: server.running.iter().map(|(task, _)| *task).collect(),
            progress: server.progress,
            ..Status::default()
        };
        self.ledger.heartbeat(server.id, &status, self.now);
    }

    fn deal(&mut self) {
        for Grant { server, task, version, pinned } in self.ledger.grant(self.now) {
            let server = self.servers.iter_mut().find(|own| own.id == server).unwrap();
            assert!(server.running.len() < server.lanes, "a lease went to a full server");
            assert!(if pinned {
                self.ledger.needs(version) && version <= self.latest
            } else {
                version <= server.version
            });
            if let Task::Train { slot, .. } = task
                && let step = slot.0 / self.rules.batch
                && step >= self.latest.0
            {
                self.promised.entry(step).or_insert(self.ledger.bound(step));
            }
            server.received += 1;
            server.running.push((task, if pinned { version } else { server.version }));
        }
    }

    fn deliver(&mut self, index: usize, which: usize) {
        let server = &mut self.servers[index];
        let Some(which) = which.checked_rem(server.running.len()) else { return };
        let (task, oldest) = server.running.remove(which);
        let pinned = self.rules.deterministic || matches!(task, Task::Eval { .. });
        match self.ledger.finish(task, oldest..=if pinned { oldest } else { server.version }, oldest) {
            Outcome::Evaluated(version, groups) => {
                assert_eq!(groups, vec![version; self.rules.eval_prompts as usize]);
                self.evaluated.push(version);
            }
            outcome => assert_ne!(outcome, Outcome::WrongVersions),
        }
    }

    fn learn(&mut self, drift: f64) {
        if std::mem::take(&mut self.training) {
            assert!(self.ledger.take().is_none(), "a batch was given out before the last one's version");
            self.latest.0 += 1;
            let drift = Drift { lag: Some(1.0), masked_share: Some(drift), ess: Some(1.0 - drift * drift) };
            return self.ledger.publish(self.latest, drift);
        }
        let (Some(entries), step, batch) = (self.ledger.take(), self.latest.0, self.rules.batch) else { return };
        self.training = true;
        assert_eq!(entries.len() as u64, batch);
        let bound = self.ledger.bound(step);
        assert!(self.promised.get(&step).is_none_or(|promised| *promised == bound), "a bound changed");
        match self.rules.staleness {
            Staleness::Bounded(k) => assert_eq!(bound, Some(k)),
            Staleness::Auto => assert!(bound.unwrap() <= self.rules.max_staleness),
            Staleness::Unbounded => assert_eq!(bound, None),
        }
        for entry in entries {
            assert!(self.trained.insert(entry.slot), "{:?} was trained twice", entry.slot);
            if let Some(k) = bound {
                assert_eq!(entry.masked, step - entry.group.0 > k, "a lag above k was trained on");
                assert!(!self.rules.deterministic || entry.group.0 == step.saturating_sub(k));
            }
            assert!(!entry.masked || entry.attempt == 3);
            assert!(self.rules.late == Late::Drop || (entry.slot.0 / batch == step && entry.attempt == 0));
        }
    }

    fn act(&mut self, (action, server, which): (u8, usize, usize)) {
        let index = server.checked_rem(self.servers.len());
        match (action, index.filter(|index| !self.servers[*index].frozen), index) {
            (0..25, Some(index), _) => self.heartbeat(index),
            (25..55, Some(index), _) => self.deliver(index, which),
            (55..65, Some(index), _) => self.servers[index].version = self.latest,
            (65..85, ..) => self.learn(if which == 5 { 0.3 } else { 0.0 }),
            (85..90, ..) => self.now += which as f64,
            (90..93, _, Some(index)) => self.servers[index].frozen ^= true,
            (93..95, _, Some(index)) => self.ledger.leave(self.servers.remove(index).id),
            (95..99, ..) => self.join(1 + which),
            (99, ..) if !self.training => {
                self.rules.max_staleness = which as u64;
                self.ledger = Ledger::resume(self.rules.clone(), &self.ledger.position());
                self.servers.clear();
                self.promised.clear();
            }
            _ => {}
        }
        self.ledger.expire(self.now);
        self.deal();
    }
}

fn rules() -> impl Strategy<Value = Rules> {
    let staleness = prop_oneof![4 => (0..4u64).prop_map(Staleness::Bounded), 3 => Just(Staleness::Auto), 1 => Just(Staleness::Unbounded)];
    (1..5u64, 1..14u64, staleness, 0..3u8, 0..4u64).prop_map(|(batch, steps, staleness, mode, eval_every)| Rules {
        batch,
        steps,
        staleness,
        late: if mode == 0 { Late::Drop } else { Late::Wait },
        deterministic: mode == 1 && matches!(staleness, Staleness::Bounded(_)),
        max_staleness: steps % 6,
        has_trust_region: batch % 2 == 0,
        run_ahead: 2,
        lease_timeout_s: 5.0,
        eval_every,
        eval_prompts: 2,
    })
}

proptest! {
    #![proptest_config(Config { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_lag_above_k_each_slot_once_and_no_deadlock(
        rules in rules(),
        actions in prop::collection::vec((0..100u8, 0..8usize, 0..6usize), 0..800),
    ) {
        let mut world = World::new(rules.clone());
        world.join(3);
        actions.into_iter().for_each(|action| world.act(action));
        // Whatever came before, one healthy server finishes the run while the others sit on their leases for good.
        world.join(1);
        let healthy = world.servers.len() - 1;
        for _ in 0..3000 {
            if world.ledger.is_over() {
                break;
            }
            [(55, 0), (0, 0), (25, 0), (65, 0), (85, 1)].into_iter().for_each(|(act, which)| world.act((act, healthy, which)));
        }
        prop_assert!(world.ledger.is_over(), "deadlock");
        prop_assert_eq!(world.trained, (0..rules.steps * rules.batch).map(Slot).collect::<BTreeSet<_>>());
        let due = (0..=rules.steps).filter(|step| rules.eval_every > 0 && (step % rules.eval_every == 0 || *step == rules.steps));
        prop_assert_eq!(world.evaluated, due.map(Version).collect::<Vec<_>>());
    }
}

fn world(settings: &str, lanes: &[usize]) -> World {
    let mut world = World::new(Rules::new(&stagger_common::Config::from_toml(settings).unwrap(), 0));
    lanes.iter().for_each(|lanes| world.join(*lanes));
    (0..lanes.len()).for_each(|index| world.heartbeat(index));
    world
}

#[test]
fn open_slots_are_dealt_evenly_lowest_first_and_only_within_the_bound() {
    let mut held = BTreeMap::<_, Vec<_>>::new();
    for grant in world("prompts_per_step = 3\nstaleness = 1", &[9, 9, 1]).ledger.grant(0.0) {
        held.entry(grant.server).or_default().push(stagger_proto::wire::Task::from(grant.task).slot);
    }
    assert_eq!(held.into_values().collect::<Vec<_>>(), [vec![0, 3], vec![1, 4], vec![2]]);
}

#[test]
fn only_progress_renews_a_lease() {
    for (progress, reissued) in [(0, 1), (1, 0)] {
        let mut world = world("prompts_per_step = 1\nstaleness = 0\nrollout.lease_timeout_s = 10", &[1, 1]);
        let grant = world.ledger.grant(0.0)[0];
        world.ledger.heartbeat(grant.server, &Status { held: vec![grant.task], progress, ..Status::default() }, 9.0);
        world.ledger.expire(11.0);
        assert_eq!(world.ledger.grant(11.0).len(), reissued);
    }
}

#[test]
fn a_slot_that_keeps_coming_back_stale_is_masked_on_its_fourth_attempt() {
    let mut ledger = world("prompts_per_step = 1\nstaleness = 0\nlate = 'drop'", &[]).ledger;
    let finish = |ledger: &mut Ledger<Version>, slot, attempt, newest| {
        ledger.finish(Task::Train { slot: Slot(slot), attempt }, Version(0)..=Version(newest), Version(0))
    };
    assert_eq!(finish(&mut ledger, 0, 0, 1), Outcome::WrongVersions);
    assert_eq!([finish(&mut ledger, 0, 0, 0), finish(&mut ledger, 0, 0, 0)], [Outcome::Kept, Outcome::Ignored]);
    assert!(!ledger.take().unwrap()[0].masked);
    ledger.publish(Version(1), Drift::default());
    for attempt in 0..4 {
        assert!(ledger.take().is_none());
        assert_eq!(finish(&mut ledger, 1, attempt, 1), Outcome::Kept);
    }
    let entry = ledger.take().unwrap().remove(0);
    assert!(entry.masked && entry.attempt == 3);
}
