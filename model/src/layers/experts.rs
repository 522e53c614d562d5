//! A mixture of experts: a router sends each token through a few of many MLPs, and weighs their results.
//!
//! A token's copies, one for each of its experts, are sorted by expert, so that all experts make one grouped product.
//! Nothing here reads from the device.

use tch::{Kind, Tensor};

use super::{Cache, Context, Pass, Store};
use crate::family::spec::ExpertsSpec;
use crate::linear::{GroupedLinear, Linear};
use crate::ops::{Activation, gradients};
use crate::weights::Finder;

pub struct Experts {
    router: Linear,
    gate_up: GroupedLinear,
    down: GroupedLinear,
    activation: Activation,
    active: i64,
    is_normalized: bool,
    /// Where its choices stand among those of all layers.
    first_choice: i64,
    all_choices: i64,
}

pub struct Activations {
    /// `[rows, experts]`, in fp32.
    logits: Tensor,
    /// `[rows, active]`: the experts that were used, and those that the sampler used, if that is known.
    chosen: Tensor,
    sampled: Option<Tensor>,
    sorted: Sorted,
    gate_up: Tensor,
    gated: Option<Tensor>,
    results: Tensor,
}

/// The tokens' copies, in the order of their experts.
struct Sorted {
    /// `[copies]`: each one's place in the choices, and its token's row.
    order: Tensor,
    rows: Tensor,
    /// `[rows, active]`: where each choice's copy stands.
    places: Tensor,
    /// `[experts]`: where each one's copies end.
    ends: Tensor,
}

impl Sorted {
    fn new(chosen: &Tensor, experts: i64) -> Self {
        let (by_expert, order) = chosen.reshape(-1).sort_stable(true, 0, false);
        Self {
            rows: order.floor_divide_scalar(chosen.size()[1]),
            places: order.argsort(0, false).view_as(chosen),
            ends: Tensor::arange(experts, (Kind::Int64, chosen.device())).bucketize(&by_expert, true, true),
            order,
        }
    }
}

impl Experts {
    pub fn new(spec: &ExpertsSpec, find: &Finder) -> Self {
        let earlier = find
            .architecture
            .specs()
            .filter_map(|layer| layer.experts())
            .take_while(|other| other.router != spec.router);
        Self {
            router: find.linear(&spec.router),
            gate_up: find.grouped(&spec.gate_up),
            down: find.grouped(&spec.down),
            activation: spec.activation,
            active: spec.active,
            is_normalized: spec.is_normalized,
            first_choice: earlier.map(|other| other.active).sum(),
            all_choices: find.architecture.experts_per_token() as i64,
        }
    }

    pub fn linears(&mut self) -> Vec<&mut Linear> {
        [&mut self.router].into_iter().chain(&mut self.gate_up.each).chain(&mut self.down.each).collect()
    }

    /// From `x` `[rows, hidden]`.
    pub fn forward(&self, pass: Pass, x: &Tensor, cache: Option<Cache>) -> (Tensor, Activations) {
        let Pass { ops, purpose, .. } = pass;
        let logits = self.router.forward(ops, x, purpose).to_kind(Kind::Float);
        let all_sampled = if let Context::Packed(packed) = pass.context { packed.experts.as_ref() } else { None };
        // A teacher, a critic or a base may have other layers than the model that sampled.
        let all_sampled = all_sampled.filter(|all| all.size()[1] == self.all_choices);
        let sampled = all_sampled.map(|all| all.narrow(1, self.first_choice, self.active).to_kind(Kind::Int64));
        let chosen = match &sampled {
            Some(sampled) if pass.replays_experts => sampled.shallow_clone(),
            _ => best(&logits, self.active),
        };
        if let Some(Cache { store: Store::Choices(record), rows, .. }) = cache {
            let _ = record.shallow_clone().index_copy_(0, rows, &chosen.to_kind(Kind::Uint8));
        }
        let sorted = Sorted::new(&chosen, logits.size()[1]);
        let gate_up = self.gate_up.forward(ops, &x.index_select(0, &sorted.rows), &sorted.ends, purpose);
        let gated = ops.swiglu(&gate_up, self.activation);
        let results = self.down.forward(ops, &gated, &sorted.ends, purpose);
        let y = ops.mix_rows(&results, &sorted.places, &self.weights(&logits, &chosen));
        (y, Activations { logits, chosen, sampled, sorted, gate_up, gated: pass.keep(gated), results })
    }

    /// Returns the gradient of `x`. The router learns through the weights, and the choice itself has no gradient.
    pub fn backward(&self, Pass { ops, .. }: Pass, x: &Tensor, kept: Activations, dy: &Tensor) -> Tensor {
        let Activations {
            logits, chosen, sorted: Sorted { order, rows, places, ends }, gate_up, gated, results, ..
        } = kept;
        let (dy, weights) = (dy.index_select(0, &rows), self.weights(&logits, &chosen));
        let d_weights = (dy.to_kind(Kind::Float) * results).sum_dim_intlist(1, false, Kind::Float).take(&places);
        let [d_logits] = gradients(&d_weights, [&logits], |[logits]| self.weights(logits, &chosen));

        let d_results = (&dy * weights.take(&order).unsqueeze(1)).to_kind(dy.kind());
        let gated = gated.unwrap_or_else(|| ops.swiglu(&gate_up, self.activation));
        let d_gated = self.down.backward(ops, &gated, &ends, &d_results);
        let d_gate_up = ops.swiglu_backward(&d_gated, gate_up, self.activation);
        let d_copies = self.gate_up.backward(ops, &x.index_select(0, &rows), &ends, &d_gate_up);
        ops.mix_rows(&d_copies, &places, &weights.ones_like())
            + self.router.backward(ops, x, &d_logits.to_kind(x.kind()))
    }

    /// `[rows, active]`, in fp32.
    fn weights(&self, logits: &Tensor, chosen: &Tensor) -> Tensor {
        if self.is_normalized {
            logits.gather(1, chosen, false).softmax(1, Kind::Float)
        } else {
            logits.softmax(1, Kind::Float).gather(1, chosen, false)
        }
    }
}

fn best(logits: &Tensor, count: i64) -> Tensor {
    logits.topk(count, 1, true, true).1
}

impl Activations {
    pub fn routing(&self) -> Tensor {
        let ends = self.sorted.ends.to_kind(Kind::Float);
        let loads = &ends - ends.constant_pad_nd([1, -1]);
        let as_set = |chosen: &Tensor| chosen.sort(1, false).0;
        let own = as_set(&best(&self.logits, self.chosen.size()[1]));
        let flips = own.ne_tensor(&self.sampled.as_ref().map_or(own.shallow_clone(), as_set)).any_dim(1, false);
        Tensor::cat(&[loads, flips.sum(Kind::Float).unsqueeze(0)], 0)
    }
}
