//! The scheduler over a cache of plain numbers, in which each row holds a hash of all that it was computed from.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use stagger_common::random::Seed;
use stagger_model::{CacheShape, Recency};

use super::*;
use crate::sampler::{CacheKey, Pending, Request};
use crate::sampling::Sampling;

const RECENCIES: [Recency; 3] = [Recency::None, Recency::Window(5), Recency::State];

fn limits(lanes: usize, cache_rows: usize) -> Limits {
    let (longest_sample, step_tokens, prefix_rows) = (30, 64, cache_rows);
    Limits {
        lanes,
        cache_rows,
        longest_sample,
        episodes: None,
        step_tokens,
        prefix_rows,
        exact: false,
        alone: false,
        graphs: false,
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// What a row holds: the hash of its tokens, and the oldest version that it rests on.
type Cell = (u64, u64);

struct Model {
    scheduler: Scheduler,
    size: RowCount,
    version: u64,
    rows: HashMap<u32, Cell>,
    recent: HashMap<u32, Cell>,
    stand_ins: HashMap<u32, u32>,
    read_tokens: usize,
    /// By `max_tokens`, which serves as a request's id here: the ids of its first sample, once that has ended.
    answers: HashMap<usize, Vec<u32>>,
}

impl Model {
    fn new(limits: &Limits, recency: Recency) -> Self {
        let recent = CacheShape { recency, ..Default::default() }.recent_rows(
            limits.cache_rows,
            limits.lanes,
            limits.longest_sample,
        );
        let size = RowCount { rows: limits.cache_rows, recent };
        let scheduler = Scheduler::new(limits, Rows::new(size, recency, limits.prefix_rows));
        let (rows, recent, stand_ins, answers) = Default::default();
        Self { scheduler, size, version: 0, rows, recent, stand_ins, read_tokens: 0, answers }
    }

    fn submit(&mut self, id: usize, request: Request) -> Pending {
        let (group, replies) =
            Group::new(Request { sampling: Sampling { max_tokens: id, ..Sampling::default() }, ..request });
        self.scheduler.submit(group);
        replies
    }

    fn swap(&mut self) {
        self.version += 1;
        self.scheduler.rows.unlist_all();
    }

    /// Checks all that a pass would read for these positions, and writes what it would. Where bits are exact, a row's hash
    /// says which pass computed it.
    fn compute(&mut self, place: Place, positions: Range<usize>, is_decoded: bool) {
        self.stand_ins.extend(self.scheduler.rows.news.drain(..));
        let (group, rows) = (&self.scheduler.groups[place.group], &self.scheduler.path(place).rows);
        let exact = self.scheduler.limits.exact;
        let mut cell = (0, self.version);
        for (at, row) in rows[..positions.end].iter().enumerate() {
            let is_decoded = exact && if at < positions.start { group.is_sampled(at) } else { is_decoded };
            cell.0 = hash((cell.0, group.token(place.index, at), is_decoded));
            if at >= positions.start {
                self.rows.insert(*row, cell);
                self.stand_ins.get(row).map(|recent| self.recent.insert(*recent, cell));
                continue;
            }
            assert_eq!(self.rows[row].0, cell.0, "a sequence reads a row of other tokens");
            cell.1 = cell.1.min(self.rows[row].1);
            if at + self.scheduler.rows.recency().tokens() >= positions.start {
                assert_eq!(self.recent[&self.stand_ins[row]].0, cell.0, "a recent row was taken too soon");
            }
        }
    }

    /// A sample has a length that follows from its request's id, and its tokens follow from those before them.
    fn draw(&mut self, place: Place) {
        let Group { request, sequences, .. } = &mut self.scheduler.groups[place.group];
        let (id, ids) = (request.sampling.max_tokens, &mut sequences[place.index].ids);
        ids.push((hash((&*ids, &request.prompt, place.index)) % 3) as u32);
        if ids.len() as u64 == 1 + hash((id, place.index)) % 30 {
            self.answers.entry(id).or_insert(ids.clone());
            self.scheduler.end(place, Finish::Stop);
        }
    }

    fn step(&mut self) {
        self.scheduler.sweep();
        for place in self.scheduler.start().unwrap().sequences {
            let (request, path) = (&self.scheduler.groups[place.group].request, self.scheduler.path(place));
            let is_current = path.rows[..path.computed].iter().all(|row| self.rows[row].1 == self.version);
            assert!(is_current || !request.sampled.is_empty(), "a new sequence rests on older weights");
        }
        let readings = self.scheduler.read();
        let tokens: usize = readings.iter().map(|reading| reading.positions.len()).sum();
        assert!(tokens <= self.scheduler.limits.step_tokens + readings.len() * stagger_model::CUT_EVERY);
        self.read_tokens += tokens;
        readings.iter().for_each(|own| self.compute(own.place, own.positions.clone(), own.is_refed));
        let new = Vec::from_iter(readings.iter().flat_map(|reading| self.scheduler.finish_reading(reading)));
        new.into_iter().for_each(|place| self.draw(place));

        let places = self.scheduler.grow().unwrap();
        for &place in &places {
            let computed = self.scheduler.path(place).computed;
            self.compute(place, computed - 1..computed, true);
        }
        self.scheduler.settle(&places);
        places.into_iter().for_each(|place| self.draw(place));
        self.scheduler.reply_to_ended();
    }

    fn finish(&mut self) {
        for _ in 0..20_000 {
            self.step();
            if self.scheduler.is_idle() {
                assert_eq!(
                    (self.scheduler.rows.room(), self.scheduler.free_lanes()),
                    (self.size, self.scheduler.limits.lanes)
                );
                return;
            }
        }
        panic!("a request never ends");
    }
}

fn request(prompt: Vec<u32>, samples: usize) -> Request {
    Request::new(prompt, samples, Sampling::default(), Seed::new(0))
}

#[test]
fn each_sequence_reads_its_own_tokens_no_row_is_lost_and_every_request_ends_in_any_cache_that_holds_one() {
    let mut pauses = 0;
    for seed in 0..600 {
        let below = |index: usize, limit: usize| hash((seed, index)) as usize % limit;
        let mut limits = limits(4 + below(0, 12), 150 + 29 + below(1, [20, 600][below(2, 2)]));
        limits.exact = below(3, 2) == 0;
        limits.prefix_rows = [0, 40, 9999][below(4, 3)];
        limits.step_tokens = 1 + below(5, 200);
        let mut model = Model::new(&limits, RECENCIES[seed % 3]);
        let mut pending = Vec::new();
        for id in 0..12 {
            // Prompts share a start of any length.
            let shared = below(100 + id, 140);
            let prompt = (0..1 + below(200 + id, 150)).map(|at| if at < shared { 7 } else { id as u32 }).collect();
            pending.push(model.submit(id, request(prompt, 1 + below(300 + id, 4))));
            (0..below(400 + id, 3) * below(500 + id, 9)).for_each(|_| model.step());
            match below(600 + id, 8) {
                0 => model.swap(),
                1 => drop(pending.swap_remove(below(700 + id, pending.len()))),
                _ => {}
            }
        }
        model.finish();
        assert!(pending.iter_mut().all(|replies| replies.try_recv().is_ok()));
        pauses += model.scheduler.pauses;
    }
    assert!(pauses > 300, "{pauses}");
}

#[test]
fn episodes_compute_a_token_twice_only_if_the_cache_is_short_whatever_the_weights_do() {
    for (seed, is_roomy) in (0..240).map(|seed| (seed, seed % 2 == 0)) {
        let below = |index: usize, limit: usize| hash((seed, index)) as usize % limit;
        let mut limits = if is_roomy { limits(16, 3000) } else { limits(1 + below(0, 4), 5 + 4 * 36 + below(1, 99)) };
        limits.exact = below(2, 2) == 0;
        let mut model = Model::new(&limits, RECENCIES[seed % 3]);
        let mut episodes =
            Vec::from_iter((0..8).map(|index| (CacheKey::default(), request(vec![10 + index; 5], 1), None)));
        let mut given = 8 * 5;
        for round in 0.. {
            assert!(round < 20_000, "an episode never ends");
            for (key, turn, pending) in &mut episodes {
                let id = 10 * turn.prompt[0] as usize + turn.sampled.len();
                if let Some(answer) = model.answers.remove(&id) {
                    turn.sampled.push(turn.prompt.len()..turn.prompt.len() + answer.len());
                    let reply = vec![5; 1 + below(id, 6)];
                    // The next turn also reads the last token that was sampled.
                    given += if turn.sampled.len() < 4 { 1 + reply.len() } else { 0 };
                    turn.prompt.extend([answer, reply].concat());
                    *pending = None;
                } else if pending.is_none() && below(round * 1000 + id, 5) == 0 {
                    *pending = Some(model.submit(id, Request { cache: key.watch(), ..turn.clone() }));
                }
            }
            episodes.retain(|(_, turn, _)| turn.sampled.len() < 4);
            if episodes.is_empty() {
                break;
            }
            (below(round, 20) == 0).then(|| model.swap());
            model.step();
        }
        model.finish();
        let read = model.read_tokens;
        assert!(if is_roomy { read == given } else { read >= given }, "{read} for {given} with seed {seed}");
    }
}

#[test]
fn a_shared_system_prompt_is_read_once_for_each_version() {
    for recency in RECENCIES {
        let mut model = Model::new(&Limits { step_tokens: 512, ..limits(32, 30_000) }, recency);
        for version in 1..=2 {
            let prompt = |id: usize| [vec![7; 1500], vec![10 + id as u32; 20]].concat();
            let _pending = Vec::from_iter((0..16).map(|id| model.submit(id, request(prompt(id), 4))));
            model.finish();
            // A state can be gone on from only at a multiple of 64.
            let shared = if recency == Recency::State { 1472 } else { 1500 };
            assert_eq!(model.read_tokens, version * (shared + 16 * (1520 - shared)), "{recency:?}");
            model.swap();
        }
    }
}

#[test]
fn a_short_prompt_is_answered_while_a_long_one_is_still_being_read() {
    let mut model = Model::new(&limits(2, 30_000), Recency::None);
    let _long = model.submit(0, request(vec![1; 20_000], 1));
    model.step();
    let mut short = model.submit(1, request(vec![2; 100], 1));
    (0..40).for_each(|_| model.step());
    assert!(short.try_recv().is_ok() && (1000..3000).contains(&model.read_tokens));
}
