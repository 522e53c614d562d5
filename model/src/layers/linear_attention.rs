//! Gated linear attention: a short convolution over the projected tokens, and then the gated delta rule, in fp32.
//!
//! All between the two projections is computed again in the backward pass, where autograd goes back through it.

use tch::{Kind, Tensor};

use super::delta_chunks::scan;
use super::{Cache, CachedLanes, Context, Pass, Store};
use crate::family::spec::{DeltaShape, LinearAttentionSpec};
use crate::linear::{Linear, Parameter};
use crate::ops::{DeltaTokens, gradients};
use crate::packing::indices;
use crate::weights::Finder;

pub struct LinearAttention {
    shape: DeltaShape,
    pub inputs: Linear,
    pub out: Linear,
    vectors: [Parameter; 4],
}

pub struct Activations {
    projected: Tensor,
    mixed: Tensor,
}

/// The layer's input `[rows, width]` and its vectors, in fp32.
struct Operands {
    /// Of the projection: queries, keys and values; the result's gates; and each head's strength and decay.
    unconvolved: Tensor,
    gates: Tensor,
    strength: Tensor,
    decay: Tensor,
    /// `[taps, width]`, from the oldest token's to the newest's.
    convolution: Tensor,
    log_rate: Tensor,
    decay_bias: Tensor,
    norm: Tensor,
}

impl LinearAttention {
    pub fn new(spec: &LinearAttentionSpec, find: &Finder) -> Self {
        let vectors = spec.vectors.each_ref().map(|(name, _)| find.parameter(name));
        Self { shape: spec.shape, inputs: find.linear(&spec.inputs), out: find.linear(&spec.out), vectors }
    }

    /// From `x` `[rows, hidden]`.
    pub fn forward(&self, pass: Pass, x: &Tensor, cache: Option<Cache>) -> (Tensor, Activations) {
        let projected = self.inputs.forward(pass.ops, x, pass.purpose);
        let operands = self.operands(self.in_fp32(&projected).each_ref());
        let recalled = match (pass.context, cache) {
            (Context::Cached(lanes), Some(cache)) => self.over_lanes(pass, &operands, lanes, cache),
            _ => self.over_spans(pass, &operands, cache),
        };
        let mixed = self.gate(pass, &operands, &recalled).to_kind(x.kind());
        (self.out.forward(pass.ops, &mixed, pass.purpose), Activations { projected, mixed })
    }

    /// Returns the gradient of `x`.
    pub fn backward(&self, pass: Pass, x: &Tensor, kept: Activations, dy: &Tensor) -> Tensor {
        let d_mixed = self.out.backward(pass.ops, &kept.mixed, dy);
        let [d_projected, d_vectors @ ..] = gradients(&d_mixed, self.in_fp32(&kept.projected).each_ref(), |inputs| {
            let operands = self.operands(inputs);
            self.gate(pass, &operands, &self.over_spans(pass, &operands, None))
        });
        self.vectors.iter().zip(d_vectors).for_each(|(vector, gradient)| vector.add_gradient(|| gradient));
        self.inputs.backward(pass.ops, x, &d_projected.to_kind(x.kind()).contiguous())
    }

    fn in_fp32(&self, projected: &Tensor) -> [Tensor; 5] {
        let [convolution, log_rate, decay_bias, norm] = self.vectors.each_ref().map(|vector| &vector.value);
        [projected, convolution, log_rate, decay_bias, norm].map(|tensor| tensor.to_kind(Kind::Float))
    }

    fn operands(&self, [projected, convolution, log_rate, decay_bias, norm]: [&Tensor; 5]) -> Operands {
        let widths =
            [self.shape.convolved_width(), self.shape.value_width(), self.shape.value_heads, self.shape.value_heads];
        let [unconvolved, gates, strength, decay] =
            projected.split_with_sizes(widths, 1).try_into().expect("there are four");
        let [log_rate, decay_bias, norm] = [log_rate, decay_bias, norm].map(Tensor::shallow_clone);
        let convolution = convolution.squeeze_dim(1).tr().contiguous();
        Operands { unconvolved, gates, strength, decay, convolution, log_rate, decay_bias, norm }
    }

    /// What the delta rule takes, from the convolution's result and those same rows of the strength and the decay.
    fn tokens(&self, operands: &Operands, convolved: &Tensor, pick: impl Fn(&Tensor) -> Tensor) -> DeltaTokens {
        let DeltaShape { key_heads, value_heads, key_size, value_size, .. } = self.shape;
        let parts = convolved
            .silu()
            .split_with_sizes([key_heads * key_size, key_heads * key_size, self.shape.value_width()], 1);
        let unit = |x: &Tensor| {
            let x = x.unflatten(1, [key_heads, 1, key_size]);
            let unit = &x * (x.square().sum_dim_intlist(3, true, None) + 1e-6).rsqrt();
            unit.expand([-1, -1, value_heads / key_heads, -1], false).flatten(1, 2).contiguous()
        };
        DeltaTokens {
            queries: unit(&parts[0]) / (key_size as f64).sqrt(),
            keys: unit(&parts[1]),
            values: parts[2].unflatten(1, [value_heads, value_size]).contiguous(),
            log_decay: (-operands.log_rate.exp() * (pick(&operands.decay) + &operands.decay_bias).softplus())
                .contiguous(),
            strength: pick(&operands.strength).sigmoid().contiguous(),
        }
    }

