//! Which of a fixed number of things are free: the KV cache's rows, or its tables.

use std::collections::HashMap;

use stagger_model::CacheShape;

/// What was given back goes out again first, so that a lightly used cache keeps touching the same memory.
pub struct Pool {
    given_back: Vec<u32>,
    untouched: std::ops::Range<u32>,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        Self { given_back: Vec::new(), untouched: 0..size.try_into().expect("a pool is numbered in 32 bits") }
    }

    pub fn free(&self) -> usize {
        self.given_back.len() + self.untouched.len()
    }

    pub fn take(&mut self) -> u32 {
        self.given_back.pop().or_else(|| self.untouched.next()).expect("its user has checked that one is free")
    }

    pub fn give_back(&mut self, taken: &[u32]) {
        self.given_back.extend(taken.iter().rev());
    }
}

/// The cache's rows, each with the recent row that stands in for it in layers that need only a sequence's last tokens.
/// A sequence takes a few recent rows and then uses them in turn, so what has left its window holds no memory there.
pub struct RowPool {
    rows: Pool,
    recent: Pool,
    shape: CacheShape,
    stand_ins: HashMap<u32, u32>,
    /// Each row that was taken since the cache was last told, with its recent row.
    pub news: Vec<(u32, Option<u32>)>,
}

/// A number of rows of both kinds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RowCount {
    pub rows: usize,
    pub recent: usize,
}

impl std::ops::Add for RowCount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { rows: self.rows + other.rows, recent: self.recent + other.recent }
    }
}

impl RowPool {
    pub fn new(size: RowCount, shape: CacheShape) -> Self {
        Self {
            rows: Pool::new(size.rows),
            recent: Pool::new(size.recent),
            shape,
            stand_ins: HashMap::new(),
            news: Vec::new(),
        }
    }

    pub fn free(&self) -> RowCount {
        RowCount { rows: self.rows.free(), recent: self.recent.free() }
    }

    pub fn has(&self, room: RowCount) -> bool {
        room.rows <= self.free().rows && room.recent <= self.free().recent
    }

    pub fn for_prompt(&self, length: usize) -> RowCount {
        RowCount { rows: length, recent: length.min(self.shape.of_prompt) }
    }

    /// What a sequence that has so many rows of its own takes for `more`.
    pub fn for_growth(&self, has: usize, more: usize) -> RowCount {
        RowCount { rows: more, recent: more.min(self.shape.of_sequence.saturating_sub(has)) }
    }

    /// Whether a sequence can give its last rows back and go on from before them.
    pub fn can_rewind(&self) -> bool {
        self.shape.of_sequence == 0
    }

    pub fn take_prompt(&mut self, length: usize) -> Vec<u32> {
        let first_recent = length.saturating_sub(self.shape.of_prompt);
        let take = |at| {
            let recent = (at >= first_recent).then(|| self.recent.take());
            self.take(recent)
        };
        (0..length).map(take).collect()
    }

    /// Adds a row to a sequence's own.
    pub fn grow(&mut self, rows: &mut Vec<u32>) {
        let recent = (self.shape.of_sequence > 0).then(|| {
            let oldest = rows.len().checked_sub(self.shape.of_sequence).and_then(|at| self.stand_ins.remove(&rows[at]));
            oldest.unwrap_or_else(|| self.recent.take())
        });
        rows.push(self.take(recent));
    }

    fn take(&mut self, recent: Option<u32>) -> u32 {
        let row = self.rows.take();
        self.stand_ins.extend(recent.map(|recent| (row, recent)));
        self.news.extend((self.shape.of_sequence > 0).then_some((row, recent)));
        row
    }

    pub fn give_back(&mut self, rows: &[u32]) {
        self.rows.give_back(rows);
        self.recent.give_back(&Vec::from_iter(rows.iter().filter_map(|row| self.stand_ins.remove(row))));
    }
}
