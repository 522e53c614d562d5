//! The launches of a mixture of experts. None of them reads from the device, so a graph can hold them all.

use tch::{Kind, Tensor};

use super::{Backend, Fused, Launch, blocks, floats, like, shape};
use crate::ops::{CacheWrite, Mixed, Purpose, Routed, Router, Sorted};
use crate::{bridge, trace};

/// The largest shapes that have a variant.
pub const MAX_EXPERTS: i64 = 256;
pub const MAX_ACTIVE: i64 = 32;

const MIX_BLOCK: i64 = 1024;

/// libtorch's grouped product uses instructions that ours cannot, where it has one: in bf16, on Hopper and later, with
/// aligned rows. On a CPU its own loop stands in.
fn libtorch_has_product(matrices: &Tensor) -> bool {
    let device = matrices.device();
    matrices.kind() == Kind::BFloat16
        && (!device.is_cuda() || bridge::gpu_has_grouped_product(device))
        && (matrices.data_ptr() as usize).is_multiple_of(16)
        && matrices.size()[1..].iter().all(|size| size % 8 == 0)
}

/// Of a tile of the result. fp32 has no tensor cores.
fn tile_width(kind: Kind) -> i64 {
    if kind == Kind::Float { 32 } else { 128 }
}

fn integers(shape: &[i64], kind: Kind, beside: &Tensor) -> Tensor {
    Tensor::empty(shape, (kind, beside.device()))
}

impl<B: Backend> Fused<B> {
    pub(super) fn choose(
        &self,
        logits: &Tensor,
        Router { active, is_normalized }: Router,
        given: Option<&Tensor>,
        record: Option<CacheWrite>,
    ) -> Routed {
        const ROWS: i64 = 4;
        let (rows, experts) = shape(logits);
        let (best, weights) = (integers(&[rows, active], Kind::Int64, logits), floats(&[rows, active], logits));
        let no_record = integers(&[1, 1], Kind::Uint8, logits);
        let CacheWrite { pool, rows: cache_rows } = record.unwrap_or(CacheWrite { pool: &no_record, rows: &best });
        let launch = Launch::new("route", &[blocks(rows, ROWS)])
            .tensors([logits, given.unwrap_or(&best), &best, &weights, cache_rows])
            .strided(pool)
            .ints([rows, experts, active, given.is_some().into(), is_normalized.into()])
            .ints([record.is_some().into(), pool.stride()[0]]);
        self.run(launch.constant("ROWS", ROWS).at_least("EXPERTS", experts).at_least("ACTIVE", active));
        Routed { best, weights }
    }

    pub(super) fn sort(&self, chosen: &Tensor, experts: i64) -> Sorted {
        let (copies, active) = (chosen.numel() as i64, shape(chosen).1);
        let sorted = Sorted {
            rows: integers(&[copies], Kind::Int64, chosen),
            places: chosen.empty_like(),
            ends: integers(&[experts], Kind::Int, chosen),
        };
        let launch = Launch::new("sort_choices", &[experts]);
        self.run(launch.tensors([chosen, &sorted.rows, &sorted.places, &sorted.ends]).ints([copies, active]));
        sorted
    }

    /// `x` times its group's matrix in `weights` or, if `is_transposed`, that matrix's transpose.
    pub(super) fn grouped_product(
        &self,
        x: &Tensor,
        weights: &Tensor,
        is_transposed: bool,
        ends: &Tensor,
        purpose: Purpose,
    ) -> Tensor {
        let matrices = if is_transposed { weights.transpose(1, 2) } else { weights.shallow_clone() };
        // The sampler always takes ours, with one size of tile, so that a row's bits never depend on its batch.
        if purpose == Purpose::Training && libtorch_has_product(&matrices) {
            return trace::as_one("grouped product", || x.internal_grouped_mm(&matrices, Some(ends), None, None));
        }
        let tile_rows = if purpose == Purpose::Sampling { 32 } else { 128 };
        let (rows, (groups, inputs, outputs)) = (shape(x).0, matrices.size3().expect("a matrix for each group"));
        let out = like(x, &[rows, outputs]);
        // Each group may end in a tile that is not full.
        let tiles = (rows / tile_rows + groups).min(rows);
        let launch = Launch::new("grouped_product", &[tiles * blocks(outputs, tile_width(x.kind()))])
            .tensors([x, weights, ends, &out])
            .ints([groups, inputs, outputs])
            .constant("TRANSPOSED", is_transposed.into())
            .at_least("GROUPS", groups);
        self.run(launch.constant("ROWS", tile_rows).constant("COLUMNS", tile_width(x.kind())));
        out
    }

    /// Never libtorch's, which rounds to bf16 and, on Blackwell, gives a group with no rows a gradient all the same.
    pub(super) fn add_grouped_gradient(&self, total: &Tensor, dy: &Tensor, x: &Tensor, ends: &Tensor) {
        let (tile, (groups, outputs, inputs)) = (tile_width(x.kind()), total.size3().expect("a matrix for each group"));
        let launch = Launch::new("add_grouped_gradient", &[blocks(inputs, tile), blocks(outputs, tile), groups]);
        self.run(launch.tensors([dy, x, ends, total]).ints([inputs, outputs]).constant("TILE", tile));
    }

    pub(super) fn mix(&self, x: &Tensor, places: &Tensor, weights: &Tensor) -> Tensor {
        let ((rows, count), width) = (shape(places), shape(x).1);
        let out = like(x, &[rows, width]);
        let launch = Launch::new("mix_rows", &[rows, blocks(width, MIX_BLOCK)]).tensors([x, places, weights, &out]);
        self.run(launch.ints([count, width]).constant("BLOCK", MIX_BLOCK));
        out
    }

    pub(super) fn mix_backward(&self, dy: &Tensor, x: &Tensor, places: &Tensor, weights: &Tensor) -> Mixed {
        let ((rows, count), gradients) = (shape(places), Mixed { x: x.empty_like(), weights: weights.empty_like() });
        let launch = Launch::new("mix_rows_backward", &[rows, count]);
        self.run(launch.tensors([dy, x, places, weights, &gradients.x, &gradients.weights]).ints([count, shape(x).1]));
        gradients
    }
}
