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
    /// `[groups, out]`.
    pub bias: Option<Parameter>,
    pub adapter: Option<GroupedAdapter>,
}

/// As an [`Adapter`], with a pair of matrices for each group.
pub(crate) struct GroupedAdapter {
    pub down: Matrix,
    pub up: Matrix,
    pub scale: f64,
}

/// `[rows]`: the group of each row of `x`.
fn group_of_each(x: &Tensor, ends: &Tensor) -> Tensor {
    Tensor::arange(x.size()[0], (Kind::Int, x.device())).bucketize(ends, false, true)
}

impl GroupedLinear {
    pub fn forward(&self, ops: &dyn Ops, x: &Tensor, ends: &Tensor, purpose: Purpose) -> Tensor {
        let mut y = self.weights.grouped_product(ops, x, ends, purpose);
        if let Some(bias) = &self.bias {
            y += bias.value.index_select(0, &group_of_each(x, ends));
        }
        if let Some(GroupedAdapter { down, up, scale }) = &self.adapter {
            y += up.grouped_product(ops, &(down.grouped_product(ops, x, ends, purpose) * *scale), ends, purpose);
        }
        y
    }

    pub fn backward(&self, ops: &dyn Ops, x: &Tensor, ends: &Tensor, dy: &Tensor) -> Tensor {
        if let Some(total) = self.bias.as_ref().and_then(|bias| bias.gradient.as_ref()) {
            // As a product, it is summed in one order on every device.
            let groups = Tensor::arange(ends.size()[0], (Kind::Int64, x.device()));
            ops.add_weight_gradient(
                total,
                &group_of_each(x, ends).unsqueeze(1).eq_tensor(&groups).to_kind(dy.kind()),
                dy,
            );
        }
        let mut dx = self.weights.grouped_backward(ops, x, ends, dy);
        if let Some(GroupedAdapter { down, up, scale }) = &self.adapter {
            let middle = down.grouped_product(ops, x, ends, Purpose::Training) * *scale;
            dx += down.grouped_backward(ops, x, ends, &(up.grouped_backward(ops, &middle, ends, dy) * *scale));
        }
        dx
    }
}
