//! Decides which sequences run, and which cache rows they have. It holds no tensors.
//!
//! A group shares its prompt's rows, and a sequence takes one more row with each token. Nothing is set aside for
//! tokens that may never come. When the rows run out, the youngest sequences are paused: they give their rows up, keep
//! their tokens, and are computed again when there is room. So the oldest always moves on, and every request ends.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use stagger_common::Trajectory;

use crate::pool::Pool;
use crate::{Limits, Request};

/// No more sequences start in one step once it has this many tokens, which bounds its memory.
pub const PREFILL_TOKENS: usize = 1024;
/// A paused sequence goes on only if all can then grow by this many tokens, so that it is not paused again at once.
const HEADROOM: usize = 16;

pub struct Group<Id> {
    id: Id,
    pub request: Request,
    /// Empty while none of its sequences is running.
    pub prompt_rows: Vec<u32>,
    pub sequences: Vec<Sequence>,
}

pub struct Sequence {
    pub sample: Trajectory,
    state: State,
}

enum State {
    /// Its table lists the prompt's rows and then `rows`, which are those of the tokens that were fed.
    Running {
        table: u32,
        rows: Vec<u32>,
    },
    Paused,
    Ended,
}

/// A sequence, until the next call of [`Scheduler::take_ended`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub group: usize,
    pub index: usize,
}

/// Sequences that were just given rows, and the groups whose prompts were.
#[derive(Default)]
pub struct Starting {
    pub groups: Vec<usize>,
    pub sequences: Vec<Place>,
    pub tokens: usize,
}

pub struct Scheduler<Id> {
    lanes: usize,
    alone: bool,
    rows: Pool,
    /// Each running sequence has one.
    tables: Pool,
    waiting: VecDeque<(Id, Request)>,
    /// From the oldest to the youngest.
    pub groups: Vec<Group<Id>>,
    paused: usize,
    /// How often a sequence has been paused.
    pub pauses: u64,
}

impl Sequence {
    /// Of a running sequence.
    pub fn table_and_rows(&self) -> (usize, &[u32]) {
        let State::Running { table, rows } = &self.state else { panic!("the sequence is not running") };
        (*table as usize, rows)
    }

    fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }
}

impl<Id> Scheduler<Id> {
    pub fn new(limits: &Limits) -> Self {
        Self {
            lanes: limits.lanes,
            alone: limits.alone,
            rows: Pool::new(limits.cache_rows),
            tables: Pool::new(limits.lanes),
            waiting: VecDeque::new(),
            groups: Vec::new(),
            paused: 0,
            pauses: 0,
        }
    }

    pub fn submit(&mut self, id: Id, request: Request) {
        self.waiting.push_back((id, request));
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.groups.is_empty()
    }

    /// Lanes that no request has claimed. There are none while the cache is too full for those that have.
    pub fn free_lanes(&self) -> usize {
        let waiting: usize = self.waiting.iter().map(|(_, request)| request.samples).sum();
        if self.paused > 0 { 0 } else { self.tables.free().saturating_sub(waiting) }
    }

    pub fn sequence(&mut self, place: Place) -> &mut Sequence {
        &mut self.groups[place.group].sequences[place.index]
    }

    /// Gives rows to the paused sequences that fit or, if none is paused, to the waiting requests that do.
    pub fn start(&mut self) -> Starting {
        let mut starting = Starting::default();
        if self.paused > 0 {
            self.resume(&mut starting);
        } else {
            self.admit(&mut starting);
        }
        starting
    }

    fn resume(&mut self, starting: &mut Starting) {
        for place in self.places(|sequence| matches!(sequence.state, State::Paused)) {
            let Group { request, prompt_rows, sequences, .. } = &self.groups[place.group];
            let needed = request.prompt.len() - prompt_rows.len() + sequences[place.index].sample.tokens.len();
            if needed + HEADROOM * self.running() > self.rows.free() || starting.tokens >= PREFILL_TOKENS {
                return;
            }
            self.paused -= 1;
            self.run(place, starting);
        }
    }

    fn admit(&mut self, starting: &mut Starting) {
        while let Some((_, request)) = self.waiting.front()
            && request.samples <= self.tables.free()
            && starting.tokens < PREFILL_TOKENS
            && !(self.alone && self.running() > 0)
            && let next_step = if self.running() > 0 { self.running() + request.samples } else { 0 }
            && request.prompt.len() + next_step <= self.rows.free()
        {
            let (id, request) = self.waiting.pop_front().expect("it was just seen");
            let (group, samples) = (self.groups.len(), request.samples);
            let sequences =
                (0..samples).map(|_| Sequence { sample: Trajectory::default(), state: State::Paused }).collect();
            self.groups.push(Group { id, request, prompt_rows: Vec::new(), sequences });
            (0..samples).for_each(|index| self.run(Place { group, index }, starting));
        }
    }

