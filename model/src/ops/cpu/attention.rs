//! Attention over packed sequences. A task is one span and one key head, with all the query heads that share it.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::panels::{Layout, Operand};
use super::rows::{Rows, empty, parallel};
use super::tile::{Format, Kernel, Left, Panel, Sums};
use super::vector::{dot, map, softmax, sum, zip};
use crate::ops::Qkv;
use crate::ops::packing::Spans;
use crate::runtime::instructions::Isa;

/// Queries go in blocks of this many tokens, which bounds memory and skips most of the masked scores.
const BLOCK: usize = 32;

#[derive(Clone, Copy)]
pub struct Heads<'a> {
    pub q: Rows<'a>,
    pub k: Rows<'a>,
    pub v: Rows<'a>,
    pub size: usize,
    pub kv_heads: usize,
    /// Query heads for each key head.
    pub shared: usize,
    pub scale: f32,
    pub window: usize,
    /// One for each query head, or none.
    sinks: &'a [f32],
    kernel: Kernel,
}

/// A matrix in one of a task's buffers. Its rows are padded to whole panels.
#[derive(Clone, Copy)]
struct Matrix<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    row_step: usize,
    column_step: usize,
    /// From one panel of columns to the next.
    panel_step: usize,
}

impl Matrix<'_> {
    #[inline(always)]
    fn with_rows(self, rows: Range<usize>) -> Self {
        Self { values: &self.values[rows.start * self.row_step..], rows: rows.len(), ..self }
    }

    /// They must begin a panel, which is `width` columns wide.
    #[inline(always)]
    fn with_columns(self, columns: Range<usize>, width: usize) -> Self {
        Self { values: &self.values[columns.start / width * self.panel_step..], columns: columns.len(), ..self }
    }

    /// For the left of a product only.
    #[inline(always)]
    fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, row_step: self.column_step, column_step: self.row_step, ..self }
    }
}

/// One key head of one span.
#[derive(Clone, Copy)]
struct Task<'a> {
    queries: &'a Range<usize>,
    keys: &'a Range<usize>,
    head: usize,
}

/// The lengths of a task's buffers.
struct Lengths {
    block: usize,
    span: usize,
    scores: usize,
    scratch: usize,
}

impl<'a> Heads<'a> {
    pub fn new(Qkv { q, k, v, heads }: &'a Qkv, sinks: &'a [f32]) -> Self {
        let (q, k, v, size) = (Rows::new(q), Rows::new(k), Rows::new(v), heads.size as usize);
        let (scale, kernel) = (heads.scale as f32, Kernel::new(Isa::current().within(size), Format::Floats));
        let window = heads.window.map_or(usize::MAX, |window| window as usize);
        Self { window, sinks, q, k, v, size, kv_heads: k.width / size, shared: q.width / k.width, scale, kernel }
    }

    /// Turns one query head's `scores` into its probabilities, which a sink may take some of.
    #[inline(always)]
    pub fn softmax(self, head: usize, scores: &mut [f32]) {
        let logsumexp = softmax(scores, self.scale);
        if let Some(sink) = self.sinks.get(head) {
            let kept = 1.0 / (1.0 + (sink - logsumexp).exp());
            map(scores, |probability| probability * kept);
        }
    }

    #[inline(always)]
    fn padded(self, columns: usize) -> usize {
        columns.next_multiple_of(self.grain())
    }

    /// Whole panels, and whole vectors of a softmax. A score then has one place in a vector, whatever its block.
    #[inline(always)]
    fn grain(self) -> usize {
        self.kernel.width.max(16)
    }

    #[inline(always)]
    fn layout(self) -> Layout {
        Layout { width: self.kernel.width, pairs: false }
    }

