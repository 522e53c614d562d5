//! One decoder for every family. Training and sampling walk the same layers.

mod among_ranks;
mod cache;
mod embedding;
mod graphs;
mod head;
mod images;
mod infer;
mod memory;
mod positions;
mod scorer;
#[cfg(test)]
mod tests;
mod train;
mod work;

use std::cell::Cell;

pub use among_ranks::OutOfMemory;
use anyhow::Result;
pub use cache::{CHUNK_IN_WINDOW, CacheShape, KvCache, Recency, TableStart};
pub(crate) use graphs::padded;
pub use graphs::{Carried, Drawing, Graphs};
pub use head::Output;
use images::Stretch;
pub use infer::{Chunk, Draw, Drawn, Feed};
pub use memory::PassMemory;
pub use positions::Reach;
use positions::Rotary;
pub use scorer::{Scorer, load_rewards};
use stagger_common::config::Kernels;
use tch::{Kind, Tensor};
pub use train::{Keep, Tape};

use crate::layers::{Context, Hidden, Order, Pass, scaled};
use crate::ops::{Form, Norm, Normed, Ops, Purpose, Sequences};
use crate::{Architecture, Compute, Holding, Packed, Ranks, Source, Values, Weights};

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
    rotary: Rotary,
    replays_experts: bool,
    /// The weight of the routers' balancing loss.
    pub balancing: f64,
    ranks: Option<Ranks>,
    flops: Cell<f64>,
}

impl Decoder {
    /// On a GPU, `auto` means `portable`. Ask for `fused` once [`check_kernels`](crate::check_kernels) has passed.
    pub fn new(weights: Weights, kernels: Kernels) -> Result<Self> {
        let architecture = weights.architecture.clone();
        let device = weights.trained.compute().device;
        let form = Form::of(kernels, device);
        Ok(Self {
            // A cap on the logits needs copies of them.
            chunk_logits: if matches!(form, Form::Cuda | Form::Interpreted) && architecture.scales.logit_cap.is_none() {
                FUSED_CHUNK_LOGITS
            } else {
                CHUNK_LOGITS
            },
            form,
            ops: form.ops(&architecture, device)?,
            rotary: Rotary::new(&architecture, device),
            replays_experts: false,
            balancing: 0.0,
            ranks: None,
            flops: Cell::default(),
            architecture,
            weights,
        })
    }

    /// A stored model, whole in this process, and not to be trained.
    pub fn load(source: &Source, compute: Compute, kernels: Kernels) -> Result<Self> {
        Self::new(Weights::load(Values::Stored(source), Holding::plain(compute))?, kernels)
    }

    /// For a model that draws such samples, or that scores them.
    pub fn reaching(mut self, reach: Reach) -> Self {
        self.rotary.reach = reach;
        self
    }

    /// Training then takes each token through the experts that its sampler chose, where a pass has those.
    pub fn replaying_experts(self, replays_experts: bool) -> Self {
        Self { replays_experts, ..self }
    }

    pub fn compute(&self) -> Compute {
        self.weights.trained.compute()
    }

    /// For weights that are this rank's share of a server's. Every rank must then make the same passes.
    pub fn among(self, ranks: Option<Ranks>) -> Self {
        Self { ranks, ..self }
    }

    fn pass<'a>(&'a self, purpose: Purpose, order: &'a Order, context: Context<'a>) -> Pass<'a> {
        let Self { ops, replays_experts, architecture: Architecture { norm_eps, scales, .. }, .. } = *self;
        Pass {
            ops,
            purpose,
            norm_eps,
            scales,
            order,
            context,
            replays_experts,
            balancing: None,
            ranks: self.ranks.as_ref(),
        }
    }

    fn order_of(&self, packed: &Packed) -> Result<Order> {
        let sequences = self.architecture.delta_shape().map(|shape| Sequences::new(packed, shape.taps as usize));
        let spans = packed.queries.ranges.iter().zip(&packed.keys.ranges).zip(&packed.images);
        let stretches = Vec::from_iter(spans.map(|((rows, keys), images)| Stretch {
            rows: rows.clone(),
            position: keys.len() - rows.len(),
            sequence: keys.start,
            images,
        }));
        let angles = self.rotary.of_packed(packed, self.axes_of(&stretches).as_ref().unwrap_or(&packed.positions));
        Ok(Order { angles, sequences, seen: self.look(&stretches)?, ..Order::default() })
    }

    fn final_norm(&self) -> Norm<'_> {
        let offset = self.architecture.scales.norm_offset;
        Norm { weight: &self.weights.norm, eps: self.architecture.norm_eps, offset }
    }

    /// The output layer is linear, so the logits' factor goes onto its narrow input, or that input's gradient.
    fn scale_for_logits(&self, rows: Tensor) -> Tensor {
        scaled(rows, if self.architecture.scorer { 1.0 } else { self.architecture.scales.logits })
    }

    /// The output layer's `logits`, under the family's cap if it has one.
    fn capped(&self, logits: Tensor) -> Tensor {
        let Some(cap) = self.architecture.scales.logit_cap else { return logits };
        ((logits.to_kind(Kind::Float) / cap).tanh_() * cap).to_kind(logits.kind())
    }

    /// The stream after the final norm: all of it, or only some `rows`.
    fn finish(&self, stream: &Hidden, rows: Option<&Tensor>) -> Normed {
        let pick = |all: &Tensor| rows.map_or_else(|| all.shallow_clone(), |rows| all.index_select(0, rows));
        let normed =
            self.ops.add_norm(&pick(&stream.residual), stream.change.as_ref().map(pick).as_ref(), self.final_norm());
        Normed { output: self.scale_for_logits(normed.output), ..normed }
    }
}
