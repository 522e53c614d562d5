//! The kinds of layer, each in a file with its forward and backward passes, and the residual stream around them.

mod attention;
mod experts;
pub mod linear;
mod linear_attention;
mod mlp;

use attention::Attention;
use experts::Experts;
use linear_attention::LinearAttention;
use mlp::Mlp;
use tch::Tensor;

use crate::Packed;
use crate::architecture::spec::{KindSpec, LayerSpec};
use crate::family::Scales;
use crate::layers::linear::{Linear, Parameter};
use crate::ops::packing::Spans;
use crate::ops::{Angles, DeltaStates, Lanes, Norm, Normed, Ops, Purpose, Sequences};
use crate::weights::Finder;

/// What all layers of one pass share.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    pub ops: &'a dyn Ops,
    pub purpose: Purpose,
    pub norm_eps: f64,
    pub scales: Scales,
    pub order: &'a Order,
    pub context: Context<'a>,
    /// Whether rows go through the experts that their sampler chose, where the pass has those.
    pub replays_experts: bool,
}

/// What follows from the order of a pass's tokens.
pub(crate) struct Order {
    /// For each of the architecture's ropes.
    pub angles: Vec<Angles>,
    /// In a packed pass through linear attention.
    pub sequences: Option<Sequences>,
}

/// What a token attends to.
#[derive(Clone, Copy)]
pub(crate) enum Context<'a> {
    /// Tokens of this pass.
    Packed(&'a Packed),
    /// Rows of the cache.
    Cached(&'a CachedLanes),
}

pub(crate) struct CachedLanes {
    pub all: Lanes,
    /// The same lanes over the cache's recent rows, if it has any.
    pub recent: Option<Lanes>,
    /// For linear attention: the lanes of each sequence, which follow each other.
    pub runs: Option<Spans>,
}

/// One layer's part of the cache. Each tensor's last row is spare.
pub(crate) enum Store {
    Nothing,
    /// `[rows, keys and values]`.
    Everything(Tensor),
    /// `[recent rows, keys and values]`.
    Window(Tensor),
    /// With a row for each recent row.
    States(DeltaStates),
    /// `[rows, active experts]`, as bytes.
    Choices(Tensor),
}

/// Where a pass's tokens go in a layer's store.
#[derive(Clone, Copy)]
pub(crate) struct Cache<'a> {
    pub store: &'a Store,
    /// `[tokens]` each.
    pub rows: &'a Tensor,
    pub recent_rows: &'a Tensor,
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
    norm: Option<Parameter>,
    result_norm: Option<Parameter>,
    kind: Kind,
    /// The type in which it multiplies.
    precision: tch::Kind,
}

#[allow(clippy::large_enum_variant)]
enum Kind {
    Attention(Attention),
    LinearAttention(LinearAttention),
    Mlp(Mlp),
    Experts(Experts),
}

/// What a layer's forward pass leaves for its backward pass.
pub(crate) struct Activations {
    /// The stream before its norm, and after it if that is [kept](Pass::keep).
    pub input: Tensor,
    normed: Option<Tensor>,
    own: Own,
    /// Its result before the norm that follows, if one does.
    result: Option<Tensor>,
}

enum Own {
    Attention(attention::Activations),
    LinearAttention(linear_attention::Activations),
    Mlp(mlp::Activations),
    Experts(experts::Activations),
}

impl Pass<'_> {
    pub fn norm<'w>(&self, weight: &'w Parameter) -> Norm<'w> {
        Norm { weight, eps: self.norm_eps, offset: self.scales.norm_offset }
    }

    /// Normalises rows of the model's type, apart from the stream.
    pub fn normalize(&self, x: &Tensor, weight: &Parameter) -> Tensor {
        self.ops.add_norm(&x.to_kind(tch::Kind::Float).contiguous(), None, self.norm(weight)).output
    }

    pub fn normalize_backward(&self, dy: &Tensor, x: &Tensor, weight: &Parameter) -> Tensor {
        let x = x.to_kind(tch::Kind::Float).contiguous();
        self.ops.norm_backward(&dy.contiguous(), &x, self.norm(weight), &x.zeros_like())
    }

    /// The result of a norm or of an activation, unless the backward pass is to compute it again.
    pub fn keep(&self, cheap_result: Tensor) -> Option<Tensor> {
        (!self.ops.recomputes_cheap_results()).then_some(cheap_result)
    }

    pub fn sequences(&self) -> &Sequences {
        self.order.sequences.as_ref().expect("a packed pass through linear attention has them")
    }

    pub fn packed(&self) -> &Packed {
        let Context::Packed(packed) = self.context else { unreachable!("training has no cache") };
        packed
    }
}

