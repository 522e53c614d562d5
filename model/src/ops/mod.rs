//! The operations that the decoder is made of, each with its backward pass, in three forms.
//!
//! [`portable`] says them in libtorch calls, and is what the others are checked against. [`cpu`] and [`cuda`] are
//! fused kernels. A method with a body here is a plain libtorch call, which a form replaces only where that pays.
//! Every matrix is `[rows, width]` with contiguous rows. Unless stated, results have their first input's type.

mod composed;
mod cpu;
pub mod cuda;
mod delta;
mod experts;
mod extensions;
mod form;
mod operands;
pub mod packing;
pub mod parts;
mod pieces;
mod portable;
pub mod quantized;
#[cfg(test)]
mod tests;

pub use cpu::{Cpu, PackedWeight, Products};
pub use delta::{Delta, DeltaStates, Scanned, Sequences};
pub use experts::{Mixed, Routed, Router, Sorted, groups};
pub use extensions::{CUT_EVERY, Extension, Extensions};
pub use form::{Form, is_batch_invariant};
pub use operands::*;
use packing::{Gather, Spans};
pub use portable::Portable;
pub use quantized::{Format, Quantized};
use tch::{Kind, Tensor};

pub use crate::architecture::spec::{Activation, Heads};

pub trait Ops: Sync {
    /// Whether a backward pass computes the results of norms and of [`Self::swiglu`] again, so that they need not be kept.
    fn recomputes_cheap_results(&self) -> bool {
        false
    }

    /// `x weight^T + bias`, with `weight` `[out, in]`.
    fn linear(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, purpose: Purpose) -> Tensor;

    /// The gradient of a product's input.
    fn linear_backward(&self, dy: &Tensor, weight: &Tensor) -> Tensor;

    /// `total += dy^T x`, where `total` is fp32.
    fn add_weight_gradient(&self, total: &Tensor, dy: &Tensor, x: &Tensor);

    /// As [`Self::linear`], for rows in groups that each have a matrix in `weights` `[groups, out, in]`. `ends`
    /// `[groups]`, of int32, is where each group's rows end.
    fn grouped_linear(&self, x: &Tensor, weights: &Tensor, ends: &Tensor, purpose: Purpose) -> Tensor {
        experts::each(x, ends, |group, x| self.linear(x, &weights.get(group), None, purpose))
    }

    fn grouped_linear_backward(&self, dy: &Tensor, weights: &Tensor, ends: &Tensor) -> Tensor {
        experts::each(dy, ends, |group, dy| self.linear_backward(dy, &weights.get(group)))
    }

    fn add_grouped_weight_gradient(&self, total: &Tensor, dy: &Tensor, x: &Tensor, ends: &Tensor) {
        for (group, start, count) in groups(ends) {
            self.add_weight_gradient(&total.get(group), &dy.narrow(0, start, count), &x.narrow(0, start, count));
        }
    }

    /// The rounded values, as `[matrices, out, in]`.
    fn widen(&self, weight: &Quantized, kind: Kind) -> Tensor {
        weight.widen_portably(kind)
    }

    /// As [`Self::linear`].
    fn quantized_linear(&self, x: &Tensor, weight: &Quantized, bias: Option<&Tensor>, purpose: Purpose) -> Tensor {
        if weight.format == Format::Fp8 {
            let (codes, scales) = quantized::to_fp8(x);
            return quantized::widened_fp8_product(&codes, &scales, weight, bias);
        }
        self.linear(x, &self.widen(weight, x.kind()).get(0), bias, purpose)
    }

    fn grouped_quantized_linear(&self, x: &Tensor, weights: &Quantized, ends: &Tensor, purpose: Purpose) -> Tensor {
        experts::each(x, ends, |group, x| self.quantized_linear(x, &weights.matrix(group), None, purpose))
    }

    fn grouped_quantized_backward(&self, dy: &Tensor, weights: &Quantized, ends: &Tensor) -> Tensor {
        experts::each(dy, ends, |group, dy| {
            self.linear_backward(dy, &self.widen(&weights.matrix(group), dy.kind()).get(0))
        })
    }

