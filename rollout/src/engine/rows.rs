//! Who holds the KV cache's rows. A sequence holds a [`Path`] of them, and several may hold the same row.
//!
//! A row that is *listed* in the [prefix cache](Prefixes) keeps its content when nobody holds it. It is then *idle*, and the
//! longest idle is given out again when no row is free.
//!
//! Windows and recurrent states lie in *recent* rows, of which there are fewer. A path *pins* those of its last tokens. A
//! listed row keeps its recent row in the same way, and a later sequence can go on only from where those are still there.

use hashlink::LinkedHashSet;
use serde::{Deserialize, Serialize};
use stagger_model::Recency;

use super::pool::Pool;
use super::prefixes::{Node, Prefix, Prefixes};

/// A number of rows of both kinds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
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

/// The rows of one sequence. It must be [released](Rows::release).
pub struct Path {
    /// One for each token. Those after the first `computed` are set aside for tokens that are yet to come.
    pub rows: Vec<u32>,
    pub computed: usize,
    /// The first row whose recent row it pins.
    pinned_from: usize,
    /// How many of its tokens are listed, and the prefix that they make.
    listed: usize,
    prefix: Prefix,
}

#[derive(Clone, Copy, Default)]
struct Row {
    holders: u32,
    node: Option<Node>,
    recent: Option<u32>,
    pins: u32,
}

pub struct Rows {
    recency: Recency,
    /// By their numbers, as far as any has been taken.
    all: Vec<Row>,
    free: Pool,
    free_recent: Pool,
    prefixes: Prefixes,
    /// Rows with no holder, and rows whose recent row has no pin, from the longest idle on.
    idle: LinkedHashSet<u32>,
    idle_recent: LinkedHashSet<u32>,
    /// With 0, nothing is listed.
    most_idle: usize,
    /// Each row that a pass is about to compute, with its recent row, until the cache has been told.
    pub news: Vec<(u32, u32)>,
}

impl Rows {
    pub fn new(size: RowCount, recency: Recency, most_idle: usize) -> Self {
        Self {
            recency,
            all: Vec::new(),
            free: Pool::new(size.rows),
            free_recent: Pool::new(size.recent),
            prefixes: Prefixes::new(),
            idle: LinkedHashSet::new(),
            idle_recent: LinkedHashSet::new(),
            most_idle,
            news: Vec::new(),
        }
    }

    pub fn recency(&self) -> Recency {
        self.recency
    }

    /// Those that are free or idle.
    pub fn room(&self) -> RowCount {
        RowCount { rows: self.free.free() + self.idle.len(), recent: self.free_recent.free() + self.idle_recent.len() }
    }

    pub fn has(&self, needed: RowCount) -> bool {
        needed.rows <= self.room().rows && needed.recent <= self.room().recent
    }

    /// What a path takes for so many more tokens. A window's older recent rows come free as it moves on.
    pub fn for_growth(&self, path: &Path, tokens: usize) -> RowCount {
        let recent = if self.state_to_reuse(path).is_some() { 0 } else { tokens.min(self.recency.tokens()) };
        RowCount { rows: (path.computed + tokens).saturating_sub(path.rows.len()), recent }
    }

    /// The longest start of these `tokens` that a sequence can go on from. Also gives how many of them have a listed row.
    pub fn find(&mut self, is_long: bool, tokens: impl Iterator<Item = u64>) -> (Path, usize) {
        let mut prefix = self.prefixes.root(is_long);
        let mut path = Path { rows: Vec::new(), computed: 0, pinned_from: 0, listed: 0, prefix };
        let mut with_recent = 0;
        for token in tokens {
            let Some((longer, row)) = self.prefixes.get((prefix, token)) else { break };
            prefix = longer;
            path.rows.push(row);
            with_recent = if self.all[row as usize].recent.is_some() { with_recent + 1 } else { 0 };
            if with_recent >= self.recency.tokens().min(path.rows.len()) {
                (path.computed, path.listed, path.prefix) = (path.rows.len(), path.rows.len(), prefix);
            }
        }
        (self.fork(&path), path.rows.len())
    }

    /// Another holder for all that a path has computed.
    pub fn fork(&mut self, path: &Path) -> Path {
        let rows = path.rows[..path.computed].to_vec();
        let pinned_from = path.computed.saturating_sub(self.recency.tokens());
        for (at, row) in rows.iter().enumerate() {
            let own = &mut self.all[*row as usize];
            own.holders += 1;
            if own.holders == 1 {
                self.idle.remove(row);
            }
            if at >= pinned_from {
                own.pins += 1;
                self.idle_recent.remove(row);
            }
        }
        Path { rows, pinned_from, ..*path }
    }

    /// Sets rows aside, up to so many in all.
    pub fn reserve(&mut self, path: &mut Path, length: usize) {
        while path.rows.len() < length {
            if self.free.free() == 0 {
                self.unlist(*self.idle.front().expect("its user has checked that there is room"));
            }
            let row = self.free.take();
            self.all.resize(self.all.len().max(row as usize + 1), Row::default());
            self.all[row as usize].holders = 1;
            path.rows.push(row);
        }
    }

