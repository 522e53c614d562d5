//! The operations as fused CPU kernels. libtorch needs several passes over memory for each, and has no attention
//! over packed sequences on the CPU.
#![allow(unsafe_code)]

mod attention;
mod cached;
mod delta;
mod integers;
mod logits;
mod panels;
mod product;
mod quantized;
mod rows;
mod simd;
mod stretches;
#[cfg(test)]
mod tests;
mod tile;
mod vector;

use integers::Tiles;
pub use product::{PackedWeight, Products};
pub use quantized::quantize;
use rows::{Rows, empty, floats, integers, parallel};
use tch::{Kind, Tensor};
use vector::{dot, inverse_rms, openness, zip};

use super::{
    Activation, Attended, CacheWrite, Delta, DeltaStates, Extensions, Gated, Heads, Lanes, Norm, Normed, Ops, Portable,
    Purpose, Qkv, Quantized, Rotation, Saved, Sinks, composed, groups,
};
use crate::ops::packing::Spans;
use crate::runtime::instructions::Isa;

pub struct Cpu;

fn offset_floats(vector: &Tensor, offset: f64) -> Vec<f32> {
    floats(vector).into_iter().map(|value| value + offset as f32).collect()
}

fn scores_of(sinks: Sinks) -> Vec<f32> {
    sinks.map(|sinks| floats(&sinks.value)).unwrap_or_default()
}

/// Holds gates and values within the activation's bounds, if it has any.
#[inline(always)]
fn bound(gate: &mut [f32], up: &mut [f32], activation: Activation) {
    if let Activation::Clamped { .. } = activation {
        let (limit, shift) = (activation.bounds().0 as f32, activation.bounds().1 as f32);
        vector::map(gate, |gate| if gate > limit { limit } else { gate });
        vector::map(up, |up| up.clamp(-limit, limit) + shift);
    }
}

fn coefficients(activation: Activation) -> (f32, f32) {
    let (slope, cubic) = activation.coefficients();
    (slope as f32, cubic as f32)
}

/// libtorch's rounds the ragged end of a tensor in another way than the rest.
fn sigmoid(x: &Tensor) -> Tensor {
    let rows = Rows::new(x);
    let result = empty(rows.count, rows.width, x.kind());
    let y = Rows::new(&result);
    parallel(
        y.count,
        [y.width; 2],
        #[inline(always)]
        |row, [values, open]| {
            rows.read(row, 0, values);
            openness(values, (1.0, 0.0), open);
            y.write(row, 0, open);
        },
    );
    result
}