    /// Chooses each row's experts by its `logits` `[rows, experts]`, unless they are `given`. The `record` is of bytes.
    fn route(&self, logits: &Tensor, router: Router, given: Option<&Tensor>, record: Option<CacheWrite>) -> Routed {
        let logits = logits.to_kind(Kind::Float);
        let (_, best) = logits.topk(router.active, 1, true, true);
        let chosen = given.unwrap_or(&best);
        if let Some(CacheWrite { pool, rows }) = record {
            let _ = pool.shallow_clone().index_copy_(0, rows, &chosen.to_kind(Kind::Uint8));
        }
        Routed { weights: router.weights(&logits, chosen), best }
    }

    /// `chosen` is `[rows, active]`.
    fn sort_choices(&self, chosen: &Tensor, experts: i64) -> Sorted {
        let (by_expert, order) = chosen.reshape(-1).sort_stable(true, 0, false);
        Sorted {
            rows: order.floor_divide_scalar(chosen.size()[1]),
            places: order.argsort(0, false).view_as(chosen),
            ends: Tensor::arange(experts, (Kind::Int64, chosen.device())).bucketize(&by_expert, true, true),
        }
    }

    /// For each row of `places` `[rows, count]`, the sum of those rows of `x`, each times its fp32 `weights`.
    fn mix_rows(&self, x: &Tensor, places: &Tensor, weights: &Tensor) -> Tensor {
        let chosen = x.index_select(0, &places.view(-1)).unflatten(0, places.size());
        (chosen * weights.unsqueeze(2)).sum_dim_intlist(1, false, Kind::Float).to_kind(x.kind())
    }

    fn mix_rows_backward(
        &self,
        dy: &Tensor,
        x: &Tensor,
        Sorted { rows, places, .. }: &Sorted,
        weights: &Tensor,
    ) -> Mixed {
        let dy = dy.index_select(0, rows);
        let sorted_weights = weights.take(&places.view(-1).argsort(0, false));
        Mixed {
            x: (&dy * sorted_weights.unsqueeze(1)).to_kind(dy.kind()),
            weights: (dy.to_kind(Kind::Float) * x).sum_dim_intlist(1, false, Kind::Float).take(places),
        }
    }

    /// All of linear attention between its projections. A sequence starts from the state that the one before it left, and a
    /// prompt from zeros or from its row of `starts` `[prompts, value heads, key size, value size]`.
    fn delta_scan(&self, layer: &Delta, projected: &Tensor, sequences: &Sequences, starts: Option<&Tensor>) -> Scanned {
        delta::scan(layer, projected, sequences, starts)
    }

    /// Adds to the gradients of the layer's parameters, and returns that of `projected`.
    fn delta_scan_backward(&self, layer: &Delta, projected: &Tensor, sequences: &Sequences, dy: &Tensor) -> Tensor {
        delta::scan_backward(layer, projected, sequences, dy)
    }

    /// As [`Self::delta_scan`], for `runs` of lanes that each go on with one sequence. A run starts from the state in the
    /// row that its table has before it, and leaves the next in the row of its last token, which no other run reads. So a
    /// sequence's first token copies its prompt's state, and all later ones work in place.
    fn delta_steps(
        &self,
        layer: &Delta,
        projected: &Tensor,
        states: &DeltaStates,
        lanes: &Lanes,
        runs: &Spans,
    ) -> Tensor {
        delta::steps(layer, projected, states, lanes, runs)
    }

    /// As [`Self::delta_steps`], at the speed of a scan.
    fn delta_extend(
        &self,
        layer: &Delta,
        projected: &Tensor,
        states: &DeltaStates,
        lanes: &Lanes,
        new: &Extensions,
    ) -> Tensor {
        delta::extend(self, layer, projected, states, lanes, new)
    }

    /// In `projected`, each query head is followed by its gates.
    fn take_gates(&self, projected: &Tensor, heads: Heads) -> Gated {
        composed::take_gates(projected, heads, Tensor::sigmoid)
    }

    /// Adds each row of `x` to the row of `total` that it was gathered from. Both are fp32.
    fn add_rows(&self, total: &Tensor, gather: &Gather, x: &Tensor) {
        let _ = total.shallow_clone().index_add_(0, &gather.rows, x);
    }

