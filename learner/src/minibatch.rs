//! The samples of one update, and this rank's share of them as passes.

use stagger_common::config::{Aggregation, Algo};
use stagger_common::{Config, TrajectoryGroup};
use stagger_model::{Output, Partition, download, upload};
use tch::Tensor;

use crate::micro_batch::{Room, divide, pack};
use crate::objective::{Tokens, ValueTargets};
use crate::sample::Sample;
use crate::supervised::SupervisedPasses;
use crate::trainable::Pass;

pub struct Minibatch<'a> {
    /// Of all ranks, without those that can give no gradient.
    pub samples: Vec<Sample<'a>>,
    pretraining: &'a [TrajectoryGroup],
    /// The mean's denominators, in which those that give no gradient count too.
    count: usize,
    trained_tokens: usize,
    config: &'a Config,
    partition: Partition,
    /// With what it was made for.
    share: Option<(Room, Share)>,
}

/// One rank's.
#[derive(Default)]
pub struct Share {
    /// The policy's passes: one for each of `tokens`, then those over any pretraining rows.
    pub passes: Vec<Pass>,
    pub tokens: Vec<Tokens>,
    /// Beside each of those, any teacher's log-probabilities, until they have gone into the advantages.
    pub teacher: Vec<Option<Tensor>>,
    pub pretraining_tokens: f64,
    /// The critic's passes: one for each of `targets`.
    pub critic_passes: Vec<Pass>,
    pub targets: Vec<ValueTargets>,
    /// The samples of `tokens`, in order.
    own: Vec<usize>,
}

impl<'a> Minibatch<'a> {
    pub fn new(
        config: &'a Config,
        partition: Partition,
        mut samples: Vec<Sample<'a>>,
        pretraining: &'a [TrajectoryGroup],
    ) -> Self {
        let count = samples.len();
        let trained_tokens = samples.iter().map(|sample| sample.trajectory.trained_len()).sum();
        let has_other_terms = config.loss.entropy_bonus > 0.0
            || config.has_reference()
            || !config.teacher.is_empty()
            || config.algo == Algo::Ppo;
        if config.learner.skip_zero_advantage && !has_other_terms {
            samples.retain(|sample| sample.advantages.iter().any(|advantage| *advantage != 0.0));
        }
        Self { samples, pretraining, count, trained_tokens, config, partition, share: None }
    }

    /// On any rank. An update with none would still move the weights, by momentum.
    pub fn has_samples(&self) -> bool {
        self.count > 0
    }

    /// It is made once, and again after the learner has run out of memory.
    pub fn share(&mut self, room: Room) -> &mut Share {
        if let Some((_, earlier)) = self.share.take_if(|(made_for, _)| *made_for != room) {
            self.keep_old(&earlier);
        }
        let share = self.share.take().unwrap_or_else(|| (room, self.divide(room)));
        &mut self.share.insert(share).1
    }

    /// Once the weights have been updated, `old` cannot be computed again.
    fn keep_old(&mut self, Share { tokens, own, .. }: &Share) {
        if tokens.iter().all(|tokens| tokens.old.defined()) {
            let mut all = tokens.iter().flat_map(|tokens| download::<f32>(&tokens.old));
            for index in own {
                let sample = &mut self.samples[*index];
                sample.old = all.by_ref().take(sample.trajectory.trained_len()).collect();
            }
        }
    }

    /// Where the samples have no `old`, that is left undefined, and taken from the update's own pass.
    fn divide(&self, room: Room) -> Share {
        let Self { config, partition, .. } = *self;
        let Room { budget, device, .. } = room;
        let denominator = |sample: &Sample| match config.loss.aggregation {
            Aggregation::Token => self.trained_tokens,
            Aggregation::Sequence => self.count * sample.trajectory.trained_len(),
            Aggregation::Constant => self.count * config.most_sampled_tokens(),
        };
        let output = match config.loss.entropy_bonus > 0.0 {
            true => Output::WithEntropy(config.temperature),
            false => Output::LogProbs(config.temperature),
        };
        let mut share = Share::default();
        for range in divide(&self.samples, partition, budget) {
            let own = &self.samples[range.clone()];
            let per_token = |value: &dyn Fn(&Sample, usize) -> f32| {
                let values =
                    own.iter().flat_map(|sample| (0..sample.trajectory.trained_len()).map(|at| value(sample, at)));
                upload(&Tensor::from_slice(&values.collect::<Vec<_>>()), device)
            };
            let has_old = own.iter().any(|sample| !sample.old.is_empty());
            let weights = per_token(&|sample, _| (denominator(sample) as f32).recip());
            if config.algo == Algo::Ppo {
                share.critic_passes.push((pack(own, room), Output::Values));
                share.targets.push(ValueTargets {
                    old: per_token(&|sample, at| sample.values[at]),
                    returns: per_token(&|sample, at| sample.returns[at] as f32),
                    share: weights.shallow_clone(),
                });
            }
            let sequence = (0i64..).zip(own).flat_map(|(index, sample)| vec![index; sample.trajectory.trained_len()]);
            share.own.extend(range);
            share.passes.push((pack(own, room), output));
            share.teacher.push((!config.teacher.is_empty()).then(|| per_token(&|sample, at| sample.teacher[at])));
            share.tokens.push(Tokens {
                sampler: per_token(&|sample, at| sample.trajectory.logprobs[at]),
                old: if has_old { per_token(&|sample, at| sample.old[at]) } else { Tensor::new() },
                reference: config.has_reference().then(|| per_token(&|sample, at| sample.reference[at])),
                advantage: per_token(&|sample, at| sample.advantages[at] as f32),
                share: weights,
                sequence: upload(&Tensor::from_slice(&sequence.collect::<Vec<_>>()), device),
            });
        }
        let SupervisedPasses { passes, count, .. } =
            SupervisedPasses::new(config.algo, self.pretraining, partition, room);
        share.passes.extend(passes);
        Share { pretraining_tokens: count, ..share }
    }
}
