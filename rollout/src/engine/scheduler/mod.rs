//! Decides which sequences run, and which cache rows they have. It holds no tensors.
//!
//! A sequence first *reads* whatever of its prompt is not in the cache, a chunk in each step, and then decodes. A group's
//! first sequence reads for all. A sequence takes one more row with each token, and nothing is set aside for tokens that
//! may never come.
//!
//! When rows run out, the prefix cache gives up its idle ones first. Then episodes that wait for their next turn let go of
//! theirs. Last, the youngest sequences are paused: they give their rows up, keep their tokens, and read them again when
//! there is room. So the oldest always moves on, and every request ends.

mod admission;
mod group;
mod reading;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Weak;

use anyhow::{Result, ensure};
use group::State;
pub use group::{Group, Sequence};
pub use reading::Reading;

use super::limits::Limits;
use super::pool::Pool;
use super::rows::{Path, RowCount, Rows};
use crate::sampling::Finish;

const TOO_LARGE: &str = "a request is larger than the whole engine";

/// A sequence, until the next call of [`Scheduler::reply_to_ended`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub group: usize,
    pub index: usize,
}

/// What an episode had computed when its last turn ended. It outlasts a change of weights, as a running sequence does.
struct Kept {
    key: Weak<()>,
    tokens: Vec<u32>,
    path: Path,
}

pub struct Scheduler {
    limits: Limits,
    pub rows: Rows,
    /// Each sequence that runs, or follows one that does, has one.
    tables: Pool,
    waiting: VecDeque<Group>,
    /// From the oldest to the youngest.
    pub groups: Vec<Group>,
    /// From the longest wait to the shortest.
    kept: VecDeque<Kept>,
    /// The next to start found no room, and nothing has happened since that could have made some.
    is_stuck: bool,
    paused: usize,
    /// How often a sequence has been paused.
    pub pauses: u64,
}

impl Scheduler {
    pub fn new(limits: &Limits, rows: Rows) -> Self {
        Self {
            limits: limits.clone(),
            rows,
            tables: Pool::new(limits.lanes),
            waiting: VecDeque::new(),
            groups: Vec::new(),
            kept: VecDeque::new(),
            is_stuck: false,
            paused: 0,
            pauses: 0,
        }
    }

    pub fn submit(&mut self, group: Group) {
        self.waiting.insert(self.waiting.partition_point(|other| other.request.task <= group.request.task), group);
        self.is_stuck = false;
    }

