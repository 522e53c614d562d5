//! The launches of linear attention. `kernels/delta_chunks.py` has its formulas.
//!
//! A pass takes the same number of them however many sequences it has: prompts go together, then completions, and
//! so on for each further generation.

use tch::{Kind, Tensor};

use super::{Backend, Fused, Launch, blocks, floats, like, shape};
use crate::architecture::spec::DeltaShape;
use crate::ops::delta::{Chunks, Generation};
use crate::ops::packing::Spans;
use crate::ops::{Delta, DeltaStates, Lanes, Scanned, Sequences};

/// The largest shapes that have a variant.
pub const MAX_SIZE: i64 = 128;
pub const MAX_TAPS: i64 = 4;

const ROW_TILE: i64 = 16;
const VALUE_BLOCK: i64 = 32;

/// What the delta rule needs of each chunk, whatever state it starts with.
struct Solved<'a> {
    layer: &'a Delta,
    chunks: &'a Chunks,
    /// `[rows, convolved width]`.
    convolved: Tensor,
    rates: Tensor,
    inverses: Tensor,
    scores: Tensor,
}

/// What a backward pass needs of the scan.
struct Trail {
    /// `[rows, value width]`.
    news: Tensor,
    /// `[chunks, heads, key size, value size]`: the state that each starts with.
    states: Tensor,
}

fn chunk_length(kind: Kind) -> i64 {
    if kind == Kind::Float { 16 } else { 64 }
}

fn with_heads(launch: Launch, shape: DeltaShape) -> Launch {
    let DeltaShape { key_heads, value_heads, key_size, value_size, .. } = shape;
    launch.ints([key_heads, value_heads, key_size, value_size]).at_least("SIZE", key_size.max(value_size))
}

/// `[taps, convolved width]`.
fn by_tap(layer: &Delta) -> Tensor {
    layer.convolution.value.squeeze_dim(1).tr().contiguous()
}

impl Solved<'_> {
    fn state_shape(&self, count: i64) -> [i64; 4] {
        let DeltaShape { value_heads, key_size, value_size, .. } = self.layer.shape;
        [count, value_heads, key_size, value_size]
    }

    /// Room for a state of each of these sequences.
    fn states_of(&self, sequences: &Tensor) -> Tensor {
        floats(&self.state_shape(shape(sequences).0), &self.convolved)
    }

    /// The start of either scan's launch, over these sequences. They start from any `linked` states, and fill any `left`.
    fn scan<'a>(
        &'a self,
        kernel: &'static str,
        sequences: &'a Tensor,
        linked: Option<&'a Tensor>,
        left: Option<&'a Tensor>,
    ) -> Launch<'a> {
        let DeltaShape { value_heads, value_size, .. } = self.layer.shape;
        let unused = &self.rates;
        Launch::new(kernel, &[shape(sequences).0, value_heads, blocks(value_size, VALUE_BLOCK)])
            .tensors([&self.convolved, &self.rates, &self.inverses, &self.scores])
            .tensors([&self.chunks.starts, sequences, linked.unwrap_or(unused), left.unwrap_or(unused)])
            .ints([linked.is_some().into(), left.is_some().into()])
            .constant("CHUNK", chunk_length(self.convolved.kind()))
            .constant("VALUES", VALUE_BLOCK)
    }
}

impl<B: Backend> Fused<B> {
    pub(super) fn step_runs(
        &self,
        layer: &Delta,
        projected: &Tensor,
        states: &DeltaStates,
        lanes: &Lanes,
        runs: &Spans,
    ) -> Tensor {
        let (rows, width) = shape(projected);
        let mixed = like(projected, &[rows, layer.shape.value_width()]);
        let launch = Launch::new("delta_steps", &[runs.starts.size()[0] - 1, layer.shape.value_heads])
            .tensors([projected, &layer.convolution.value, &layer.log_rate.value, &layer.decay_bias.value])
            .tensors([&layer.norm.value, &states.histories, &states.matrices])
            .tensors([&lanes.tables, &lanes.lane_tables, &lanes.positions, &runs.starts, &mixed])
            .ints([shape(&lanes.tables).1, layer.shape.taps])
            .at_least("TAPS", layer.shape.taps);
        self.run(with_heads(launch, layer.shape).ints([width]).float(layer.norm_eps));
        mixed
    }

