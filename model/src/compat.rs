//! The first release's items that have moved or been replaced, as re-exports and thin wrappers.

use std::ops::Range;

use stagger_common::Trajectory;
#[deprecated(note = "these moved to `stagger_task`")]
pub use stagger_task::{Prompt, Tokenizer, hub};
use tch::{Device, Tensor};

use crate::{Decoder, Feed, KvCache, Packed, Prefill, SharedPrompt};

/// A prompt and completions of it. [`SharedPrompt`] replaces it.
#[derive(Clone, Debug)]
pub struct Continuations<'a> {
    pub prompt: &'a [u32],
    pub completions: Vec<&'a [u32]>,
}

impl Packed {
    /// As [`Self::of`].
    pub fn new(groups: &[Continuations], device: Device) -> Self {
        let trajectory = |ids: &&[u32]| Trajectory { tokens: ids.to_vec(), ..Trajectory::default() };
        let all: Vec<Vec<_>> = groups.iter().map(|group| group.completions.iter().map(trajectory).collect()).collect();
        let shared = groups.iter().zip(&all);
        let shared =
            shared.map(|(group, own)| SharedPrompt { prompt: group.prompt, trajectories: own.iter().collect() });
        Self::of(&shared.collect::<Vec<_>>(), device)
    }

    /// A pass that has one output for each text, after its last token.
    pub fn ends<'a>(texts: impl IntoIterator<Item = &'a [u32]>, device: Device) -> Self {
        let texts = texts.into_iter().map(|prompt| Continuations { prompt, completions: vec![&[]] });
        Self::new(&texts.collect::<Vec<_>>(), device)
    }
}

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
