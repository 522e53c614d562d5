//! The operations in libtorch calls, for any device. Backward passes come from autograd, one operation at a time.

use tch::{Device, Kind, Tensor};

use super::pieces::Piece;
use super::{
    Activation, Attended, CacheWrite, Heads, Lanes, Norm, Normed, Ops, Purpose, Qkv, Rotation, Saved, Sinks, composed,
    gradients,
};
use crate::bridge::Softmaxed;
use crate::ops::packing::Spans;
use crate::{Compute, bridge, runtime};

pub struct Portable;

impl Ops for Portable {
    fn linear(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, _: Purpose) -> Tensor {
        for_product(x).linear(&for_product(weight), bias.map(for_product)).to_kind(x.kind())
    }

    fn linear_backward(&self, dy: &Tensor, weight: &Tensor) -> Tensor {
        for_product(dy).mm(&for_product(weight)).to_kind(dy.kind())
    }

    fn add_weight_gradient(&self, total: &Tensor, dy: &Tensor, x: &Tensor) {
        let [dy, x] = [dy, x].map(for_product);
        let mut total = total.shallow_clone();
        let _ = if x.kind() == Kind::Float { total.addmm_(&dy.tr(), &x) } else { total.g_add_(&dy.tr().mm(&x)) };
    }

    fn add_norm(&self, residual: &Tensor, change: Option<&Tensor>, Norm { weight, eps, offset }: Norm) -> Normed {
        let input = change.map_or_else(|| float(residual), |change| residual + change);
        Normed { output: rms_norm(&input, &(float(&weight.value) + offset), eps).to_kind(weight.value.kind()), input }
    }

    fn norm_backward(&self, dy: &Tensor, x: &Tensor, Norm { weight, eps, offset }: Norm, dx: &Tensor) -> Tensor {
        let [d_input, d_weight] =
            gradients(dy, [x, &(float(&weight.value) + offset)], |[x, weight]| rms_norm(x, weight, eps));
        weight.add_gradient(|| d_weight);
        dx.shallow_clone().g_add_(&d_input).to_kind(dy.kind())
    }

    fn rotate(&self, qkv: &Tensor, rotation: Rotation, cache: Option<CacheWrite>) -> Tensor {
        composed::rotate(self, turn, qkv, rotation, cache)
    }

    fn rotate_backward(&self, d_qkv: &Tensor, qkv: &Tensor, rotation: Rotation) {
        composed::rotate_backward(self, turn, d_qkv, qkv, rotation);
    }

    fn swiglu(&self, gate_up: &Tensor, activation: Activation) -> Tensor {
        let halves = gate_up.chunk(2, 1);
        match activation {
            Activation::Clamped { limit, .. } => {
                activate(&halves[0], activation) * (halves[1].clamp(-limit, limit) + 1.0)
            }
            _ => activate(&halves[0], activation) * &halves[1],
        }
    }

    fn swiglu_backward(&self, dy: &Tensor, gate_up: Tensor, activation: Activation) -> Tensor {
        let halves = gate_up.chunk(2, 1);
        let d_gate = match activation {
            Activation::Silu => halves[0].silu_backward(&(dy * &halves[1])),
            Activation::GeluTanh => halves[0].gelu_backward(&(dy * &halves[1]), "tanh"),
            Activation::Clamped { .. } => {
                let [gradient] = gradients(dy, [&float(&gate_up)], |[exact]| self.swiglu(exact, activation));
                return gradient.to_kind(gate_up.kind());
            }
        };
        Tensor::cat(&[d_gate, dy * activate(&halves[0], activation)], 1)
    }

    fn attend(&self, qkv: &Qkv, sinks: Sinks, queries: &Spans, keys: &Spans) -> Attended {
        let softmaxed = attention(by_head(qkv).each_ref(), qkv.heads, queries, keys, true);
        let Softmaxed { output, logsumexp } = with_sinks(softmaxed, sinks.map(|own| own.value.unsqueeze(1)));
        Attended { output: output.flatten(1, 2), saved: Saved::LogSumExp(logsumexp) }
    }