    /// Sets each row of `out`, all of which were gathered, to the sum of its copies in `x`.
    fn sum_rows(&self, out: &Tensor, gather: &Gather, x: &Tensor) {
        let total = Tensor::zeros(out.size(), (Kind::Float, out.device()));
        self.add_rows(&total, gather, &x.to_kind(Kind::Float));
        out.shallow_clone().copy_(&total);
    }

    /// Adds any `change` to the fp32 `residual`, and normalises each row of the sum.
    fn add_norm(&self, residual: &Tensor, change: Option<&Tensor>, norm: Norm) -> Normed;

    /// Adds to the gradient of the norm's weight, and to `dx`, the fp32 gradient of its input `x`. Returns the new `dx`
    /// in the type of `dy`.
    fn norm_backward(&self, dy: &Tensor, x: &Tensor, norm: Norm, dx: &Tensor) -> Tensor;

    /// `qkv` with its queries and keys normalised and turned. It may be overwritten, unless there are norms.
    fn rotate(&self, qkv: &Tensor, rotation: Rotation, cache: Option<CacheWrite>) -> Tensor;

    /// Turns `d_qkv` from the gradient of [`Self::rotate`]'s output into that of its input `qkv`, which is read only
    /// if there are norms.
    fn rotate_backward(&self, d_qkv: &Tensor, qkv: &Tensor, rotation: Rotation);

    /// `activation(gate) * up`, from `[rows, gate and up]`.
    fn swiglu(&self, gate_up: &Tensor, activation: Activation) -> Tensor;

    /// The gradient of `gate_up`, which may be overwritten.
    fn swiglu_backward(&self, dy: &Tensor, gate_up: Tensor, activation: Activation) -> Tensor;

    /// Causal attention of each query span over its key span, which ends with the queries' own tokens.
    fn attend(&self, qkv: &Qkv, sinks: Sinks, queries: &Spans, keys: &Spans) -> Attended;

    fn attend_backward(
        &self,
        dy: &Tensor,
        qkv: &Qkv,
        sinks: Sinks,
        queries: &Spans,
        keys: &Spans,
        attended: &Attended,
    ) -> Qkv;

    /// Enters `rows` `[lanes]` in the lanes' tables, at their positions.
    fn extend_tables(&self, lanes: &Lanes, rows: &Tensor) {
        let places = &lanes.lane_tables * lanes.tables.size()[1] + &lanes.positions;
        let _ = lanes.tables.view(-1).index_copy_(0, &places, &rows.to_kind(Kind::Int));
    }

    /// Attention of the queries in each row of `qkv` over the rows of `pool` that its lane sees.
    fn attend_cached(&self, qkv: &Tensor, heads: Heads, sinks: Sinks, pool: &Tensor, lanes: &Lanes) -> Tensor;

    /// As [`Self::attend_cached`], but a cache row is read once for many tokens of an extension.
    fn attend_extended(
        &self,
        qkv: &Tensor,
        heads: Heads,
        sinks: Sinks,
        pool: &Tensor,
        lanes: &Lanes,
        new: &Extensions,
    ) -> Tensor {
        extensions::attend_to_copies(self, qkv, heads, sinks, pool, lanes, new)
    }

    /// In fp32, the log-probability of each row's target at this temperature: `[rows]`, or `[rows, 2]` with the
    /// distribution's entropy beside it.
    fn log_probs(&self, logits: &Tensor, targets: &Tensor, temperature: f64, with_entropy: bool) -> Tensor;

    /// The gradient of the logits, which may be overwritten, from that of either result of [`Self::log_probs`].
    fn log_probs_backward(&self, dy: &Tensor, logits: Tensor, targets: &Tensor, temperature: f64) -> Tensor;

    /// Draws a token for each row from `draws` `[rows, 2]`, a temperature and a uniform number. Returns fp32
    /// `[rows, 3]`: the token, its log-probability and the entropy. Temperature 0 takes the likeliest token, and
    /// reports on temperature 1.
    fn sample(&self, logits: &Tensor, draws: &Tensor) -> Tensor;
}
