//! Many new tokens for each of several sequences whose earlier tokens are in the cache.

use std::ops::Range;
use std::sync::OnceLock;

use tch::{Device, Tensor};

use super::packing::Spans;
use super::{Heads, Lanes, Ops, Sequences};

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
    sequences: OnceLock<Sequences>,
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
        Self { all, sequences: OnceLock::new() }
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
    pool: &Tensor,
    lanes: &Lanes,
    extensions: &Extensions,
) -> Tensor {
    const MOST_COPIED: usize = 1 << 15;
    let seen_rows = |own: &Extension| {
        let oldest = heads.window.map_or(0, |window| (own.position + 1).saturating_sub(window as usize));
        let rows = lanes.tables.get(own.table as i64).slice(0, oldest as i64, own.end() as i64, 1);
        // Keys keep their places in a kernel's vectors. What has left the window is gone, so any row stands in for it.
        Tensor::cat(&[rows.narrow(0, 0, 1).repeat([(oldest % CUT_EVERY) as i64]), rows], 0)
    };
    let attend = |some: &[Extension]| {
        let rows = Vec::from_iter(some.iter().map(seen_rows));
        let queries = Spans::of_lengths(some.iter().map(|own| own.lanes.len()), qkv.device());
        let keys = Spans::of_lengths(rows.iter().map(Tensor::numel), qkv.device());
        let own = qkv.slice(0, some[0].lanes.start as i64, some[some.len() - 1].lanes.end as i64, 1);
        ops.attend(&heads.split(&own, &pool.index_select(0, &Tensor::cat(&rows, 0))), &queries, &keys).output
    };
    let at_once = (MOST_COPIED / lanes.longest as usize).max(1);
    Tensor::cat(&Vec::from_iter(extensions.all.chunks(at_once).map(attend)), 0)
}
