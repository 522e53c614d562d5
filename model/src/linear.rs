//! A linear layer, with any LoRA adapters on it, forward and backward.

use tch::{Kind, Tensor};

use crate::ops::{Ops, product};

pub(crate) struct Parameter {
    pub value: Tensor,
    /// In fp32. Absent when the parameter is not being trained.
    pub gradient: Option<Tensor>,
}

/// `y = x weight^T + bias`, with `weight` `[out, in]`.
pub(crate) struct Linear {
    pub weight: Parameter,
    pub bias: Option<Parameter>,
    /// One for each of the projections that this layer fuses, in order.
    pub adapters: Vec<Adapter>,
    /// `weight` in the CPU kernel's layout, for decoding.
    pub packed: Option<Tensor>,
}

/// Adds `scale * up(down(x))` to its projection's output.
pub(crate) struct Adapter {
    pub down: Linear,
    pub up: Linear,
    pub scale: f64,
}

impl Linear {
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let (weight, bias) = (&self.weight.value, self.bias.as_ref().map(|bias| &bias.value));
        let biased = |y: Tensor| bias.iter().fold(y, |y, bias| y + *bias);
        let y = match &self.packed {
            Some(packed) => biased(product::packed(x, packed)),
            None if product::suits(weight) => biased(product::forward(x, weight)),
            None => x.linear(weight, bias),
        };
        for (adapter, mut part) in self.adapted(&y) {
            part += adapter.up.forward(&(adapter.down.forward(x) * adapter.scale));
        }
        y
    }

    /// Adds to the gradients of the layer's parameters, and returns that of its input `x`.
    pub fn backward(&self, ops: &dyn Ops, x: &Tensor, dy: &Tensor) -> Tensor {
        let (weight, fast) = (&self.weight.value, product::suits(&self.weight.value));
        if let Some(total) = self.bias.as_ref().and_then(|bias| bias.gradient.as_ref()) {
            ops.accumulate(total, &dy.sum_dim_intlist(0, false, Kind::Float));
        }
        match &self.weight.gradient {
            Some(total) if fast => product::accumulate(total, dy, x),
            Some(total) if x.kind() == Kind::Float => drop(total.shallow_clone().addmm_(&dy.tr(), x)),
            Some(total) => ops.accumulate(total, &dy.tr().mm(x)),
            None => {}
        }
        let mut dx = if fast { product::backward(dy, weight) } else { dy.mm(weight) };
        for (Adapter { down, up, scale }, dy) in self.adapted(dy) {
            let d_middle = up.backward(ops, &(down.forward(x) * *scale), &dy.contiguous());
            dx += down.backward(ops, x, &(d_middle * *scale));
        }
        dx
    }

    /// Each adapter, with its own columns of `output`.
    fn adapted(&self, output: &Tensor) -> impl Iterator<Item = (&Adapter, Tensor)> {
        self.adapters.iter().scan(0, move |end, adapter| {
            let width = adapter.up.weight.value.size()[0];
            *end += width;
            Some((adapter, output.narrow(1, *end - width, width)))
        })
    }
}
