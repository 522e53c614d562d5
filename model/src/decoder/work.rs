//! The arithmetic that a training pass needs, and the bytes that a decode step must read. Work that could be done
//! without, such as computing a block again, does not count.

use super::{Decoder, Feed};
use crate::architecture::spec::{KindSpec, LayerSpec};
use crate::{Keeping, Packed, Storage};

/// The weights of a layer's products that so many tokens use, each counted once. A token's experts are taken to be
/// chosen at random.
fn weights_used(layer: &LayerSpec, tokens: usize) -> f64 {
    let dense: i64 = layer.projections().iter().map(|projection| projection.shape().iter().product::<i64>()).sum();
    let of_experts = layer.experts().map_or(0.0, |spec| {
        let all: i64 = [&spec.gate_up, &spec.down].iter().map(|stack| stack.shape.iter().product::<i64>()).sum();
        all as f64 * (1.0 - (1.0 - spec.active as f64 / spec.down.shape[0] as f64).powi(tokens as i32))
    });
    dense as f64 + of_experts
}

/// How many keys the first `tokens` of a sequence see in all.
fn keys_seen(tokens: usize, window: Option<i64>) -> f64 {
    let growing = window.map_or(tokens, |window| tokens.min(window as usize)) as f64;
    growing * (growing + 1.0) / 2.0 + (tokens as f64 - growing) * growing
}

impl Decoder {
    /// The floating-point operations of its passes since the last call.
    pub fn take_flops(&self) -> f64 {
        self.flops.take()
    }

    pub(super) fn count_pass(&self, packed: &Packed, has_backward: bool) {
        let (model, rows) = (&self.architecture, packed.rows() as f64);
        let outputs = packed.targets.numel() as f64 * if model.scorer { 1.0 } else { model.vocabulary as f64 };
        let in_blocks = rows * model.specs().map(|layer| weights_used(layer, 1)).sum::<f64>();
        let mixing = |layer: &LayerSpec| match &layer.kind {
            KindSpec::Attention(spec) => {
                let spans = packed.queries.ranges.iter().zip(&packed.keys.ranges);
                let seen = |tokens| keys_seen(tokens, spec.heads.window);
                let scores: f64 = spans.map(|(own, keys)| seen(keys.len()) - seen(keys.len() - own.len())).sum();
                2.0 * scores * spec.heads.query_width() as f64
            }
            KindSpec::LinearAttention(spec) => 3.0 * rows * (spec.shape.key_size * spec.shape.value_width()) as f64,
            KindSpec::Mlp(_) | KindSpec::Experts(_) | KindSpec::BlockInput(_) => 0.0,
        };
        // A backward pass has two products for each, but frozen weights need no gradient.
        let for_inputs = f64::from(has_backward);
        let for_weights = f64::from(has_backward && self.weights.frozen.is_none());
        let multiplications = (1.0 + for_inputs + for_weights) * (in_blocks + outputs * model.hidden as f64)
            + (1.0 + 2.0 * for_inputs) * model.specs().map(mixing).sum::<f64>();
        self.flops.set(self.flops.get() + 2.0 * multiplications);
    }

    /// The weights, each lane's keys and values, and its states, which are written too.
    pub fn decode_bytes(&self, feeds: &[Feed]) -> f64 {
        let (model, size) = (&self.architecture, self.compute().kind.elt_size_in_bytes() as f64);
        let Storage { blocks, head } = self.weights.apart.storage;
        let [in_blocks, in_head] = [blocks, head].map(|keeping| match keeping {
            Keeping::Quantized(format) => format.bits() as f64 / 8.0,
            Keeping::Plain | Keeping::Panels => size,
        });
        let cached = |layer: &LayerSpec| match &layer.kind {
            KindSpec::Attention(spec) => {
                let window = spec.heads.window.map_or(usize::MAX, |window| window as usize);
                let rows: usize = feeds.iter().map(|feed| window.min(feed.position + 1)).sum();
                size * (2 * spec.heads.key_width()) as f64 * rows as f64
            }
            KindSpec::LinearAttention(spec) => {
                8.0 * (spec.shape.key_size * spec.shape.value_width()) as f64 * feeds.len() as f64
            }
            KindSpec::Mlp(_) | KindSpec::Experts(_) | KindSpec::BlockInput(_) => 0.0,
        };
        let of_layers = model.specs().map(|layer| in_blocks * weights_used(layer, feeds.len()) + cached(layer));
        of_layers.sum::<f64>() + in_head * (self.weights.head.weight.outputs() * model.hidden) as f64
    }
}
