//! All of linear attention between its two projections, in libtorch calls and in fp32: a short convolution, the gated
//! delta rule, and a gated norm. This defines what the fused forms compute.
//!
//! A projected row holds the query heads, the key heads and the value heads, which are convolved. Then come a gate for
//! each value, each value head's strength of writing, and each one's decay.

mod chunks;
mod extend;
mod sequences;

pub use extend::extend;
pub use sequences::{Chunks, Generation, Sequences};
use tch::{Device, Kind, Tensor};

use super::{Lanes, gradients};
use crate::architecture::spec::DeltaShape;
use crate::ops::Parameter;
use crate::ops::packing::{Spans, indices};

/// Added to the squared length of a query or a key.
pub const UNIT_EPS: f64 = 1e-6;

/// A layer's parameters.
pub struct Delta {
    pub shape: DeltaShape,
    /// `[convolved width, 1, taps]`, from the oldest token's to the newest's.
    pub convolution: Parameter,
    /// `[value heads]`: the logarithm of each one's rate of decay, and what is added to its projected decay.
    pub log_rate: Parameter,
    pub decay_bias: Parameter,
    /// `[value size]`.
    pub norm: Parameter,
    pub norm_eps: f64,
}

/// What sequences carry from one token to the next, in fp32.
pub struct DeltaStates {
    /// `[rows, value heads, taps - 1, head width]`: the last tokens' queries, keys and values before the convolution.
    /// Value heads that share a key head each have a copy of it, so that they can work apart.
    pub histories: Tensor,
    /// `[rows, value heads, key size, value size]`.
    pub matrices: Tensor,
}

/// The result of a pass over packed sequences.
pub struct Scanned {
    /// `[rows, value width]`.
    pub mixed: Tensor,
    /// `[prompts, value heads, key size, value size]`: the state after each prompt.
    pub ends: Tensor,
}

/// What the delta rule takes for each token.
struct Tokens {
    /// `[tokens, heads, key size]`.
    queries: Tensor,
    keys: Tensor,
    /// `[tokens, heads, value size]`.
    values: Tensor,
    /// `[tokens, heads]`: the logarithm of what the state is multiplied by, and how strongly the token is written.
    log_decay: Tensor,
    strength: Tensor,
}

/// The layer's parameters in fp32, as autograd may be watching them.
struct Operands<'a> {
    layer: &'a Delta,
    /// `[taps, heads, head width]`.
    convolution: Tensor,
    log_rate: &'a Tensor,
    decay_bias: &'a Tensor,
    norm: &'a Tensor,
}

impl DeltaStates {
    /// A row is never read before it is written.
    pub fn empty(shape: DeltaShape, rows: i64, device: Device) -> Self {
        let by_head = |height, width| Tensor::empty([rows, shape.value_heads, height, width], (Kind::Float, device));
        Self {
            histories: by_head(shape.taps - 1, shape.head_width()),
            matrices: by_head(shape.key_size, shape.value_size),
        }
    }
}

impl Delta {
    fn parameters(&self) -> [&Parameter; 4] {
        [&self.convolution, &self.log_rate, &self.decay_bias, &self.norm]
    }

    fn in_fp32(&self) -> [Tensor; 4] {
        self.parameters().map(|parameter| parameter.value.to_kind(Kind::Float))
    }

    fn operands<'a>(&'a self, [convolution, log_rate, decay_bias, norm]: [&'a Tensor; 4]) -> Operands<'a> {
        let convolution = self.by_head(&convolution.squeeze_dim(1).tr());
        Operands { layer: self, convolution, log_rate, decay_bias, norm }
    }

    /// From `[rows, at least the convolved width]` to `[rows, value heads, head width]`.
    pub fn by_head(&self, rows: &Tensor) -> Tensor {
        let DeltaShape { key_heads, value_heads, key_size, value_size, .. } = self.shape;
        let shared = |first: i64| {
            let heads = rows.narrow(1, first, key_heads * key_size).unflatten(1, [key_heads, 1, key_size]);
            heads.expand([-1, -1, value_heads / key_heads, -1], false).flatten(1, 2)
        };
        let values = rows.narrow(1, 2 * key_heads * key_size, self.shape.value_width());
        Tensor::cat(&[shared(0), shared(key_heads * key_size), values.unflatten(1, [value_heads, value_size])], 2)
    }
}

impl Operands<'_> {
    /// `convolved` is `[rows, heads, head width]`, for the same rows as `projected`.
    fn tokens(&self, projected: &Tensor, convolved: &Tensor) -> Tokens {
        let shape @ DeltaShape { value_heads, key_size, value_size, .. } = self.layer.shape;
        let parts = convolved.silu().split_with_sizes([key_size, key_size, value_size], 2);
        let unit = |x: &Tensor| x * (x.square().sum_dim_intlist(2, true, None) + UNIT_EPS).rsqrt();
        let rates = projected.narrow(1, shape.convolved_width() + shape.value_width(), 2 * value_heads).chunk(2, 1);
        Tokens {
            queries: unit(&parts[0]) / (key_size as f64).sqrt(),
            keys: unit(&parts[1]),
            values: parts[2].shallow_clone(),
            log_decay: -self.log_rate.exp() * (&rates[1] + self.decay_bias).softplus(),
            strength: rates[0].sigmoid(),
        }
    }

    /// From `[rows, heads, value size]` to `[rows, value width]`.
    fn gate(&self, projected: &Tensor, recalled: &Tensor) -> Tensor {
        let Delta { shape, norm_eps, .. } = *self.layer;
        let gates = projected.narrow(1, shape.convolved_width(), shape.value_width());
        recalled.rms_norm([shape.value_size], Some(self.norm), norm_eps).flatten(1, 2) * gates.silu()
    }

