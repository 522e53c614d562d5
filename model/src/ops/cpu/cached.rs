//! Attention of one token in each lane over the KV cache, whose rows are read where they lie and widened in registers.
//!
//! Lanes that share a prompt go through it side by side, so that its rows come from memory once.
#![allow(clippy::needless_range_loop)]

use tch::{Kind, Tensor};

use super::attention::Heads;
use super::rows::{Rows, empty, int32s, integers, parallel};
use super::simd::Vector;
use crate::ops::{Lanes, Qkv};
use crate::runtime::instructions::Isa;

/// All heads go through this many cache rows, while as many further on are fetched.
const TILE: usize = 8;
/// Each head's scores are padded to whole vectors.
const PADDING: usize = 16;

/// The most lanes that go side by side. All their scores should stay in the cache.
const BUNDLE: usize = 4;

/// One token, and the cache rows that it sees.
struct Lane<'a> {
    row: usize,
    table: &'a [i32],
}

/// One task's lanes, and its buffers, of which each lane has an equal part.
struct Bundle<'a> {
    heads: Heads<'a>,
    lanes: &'a [Lane<'a>],
    /// Their queries, and then their results. In bf16 each [`piece`] is in the order in which it is read.
    values: &'a mut [f32],
    scores: &'a mut [f32],
}

pub fn attend(qkv: &Qkv, sinks: &[f32], lanes: &Lanes) -> Tensor {
    assert!(qkv.q.kind() == qkv.k.kind() && qkv.q.kind() == qkv.v.kind());
    let (heads, bf16) = (Heads::new(qkv, sinks), qkv.q.kind() != Kind::Float);
    let result = empty(heads.q.count, heads.q.width, qkv.q.kind());
    let (out, longest) = (Rows::new(&result), (lanes.longest as usize).next_multiple_of(PADDING));
    let (tables, width) = (int32s(&lanes.tables), lanes.tables.size()[1] as usize);
    let lane = |(row, (table, position)): (usize, (i64, i64))| {
        let table = &tables[table as usize * width..][..=position as usize];
        Lane { row, table: &table[table.len().saturating_sub(heads.window)..] }
    };
    let all =
        Vec::from_iter(integers(&lanes.lane_tables).into_iter().zip(integers(&lanes.positions)).enumerate().map(lane));
    let most = (all.len() / (2 * tch::get_num_threads() as usize)).clamp(1, BUNDLE);
    let bundles = Vec::from_iter(all.chunk_by(shares_half).flat_map(|group| group.chunks(most)));
    let largest = bundles.iter().map(|lanes| lanes.len()).max().unwrap_or(0);
    let attend = if bf16 { choose::<true>(heads.size) } else { choose::<false>(heads.size) };
    parallel(
        bundles.len(),
        [largest * heads.q.width, largest * heads.kv_heads * heads.shared * longest],
        #[inline(always)]
        |task, [values, scores]| {
            let lanes = bundles[task];
            let is_inside = |lane: &Lane| lane.table.iter().all(|row| (*row as usize) < heads.k.count);
            assert!(lanes.iter().all(is_inside), "a table points outside the cache");
            // SAFETY: `choose` checked the processor and the size of a head, and the assertions the rest.
            unsafe { attend(Bundle { heads, lanes, values, scores }) };
            lanes.iter().zip(values.chunks_exact(out.width)).for_each(|(lane, values)| out.write(lane.row, 0, values));
        },
    );
    result
}

fn shares_half(lane: &Lane, other: &Lane) -> bool {
    let middle = lane.table.len() / 2;
    other.table.get(middle) == Some(&lane.table[middle])
}

