//! Products in which each group of rows has its own matrix, as each expert does.

use tch::{Kind, Tensor};

use super::Ops;
use crate::{Compute, bridge, download};

/// The index, first row and number of rows of each group that has some. This waits for the device.
pub fn groups(ends: &Tensor) -> Vec<(i64, i64, i64)> {
    let ends = download::<i64>(&ends.to_kind(Kind::Int64));
    let starts = [0].into_iter().chain(ends.iter().copied());
    let all = (0..).zip(starts).zip(&ends).map(|((group, start), end)| (group, start, end - start));
    all.filter(|(.., count)| *count > 0).collect()
}

/// One group after another.
pub fn each(x: &Tensor, ends: &Tensor, product: impl Fn(i64, &Tensor) -> Tensor) -> Tensor {
    let parts = groups(ends).into_iter().map(|(group, start, count)| product(group, &x.narrow(0, start, count)));
    Tensor::cat(&parts.collect::<Vec<_>>(), 0)
}

pub fn add_each(ops: &(impl Ops + ?Sized), total: &Tensor, dy: &Tensor, x: &Tensor, ends: &Tensor) {
    for (group, start, count) in groups(ends) {
        ops.add_weight_gradient(&total.get(group), &dy.narrow(0, start, count), &x.narrow(0, start, count));
    }
}

/// Whether libtorch multiplies all groups of matrices `[out, in]` in one call that reads nothing back. On a CPU its
/// own loop stands in for that call.
pub fn has_grouped_product(Compute { device, kind }: Compute, [outputs, inputs]: [i64; 2]) -> bool {
    let is_able = !device.is_cuda() || (kind == Kind::BFloat16 && bridge::gpu_has_grouped_product(device));
    is_able && outputs % 8 == 0 && inputs % 8 == 0
}
