//! A mixture of experts: a router sends each token through a few of many MLPs, and weighs their results.
//!
//! A token's copies, one for each of its experts, are sorted by expert, so that all experts make one grouped product.
//! Nothing here reads from the device.

use tch::{Kind, Tensor};

use super::linear::{GroupedLinear, Linear};
use super::mlp::{self, Mlp};
use super::{Cache, Context, Finder, Pass, Store};
use crate::architecture::spec::ExpertsSpec;
use crate::ops::{Activation, CacheWrite, Parameter, Routed, Router, Sorted, gradients};

pub struct Experts {
    router: Linear,
    gate_up: GroupedLinear,
    down: GroupedLinear,
    activation: Activation,
    choice: Router,
    /// `[experts]`: what each one's weight is multiplied by.
    factors: Option<Parameter>,
    shared: Option<SharedExpert>,
    /// Where its choices stand among those of all layers.
    first_choice: i64,
    all_choices: i64,
}

/// Every token goes through it too, and a gate says how much that counts.
struct SharedExpert {
    mlp: Mlp,
    gate: Linear,
}

struct SharedActivations {
    mlp: mlp::Activations,
    result: Tensor,
    /// `[rows, 1]`, from 0 to 1.
    weights: Tensor,
}

pub struct Activations {
    /// `[rows, experts]`.
    logits: Tensor,
    routed: Routed,
    /// `[rows, active]`: the experts that were used, and those that the sampler used, if that is known.
    chosen: Tensor,
    sampled: Option<Tensor>,
    sorted: Sorted,
    gate_up: Tensor,
    gated: Option<Tensor>,
    results: Tensor,
    shared: Option<SharedActivations>,
}

impl SharedExpert {
    fn forward(&self, pass: Pass, x: &Tensor) -> SharedActivations {
        let (result, mlp) = self.mlp.forward(pass, x);
        // In fp32, libtorch would round the end of a batch in another way than the rest.
        let weights = self.gate.forward(pass.ops, x, pass.purpose).to_kind(Kind::Double).sigmoid().to_kind(x.kind());
        SharedActivations { mlp, result, weights }
    }

