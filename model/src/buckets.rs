//! Named tensors as views into a few flat buckets, which are what gets reduced, updated and sent.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use stagger_common::Snapshot;
use tch::{Kind, Tensor};

use crate::stored::round_without_bias;
use crate::{Compute, Published, Source, bridge};

/// The name and the shape of each tensor in each bucket.
pub(crate) type Layout = Vec<Vec<(String, Vec<i64>)>>;

pub struct Buckets {
    /// Each bucket with its padding, and its length without.
    flat: Vec<(Tensor, i64)>,
    named: Vec<(String, Tensor)>,
    /// Each tensor's bucket, its place there, and its shape.
    places: HashMap<String, (usize, Range<i64>, Vec<i64>)>,
}

impl Buckets {
    /// Each bucket is padded so that it divides into `slices` equal parts, none of them empty.
    pub(crate) fn zeros(layout: &Layout, compute: Compute, slices: usize) -> Self {
        let (mut flat, mut named, mut places) = (Vec::new(), Vec::new(), HashMap::new());
        for tensors in layout {
            let len: i64 = tensors.iter().map(|(_, shape)| shape.iter().product::<i64>()).sum();
            // Slices also start on a cache line.
            let bucket = Tensor::zeros([(len.max(1) as usize).next_multiple_of(32 * slices) as i64], compute.options());
            let mut start = 0;
            for (name, shape) in tensors {
                let size = shape.iter().product();
                named.push((name.clone(), bucket.narrow(0, start, size).view(&shape[..])));
                places.insert(name.clone(), (flat.len(), start..start + size, shape.clone()));
                start += size;
            }
            flat.push((bucket, len));
        }
        Self { flat, named, places }
    }

    pub(crate) fn load(source: &Source, compute: Compute, slices: usize) -> Result<Self> {
        Self::load_for(compute.kind, source, compute, slices)
    }

    /// The values are for a model that computes in `working`, which may be narrower than the buckets.
    pub(crate) fn load_for(working: Kind, source: &Source, compute: Compute, slices: usize) -> Result<Self> {
        let mut buckets = Self::zeros(&source.architecture.buckets(), compute, slices);
        let needs_care = working == Kind::BFloat16 && source.has_merged_adapter();
        for ((_, parameter), (name, stored)) in buckets.named.iter_mut().zip(source.parameters()?) {
            let is_wide = needs_care && stored.kind() == Kind::Float;
            parameter.copy_(&if is_wide { round_without_bias(&name, &stored) } else { stored });
        }
        Ok(buckets)
    }

    /// Other views of the same memory.
    pub(crate) fn share(&self) -> Self {
        Self {
            flat: self.flat.iter().map(|(bucket, len)| (bucket.shallow_clone(), *len)).collect(),
            named: self.named.iter().map(|(name, tensor)| (name.clone(), tensor.shallow_clone())).collect(),
            places: self.places.clone(),
        }
    }

    /// One view of the tensors from `first` to `last`, stacked along their first dimension.
    pub(crate) fn stacked(&self, first: &str, last: &str) -> Option<Tensor> {
        let ((bucket, first, shape), (_, last, _)) = (self.places.get(first)?, self.places.get(last)?);
        let flat = self.flat[*bucket].0.narrow(0, first.start, last.end - first.start);
        Some(flat.view(&*[&[-1], &shape[1..]].concat()))
    }

    /// The flat buckets, padding included: the embedding's, each block's, then the output's.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Tensor> {
        self.flat.iter().map(|(bucket, _)| bucket)
    }

    /// Each tensor, by its name in transformers.
    pub fn named(&self) -> &[(String, Tensor)] {
        &self.named
    }

    pub fn compute(&self) -> Compute {
        Compute { device: self.flat[0].0.device(), kind: self.flat[0].0.kind() }
    }

    pub fn byte_len(&self) -> usize {
        self.byte_len_as(self.compute().kind)
    }

    pub fn byte_len_as(&self, kind: Kind) -> usize {
        self.unpadded(kind).last().map_or(0, |(_, range)| range.end)
    }

    /// The buckets end to end as `kind`, without padding, so that the bytes do not depend on the number of learners.
    pub fn to_bytes(&self, kind: Kind) -> Vec<u8> {
        let mut bytes = vec![0; self.byte_len_as(kind)];
        self.unpadded(kind).for_each(|(bucket, range)| bridge::copy_out(&bucket.to_kind(kind), &mut bytes[range]));
        bytes
    }

    /// Takes on the values from [`Self::to_bytes`], in place.
    pub fn set_bytes(&self, bytes: &[u8]) {
        self.unpadded(self.compute().kind).for_each(|(bucket, range)| bridge::copy_in(&bucket, &bytes[range]));
    }

    /// Takes on a snapshot's values, in place: from the learner's tensors if it is still in those.
    pub fn set(&self, snapshot: &Snapshot) {
        if !Published::of(snapshot).is_some_and(|published| published.copy_in_place(self)) {
            self.set_bytes(snapshot.bytes());
        }
    }

    /// `other` has the same layout, in any type and with any padding.
    pub(crate) fn copy_from(&self, other: &Self) {
        for ((mut own, _), (theirs, _)) in self.unpadded(Kind::Float).zip(other.unpadded(Kind::Float)) {
            own.copy_(&theirs);
        }
    }

    /// Starts to write [`Self::to_bytes`] into a flat tensor of bytes on the host.
    pub(crate) fn start_copy(&self, kind: Kind, bytes: &Tensor) {
        for (bucket, range) in self.unpadded(kind) {
            let part = bytes.narrow(0, range.start as i64, range.len() as i64).view_dtype(kind);
            bridge::start_copy(&part, &bucket.to_kind(kind));
        }
    }

    fn unpadded(&self, kind: Kind) -> impl Iterator<Item = (Tensor, Range<usize>)> {
        self.flat.iter().filter(|(_, len)| *len > 0).scan(0, move |end, (bucket, len)| {
            let start = *end;
            *end += *len as usize * kind.elt_size_in_bytes();
            Some((bucket.narrow(0, 0, *len), start..*end))
        })
    }
}
