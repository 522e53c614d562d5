//! Gated linear attention: a short convolution over the projected tokens, and then the gated delta rule.
//!
//! All between the two projections is computed again in the backward pass.

use tch::Tensor;

use super::linear::Linear;
use super::{Cache, Context, Finder, Pass, Store};
use crate::architecture::spec::LinearAttentionSpec;
use crate::ops::{Delta, DeltaStates};

pub struct LinearAttention {
    inputs: Linear,
    delta: Delta,
    out: Linear,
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
        let mixed = match pass.context {
            Context::Packed(_) => ops.delta_scan(&self.delta, &projected, pass.sequences(), None).mixed,
            Context::Cached(lanes) => {
                let runs = lanes.runs.as_ref().expect("a step through linear attention has them");
                ops.delta_steps(&self.delta, &projected, states(cache), lanes.recent(), runs)
            }
            Context::Extended(lanes, new) => {
                ops.delta_extend(&self.delta, &projected, states(cache), lanes.recent(), new)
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
}

fn states(cache: Option<Cache<'_>>) -> &DeltaStates {
    let Some(Cache { store: Store::States(states), .. }) = cache else {
        unreachable!("linear attention stores a state")
    };
    states
}
