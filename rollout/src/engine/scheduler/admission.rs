//! Which sequences start, and on which rows of the cache.

use anyhow::{Result, ensure};
use stagger_model::{CUT_EVERY, Recency};

use super::{Group, Kept, Place, Scheduler, State, TOO_LARGE};
use crate::engine::rows::{Path, RowCount, Rows};

/// A paused sequence goes on only if all can then grow by this many tokens, so that it is not paused again at once.
const HEADROOM: usize = 16;
/// A request waits for another to compute a prefix that they share, if it is at least this long.
const WORTH_WAITING: usize = 4;

/// Sequences that were just given rows.
#[derive(Default)]
pub struct Started {
    pub sequences: Vec<Place>,
    /// Of the new requests among them: their prompts' tokens, and how many of those were in the cache.
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
}

/// As [`Rows::find`], among the first `most` tokens of a group's sequence, and up to a place where a pass may start.
fn find_rows(rows: &mut Rows, group: &Group, index: usize, most: usize, exact: bool) -> (Path, usize) {
    let (path, listed) = rows.find(group.is_long, (0..most).map(|at| group.key(index, at, exact)));
    let cut = group.cuts_around(path.computed).start;
    if cut == path.computed {
        return (path, listed);
    }
    let shorter = find_rows(rows, group, index, cut, exact);
    rows.release(path);
    shorter
}

impl Scheduler {
    /// Gives rows to the paused sequences that fit or, if none is paused, to the waiting requests that do.
    pub fn start(&mut self) -> Result<Started> {
        let mut started = Started::default();
        if self.is_stuck {
            return Ok(started);
        } else if self.paused > 0 {
            self.resume(&mut started);
        } else {
            self.admit(&mut started);
        }
        ensure!(!self.is_stuck || !self.running().is_empty(), TOO_LARGE);
        Ok(started)
    }

    fn resume(&mut self, started: &mut Started) {
        for place in self.places(|group, index| matches!(group.sequences[index].state, State::Paused)) {
            let group = &self.groups[place.group];
            let length = group.to_read(place.index);
            // Before its first token, it needs the logits of the prompt's last.
            let most = length - usize::from(group.sequences[place.index].ids.is_empty());
            let (mut path, _) = find_rows(&mut self.rows, group, place.index, most, self.limits.exact);
            if !self.reserves(&mut path, length, HEADROOM, 1) {
                return self.rows.release(path);
            }
            self.paused -= 1;
            self.sequence(place).state = State::Running { table: self.tables.take(), path };
            started.sequences.push(place);
        }
    }

    fn admit(&mut self, started: &mut Started) {
        // Those that wait for a prefix keep their place in the queue, and their lanes.
        let (mut next, mut claimed) = (0, 0);
        while let Some(samples) = self.waiting.get(next).map(|group| group.request.samples)
            && claimed + samples <= self.tables.free()
            && !(self.limits.alone && self.tables.free() < self.limits.lanes)
        {
            let mut group = self.waiting.remove(next).expect("it was just found");
            let kept = self.take_kept(&group);
            if kept.is_none() && self.awaits_prefix(&group) {
                self.waiting.insert(next, group);
                (next, claimed) = (next + 1, claimed + samples);
                continue;
            }
            let mut path = match kept {
                Some(kept) => kept.path,
                None => self.find(&mut group),
            };
            if !self.reserves(&mut path, group.request.prompt.len(), 1, samples) {
                self.give_back(&group, path);
                return self.waiting.insert(next, group);
            }
            group.cached = path.computed;
            started.prompt_tokens += group.request.prompt.len();
            started.cached_tokens += group.cached;
            started.sequences.push(Place { group: self.groups.len(), index: 0 });
            group.sequences[0].state = State::Running { table: self.tables.take(), path };
            group.sequences[1..].iter_mut().for_each(|own| own.state = State::Following { table: self.tables.take() });
            self.groups.push(group);
        }
    }

