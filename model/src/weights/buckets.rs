//! Named tensors as views into a few flat buckets, which are what gets reduced, updated and sent. Nothing outside this
//! file asks whether a bucket is whole or [sharded](super::shards).

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use tch::{Kind, Tensor};

use super::shards::{self, Shards};
use super::versions::Holder;
use crate::architecture::spec::{Layout, numbers};
use crate::{Architecture, Compute, Mesh, Partition, lasting_zeros};

/// A clone has other views of the same memory.
pub struct Buckets {
    layout: Arc<Layout>,
    /// With their padding.
    flat: Vec<Tensor>,
    places: Arc<HashMap<String, Place>>,
    partition: Partition,
    /// Where this rank keeps only a slice of each. A bucket's views then hold its values only while a pass is at it.
    shards: Option<Arc<Mutex<Shards>>>,
}

struct Place {
    bucket: usize,
    range: Range<i64>,
    shape: Vec<i64>,
}

/// Each bucket divides into equal slices, none of them empty, which each start on a cache line.
pub(super) fn padded_lengths(layout: &Layout, partition: Partition) -> Vec<i64> {
    layout.iter().map(|bucket| (numbers(bucket).max(1) as usize).next_multiple_of(32 * partition.size) as i64).collect()
}

fn views(tensors: &[Tensor]) -> Vec<Tensor> {
    tensors.iter().map(Tensor::shallow_clone).collect()
}

impl Clone for Buckets {
    fn clone(&self) -> Self {
        let Self { layout, flat, places, partition, shards } = self;
        Self {
            layout: layout.clone(),
            flat: views(flat),
            places: places.clone(),
            partition: *partition,
            shards: shards.clone(),
        }
    }
}

impl Buckets {
    /// Zeros, all of which every rank keeps.
    pub(super) fn whole(layout: Layout, compute: Compute, partition: Partition) -> Self {
        let flat = lasting_zeros(&padded_lengths(&layout, partition), compute.options());
        Self::new(layout, flat, partition, None)
    }

    /// Zeros for all of a model's parameters. If they are sharded, this rank's slices have the type `own`.
    pub(super) fn of_model(model: &Architecture, compute: Compute, partition: Partition, own: Kind) -> Self {
        let layout = model.buckets();
        if !partition.shards_weights {
            return Self::whole(layout, compute, partition);
        }
        let lengths = padded_lengths(&layout, partition);
        let slot_of = shards::slots(model);
        let slots = shards::slot_lengths(&slot_of, lengths.clone()).map(|len| Tensor::zeros([len], compute.options()));
        let flat = Vec::from_iter(slot_of.iter().zip(&lengths).map(|(slot, len)| slots[*slot].narrow(0, 0, *len)));
        let own_lengths = Vec::from_iter(lengths.iter().map(|len| len / partition.size as i64));
        let shards = Shards::new(slot_of, views(&flat), lasting_zeros(&own_lengths, (own, compute.device)));
        Self::new(layout, flat, partition, Some(Arc::new(Mutex::new(shards))))
    }

    fn new(layout: Layout, flat: Vec<Tensor>, partition: Partition, shards: Option<Arc<Mutex<Shards>>>) -> Self {
        let mut places = HashMap::new();
        for (bucket, tensors) in layout.iter().enumerate() {
            let mut start = 0;
            for (name, shape) in tensors {
                let end = start + shape.iter().product::<i64>();
                places.insert(name.clone(), Place { bucket, range: start..end, shape: shape.clone() });
                start = end;
            }
        }
        Self { layout: Arc::new(layout), flat, places: Arc::new(places), partition, shards }
    }

