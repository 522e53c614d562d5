//! The first release's way to address the cache, by ranges of rows, on top of the tables that replaced it.

use std::ops::Range;

use anyhow::Result;
use tch::Tensor;

use crate::{Decoder, Draw, Drawn, Feed, Graphs, KvCache, Prefill};

/// A sequence in a decode step. [`Feed`] replaces it.
#[derive(Clone, Debug)]
pub struct Lane {
    /// The token drawn last.
    pub token: u32,
    /// The cache rows of its prompt.
    pub prompt: Range<usize>,
    /// The cache rows of its completion so far. The step writes the last, which is `token`'s.
    pub own: Range<usize>,
}

/// [`Graphs`] replaces it.
pub struct Replay {
    graphs: Graphs,
    longest: usize,
}

fn feeds(decoder: &Decoder, cache: &mut KvCache, lanes: &[Lane]) -> Vec<Feed> {
    let rows = |lane: &Lane| lane.prompt.clone().chain(lane.own.clone()).map(|row| row as u32).collect();
    let all: Vec<Vec<u32>> = lanes.iter().map(rows).collect();
    let tables: Vec<(usize, &[u32])> = all.iter().map(Vec::as_slice).enumerate().collect();
    cache.reserve_tables(lanes.len(), all.iter().map(Vec::len).max().unwrap_or(0));
    decoder.set_tables(cache, &tables);
    let feed = |((table, rows), lane): ((usize, &[u32]), &Lane)| Feed {
        token: lane.token,
        position: rows.len() - 1,
        table,
        row: rows[rows.len() - 1],
    };
    tables.into_iter().zip(lanes).map(feed).collect()
}

impl Decoder {
    /// As [`Self::prefill_rows`], with each prompt stored from the cache row given.
    pub fn prefill(&self, cache: &mut KvCache, prompts: &[(&[u32], usize)]) -> Tensor {
        let rows: Vec<Vec<u32>> =
            prompts.iter().map(|(prompt, start)| (*start as u32..).take(prompt.len()).collect()).collect();
        let prompts: Vec<_> = prompts.iter().zip(&rows).map(|((tokens, _), rows)| Prefill { tokens, rows }).collect();
        self.prefill_rows(cache, &prompts)
    }

    /// As [`Self::feed`].
    pub fn decode(&self, cache: &mut KvCache, lanes: &[Lane]) -> Tensor {
        let feeds = feeds(self, cache, lanes);
        self.feed(cache, &feeds)
    }
}

impl Replay {
    /// `longest` bounds the length of a prompt, and of a completion.
    pub fn new(decoder: &Decoder, longest: [usize; 2]) -> Option<Self> {
        Graphs::new(decoder).map(|graphs| Self { graphs, longest: longest.iter().sum() })
    }

    /// As [`Decoder::decode`] followed by [`Decoder::sample`].
    pub fn step(
        &mut self,
        decoder: &Decoder,
        cache: &mut KvCache,
        lanes: &[Lane],
        draws: &[Draw],
    ) -> Result<Vec<Drawn>> {
        cache.reserve_tables(lanes.len(), self.longest);
        let feeds = feeds(decoder, cache, lanes);
        self.graphs.step(decoder, cache, &feeds, draws)
    }
}
