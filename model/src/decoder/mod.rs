//! One decoder for the Llama, Qwen2 and Qwen3 families. Training and sampling walk the same layers.

mod cache;
mod graphs;
mod head;
mod infer;
#[cfg(test)]
mod tests;
mod train;

use anyhow::Result;
pub use cache::KvCache;
pub use graphs::Graphs;
pub(crate) use graphs::padded;
pub use head::Output;
pub use infer::{Draw, Drawn, Feed, Prefill};
use stagger_common::config::Kernels;
use tch::{Kind, Tensor};
pub use train::Tape;

use crate::layers::{Context, Pass, Stream};
use crate::ops::{Angles, Form, Norm, Normed, Ops, Purpose};
use crate::{Architecture, Compute, Weights};

pub const CHUNK_LOGITS: i64 = 1 << 26;
/// With a GPU's fused kernels, which need no fp32 copy of a chunk. A micro-batch's logits then usually make one chunk,
/// and are not computed twice.
pub const FUSED_CHUNK_LOGITS: i64 = i32::MAX as i64;

pub struct Decoder {
    pub architecture: Architecture,
    pub weights: Weights,
    /// The most logits that training holds at once. Only the last chunk is kept for the backward pass.
    pub chunk_logits: i64,
    form: Form,
    ops: &'static dyn Ops,
    frequencies: Tensor,
}

impl Decoder {
    /// With the fused kernels on a CPU, and the portable ones on a GPU.
    pub fn new(architecture: &Architecture, weights: Weights) -> Self {
        Self::with_kernels(architecture, weights, Kernels::Auto).expect("every build has these kernels")
    }

    /// On a GPU, `auto` means `portable`. Ask for `fused` once [`check_kernels`](crate::check_kernels) has passed.
    pub fn with_kernels(architecture: &Architecture, weights: Weights, kernels: Kernels) -> Result<Self> {
        let device = weights.trained.compute().device;
        let form = Form::of(kernels, device);
        Ok(Self {
            architecture: architecture.clone(),
            weights,
            chunk_logits: if form == Form::Cuda { FUSED_CHUNK_LOGITS } else { CHUNK_LOGITS },
            form,
            ops: form.ops(architecture, device)?,
            frequencies: Tensor::from_slice(&architecture.frequencies).to_device(device),
        })
    }

    pub fn compute(&self) -> Compute {
        self.weights.trained.compute()
    }

    /// Calls [`Weights::prepack`], if these kernels are the ones that it serves.
    pub fn prepack(&mut self) {
        if self.form == Form::Cpu {
            self.weights.prepack();
        }
    }

    fn embed(&self, tokens: &Tensor) -> Stream {
        Stream { residual: self.weights.embedding.value.index_select(0, tokens).to_kind(Kind::Float), change: None }
    }

    fn angles(&self, positions: &Tensor) -> Angles {
        let angles = positions.to_kind(Kind::Float).outer(&self.frequencies);
        Angles { cos: angles.cos(), sin: angles.sin() }
    }

    fn pass<'a>(&self, purpose: Purpose, angles: &'a Angles, context: Context<'a>) -> Pass<'a> {
        Pass { ops: self.ops, purpose, norm_eps: self.architecture.norm_eps, angles, context }
    }

    fn final_norm(&self) -> Norm<'_> {
        Norm { weight: &self.weights.norm, eps: self.architecture.norm_eps }
    }

    /// The stream after the final norm: all of it, or only some `rows`.
    fn finish(&self, stream: &Stream, rows: Option<&Tensor>) -> Normed {
        let pick = |all: &Tensor| rows.map_or_else(|| all.shallow_clone(), |rows| all.index_select(0, rows));
        self.ops.add_norm(&pick(&stream.residual), stream.change.as_ref().map(pick).as_ref(), self.final_norm())
    }
}
