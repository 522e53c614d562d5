//! Training's passes on several ranks, whose weights may be whole or sharded.
//!
//! Each method takes all of this rank's passes. With sharded weights, a rank that has fewer than another goes through the
//! motions of the rest. So does one that has run out of memory, and all then end with [`OutOfMemory`].

use std::borrow::Borrow;

use anyhow::Result;
use stagger_common::pulse;
use tch::Tensor;

use super::train::Keep;
use super::{Decoder, Output};
use crate::{Mesh, Packed, Weights, runtime};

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
    weights: &'a Weights,
    mesh: &'a mut Mesh,
    is_last_pass: bool,
    /// How many buckets it has entered, and left.
    entered: usize,
    left: usize,
    /// After an error within a call, the ranks are out of step.
    is_in_call: bool,
}

impl<'a> Motions<'a> {
    fn new(weights: &'a Weights, mesh: &'a mut Mesh, is_last_pass: bool) -> Self {
        Self { weights, mesh, is_last_pass, entered: 0, left: 0, is_in_call: false }
    }

    fn enter(&mut self, bucket: usize) -> Result<()> {
        self.is_in_call = true;
        self.weights.of_model().enter(self.mesh, bucket)?;
        self.is_in_call = false;
        self.entered += 1;
        Ok(())
    }

    fn leave(&mut self, bucket: usize) -> Result<()> {
        self.is_in_call = true;
        self.weights.of_model().enter_below(self.mesh, bucket)?;
        let gradients = self.weights.gradients.as_ref().expect("the weights were loaded to be trained");
        gradients.reduce(self.mesh, bucket, self.is_last_pass)?;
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

    /// One for each block, the embedding's and the output's.
    fn buckets(&self) -> usize {
        self.weights.blocks.len() + 2
    }

    fn finish_forward(&mut self) -> Result<()> {
        (self.entered..self.buckets()).try_for_each(|bucket| self.enter(bucket))
    }

    fn finish_backward(&mut self) -> Result<()> {
        (0..self.buckets() - self.left).rev().try_for_each(|bucket| self.leave(bucket))
    }
}

/// `failed` has the rows of this rank's pass that ran out of memory.
fn agree_on_memory(mesh: &mut Mesh, failed: Option<usize>) -> Result<()> {
    match mesh.max([failed.unwrap_or(0) as f64])? {
        [0.0] => Ok(()),
        [rows] => Err(OutOfMemory { rows: rows as usize }.into()),
    }
}

impl Decoder {
    /// As [`Self::measure`], for each of `count` passes that `make` gives. `take` gets each result.
    pub fn measure_each<P: Borrow<Packed>>(
        &self,
        mesh: &mut Mesh,
        count: usize,
        make: impl Fn(usize) -> (P, Output),
        mut take: impl FnMut(usize, Tensor),
    ) -> Result<()> {
        let mut failed = None;
        for index in 0..self.weights.of_model().rounds(mesh, count)? {
            pulse::beat();
            let mut motions = Motions::new(&self.weights, mesh, false);
            if index < count && failed.is_none() {
                let (packed, output) = make(index);
                let packed: &Packed = packed.borrow();
                let pass = |motions: &mut Motions| {
                    take(index, self.forward(packed, output, Keep::Nothing, &mut |at| motions.enter(at))?.0);
                    Ok(())
                };
                failed = motions.runs_out(pass)?.then(|| packed.rows());
            }
            motions.finish_forward()?;
        }
        agree_on_memory(mesh, failed)
    }

    /// Leaves in this rank's slices the sum of all ranks' gradients. `differentiate` gets a pass's index, its output and its
    /// tape's `routing`, and gives the gradient of that output.
    pub fn accumulate_each(
        &self,
        mesh: &mut Mesh,
        passes: &[(&Packed, Output)],
        keep: Keep,
        mut differentiate: impl FnMut(usize, Tensor, Option<&Tensor>) -> Tensor,
    ) -> Result<()> {
        let rounds = self.weights.of_model().rounds(mesh, passes.len())?.max(1);
        let own_rows = passes.iter().map(|(packed, _)| packed.rows() as f64).sum();
        let [all_rows] = if self.balancing > 0.0 { mesh.sum([own_rows])? } else { [own_rows] };
        let mut failed = None;
        for index in 0..rounds {
            pulse::beat();
            let mut motions = Motions::new(&self.weights, mesh, index + 1 == rounds);
            if let Some((packed, output)) = passes.get(index).filter(|_| failed.is_none()) {
                let pass = |motions: &mut Motions| {
                    let (result, mut tape) = self.forward(packed, *output, keep, &mut |at| motions.enter(at))?;
                    tape.balance(self.balancing * packed.rows() as f64 / all_rows);
                    let gradient = differentiate(index, result, tape.routing.as_ref());
                    self.backward(tape, &gradient, &mut |at| motions.leave(at))
                };
                failed = motions.runs_out(pass)?.then(|| packed.rows());
            }
            motions.finish_forward()?;
            motions.finish_backward()?;
        }
        mesh.wait()?;
        agree_on_memory(mesh, failed)
    }
}
