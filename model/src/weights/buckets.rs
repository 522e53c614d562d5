//! Named tensors as views into a few flat buckets, which are what gets reduced, updated and sent.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::Result;
use stagger_common::Snapshot;
use tch::{Kind, Tensor};

use crate::files::stored::round_without_bias;
use crate::weights::publisher;
use crate::weights::shards::{self, Shards};
use crate::{Architecture, Collective, Compute, Published, Source, device, lasting_zeros};

/// The name and the shape of each tensor in each bucket.
pub(crate) type Layout = Vec<Vec<(String, Vec<i64>)>>;

pub struct Buckets {
    /// Each bucket with its padding, and its length without.
    flat: Vec<(Tensor, i64)>,
    named: Vec<(String, Tensor)>,
    /// Each tensor's bucket, its place there, and its shape.
    places: HashMap<String, (usize, Range<i64>, Vec<i64>)>,
    /// Where this rank keeps only a slice of each. A bucket's views then hold its values only while a pass is at it.
    pub(crate) shards: Option<Arc<Shards>>,
    /// The versions that may still be on their way from here to the host.
    copies: Arc<Mutex<Vec<Weak<publisher::Shared>>>>,
}

/// The length of each bucket without its padding, and with it. It divides into `slices` equal parts, none of them
/// empty, which each start on a cache line.
pub(crate) fn lengths(layout: &Layout, slices: usize) -> impl Iterator<Item = (i64, i64)> {
    layout.iter().map(move |tensors| {
        let len: i64 = tensors.iter().map(|(_, shape)| shape.iter().product::<i64>()).sum();
        (len, (len.max(1) as usize).next_multiple_of(32 * slices) as i64)
    })
}

impl Buckets {
    pub(crate) fn zeros(layout: &Layout, compute: Compute, slices: usize) -> Self {
        let memory =
            lasting_zeros(&Vec::from_iter(lengths(layout, slices).map(|(_, padded)| padded)), compute.options());
        Self::within(layout, slices, |bucket, _| memory[bucket].shallow_clone())
    }

    /// All of a model's parameters, as zeros, divided among `ranks`. This rank's slices have the type `own`.
    pub(crate) fn sharded(model: &Architecture, compute: Compute, ranks: usize, own: Kind) -> Self {
        let (layout, slot_of) = (model.buckets(), shards::slots(model));
        let slots = shards::slot_lengths(&slot_of, lengths(&layout, ranks).map(|(_, padded)| padded));
        let slots = slots.map(|length| Tensor::zeros([length], compute.options()));
        let buckets = Self::within(&layout, ranks, |bucket, padded| slots[slot_of[bucket]].narrow(0, 0, padded));
        let own_lengths = Vec::from_iter(buckets.iter().map(|whole| (whole.numel() / ranks) as i64));
        let own = lasting_zeros(&own_lengths, (own, compute.device));
        let whole = buckets.iter().map(Tensor::shallow_clone).collect();
        Self { shards: Some(Arc::new(Shards::new(slot_of, whole, own))), ..buckets }
    }

    /// `memory` gives each bucket's, from its index and its padded length.
    fn within(layout: &Layout, slices: usize, memory: impl Fn(usize, i64) -> Tensor) -> Self {
        let (mut flat, mut named, mut places) = (Vec::new(), Vec::new(), HashMap::new());
        for (tensors, (len, padded)) in layout.iter().zip(lengths(layout, slices)) {
            let bucket = memory(flat.len(), padded);
            let mut start = 0;
            for (name, shape) in tensors {
                let size = shape.iter().product();
                named.push((name.clone(), bucket.narrow(0, start, size).view(&shape[..])));
                places.insert(name.clone(), (flat.len(), start..start + size, shape.clone()));
                start += size;
            }
            flat.push((bucket, len));
        }
        Self { flat, named, places, shards: None, copies: Arc::default() }
    }

    pub(crate) fn load(source: &Source, compute: Compute, slices: usize) -> Result<Self> {
        let buckets = Self::zeros(&source.architecture.buckets(), compute, slices);
        buckets.fill(None, Self::stored(source, compute.kind)?);
        Ok(buckets)
    }

    /// Sets each tensor in turn to its stored values, for a model that computes in `working`, which may be narrower.
    pub(crate) fn stored(source: &Source, working: Kind) -> Result<impl FnMut(&str, &mut Tensor)> {
        let (mut all, needs_care) = (source.parameters()?, working == Kind::BFloat16 && source.has_merged_adapter());
        Ok(move |_: &str, parameter: &mut Tensor| {
            // A new scorer's head is not stored, and stays 0.
            let Some((name, stored)) = all.next() else { return };
            let is_wide = needs_care && stored.kind() == Kind::Float;
            parameter.copy_(&if is_wide { round_without_bias(&name, &stored) } else { stored });
        })
    }

