//! bf16 matrix products for processors with AVX-512.
//!
//! Unlike libtorch's, they fetch the next weights while they multiply, add a weight's gradient straight into fp32,
//! and share out work as threads come free. Each result is summed in a fixed order, whatever the threads and the
//! number of rows.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::empty;
use super::rows::{Rows, in_turns};
use super::tile::{PANEL, TILE, multiply};
use super::vector::zip;

/// The most pairs of a panel, and the most rows, that are worked on at once. Both then stay in the second-level cache.
const PAIRS: usize = 768;
const ROWS: usize = 576;

/// Whether these kernels can multiply by `weight` `[out, in]`.
pub fn suits(weight: &Tensor) -> bool {
    suits_shape(weight.kind(), weight)
}

/// Whether they could by a weight of this type, with the shape and the device of `weight`.
pub fn suits_shape(kind: Kind, weight: &Tensor) -> bool {
    let usable = (kind, weight.device()) == (Kind::BFloat16, Device::Cpu) && crate::runtime::cpu_has_avx512();
    usable && weight.size().iter().all(|size| size % PANEL as i64 == 0)
}

/// Rearranges `weight`, in its own memory, into the panels of its transpose, a row each, for [`packed`].
pub fn pack(weight: &Tensor) -> Tensor {
    let result = weight.view_dtype(Kind::Float).view([weight.size()[0] / PANEL as i64, -1]);
    let weight = Rows::new(weight);
    // A panel takes the place of the very rows that it is made from.
    fill_panels(&result, |panel, words| transpose(weight, panel, 0..weight.width / 2, words));
    result
}

/// `x weight^T` for a few rows, where reading the weights is half the work.
pub fn packed(x: &Tensor, panels: &Tensor) -> Tensor {
    let (x, panels) = (Rows::new(x), Rows::new(panels));
    let result = empty(x.count, panels.count * PANEL, Kind::BFloat16);
    let (out, threads) = (Rows::new(&result), tch::get_num_threads() as usize);
    // Each thread reads one long stretch of memory.
    in_turns(
        panels.count,
        panels.count.div_ceil(threads),
        [x.count * PANEL],
        #[inline(always)]
        |panel, [sums]| {
            sums.fill(0.0);
            multiply(x.pairs(0..x.count, 0), [x.pair_stride(), 1], panels.floats(panel), sums);
            store(out, 0..x.count, panel, sums);
        },
    );
    result
}

/// `x weight^T`.
pub fn forward(x: &Tensor, weight: &Tensor) -> Tensor {
    let weight = Rows::new(weight);
    blocked(
        Rows::new(x),
        weight.count,
        #[inline(always)]
        |panel, pairs, words| transpose(weight, panel, pairs, words),
    )
}

/// `dy weight`.
pub fn backward(dy: &Tensor, weight: &Tensor) -> Tensor {
    let weight = Rows::new(weight);
    blocked(
        Rows::new(dy),
        weight.width,
        #[inline(always)]
        |panel, pairs, words| interleave(weight, panel, pairs, words),
    )
}

/// `total += dy^T x`, where `total` is fp32.
pub fn accumulate(total: &Tensor, dy: &Tensor, x: &Tensor) {
    let (total, dy, x) = (Rows::new(total), Rows::new(dy), Rows::new(x));
    let pairs = x.count.div_ceil(2);
    let right = empty(x.width / PANEL, pairs * PANEL, Kind::Float);
    fill_panels(
        &right,
        #[inline(always)]
        |panel, words| interleave(x, panel, 0..pairs, words),
    );
    let (right, blocks) = (Rows::new(&right), dy.width / PANEL);
    let parts = enough_tasks().div_ceil(blocks).min(right.count);
    let lengths = [pairs.min(PAIRS) * PANEL, PANEL * PANEL, PANEL];
    in_turns(
        blocks * parts,
        1,
        lengths,
        #[inline(always)]
        |task, [left, sums, row]| {
            let (block, part) = (task / parts, task % parts);
            for pairs in steps(pairs, PAIRS) {
                interleave(dy, block, pairs.clone(), left);
                for panel in part * right.count / parts..(part + 1) * right.count / parts {
                    sums.fill(0.0);
                    multiply(left, [1, PANEL], &right.floats(panel)[pairs.start * PANEL..pairs.end * PANEL], sums);
                    for (index, sums) in sums.chunks_exact(PANEL).enumerate() {
                        total.read(block * PANEL + index, panel * PANEL, row);
                        zip(row, sums, |total, sum| total + sum);
                        total.write(block * PANEL + index, panel * PANEL, row);
                    }
                }
            }
        },
    );
}