    /// What its episode's last turn left, if this one goes on from all of that.
    fn take_kept(&mut self, Group { request, .. }: &Group) -> Option<Kept> {
        let at = self.kept.iter().position(|kept| kept.key.ptr_eq(&request.cache))?;
        if request.prompt[..request.prompt.len() - 1].starts_with(&self.kept[at].tokens) {
            return self.kept.remove(at);
        }
        self.drop_kept(at);
        None
    }

    /// Of a request that found no room. An episode goes on holding rows that it could not find again.
    fn give_back(&mut self, Group { request, .. }: &Group, path: Path) {
        if request.cache.strong_count() > 0 && path.computed > 0 && !self.rows.can_list(&path) {
            let tokens = request.prompt[..path.computed].to_vec();
            self.kept.push_front(Kept { key: request.cache.clone(), tokens, path });
        } else {
            self.rows.release(path);
        }
    }

    /// The rows that the prefix cache has for a new request. Its prompt's last token is always computed, for its logits.
    fn find(&mut self, group: &mut Group) -> Path {
        let most = group.request.prompt.len() - 1;
        let (path, listed) = find_rows(&mut self.rows, group, 0, most, self.limits.exact);
        // Prompts have parted after `listed` before, and the other episodes of a group may come with this very one.
        group.forks.extend([listed].into_iter().chain((group.request.samples == 1).then_some(most)));
        path
    }

    /// Whether a sequence that is reading will soon have put more of this prompt in the prefix cache.
    fn awaits_prefix(&mut self, waiting: &Group) -> bool {
        let prompt = &waiting.request.prompt[..waiting.request.prompt.len() - 1];
        let grain = if self.rows.recency() == Recency::State { CUT_EVERY } else { 1 };
        for place in self.places(Group::is_reading) {
            let (reader, path) = (&self.groups[place.group], self.path(place));
            let next = path.computed..path.computed + WORTH_WAITING;
            let goes_alike =
                prompt.get(next.clone()).is_some_and(|own| reader.request.prompt.get(next.clone()) == Some(own));
            if !goes_alike || reader.is_long != waiting.is_long || !self.rows.can_list(path) {
                continue;
            }
            let shared = prompt.iter().zip(&reader.request.prompt).take_while(|(a, b)| a == b).count() / grain * grain;
            if shared >= next.end {
                let forks = &mut self.groups[place.group].forks;
                forks.extend(Some(shared).filter(|shared| !forks.contains(shared)));
                return true;
            }
        }
        false
    }

    /// Sets rows aside for a path of this `length`, from which so many `samples` will grow. All that run must still have
    /// room for `headroom` more tokens.
    fn reserves(&mut self, path: &mut Path, length: usize, headroom: usize, samples: usize) -> bool {
        let own = self.rows.for_growth(path, length - path.computed);
        let needed = |scheduler: &Self| {
            let mut needed = own + scheduler.for_decoding(headroom);
            for place in scheduler.places(Group::is_reading) {
                let (group, path) = (&scheduler.groups[place.group], scheduler.path(place));
                let followers =
                    group.sequences.iter().filter(|own| matches!(own.state, State::Following { .. })).count();
                let reading = scheduler.rows.for_growth(path, group.to_read(place.index) - path.computed);
                needed = needed + reading + scheduler.for_new(1 + followers, headroom);
            }
            // One that runs alone may need no more than its prompt.
            if scheduler.running().is_empty() { needed } else { needed + scheduler.for_new(samples, headroom) }
        };
        self.is_stuck = !self.finds_room(needed);
        if !self.is_stuck {
            self.rows.reserve(path, length);
        }
        !self.is_stuck
    }

    /// What so many sequences take for their first tokens.
    fn for_new(&self, sequences: usize, tokens: usize) -> RowCount {
        RowCount { rows: sequences * tokens, recent: sequences * tokens.min(self.rows.recency().tokens()) }
    }
}
