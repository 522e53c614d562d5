//! A second embedding, which has a part for each block, and the layer by which a block takes its part in.

use tch::{Kind, Tensor};

use super::linear::Linear;
use super::{Finder, Pass};
use crate::architecture::spec::{BlockInputSpec, BlockInputsSpec};
use crate::ops::{Activation, Parameter};

/// `(norm(projection(embedding)) + table[token]) / sqrt(2)`, each term with a factor that makes it about 1 in size.
pub(crate) struct BlockInputs {
    pub table: Parameter,
    projection: Linear,
    norm: Parameter,
    width: i64,
}

impl BlockInputs {
    pub fn new(spec: &BlockInputsSpec, find: &Finder) -> Self {
        let projection = find.linear(&spec.projection);
        Self { table: find.weight(&spec.table), projection, norm: find.weight(&spec.norm), width: spec.width }
    }

    fn projection_factor(embedded: &Tensor) -> f64 {
        (embedded.size()[1] as f64).sqrt().recip()
    }

    /// `[rows * blocks, width]`, in fp32.
    fn projected(&self, pass: Pass, embedded: &Tensor) -> Tensor {
        let all = self.projection.forward(pass.ops, embedded, pass.purpose).view([-1, self.width]);
        all.to_kind(Kind::Float) * Self::projection_factor(embedded)
    }

    /// `[rows, blocks, width]`, from the first embedding `[rows, hidden]` and the tokens' rows of the table.
    pub fn forward(&self, pass: Pass, embedded: &Tensor, looked_up: &Tensor) -> Tensor {
        let normed = pass.normalize(&self.projected(pass, embedded), &self.norm);
        let own = looked_up.view_as(&normed).to_kind(Kind::Float) * (self.width as f64).sqrt();
        ((own + &normed) * 0.5f64.sqrt()).to_kind(normed.kind()).view([embedded.size()[0], -1, self.width])
    }

    /// Returns the fp32 gradients of both inputs.
    pub fn backward(&self, pass: Pass, embedded: &Tensor, dy: &Tensor) -> (Tensor, Tensor) {
        let (rows, d_terms) = (embedded.size()[0], dy.to_kind(Kind::Float) * 0.5f64.sqrt());
        let d_normed = d_terms.to_kind(dy.kind()).view([-1, self.width]);
        let d_projected = pass.normalize_backward(&d_normed, &self.projected(pass, embedded), &self.norm);
        let d_projected = d_projected.view([rows, -1]) * Self::projection_factor(embedded);
        let d_embedded = self.projection.backward(pass.ops, embedded, &d_projected);
        (d_embedded.to_kind(Kind::Float), d_terms.view([rows, -1]) * (self.width as f64).sqrt())
    }
}

/// `out(activation(gate(x)) * input)`.
pub struct BlockInput {
    block: i64,
    gate: Linear,
    out: Linear,
    activation: Activation,
}

impl BlockInput {
    pub fn new(spec: &BlockInputSpec, find: &Finder) -> Self {
        let BlockInputSpec { block, activation, .. } = *spec;
        Self { block, gate: find.linear(&spec.gate), out: find.linear(&spec.out), activation }
    }

    /// Also gives the gates with the input beside them, for the backward pass.
    pub fn forward(&self, pass: Pass, x: &Tensor) -> (Tensor, Tensor) {
        let Pass { ops, purpose, .. } = pass;
        let all = pass.order.block_inputs.get().expect("the embedding has made them");
        let both = Tensor::cat(&[self.gate.forward(ops, x, purpose), all.select(1, self.block)], 1);
        (self.out.forward(ops, &ops.swiglu(&both, self.activation), purpose), both)
    }

    /// Returns the gradient of `x`. No later layer reads this block's input, so its gradient takes its place.
    pub fn backward(&self, pass: Pass, x: &Tensor, both: Tensor, dy: &Tensor) -> Tensor {
        let ops = pass.ops;
        let d_gated = self.out.backward(ops, &ops.swiglu(&both, self.activation), dy);
        let halves = ops.swiglu_backward(&d_gated, both, self.activation).chunk(2, 1);
        pass.order.block_inputs.get().expect("the embedding has made them").select(1, self.block).copy_(&halves[1]);
        self.gate.backward(ops, x, &halves[0].contiguous())
    }
}
