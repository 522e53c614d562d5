//! Which rows of the KV cache are free.

use std::collections::BTreeMap;
use std::ops::Range;

/// First fit, so that a lightly used cache keeps touching the same memory.
pub struct Arena {
    /// The end of each free extent, by its start. No two touch.
    free: BTreeMap<usize, usize>,
}

impl Arena {
    pub fn new(rows: usize) -> Self {
        Self { free: [(0, rows)].into() }
    }

    /// An extent for each length, or none at all.
    pub fn take_all(&mut self, lengths: impl IntoIterator<Item = usize>) -> Option<Vec<Range<usize>>> {
        let mut taken = Vec::new();
        for len in lengths {
            let Some((&start, &end)) = self.free.iter().find(|(start, end)| *end - *start >= len) else {
                taken.into_iter().for_each(|extent| self.give_back(extent));
                return None;
            };
            self.free.remove(&start);
            if start + len < end {
                self.free.insert(start + len, end);
            }
            taken.push(start..start + len);
        }
        Some(taken)
    }

    pub fn give_back(&mut self, extent: Range<usize>) {
        let end = self.free.remove(&extent.end).unwrap_or(extent.end);
        match self.free.range_mut(..extent.start).next_back() {
            Some((_, before)) if *before == extent.start => *before = end,
            _ => drop(self.free.insert(extent.start, end)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_takes_nothing_and_freed_extents_merge() {
        let mut arena = Arena::new(10);
        assert_eq!(arena.take_all([3, 3, 3]), Some(vec![0..3, 3..6, 6..9]));
        arena.give_back(0..3);
        assert_eq!(arena.take_all([2, 2]), None);
        arena.give_back(6..9);
        arena.give_back(3..6);
        assert_eq!(arena.take_all([4, 6]), Some(vec![0..4, 4..10]));
    }
}
