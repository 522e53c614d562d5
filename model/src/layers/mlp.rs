//! The gated MLP: `down(silu(gate(x)) * up(x))`.

use tch::Tensor;

use super::Pass;
use crate::linear::Linear;

pub struct Mlp {
    pub gate_up: Linear,
    pub down: Linear,
}

pub struct Activations {
    gate_up: Tensor,
    gated: Tensor,
}

impl Mlp {
    /// From `x` `[rows, hidden]`.
    pub fn forward(&self, Pass { ops, purpose, .. }: Pass, x: &Tensor) -> (Tensor, Activations) {
        let gate_up = self.gate_up.forward(ops, x, purpose);
        let gated = ops.swiglu(&gate_up);
        (self.down.forward(ops, &gated, purpose), Activations { gate_up, gated })
    }

    /// Returns the gradient of `x`.
    pub fn backward(&self, Pass { ops, .. }: Pass, x: &Tensor, kept: Activations, dy: &Tensor) -> Tensor {
        let d_gated = self.down.backward(ops, &kept.gated, dy);
        let d_gate_up = ops.swiglu_backward(&d_gated, kept.gate_up);
        self.gate_up.backward(ops, x, &d_gate_up)
    }
}