    /// Each block of a task's queries, with the keys that it sees, from the start of a panel.
    fn blocks(self, task: Task) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let (end, keys) = (task.queries.end, task.keys.len());
        let (window, width) = (self.window, self.grain());
        let block = move |start: usize| {
            let oldest = (keys - (end - start) + 1).saturating_sub(window);
            (start..end.min(start + BLOCK), oldest - oldest % width..keys - end.saturating_sub(start + BLOCK))
        };
        task.queries.clone().step_by(BLOCK).map(block)
    }

    fn lengths(self, queries: &Spans, keys: &Spans) -> Lengths {
        let (rows, keys) = (BLOCK.min(queries.longest as usize) * self.shared, self.padded(keys.longest as usize));
        Lengths {
            block: rows * self.padded(self.size),
            span: keys * self.padded(self.size),
            scores: rows * keys,
            scratch: Operand::ByOutput(self.k).scratch(self.layout(), keys, self.size),
        }
    }

    #[inline(always)]
    fn matrix(self, values: &[f32], rows: usize, columns: usize) -> Matrix<'_> {
        Matrix { values, rows, columns, row_step: self.padded(columns), column_step: 1, panel_step: self.kernel.width }
    }

    /// Copies `count` heads of each of these rows into a buffer, a row for each.
    #[inline(always)]
    fn gather(self, from: Rows, rows: Range<usize>, head: usize, count: usize, buffer: &mut [f32]) {
        for (row, values) in rows.zip(buffer.chunks_exact_mut(count * self.padded(self.size))) {
            for (head, values) in (head * count..).zip(values.chunks_exact_mut(self.padded(self.size))) {
                from.read(row, head * self.size, &mut values[..self.size]);
            }
        }
    }

    #[inline(always)]
    fn scatter(self, to: Rows, rows: Range<usize>, head: usize, count: usize, buffer: &[f32]) {
        for (row, values) in rows.zip(buffer.chunks_exact(count * self.padded(self.size))) {
            for (head, values) in (head * count..).zip(values.chunks_exact(self.padded(self.size))) {
                to.write(row, head * self.size, &values[..self.size]);
            }
        }
    }

    /// A task's keys or values as `[size, keys]`, for the right of a product.
    #[inline(always)]
    fn turned<'b>(self, from: Rows, task: Task, buffer: &'b mut [f32], scratch: &mut [f32]) -> Matrix<'b> {
        let (size, width, columns) = (self.size, self.kernel.width, task.keys.len());
        let values = &mut buffer[..self.padded(columns) * size];
        let inputs = task.head * size..(task.head + 1) * size;
        Operand::ByOutput(from).fill(self.layout(), task.keys.clone(), inputs, values, scratch);
        Matrix { values, rows: size, columns, row_step: width, column_step: 1, panel_step: size * width }
    }

    /// Sets `out` to `left right` or, with `add`, adds that to it.
    fn multiply(self, left: Matrix, right: Matrix, out: &mut [f32], add: bool) {
        let Matrix { values: words, rows, row_step, column_step: input_step, .. } = left;
        let (left, step) = (Left { words, rows, row_step, input_step, tile_step: None }, self.padded(right.columns));
        for (index, column) in (0..right.columns).step_by(self.kernel.width).enumerate() {
            let words = &right.values[index * right.panel_step..];
            let panel = Panel { words, lines: right.rows, step: right.row_step, ahead: words.as_ptr().cast() };
            self.kernel.multiply(left, panel, Sums::in_buffer(&mut out[column..], step, add));
        }
    }

    /// Leaves in `scores` the causal attention of a block of queries over `keys`, which end with the block's own.
    #[inline(always)]
    fn probabilities<'b>(self, task: Task, queries: Matrix, keys: Matrix, scores: &'b mut [f32]) -> Matrix<'b> {
        self.multiply(queries, keys, scores, false);
        let (tokens, visible) = (queries.rows / self.shared, keys.columns);
        for (row, scores) in scores.chunks_exact_mut(self.padded(visible)).take(queries.rows).enumerate() {
            let seen = visible - tokens + row / self.shared + 1;
            // Whole vectors are quicker than a ragged end, and the masked scores come out as 0.
            let whole = seen.next_multiple_of(16);
            scores[seen..whole].fill(f32::NEG_INFINITY);
            scores[..seen.saturating_sub(self.window)].fill(f32::NEG_INFINITY);
            self.softmax(task.head * self.shared + row % self.shared, &mut scores[..whole]);
            scores[whole..].fill(0.0);
        }
        self.matrix(scores, queries.rows, visible)
    }
}

/// Some of a span's blocks: `every` so many, from the `first`.
#[derive(Clone, Copy)]
struct Share {
    span: usize,
    first: usize,
    every: usize,
}

impl Share {
    /// A span is divided only if it would leave other threads waiting, since each share lays the keys out again.
    fn all(queries: &Spans, keys: &Spans) -> Vec<Self> {
        let spans = || queries.ranges.iter().zip(&keys.ranges);
        let total: usize = spans().map(|(own, keys)| own.len() * keys.len()).sum();
        let threads = tch::get_num_threads() as usize;
        let of_span = |(span, (own, keys)): (usize, (&Range<usize>, &Range<usize>))| {
            let threads_worth = (threads * own.len() * keys.len()).div_ceil(total);
            let every = threads_worth.min(own.len() / (2 * BLOCK)).max(1);
            (0..every).map(move |first| Self { span, first, every })
        };
        spans().enumerate().flat_map(of_span).collect()
    }
}