    pub(super) fn scan(
        &self,
        layer: &Delta,
        projected: &Tensor,
        sequences: &Sequences,
        starts: Option<&Tensor>,
    ) -> Scanned {
        let (recalled, ends) = self.recall(&self.solve(layer, projected, sequences), starts, None);
        let ((rows, width), mixed) = (shape(projected), recalled.empty_like());
        let launch = Launch::new("gate_heads", &[blocks(rows, ROW_TILE), layer.shape.value_heads])
            .tensors([&recalled, projected, &layer.norm.value, &mixed])
            .ints([rows]);
        self.run(with_heads(launch, layer.shape).ints([width]).float(layer.norm_eps).constant("ROWS", ROW_TILE));
        Scanned { mixed, ends }
    }

    pub(super) fn scan_backward(
        &self,
        layer: &Delta,
        projected: &Tensor,
        sequences: &Sequences,
        d_mixed: &Tensor,
    ) -> Tensor {
        let (solved, d_projected) = (self.solve(layer, projected, sequences), projected.empty_like());
        let states = like(projected, &solved.state_shape(solved.rates.size()[0]));
        let trail = Trail { news: d_mixed.empty_like(), states };
        let (recalled, _) = self.recall(&solved, None, Some(&trail));
        let d_recalled = self.gate_backward(layer, d_mixed, recalled, projected, &d_projected);
        let d_heads = self.recall_backward(solved, trail, d_recalled, projected, &d_projected);
        self.convolve_backward(layer, d_heads, projected, sequences, &d_projected);
        d_projected
    }

    fn solve<'a>(&self, layer: &'a Delta, projected: &Tensor, sequences: &'a Sequences) -> Solved<'a> {
        let ((rows, width), DeltaShape { key_heads, value_heads, taps, .. }) = (shape(projected), layer.shape);
        let (convolved, weight) = (like(projected, &[rows, layer.shape.convolved_width()]), by_tap(layer));
        let launch = Launch::new("convolve", &[blocks(rows, ROW_TILE), 2 * key_heads + value_heads])
            .tensors([projected, &weight, &sequences.earlier.rows, &convolved])
            .ints([rows, taps]);
        self.run(with_heads(launch, layer.shape).ints([width]).constant("ROWS", ROW_TILE).at_least("TAPS", taps));

        let length = chunk_length(projected.kind());
        let chunks = sequences.chunks(length as usize);
        let count = chunks.starts.size()[0] - 1;
        let rates = floats(&[count, value_heads, 2, length], projected);
        let [inverses, scores] = [(); 2].map(|()| like(projected, &[count, value_heads, length, length]));
        let launch = Launch::new("solve_chunks", &[count, value_heads])
            .tensors([&convolved, projected, &layer.log_rate.value, &layer.decay_bias.value])
            .tensors([&chunks.starts, &rates, &inverses, &scores]);
        self.run(with_heads(launch, layer.shape).ints([width]).constant("CHUNK", length));
        Solved { layer, chunks, convolved, rates, inverses, scores }
    }

    /// What each token recalls, `[rows, value width]`, and the state after each prompt.
    fn recall(&self, solved: &Solved, starts: Option<&Tensor>, trail: Option<&Trail>) -> (Tensor, Tensor) {
        let Solved { layer, chunks, convolved, .. } = solved;
        let recalled = like(convolved, &[shape(convolved).0, layer.shape.value_width()]);
        let [news, states] = trail.map_or([&recalled; 2], |trail| [&trail.news, &trail.states]);
        let mut ends = Vec::new();
        for (index, Generation { forward, .. }) in chunks.generations.iter().enumerate() {
            let left = (index == 0 || index + 1 < chunks.generations.len()).then(|| solved.states_of(forward));
            let launch = solved.scan("scan_chunks", forward, ends.last().or(starts), left.as_ref());
            let launch = launch.tensors([&recalled, news, states]).ints([trail.is_some().into()]);
            self.run(with_heads(launch, layer.shape));
            ends.extend(left);
        }
        (recalled, ends.swap_remove(0))
    }

