//! The kinds of layer, each in a file with its forward and backward passes, and the residual stream around them.

mod attention;
mod block_input;
mod branches;
mod experts;
mod finder;
pub mod linear;
mod linear_attention;
pub mod matrix;
mod mlp;
mod pass;
mod whole_image;

use attention::Attention;
use block_input::BlockInput;
pub(crate) use block_input::BlockInputs;
use branches::Branches;
use experts::Experts;
pub(crate) use finder::Finder;
use linear_attention::LinearAttention;
pub(crate) use matrix::Matrix;
use mlp::Mlp;
pub(crate) use pass::{Cache, CachedLanes, Context, Order, Pass, Seen, Store};
use tch::Tensor;
pub(crate) use whole_image::WholeImage;

use crate::architecture::spec::{KindSpec, LayerSpec};
use crate::ops::{Normed, Parameter};

/// The residual stream `[rows, hidden]`. A layer's result is added by the norm that next reads it, in one kernel.
pub(crate) struct Hidden {
    /// In fp32.
    pub residual: Tensor,
    pub change: Option<Tensor>,
}

/// The stream's gradient.
pub(crate) struct HiddenGradient {
    /// In fp32. Each layer adds to it in place.
    pub exact: Tensor,
    /// In the model's type, for the next product.
    pub rounded: Tensor,
}

pub(crate) struct Layer {
    norm: Option<Parameter>,
    result_norm: Option<Parameter>,
    stream_factor: Option<Parameter>,
    kind: Kind,
    /// The type in which it multiplies.
    precision: tch::Kind,
    is_spare: bool,
}

#[allow(clippy::large_enum_variant)]
enum Kind {
    Attention(Attention),
    LinearAttention(LinearAttention),
    Mlp(Mlp),
    Experts(Experts),
    Branches(Branches),
    BlockInput(BlockInput),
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
    Branches(Box<branches::Activations>),
    BlockInput(Tensor),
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
            KindSpec::Experts(spec) => {
                Branches::new(spec, find).map_or_else(|| Kind::Experts(Experts::new(spec, find)), Kind::Branches)
            }
            KindSpec::BlockInput(spec) => Kind::BlockInput(BlockInput::new(spec, find)),
        };
        let [norm, result_norm] = [&spec.norm, &spec.result_norm].map(|name| Some(find.weight(name.as_ref()?)));
        let stream_factor = spec.stream_factor.as_ref().map(|name| find.parameter(name));
        Self { norm, result_norm, stream_factor, kind, precision: find.precision(), is_spare: spec.is_spare }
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
    pub fn forward(&self, pass: Pass, stream: &mut Hidden, cache: Option<Cache>) -> Activations {
        let normed = self.normed(pass, &stream.residual, stream.change.as_ref());
        fn kept<T>((result, activations): (Tensor, T), wrap: fn(T) -> Own) -> (Tensor, Own) {
            (result, wrap(activations))
        }
        let x = &normed.output;
        let (mut change, own) = match &self.kind {
            Kind::Attention(layer) => kept(layer.forward(pass, x, cache), Own::Attention),
            Kind::LinearAttention(layer) => kept(layer.forward(pass, x, cache), Own::LinearAttention),
            Kind::Mlp(layer) => kept(layer.forward(pass, x), Own::Mlp),
            Kind::Experts(layer) => kept(layer.forward(pass, x, x, cache), Own::Experts),
            Kind::Branches(layer) => kept(layer.forward(pass, x, cache), |own| Own::Branches(own.into())),
            Kind::BlockInput(layer) => kept(layer.forward(pass, x), Own::BlockInput),
        };
        change = pass.summed_over_ranks(if self.is_spare { change.zeros_like() } else { change });
        let result = self.result_norm.as_ref().map(|weight| {
            let normalized = pass.normalize(&change, weight);
            std::mem::replace(&mut change, normalized)
        });
        let change = scaled(change, pass.scales.residual);
        *stream = match &self.stream_factor {
            Some(factor) => Hidden { residual: (&normed.input + change) * &factor.value, change: None },
            None => Hidden { residual: normed.input.shallow_clone(), change: Some(change) },
        };
        Activations { input: normed.input, normed: pass.keep(normed.output), own, result }
    }

    /// Takes the stream's gradient back through this layer, and adds to the gradients of its parameters.
    pub fn backward(
        &self,
        pass: Pass,
        Activations { input, normed, own, result }: Activations,
        gradient: &mut HiddenGradient,
    ) {
        let x = &normed.unwrap_or_else(|| self.normed(pass, &input, None).output);
        if let Some(factor) = &self.stream_factor {
            gradient.rounded = gradient.exact.g_mul_(&factor.value).to_kind(self.precision);
        }
        let mut dy = scaled(gradient.rounded.shallow_clone(), pass.scales.residual);
        if let Some((weight, result)) = self.result_norm.as_ref().zip(result) {
            dy = pass.normalize_backward(&dy, &result, weight);
        }
        let dx = match (&self.kind, own) {
            (Kind::Attention(layer), Own::Attention(own)) => layer.backward(pass, x, own, &dy),
            (Kind::LinearAttention(layer), Own::LinearAttention(own)) => layer.backward(pass, x, own, &dy),
            (Kind::Mlp(layer), Own::Mlp(own)) => layer.backward(pass, x, own, &dy),
            (Kind::Experts(layer), Own::Experts(own)) => {
                let (of_experts, of_router) = layer.backward(pass, x, x, own, &dy);
                of_experts + of_router
            }
            (Kind::Branches(layer), Own::Branches(own)) => layer.backward(pass, x, *own, &dy),
            (Kind::BlockInput(layer), Own::BlockInput(own)) => layer.backward(pass, x, own, &dy),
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
        match &self.own {
            Own::Experts(own) => Some(own.routing()),
            Own::Branches(own) => Some(own.experts.routing()),
            _ => None,
        }
    }
}