    fn attend_backward(
        &self,
        dy: &Tensor,
        qkv: &Qkv,
        sinks: Sinks,
        queries: &Spans,
        keys: &Spans,
        attended: &Attended,
    ) -> Qkv {
        let [q, k, v] = &by_head(qkv);
        let (dy, heads) = (dy.view_as(q), qkv.heads);
        if let (Some(sinks), Saved::LogSumExp(logsumexp)) = (sinks, &attended.saved) {
            sinks.add_gradient(|| {
                let along = (&dy * attended.output.view_as(q)).sum_dim_intlist(2, false, Kind::Float);
                -((sinks.value.unsqueeze(1) - logsumexp).exp() * along.tr()).sum_dim_intlist(1, false, Kind::Float)
            });
        }
        let by_head = match &attended.saved {
            // The output and its logsumexp count the sinks, so the other gradients come out right.
            Saved::LogSumExp(logsumexp) if has_flash(q) => {
                // The random state is read only for dropout, but must have the type that the forward pass gives it.
                let state = Tensor::zeros([2], (Kind::Int64, q.device()));
                Tensor::internal_flash_attention_backward(
                    &dy,
                    q,
                    k,
                    v,
                    &attended.output.view_as(q),
                    logsumexp,
                    &queries.starts,
                    &keys.starts,
                    queries.longest,
                    keys.longest,
                    0.0,
                    true,
                    &state,
                    &state,
                    heads.scale,
                    heads.window.map(|window| window - 1),
                    heads.window.map(|_| 0),
                )
                .into()
            }
            _ => plain_attention_backward(&dy, [q, k, v], heads, sinks, queries, keys),
        };
        let [q, k, v] = by_head.map(|gradient: Tensor| gradient.flatten(1, 2).contiguous());
        Qkv { q, k, v, heads }
    }

    fn attend_cached(&self, qkv: &Tensor, heads: Heads, sinks: Sinks, pool: &Tensor, lanes: &Lanes) -> Tensor {
        const MOST_COPIED: i64 = 1 << 27;
        let at_once = (MOST_COPIED / (lanes.longest * pool.size()[1])).max(1);
        let [qkv, tables, positions] = [qkv, &lanes.lane_tables, &lanes.positions].map(|all| all.split(at_once, 0));
        let some = |((qkv, lane_tables), positions)| {
            let lanes = Lanes { tables: lanes.tables.shallow_clone(), lane_tables, positions, longest: lanes.longest };
            attend_copies(qkv, heads, sinks, pool, &lanes)
        };
        Tensor::cat(&qkv.iter().zip(tables).zip(positions).map(some).collect::<Vec<_>>(), 0)
    }

    fn log_probs(&self, logits: &Tensor, targets: &Tensor, temperature: f64, with_entropy: bool) -> Tensor {
        let log_p = (float(logits) / temperature).log_softmax(1, Kind::Float);
        let chosen = log_p.gather(1, &targets.unsqueeze(1), false).squeeze_dim(1);
        if !with_entropy {
            return chosen;
        }
        Tensor::stack(&[chosen, -(log_p.exp() * &log_p).sum_dim_intlist(1, false, Kind::Float)], 1)
    }

    fn log_probs_backward(&self, dy: &Tensor, logits: Tensor, targets: &Tensor, temperature: f64) -> Tensor {
        if dy.dim() == 2 {
            let [gradient] = gradients(dy, [&logits], |[logits]| self.log_probs(logits, targets, temperature, true));
            return gradient;
        }
        let dy = dy.unsqueeze(1) / temperature;
        let mut gradient = (float(&logits) / temperature).softmax(1, Kind::Float);
        gradient.g_mul_(&-&dy).scatter_add_(1, &targets.unsqueeze(1), &dy).to_kind(logits.kind())
    }

    fn sample(&self, logits: &Tensor, draws: &Tensor) -> Tensor {
        let (temperature, uniform) = (draws.narrow(1, 0, 1), draws.narrow(1, 1, 1));
        let greedy = temperature.eq(0.0);
        let log_probs = (float(logits) / temperature.masked_fill(&greedy, 1.0)).log_softmax(1, Kind::Float);
        let probabilities = log_probs.exp();
        let cumulative = probabilities.cumsum(1, Kind::Double);
        let threshold = uniform.to_kind(Kind::Double) * cumulative.narrow(1, -1, 1);
        let drawn = cumulative.lt_tensor(&threshold).sum_dim_intlist(1, true, Kind::Int64);
        let token = logits.argmax(1, true).where_self(&greedy, &drawn);
        let entropy = probabilities.special_entr().sum_dim_intlist(1, true, Kind::Float);
        Tensor::cat(&[float(&token), log_probs.gather(1, &token, false), entropy], 1)
    }
}