    /// Gives a sequence a table, and rows for all its tokens but the last, which the next decode step feeds.
    fn run(&mut self, place: Place, starting: &mut Starting) {
        let group = &mut self.groups[place.group];
        if group.prompt_rows.is_empty() {
            group.prompt_rows = self.rows.take_many(group.request.prompt.len());
            starting.groups.push(place.group);
            starting.tokens += group.prompt_rows.len();
        }
        let sequence = &mut group.sequences[place.index];
        let rows = self.rows.take_many(sequence.sample.tokens.len().saturating_sub(1));
        starting.tokens += rows.len();
        starting.sequences.push(place);
        sequence.state = State::Running { table: self.tables.take(), rows };
    }

    /// Gives each sequence of the next decode step one more row, after pausing as many as it takes.
    pub fn grow(&mut self) -> Result<Vec<Place>> {
        let mut places = self.places(Sequence::is_running);
        while places.len() > self.rows.free() {
            self.stop(places.pop().expect("there are more than none"), State::Paused);
            self.paused += 1;
            self.pauses += 1;
        }
        ensure!(!places.is_empty(), "a request is larger than the whole engine");
        for place in &places {
            let row = self.rows.take();
            if let State::Running { rows, .. } = &mut self.sequence(*place).state {
                rows.push(row);
            }
        }
        Ok(places)
    }

    pub fn end(&mut self, place: Place) {
        self.stop(place, State::Ended);
    }

    /// The groups whose sequences have all ended.
    pub fn take_ended(&mut self) -> Vec<(Id, Vec<Trajectory>)> {
        let has_ended = |sequence: &Sequence| matches!(sequence.state, State::Ended);
        let ended = self.groups.extract_if(.., |group| group.sequences.iter().all(has_ended));
        ended.map(|group| (group.id, group.sequences.into_iter().map(|sequence| sequence.sample).collect())).collect()
    }

    fn stop(&mut self, place: Place, state: State) {
        let group = &mut self.groups[place.group];
        if let State::Running { table, rows } = std::mem::replace(&mut group.sequences[place.index].state, state) {
            self.tables.give_back(&[table]);
            self.rows.give_back(&rows);
        }
        if !group.sequences.iter().any(Sequence::is_running) {
            self.rows.give_back(&std::mem::take(&mut group.prompt_rows));
        }
    }

    fn running(&self) -> usize {
        self.lanes - self.tables.free()
    }

    /// From the oldest to the youngest.
    fn places(&self, wanted: impl Fn(&Sequence) -> bool) -> Vec<Place> {
        let mut places = Vec::new();
        for (group, Group { sequences, .. }) in self.groups.iter().enumerate() {
            let indices = (0..sequences.len()).filter(|index| wanted(&sequences[*index]));
            places.extend(indices.map(|index| Place { group, index }));
        }
        places
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use stagger_common::random::Stream;

    use super::*;

    #[test]
    fn no_row_has_two_owners_or_is_lost_and_every_request_ends_in_any_cache_that_holds_one_sequence() {
        let mut pauses = 0;
        for stream in (0..300).map(Stream::new) {
            let below = |index: usize, limit: u64| (stream.bits(index as u64) % limit) as usize;
            let length = |id: usize, index: usize| 1 + below(1000 + 10 * id + index, 30);
            let (lanes, cache_rows) = (4 + below(0, 20), 10 + 29 + below(1, 200));
            let limits = Limits { lanes, cache_rows, max_new_tokens: 30, alone: false, replay: None, nucleus: None };
            let mut scheduler = Scheduler::new(&limits);
            for id in 0..8 {
                let prompt = vec![0; 1 + below(10 + id, 10)];
                scheduler.submit(id, Request { prompt, samples: 1 + below(20 + id, 4), temperature: 1.0, stream });
            }
            let mut ended = 0;
            for _ in 0..10_000 {
                let mut places = scheduler.start().sequences;
                if places.is_empty() {
                    places = scheduler.grow().unwrap();
                } else {
                    places.retain(|place| scheduler.sequence(*place).sample.tokens.is_empty());
                }
                let mut held = Vec::<u32>::new();
                for Group { prompt_rows, sequences, .. } in &scheduler.groups {
                    let running = sequences.iter().filter(|sequence| sequence.is_running());
                    held.extend(running.flat_map(|sequence| sequence.table_and_rows().1).chain(prompt_rows));
                }
                assert_eq!(BTreeSet::from_iter(&held).len(), held.len());
                assert_eq!(held.len() + scheduler.rows.free(), cache_rows);
                for place in places {
                    let (id, sequence) = (scheduler.groups[place.group].id, scheduler.sequence(place));
                    assert_eq!(sequence.table_and_rows().1.len(), sequence.sample.tokens.len());
                    sequence.sample.tokens.push(0);
                    if sequence.sample.tokens.len() == length(id, place.index) {
                        scheduler.end(place);
                    }
                }
                ended += scheduler.take_ended().len();
                if scheduler.is_idle() {
                    break;
                }
            }
            assert_eq!((ended, scheduler.rows.free(), scheduler.free_lanes()), (8, cache_rows, lanes));
            pauses += scheduler.pauses;
        }
        assert!(pauses > 300);
    }
}