    /// Fills the gates' columns of `d_projected`, and returns the gradient of `recalled`.
    fn gate_backward(
        &self,
        layer: &Delta,
        d_mixed: &Tensor,
        recalled: Tensor,
        projected: &Tensor,
        d_projected: &Tensor,
    ) -> Tensor {
        let ((rows, width), DeltaShape { value_heads, value_size, .. }) = (shape(projected), layer.shape);
        let (tiles, d_recalled) = (blocks(rows, ROW_TILE), recalled.empty_like());
        let parts = floats(&[tiles * value_heads, value_size], projected);
        let launch = Launch::new("gate_heads_backward", &[tiles, value_heads])
            .tensors([d_mixed, &recalled, projected, &layer.norm.value, &d_recalled, d_projected, &parts])
            .ints([rows]);
        self.run(with_heads(launch, layer.shape).ints([width]).float(layer.norm_eps).constant("ROWS", ROW_TILE));
        layer.norm.add_gradient(|| parts.sum_dim_intlist(0, false, Kind::Float));
        d_recalled
    }

    /// Fills the strengths' and the decays' columns of `d_projected`. Returns the gradients of each value head's
    /// queries, keys and values, `[rows, value heads, head width]`.
    fn recall_backward(
        &self,
        solved: Solved,
        Trail { news, states }: Trail,
        d_recalled: Tensor,
        projected: &Tensor,
        d_projected: &Tensor,
    ) -> Tensor {
        let Solved { layer, chunks, convolved, rates, .. } = &solved;
        let (d_written, d_states) = (news.empty_like(), states.empty_like());
        let mut d_starts = None;
        for (index, Generation { backward, .. }) in chunks.generations.iter().enumerate().rev() {
            let left = (index > 0).then(|| solved.states_of(backward));
            let launch = solved.scan("scan_chunks_backward", backward, d_starts.as_ref(), left.as_ref());
            self.run(with_heads(launch.tensors([&d_recalled, &d_written, &d_states]), layer.shape));
            d_starts = left;
        }

        let ((rows, width), count, heads) = (shape(projected), rates.size()[0], layer.shape.value_heads);
        let d_heads = like(projected, &[rows, heads, layer.shape.head_width()]);
        let parts = floats(&[count, 2, heads], projected);
        let launch = Launch::new("chunk_gradients", &[count, heads])
            .tensors([convolved, projected, &layer.log_rate.value, &layer.decay_bias.value, rates, &chunks.starts])
            .tensors([&states, &d_states, &news, &d_recalled, &d_written, &d_heads, d_projected, &parts]);
        self.run(with_heads(launch, layer.shape).ints([width]).constant("CHUNK", chunk_length(projected.kind())));
        layer.log_rate.add_gradient(|| parts.select(1, 0).sum_dim_intlist(0, false, Kind::Float));
        layer.decay_bias.add_gradient(|| parts.select(1, 1).sum_dim_intlist(0, false, Kind::Float));
        d_heads
    }

    /// Fills the convolved columns of `d_projected`.
    fn convolve_backward(
        &self,
        layer: &Delta,
        d_heads: Tensor,
        projected: &Tensor,
        sequences: &Sequences,
        d_projected: &Tensor,
    ) {
        const ROWS: i64 = 32;
        const BLOCK: i64 = 1024;
        let ((rows, width), DeltaShape { key_heads, value_heads, taps, .. }) = (shape(projected), layer.shape);
        let (tiles, convolved_width, weight) = (blocks(rows, ROWS), layer.shape.convolved_width(), by_tap(layer));
        let d_sums = like(projected, &[rows, convolved_width]);
        let parts = floats(&[tiles, convolved_width * taps], projected);
        let launch = Launch::new("convolve_backward", &[tiles, 2 * key_heads + value_heads])
            .tensors([&d_heads, projected, &weight, &sequences.earlier.rows, &d_sums, &parts])
            .ints([rows, taps]);
        self.run(with_heads(launch, layer.shape).ints([width]).constant("ROWS", ROWS).at_least("TAPS", taps));
        if let Some(total) = &layer.convolution.gradient {
            self.add_column_sums(total, &parts);
        }

        // Each row is its own newest tap, so all are among the copies, in order.
        let readers = sequences.earlier.copies();
        let launch = Launch::new("spread_taps", &[rows, blocks(convolved_width, BLOCK)])
            .tensors([&d_sums, &weight, &readers.starts, &readers.places, d_projected])
            .ints([taps, convolved_width, width]);
        self.run(launch.constant("BLOCK", BLOCK));
    }
}
