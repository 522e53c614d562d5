//! Divides an update's samples among ranks and into passes. Every rank computes the same division.

use std::ops::Range;

use stagger_model::{Decoder, Packed, Partition, Parts};
use tch::Device;

use crate::economy::Economy;
use crate::sample::Sample;

/// How large a pass may be, in tokens.
#[derive(Clone, Copy, PartialEq)]
pub struct Room {
    pub budget: usize,
    /// For the parts of an episode that mostly repeat each other.
    pub most: usize,
    pub device: Device,
}

impl Room {
    pub fn of(decoder: &Decoder, economy: Economy) -> Self {
        let most = economy.longest_episode.min(decoder.architecture.context);
        Self { budget: economy.micro_batch_tokens, most, device: decoder.compute().device }
    }
}

/// The tokens that a pass over these samples computes, counting each prompt once.
fn cost(samples: &[Sample]) -> usize {
    let prompts: usize = samples.chunk_by(Sample::same_group).map(|group| group[0].prompt.len()).sum();
    prompts + samples.iter().map(|sample| sample.cost).sum::<usize>()
}

/// Cuts `samples` into `parts` runs of about equal cost, some of which may be empty.
fn cut(samples: &[Sample], parts: usize) -> Vec<Range<usize>> {
    let total = cost(samples);
    let mut before = 0;
    let mut part_of = Vec::new();
    for group in samples.chunk_by(Sample::same_group) {
        for (index, sample) in group.iter().enumerate() {
            let own = sample.cost + if index == 0 { sample.prompt.len() } else { 0 };
            part_of.push((before + own / 2) * parts / total);
            before += own;
        }
    }
    let start = |part: usize| part_of.partition_point(|own| *own < part);
    (0..parts).map(|part| start(part)..start(part + 1)).collect()
}

/// This rank's micro-batches. Each costs at most `budget`, unless it is a single sample.
pub fn divide(samples: &[Sample], Partition { rank, size, .. }: Partition, budget: usize) -> Vec<Range<usize>> {
    let own = cut(samples, size).swap_remove(rank);
    // A group is cut only if it is too large alone, since each piece computes the prompt again.
    let pieces = samples[own.clone()].chunk_by(Sample::same_group).flat_map(|group| {
        let in_parts = |parts| Vec::from_iter(cut(group, parts).into_iter().map(|piece| &group[piece]));
        let fits = |pieces: &Vec<&[Sample]>| pieces.iter().all(|piece| piece.len() <= 1 || cost(piece) <= budget);
        (1..group.len()).map(in_parts).find(fits).unwrap_or_else(|| group.chunks(1).collect())
    });
    fill(own.start, pieces, budget)
}

/// As [`divide`], but no group is ever cut. A ranking's loss needs all its texts in one pass.
pub fn divide_whole_groups(
    samples: &[Sample],
    Partition { rank, size, .. }: Partition,
    budget: usize,
) -> Vec<Range<usize>> {
    let groups = samples.chunk_by(Sample::same_group).count();
    let start = |rank: usize| samples.partition_point(|sample| sample.group < rank * groups / size);
    fill(start(rank), samples[start(rank)..start(rank + 1)].chunk_by(Sample::same_group), budget)
}

/// Joins consecutive `pieces`, of which the first begins at `start`, for as long as they fit the budget.
fn fill<'a>(start: usize, pieces: impl Iterator<Item = &'a [Sample<'a>]>, budget: usize) -> Vec<Range<usize>> {
    let mut batches = Vec::new();
    let mut current = start..start;
    let mut used = 0;
    for piece in pieces {
        if used + cost(piece) > budget {
            batches.push(current.clone());
            current.start = current.end;
            used = 0;
        }
        current.end += piece.len();
        used += cost(piece);
    }
    batches.push(current);
    batches.retain(|batch| !batch.is_empty());
    batches
}

/// A micro-batch, as the passes that compute it. There is one, unless a lone episode's parts are too much for that.
pub fn pack(samples: &[Sample], Room { budget, most, device }: Room) -> Vec<Packed> {
    if let [Sample { prompt, images, trajectory, .. }] = samples {
        let [budget, most] = [budget, most].map(|limit| limit.saturating_sub(prompt.len()));
        let pieces = Parts::in_pieces(trajectory, budget, most).into_iter();
        return pieces.map(|parts| Packed::of_parts(&[(prompt, images, vec![parts])], device)).collect();
    }
    let groups = samples.chunk_by(Sample::same_group);
    let groups = groups.map(|group| {
        (group[0].prompt, group[0].images, group.iter().map(|own| Parts::whole(own.trajectory)).collect())
    });
    vec![Packed::of_parts(&Vec::from_iter(groups), device)]
}

#[cfg(test)]
mod tests {
    use stagger_common::random::Seed;
    use stagger_common::{Trajectory, TrajectoryGroup};

    use super::*;

    #[test]
    fn each_sample_is_trained_once_within_the_budget_and_ranks_are_balanced() {
        for stream in (0..300).map(Seed::new) {
            let below = |index: usize, limit: u64| (stream.bits(index as u64) % limit) as usize;
            let size = 1 + below(0, 4);
            let budget = 1 + below(1, 600);
            let trajectory = |index: &usize| Trajectory::of_tokens(vec![0; 1 + below(200 + index, 100)]);
            let group = |(index, own): (usize, &[usize])| TrajectoryGroup {
                prompt: vec![0; 1 + below(100 + index, 30)],
                samples: own.iter().map(trajectory).collect(),
                ..TrajectoryGroup::default()
            };
            let groups: Vec<_> =
                Vec::from_iter(0..below(3, 60)).chunks(1 + below(2, 8)).enumerate().map(group).collect();
            let samples = Sample::all(&groups);
            let mut trained = Vec::new();
            for rank in 0..size {
                let batches = divide(&samples, Partition { rank, size, shards_weights: false }, budget);
                assert!(batches.iter().all(|batch| batch.len() == 1 || cost(&samples[batch.clone()]) <= budget));
                let own = Vec::from_iter(batches.into_iter().flatten());
                let tokens: usize = own.iter().map(|index| samples[*index].trajectory.tokens.len()).sum();
                assert!(tokens <= cost(&samples) / size + 130);
                trained.extend(own);
            }
            assert_eq!(trained, Vec::from_iter(0..samples.len()));
        }
    }
}