pub fn forward(qkv: &Qkv, sinks: &[f32], queries: &Spans, keys: &Spans) -> Tensor {
    let heads = Heads::new(qkv, sinks);
    let Heads { size, shared, kv_heads, .. } = heads;
    let width = heads.kernel.width;
    let result = empty(heads.q.count, heads.q.width, qkv.q.kind());
    let (out, Lengths { block, span, scores, scratch }) = (Rows::new(&result), heads.lengths(queries, keys));
    let shares = Share::all(queries, keys);
    let (queries, keys) = (&queries.ranges, &keys.ranges);
    parallel(
        shares.len() * kv_heads,
        [block, span, span, scores, scratch],
        #[inline(always)]
        |task, [q, k, v, p, scratch]| {
            let Share { span, first, every } = shares[task / kv_heads];
            let task = Task { queries: &queries[span], keys: &keys[span], head: task % kv_heads };
            let turned_k = heads.turned(heads.k, task, k, scratch);
            heads.gather(heads.v, task.keys.clone(), task.head, 1, v);
            for (tokens, visible) in heads.blocks(task).skip(first).step_by(every) {
                heads.gather(heads.q, tokens.clone(), task.head, shared, q);
                let block = heads.matrix(q, tokens.len() * shared, size);
                let p = heads.probabilities(task, block, turned_k.with_columns(visible.clone(), width), p);
                heads.multiply(p, heads.matrix(v, visible.end, size).with_rows(visible), q, false);
                heads.scatter(out, tokens, task.head, shared, q);
            }
        },
    );
    result
}

/// The gradients of the three inputs, and each span's of the sinks.
pub fn backward(dy: &Tensor, qkv: &Qkv, sinks: &[f32], queries: &Spans, keys: &Spans) -> ([Tensor; 3], Tensor) {
    let heads = Heads::new(qkv, sinks);
    let Heads { size, shared, kv_heads, .. } = heads;
    let width = heads.kernel.width;
    let results = [(heads.q, qkv.q.kind()), (heads.k, Kind::Float), (heads.v, Kind::Float)];
    let results = results.map(|(like, kind)| empty(like.count, like.width, kind));
    let (dy, [dq_out, dk_out, dv_out]) = (Rows::new(dy), results.each_ref().map(Rows::new));
    let Lengths { block, span, scores, scratch } = heads.lengths(queries, keys);
    let (queries, keys) = (&queries.ranges, &keys.ranges);
    let of_sinks = empty(queries.len(), kv_heads * shared, Kind::Float);
    let d_sinks_out = Rows::new(&of_sinks);
    parallel(
        queries.len() * kv_heads,
        [block, block, span, span, span, span, span, scores, scores, scratch, shared],
        #[inline(always)]
        |index, [q, d_out, k, turned_k, turned_v, dk, dv, p, ds, scratch, d_sinks]| {
            let task =
                Task { queries: &queries[index / kv_heads], keys: &keys[index / kv_heads], head: index % kv_heads };
            d_sinks.fill(0.0);
            heads.gather(heads.k, task.keys.clone(), task.head, 1, k);
            let turned_k = heads.turned(heads.k, task, turned_k, scratch);
            let turned_v = heads.turned(heads.v, task, turned_v, scratch);
            dk[..task.keys.len() * heads.padded(size)].fill(0.0);
            dv[..task.keys.len() * heads.padded(size)].fill(0.0);
            for (tokens, visible) in heads.blocks(task) {
                let rows = tokens.len() * shared;
                heads.gather(heads.q, tokens.clone(), task.head, shared, q);
                heads.gather(dy, tokens.clone(), task.head, shared, d_out);
                let (block, d_out) = (heads.matrix(q, rows, size), heads.matrix(d_out, rows, size));
                let p = heads.probabilities(task, block, turned_k.with_columns(visible.clone(), width), p);
                let first = visible.start * heads.padded(size);
                heads.multiply(p.transposed(), d_out, &mut dv[first..], true);
                heads.multiply(d_out, turned_v.with_columns(visible.clone(), width), ds, false);
                for (row, (ds, p)) in
                    (0..rows).zip(ds.chunks_exact_mut(p.row_step).zip(p.values.chunks_exact(p.row_step)))
                {
                    let mean = dot(ds, p);
                    if !sinks.is_empty() {
                        d_sinks[row % shared] -= (1.0 - sum(p)) * mean;
                    }
                    zip(ds, p, |dp, p| p * (dp - mean) * heads.scale);
                }
                let ds = heads.matrix(ds, rows, visible.len());
                heads.multiply(ds.transposed(), block, &mut dk[first..], true);
                heads.multiply(ds, heads.matrix(k, visible.end, size).with_rows(visible), q, false);
                heads.scatter(dq_out, tokens, task.head, shared, q);
            }
            heads.scatter(dk_out, task.keys.clone(), task.head, 1, dk);
            heads.scatter(dv_out, task.keys.clone(), task.head, 1, dv);
            d_sinks_out.write(index / kv_heads, task.head * shared, d_sinks);
        },
    );
    (results, of_sinks)
}
