//! A linear layer, with any LoRA adapters on it, forward and backward.

use tch::{Kind, Tensor};

use super::Matrix;
use crate::ops::{Ops, Parameter, Purpose};

/// `y = x weight^T + bias`, with `weight` `[out, in]`.
pub(crate) struct Linear {
    pub weight: Matrix,
    pub bias: Option<Parameter>,
    /// At most one for each of the projections that this layer fuses.
    pub adapters: Vec<Adapter>,
}

/// Adds `scale * up(down(x))` to its projection's output.
pub(crate) struct Adapter {
    pub down: Linear,
    pub up: Linear,
    pub scale: f64,
    /// Where its projection starts in the fused output.
    pub first_column: i64,
}

impl Linear {
    pub fn bare(weight: Matrix) -> Self {
        Self { weight, bias: None, adapters: Vec::new() }
    }

    pub fn forward(&self, ops: &dyn Ops, x: &Tensor, purpose: Purpose) -> Tensor {
        let bias = self.bias.as_ref().map(|bias| &bias.value);
        let y = self.weight.product(ops, x, bias, purpose);
        for (Adapter { down, up, scale, .. }, mut part) in self.adapted(&y) {
            part += up.forward(ops, &(down.forward(ops, x, purpose) * *scale), purpose);
        }
        y
    }

    /// Adds to the gradients of the layer's parameters, and returns that of its input `x`.
    pub fn backward(&self, ops: &dyn Ops, x: &Tensor, dy: &Tensor) -> Tensor {
        if let Some(bias) = &self.bias {
            bias.add_gradient(|| dy.sum_dim_intlist(0, false, Kind::Float));
        }
        let mut dx = self.weight.backward(ops, x, dy);
        for (Adapter { down, up, scale, .. }, dy) in self.adapted(dy) {
            let middle = down.forward(ops, x, Purpose::Training) * *scale;
            let d_middle = up.backward(ops, &middle, &dy.contiguous());
            dx += down.backward(ops, x, &(d_middle * *scale));
        }
        dx
    }

    /// Each adapter, with its own columns of `output`.
    fn adapted(&self, output: &Tensor) -> impl Iterator<Item = (&Adapter, Tensor)> {
        let columns = |own: &Adapter| output.narrow(1, own.first_column, own.up.weight.outputs());
        self.adapters.iter().map(move |adapter| (adapter, columns(adapter)))
    }
}

/// A matrix for each group of rows, as for [`Ops::grouped_linear`].
pub(crate) struct GroupedLinear {
    pub weights: Matrix,
}

impl GroupedLinear {
    pub fn forward(&self, ops: &dyn Ops, x: &Tensor, ends: &Tensor, purpose: Purpose) -> Tensor {
        self.weights.grouped_product(ops, x, ends, purpose)
    }

    pub fn backward(&self, ops: &dyn Ops, x: &Tensor, ends: &Tensor, dy: &Tensor) -> Tensor {
        self.weights.grouped_backward(ops, x, ends, dy)
    }
}
