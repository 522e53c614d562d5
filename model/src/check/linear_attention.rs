//! The cases for linear attention.

use std::ops::Range;

use anyhow::{Result, ensure};
use stagger_common::Trajectory;
use tch::{Kind, Tensor};

use super::Bench;
use crate::architecture::spec::DeltaShape;
use crate::ops::Parameter;
use crate::ops::{CUT_EVERY, Delta, DeltaStates, Extensions, Ops, Sequences};
use crate::{Packed, SharedPrompt};

impl Bench {
    /// Its heads range from one that remembers hundreds of tokens to one that remembers a few.
    fn delta(&self, shape: DeltaShape) -> Delta {
        let parameter =
            |value: Tensor| Parameter { gradient: Some(value.zeros_like()), value: value.to_kind(self.compute.kind) };
        Delta {
            shape,
            convolution: parameter(self.floats(0, &[shape.convolved_width(), 1, shape.taps]) * 0.5),
            log_rate: parameter(Tensor::linspace(-5.0, -1.0, shape.value_heads, (Kind::Float, self.compute.device))),
            decay_bias: parameter(self.floats(1, &[shape.value_heads])),
            norm: parameter(self.floats(2, &[shape.value_size])),
            // As large as a recalled value's square, so that one which is nearly 0 does not magnify its rounding.
            norm_eps: 0.01,
        }
    }

    fn projected(&self, shape: DeltaShape, rows: usize) -> Tensor {
        self.random(3, &[rows as i64, shape.convolved_width() + shape.value_width() + 2 * shape.value_heads])
    }

    /// Each group is the length of a prompt, and those of its completions. Returns their projected rows too.
    fn sequences(&self, shape: DeltaShape, groups: &[(usize, &[usize])]) -> (Sequences, Tensor) {
        let of_length = |length: &usize| Trajectory::of_tokens(vec![0; length + 1]);
        let all = Vec::from_iter(groups.iter().map(|(_, lengths)| Vec::from_iter(lengths.iter().map(of_length))));
        let ids = vec![0; groups.iter().map(|(prompt, _)| *prompt).max().unwrap_or(0)];
        let shared = groups.iter().zip(&all).map(|((prompt, _), completions)| SharedPrompt {
            prompt: &ids[..*prompt],
            images: &[],
            trajectories: completions.iter().collect(),
        });
        let packed = Packed::of(&Vec::from_iter(shared), self.compute.device);
        (Sequences::new(&packed, shape.taps as usize), self.projected(shape, packed.rows()))
    }

    /// Sequences that are shorter than the convolution, that fill their chunks, and that do not.
    pub(super) fn linear_attention(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let Some(shape) = self.model.delta_shape() else { return Vec::new() };
        let layer = self.delta(shape);
        let chunk = if self.compute.kind == Kind::Float { 16 } else { 64 };
        let longest = if self.compute.device.is_cuda() { 700 } else { chunk + 3 };
        let (sequences, projected) = self.sequences(shape, &[(chunk + 6, &[1, longest]), (3, &[]), (1, &[chunk])]);
        let scanned = ops.delta_scan(&layer, &projected, &sequences, None);
        let dy = self.random(4, &scanned.mixed.size());
        let d_projected = ops.delta_scan_backward(&layer, &projected, &sequences, &dy);

        let mut results = vec![scanned.mixed, scanned.ends];
        let widths = [shape.convolved_width(), shape.value_width(), shape.value_heads, shape.value_heads];
        results.extend(d_projected.split_with_sizes(widths, 1));
        let gradient = |parameter: Parameter| parameter.gradient.expect("it is being trained").view(-1);
        // With few heads, the gradients of the two rates are a few sums that may each cancel to nearly nothing.
        let of_rates = Tensor::cat(&[gradient(layer.log_rate), gradient(layer.decay_bias)], 0);
        results.into_iter().chain([gradient(layer.convolution), gradient(layer.norm), of_rates]).collect()
    }

    fn states(&self, shape: DeltaShape) -> DeltaStates {
        let blank = DeltaStates::empty(shape, 5, self.compute.device);
        let histories = self.random(4, &blank.histories.size()).to_kind(Kind::Float);
        // Value heads that share a key head have copies of its history.
        let (sharing, shared_width) = (shape.value_heads / shape.key_heads, 2 * shape.key_size);
        let mut shared = histories.narrow(3, 0, shared_width).unflatten(1, [shape.key_heads, sharing]);
        shared.copy_(&shared.narrow(2, 0, 1).copy());
        DeltaStates { histories, matrices: self.floats(5, &blank.matrices.size()) * 0.3 }
    }

    /// Two sequences fork from the state in row 3, a third goes on in place, and a fourth has no past.
    fn state_tables(&self) -> Tensor {
        let rows = [(3, 0), (3, 4), (1, 1), (2, 2)].map(|(first, later)| [first].into_iter().chain([later; 199]));
        self.indices(rows.into_iter().flatten()).to_kind(Kind::Int).view([4, -1])
    }

    /// The second time, some take several tokens.
    pub(super) fn linear_attention_steps(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let Some(shape) = self.model.delta_shape() else { return Vec::new() };
        let (layer, states) = (self.delta(shape), self.states(shape));
        let step = |runs: &[(usize, Range<usize>)]| {
            let new = Extensions::new(runs.iter().cloned());
            let (lanes, runs) = (self.lanes_of(&self.state_tables(), &new), new.spans(self.compute.device));
            ops.delta_steps(&layer, &self.projected(shape, lanes.positions.numel()), &states, &lanes, &runs)
        };
        let singles = step(&[(0, 1..2), (1, 1..2), (2, 1..2), (3, 0..1)]);
        let several = step(&[(2, 2..4), (0, 2..7), (3, 1..2)]);
        vec![singles, several, states.histories, states.matrices]
    }

    /// Extensions that are shorter than the convolution, and one that ends a chunk and begins the next.
    pub(super) fn extended_linear_attention(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let Some(shape) = self.model.delta_shape() else { return Vec::new() };
        let (layer, states) = (self.delta(shape), self.states(shape));
        let new = Extensions::new([(0, 1..3), (1, 1..2), (2, 59..70), (3, 0..2)]);
        let lanes = self.lanes_of(&self.state_tables(), &new);
        let mixed = ops.delta_extend(&layer, &self.projected(shape, lanes.positions.numel()), &states, &lanes, &new);
        vec![mixed, states.histories, states.matrices]
    }

    pub(super) fn linear_invariance_to_cuts(&self, ops: &dyn Ops) -> Result<()> {
        let Some(shape) = self.model.delta_shape() else { return Ok(()) };
        let (first, end) = (CUT_EVERY - 9, CUT_EVERY + 20);
        let (layer, projected) = (self.delta(shape), self.projected(shape, end));
        let scan = |cuts: &[usize]| {
            let states = self.states(shape);
            let extend = |ends: &[usize]| {
                let new = Extensions::new([(2, ends[0]..ends[1])]);
                let rows = projected.slice(0, ends[0] as i64, ends[1] as i64, 1).copy();
                ops.delta_extend(&layer, &rows, &states, &self.lanes_of(&self.state_tables(), &new), &new)
            };
            let mixed = Tensor::cat(&Vec::from_iter(cuts.windows(2).map(extend)), 0);
            [mixed, states.histories, states.matrices]
        };
        ensure!(
            scan(&[first, end]) == scan(&[first, CUT_EVERY, end]),
            "linear attention gives other bits if it is cut"
        );
        Ok(())
    }
}
