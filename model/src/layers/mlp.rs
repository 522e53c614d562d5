//! The gated MLP: `down(activation(gate(x)) * up(x))`.

use tch::Tensor;

use super::linear::Linear;
use super::{Finder, Pass};
use crate::architecture::spec::MlpSpec;
use crate::ops::Activation;

pub struct Mlp {
    gate_up: Linear,
    down: Linear,
    activation: Activation,
}

pub struct Activations {
    gate_up: Tensor,
    gated: Option<Tensor>,
}

impl Mlp {
    pub fn new(spec: &MlpSpec, find: &Finder) -> Self {
        Self { gate_up: find.linear(&spec.gate_up), down: find.linear(&spec.down), activation: spec.activation }
    }

    /// From `x` `[rows, hidden]`.
    pub fn forward(&self, pass: Pass, x: &Tensor) -> (Tensor, Activations) {
        let Pass { ops, purpose, .. } = pass;
        let gate_up = self.gate_up.forward(ops, x, purpose);
        let gated = ops.swiglu(&gate_up, self.activation);
        (self.down.forward(ops, &gated, purpose), Activations { gate_up, gated: pass.keep(gated) })
    }

    /// Returns the gradient of `x`.
    pub fn backward(&self, Pass { ops, .. }: Pass, x: &Tensor, kept: Activations, dy: &Tensor) -> Tensor {
        let gated = kept.gated.unwrap_or_else(|| ops.swiglu(&kept.gate_up, self.activation));
        let d_gated = self.down.backward(ops, &gated, dy);
        let d_gate_up = ops.swiglu_backward(&d_gated, kept.gate_up, self.activation);
        self.gate_up.backward(ops, x, &d_gate_up)
    }
}