    fn shards(&self) -> Option<MutexGuard<'_, Shards>> {
        self.shards.as_ref().map(|shards| shards.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn compute(&self) -> Compute {
        Compute { device: self.flat[0].device(), kind: self.flat[0].kind() }
    }

    /// Whether this rank can read all the values without the others.
    pub fn is_whole(&self) -> bool {
        self.shards.is_none()
    }

    /// Each tensor by its name in transformers, in the order stored.
    pub fn named(&self) -> impl Iterator<Item = (&str, Tensor)> {
        (0..self.flat.len()).flat_map(|bucket| self.named_in(bucket))
    }

    fn named_in(&self, bucket: usize) -> impl Iterator<Item = (&str, Tensor)> {
        self.layout[bucket].iter().map(|(name, _)| (name.as_str(), self.stacked(name, name).expect("it has a place")))
    }

    /// One view of the tensors from `first` to `last`, stacked along their first dimension.
    pub(crate) fn stacked(&self, first: &str, last: &str) -> Option<Tensor> {
        let Place { bucket, range, shape } = self.places.get(first)?;
        let flat = self.flat[*bucket].slice(0, range.start, self.places.get(last)?.range.end, 1);
        Some(flat.view(&*[&[-1], &shape[1..]].concat()))
    }

    /// How many of a bucket's first `len` numbers belong to tensors that end among them.
    pub fn whole_tensors_within(&self, bucket: usize, len: usize) -> usize {
        let ends = self.layout[bucket].iter().map(|(name, _)| self.places[name].range.end as usize);
        ends.take_while(|end| *end <= len).last().unwrap_or(0)
    }

    /// What this rank keeps of each bucket, padding included: the embedding's, each block's, then the output's.
    pub fn kept(&self) -> Vec<Tensor> {
        self.shards().map_or_else(|| views(&self.flat), |shards| views(&shards.own))
    }

    /// The slice of each bucket that this rank updates.
    pub fn own_slices(&self) -> Vec<Tensor> {
        let of_whole = || self.flat.iter().map(|bucket| self.partition.own_slice(bucket)).collect();
        self.shards().map_or_else(of_whole, |shards| views(&shards.own))
    }

    /// Sharded gradients leave their slots clear after each pass, so this is all of them.
    pub fn clear(&self) {
        self.kept().into_iter().for_each(|mut bucket| drop(bucket.zero_()));
    }

    /// Once a bucket's views have been written. If it is sharded, this rank keeps its slice, and the slot is clear again.
    pub(super) fn keep_own_slice(&self, bucket: usize) {
        if let Some(mut shards) = self.shards() {
            shards.own[bucket].copy_(&self.partition.own_slice(&self.flat[bucket]));
            let _ = self.flat[bucket].shallow_clone().zero_();
        }
    }

    /// Lets every rank see the changes that each has made to its own slices.
    pub fn spread(&self, mesh: &mut Mesh) -> Result<()> {
        match self.shards() {
            Some(mut shards) => shards.forget(),
            None => self.flat.iter().try_for_each(|bucket| mesh.start_gather_slices(bucket))?,
        }
        mesh.wait()
    }

    /// How many passes this rank must go through, if it has so many of its own. Shards need every rank in each.
    pub(crate) fn rounds(&self, mesh: &mut Mesh, own: usize) -> Result<usize> {
        if self.is_whole() { Ok(own) } else { Ok(mesh.max([own as f64])?[0] as usize) }
    }

    /// Before a forward pass reads a bucket of weights.
    pub(crate) fn enter(&self, mesh: &mut Mesh, bucket: usize) -> Result<()> {
        let next = Some(bucket + 1).filter(|next| *next < self.flat.len());
        self.shards().map_or(Ok(()), |mut shards| shards.enter(mesh, bucket, next))
    }

    /// Before a backward pass reads the weights below a bucket. The embedding's own play no part in its gradient.
    pub(crate) fn enter_below(&self, mesh: &mut Mesh, bucket: usize) -> Result<()> {
        let Some(mut shards) = self.shards() else { return Ok(()) };
        let block_below = |bucket: usize| bucket.checked_sub(1).filter(|below| *below > 0);
        match block_below(bucket) {
            Some(below) => shards.enter(mesh, below, block_below(below)),
            None => mesh.wait(),
        }
    }

    /// Once a backward pass is done with a bucket of gradients.
    pub(crate) fn reduce(&self, mesh: &mut Mesh, bucket: usize, is_last_pass: bool) -> Result<()> {
        match self.shards() {
            Some(mut shards) => shards.reduce(mesh, bucket),
            // Whole gradients add up over the passes. The last sends each bucket off while it works on the next.
            None if is_last_pass => mesh.start_sum_slices(&self.flat[bucket]),
            None => Ok(()),
        }
    }

    /// Each bucket without its padding. End to end these are the [named](Self::named) tensors, on any number of ranks.
    pub(super) fn unpadded(&self) -> Vec<Tensor> {
        self.flat.iter().zip(&*self.layout).map(|(bucket, tensors)| bucket.narrow(0, 0, numbers(tensors))).collect()
    }

    pub(super) fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Which of the learners that each hold a part of a version this is.
    pub fn holder(&self) -> Holder {
        let Partition { rank, size, .. } = self.partition;
        if self.is_whole() { Holder::ONLY } else { Holder { index: rank, count: size } }
    }

    /// That part of each bucket.
    pub(super) fn held(&self) -> Vec<Tensor> {
        let lengths = self.holder().ranges(&self.layout, 1).into_iter().map(|range| range.len() as i64);
        self.kept().iter().zip(lengths).map(|(kept, len)| kept.narrow(0, 0, len)).collect()
    }

    /// Where that part of each lies in a version of this type.
    pub fn ranges_of(&self, holder: Holder, kind: Kind) -> Vec<Range<usize>> {
        holder.ranges(&self.layout, kind.elt_size_in_bytes())
    }
}
