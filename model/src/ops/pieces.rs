//! Without flash attention, libtorch holds all of a call's scores, padded to its longest span. So a large pass goes a piece
//! at a time.

use std::ops::Range;

use tch::{Device, Tensor};

use super::Heads;
use super::packing::Spans;

/// The tests' passes are small, and must be cut too.
const MOST_SCORES: usize = if cfg!(test) { 1 << 10 } else { 1 << 26 };

/// Some queries of one span, and the keys that they see, which end with their own.
pub(super) struct Piece {
    queries: Range<usize>,
    keys: Range<usize>,
}

impl Piece {
    /// In the order of their queries. Nothing, if one call can take all.
    pub fn all(heads: Heads, queries: &Spans, keys: &Spans) -> Option<Vec<Self>> {
        let padded = queries.ranges.len() * (heads.queries * queries.longest * keys.longest) as usize;
        let of_span = |(own, seen): (&Range<usize>, &Range<usize>)| {
            let step = (MOST_SCORES / (heads.queries as usize * seen.len())).max(1);
            let piece = |start: usize| {
                let queries = start..own.end.min(start + step);
                Self { keys: seen.start..seen.end - (own.end - queries.end), queries }
            };
            Vec::from_iter(own.clone().step_by(step).map(piece))
        };
        (padded > MOST_SCORES).then(|| queries.ranges.iter().zip(&keys.ranges).flat_map(of_span).collect())
    }

    pub fn spans(&self, device: Device) -> [Spans; 2] {
        [&self.queries, &self.keys].map(|rows| Spans::of_lengths([rows.len()], device))
    }

    pub fn of_queries(&self, all: &Tensor) -> Tensor {
        all.narrow(0, self.queries.start as i64, self.queries.len() as i64)
    }

    /// Its rows of the queries, the keys and the values.
    pub fn of(&self, [q, k, v]: [&Tensor; 3]) -> [Tensor; 3] {
        let [k, v] = [k, v].map(|all| all.narrow(0, self.keys.start as i64, self.keys.len() as i64));
        [self.of_queries(q), k, v]
    }
}