    fn scan(&self, projected: &Tensor, sequences: &Sequences, starts: Option<&Tensor>) -> Scanned {
        let DeltaShape { value_heads, key_size, value_size, taps, .. } = self.layer.shape;
        // A last row of zeros stands for the tokens before a sequence's first.
        let padded = self.layer.by_head(projected).constant_pad_nd([0, 0, 0, 0, 0, 1]);
        let term = |tap| padded.index_select(0, &sequences.earlier_rows().select(1, tap)) * self.convolution.get(tap);
        let all = self.tokens(projected, &(0..taps).map(term).reduce(|sum, term| sum + term).expect("there is a tap"));

        let lengths: Vec<i64> = sequences.all.iter().map(|sequence| sequence.rows.len() as i64).collect();
        let by_sequence = [&all.queries, &all.keys, &all.values, &all.log_decay, &all.strength]
            .map(|x| x.split_with_sizes(&lengths[..], 0));
        let blank = Tensor::zeros([value_heads, key_size, value_size], (Kind::Float, padded.device()));
        let (mut results, mut ends, mut of_prompts) = (Vec::new(), Vec::<Tensor>::new(), Vec::new());
        for (index, sequence) in sequences.all.iter().enumerate() {
            let [queries, keys, values, log_decay, strength] =
                by_sequence.each_ref().map(|all| all[index].shallow_clone());
            let start = match (sequence.follows, starts) {
                (Some(followed), _) => ends[followed].shallow_clone(),
                (None, Some(starts)) => starts.get(of_prompts.len() as i64),
                (None, None) => blank.shallow_clone(),
            };
            let (result, end) = chunks::scan(&Tokens { queries, keys, values, log_decay, strength }, start);
            results.push(result);
            of_prompts.extend(sequence.follows.is_none().then(|| end.shallow_clone()));
            ends.push(end);
        }
        Scanned { mixed: self.gate(projected, &Tensor::cat(&results, 0)), ends: Tensor::stack(&of_prompts, 0) }
    }

    /// One token of each sequence. `places` are those of the tokens' own rows in `tables`.
    fn step(&self, projected: &Tensor, states: &DeltaStates, tables: &Tensor, places: &Tensor) -> Tensor {
        let row_at = |places: &Tensor| tables.take(places).to_kind(Kind::Int64);
        let is_first = places.remainder(tables.size()[1]).eq(0).view([-1, 1, 1, 1]);
        let from = row_at(&(places - 1i64).clamp_min(0));
        let past = |all: &Tensor| all.index_select(0, &from).masked_fill(&is_first, 0.0);

        let window = Tensor::cat(&[past(&states.histories), self.layer.by_head(projected).unsqueeze(2)], 2);
        let convolved = (&window * self.convolution.transpose(0, 1)).sum_dim_intlist(2, false, None);
        let Tokens { queries, keys, values, log_decay, strength } = self.tokens(projected, &convolved);
        let recall = |state: &Tensor, cue: &Tensor| cue.unsqueeze(2).matmul(state).squeeze_dim(2);
        let faded = past(&states.matrices) * log_decay.exp().unsqueeze(2).unsqueeze(3);
        let news = (values - recall(&faded, &keys)) * strength.unsqueeze(2);
        let state = faded + keys.unsqueeze(3) * news.unsqueeze(2);

        let history = window.narrow(2, 1, self.layer.shape.taps - 1);
        let _ = states.histories.shallow_clone().index_copy_(0, &row_at(places), &history);
        let _ = states.matrices.shallow_clone().index_copy_(0, &row_at(places), &state);
        self.gate(projected, &recall(&state, &queries))
    }
}

pub fn scan(layer: &Delta, projected: &Tensor, sequences: &Sequences, starts: Option<&Tensor>) -> Scanned {
    let scanned = layer.operands(layer.in_fp32().each_ref()).scan(&projected.to_kind(Kind::Float), sequences, starts);
    Scanned { mixed: scanned.mixed.to_kind(projected.kind()), ..scanned }
}

pub fn scan_backward(layer: &Delta, projected: &Tensor, sequences: &Sequences, d_mixed: &Tensor) -> Tensor {
    let [convolution, log_rate, decay_bias, norm] = &layer.in_fp32();
    let inputs = [&projected.to_kind(Kind::Float), convolution, log_rate, decay_bias, norm];
    let [d_projected, d_parameters @ ..] = gradients(d_mixed, inputs, |[projected, parameters @ ..]| {
        layer.operands(parameters).scan(projected, sequences, None).mixed
    });
    for (parameter, gradient) in layer.parameters().into_iter().zip(d_parameters) {
        parameter.add_gradient(|| gradient);
    }
    d_projected.to_kind(projected.kind()).contiguous()
}

pub fn steps(layer: &Delta, projected: &Tensor, states: &DeltaStates, lanes: &Lanes, runs: &Spans) -> Tensor {
    let (parameters, exact) = (layer.in_fp32(), projected.to_kind(Kind::Float));
    let operands = layer.operands(parameters.each_ref());
    let places = &lanes.lane_tables * lanes.tables.size()[1] + &lanes.positions;
    if runs.longest == 1 {
        return operands.step(&exact, states, &lanes.tables, &places).to_kind(projected.kind());
    }
    let mut mixed = Tensor::empty([exact.size()[0], layer.shape.value_width()], (Kind::Float, exact.device()));
    for round in 0..runs.longest as usize {
        let own = indices(runs.ranges.iter().filter_map(|run| run.clone().nth(round)), exact.device());
        let result = operands.step(&exact.index_select(0, &own), states, &lanes.tables, &places.index_select(0, &own));
        let _ = mixed.index_copy_(0, &own, &result);
    }
    mixed.to_kind(projected.kind())
}