    /// Has `set` write each tensor, in order. Sharded buckets keep the slice of this rank of `ranks`, a bucket at a time.
    pub(crate) fn fill(&self, ranks: Option<&Collective>, mut set: impl FnMut(&str, &mut Tensor)) {
        for tensors in self.named.chunk_by(|a, b| self.places[&a.0].0 == self.places[&b.0].0) {
            tensors.iter().for_each(|(name, tensor)| set(name, &mut tensor.shallow_clone()));
            if let Some((shards, ranks)) = self.shards.as_ref().zip(ranks) {
                let bucket = self.places[&tensors[0].0].0;
                shards.lock().own[bucket].copy_(&ranks.own_slice(&self.flat[bucket].0));
                let _ = self.flat[bucket].0.shallow_clone().zero_();
            }
        }
    }

    #[doc(hidden)]
    pub fn is_sharded(&self) -> bool {
        self.shards.is_some()
    }

    /// This rank's slice of each bucket.
    #[doc(hidden)]
    pub fn own_slices(&self, ranks: &Collective) -> Vec<Tensor> {
        match &self.shards {
            Some(shards) => shards.lock().own.iter().map(Tensor::shallow_clone).collect(),
            None => self.iter().map(|bucket| ranks.own_slice(bucket)).collect(),
        }
    }

    /// Lets every rank see the changes that each has made to its own slices.
    #[doc(hidden)]
    pub fn spread(&self, collective: &mut Collective) -> Result<()> {
        match &self.shards {
            Some(shards) => shards.lock().forget(),
            None => self.iter().try_for_each(|bucket| collective.start_gather_slices(bucket))?,
        }
        collective.wait()
    }

    /// Makes each bucket whole in turn, and gives it to `take` without its padding. Every rank must call this.
    pub(crate) fn gather_each(&self, collective: &mut Collective, mut take: impl FnMut(usize, &Tensor)) -> Result<()> {
        for (index, (bucket, len)) in self.flat.iter().enumerate() {
            stagger_common::pulse::beat();
            let next = Some(index + 1).filter(|next| *next < self.flat.len());
            self.shards.iter().try_for_each(|shards| shards.lock().enter(collective, index, next))?;
            take(index, &bucket.narrow(0, 0, *len));
        }
        Ok(())
    }

    /// Other views of the same memory.
    pub(crate) fn share(&self) -> Self {
        Self {
            flat: self.flat.iter().map(|(bucket, len)| (bucket.shallow_clone(), *len)).collect(),
            named: self.named.iter().map(|(name, tensor)| (name.clone(), tensor.shallow_clone())).collect(),
            places: self.places.clone(),
            shards: self.shards.clone(),
            copies: self.copies.clone(),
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
        self.flat.iter().map(|(_, len)| *len as usize * kind.elt_size_in_bytes()).sum()
    }

    /// The buckets end to end as `kind`, without padding, so that the bytes do not depend on the number of learners.
    pub fn to_bytes(&self, kind: Kind) -> Vec<u8> {
        let mut bytes = vec![0; self.byte_len_as(kind)];
        self.write_bytes(kind, &mut bytes);
        bytes
    }

    pub(crate) fn write_bytes(&self, kind: Kind, bytes: &mut [u8]) {
        self.unpadded(kind).for_each(|(bucket, range)| device::copy_out(&bucket.to_kind(kind), &mut bytes[range]));
    }

    /// Takes on the values from [`Self::to_bytes`], in place.
    pub fn set_bytes(&self, bytes: &[u8]) {
        self.unpadded(self.compute().kind).for_each(|(bucket, range)| device::copy_in(&bucket, &bytes[range]));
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

    pub(crate) fn note_copy(&self, version: Weak<publisher::Shared>) {
        self.copies.lock().unwrap_or_else(PoisonError::into_inner).push(version);
    }

    /// Must come before any change, since a [`Published`] version may still be reading these.
    pub fn await_copies(&self) {
        let copies = std::mem::take(&mut *self.copies.lock().unwrap_or_else(PoisonError::into_inner));
        copies.iter().filter_map(Weak::upgrade).for_each(|version| version.finish_leaving());
    }

    fn unpadded(&self, kind: Kind) -> impl Iterator<Item = (Tensor, Range<usize>)> {
        assert!(!self.is_sharded(), "sharded weights must be gathered first");
        self.flat.iter().filter(|(_, len)| *len > 0).scan(0, move |end, (bucket, len)| {
            let start = *end;
            *end += *len as usize * kind.elt_size_in_bytes();
            Some((bucket.narrow(0, 0, *len), start..*end))
        })
    }
}
