//! A linear layer, with any LoRA adapters on it, forward and backward.

use tch::{Kind, Tensor};

use crate::ops::{Ops, PackedWeight, Parameter, Products, Purpose, groups};

/// `y = x weight^T + bias`, with `weight` `[out, in]`.
pub(crate) struct Linear {
    pub weight: Parameter,
    pub bias: Option<Parameter>,
    /// At most one for each of the projections that this layer fuses.
    pub adapters: Vec<Adapter>,
    /// `weight` in the CPU kernel's layout, for decoding.
    pub packed: Option<PackedWeight>,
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
    pub fn plain(weight: Parameter) -> Self {
        Self { weight, bias: None, adapters: Vec::new(), packed: None }
    }

    pub fn forward(&self, ops: &dyn Ops, x: &Tensor, purpose: Purpose) -> Tensor {
        let bias = self.bias.as_ref().map(|bias| &bias.value);
        let y = match &self.packed {
            Some(packed) => Products::best().packed(x, packed, bias),
            None => ops.linear(x, &self.weight.value, bias, purpose),
        };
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
        if let Some(total) = &self.weight.gradient {
            ops.add_weight_gradient(total, dy, x);
        }
        let mut dx = ops.linear_backward(dy, &self.weight.value);
        for (Adapter { down, up, scale, .. }, dy) in self.adapted(dy) {
            let middle = down.forward(ops, x, Purpose::Training) * *scale;
            let d_middle = up.backward(ops, &middle, &dy.contiguous());
            dx += down.backward(ops, x, &(d_middle * *scale));
        }
        dx
    }

    /// Each adapter, with its own columns of `output`.
    fn adapted(&self, output: &Tensor) -> impl Iterator<Item = (&Adapter, Tensor)> {
        let columns = |own: &Adapter| output.narrow(1, own.first_column, own.up.weight.value.size()[0]);
        self.adapters.iter().map(move |adapter| (adapter, columns(adapter)))
    }
}

/// A matrix for each group of rows, as for [`Ops::grouped_linear`].
pub(crate) struct GroupedLinear {
    /// `[groups, out, in]`.
    pub weights: Parameter,
    /// The same matrices one by one, which a CPU's sampler packs.
    pub each: Vec<Linear>,
}

impl GroupedLinear {
    pub fn forward(&self, ops: &dyn Ops, x: &Tensor, ends: &Tensor, purpose: Purpose) -> Tensor {
        if let Some(packed) = self.each.iter().map(|one| one.packed.as_ref()).collect::<Option<Vec<_>>>() {
            return Products::best().packed_groups(x, &packed, &groups(ends));
        }
        ops.grouped_linear(x, &self.weights.value, ends, purpose)
    }

    pub fn backward(&self, ops: &dyn Ops, x: &Tensor, ends: &Tensor, dy: &Tensor) -> Tensor {
        if let Some(total) = &self.weights.gradient {
            ops.add_grouped_weight_gradient(total, dy, x, ends);
        }
        ops.grouped_linear_backward(dy, &self.weights.value, ends)
    }
}