fn turn(x: &Tensor, size: i64, cos: &Tensor, sin: &Tensor) {
    let (x, cosines, sines) = (Rows::new(x), Rows::new(cos), Rows::new(sin));
    let half = cosines.width;
    parallel(
        x.count,
        [x.width, half, half],
        #[inline(always)]
        |row, [values, cos, sin]| {
            x.read(row, 0, values);
            cosines.read(row, 0, cos);
            sines.read(row, 0, sin);
            for head in values.chunks_exact_mut(size as usize) {
                let (first, second) = head.split_at_mut(half);
                for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(&*cos).zip(&*sin) {
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            }
            x.write(row, 0, values);
        },
    );
}

impl Ops for Cpu {
    /// They are over a quarter of what a block would keep, and beside a CPU's products they take next to no time.
    fn recomputes_cheap_results(&self) -> bool {
        true
    }

    fn linear(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, _: Purpose) -> Tensor {
        Products::best().forward(x, weight, bias)
    }

    fn linear_backward(&self, dy: &Tensor, weight: &Tensor) -> Tensor {
        Products::best().backward(dy, weight)
    }

    fn add_weight_gradient(&self, total: &Tensor, dy: &Tensor, x: &Tensor) {
        Products::best().accumulate(total, dy, x);
    }

    fn widen(&self, weight: &Quantized, kind: Kind) -> Tensor {
        quantized::widen(weight, kind)
    }

    fn quantized_linear(&self, x: &Tensor, weight: &Quantized, bias: Option<&Tensor>, _: Purpose) -> Tensor {
        quantized::product(Tiles::new(Isa::current()), x, weight, bias, &[(0, 0, x.size()[0])])
    }

    fn grouped_quantized_linear(&self, x: &Tensor, weights: &Quantized, ends: &Tensor, _: Purpose) -> Tensor {
        quantized::product(Tiles::new(Isa::current()), x, weights, None, &groups(ends))
    }

    fn mix_rows(&self, x: &Tensor, places: &Tensor, weights: &Tensor) -> Tensor {
        let (kind, x, weights, places) = (x.kind(), Rows::new(x), Rows::new(weights), integers(&places.view(-1)));
        let result = empty(weights.count, x.width, kind);
        let y = Rows::new(&result);
        parallel(
            y.count,
            [x.width; 2],
            #[inline(always)]
            |row, [sum, term]| {
                sum.fill(0.0);
                for (place, weight) in places[row * weights.width..].iter().zip(weights.floats(row)) {
                    x.read(*place as usize, 0, term);
                    zip(sum, term, |sum, term| sum + term * weight);
                }
                y.write(row, 0, sum);
            },
        );
        result
    }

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

    /// A head's state stays in the cache, so token by token is the fastest way here.
    fn delta_extend(
        &self,
        layer: &Delta,
        projected: &Tensor,
        states: &DeltaStates,
        lanes: &Lanes,
        new: &Extensions,
    ) -> Tensor {
        delta::steps(layer, projected, states, lanes, &new.spans(projected.device()))
    }

    fn take_gates(&self, projected: &Tensor, heads: Heads) -> Gated {
        composed::take_gates(projected, heads, sigmoid)
    }

    fn add_norm(&self, residual: &Tensor, change: Option<&Tensor>, Norm { weight, eps, offset }: Norm) -> Normed {
        let x = Rows::new(residual);
        let input = change.map_or_else(|| residual.shallow_clone(), |_| empty(x.count, x.width, Kind::Float));
        let output = empty(x.count, x.width, weight.value.kind());
        let (change, sum, y) = (change.map(Rows::new), Rows::new(&input), Rows::new(&output));
        let weight = offset_floats(&weight.value, offset);
        parallel(
            x.count,
            [x.width; 2],
            #[inline(always)]
            |row, [values, term]| {
                x.read(row, 0, values);
                if let Some(change) = change {
                    change.read(row, 0, term);
                    zip(values, term, |x, term| x + term);
                    sum.write(row, 0, values);
                }
                let scale = inverse_rms(values, eps);
                zip(values, &weight, |x, weight| x * scale * weight);
                y.write(row, 0, values);
            },
        );
        Normed { input, output }
    }

    fn norm_backward(&self, dy: &Tensor, x: &Tensor, norm: Norm, d_total: &Tensor) -> Tensor {
        // The weight's gradient is summed in fixed blocks of rows, so that threads cannot change its rounding.
        const BLOCK: usize = 32;
        let (kind, weight) = (dy.kind(), offset_floats(&norm.weight.value, norm.offset));
        let (dy, x, dx) = (Rows::new(dy), Rows::new(x), Rows::new(d_total));
        let block_sums = empty(x.count.div_ceil(BLOCK), x.width, Kind::Float);
        let sums = Rows::new(&block_sums);
        parallel(
            sums.count,
            [x.width; 4],
            #[inline(always)]
            |block, [unit, gradient, total, sum]| {
                sum.fill(0.0);
                for row in block * BLOCK..x.count.min((block + 1) * BLOCK) {
                    x.read(row, 0, unit);
                    dy.read(row, 0, gradient);
                    dx.read(row, 0, total);
                    let scale = inverse_rms(unit, norm.eps);
                    vector::map(unit, |x| x * scale);
                    for ((sum, gradient), unit) in sum.iter_mut().zip(&*gradient).zip(&*unit) {
                        *sum += gradient * unit;
                    }
                    zip(gradient, &weight, |gradient, weight| gradient * weight);
                    let along = dot(gradient, unit) / x.width as f32;
                    zip(gradient, unit, |gradient, unit| (gradient - unit * along) * scale);
                    zip(total, gradient, |total, gradient| total + gradient);
                    dx.write(row, 0, total);
                }
                sums.write(block, 0, sum);
            },
        );
        norm.weight.add_gradient(|| block_sums.sum_dim_intlist(0, false, Kind::Float));
        d_total.to_kind(kind)
    }

    fn rotate(&self, qkv: &Tensor, rotation: Rotation, cache: Option<CacheWrite>) -> Tensor {
        let rotated = composed::rotate(self, turn, qkv, rotation, None);
        if let Some(CacheWrite { pool, rows }) = cache {
            // libtorch would copy a cell at a time.
            let (new, pool) = (rotation.heads.keys_and_values(&rotated), Rows::new(pool));
            let (new, mut values) = (Rows::new(&new), vec![0.0; pool.width]);
            vector::widest(
                #[inline(always)]
                || {
                    for (index, row) in integers(rows).into_iter().enumerate() {
                        new.read(index, 0, &mut values);
                        pool.write(row as usize, 0, &values);
                    }
                },
            );
        }
        rotated
    }

    fn rotate_backward(&self, d_qkv: &Tensor, qkv: &Tensor, rotation: Rotation) {
        composed::rotate_backward(self, turn, d_qkv, qkv, rotation);
    }

    fn swiglu(&self, gate_up: &Tensor, activation: Activation) -> Tensor {
        let x = Rows::new(gate_up);
        let result = empty(x.count, x.width / 2, gate_up.kind());
        let (y, coefficients) = (Rows::new(&result), coefficients(activation));
        parallel(
            x.count,
            [y.width; 3],
            #[inline(always)]
            |row, [gate, up, open]| {
                x.read(row, 0, gate);
                x.read(row, y.width, up);
                bound(gate, up, activation);
                openness(gate, coefficients, open);
                for ((gate, up), open) in gate.iter_mut().zip(&*up).zip(&*open) {
                    *gate = *gate * open * up;
                }
                y.write(row, 0, gate);
            },
        );
        result
    }

    fn swiglu_backward(&self, dy: &Tensor, gate_up: Tensor, activation: Activation) -> Tensor {
        let (dy, x, (slope, cubic)) = (Rows::new(dy), Rows::new(&gate_up), coefficients(activation));
        parallel(
            x.count,
            [dy.width; 4],
            #[inline(always)]
            |row, [gate, up, gradient, open]| {
                x.read(row, 0, gate);
                x.read(row, dy.width, up);
                dy.read(row, 0, gradient);
                bound(gate, up, activation);
                openness(gate, (slope, cubic), open);
                for (((gate, up), gradient), open) in gate.iter_mut().zip(&mut *up).zip(&*gradient).zip(&*open) {
                    let curve = cubic * *gate * *gate;
                    let rise = 1.0 + *gate * (1.0 - open) * (slope + 3.0 * curve);
                    (*gate, *up) = (gradient * *up * open * rise, gradient * *gate * open);
                }
                if let Activation::Clamped { limit, .. } = activation {
                    x.read(row, 0, open);
                    zip(gate, open, |gradient, gate| if gate > limit as f32 { 0.0 } else { gradient });
                    x.read(row, dy.width, open);
                    zip(up, open, |gradient, up| if up.abs() > limit as f32 { 0.0 } else { gradient });
                }
                x.write(row, 0, gate);
                x.write(row, dy.width, up);
            },
        );
        gate_up
    }

    fn attend(&self, qkv: &Qkv, sinks: Sinks, queries: &Spans, keys: &Spans) -> Attended {
        // The backward pass computes its probabilities again.
        Attended { output: attention::forward(qkv, &scores_of(sinks), queries, keys), saved: Saved::Nothing }
    }

    fn attend_backward(
        &self,
        dy: &Tensor,
        qkv: &Qkv,
        sinks: Sinks,
        queries: &Spans,
        keys: &Spans,
        _: &Attended,
    ) -> Qkv {
        let ([q, k, v], of_sinks) = attention::backward(dy, qkv, &scores_of(sinks), queries, keys);
        sinks.inspect(|sinks| sinks.add_gradient(|| of_sinks.sum_dim_intlist(0, false, Kind::Float)));
        Qkv { q, k, v, heads: qkv.heads }
    }

    fn attend_cached(&self, qkv: &Tensor, heads: Heads, sinks: Sinks, pool: &Tensor, lanes: &Lanes) -> Tensor {
        cached::attend(&heads.split(qkv, pool), &scores_of(sinks), lanes)
    }

    fn log_probs(&self, logits: &Tensor, targets: &Tensor, temperature: f64, with_entropy: bool) -> Tensor {
        if with_entropy {
            return Portable.log_probs(logits, targets, temperature, true);
        }
        logits::log_probs(logits, targets, temperature)
    }

    fn log_probs_backward(&self, dy: &Tensor, logits: Tensor, targets: &Tensor, temperature: f64) -> Tensor {
        if dy.dim() == 2 {
            return Portable.log_probs_backward(dy, logits, targets, temperature);
        }
        logits::log_probs_backward(dy, &logits, targets, temperature);
        logits
    }

    fn sample(&self, logits: &Tensor, draws: &Tensor) -> Tensor {
        logits::sample(logits, draws)
    }
}
