//! Some of a version's bytes, such as the rows and columns that one rank of a server holds.

use std::ops::Range;

use bytes::Bytes;
use stagger_proto::wire;

use crate::messages::{Invalid, require};

/// `count` runs of `length` bytes, each of which starts `step` after the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Region {
    pub start: usize,
    pub length: usize,
    pub step: usize,
    pub count: usize,
}

/// Regions in the order of their places. Their bytes are taken end to end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selection {
    /// Each with the number of bytes in those before it.
    regions: Vec<(Region, usize)>,
}

impl Region {
    pub fn of(bytes: Range<usize>) -> Self {
        Self { start: bytes.start, length: bytes.len(), step: bytes.len(), count: 1 }
    }

    fn run(self, index: usize) -> Range<usize> {
        self.start + index * self.step..self.start + index * self.step + self.length
    }

    fn end(self) -> usize {
        self.run(self.count - 1).end
    }
}

impl Selection {
    pub fn all(len: usize) -> Self {
        let mut selection = Self::default();
        selection.push(Region::of(0..len));
        selection
    }

    /// Nothing, for no regions.
    pub fn from_wire(regions: &[wire::Region]) -> Result<Option<Self>, Invalid> {
        let mut selection = Self::default();
        for &wire::Region { start, length, step, count } in regions {
            let fits = step.checked_mul(count).and_then(|all| all.checked_add(start)).is_some();
            require!(fits && length <= step && start >= selection.end() as u64, "the regions of a request overlap");
            let [start, length, step, count] = [start, length, step, count].map(|number| number as usize);
            selection.push(Region { start, length, step, count });
        }
        Ok((!regions.is_empty()).then_some(selection))
    }

    pub fn to_wire(&self) -> Vec<wire::Region> {
        let convert = |&(Region { start, length, step, count }, _): &(Region, usize)| {
            let [start, length, step, count] = [start, length, step, count].map(|number| number as u64);
            wire::Region { start, length, step, count }
        };
        self.regions.iter().map(convert).collect()
    }

    /// It must lie after all the others.
    pub fn push(&mut self, mut region: Region) {
        if region.count == 1 || region.step == region.length {
            region = Region::of(region.start..region.start + region.length * region.count);
        }
        let before = self.len();
        match self.regions.last_mut() {
            _ if region.length * region.count == 0 => {}
            Some((last, _)) if last.count == 1 && region.count == 1 && last.end() == region.start => {
                *last = Region::of(last.start..region.end());
            }
            _ => self.regions.push((region, before)),
        }
    }

    pub fn len(&self) -> usize {
        self.regions.last().map_or(0, |(last, before)| before + last.length * last.count)
    }

    pub fn is_empty(&self) -> bool {
        self.regions.is_empty()
    }

    /// The place after its last byte.
    pub fn end(&self) -> usize {
        self.regions.last().map_or(0, |(last, _)| last.end())
    }

    /// Adds the part of `other` that lies within `held`, for somebody who keeps those bytes from the place `kept_at` on.
    pub fn extend_within(&mut self, other: &Self, held: Range<usize>, kept_at: usize) {
        let first = other.regions.partition_point(|(region, _)| region.end() <= held.start);
        for &(region, _) in other.regions[first..].iter().take_while(|(region, _)| region.start < held.end) {
            let run_at = |place: usize| (place.saturating_sub(region.start) / region.step).min(region.count - 1);
            let (first, last) = (run_at(held.start), run_at(held.end));
            let moved = |place: usize| place.clamp(held.start, held.end) - held.start + kept_at;
            let clipped = |index: usize| Region::of(moved(region.run(index).start)..moved(region.run(index).end));
            self.push(clipped(first));
            if first < last {
                self.push(Region { start: moved(region.run(first + 1).start), count: last - first - 1, ..region });
                self.push(clipped(last));
            }
        }
    }

    /// The `wanted` ones among its own bytes, from `all` that it selects among. Those that lie together are not copied.
    pub fn take(&self, all: &Bytes, wanted: Range<usize>) -> Bytes {
        let mut runs = self.runs(wanted.clone());
        match runs.next() {
            Some(only) if only.len() == wanted.len() => all.slice(only),
            first => {
                let mut taken = Vec::with_capacity(wanted.len());
                first.into_iter().chain(runs).for_each(|run| taken.extend_from_slice(&all[run]));
                taken.into()
            }
        }
    }

    /// Where the `wanted` ones among its own bytes lie.
    pub fn runs(&self, mut wanted: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let mut index = self.regions.partition_point(|(_, before)| *before <= wanted.start).saturating_sub(1);
        std::iter::from_fn(move || {
            let &(region, before) = self.regions.get(index).filter(|_| !wanted.is_empty())?;
            let (run, skipped) = ((wanted.start - before) / region.length, (wanted.start - before) % region.length);
            let (start, length) = (region.run(run).start + skipped, (region.length - skipped).min(wanted.len()));
            wanted.start += length;
            index += usize::from(run + 1 == region.count);
            Some(start..start + length)
        })
    }
}
