//! The kinds of layer, each in a file with its forward and backward passes, and the residual stream around them.

mod attention;
mod mlp;

use attention::Attention;
use mlp::Mlp;
use tch::Tensor;

use crate::Packed;
use crate::family::{KindSpec, LayerSpec, Projection};
use crate::linear::{Linear, Parameter};
use crate::ops::{Angles, CacheWrite, Lanes, Norm, Normed, Ops, Purpose};

/// What all layers of one pass share.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    pub ops: &'a dyn Ops,
    pub purpose: Purpose,
    pub norm_eps: f64,
    pub angles: &'a Angles,
    pub context: Context<'a>,
}

/// What a token attends to.
#[derive(Clone, Copy)]
pub(crate) enum Context<'a> {
    /// Tokens of this pass.
    Packed(&'a Packed),
    /// Rows of the cache.
    Cached(&'a Lanes),
}

/// The residual stream `[rows, hidden]`. A layer's result is added by the norm that next reads it, in one kernel.
pub(crate) struct Stream {
    /// In fp32.
    pub residual: Tensor,
    pub change: Option<Tensor>,
}

/// The stream's gradient.
pub(crate) struct StreamGradient {
    /// In fp32. Each layer adds to it in place.
    pub exact: Tensor,
    /// In the model's type, for the next product.
    pub rounded: Tensor,
}

pub(crate) struct Layer {
    norm: Parameter,
    kind: Kind,
}

#[allow(clippy::large_enum_variant)]
enum Kind {
    Attention(Attention),
    Mlp(Mlp),
}

/// What a layer's forward pass leaves for its backward pass.
pub(crate) struct Activations {
    pub normed: Normed,
    own: Own,
}

enum Own {
    Attention(attention::Activations),
    Mlp(mlp::Activations),
}

impl Pass<'_> {
    pub fn norm<'w>(&self, weight: &'w Parameter) -> Norm<'w> {
        Norm { weight, eps: self.norm_eps }
    }
}

impl Layer {
    /// `linear` finds a projection's parameters, and `weight` those of a norm, by its name.
    pub fn new(spec: &LayerSpec, linear: impl Fn(&Projection) -> Linear, weight: impl Fn(&str) -> Parameter) -> Self {
        let kind = match &spec.kind {
            KindSpec::Attention { heads, qkv, out, head_norms } => Kind::Attention(Attention {
                heads: *heads,
                qkv: linear(qkv),
                out: linear(out),
                query_norm: head_norms.as_ref().map(|names| weight(&names.queries)),
                key_norm: head_norms.as_ref().map(|names| weight(&names.keys)),
            }),
            KindSpec::Mlp { gate_up, down } => Kind::Mlp(Mlp { gate_up: linear(gate_up), down: linear(down) }),
        };
        Self { norm: weight(&spec.norm), kind }
    }

    pub fn linears(&mut self) -> [&mut Linear; 2] {
        match &mut self.kind {
            Kind::Attention(Attention { qkv, out, .. }) => [qkv, out],
            Kind::Mlp(Mlp { gate_up, down }) => [gate_up, down],
        }
    }

    /// Takes the stream through this layer.
    pub fn forward(&self, pass: Pass, stream: &mut Stream, cache: Option<CacheWrite>) -> Activations {
        let normed = pass.ops.add_norm(&stream.residual, stream.change.as_ref(), pass.norm(&self.norm));
        let (change, own) = match &self.kind {
            Kind::Attention(layer) => {
                let (change, own) = layer.forward(pass, &normed.output, cache);
                (change, Own::Attention(own))
            }
            Kind::Mlp(layer) => {
                let (change, own) = layer.forward(pass, &normed.output);
                (change, Own::Mlp(own))
            }
        };
        *stream = Stream { residual: normed.input.shallow_clone(), change: Some(change) };
        Activations { normed, own }
    }

    /// Takes the stream's gradient back through this layer, and adds to the gradients of its parameters.
    pub fn backward(&self, pass: Pass, Activations { normed, own }: Activations, gradient: &mut StreamGradient) {
        let (x, dy) = (&normed.output, &gradient.rounded);
        let dx = match (&self.kind, own) {
            (Kind::Attention(layer), Own::Attention(own)) => layer.backward(pass, x, own, dy),
            (Kind::Mlp(layer), Own::Mlp(own)) => layer.backward(pass, x, own, dy),
            _ => unreachable!("a layer gets back the activations that it made"),
        };
        gradient.rounded = pass.ops.norm_backward(&dx, &normed.input, pass.norm(&self.norm), &gradient.exact);
    }
}
