//! The operations as fused CPU kernels. libtorch needs several passes over memory for each, and has no attention
//! over packed sequences on the CPU.
#![allow(unsafe_code)]

mod attention;
mod logits;
pub mod product;
mod rows;
mod tile;
mod vector;

use rows::{Rows, parallel};
use tch::{Device, Kind, Tensor};
use vector::{dot, exp, zip};

use super::{Ops, Qkv};
use crate::packing::Spans;

pub struct Cpu;

fn empty(rows: usize, width: usize, kind: Kind) -> Tensor {
    Tensor::empty([rows as i64, width as i64], (kind, Device::Cpu))
}

fn floats(vector: &Tensor) -> Vec<f32> {
    let mut values = vec![0.0; vector.numel()];
    Rows::new(&vector.contiguous().view([1, -1])).read(0, 0, &mut values);
    values
}

#[inline(always)]
fn inverse_rms(x: &[f32], eps: f64) -> f32 {
    (dot(x, x) / x.len() as f32 + eps as f32).sqrt().recip()
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

impl Ops for Cpu {
    fn accumulate(&self, total: &Tensor, x: &Tensor) {
        let (total, x) = (total.atleast_2d(), x.atleast_2d());
        let (total, x) = (Rows::new(&total), Rows::new(&x));
        parallel(
            x.count,
            [x.width; 2],
            #[inline(always)]
            |row, [sum, term]| {
                total.read(row, 0, sum);
                x.read(row, 0, term);
                zip(sum, term, |sum, term| sum + term);
                total.write(row, 0, sum);
            },
        );
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, eps: f64) -> Tensor {
        let x = Rows::new(x);
        let result = empty(x.count, x.width, weight.kind());
        let (y, weight) = (Rows::new(&result), floats(weight));
        parallel(
            x.count,
            [x.width],
            #[inline(always)]
            |row, [values]| {
                x.read(row, 0, values);
                let scale = inverse_rms(values, eps);
                zip(values, &weight, |x, weight| x * scale * weight);
                y.write(row, 0, values);
            },
        );
        result
    }

    fn rms_norm_backward(&self, dy: &Tensor, x: &Tensor, weight: &Tensor, eps: f64, totals: [&Tensor; 2]) {
        // The weight's gradient is summed in fixed blocks of rows, so that threads cannot change its rounding.
        const BLOCK: usize = 32;
        let (dy, x, dx, weight) = (Rows::new(dy), Rows::new(x), Rows::new(totals[0]), floats(weight));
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
                    let scale = inverse_rms(unit, eps);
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
        self.accumulate(totals[1], &block_sums.sum_dim_intlist(0, false, Kind::Float));
    }

    fn rotate(&self, x: &Tensor, cos: &Tensor, sin: &Tensor) {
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
                for head in values.chunks_exact_mut(2 * half) {
                    let (first, second) = head.split_at_mut(half);
                    for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(&*cos).zip(&*sin) {
                        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                    }
                }
                x.write(row, 0, values);
            },
        );
    }

    fn swiglu(&self, gate_up: &Tensor) -> Tensor {
        let x = Rows::new(gate_up);
        let result = empty(x.count, x.width / 2, gate_up.kind());
        let y = Rows::new(&result);
        parallel(
            x.count,
            [y.width; 2],
            #[inline(always)]
            |row, [gate, up]| {
                x.read(row, 0, gate);
                x.read(row, y.width, up);
                zip(
                    gate,
                    up,
                    #[inline(always)]
                    |gate, up| gate * sigmoid(gate) * up,
                );
                y.write(row, 0, gate);
            },
        );
        result
    }

    fn swiglu_backward(&self, dy: &Tensor, gate_up: &Tensor) -> Tensor {
        let result = gate_up.empty_like();
        let (dy, x, dx) = (Rows::new(dy), Rows::new(gate_up), Rows::new(&result));
        parallel(
            x.count,
            [dy.width; 3],
            #[inline(always)]
            |row, [gate, up, gradient]| {
                x.read(row, 0, gate);
                x.read(row, dy.width, up);
                dy.read(row, 0, gradient);
                for ((gate, up), gradient) in gate.iter_mut().zip(&mut *up).zip(&*gradient) {
                    let open = sigmoid(*gate);
                    (*gate, *up) = (gradient * *up * open * (1.0 + *gate * (1.0 - open)), gradient * *gate * open);
                }
                dx.write(row, 0, gate);
                dx.write(row, dy.width, up);
            },
        );
        result
    }

    fn attend(&self, qkv: Qkv, queries: &Spans, keys: &Spans) -> [Tensor; 2] {
        // The backward pass computes its probabilities again, and needs no logsumexp.
        [attention::forward(qkv, queries, keys), Tensor::new()]
    }

    fn attend_backward(&self, dy: &Tensor, qkv: Qkv, queries: &Spans, keys: &Spans, _: &[Tensor; 2]) -> [Tensor; 3] {
        attention::backward(dy, qkv, queries, keys)
    }

    fn attend_cached(&self, qkv: Qkv, spans: [&Spans; 2]) -> Tensor {
        attention::cached(qkv, spans)
    }

    fn log_probs(&self, logits: &Tensor, targets: &Tensor, temperature: f64) -> Tensor {
        logits::log_probs(logits, targets, temperature)
    }

    fn log_probs_backward(&self, dy: &Tensor, logits: Tensor, targets: &Tensor, temperature: f64) -> Tensor {
        logits::log_probs_backward(dy, &logits, targets, temperature);
        logits
    }

    fn sample(&self, logits: &Tensor, draws: &Tensor) -> Tensor {
        logits::sample(logits, draws)
    }
}