    fn backward(
        &self,
        pass: Pass,
        x: &Tensor,
        SharedActivations { mlp, result, weights }: SharedActivations,
        dy: &Tensor,
    ) -> Tensor {
        let d_weights = (dy * result).sum_dim_intlist(1, true, Kind::Float);
        let d_gate = Tensor::sigmoid_backward(&d_weights, &weights.to_kind(Kind::Float)).to_kind(x.kind());
        self.mlp.backward(pass, x, mlp, &(dy * weights)) + self.gate.backward(pass.ops, x, &d_gate)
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
            choice: Router { active: spec.active, is_normalized: spec.is_normalized },
            factors: spec.factors.as_ref().map(|name| find.parameter(name)),
            shared: (spec.shared.as_ref().zip(spec.shared_gate()))
                .map(|(own, gate)| SharedExpert { mlp: Mlp::new(&own.mlp, find), gate: find.linear(gate) }),
            first_choice: earlier.map(|other| other.active).sum(),
            all_choices: find.architecture.experts_per_token() as i64,
        }
    }

    /// `weights` `[rows, active]`, each times its expert's factor.
    fn with_factors(&self, weights: &Tensor, chosen: &Tensor) -> Tensor {
        self.factors.as_ref().map_or_else(|| weights.shallow_clone(), |factors| weights * factors.value.take(chosen))
    }

    /// From `x` `[rows, hidden]`. The router reads `for_router`, which in most families is `x` too.
    pub fn forward(&self, pass: Pass, x: &Tensor, for_router: &Tensor, cache: Option<Cache>) -> (Tensor, Activations) {
        let Pass { ops, purpose, .. } = pass;
        let logits = self.router.forward(ops, for_router, purpose);
        let all_sampled = if let Context::Packed(packed) = pass.context { packed.experts.as_ref() } else { None };
        // A teacher, a critic or a base may have other layers than the model that sampled.
        let all_sampled = all_sampled.filter(|all| all.size()[1] == self.all_choices);
        let sampled = all_sampled.map(|all| all.narrow(1, self.first_choice, self.choice.active));
        let sampled = sampled.map(|own| own.to_kind(Kind::Int64).contiguous());
        let given = sampled.as_ref().filter(|_| pass.replays_experts);
        let record = cache.map(|Cache { store, rows, .. }| match store {
            Store::Choices(pool) => CacheWrite { pool, rows },
            _ => unreachable!("experts store their choices"),
        });
        let routed = ops.route(&logits, self.choice, given, record);
        let chosen = given.unwrap_or(&routed.best).shallow_clone();
        let sorted = ops.sort_choices(&chosen, logits.size()[1]);
        let gate_up = self.gate_up.forward(ops, &x.index_select(0, &sorted.rows), &sorted.ends, purpose);
        let gated = ops.swiglu(&gate_up, self.activation);
        let results = self.down.forward(ops, &gated, &sorted.ends, purpose);
        let mut y = ops.mix_rows(&results, &sorted.places, &self.with_factors(&routed.weights, &chosen));
        let shared =
            self.shared.as_ref().map(|own| own.forward(pass, x)).inspect(|own| y += &own.result * &own.weights);
        (y, Activations { logits, routed, chosen, sampled, sorted, gate_up, gated: pass.keep(gated), results, shared })
    }

    /// Returns the gradients of both inputs. The router learns through the weights, and the choice itself has no gradient.
    pub fn backward(
        &self,
        pass: Pass,
        x: &Tensor,
        for_router: &Tensor,
        kept: Activations,
        dy: &Tensor,
    ) -> (Tensor, Tensor) {
        let ops = pass.ops;
        let Activations {
            logits, routed: Routed { weights, .. }, chosen, sorted, gate_up, gated, results, shared, ..
        } = kept;
        let d_mixed = ops.mix_rows_backward(dy, &results, &sorted, &self.with_factors(&weights, &chosen));
        drop(results);
        let exact = logits.to_kind(Kind::Float);
        if let Some(factors) = &self.factors {
            let by_expert = || exact.zeros_like().scatter(1, &chosen, &(&d_mixed.weights * &weights));
            factors.add_gradient(|| by_expert().sum_dim_intlist(0, false, Kind::Float));
        }
        let d_weights = self.with_factors(&d_mixed.weights, &chosen);
        let [mut d_logits] = gradients(&d_weights, [&exact], |[logits]| self.choice.weights(logits, &chosen));
        if let Some(d_shares) = pass.balancing {
            let [of_balancing] = gradients(d_shares, [&exact], |[logits]| logits.softmax(1, Kind::Float));
            d_logits += of_balancing;
        }

        let gated = gated.unwrap_or_else(|| ops.swiglu(&gate_up, self.activation));
        let d_gated = self.down.backward(ops, &gated, &sorted.ends, &d_mixed.x);
        drop((d_mixed, gated));
        let d_gate_up = ops.swiglu_backward(&d_gated, gate_up, self.activation);
        let d_copies = self.gate_up.backward(ops, &x.index_select(0, &sorted.rows), &sorted.ends, &d_gate_up);
        let dx = ops.mix_rows(&d_copies, &sorted.places, &weights.ones_like());
        let dx = self.shared.iter().zip(shared).fold(dx, |dx, (own, kept)| dx + own.backward(pass, x, kept, dy));
        (dx, self.router.backward(ops, for_router, &d_logits.to_kind(x.kind())))
    }
}

impl Activations {
    pub fn routing(&self) -> Tensor {
        let ends = self.sorted.ends.to_kind(Kind::Float);
        let loads = &ends - ends.constant_pad_nd([1, -1]);
        let as_set = |chosen: &Tensor| chosen.sort(1, false).0;
        let own = as_set(&self.routed.best);
        let flips = own.ne_tensor(&self.sampled.as_ref().map_or(own.shallow_clone(), as_set)).any_dim(1, false);
        Tensor::cat(&[loads, flips.sum(Kind::Float).unsqueeze(0)], 0)
    }
}