/// On a processor with no bf16 arithmetic, libtorch multiplies bf16 hundreds of times more slowly than fp32.
fn for_product(operand: &Tensor) -> Tensor {
    if operand.device() == Device::Cpu && !runtime::cpu_has_bf16() { float(operand) } else { operand.shallow_clone() }
}

fn attend_copies(qkv: &Tensor, heads: Heads, sinks: Sinks, pool: &Tensor, lanes: &Lanes) -> Tensor {
    // Each lane's cache rows are copied out, and padded to one length with rows that are never looked at.
    let count = qkv.size()[0];
    let longest = heads.window.map_or(lanes.longest, |window| window.min(lanes.longest));
    let mut rows = lanes.tables.narrow(1, 0, lanes.longest).index_select(0, &lanes.lane_tables);
    let mut lengths = &lanes.positions + 1i64;
    if longest < lanes.longest {
        let first = (&lengths - longest).clamp_min(0).unsqueeze(1);
        rows = rows.gather(1, &(first + Tensor::arange(longest, (Kind::Int64, rows.device()))), false);
        lengths = lengths.clamp_max(longest);
    }
    let [q, k, v] = by_head(&heads.split(qkv, &pool.index_select(0, &rows.view(-1))));
    // The heads that share a key become rows of their own, so that each key is read once for all of them.
    let shared = heads.queries / heads.keys;
    let q = q.unflatten(1, [heads.keys, shared]).transpose(1, 2).flatten(0, 1);
    let (lengths, heads) = (lengths.to_kind(Kind::Int), Heads { window: None, ..heads });
    let queries = Spans::evenly_spaced(shared, lengths.full_like(shared));
    let softmaxed = attention([&q, &k, &v], heads, &queries, &Spans::evenly_spaced(longest, lengths), false);
    let Softmaxed { output, .. } =
        with_sinks(softmaxed, sinks.map(|own| own.value.view([-1, shared]).repeat([1, count])));
    output.unflatten(0, [count, shared]).transpose(1, 2).flatten(1, 3)
}

/// `sinks` go with the logsumexp `[heads, rows]`, or are one for all rows.
fn with_sinks(without: Softmaxed, sinks: Option<Tensor>) -> Softmaxed {
    let Some(sinks) = sinks else { return without };
    let logsumexp = without.logsumexp.logaddexp(&float(&sinks)).contiguous();
    let kept = (without.logsumexp - &logsumexp).exp().tr().unsqueeze(2);
    Softmaxed { output: (&without.output * kept).to_kind(without.output.kind()).contiguous(), logsumexp }
}

fn float(x: &Tensor) -> Tensor {
    x.to_kind(Kind::Float)
}

fn rms_norm(x: &Tensor, weight: &Tensor, eps: f64) -> Tensor {
    x.rms_norm(weight.size(), Some(weight), eps)
}

fn activate(gate: &Tensor, activation: Activation) -> Tensor {
    match activation {
        Activation::Silu => gate.silu(),
        Activation::GeluTanh => gate.gelu("tanh"),
        Activation::Clamped { slope, limit } => (gate.clamp_max(limit) * slope).silu() / slope,
    }
}

fn turn(x: &Tensor, size: i64, cos: &Tensor, sin: &Tensor) {
    let mut pairs = x.unflatten(1, [-1, size]).narrow(2, 0, 2 * cos.size()[1]).unflatten(2, [2, -1]);
    let (a, b) = (pairs.select(2, 0), pairs.select(2, 1));
    let (cos, sin) = (cos.unsqueeze(1), sin.unsqueeze(1));
    pairs.copy_(&Tensor::stack(&[&a * &cos - &b * &sin, &b * &cos + &a * &sin], 2));
}

/// Each as `[rows, heads, size]`.
pub(super) fn by_head(Qkv { q, k, v, heads }: &Qkv) -> [Tensor; 3] {
    [q, k, v].map(|x| x.unflatten(1, [-1, heads.size]))
}

fn has_flash(q: &Tensor) -> bool {
    Compute { device: q.device(), kind: q.kind() }.has_flash(q.size()[2])
}

