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

    /// The bytes that `experts` has for each token, which is 0 where none were recorded.
    pub fn experts_per_token(&self) -> usize {
        self.experts.len() / self.tokens.len().max(1)
    }

    /// The ranges of `tokens` that each follow the prompt directly. There is one, unless a history was rewritten.
    pub fn parts(&self) -> impl Iterator<Item = Range<usize>> {
        let restarts = || self.restarts.iter().map(|at| *at as usize);
        [0].into_iter().chain(restarts()).zip(restarts().chain([self.tokens.len()])).map(|(start, end)| start..end)
    }

    /// Adds a part, whose `observed` spans count from its own start.
    pub fn push_part(&mut self, tokens: &[u32], observed: impl IntoIterator<Item = Range<usize>>) {
        let offset = self.tokens.len();
        self.restarts.extend((offset > 0).then_some(offset as u32));
        self.tokens.extend(tokens);
        let spans = observed.into_iter().filter(|span| !span.is_empty());
        let moved =
            |span: Range<usize>| TokenSpan { start: (offset + span.start) as u32, end: (offset + span.end) as u32 };
        self.observed.extend(spans.map(moved));
    }

    /// The observed tokens with which each part begins.
    pub fn openings(&self) -> impl Iterator<Item = &[u32]> {
        self.parts().filter(|part| !part.is_empty()).map(|part| {
            let opening = self.observed.iter().find(|span| span.start as usize == part.start);
            &self.tokens[part.start..opening.map_or(part.start, |span| span.end as usize)]
        })
    }

    /// Its tokens after the first of those, which an episode's rewards and records take for its prompt.
    pub fn after_opening(&self) -> &[u32] {
        &self.tokens[self.openings().next().unwrap_or_default().len()..]
    }

    /// Without the first `count` tokens of each part, all of which must be observed.
    fn without_opening(self, count: usize) -> Self {
        let mut shorter = Self { tokens: Vec::new(), observed: Vec::new(), restarts: Vec::new(), ..self.clone() };
        let width = self.experts_per_token();
        shorter.prompt_experts = self.experts.slice(..count * width);
        let mut experts = Vec::new();
        for part in self.parts().filter(|part| !part.is_empty()) {
            let start = part.start + count;
            experts.extend(&self.experts[start * width..part.end * width]);
            let own = self.observed.iter().filter(|span| part.contains(&(span.start as usize)));
            let moved = own.map(|span| (span.start as usize).saturating_sub(start)..span.end as usize - start);
            shorter.push_part(&self.tokens[start..part.end], moved);
        }
        Self { experts: experts.into(), ..shorter }
    }
}

/// The parts of `0..len` that no range covers.
fn gaps(ranges: impl IntoIterator<Item = Range<usize>>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    let before = move |range: Range<usize>| std::mem::replace(&mut start, range.end)..range.start;
    ranges.into_iter().chain(std::iter::once(len..len)).map(before).filter(|gap| !gap.is_empty())
}

impl Entry {
    /// Samples as a rollout server gives them. Episodes bring their own prompts, and what all of those start with
    /// becomes the group's, so that it is computed once.
    pub fn of_samples(prompt: &[u32], samples: Vec<Sample>) -> Self {
        if samples.iter().all(|sample| sample.episode.is_none()) {
            return Self { prompt: prompt.to_vec(), samples, masked: false };
        }
        let shared = samples
            .iter()
            .flat_map(Sample::openings)
            .reduce(|shared, opening| &shared[..shared.iter().zip(opening).take_while(|(a, b)| a == b).count()]);
        let prompt = shared.unwrap_or_default().to_vec();
        let samples = samples.into_iter().map(|sample| sample.without_opening(prompt.len())).collect();
        Self { prompt, samples, masked: false }
    }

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
