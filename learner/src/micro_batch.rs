//! Divides an update's samples among ranks and into passes. Every rank computes the same division.

use stagger_model::{Collective, Continuations};

/// A completion to train on, with whatever its loss needs. Examples of one group lie next to each other.
pub struct Example<'a, T> {
    pub group: usize,
    pub prompt: &'a [u32],
    pub completion: &'a [u32],
    pub extra: T,
}

fn by_group<'e, 'a, T>(examples: &'e [Example<'a, T>]) -> impl Iterator<Item = &'e [Example<'a, T>]> {
    examples.chunk_by(|a, b| a.group == b.group)
}

/// The tokens that a pass over these examples computes, counting each prompt once.
fn cost<T>(examples: &[Example<T>]) -> usize {
    let prompts: usize = by_group(examples).map(|group| group[0].prompt.len()).sum();
    prompts + examples.iter().map(|example| example.completion.len()).sum::<usize>()
}

/// Cuts `examples` into `parts` runs of about equal cost, some of which may be empty.
fn cut<'e, 'a, T>(examples: &'e [Example<'a, T>], parts: usize) -> Vec<&'e [Example<'a, T>]> {
    let (total, mut before) = (cost(examples), 0);
    let mut part_of = Vec::new();
    for group in by_group(examples) {
        for (index, example) in group.iter().enumerate() {
            let own = example.completion.len() + if index == 0 { example.prompt.len() } else { 0 };
            part_of.push((before + own / 2) * parts / total);
            before += own;
        }
    }
    let start = |part: usize| part_of.partition_point(|own| *own < part);
    (0..parts).map(|part| &examples[start(part)..start(part + 1)]).collect()
}

/// This rank's micro-batches. Each costs at most `budget`, unless it is a single example.
pub fn divide<'e, 'a, T>(
    examples: &'e [Example<'a, T>],
    ranks: &Collective,
    budget: usize,
) -> Vec<&'e [Example<'a, T>]> {
    share(examples, [ranks.rank(), ranks.size()], budget)
}

fn share<'e, 'a, T>(
    examples: &'e [Example<'a, T>],
    [rank, ranks]: [usize; 2],
    budget: usize,
) -> Vec<&'e [Example<'a, T>]> {
    let own = cut(examples, ranks)[rank];
    // A group is cut only if it is too large alone, since each piece computes the prompt again.
    let pieces = by_group(own).flat_map(|group| {
        let fits = |pieces: &Vec<&[Example<T>]>| pieces.iter().all(|piece| piece.len() <= 1 || cost(piece) <= budget);
        (1..group.len()).map(|parts| cut(group, parts)).find(fits).unwrap_or_else(|| group.chunks(1).collect())
    });
    let (mut batches, mut start, mut end, mut used) = (Vec::new(), 0, 0, 0);
    for piece in pieces {
        if used + cost(piece) > budget {
            batches.push(&own[start..end]);
            (start, used) = (end, 0);
        }
        (end, used) = (end + piece.len(), used + cost(piece));
    }
    batches.push(&own[start..end]);
    batches.retain(|batch| !batch.is_empty());
    batches
}

pub fn continuations<'a, T>(examples: &[Example<'a, T>]) -> Vec<Continuations<'a>> {
    let completions = |group: &[Example<'a, T>]| group.iter().map(|example| example.completion).collect();
    by_group(examples).map(|group| Continuations { prompt: group[0].prompt, completions: completions(group) }).collect()
}

#[cfg(test)]
mod tests {
    use stagger_common::random::Stream;

    use super::*;

    #[test]
    fn each_example_is_trained_once_within_the_budget_and_ranks_are_balanced() {
        let tokens = [0; 100];
        for stream in (0..300).map(Stream::new) {
            let below = |index: usize, limit: u64| (stream.bits(index as u64) % limit) as usize;
            let (ranks, budget, size) = (1 + below(0, 4), 1 + below(1, 600), 1 + below(2, 8));
            let example = |id: usize| Example {
                group: id / size,
                prompt: &tokens[..1 + below(100 + id / size, 30)],
                completion: &tokens[..1 + below(200 + id, 100)],
                extra: id,
            };
            let examples: Vec<_> = (0..below(3, 60)).map(example).collect();
            let mut trained = Vec::new();
            for rank in 0..ranks {
                let batches = share(&examples, [rank, ranks], budget);
                assert!(batches.iter().all(|batch| batch.len() == 1 || cost(batch) <= budget));
                let own: usize = batches.iter().flat_map(|batch| *batch).map(|example| example.completion.len()).sum();
                assert!(own <= cost(&examples) / ranks + 130);
                trained.extend(batches.iter().flat_map(|batch| *batch).map(|example| example.extra));
            }
            assert_eq!(trained, (0..examples.len()).collect::<Vec<_>>());
        }
    }
}
