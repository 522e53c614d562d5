//! Training's passes on several ranks, whose weights may be whole or [sharded](crate::shards).
//!
//! Each method takes all of this rank's passes. With sharded weights, a rank that has fewer than another goes through the
//! motions of the rest.

use anyhow::Result;
use stagger_common::pulse;
use tch::Tensor;

use super::train::Keep;
use super::{Decoder, Output};
use crate::{Collective, Packed};

#[doc(hidden)]
impl Decoder {
    /// As [`Self::measure`], for each of `count` passes that `make` gives. `take` gets each result.
    pub fn measure_each<P: std::borrow::Borrow<Packed>>(
        &self,
        collective: &mut Collective,
        count: usize,
        make: impl Fn(usize) -> (P, Output),
        mut take: impl FnMut(usize, Tensor),
    ) -> Result<()> {
        for index in 0..self.rounds(collective, count)? {
            pulse::beat();
            let mut enter = |bucket| self.enter(collective, bucket);
            match (index < count).then(|| make(index)) {
                Some((packed, output)) => {
                    take(index, self.forward_by_bucket(packed.borrow(), output, Keep::Nothing, &mut enter)?.0)
                }
                None => (0..=self.last_bucket()).try_for_each(enter)?,
            }
        }
        Ok(())
    }

    /// Leaves in this rank's slices the sum of all ranks' gradients. `differentiate` gets a pass's index, its output and its
    /// tape's `routing`, and gives the gradient of that output.
    pub fn accumulate_each(
        &self,
        collective: &mut Collective,
        passes: &[(Packed, Output)],
        keep_activations: bool,
        mut differentiate: impl FnMut(usize, Tensor, Option<&Tensor>) -> Tensor,
    ) -> Result<()> {
        let rounds = self.rounds(collective, passes.len())?.max(1);
        for index in 0..rounds {
            pulse::beat();
            let is_last = index + 1 == rounds;
            let Some((packed, output)) = passes.get(index) else {
                (0..=self.last_bucket()).try_for_each(|bucket| self.enter(collective, bucket))?;
                (0..=self.last_bucket()).rev().try_for_each(|bucket| self.leave(collective, bucket, is_last))?;
                continue;
            };
            let (result, tape) =
                self.forward_by_bucket(packed, *output, Keep::for_backward(keep_activations), &mut |bucket| {
                    self.enter(collective, bucket)
                })?;
            let gradient = differentiate(index, result, tape.routing.as_ref());
            self.backward_by_bucket(tape, &gradient, &mut |bucket| self.leave(collective, bucket, is_last))?;
        }
        collective.wait()
    }

    fn last_bucket(&self) -> usize {
        self.weights.blocks.len() + 1
    }

    fn rounds(&self, collective: &mut Collective, own: usize) -> Result<usize> {
        if self.weights.of_model().is_sharded() { Ok(collective.max([own as f64])?[0] as usize) } else { Ok(own) }
    }

    /// Before a forward pass reads a bucket.
    fn enter(&self, collective: &mut Collective, bucket: usize) -> Result<()> {
        let Some(shards) = &self.weights.of_model().shards else { return Ok(()) };
        shards.lock().enter(collective, bucket, Some(bucket + 1).filter(|next| *next <= self.last_bucket()))
    }

    /// Once a backward pass is done with a bucket, and before it reads the one below. The embedding's own weights play no
    /// part in its gradient.
    fn leave(&self, collective: &mut Collective, bucket: usize, is_last_pass: bool) -> Result<()> {
        let gradients = self.weights.gradients.as_ref().expect("the weights were loaded to be trained");
        let block_below = |bucket: usize| bucket.checked_sub(1).filter(|below| *below > 0);
        if let Some(shards) = &self.weights.of_model().shards {
            match block_below(bucket) {
                Some(below) => shards.lock().enter(collective, below, block_below(below))?,
                None => collective.wait()?,
            }
        }
        match &gradients.shards {
            Some(shards) => shards.lock().reduce(collective, bucket),
            // Whole gradients add up over the passes. The last sends each bucket off while it works on the next.
            None if is_last_pass => {
                collective.start_sum_slices(gradients.iter().nth(bucket).expect("each bucket has a gradient"))
            }
            None => Ok(()),
        }
    }
}
