//! Shares a product among threads, so that they end together and yet seldom copy the same block of rows.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Neighbouring panels that one block of rows must go through. It has a cache line to itself.
#[repr(align(64))]
pub struct Stretch {
    pub block: usize,
    next: AtomicUsize,
    end: usize,
}

impl Stretch {
    /// Cuts the panels into so many `parts` for each block.
    pub fn all(blocks: usize, panels: usize, parts: usize) -> Vec<Self> {
        let stretch = |index: usize| {
            let (block, part) = (index / parts, index % parts);
            Self { block, next: AtomicUsize::new(part * panels / parts), end: (part + 1) * panels / parts }
        };
        (0..blocks * parts).map(stretch).collect()
    }

    /// The first tasks have a stretch each. Any later one helps where most is left.
    #[inline(always)]
    pub fn of_task(all: &[Self], task: usize) -> &Self {
        let left = |stretch: &&Self| stretch.end.saturating_sub(stretch.next.load(Ordering::Relaxed));
        all.get(task).or_else(|| all.iter().max_by_key(left)).expect("a product has a stretch")
    }

    /// Up to `count` panels, which no other call is given.
    #[inline(always)]
    pub fn take(&self, count: usize) -> Option<Range<usize>> {
        let first = self.next.fetch_add(count, Ordering::Relaxed);
        (first < self.end).then(|| first..self.end.min(first + count))
    }
}

#[cfg(test)]
mod tests {
    use super::Stretch;

    #[test]
    fn owners_and_helpers_take_each_panel_of_each_block_once() {
        for (blocks, panels, parts, count) in [(1, 1, 1, 4), (1, 9, 2, 1), (3, 37, 5, 4), (6, 48, 1, 8)] {
            let (all, mut taken) = (Stretch::all(blocks, panels, parts), Vec::new());
            // Each task takes one strip and no more, which leaves nearly everything to the helpers.
            for task in 0..blocks * panels + 3 {
                let stretch = Stretch::of_task(&all, task);
                taken.extend(stretch.take(count).into_iter().flatten().map(|panel| stretch.block * panels + panel));
            }
            taken.sort_unstable();
            assert_eq!(taken, Vec::from_iter(0..blocks * panels));
        }
    }
}
