//! What a simulated run generates, and what each part of its work costs.

use anyhow::{Result, ensure};
use stagger_common::random::Seed;
use stagger_common::records::{Record, Span, Work};

use crate::Run;
use crate::statistics::{fit_two, mean};

#[derive(Clone, Debug)]
pub(super) enum Lengths {
    /// Groups of one sample, whose mean length is 1.
    Lognormal { sigma: f64, stream: Seed },
    /// Each group's prompt and completions, used over and over.
    Replayed(Vec<(f64, Vec<f64>)>),
}

/// Times are in seconds.
#[derive(Clone, Debug)]
pub struct Workload {
    pub(super) lengths: Lengths,
    /// A decode step costs the first, and the second for each sequence in it.
    pub(super) decode_s: [f64; 2],
    pub(super) prefill_token_s: f64,
    /// From a version's publication until a server has it, and then the pause in which it goes in.
    pub transfer_s: f64,
    pub(super) swap_s: f64,
    /// What one learner needs for one group, in each step in turn. Learners share a step perfectly.
    pub(super) group_train_s: Vec<f64>,
}

impl Workload {
    pub fn lognormal(sigma: f64, seed: u64, group_train_s: f64) -> Self {
        Self {
            lengths: Lengths::Lognormal { sigma, stream: Seed::new(seed) },
            decode_s: [1.0, 0.0],
            prefill_token_s: 0.0,
            transfer_s: 0.0,
            swap_s: 0.0,
            group_train_s: vec![group_train_s],
        }
    }

    /// The lengths and the timings in a run's timeline.
    pub fn measured(run: &Run) -> Result<Self> {
        let (mut groups, mut group_train_s, mut decodes) = (Vec::new(), Vec::new(), Vec::new());
        let (mut prefill, mut swaps, mut published) = ([0.0; 2], Vec::new(), Vec::new());
        for Span { rank, start_s, end_s, work } in Span::read_all(&run.folder)? {
            match work {
                Work::Learner { lengths, .. } => {
                    group_train_s.push((end_s - start_s) * run.config.learners as f64 / lengths.len() as f64);
                    let whole = lengths.iter().filter(|group| group.len() == 1 + run.config.group_size);
                    groups.extend(
                        whole.map(|group| (group[0] as f64, group[1..].iter().map(|len| *len as f64).collect())),
                    );
                    published.push(end_s);
                }
                Work::Rollout { decode_steps, decode_tokens, decode_s, prefill_tokens, prefill_s, swap_s } => {
                    decodes.push([decode_steps as f64, decode_tokens as f64, decode_s]);
                    prefill = [prefill[0] + prefill_s, prefill[1] + prefill_tokens as f64];
                    swaps.extend((swap_s > 0.0 && rank == 0).then_some((start_s, swap_s)));
                }
            }
        }
        ensure!(
            !groups.is_empty() && prefill[1] > 0.0,
            "{} has no finished RL step to take timings from",
            run.folder.display()
        );
        let since_publication = |(start_s, _): &(f64, f64)| {
            Some(start_s - published[published.partition_point(|at| at <= start_s).checked_sub(1)?])
        };
        let mut transfers: Vec<f64> = swaps.iter().filter_map(since_publication).collect();
        transfers.sort_by(f64::total_cmp);
        Ok(Self {
            lengths: Lengths::Replayed(groups),
            decode_s: fit_two(&decodes),
            prefill_token_s: prefill[0] / prefill[1],
            transfer_s: transfers.get(transfers.len() / 2).copied().unwrap_or_default(),
            swap_s: mean(swaps.iter().map(|(_, swap_s)| *swap_s)).unwrap_or_default(),
            group_train_s,
        })
    }

    pub fn group_size(&self) -> usize {
        self.group(0, 0).1.len()
    }

    /// The prompt's length, and each completion's.
    pub(super) fn group(&self, slot: u64, attempt: u32) -> (f64, Vec<f64>) {
        let index = if attempt == 0 { slot } else { Seed::new(attempt.into()).bits(slot) >> 8 };
        match &self.lengths {
            Lengths::Lognormal { sigma, stream } => {
                (0.0, vec![(sigma * stream.normal(index) - sigma * sigma / 2.0).exp()])
            }
            Lengths::Replayed(groups) => groups[index as usize % groups.len()].clone(),
        }
    }

    /// Tokens of a completion that cost no decode step, since the prefill gives them.
    pub(super) fn free_tokens(&self) -> f64 {
        f64::from(self.prefill_token_s > 0.0)
    }
}
