//! Which tokens are read in a step. A long prompt takes many steps, so that it stalls nobody.

use std::ops::Range;

use stagger_model::{CHUNK_IN_WINDOW, CUT_EVERY, Recency};

use super::{Group, Place, Scheduler, State};
use crate::engine::rows::RowCount;

/// The most tokens in a step that take the decode pass again. That pass needs far more memory for each.
const MOST_REFED: usize = 256;

/// One sequence's chunk.
pub struct Reading {
    pub place: Place,
    pub positions: Range<usize>,
    /// They were sampled, and must get the same bits again.
    pub is_refed: bool,
}

impl Scheduler {
    /// Gives the next chunks their rows. Half of a step's tokens go to those with least left, and the rest to the oldest.
    pub fn read(&mut self) -> Vec<Reading> {
        let readers = self.places(Group::is_reading);
        let wanted = Vec::from_iter(readers.iter().map(|place| self.until_next_cut(*place)));
        let mut by_length = Vec::from_iter(0..readers.len());
        by_length.sort_by_key(|reader| wanted[*reader].positions.len());
        let mut shares = vec![0; readers.len()];
        let mut given = 0;
        let budget = self.limits.step_tokens;
        for (order, most) in [(by_length, budget / 2), (Vec::from_iter(0..readers.len()), budget)] {
            for reader in order {
                let more = (wanted[reader].positions.len() - shares[reader]).min(most - given);
                shares[reader] += more;
                given += more;
            }
        }

        let mut readings = Vec::<Reading>::new();
        let mut refed = 0;
        for (whole, share) in wanted.into_iter().zip(shares) {
            let share = if whole.is_refed { share.min(MOST_REFED - refed) } else { share };
            let tokens = self.fitting(&whole, share);
            if tokens > 0 {
                self.with_path(whole.place, |rows, path, _| rows.advance(path, tokens));
                refed += if whole.is_refed { tokens } else { 0 };
                readings.push(Reading { positions: whole.positions.start..whole.positions.start + tokens, ..whole });
            }
        }
        readings
    }

    /// Once the chunk's pass has been started. Returns the sequences that now draw their first token.
    pub fn finish_reading(&mut self, &Reading { place, .. }: &Reading) -> Vec<Place> {
        self.list(place);
        self.settle(&[place]);
        self.is_stuck = false;
        let group = &mut self.groups[place.group];
        if group.is_reading(place.index) || !group.sequences[place.index].ids.is_empty() {
            return Vec::new();
        }
        let (first, followers) = group.sequences.split_first_mut().expect("a request has a sample");
        for follower in followers {
            if let State::Following { table } = follower.state {
                follower.state = State::Running { table, path: self.rows.fork(first.table_and_path().1) };
            }
        }
        (0..group.sequences.len()).map(|index| Place { index, ..place }).collect()
    }

    /// All that a sequence could read in one chunk.
    fn until_next_cut(&self, place: Place) -> Reading {
        let (group, path) = (&self.groups[place.group], self.path(place));
        let (start, mut end) = (path.computed, group.to_read(place.index));
        if self.rows.recency() == Recency::State && self.rows.can_list(path) {
            let forks = group.forks.iter().map(|fork| fork - fork % CUT_EVERY);
            end = forks.filter(|fork| *fork > start).fold(end, usize::min);
        }
        if self.limits.exact {
            let mut ahead = start..end.min(start + self.limits.step_tokens + CUT_EVERY);
            end = ahead.find(|at| group.is_sampled(*at) != group.is_sampled(start)).unwrap_or(end);
        }
        Reading { place, positions: start..end, is_refed: self.limits.exact && group.is_sampled(start) }
    }

    /// How many of the `whole` chunk's tokens are read now, if its `share` of the step is so many.
    fn fitting(&mut self, whole: &Reading, share: usize) -> usize {
        // An older one may have just made it pause.
        if share == 0 || self.sequence(whole.place).path().is_none() {
            return 0;
        }
        let (start, group) = (whole.positions.start, whole.place.group);
        let [least, share] = [1, share].map(|tokens| self.groups[group].cuts_around(start + tokens).end - start);
        let tokens = self.with_recent_rows(whole, share, least);
        self.groups[group].cuts_around(start + tokens).start - start
    }

    /// How many of that `share` have room among the recent rows. The oldest sequence makes room for the `least` of use to it.
    fn with_recent_rows(&mut self, whole: &Reading, share: usize, least: usize) -> usize {
        let Range { start, end } = whole.positions;
        let is_state = self.rows.recency() == Recency::State;
        let tokens = if is_state && !whole.is_refed {
            (start + share).next_multiple_of(CUT_EVERY).min(end) - start
        } else {
            share
        };
        let recent = match self.rows.recency() {
            Recency::None => return tokens,
            // Where bits depend on the chunks, those must not depend on the size of the cache.
            Recency::Window(_) if self.limits.alone => return tokens.min(CHUNK_IN_WINDOW),
            Recency::Window(_) => tokens,
            Recency::State => 1,
        };
        if self.finds_room(|own| RowCount { rows: 0, recent: recent + own.for_decoding(1).recent }) {
            return tokens;
        }
        // Recent rows are short. The oldest sequence takes what there is, and any other leaves enough for decoding.
        let is_oldest = self.running()[0] == whole.place;
        while is_oldest && self.rows.room().recent < least && self.running().len() > 1 {
            self.pause_youngest();
        }
        let spare = self.rows.room().recent.saturating_sub(if is_oldest { 0 } else { self.for_decoding(1).recent });
        if is_state && spare > 0 { tokens } else { tokens.min(spare) }
    }
}
