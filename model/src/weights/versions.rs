//! A sampler's side of a version: which of its bytes to ask each learner for, and how they go in.

use std::ops::Range;

use anyhow::{Context, Result};
use bytes::Bytes;
use stagger_common::Snapshot;
use stagger_common::weights::Selection;
use tch::Kind;

use super::apart::{Apart, Stretch};
use super::buckets::padded_lengths;
use super::publisher::learner_of;
use crate::architecture::spec::{Layout, numbers};
use crate::{Buckets, Partition, Weights, device};

/// One of so many learners that each hold a slice of every bucket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Holder {
    pub index: usize,
    pub count: usize,
}

/// What one rank of a server needs of each version.
pub struct Wanted {
    /// Of each learner's bytes.
    pub selections: Vec<Selection>,
    /// How those make up the rank's own: so many of this learner's, then so many of that one's.
    pub order: Vec<(usize, usize)>,
}

impl Holder {
    pub const ONLY: Self = Self { index: 0, count: 1 };

    /// Where its slice of each bucket lies in a version, at so many bytes a number.
    pub(super) fn ranges(self, layout: &Layout, value_bytes: usize) -> Vec<Range<usize>> {
        let (lengths, mut before) = (padded_lengths(layout, Partition { size: self.count, ..Partition::WHOLE }), 0);
        let range = |(tensors, padded): (&Vec<_>, i64)| {
            let (len, first) = (numbers(tensors) as usize, before);
            before += len;
            let place = |index: usize| (first + len.min(index * padded as usize / self.count)) * value_bytes;
            place(self.index)..place(self.index + 1)
        };
        layout.iter().zip(lengths).map(range).collect()
    }
}

impl Weights {
    fn value_bytes(&self) -> usize {
        self.trained.compute().kind.elt_size_in_bytes()
    }

    /// What holds the tensors that training changes, besides their buckets.
    fn apart_from_trained(&self) -> Apart {
        if self.frozen.is_some() { Apart::none(self.trained.layout().clone()) } else { self.apart.clone() }
    }

    /// The bytes that [`Self::set`] takes.
    pub fn version_len(&self) -> usize {
        self.apart_from_trained().layout.iter().map(|bucket| numbers(bucket) as usize).sum::<usize>()
            * self.value_bytes()
    }

    /// From so many learners.
    pub fn wanted(&self, holders: usize) -> Wanted {
        let model = self.architecture.whole();
        let whole = self.frozen.as_ref().map_or_else(|| model.buckets(), |frozen| frozen.lora.layout(model));
        let all = self.architecture.selection(&self.apart_from_trained().layout, &whole, self.value_bytes());
        let held = |index| Holder { index, count: holders }.ranges(&whole, self.value_bytes());
        let (held, mut kept) = (Vec::from_iter((0..holders).map(held)), vec![0; holders]);
        let mut wanted = Wanted { selections: vec![Selection::default(); holders], order: Vec::new() };
        for bucket in 0..whole.len() {
            for (holder, (selection, held)) in wanted.selections.iter_mut().zip(&held).enumerate() {
                let before = selection.len();
                selection.extend_within(&all, held[bucket].clone(), kept[holder]);
                kept[holder] += held[bucket].len();
                wanted.order.push((holder, selection.len() - before));
            }
        }
        wanted
    }

    /// Under LoRA, its part of the base's bytes.
    pub fn wanted_of_base(&self) -> Selection {
        self.architecture.selection(&self.apart.layout, &self.architecture.whole().buckets(), self.value_bytes())
    }

    /// Takes on a version's values, in place: from the learner's tensors if it is still in those.
    pub fn set(&self, snapshot: &Snapshot) -> Result<()> {
        let apart = self.apart_from_trained();
        let Some(learner) = learner_of(snapshot).map(|learner| learner.unpadded()) else {
            let mut pieces = snapshot.pieces().into_iter();
            return read(&apart, &self.trained, || pieces.next().context("the weights are too short"));
        };
        apart.write(&self.trained, |Stretch { bucket, start, mut flat, .. }| {
            let theirs = learner[bucket].narrow(0, start, flat.size()[0]);
            if flat.data_ptr() != theirs.data_ptr() {
                flat.copy_(&theirs);
            }
            Ok(())
        })
    }

    /// Under LoRA, takes on the base from pieces of its bytes, as they come.
    pub fn set_base(&self, next: impl FnMut() -> Result<Bytes>) -> Result<()> {
        read(&self.apart, self.of_model(), next)
    }
}

fn read(apart: &Apart, rest: &Buckets, mut next: impl FnMut() -> Result<Bytes>) -> Result<()> {
    let mut piece = Bytes::new();
    apart.write(rest, |Stretch { flat, .. }| {
        let mut empty = flat.view_dtype(Kind::Uint8);
        while empty.numel() > 0 {
            while piece.is_empty() {
                piece = next()?;
            }
            let bytes = piece.split_to(piece.len().min(empty.numel()));
            device::copy_in(&empty.narrow(0, 0, bytes.len() as i64), &bytes);
            empty = empty.slice(0, bytes.len() as i64, None, 1);
        }
        Ok(())
    })
}