fn choose<const BF16: bool>(size: usize) -> unsafe fn(Bundle) {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn avx2<const BF16: bool>(bundle: Bundle) {
        // SAFETY: passed on to the caller.
        unsafe { attend_bundle::<std::arch::x86_64::__m256, BF16>(bundle) }
    }
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bw")]
    unsafe fn avx512<const BF16: bool>(bundle: Bundle) {
        // SAFETY: passed on to the caller.
        unsafe { attend_bundle::<std::arch::x86_64::__m512, BF16>(bundle) }
    }
    assert!(size.is_multiple_of(2));
    match Isa::current() {
        #[cfg(target_arch = "x86_64")]
        isa if isa >= Isa::Avx512 && size.is_multiple_of(32) => avx512::<BF16>,
        #[cfg(target_arch = "x86_64")]
        isa if isa >= Isa::Avx2 && size.is_multiple_of(16) => avx2::<BF16>,
        #[cfg(target_arch = "aarch64")]
        Isa::Neon if size.is_multiple_of(8) => attend_bundle::<std::arch::aarch64::float32x4_t, BF16>,
        _ if size.is_multiple_of(8) => attend_bundle::<[f32; 4], BF16>,
        _ => attend_bundle::<[f32; 1], BF16>,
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

/// The addresses of a tile's rows. One that runs over the end repeats the last.
#[inline(always)]
fn tile(from: Rows, table: &[i32], first: usize) -> [*const u8; TILE] {
    std::array::from_fn(|index| from.address(table[(first + index).min(table.len() - 1)] as usize, 0))
}

/// # Safety
/// As for [`piece`], for every row in the tables. A head must be a whole number of pieces.
#[inline(always)]
unsafe fn attend_bundle<V: Vector, const BF16: bool>(Bundle { heads, lanes, values, scores }: Bundle) {
    let Heads { size, shared, kv_heads, .. } = heads;
    let longest = lanes.iter().map(|lane| lane.table.len()).max().unwrap_or(0);
    let (step, span) = (2 * V::LANES, longest.next_multiple_of(PADDING));
    let (width, of_lane) = (heads.q.width, kv_heads * shared * span);
    let values = &mut values[..lanes.len() * width];
    // SAFETY: the caller vouches for the cache's cells, and all others are within slices of the lengths that are used.
    unsafe {
        for (lane, values) in lanes.iter().zip(values.chunks_exact_mut(width)) {
            for (index, values) in values.chunks_exact_mut(step).enumerate() {
                let [a, b] = piece::<V, BF16>(heads.q.address(lane.row, 0), index * step);
                a.store(values.as_mut_ptr());
                b.store(values[V::LANES..].as_mut_ptr());
            }
        }
        for first in (0..longest).step_by(TILE) {
            let mut fetched = None;
            for (index, Lane { table, .. }) in lanes.iter().enumerate().filter(|(_, lane)| first < lane.table.len()) {
                let ahead = table.get(first + 2 * TILE - 1);
                let is_fetched = std::mem::replace(&mut fetched, ahead) == ahead && ahead.is_some();
                let (queries, scores) = (&values[index * width..][..width], &mut scores[index * of_lane..][..of_lane]);
                let keys = tile(heads.k, table, first);
                for (head, (q, scores)) in queries.chunks_exact(size).zip(scores.chunks_exact_mut(span)).enumerate() {
                    if !is_fetched {
                        fetch_ahead(heads, table, first, head);
                    }
                    score::<V, BF16>(q, keys, head / shared * size, &mut scores[first..first + TILE]);
                }
            }
        }
        for (Lane { table, .. }, scores) in lanes.iter().zip(scores.chunks_exact_mut(of_lane)) {
            for (head, scores) in scores.chunks_exact_mut(span).enumerate() {
                let scores = &mut scores[..table.len().next_multiple_of(PADDING)];
                scores[table.len()..].fill(f32::NEG_INFINITY);
                heads.softmax(head, scores);
            }
        }
        values.fill(0.0);
        for first in (0..longest).step_by(TILE) {
            for (index, Lane { table, .. }) in lanes.iter().enumerate().filter(|(_, lane)| first < lane.table.len()) {
                let (sums, scores) = (&mut values[index * width..][..width], &scores[index * of_lane..][..of_lane]);
                let rows = tile(heads.v, table, first);
                for (head, (out, scores)) in sums.chunks_exact_mut(size).zip(scores.chunks_exact(span)).enumerate() {
                    add_weighted::<V, BF16>(out, rows, head / shared * size, &scores[first..first + TILE]);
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

/// One head's query `q` times a tile of `keys`, from their column `start`.
///
/// # Safety
/// As for [`attend_bundle`].
#[inline(always)]
unsafe fn score<V: Vector, const BF16: bool>(q: &[f32], keys: [*const u8; TILE], start: usize, scores: &mut [f32]) {
    let step = 2 * V::LANES;
    // SAFETY: passed on to the caller.
    unsafe {
        let mut sums = [V::splat(0.0); TILE];
        for (index, q) in q.chunks_exact(step).enumerate() {
            let [q_a, q_b] = piece::<V, false>(q.as_ptr().cast(), 0);
            for key in 0..TILE {
                let [a, b] = piece::<V, BF16>(keys[key], start + index * step);
                sums[key] = sums[key].add_product(q_a, a).add_product(q_b, b);
            }
        }
        for (scores, sums) in scores.as_chunks_mut().0.iter_mut().zip(sums.as_chunks().0) {
            *scores = V::totals(*sums);
        }
    }
}

/// Adds a tile's `rows` of values, from their column `start`, to one head's result.
///
/// # Safety
/// As for [`attend_bundle`].
#[inline(always)]
unsafe fn add_weighted<V: Vector, const BF16: bool>(
    out: &mut [f32],
    rows: [*const u8; TILE],
    start: usize,
    scores: &[f32],
) {
    let step = 2 * V::LANES;
    // SAFETY: passed on to the caller.
    unsafe {
        let mut weights = [V::splat(0.0); TILE];
        for (weight, score) in weights.iter_mut().zip(scores) {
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
