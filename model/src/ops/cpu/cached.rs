//! Attention of one token in each lane over the KV cache, whose rows are read where they lie and widened in registers.
#![allow(clippy::needless_range_loop)]

use tch::{Kind, Tensor};

use super::attention::Heads;
use super::rows::{Rows, empty, int32s, integers, parallel};
use super::simd::Vector;
use super::vector::softmax;
use crate::ops::{Lanes, Qkv};
use crate::runtime::instructions::Isa;

/// All heads go through this many cache rows, while as many further on are fetched.
const TILE: usize = 8;
/// Each head's scores are padded to whole vectors.
const PADDING: usize = 16;

/// One lane's token, and its task's buffers.
struct Lane<'a> {
    heads: Heads<'a>,
    row: usize,
    /// The cache rows that it sees.
    table: &'a [i32],
    /// Its queries, and then its result. In bf16 each [`piece`] is in the order in which it is read.
    values: &'a mut [f32],
    scores: &'a mut [f32],
}

pub fn attend(qkv: &Qkv, lanes: &Lanes) -> Tensor {
    assert!(qkv.q.kind() == qkv.k.kind() && qkv.q.kind() == qkv.v.kind());
    let (heads, bf16) = (Heads::new(qkv), qkv.q.kind() != Kind::Float);
    let result = empty(heads.q.count, heads.q.width, qkv.q.kind());
    let (out, longest) = (Rows::new(&result), (lanes.longest as usize).next_multiple_of(PADDING));
    let (tables, width) = (int32s(&lanes.tables), lanes.tables.size()[1] as usize);
    let (lane_tables, positions) = (integers(&lanes.lane_tables), integers(&lanes.positions));
    let attend = if bf16 { choose::<true>(heads.size) } else { choose::<false>(heads.size) };
    parallel(
        out.count,
        [heads.q.width, heads.kv_heads * heads.shared * longest],
        #[inline(always)]
        |row, [values, scores]| {
            let table = &tables[lane_tables[row] as usize * width..][..=positions[row] as usize];
            let table = &table[table.len().saturating_sub(heads.window)..];
            assert!(table.iter().all(|row| (*row as usize) < heads.k.count), "a table points outside the cache");
            // SAFETY: `choose` checked the processor and the size of a head, and the assertions the rest.
            unsafe { attend(Lane { heads, row, table, values, scores }) };
            out.write(row, 0, values);
        },
    );
    result
}

fn choose<const BF16: bool>(size: usize) -> unsafe fn(Lane) {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn avx2<const BF16: bool>(lane: Lane) {
        // SAFETY: passed on to the caller.
        unsafe { attend_lane::<std::arch::x86_64::__m256, BF16>(lane) }
    }
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bw")]
    unsafe fn avx512<const BF16: bool>(lane: Lane) {
        // SAFETY: passed on to the caller.
        unsafe { attend_lane::<std::arch::x86_64::__m512, BF16>(lane) }
    }
    assert!(size.is_multiple_of(2));
    match Isa::current() {
        #[cfg(target_arch = "x86_64")]
        isa if isa >= Isa::Avx512 && size.is_multiple_of(32) => avx512::<BF16>,
        #[cfg(target_arch = "x86_64")]
        isa if isa >= Isa::Avx2 && size.is_multiple_of(16) => avx2::<BF16>,
        #[cfg(target_arch = "aarch64")]
        Isa::Neon if size.is_multiple_of(8) => attend_lane::<std::arch::aarch64::float32x4_t, BF16>,
        _ if size.is_multiple_of(8) => attend_lane::<[f32; 4], BF16>,
        _ => attend_lane::<[f32; 1], BF16>,
    }
}

/// Two vectors' worth of a row. Of bf16 cells, the first vector has the even ones and the second the odd.
///
/// # Safety
/// The processor must have `V`'s instructions, and the cells must exist and have this type.
#[inline(always)]
unsafe fn piece<V: Vector, const BF16: bool>(row: *const u8, column: usize) -> [V; 2] {
    // SAFETY: passed on to the caller.
    unsafe {
        if BF16 {
            let words = V::load(row.cast::<u16>().add(column).cast());
            [words.first(), words.second()]
        } else {
            let cells = row.cast::<f32>().add(column);
            [V::load(cells), V::load(cells.add(V::LANES))]
        }
    }
}

