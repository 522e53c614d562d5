//! The calls that go to cuBLAS and to flash attention.
//!
//! On a CPU, the CPU's own kernels stand in for them. Like those libraries, they give a row the same bits in any batch, and
//! keep no scores.

use tch::{Device, Kind, Tensor};

use crate::device::simulated;
use crate::ops::cpu::Cpu;
use crate::ops::packing::Spans;
use crate::ops::{Attended, Ops, Portable, Purpose, Qkv, Sinks};
use crate::{runtime, trace};

fn flash(device: Device) -> &'static dyn Ops {
    if device.is_cuda() { &Portable } else { &Cpu }
}

pub fn attend(qkv: &Qkv, sinks: Sinks, queries: &Spans, keys: &Spans) -> Attended {
    flash(qkv.q.device()).attend(qkv, sinks, queries, keys)
}

/// The gradients have the type of `dy`.
pub fn attend_backward(
    dy: &Tensor,
    qkv: &Qkv,
    sinks: Sinks,
    queries: &Spans,
    keys: &Spans,
    attended: &Attended,
) -> Qkv {
    let Qkv { q, k, v, heads } = flash(dy.device()).attend_backward(dy, qkv, sinks, queries, keys, attended);
    let [q, k, v] = [q, k, v].map(|gradient| gradient.to_kind(dy.kind()));
    Qkv { q, k, v, heads }
}

/// Below 16 rows cuBLAS sums in another order, so a deterministic process pads the sampler's products to that.
pub fn fewest_rows() -> i64 {
    if runtime::is_deterministic() { 16 } else { 1 }
}

pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, purpose: Purpose) -> Tensor {
    let rows = x.size()[0];
    if purpose == Purpose::Sampling && rows < fewest_rows() {
        let padded = x.constant_pad_nd([0, 0, 0, fewest_rows() - rows]);
        return linear(&padded, weight, bias, purpose).narrow(0, 0, rows);
    }
    if x.device().is_cuda() {
        return x.linear(weight, bias);
    }
    if !simulated::is_capturing() {
        return trace::as_one("product", || Cpu.linear(x, weight, bias, purpose));
    }
    let y = Tensor::empty([rows, weight.size()[0]], (x.kind(), x.device()));
    let product = move |tensors: &[Tensor]| {
        tensors[0].shallow_clone().copy_(&Cpu.linear(&tensors[1], &tensors[2], tensors.get(3), purpose));
        Ok(())
    };
    simulated::launch(&Vec::from_iter([&y, x, weight].into_iter().chain(bias)), product).expect("it is only recorded");
    y
}

pub fn linear_backward(dy: &Tensor, weight: &Tensor) -> Tensor {
    if dy.device().is_cuda() { dy.mm(weight) } else { trace::as_one("product", || Cpu.linear_backward(dy, weight)) }
}

pub fn add_weight_gradient(total: &Tensor, dy: &Tensor, x: &Tensor) {
    match (x.device(), x.kind()) {
        (Device::Cuda(_), Kind::Float) => Portable.add_weight_gradient(total, dy, x),
        (Device::Cuda(_), _) => drop(total.addmm_dtype_out(total, &dy.tr(), x, Kind::Float)),
        _ => trace::as_one("weight gradient", || Cpu.add_weight_gradient(total, dy, x)),
    }
}
