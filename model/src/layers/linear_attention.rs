//! Gated linear attention: a short convolution over the projected tokens, and then the gated delta rule.
//!
//! All between the two projections is computed again in the backward pass.

use tch::{Kind, Tensor};

use super::linear::Linear;
use super::{Cache, CachedLanes, Context, Finder, Pass, Store};
use crate::architecture::spec::LinearAttentionSpec;
use crate::ops::packing::indices;
use crate::ops::{Delta, DeltaStates, Scanned, Sequences};

pub struct LinearAttention {
    pub inputs: Linear,
    delta: Delta,
    pub out: Linear,
}

pub struct Activations {
    projected: Tensor,
    mixed: Tensor,
}

impl LinearAttention {
    pub fn new(spec: &LinearAttentionSpec, find: &Finder) -> Self {
        let [convolution, log_rate, decay_bias, norm] = spec.vectors.each_ref().map(|(name, _)| find.parameter(name));
        let norm_eps = find.architecture.norm_eps;
        Self {
            inputs: find.linear(&spec.inputs),
            delta: Delta { shape: spec.shape, convolution, log_rate, decay_bias, norm, norm_eps },
            out: find.linear(&spec.out),
        }
    }

    /// From `x` `[rows, hidden]`.
    pub fn forward(&self, pass: Pass, x: &Tensor, cache: Option<Cache>) -> (Tensor, Activations) {
        let Pass { ops, purpose, .. } = pass;
        let projected = self.inputs.forward(ops, x, purpose);
        let mixed = match (pass.context, cache) {
            (Context::Cached(CachedLanes { recent: Some(lanes), runs: Some(runs), .. }), Some(cache)) => {
                ops.delta_steps(&self.delta, &projected, states(cache), lanes, runs)
            }
            _ => {
                let Scanned { mixed, ends } = ops.delta_scan(&self.delta, &projected, pass.sequences(), purpose);
                cache.inspect(|cache| self.store_prompts(*cache, &projected, pass.sequences(), &ends));
                mixed
            }
        };
        (self.out.forward(ops, &mixed, purpose), Activations { projected, mixed })
    }

    /// Returns the gradient of `x`.
    pub fn backward(&self, pass: Pass, x: &Tensor, kept: Activations, dy: &Tensor) -> Tensor {
        let d_mixed = self.out.backward(pass.ops, &kept.mixed, dy);
        let d_projected = pass.ops.delta_scan_backward(&self.delta, &kept.projected, pass.sequences(), &d_mixed);
        self.inputs.backward(pass.ops, x, &d_projected)
    }

    /// A prefill leaves each prompt's state at the recent row of its last token.
    fn store_prompts(&self, cache: Cache, projected: &Tensor, prompts: &Sequences, ends: &Tensor) {
        let (rows, kept) = (projected.size()[0], self.delta.shape.taps - 1);
        let last = indices(prompts.all.iter().map(|prompt| prompt.rows.end - 1), projected.device());
        let tail = prompts.earlier_rows().index_select(0, &last).narrow(1, 1, kept).reshape(-1);
        let tokens = projected.index_select(0, &tail.clamp_max(rows - 1)).masked_fill(&tail.eq(rows).unsqueeze(1), 0.0);
        let history = self.delta.by_head(&tokens).unflatten(0, [last.size()[0], kept]).transpose(1, 2);

        let DeltaStates { histories, matrices } = states(cache);
        let to = cache.recent_rows.index_select(0, &last);
        let _ = histories.shallow_clone().index_copy_(0, &to, &history.to_kind(Kind::Float));
        let _ = matrices.shallow_clone().index_copy_(0, &to, ends);
    }
}

fn states(cache: Cache<'_>) -> &DeltaStates {
    let Store::States(states) = cache.store else { unreachable!("linear attention stores a state") };
    states
}