/// Asks for one head's share of the next tile's keys and values, so that the fetching is spread over the work.
#[inline(always)]
fn fetch_ahead(heads: Heads, table: &[i32], first: usize, head: usize) {
    let mut index = head;
    while index < TILE
        && let Some(row) = table.get(first + TILE + index)
    {
        heads.k.prefetch(*row as usize, 0, heads.k.width);
        heads.v.prefetch(*row as usize, 0, heads.v.width);
        index += heads.kv_heads * heads.shared;
    }
}

/// # Safety
/// As for [`piece`], for every row in the table. A head must be a whole number of pieces.
#[inline(always)]
unsafe fn attend_lane<V: Vector, const BF16: bool>(Lane { heads, row, table, values, scores }: Lane) {
    let Heads { size, shared, kv_heads, .. } = heads;
    let (step, span) = (2 * V::LANES, table.len().next_multiple_of(PADDING));
    let scores = &mut scores[..kv_heads * shared * span];
    // The addresses of a tile's rows. One that runs over the end repeats the last.
    let tile = |from: Rows, first: usize| -> [*const u8; TILE] {
        std::array::from_fn(|index| from.address(table[(first + index).min(table.len() - 1)] as usize, 0))
    };
    // SAFETY: the caller vouches for the cache's cells, and all others are within slices of the lengths that are used.
    unsafe {
        for (index, values) in values.chunks_exact_mut(step).enumerate() {
            let [a, b] = piece::<V, BF16>(heads.q.address(row, 0), index * step);
            a.store(values.as_mut_ptr());
            b.store(values[V::LANES..].as_mut_ptr());
        }
        for first in (0..table.len()).step_by(TILE) {
            let keys = tile(heads.k, first);
            for (head, (q, scores)) in values.chunks_exact(size).zip(scores.chunks_exact_mut(span)).enumerate() {
                fetch_ahead(heads, table, first, head);
                let (mut sums, start) = ([V::splat(0.0); TILE], head / shared * size);
                for (index, q) in q.chunks_exact(step).enumerate() {
                    let [q_a, q_b] = piece::<V, false>(q.as_ptr().cast(), 0);
                    for key in 0..TILE {
                        let [a, b] = piece::<V, BF16>(keys[key], start + index * step);
                        sums[key] = sums[key].add_product(q_a, a).add_product(q_b, b);
                    }
                }
                for (scores, sums) in scores[first..first + TILE].as_chunks_mut().0.iter_mut().zip(sums.as_chunks().0) {
                    *scores = V::totals(*sums);
                }
            }
        }
        for scores in scores.chunks_exact_mut(span) {
            scores[table.len()..].fill(f32::NEG_INFINITY);
            softmax(scores, heads.scale);
        }
        values.fill(0.0);
        for first in (0..table.len()).step_by(TILE) {
            let rows = tile(heads.v, first);
            for (head, (out, scores)) in values.chunks_exact_mut(size).zip(scores.chunks_exact(span)).enumerate() {
                let (mut weights, start) = ([V::splat(0.0); TILE], head / shared * size);
                for (weight, score) in weights.iter_mut().zip(&scores[first..first + TILE]) {
                    *weight = V::splat(*score);
                }
                for (index, out) in out.chunks_exact_mut(step).enumerate() {
                    let [mut sum_a, mut sum_b] = piece::<V, false>(out.as_ptr().cast(), 0);
                    for key in 0..TILE {
                        let [a, b] = piece::<V, BF16>(rows[key], start + index * step);
                        (sum_a, sum_b) = (sum_a.add_product(weights[key], a), sum_b.add_product(weights[key], b));
                    }
                    sum_a.store(out.as_mut_ptr());
                    sum_b.store(out[V::LANES..].as_mut_ptr());
                }
            }
        }
    }
    if BF16 {
        for values in values.chunks_exact_mut(step) {
            let mut read = [0.0; 32];
            read[..step].copy_from_slice(values);
            for lane in 0..V::LANES {
                (values[2 * lane], values[2 * lane + 1]) = (read[lane], read[V::LANES + lane]);
            }
        }
    }
}