/// The output `[rows, heads, size]` and its logsumexp `[heads, rows]`.
fn attention(qkv: [&Tensor; 3], heads: Heads, queries: &Spans, keys: &Spans, causal: bool) -> Softmaxed {
    if has_flash(qkv[0]) {
        return bridge::flash_attention(qkv, heads, queries, keys, causal);
    }
    let Some(pieces) = Piece::all(heads, queries, keys) else {
        return plain_attention(qkv, heads, queries, keys, causal);
    };
    let attend = |piece: &Piece| {
        let [queries, keys] = piece.spans(qkv[0].device());
        let Softmaxed { output, logsumexp } = plain_attention(piece.of(qkv).each_ref(), heads, &queries, &keys, causal);
        (output, logsumexp)
    };
    let (outputs, logsumexps): (Vec<_>, Vec<_>) = pieces.iter().map(attend).unzip();
    Softmaxed { output: Tensor::cat(&outputs, 0), logsumexp: Tensor::cat(&logsumexps, 1) }
}

fn plain_attention_backward(
    dy: &Tensor,
    qkv: [&Tensor; 3],
    heads: Heads,
    sinks: Sinks,
    queries: &Spans,
    keys: &Spans,
) -> [Tensor; 3] {
    let at_once = |dy: &Tensor, qkv: [&Tensor; 3], queries: &Spans, keys: &Spans| {
        let sinks = || sinks.map(|own| own.value.unsqueeze(1));
        gradients(dy, qkv, |qkv| with_sinks(plain_attention(qkv, heads, queries, keys, true), sinks()).output)
    };
    let Some(pieces) = Piece::all(heads, queries, keys) else { return at_once(dy, qkv, queries, keys) };
    let totals = qkv.map(|x| Tensor::zeros(x.size(), (Kind::Float, x.device())));
    for piece in pieces {
        let [queries, keys] = piece.spans(dy.device());
        let own = at_once(&piece.of_queries(dy), piece.of(qkv).each_ref(), &queries, &keys);
        piece.of(totals.each_ref()).iter_mut().zip(own).for_each(|(total, own)| *total += own);
    }
    totals.map(|total| total.to_kind(qkv[0].kind()))
}

/// The reference: pads every span to the longest, and masks.
fn plain_attention([q, k, v]: [&Tensor; 3], heads: Heads, queries: &Spans, keys: &Spans, causal: bool) -> Softmaxed {
    // Each span's rows `[spans, longest]`, repeating its last, and which of them are real.
    let pad = |spans: &Spans| {
        let offsets = Tensor::arange(spans.longest, (Kind::Int64, q.device())).unsqueeze(0);
        let (starts, lengths) = (spans.starts.slice(0, 0, -1, 1).unsqueeze(1), spans.lengths.unsqueeze(1));
        (starts + offsets.minimum(&(&lengths - 1)), offsets.lt_tensor(&lengths))
    };
    let ((query_rows, real_queries), (key_rows, real_keys)) = (pad(queries), pad(keys));
    let gather = |x: &Tensor, rows: &Tensor| {
        let padded = float(&x.index(&[Some(rows)])).transpose(1, 2);
        padded.repeat_interleave_self_int(q.size()[1] / x.size()[1], 1, None)
    };
    let mut visible = real_keys.unsqueeze(1);
    if causal {
        let before_end = |rows: &Tensor| rows.narrow(1, -1, 1) - rows;
        let age = before_end(&key_rows).unsqueeze(1) - before_end(&query_rows).unsqueeze(2);
        visible = visible.logical_and(&age.ge(0)).logical_and(&age.lt(heads.window.unwrap_or(i64::MAX)));
    }
    let scores = gather(q, &query_rows).matmul(&gather(k, &key_rows).transpose(2, 3)) * heads.scale;
    let scores = scores.masked_fill(&visible.logical_not().unsqueeze(1), f64::NEG_INFINITY);
    // Spans that only the device knows are all as long, and a mask would make the host wait for their rows' count.
    let unpad = |x: Tensor| match queries.ranges.is_empty() {
        true => x.transpose(1, 2).flatten(0, 1),
        false => x.transpose(1, 2).index(&[Some(&real_queries)]),
    };
    let out = scores.softmax(3, Kind::Float).matmul(&gather(v, &key_rows));
    Softmaxed { output: unpad(out).to_kind(q.kind()), logsumexp: unpad(scores.logsumexp(3, false)).tr() }
}
