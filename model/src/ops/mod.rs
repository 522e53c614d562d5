//! The operations that the decoder is made of, each with its backward pass.
//!
//! [`portable`] says it in libtorch calls, which is what GPUs run and what the CPU kernels are tested against.
//! Every matrix is `[rows, width]` with contiguous rows. Unless stated, results have their first input's type.

mod cpu;
mod portable;
#[cfg(test)]
mod tests;

pub use cpu::product;
#[cfg(test)]
pub use portable::Portable;
use tch::{Device, Tensor};

use crate::packing::Spans;

/// Queries `[rows, heads * size]`, and keys and values `[key rows, kv heads * size]`.
#[derive(Clone, Copy)]
pub struct Qkv<'a> {
    pub q: &'a Tensor,
    pub k: &'a Tensor,
    pub v: &'a Tensor,
    pub head_size: i64,
}

pub trait Ops: Sync {
    /// `total += x`, where `total` is fp32.
    fn accumulate(&self, total: &Tensor, x: &Tensor);

    /// Normalises each row, and gives it the type of `weight`.
    fn rms_norm(&self, x: &Tensor, weight: &Tensor, eps: f64) -> Tensor;

    /// Adds the gradients of `x` and of `weight` to the two fp32 `totals`.
    fn rms_norm_backward(&self, dy: &Tensor, x: &Tensor, weight: &Tensor, eps: f64, totals: [&Tensor; 2]);

    /// Turns each head of `x` in place, by angles `[rows, size / 2]`. Turning back is the backward pass.
    fn rotate(&self, x: &Tensor, cos: &Tensor, sin: &Tensor);

    /// `silu(gate) * up`, from `[rows, gate and up]`.
    fn swiglu(&self, gate_up: &Tensor) -> Tensor;

    fn swiglu_backward(&self, dy: &Tensor, gate_up: &Tensor) -> Tensor;

    /// Causal attention of each query span over its key span, which ends with the queries' own tokens.
    /// Returns the output, and whatever the backward pass needs besides.
    fn attend(&self, qkv: Qkv, queries: &Spans, keys: &Spans) -> [Tensor; 2];

    /// The gradients of `q`, `k` and `v`.
    fn attend_backward(&self, dy: &Tensor, qkv: Qkv, queries: &Spans, keys: &Spans, saved: &[Tensor; 2])
    -> [Tensor; 3];

    /// Attention of each row over two spans of the cache: its prompt's and its own.
    fn attend_cached(&self, qkv: Qkv, spans: [&Spans; 2]) -> Tensor;

    /// The fp32 log-probability of each row's target, at this temperature.
    fn log_probs(&self, logits: &Tensor, targets: &Tensor, temperature: f64) -> Tensor;

    /// The gradient of the logits, which may be overwritten, from that of the log-probabilities.
    fn log_probs_backward(&self, dy: &Tensor, logits: Tensor, targets: &Tensor, temperature: f64) -> Tensor;

    /// Draws a token for each row from `draws` `[rows, 2]`, a temperature and a uniform number. Returns fp32
    /// `[rows, 3]`: the token, its log-probability and the entropy. Temperature 0 takes the likeliest token, and
    /// reports on temperature 1.
    fn sample(&self, logits: &Tensor, draws: &Tensor) -> Tensor;
}

pub fn for_device(device: Device) -> &'static dyn Ops {
    if device == Device::Cpu { &cpu::Cpu } else { &portable::Portable }
}
