//! Attention over packed sequences and over the KV cache. A task is one span and one key head, with all the query
//! heads that share it.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::rows::{Matrix, Rows, int32s, parallel};
use super::vector::{dot, softmax, zip};
use super::{empty, integers};
use crate::ops::{Lanes, Qkv};
use crate::packing::Spans;

/// Queries go in blocks of this many tokens, which bounds memory and skips most of the masked scores.
const BLOCK: usize = 32;
/// Cached keys and values are widened this many tokens at a time, which stays in the first-level cache.
const TILE: usize = 16;

#[derive(Clone, Copy)]
struct Heads<'a> {
    q: Rows<'a>,
    k: Rows<'a>,
    v: Rows<'a>,
    size: usize,
    kv_heads: usize,
    /// Query heads for each key head.
    shared: usize,
    scale: f32,
}

impl<'a> Heads<'a> {
    fn new(Qkv { q, k, v, head_size }: &'a Qkv) -> Self {
        let (q, k, v, size) = (Rows::new(q), Rows::new(k), Rows::new(v), *head_size as usize);
        Self { q, k, v, size, kv_heads: k.width / size, shared: q.width / k.width, scale: (size as f32).sqrt().recip() }
    }

    /// Buffer lengths for a block's queries, for a span's keys, and for the scores between them.
    fn lengths(self, queries: &Spans, keys: &Spans) -> [usize; 3] {
        let (rows, keys) = (BLOCK.min(queries.longest as usize) * self.shared, keys.longest as usize);
        [rows * self.size, keys * self.size, rows * keys]
    }

    /// Leaves in `scores` the causal attention of a block of queries over `keys`, which end with the block's own.
    #[inline(always)]
    fn probabilities(self, queries: Matrix, keys: Matrix, [tokens, visible]: [usize; 2], scores: &mut [f32]) {
        queries.times(keys.transposed(), 0.0, scores);
        for (row, scores) in scores.chunks_exact_mut(visible).take(tokens * self.shared).enumerate() {
            let (past, future) = scores.split_at_mut(visible - tokens + row / self.shared + 1);
            softmax(past, self.scale);
            future.fill(0.0);
        }
    }
}

/// Copies columns `head * width..` of some rows into a buffer.
#[inline(always)]
fn gather(from: Rows, rows: impl Iterator<Item = usize>, head: usize, width: usize, buffer: &mut [f32]) {
    for (row, values) in rows.zip(buffer.chunks_exact_mut(width)) {
        from.read(row, head * width, values);
    }
}

#[inline(always)]
fn scatter(to: Rows, rows: Range<usize>, head: usize, width: usize, buffer: &[f32]) {
    for (row, values) in rows.zip(buffer.chunks_exact(width)) {
        to.write(row, head * width, values);
    }
}

/// Each block of a span's queries, with the number of keys that its last token sees.
fn blocks(queries: &Range<usize>, keys: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
    let end = queries.end;
    queries
        .clone()
        .step_by(BLOCK)
        .map(move |start| (start..end.min(start + BLOCK), keys - end.saturating_sub(start + BLOCK)))
}

pub fn forward(qkv: &Qkv, queries: &Spans, keys: &Spans) -> Tensor {
    let heads = Heads::new(qkv);
    let Heads { size, shared, kv_heads, .. } = heads;
    let result = empty(heads.q.count, heads.q.width, qkv.q.kind());
    let (out, [block, span, scores]) = (Rows::new(&result), heads.lengths(queries, keys));
    let (queries, keys) = (&queries.ranges, &keys.ranges);
    parallel(
        queries.len() * kv_heads,
        [block, span, span, scores],
        #[inline(always)]
        |task, [q, k, v, p]| {
            let (queries, keys, head) = (&queries[task / kv_heads], &keys[task / kv_heads], task % kv_heads);
            gather(heads.k, keys.clone(), head, size, k);
            gather(heads.v, keys.clone(), head, size, v);
            for (tokens, visible) in blocks(queries, keys.len()) {
                let rows = tokens.len() * shared;
                gather(heads.q, tokens.clone(), head, shared * size, q);
                heads.probabilities(
                    Matrix::new(q, rows, size),
                    Matrix::new(k, visible, size),
                    [tokens.len(), visible],
                    p,
                );
                Matrix::new(p, rows, visible).times(Matrix::new(v, visible, size), 0.0, q);
                scatter(out, tokens, head, shared * size, q);
            }
        },
    );
    result
}