    /// Each trajectory starts from the state that its prompt left. A prefill stores that state.
    fn over_spans(&self, pass: Pass, operands: &Operands, cache: Option<Cache>) -> Tensor {
        let (packed, DeltaShape { value_heads, key_size, value_size, taps, .. }) = (pass.packed(), self.shape);
        // A last row of zeros stands for the tokens before a sequence's first.
        let (padded, earlier) =
            (operands.unconvolved.constant_pad_nd([0, 0, 0, 1]), packed.earlier_rows(taps as usize));
        let terms = (0..taps).map(|tap| padded.index_select(0, &earlier.get(tap)) * operands.convolution.get(tap));
        let convolved = terms.reduce(|sum, term| sum + term).expect("there is a tap");
        let all = self.tokens(operands, &convolved, Tensor::shallow_clone);

        let lengths: Vec<i64> = packed.queries.ranges.iter().map(|rows| rows.len() as i64).collect();
        let by_span = [&all.queries, &all.keys, &all.values, &all.log_decay, &all.strength]
            .map(|x| x.split_with_sizes(&lengths[..], 0));
        let blank = Tensor::zeros([value_heads, key_size, value_size], (Kind::Float, padded.device()));
        let (mut results, mut of_prompts) = (Vec::new(), Vec::<Tensor>::new());
        for (span, (rows, seen)) in packed.queries.ranges.iter().zip(&packed.keys.ranges).enumerate() {
            let [queries, keys, values, log_decay, strength] =
                by_span.each_ref().map(|spans| spans[span].shallow_clone());
            let follows = of_prompts.last().filter(|_| seen.len() > rows.len());
            let (result, state) = scan(
                &DeltaTokens { queries, keys, values, log_decay, strength },
                follows.unwrap_or(&blank).shallow_clone(),
            );
            results.push(result);
            of_prompts.extend((seen.len() == rows.len()).then_some(state));
        }
        if let Some(Cache { store: Store::State { inputs, matrices }, recent_rows, .. }) = cache {
            let last = indices(packed.queries.ranges.iter().map(|rows| rows.end - 1), padded.device());
            let (to, tail) =
                (recent_rows.index_select(0, &last), earlier.narrow(0, 1, taps - 1).index_select(1, &last));
            let _ = inputs.shallow_clone().index_copy_(0, &to, &padded.index(&[Some(tail.tr())]));
            let _ = matrices.shallow_clone().index_copy_(0, &to, &Tensor::stack(&of_prompts, 0));
        }
        Tensor::cat(&results, 0)
    }

    /// A token reads the state at its forerunner's recent row, and leaves the next at its own. So a sequence's first
    /// token copies its prompt's state, and all later ones work in place.
    fn over_lanes(&self, pass: Pass, operands: &Operands, lanes: &CachedLanes, cache: Cache) -> Tensor {
        let (Store::State { inputs, matrices }, Some(recent)) = (cache.store, &lanes.recent) else {
            unreachable!("linear attention stores a state")
        };
        let places = &recent.lane_tables * recent.tables.size()[1] + (&recent.positions - 1i64).clamp_min(0);
        let all_from = recent.tables.take(&places).to_kind(Kind::Int64);
        let step = |pick: &dyn Fn(&Tensor) -> Tensor| {
            let (from, to) = (pick(&all_from), pick(cache.recent_rows));
            let window = Tensor::cat(&[inputs.index_select(0, &from), pick(&operands.unconvolved).unsqueeze(1)], 1);
            let _ = inputs.shallow_clone().index_copy_(0, &to, &window.narrow(1, 1, self.shape.taps - 1));
            let convolved = (window * &operands.convolution).sum_dim_intlist(1, false, None);
            pass.ops.delta_step(&self.tokens(operands, &convolved, pick), matrices, &from, &to)
        };
        if lanes.rounds.is_empty() {
            return step(&Tensor::shallow_clone);
        }
        let results: Vec<Tensor> = lanes.rounds.iter().map(|round| step(&|all| all.index_select(0, round))).collect();
        Tensor::cat(&results, 0).index_select(0, &Tensor::cat(&lanes.rounds, 0).argsort(0, false))
    }

    /// From `[rows, heads, value size]` to `[rows, width]`.
    fn gate(&self, pass: Pass, operands: &Operands, recalled: &Tensor) -> Tensor {
        recalled.rms_norm([self.shape.value_size], Some(&operands.norm), pass.norm_eps).flatten(1, 2)
            * operands.gates.silu()
    }
}
