//! Divides an update's trajectories among ranks and into passes. Every rank computes the same division.

use stagger_common::Trajectory;
use stagger_model::{Collective, Packed, SharedPrompt};
use tch::Device;

/// A trajectory with its prompt. Examples of one group lie next to each other.
pub struct Example<'a> {
    /// Its place among all that are being divided.
    pub index: usize,
    pub group: usize,
    pub prompt: &'a [u32],
    pub trajectory: &'a Trajectory,
}

fn by_group<'e, 'a>(examples: &'e [Example<'a>]) -> impl Iterator<Item = &'e [Example<'a>]> {
    examples.chunk_by(|a, b| a.group == b.group)
}

/// The tokens that a pass over these examples computes, counting each prompt once.
fn cost(examples: &[Example]) -> usize {
    let prompts: usize = by_group(examples).map(|group| group[0].prompt.len()).sum();
    prompts + examples.iter().map(|example| example.trajectory.tokens.len()).sum::<usize>()
}

/// Cuts `examples` into `parts` runs of about equal cost, some of which may be empty.
fn cut<'e, 'a>(examples: &'e [Example<'a>], parts: usize) -> Vec<&'e [Example<'a>]> {
    let (total, mut before) = (cost(examples), 0);
    let mut part_of = Vec::new();
    for group in by_group(examples) {
        for (index, example) in group.iter().enumerate() {
            let own = example.trajectory.tokens.len() + if index == 0 { example.prompt.len() } else { 0 };
            part_of.push((before + own / 2) * parts / total);
            before += own;
        }
    }
    let start = |part: usize| part_of.partition_point(|own| *own < part);
    (0..parts).map(|part| &examples[start(part)..start(part + 1)]).collect()
}

/// This rank's micro-batches. Each costs at most `budget`, unless it is a single example.
pub fn divide<'e, 'a>(examples: &'e [Example<'a>], ranks: &Collective, budget: usize) -> Vec<&'e [Example<'a>]> {
    micro_batches(cut(examples, ranks.size())[ranks.rank()], budget)
}

fn micro_batches<'e, 'a>(shard: &'e [Example<'a>], budget: usize) -> Vec<&'e [Example<'a>]> {
    // A group is cut only if it is too large alone, since each piece computes the prompt again.
    let pieces = by_group(shard).flat_map(|group| {
        let fits = |pieces: &Vec<&[Example]>| pieces.iter().all(|piece| piece.len() <= 1 || cost(piece) <= budget);
        (1..group.len()).map(|parts| cut(group, parts)).find(fits).unwrap_or_else(|| group.chunks(1).collect())
    });
    fill(shard, pieces, budget)
}

/// As [`divide`], but no group is ever cut. A ranking's loss needs all its texts in one pass.
pub fn divide_whole_groups<'e, 'a>(
    examples: &'e [Example<'a>],
    ranks: &Collective,
    budget: usize,
) -> Vec<&'e [Example<'a>]> {
    let groups = by_group(examples).count();
    let start = |rank: usize| examples.partition_point(|example| example.group < rank * groups / ranks.size());
    let shard = &examples[start(ranks.rank())..start(ranks.rank() + 1)];
    fill(shard, by_group(shard), budget)
}

/// Joins the consecutive `pieces` of `shard` for as long as they fit the budget.
fn fill<'e, 'a>(
    shard: &'e [Example<'a>],
    pieces: impl Iterator<Item = &'e [Example<'a>]>,
    budget: usize,
) -> Vec<&'e [Example<'a>]> {
    let mut batches = Vec::new();
    let mut current = 0..0;
    let mut used = 0;
    for piece in pieces {
        if used + cost(piece) > budget {
            batches.push(&shard[current.clone()]);
            current.start = current.end;
            used = 0;
        }
        current.end += piece.len();
        used += cost(piece);
    }
    batches.push(&shard[current]);
    batches.retain(|batch| !batch.is_empty());
    batches
}

pub fn pack(examples: &[Example], device: Device) -> Packed {
    let groups = by_group(examples).map(|group| SharedPrompt {
        prompt: group[0].prompt,
        trajectories: group.iter().map(|example| example.trajectory).collect(),
    });
    Packed::of(&groups.collect::<Vec<_>>(), device)
}

#[cfg(test)]
mod tests {
    use stagger_common::random::Stream;

    use super::*;

    #[test]
    fn each_example_is_trained_once_within_the_budget_and_ranks_are_balanced() {
        let tokens = [0; 100];
        let of_length = Vec::from_iter((1..=100).map(|len| Trajectory { tokens: vec![0; len], ..Default::default() }));
        for stream in (0..300).map(Stream::new) {
            let below = |index: usize, limit: u64| (stream.bits(index as u64) % limit) as usize;
            let (ranks, budget, size) = (1 + below(0, 4), 1 + below(1, 600), 1 + below(2, 8));
            let example = |index: usize| Example {
                index,
                group: index / size,
                prompt: &tokens[..1 + below(100 + index / size, 30)],
                trajectory: &of_length[below(200 + index, 100)],
            };
            let examples: Vec<_> = (0..below(3, 60)).map(example).collect();
            let mut trained = Vec::new();
            for shard in cut(&examples, ranks) {
                let batches = micro_batches(shard, budget);
                assert!(batches.iter().all(|batch| batch.len() == 1 || cost(batch) <= budget));
                let own: usize = shard.iter().map(|example| example.trajectory.tokens.len()).sum();
                assert!(own <= cost(&examples) / ranks + 130);
                trained.extend(batches.iter().flat_map(|batch| *batch).map(|example| example.index));
            }
            assert_eq!(trained, (0..examples.len()).collect::<Vec<_>>());
        }
    }
}