    /// Ends the requests that nobody waits for any more, and frees the rows of episodes that are over.
    pub fn sweep(&mut self) {
        let waited = self.waiting.len();
        self.waiting.retain(|group| !group.replies.is_closed());
        self.is_stuck &= self.waiting.len() == waited;
        for group in (0..self.groups.len()).rev() {
            if self.groups[group].replies.is_closed() {
                (0..self.groups[group].sequences.len())
                    .for_each(|index| self.end(Place { group, index }, Finish::Stop));
                self.groups.remove(group);
            }
        }
        while let Some(at) = self.kept.iter().position(|kept| kept.key.strong_count() == 0) {
            self.drop_kept(at);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.groups.is_empty()
    }

    /// Lanes that no request has claimed. There are none while the cache is too full for those that have.
    pub fn free_lanes(&self) -> usize {
        let waiting: usize = self.waiting.iter().map(|group| group.request.samples).sum();
        if self.paused > 0 { 0 } else { self.tables.free().saturating_sub(waiting) }
    }

    pub fn sequence(&mut self, place: Place) -> &mut Sequence {
        &mut self.groups[place.group].sequences[place.index]
    }

    /// Those that have read all that they must, from the oldest to the youngest.
    pub fn decoding(&self) -> Vec<Place> {
        self.places(|group, index| group.sequences[index].path().is_some() && !group.is_reading(index))
    }

    /// Whether all of those can take one more row, once waiting episodes have given theirs up.
    pub fn finds_room_to_grow(&mut self) -> bool {
        self.finds_room(|own| own.for_decoding(1))
    }

    /// Gives each sequence of the next decode step one more row, after pausing as many as it takes.
    pub fn grow(&mut self) -> Result<Vec<Place>> {
        while !self.finds_room_to_grow() {
            self.pause_youngest();
            ensure!(!self.running().is_empty(), TOO_LARGE);
        }
        let places = self.decoding();
        places.iter().for_each(|place| self.with_path(*place, |rows, path, _| rows.advance(path, 1)));
        Ok(places)
    }

    /// After the pass for these sequences has been started.
    pub fn settle(&mut self, places: &[Place]) {
        places.iter().for_each(|place| self.with_path(*place, |rows, path, _| rows.settle(path)));
    }

    pub fn end(&mut self, place: Place, finish: Finish) {
        self.stop(place, State::Ended(finish));
    }

    /// Answers each request whose sequences have all ended.
    pub fn reply_to_ended(&mut self) {
        self.groups.extract_if(.., |group| group.has_ended()).for_each(Group::reply);
    }

    fn pause_youngest(&mut self) {
        self.stop(self.running().pop().expect("something holds the rows"), State::Paused);
        self.paused += 1;
        self.pauses += 1;
    }

    fn stop(&mut self, place: Place, state: State) {
        let has_ended = matches!(state, State::Ended(_));
        // A later request may go on from a lone answer. None does from one of a group's.
        if !has_ended || self.groups[place.group].request.samples == 1 {
            self.list(place);
        }
        self.is_stuck = false;
        let group = &mut self.groups[place.group];
        let sequence = &mut group.sequences[place.index];
        sequence.awaited_lane = None;
        match std::mem::replace(&mut sequence.state, state) {
            State::Running { table, path } => {
                self.tables.give_back(table);
                let key = group.request.cache.clone();
                // Where bits depend on the batch, rows that were kept would differ from rows that were computed again.
                if has_ended && key.strong_count() > 0 && !self.limits.alone {
                    let tokens = (0..path.computed).map(|at| group.token(place.index, at)).collect();
                    self.kept.push_back(Kept { key, tokens, path });
                } else {
                    self.rows.release(path);
                }
            }
            State::Following { table } => self.tables.give_back(table),
            State::Paused => self.paused -= 1,
            State::Ended(_) => {}
        }
    }

    /// Puts all that a sequence has computed in the prefix cache.
    fn list(&mut self, place: Place) {
        let exact = self.limits.exact;
        self.with_path(place, |rows, path, group| {
            let known = group.request.prompt.len() + group.sequences[place.index].ids.len();
            rows.list(path, known, |at| group.key(place.index, at, exact));
        });
    }

    /// Does nothing unless the sequence is running.
    fn with_path(&mut self, place: Place, work: impl FnOnce(&mut Rows, &mut Path, &Group)) {
        let mut state = std::mem::replace(&mut self.sequence(place).state, State::Paused);
        if let State::Running { path, .. } = &mut state {
            work(&mut self.rows, path, &self.groups[place.group]);
        }
        self.sequence(place).state = state;
    }

    /// Whether what is `needed` is there, once waiting episodes have given theirs up. The one that began to wait last goes
    /// first, since the others will be back sooner.
    fn finds_room(&mut self, needed: impl Fn(&Self) -> RowCount) -> bool {
        while !self.rows.has(needed(self)) {
            let Some(last) = self.kept.len().checked_sub(1) else { return false };
            self.drop_kept(last);
        }
        true
    }

    fn drop_kept(&mut self, at: usize) {
        self.rows.release(self.kept.remove(at).expect("it was just found").path);
        self.is_stuck = false;
    }

    /// What the decoding sequences take if each grows by so many tokens.
    fn for_decoding(&self, tokens: usize) -> RowCount {
        let growth = |place: Place| self.rows.for_growth(self.path(place), tokens);
        self.decoding().into_iter().map(growth).fold(RowCount::default(), std::ops::Add::add)
    }

    fn path(&self, place: Place) -> &Path {
        self.groups[place.group].sequences[place.index].table_and_path().1
    }

    fn running(&self) -> Vec<Place> {
        self.places(|group, index| group.sequences[index].path().is_some())
    }

    /// From the oldest to the youngest.
    fn places(&self, wanted: impl Fn(&Group, usize) -> bool) -> Vec<Place> {
        let mut places = Vec::new();
        for (group, own) in self.groups.iter().enumerate() {
            let indices = (0..own.sequences.len()).filter(|index| wanted(own, *index));
            places.extend(indices.map(|index| Place { group, index }));
        }
        places
    }
}