/// Spares a kernel where the factor is 1, as it is in most families.
pub(crate) fn scaled(x: Tensor, factor: f64) -> Tensor {
    if factor == 1.0 { x } else { x * factor }
}

impl Layer {
    pub fn new(spec: &LayerSpec, find: &Finder) -> Self {
        let kind = match &spec.kind {
            KindSpec::Attention(spec) => Kind::Attention(Attention::new(spec, find)),
            KindSpec::LinearAttention(spec) => Kind::LinearAttention(LinearAttention::new(spec, find)),
            KindSpec::Mlp(spec) => Kind::Mlp(Mlp::new(spec, find)),
            KindSpec::Experts(spec) => Kind::Experts(Experts::new(spec, find)),
        };
        let [norm, result_norm] = [&spec.norm, &spec.result_norm].map(|name| Some(find.weight(name.as_ref()?)));
        Self { norm, result_norm, kind, precision: find.precision() }
    }

    pub fn linears(&mut self) -> Vec<&mut Linear> {
        match &mut self.kind {
            Kind::Attention(Attention { qkv, out, .. }) => vec![qkv, out],
            Kind::LinearAttention(LinearAttention { inputs, out, .. }) => vec![inputs, out],
            Kind::Mlp(Mlp { gate_up, down, .. }) => vec![gate_up, down],
            Kind::Experts(experts) => experts.linears(),
        }
    }

    fn normed(&self, pass: Pass, residual: &Tensor, change: Option<&Tensor>) -> Normed {
        match &self.norm {
            Some(weight) => pass.ops.add_norm(residual, change, pass.norm(weight)),
            None => {
                let input = change.into_iter().fold(residual.shallow_clone(), |sum, change| sum + change);
                Normed { output: input.to_kind(self.precision), input }
            }
        }
    }

    /// Takes the stream through this layer.
    pub fn forward(&self, pass: Pass, stream: &mut Stream, cache: Option<Cache>) -> Activations {
        let normed = self.normed(pass, &stream.residual, stream.change.as_ref());
        fn kept<T>((result, activations): (Tensor, T), wrap: fn(T) -> Own) -> (Tensor, Own) {
            (result, wrap(activations))
        }
        let x = &normed.output;
        let (mut change, own) = match &self.kind {
            Kind::Attention(layer) => kept(layer.forward(pass, x, cache), Own::Attention),
            Kind::LinearAttention(layer) => kept(layer.forward(pass, x, cache), Own::LinearAttention),
            Kind::Mlp(layer) => kept(layer.forward(pass, x), Own::Mlp),
            Kind::Experts(layer) => kept(layer.forward(pass, x, cache), Own::Experts),
        };
        let result = self.result_norm.as_ref().map(|weight| {
            let normalized = pass.normalize(&change, weight);
            std::mem::replace(&mut change, normalized)
        });
        *stream = Stream { residual: normed.input.shallow_clone(), change: Some(scaled(change, pass.scales.residual)) };
        Activations { input: normed.input, normed: pass.keep(normed.output), own, result }
    }

    /// Takes the stream's gradient back through this layer, and adds to the gradients of its parameters.
    pub fn backward(
        &self,
        pass: Pass,
        Activations { input, normed, own, result }: Activations,
        gradient: &mut StreamGradient,
    ) {
        let x = &normed.unwrap_or_else(|| self.normed(pass, &input, None).output);
        let mut dy = scaled(gradient.rounded.shallow_clone(), pass.scales.residual);
        if let Some((weight, result)) = self.result_norm.as_ref().zip(result) {
            dy = pass.normalize_backward(&dy, &result, weight);
        }
        let dx = match (&self.kind, own) {
            (Kind::Attention(layer), Own::Attention(own)) => layer.backward(pass, x, own, &dy),
            (Kind::LinearAttention(layer), Own::LinearAttention(own)) => layer.backward(pass, x, own, &dy),
            (Kind::Mlp(layer), Own::Mlp(own)) => layer.backward(pass, x, own, &dy),
            (Kind::Experts(layer), Own::Experts(own)) => layer.backward(pass, x, own, &dy),
            _ => unreachable!("a layer gets back the activations that it made"),
        };
        gradient.rounded = match &self.norm {
            Some(weight) => pass.ops.norm_backward(&dx, &input, pass.norm(weight), &gradient.exact),
            None => gradient.exact.g_add_(&dx).to_kind(self.precision),
        };
    }
}

impl Activations {
    /// Of a layer of experts, `[experts + 1]`: the rows that each took, and then the rows for which this model would
    /// have chosen other experts than their sampler.
    pub fn routing(&self) -> Option<Tensor> {
        if let Own::Experts(own) = &self.own { Some(own.routing()) } else { None }
    }
}
