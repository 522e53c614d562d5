//! Buckets of which each learner keeps only its slice.
//!
//! A whole bucket exists only while a pass is at it, in one of a few *slots* that all buckets take in turn. Layers keep
//! their views into those slots, and so know nothing of this. While a block computes, the next one's weights are
//! gathered into the other slot, and the last one's gradient is reduced from it. Every rank must make the same calls in
//! the same order, even one that has nothing to compute.

use anyhow::Result;
use tch::Tensor;

use crate::architecture::spec::numbers;
use crate::{Architecture, Mesh};

const SLOTS: usize = 3;

pub(super) struct Shards {
    /// For each bucket: its slot, its place there, and this rank's slice of it.
    slot_of: Vec<usize>,
    whole: Vec<Tensor>,
    pub own: Vec<Tensor>,
    /// Of weights: the bucket that each slot has, or is being filled with.
    holds: [Option<usize>; SLOTS],
    /// Of gradients: the bucket that is being reduced.
    reducing: Option<usize>,
}

/// Blocks take two slots in turn. The embedding and the output are needed at the two ends of a pass, and share one of
/// those. But a tied embedding is needed at both ends, as the projection of a second one is, and so has the third.
pub(super) fn slots(model: &Architecture) -> Vec<usize> {
    let stays = (model.tied && !model.scorer) || model.block_inputs.is_some();
    let [embedding, output] = if stays { [2, (model.layers + 1) % 2] } else { [0, 0] };
    [embedding].into_iter().chain((1..=model.layers).map(|block| block % 2)).chain([output]).collect()
}

/// The length of each slot, for buckets of these lengths.
pub(super) fn slot_lengths(slot_of: &[usize], lengths: impl IntoIterator<Item = i64>) -> [i64; SLOTS] {
    let mut longest = [0; SLOTS];
    slot_of.iter().zip(lengths).for_each(|(slot, length)| longest[*slot] = length.max(longest[*slot]));
    longest
}

impl Architecture {
    /// The parameters that a learner with sharded weights has room for at once, besides its own slices.
    pub fn gathered_parameters(&self) -> u64 {
        slot_lengths(&slots(self), self.buckets().iter().map(|bucket| numbers(bucket))).iter().sum::<i64>() as u64
    }
}

impl Shards {
    pub fn new(slot_of: Vec<usize>, whole: Vec<Tensor>, own: Vec<Tensor>) -> Self {
        Self { slot_of, whole, own, holds: [None; SLOTS], reducing: None }
    }

    /// The slices have changed, so no slot is up to date.
    pub fn forget(&mut self) {
        self.holds = [None; SLOTS];
    }

    /// The bucket is whole after the mesh's next wait.
    fn start_gather(&mut self, mesh: &mut Mesh, bucket: usize) -> Result<()> {
        if self.holds[self.slot_of[bucket]].replace(bucket) == Some(bucket) {
            return Ok(());
        }
        mesh.partition().own_slice(&self.whole[bucket]).copy_(&self.own[bucket]);
        mesh.start_gather_slices(&self.whole[bucket])
    }

    /// Makes `bucket` whole, and starts on the `next` unless that needs the same slot.
    pub fn enter(&mut self, mesh: &mut Mesh, bucket: usize, next: Option<usize>) -> Result<()> {
        self.start_gather(mesh, bucket)?;
        mesh.wait()?;
        let next = next.filter(|next| self.slot_of[*next] != self.slot_of[bucket]);
        next.map_or(Ok(()), |next| self.start_gather(mesh, next))
    }

    /// After a wait of the mesh's: takes in the gradient that was being reduced, and starts on that of `bucket`. That is
    /// waited for too, if the bucket below needs its slot or the pass is over.
    pub fn reduce(&mut self, mesh: &mut Mesh, bucket: usize) -> Result<()> {
        self.take_in(mesh);
        mesh.start_sum_slices(&self.whole[bucket])?;
        self.reducing = Some(bucket);
        if bucket.checked_sub(1).is_none_or(|below| self.slot_of[below] == self.slot_of[bucket]) {
            mesh.wait()?;
            self.take_in(mesh);
        }
        Ok(())
    }

    fn take_in(&mut self, mesh: &Mesh) {
        if let Some(bucket) = self.reducing.take() {
            let _ = self.own[bucket].g_add_(&mesh.partition().own_slice(&self.whole[bucket]));
            let _ = self.whole[bucket].zero_();
        }
    }
}
