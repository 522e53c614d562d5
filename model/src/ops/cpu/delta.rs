//! Linear attention for sampling, one token after another. A head's state stays in the cache for a whole run of tokens,
//! and no bit of a token's result depends on the other sequences.

use std::ops::Range;

use tch::Tensor;

use super::rows::{Rows, empty, floats, int32s, integers, parallel};
use super::vector::{dot, inverse_rms, map, openness, zip};
use crate::architecture::spec::DeltaShape;
use crate::ops::delta::UNIT_EPS;
use crate::ops::packing::Spans;
use crate::ops::{Delta, DeltaStates, Lanes};

/// Tokens of one sequence, with the rows of the states that it starts from and ends in.
struct Run {
    rows: Range<usize>,
    from: Option<usize>,
    to: usize,
}

/// What the delta rule takes for one token and one head.
struct Token<'a> {
    queries: &'a [f32],
    keys: &'a [f32],
    /// It is overwritten.
    values: &'a mut [f32],
    decay: f32,
    strength: f32,
}

pub fn steps(layer: &Delta, projected: &Tensor, states: &DeltaStates, lanes: &Lanes, runs: &Spans) -> Tensor {
    let (tables, width) = (int32s(&lanes.tables), lanes.tables.size()[1]);
    let (lane_tables, positions) = (integers(&lanes.lane_tables), integers(&lanes.positions));
    let row = |lane: usize, back: i64| tables[(lane_tables[lane] * width + positions[lane] - back) as usize] as usize;
    let run = |bounds: &[i32]| {
        let rows = bounds[0] as usize..bounds[1] as usize;
        Run { from: (positions[rows.start] > 0).then(|| row(rows.start, 1)), to: row(rows.end - 1, 0), rows }
    };
    take_in(layer, projected, states, &Vec::from_iter(int32s(&runs.starts).windows(2).map(run)))
}

#[inline(always)]
fn silu(x: &mut [f32], spare: &mut [f32]) {
    let open = &mut spare[..x.len()];
    openness(x, (1.0, 0.0), open);
    zip(x, open, |x, open| x * open);
}

#[inline(always)]
fn scale_to(x: &mut [f32], length: f32) {
    let scale = length / (dot(x, x) + UNIT_EPS as f32).sqrt();
    map(x, |x| x * scale);
}

#[inline(always)]
fn delta_rule(state: &mut [f32], Token { queries, keys, values: news, decay, strength }: Token, recalled: &mut [f32]) {
    for (row, key) in state.chunks_exact(news.len()).zip(keys) {
        zip(news, row, |news, known| news - key * decay * known);
    }
    recalled.fill(0.0);
    for ((row, key), query) in state.chunks_exact_mut(news.len()).zip(keys).zip(queries) {
        let written = key * strength;
        zip(row, news, |known, news| known * decay + written * news);
        zip(recalled, row, |sum, known| sum + query * known);
    }
}

fn take_in(layer: &Delta, projected: &Tensor, states: &DeltaStates, runs: &[Run]) -> Tensor {
    let DeltaShape { key_heads, value_heads, key_size, value_size, taps } = layer.shape;
    let [key_heads, heads, key_size, value_size, taps] =
        [key_heads, value_heads, key_size, value_size, taps].map(|size| size as usize);
    let (width, gates_at) = (layer.shape.head_width() as usize, layer.shape.convolved_width() as usize);
    // `[heads, taps, head width]`.
    let convolution = floats(&layer.by_head(&layer.convolution.value.squeeze_dim(1).tr()).transpose(0, 1));
    let [log_rate, decay_bias, norm] = [&layer.log_rate, &layer.decay_bias, &layer.norm].map(|own| floats(&own.value));
    let [histories, matrices] = [&states.histories, &states.matrices].map(|all| all.flatten(0, 1).flatten(1, 2));
    let (x, histories, matrices) = (Rows::new(projected), Rows::new(&histories), Rows::new(&matrices));
    let mixed = empty(x.count, heads * value_size, projected.kind());
    let (out, eps) = (Rows::new(&mixed), layer.norm_eps);
    parallel(
        runs.len() * heads,
        [matrices.width, taps * width, width, width, value_size],
        #[inline(always)]
        |task, [state, window, token, spare, recalled]| {
            let (Run { rows, from, to }, head) = (&runs[task / heads], task % heads);
            if let Some(from) = from {
                matrices.read(from * heads + head, 0, state);
                histories.read(from * heads + head, 0, &mut window[width..]);
            } else {
                state.fill(0.0);
                window.fill(0.0);
            }
            let queries_at = head / (heads / key_heads) * key_size;
            for row in rows.clone() {
                window.copy_within(width.., 0);
                let newest = &mut window[(taps - 1) * width..];
                x.read(row, queries_at, &mut newest[..key_size]);
                x.read(row, queries_at + key_heads * key_size, &mut newest[key_size..2 * key_size]);
                x.read(row, 2 * key_heads * key_size + head * value_size, &mut newest[2 * key_size..]);
                token.fill(0.0);
                for (inputs, weights) in window.chunks(width).zip(convolution[head * taps * width..].chunks(width)) {
                    for ((sum, input), weight) in token.iter_mut().zip(inputs).zip(weights) {
                        *sum += input * weight;
                    }
                }
                silu(token, spare);
                let (queries, rest) = token.split_at_mut(key_size);
                let (keys, values) = rest.split_at_mut(key_size);
                scale_to(queries, (key_size as f32).sqrt().recip());
                scale_to(keys, 1.0);

                let [mut strength, mut decay] = [[0.0]; 2];
                x.read(row, gates_at + heads * value_size + head, &mut strength);
                x.read(row, gates_at + heads * value_size + heads + head, &mut decay);
                let biased = decay[0] + decay_bias[head];
                let decay = (-log_rate[head].exp() * if biased > 20.0 { biased } else { biased.exp().ln_1p() }).exp();
                let strength = 1.0 / (1.0 + (-strength[0]).exp());
                delta_rule(state, Token { queries, keys, values, decay, strength }, recalled);

                let (gates, scale) = (values, inverse_rms(recalled, eps));
                x.read(row, gates_at + head * value_size, gates);
                silu(gates, spare);
                zip(recalled, &norm, |recalled, weight| recalled * scale * weight);
                zip(recalled, gates, |normed, gate| normed * gate);
                out.write(row, head * value_size, recalled);
            }
            matrices.write(to * heads + head, 0, state);
            histories.write(to * heads + head, 0, &window[width..]);
        },
    );
    mixed
}
