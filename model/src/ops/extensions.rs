//! Many new tokens for each of several sequences whose earlier tokens are in the cache.

use std::ops::Range;
use std::sync::OnceLock;

use tch::{Device, Tensor};

use super::packing::{Spans, indices};
use super::{Heads, Lanes, Ops, Sequences, Sinks};

/// An extension's bits do not depend on where it was cut, so long as that is at a multiple of this position. Only linear
/// attention on a GPU needs that much.
pub const CUT_EVERY: usize = 64;

/// Lanes that follow each other, and are tokens of one sequence in their order.
pub struct Extension {
    pub lanes: Range<usize>,
    /// As the lanes have them: their table, and the first one's position.
    pub table: usize,
    pub position: usize,
}

/// All the lanes of a pass.
pub struct Extensions {
    pub all: Vec<Extension>,
    /// What all layers of a kind share: those of linear attention, of full attention, and with a window.
    sequences: OnceLock<Sequences>,
    whole: OnceLock<Vec<Copied>>,
    windowed: OnceLock<Vec<Copied>>,
}

/// Neighbouring extensions whose cache rows are copied out together.
struct Copied {
    lanes: Range<usize>,
    rows: Tensor,
    queries: Spans,
    keys: Spans,
}

impl Extension {
    /// The length of its sequence, once it has been taken in.
    pub fn end(&self) -> usize {
        self.position + self.lanes.len()
    }
}

impl Extensions {
    /// From each one's table, and the positions of its tokens.
    pub fn new(each: impl IntoIterator<Item = (usize, Range<usize>)>) -> Self {
        let mut all = Vec::<Extension>::new();
        for (table, positions) in each {
            let first = all.last().map_or(0, |last| last.lanes.end);
            all.push(Extension { lanes: first..first + positions.len(), table, position: positions.start });
        }
        Self { all, sequences: OnceLock::new(), whole: OnceLock::new(), windowed: OnceLock::new() }
    }

    pub fn spans(&self, device: Device) -> Spans {
        Spans::of_lengths(self.all.iter().map(|own| own.lanes.len()), device)
    }

    pub fn sequences(&self, taps: usize, device: Device) -> &Sequences {
        self.sequences.get_or_init(|| Sequences::of_extensions(&self.all, taps, device))
    }
}

/// Copies out the cache rows that each extension sees, and attends to those as training does. A copy is read by all of an
/// extension's tokens, so it costs little beside them.
pub fn attend_to_copies(
    ops: &(impl Ops + ?Sized),
    qkv: &Tensor,
    heads: Heads,
    sinks: Sinks,
    pool: &Tensor,
    lanes: &Lanes,
    extensions: &Extensions,
) -> Tensor {
    let batches = if heads.window.is_some() { &extensions.windowed } else { &extensions.whole };
    let attend = |Copied { lanes, rows, queries, keys }: &Copied| {
        let own = qkv.narrow(0, lanes.start as i64, lanes.len() as i64);
        ops.attend(&heads.split(&own, &pool.index_select(0, rows)), sinks, queries, keys).output
    };
    let batches = batches.get_or_init(|| Copied::all(&extensions.all, &lanes.tables, heads.window));
    Tensor::cat(&Vec::from_iter(batches.iter().map(attend)), 0)
}

impl Copied {
    /// A batch is bounded as if all were as long as its longest, since libtorch's plain attention pads them to that.
    fn all(mut rest: &[Extension], tables: &Tensor, window: Option<i64>) -> Vec<Self> {
        const MOST_COPIED: usize = 1 << 15;
        let mut batches = Vec::new();
        while !rest.is_empty() {
            let mut longest = 0;
            let fits = |(own, count): &(&Extension, usize)| {
                longest = own.end().max(longest);
                count * longest <= MOST_COPIED
            };
            let count = rest.iter().zip(1..).take_while(fits).count().max(1);
            batches.extend(rest.split_off(..count).map(|some| Self::new(some, tables, window)));
        }
        batches
    }

    fn new(some: &[Extension], tables: &Tensor, window: Option<i64>) -> Self {
        let (device, width) = (tables.device(), tables.size()[1] as usize);
        // Keys keep their places in a kernel's vectors. What has left the window is gone, so any row stands in for it.
        let seen = |own: &Extension| {
            let oldest = window.map_or(0, |window| (own.position + 1).saturating_sub(window as usize));
            let first_cell = own.table * width;
            (oldest - oldest % CUT_EVERY..own.end()).map(move |position| first_cell + position.max(oldest))
        };
        Self {
            lanes: some[0].lanes.start..some[some.len() - 1].lanes.end,
            rows: tables.take(&indices(some.iter().flat_map(seen), device)),
            queries: Spans::of_lengths(some.iter().map(|own| own.lanes.len()), device),
            keys: Spans::of_lengths(some.iter().map(|own| seen(own).len()), device),
        }
    }
}
