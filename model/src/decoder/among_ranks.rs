//! Training's passes on several ranks, whose weights may be whole or [sharded](crate::weights::shards).
//!
//! Each method takes all of this rank's passes. With sharded weights, a rank that has fewer than another goes through the
//! motions of the rest. So does one that has run out of memory, and all then end with [`OutOfMemory`].

use std::borrow::Borrow;

use anyhow::Result;
use stagger_common::pulse;
use tch::Tensor;

use super::train::Keep;
use super::{Decoder, Output};
use crate::{Collective, Packed, runtime};

/// Some rank had too little memory for a pass. All ranks get this error together, so they can go on with smaller passes.
/// Their gradients are then incomplete.
#[derive(Debug)]
pub struct OutOfMemory {
    /// Of that pass or, if there were several, of the largest.
    pub rows: usize,
}

impl std::fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "out of memory in a pass of {} tokens", self.rows)
    }
}

impl std::error::Error for OutOfMemory {}

/// One rank's calls to the others in one pass, which it must all make whether or not it computes anything.
struct Motions<'a> {
    decoder: &'a Decoder,
    collective: &'a mut Collective,
    is_last_pass: bool,
    /// How many buckets it has entered, and left.
    entered: usize,
    left: usize,
    /// After an error within a call, the ranks are out of step.
    is_in_call: bool,
}

impl<'a> Motions<'a> {
    fn new(decoder: &'a Decoder, collective: &'a mut Collective, is_last_pass: bool) -> Self {
        Self { decoder, collective, is_last_pass, entered: 0, left: 0, is_in_call: false }
    }

    fn enter(&mut self, bucket: usize) -> Result<()> {
        self.is_in_call = true;
        self.decoder.enter(self.collective, bucket)?;
        self.is_in_call = false;
        self.entered += 1;
        Ok(())
    }

    fn leave(&mut self, bucket: usize) -> Result<()> {
        self.is_in_call = true;
        self.decoder.leave(self.collective, bucket, self.is_last_pass)?;
        self.is_in_call = false;
        self.left += 1;
        Ok(())
    }

    /// Whether `pass` ran out of memory.
    fn runs_out(&mut self, pass: impl FnOnce(&mut Self) -> Result<()>) -> Result<bool> {
        match runtime::guard(|| pass(self)) {
            Err(error) if runtime::is_out_of_memory(&error) && !self.is_in_call => Ok(true),
            result => result.map(|()| false),
        }
    }

    fn finish_forward(&mut self) -> Result<()> {
        (self.entered..=self.decoder.last_bucket()).try_for_each(|bucket| self.enter(bucket))
    }

    fn finish_backward(&mut self) -> Result<()> {
        (0..self.decoder.last_bucket() + 1 - self.left).rev().try_for_each(|bucket| self.leave(bucket))
    }
}

/// `failed` has the rows of this rank's pass that ran out of memory.
fn agree_on_memory(collective: &mut Collective, failed: Option<usize>) -> Result<()> {
    match collective.max([failed.unwrap_or(0) as f64])? {
        [0.0] => Ok(()),
        [rows] => Err(OutOfMemory { rows: rows as usize }.into()),
    }
}

impl Decoder {
    /// As [`Self::measure`], for each of `count` passes that `make` gives. `take` gets each result.
    pub fn measure_each<P: Borrow<Packed>>(
        &self,
        collective: &mut Collective,
        count: usize,
        make: impl Fn(usize) -> (P, Output),
        mut take: impl FnMut(usize, Tensor),
    ) -> Result<()> {
        let mut failed = None;
        for index in 0..self.rounds(collective, count)? {
            pulse::beat();
            let mut motions = Motions::new(self, collective, false);
            if index < count && failed.is_none() {
                let (packed, output) = make(index);
                let packed: &Packed = packed.borrow();
                let pass = |motions: &mut Motions| {
                    take(index, self.forward_by_bucket(packed, output, Keep::Nothing, &mut |at| motions.enter(at))?.0);
                    Ok(())
                };
                failed = motions.runs_out(pass)?.then(|| packed.rows());
            }
            motions.finish_forward()?;
        }
        agree_on_memory(collective, failed)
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
        let (rounds, keep) = (self.rounds(collective, passes.len())?.max(1), Keep::for_backward(keep_activations));
        let mut failed = None;
        for index in 0..rounds {
            pulse::beat();
            let mut motions = Motions::new(self, collective, index + 1 == rounds);
            if let Some((packed, output)) = passes.get(index).filter(|_| failed.is_none()) {
                let pass = |motions: &mut Motions| {
                    let (result, tape) = self.forward_by_bucket(packed, *output, keep, &mut |at| motions.enter(at))?;
                    let gradient = differentiate(index, result, tape.routing.as_ref());
                    self.backward_by_bucket(tape, &gradient, &mut |at| motions.leave(at))
                };
                failed = motions.runs_out(pass)?.then(|| packed.rows());
            }
            motions.finish_forward()?;
            motions.finish_backward()?;
        }
        collective.wait()?;
        agree_on_memory(collective, failed)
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
