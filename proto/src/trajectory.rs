//! The spans of a trajectory. They stand here because only this crate can give a generated message methods.

use std::ops::Range;

use crate::wire::batch::Entry;
use crate::wire::{Sample, TokenSpan};

impl Sample {
    /// `trained` is in order, and within `tokens`. All between its ranges is observed.
    pub fn with_trained_spans(tokens: Vec<u32>, trained: impl IntoIterator<Item = Range<usize>>) -> Self {
        let observed =
            gaps(trained, tokens.len()).map(|gap| TokenSpan { start: gap.start as u32, end: gap.end as u32 });
        Self { observed: observed.collect(), tokens, ..Self::default() }
    }

    /// The ranges of `tokens` that are trained on, in order. None is empty.
    pub fn trained_spans(&self) -> impl Iterator<Item = Range<usize>> {
        gaps(self.observed.iter().map(|span| span.start as usize..span.end as usize), self.tokens.len())
    }

    pub fn trained_len(&self) -> usize {
        self.trained_spans().map(|span| span.len()).sum()
    }
}

/// The parts of `0..len` that no range covers.
fn gaps(ranges: impl IntoIterator<Item = Range<usize>>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    let before = move |range: Range<usize>| std::mem::replace(&mut start, range.end)..range.start;
    ranges.into_iter().chain(std::iter::once(len..len)).map(before).filter(|gap| !gap.is_empty())
}

impl Entry {
    /// A whole text to imitate. Its prompt is all before the first of the `trained` ranges, which must not start at 0.
    pub fn to_imitate(mut ids: Vec<u32>, trained: &[Range<usize>]) -> Self {
        let start = trained[0].start;
        ids.truncate(trained[trained.len() - 1].end);
        let spans = trained.iter().map(|span| span.start - start..span.end - start);
        let samples = vec![Sample::with_trained_spans(ids.split_off(start), spans)];
        Self { prompt: ids, samples, masked: false }
    }

    /// Whole texts to rank, from the best down. What they all start with is their prompt.
    pub fn to_rank(texts: &[Vec<u32>]) -> Self {
        let is_shared = |at: &usize| texts.iter().all(|text| text.get(*at) == texts[0].get(*at));
        let shared = (0..texts[0].len()).take_while(is_shared).count();
        let samples = texts.iter().map(|text| Sample::with_trained_spans(text[shared..].to_vec(), [])).collect();
        Self { prompt: texts[0][..shared].to_vec(), samples, masked: false }
    }

    /// The prompt followed by each trajectory.
    pub fn whole_texts(&self) -> impl Iterator<Item = Vec<u32>> {
        self.samples.iter().map(|sample| [&self.prompt[..], &sample.tokens].concat())
    }
}