pub fn backward(dy: &Tensor, qkv: &Qkv, queries: &Spans, keys: &Spans) -> [Tensor; 3] {
    let heads = Heads::new(qkv);
    let Heads { size, shared, kv_heads, .. } = heads;
    let results = [(heads.q, qkv.q.kind()), (heads.k, Kind::Float), (heads.v, Kind::Float)];
    let results = results.map(|(like, kind)| empty(like.count, like.width, kind));
    let (dy, [dq_out, dk_out, dv_out]) = (Rows::new(dy), results.each_ref().map(Rows::new));
    let [block, span, scores] = heads.lengths(queries, keys);
    let lengths = [block, block, span, span, span, span, scores, scores];
    let (queries, keys) = (&queries.ranges, &keys.ranges);
    parallel(
        queries.len() * kv_heads,
        lengths,
        #[inline(always)]
        |task, [q, d_out, k, v, dk, dv, p, ds]| {
            let (queries, keys, head) = (&queries[task / kv_heads], &keys[task / kv_heads], task % kv_heads);
            gather(heads.k, keys.clone(), head, size, k);
            gather(heads.v, keys.clone(), head, size, v);
            dk[..keys.len() * size].fill(0.0);
            dv[..keys.len() * size].fill(0.0);
            for (tokens, visible) in blocks(queries, keys.len()) {
                let rows = tokens.len() * shared;
                gather(heads.q, tokens.clone(), head, shared * size, q);
                gather(dy, tokens.clone(), head, shared * size, d_out);
                let (k, v) = (Matrix::new(k, visible, size), Matrix::new(v, visible, size));
                heads.probabilities(Matrix::new(q, rows, size), k, [tokens.len(), visible], p);
                Matrix::new(p, rows, visible).transposed().times(Matrix::new(d_out, rows, size), 1.0, dv);
                Matrix::new(d_out, rows, size).times(v.transposed(), 0.0, ds);
                for (ds, p) in ds.chunks_exact_mut(visible).zip(p.chunks_exact(visible)).take(rows) {
                    let mean = dot(ds, p);
                    zip(ds, p, |dp, p| p * (dp - mean) * heads.scale);
                }
                Matrix::new(ds, rows, visible).transposed().times(Matrix::new(q, rows, size), 1.0, dk);
                Matrix::new(ds, rows, visible).times(k, 0.0, q);
                scatter(dq_out, tokens, head, shared * size, q);
            }
            scatter(dk_out, keys.clone(), head, size, dk);
            scatter(dv_out, keys.clone(), head, size, dv);
        },
    );
    results
}

pub fn cached(qkv: &Qkv, lanes: &Lanes) -> Tensor {
    let heads = Heads::new(qkv);
    let result = empty(heads.q.count, heads.q.width, qkv.q.kind());
    let (out, longest) = (Rows::new(&result), lanes.longest as usize);
    let (tables, width) = (int32s(&lanes.tables), lanes.tables.size()[1] as usize);
    let (lane_tables, positions) = (integers(&lanes.lane_tables), integers(&lanes.positions));
    // A task takes all the heads of a row, so that it reads the cache in whole rows.
    let lengths = [heads.q.width, TILE * heads.k.width, heads.kv_heads * heads.shared * longest];
    parallel(
        out.count,
        lengths,
        #[inline(always)]
        |row, [q, tile, scores]| {
            heads.q.read(row, 0, q);
            let table = &tables[lane_tables[row] as usize * width..][..=positions[row] as usize];
            // With a fixed size, a head stays in registers.
            match heads.size {
                size if size.is_multiple_of(64) => attend_row::<64>(heads, table, q, tile, scores),
                size if size.is_multiple_of(16) => attend_row::<16>(heads, table, q, tile, scores),
                _ => attend_row::<2>(heads, table, q, tile, scores),
            }
            out.write(row, 0, q);
        },
    );
    result
}

/// Replaces one token's queries by their attention over the cache rows in `table`, working on `PIECE` values of a head at a time.
#[inline(always)]
fn attend_row<const PIECE: usize>(heads: Heads, table: &[i32], q: &mut [f32], tile: &mut [f32], scores: &mut [f32]) {
    let (count, width, pieces) = (table.len(), heads.k.width, heads.size / PIECE);
    let scores = &mut scores[..heads.kv_heads * heads.shared * count];
    // Each tile's cache rows, and the place of its first key among the scores.
    let tiles = table.chunks(TILE).zip((0..).step_by(TILE));
    let column = |piece: usize| piece / pieces / heads.shared * pieces + piece % pieces;

    scores.fill(0.0);
    for (rows, first) in tiles.clone() {
        gather(heads.k, rows.iter().map(|row| *row as usize), 0, width, tile);
        for (piece, q) in q.as_chunks::<PIECE>().0.iter().enumerate() {
            let (scores, column) = (&mut scores[piece / pieces * count + first..][..rows.len()], column(piece));
            for (score, key) in scores.iter_mut().zip(tile.chunks_exact(width)) {
                *score += dot(q, &key.as_chunks::<PIECE>().0[column]);
            }
        }
    }
    for scores in scores.chunks_exact_mut(count) {
        softmax(scores, heads.scale);
    }
    q.fill(0.0);
    for (rows, first) in tiles {
        gather(heads.v, rows.iter().map(|row| *row as usize), 0, width, tile);
        for (piece, out) in q.as_chunks_mut::<PIECE>().0.iter_mut().enumerate() {
            let (mut total, column) = (*out, column(piece));
            for (weight, value) in
                scores[piece / pieces * count + first..][..rows.len()].iter().zip(tile.chunks_exact(width))
            {
                zip(&mut total, &value.as_chunks::<PIECE>().0[column], |total, value| total + weight * value);
            }
            *out = total;
        }
    }
}