/// So many that the last one leaves no thread waiting long.
fn enough_tasks() -> usize {
    9 * tch::get_num_threads() as usize
}

fn steps(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(step).map(move |start| start..len.min(start + step))
}

#[inline(always)]
fn fill_panels(panels: &Tensor, fill: impl Fn(usize, &mut [f32]) + Sync) {
    let out = Rows::new(panels);
    in_turns(
        out.count,
        1,
        [out.width],
        #[inline(always)]
        |panel, [words]| {
            fill(panel, words);
            out.write(panel, 0, words);
        },
    );
}

/// `left` times the matrix of `columns` columns whose panels `fill` makes, each just before it is used.
#[inline(always)]
fn blocked(left: Rows, columns: usize, fill: impl Fn(usize, Range<usize>, &mut [f32]) + Sync) -> Tensor {
    let result = empty(left.count, columns, Kind::BFloat16);
    let (out, panels, pairs) = (Rows::new(&result), columns / PANEL, left.width / 2);
    let height = left.count.div_ceil(left.count.div_ceil(ROWS).max(enough_tasks().div_ceil(panels)));
    let blocks: Vec<_> = steps(left.count, height.max(ROWS / 8).next_multiple_of(TILE)).collect();
    let lengths = [pairs.min(PAIRS) * PANEL, blocks[0].len() * PANEL];
    in_turns(
        blocks.len() * panels,
        1,
        lengths,
        #[inline(always)]
        |task, [words, sums]| {
            let (rows, panel) = (&blocks[task / panels], task % panels);
            let sums = &mut sums[..rows.len() * PANEL];
            sums.fill(0.0);
            for pairs in steps(pairs, PAIRS) {
                fill(panel, pairs.clone(), words);
                multiply(
                    left.pairs(rows.clone(), pairs.start),
                    [left.pair_stride(), 1],
                    &words[..pairs.len() * PANEL],
                    sums,
                );
            }
            store(out, rows.clone(), panel, sums);
        },
    );
    result
}

#[inline(always)]
fn store(out: Rows, rows: Range<usize>, panel: usize, sums: &[f32]) {
    for (row, sums) in rows.zip(sums.chunks_exact(PANEL)) {
        out.write(row, panel * PANEL, sums);
    }
}

/// Some pairs of a panel of `matrix`. A last row with no partner gets zeros.
#[inline(always)]
fn interleave(matrix: Rows, panel: usize, pairs: Range<usize>, words: &mut [f32]) {
    for (pair, words) in pairs.zip(words.chunks_exact_mut(PANEL)) {
        let cells = |row: usize| if row < matrix.count { matrix.cells(row, panel * PANEL, PANEL) } else { &[0; PANEL] };
        for ((word, low), high) in words.iter_mut().zip(cells(2 * pair)).zip(cells(2 * pair + 1)) {
            *word = f32::from_bits(u32::from(*low) | u32::from(*high) << 16);
        }
    }
}

/// Some pairs of a panel of `matrix`'s transpose.
#[inline(always)]
fn transpose(matrix: Rows, panel: usize, pairs: Range<usize>, words: &mut [f32]) {
    for first in (0..PANEL).step_by(8) {
        let rows: [&[f32]; 8] = std::array::from_fn(|index| {
            let row = panel * PANEL + first + index;
            &matrix.pairs(row..row + 1, pairs.start)[..pairs.len()]
        });
        for (pair, words) in words.chunks_exact_mut(PANEL).take(pairs.len()).enumerate() {
            words[first..first + 8].copy_from_slice(&rows.map(|row| row[pair]));
        }
    }
}