    /// Before a pass that computes so many more of a path's tokens.
    pub fn advance(&mut self, path: &mut Path, tokens: usize) {
        let end = path.computed + tokens;
        self.reserve(path, end);
        let new = &path.rows[path.computed..end];
        match self.recency {
            Recency::None => {}
            Recency::Window(_) => {
                for &row in new {
                    let recent = self.take_recent();
                    self.give_recent(row, recent);
                    self.news.push((row, recent));
                }
            }
            // All the new tokens pass through one state, which is then the last one's.
            Recency::State => {
                let reused = self.state_to_reuse(path).and_then(|row| {
                    self.all[row].pins = 0;
                    self.all[row].recent.take()
                });
                let recent = reused.unwrap_or_else(|| self.take_recent());
                self.give_recent(new[tokens - 1], recent);
                self.news.extend(new.iter().map(|row| (*row, recent)));
            }
        }
        path.computed = end;
    }

    /// Once that pass has been started, lets go of the recent rows that no later token of the path will read.
    pub fn settle(&mut self, path: &mut Path) {
        let needed_from = path.computed.saturating_sub(self.recency.tokens());
        (path.pinned_from..needed_from).for_each(|at| self.unpin(path.rows[at]));
        path.pinned_from = needed_from;
    }

    /// Whether others could find its rows, if they were listed. They never find any that rest on older weights.
    pub fn can_list(&self, path: &Path) -> bool {
        self.most_idle > 0 && self.prefixes.is_current(path.prefix)
    }

    /// Lists a path's first `length` tokens. `token` gives the one at a position.
    pub fn list(&mut self, path: &mut Path, length: usize, token: impl Fn(usize) -> u64) {
        while path.listed < length.min(path.computed) && self.can_list(path) {
            let (node, row) = ((path.prefix, token(path.listed)), path.rows[path.listed]);
            let has_recent = |row: u32| self.all[row as usize].recent.is_some();
            // Two may have computed the same token. The later row stays, unless only the earlier can be gone on from.
            path.prefix = match self.prefixes.get(node) {
                Some((prefix, other)) if other == row || (has_recent(other) && !has_recent(row)) => prefix,
                earlier => {
                    self.all[row as usize].node = Some(node);
                    earlier.inspect(|(_, other)| self.forget(*other));
                    self.prefixes.set(node, row)
                }
            };
            path.listed += 1;
        }
    }

    /// The last rows become idle first, so that a prefix outlasts what follows it.
    pub fn release(&mut self, path: Path) {
        (path.pinned_from..path.computed).for_each(|at| self.unpin(path.rows[at]));
        for row in path.rows.into_iter().rev() {
            let own = &mut self.all[row as usize];
            own.holders -= 1;
            match own {
                Row { holders: 0, node: None, .. } => self.free.give_back(row),
                Row { holders: 0, .. } => drop(self.idle.insert(row)),
                _ => {}
            }
        }
        while self.idle.len() > self.most_idle {
            self.unlist(*self.idle.front().expect("there are more than none"));
        }
    }

    /// After a change of weights. A new sequence must not rest on rows that are older than its lag says.
    pub fn unlist_all(&mut self) {
        let mut rows = self.prefixes.clear();
        rows.sort_unstable();
        rows.into_iter().rev().for_each(|row| self.forget(row));
    }

    /// The row whose state nobody else can want, so that the next may take its place.
    fn state_to_reuse(&self, path: &Path) -> Option<usize> {
        let last = path.computed.checked_sub(1).filter(|_| self.recency == Recency::State)?;
        Some(path.rows[last] as usize).filter(|row| self.all[*row].pins == 1 && self.all[*row].node.is_none())
    }

    fn give_recent(&mut self, row: u32, recent: u32) {
        let own = &mut self.all[row as usize];
        own.recent = Some(recent);
        own.pins = 1;
    }

    fn take_recent(&mut self) -> u32 {
        if self.free_recent.free() == 0 {
            self.free_recent_of(*self.idle_recent.front().expect("its user has checked that there is room"));
        }
        self.free_recent.take()
    }

    fn unpin(&mut self, row: u32) {
        let own = &mut self.all[row as usize];
        own.pins -= u32::from(own.recent.is_some());
        match own {
            Row { recent: Some(_), pins: 0, node: None, .. } => self.free_recent_of(row),
            Row { recent: Some(_), pins: 0, .. } => drop(self.idle_recent.insert(row)),
            _ => {}
        }
    }

    fn free_recent_of(&mut self, row: u32) {
        self.idle_recent.remove(&row);
        self.all[row as usize].recent.take().into_iter().for_each(|recent| self.free_recent.give_back(recent));
    }

    fn unlist(&mut self, row: u32) {
        self.all[row as usize].node.into_iter().for_each(|node| self.prefixes.remove(node));
        self.forget(row);
    }

    /// For a row that the prefix cache no longer has. Frees whatever of it was idle.
    fn forget(&mut self, row: u32) {
        self.all[row as usize].node = None;
        if self.all[row as usize].pins == 0 {
            self.free_recent_of(row);
        }
        if self.idle.remove(&row) {
            self.free.give_back(row);
        }
    }
}
