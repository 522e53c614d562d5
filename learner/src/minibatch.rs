//! The samples of one update, and this rank's share of them as passes.

use stagger_common::config::{Aggregation, Algo};
use stagger_common::{Config, TrajectoryGroup};
use stagger_model::{Collective, Output, download, upload};
use tch::{Device, Tensor};

use crate::advantage::Episode;
use crate::micro_batch::{Example, divide, pack};
use crate::objective::{Tokens, ValueTargets};
use crate::supervised::SupervisedPasses;
use crate::trainable::Pass;

pub struct Minibatch<'a> {
    /// Of all ranks, without those that can give no gradient.
    pub episodes: Vec<Episode<'a>>,
    pretraining: &'a [TrajectoryGroup],
    /// The mean's denominators, in which those that give no gradient count too.
    samples: usize,
    trained_tokens: usize,
    share: Option<Share>,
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
    /// The episodes of `tokens`, in order.
    own: Vec<usize>,
    /// The settings that running out of memory changes, as they were when this was made.
    made_for: (usize, bool),
}

pub fn examples<'a>(episodes: &[Episode<'a>]) -> Vec<Example<'a>> {
    let example = |(index, &Episode { group, prompt, trajectory, .. })| Example { index, group, prompt, trajectory };
    episodes.iter().enumerate().map(example).collect()
}

impl<'a> Minibatch<'a> {
    pub fn new(config: &Config, mut episodes: Vec<Episode<'a>>, pretraining: &'a [TrajectoryGroup]) -> Self {
        let samples = episodes.len();
        let trained_tokens = episodes.iter().map(|episode| episode.trajectory.trained_len()).sum();
        let has_other_terms = config.loss.entropy_bonus > 0.0
            || config.has_reference()
            || !config.teacher.is_empty()
            || config.algo == Algo::Ppo;
        if config.learner.skip_zero_advantage && !has_other_terms {
            episodes.retain(|episode| episode.advantages.iter().any(|advantage| *advantage != 0.0));
        }
        Self { episodes, pretraining, samples, trained_tokens, share: None }
    }

    /// On any rank. An update with none would still move the weights, by momentum.
    pub fn has_samples(&self) -> bool {
        self.samples > 0
    }

    /// It is made once, and again after the learner has run out of memory.
    pub fn share(&mut self, config: &Config, ranks: &Collective, device: Device) -> &mut Share {
        let made_for = (config.micro_batch_tokens(), config.learner.activation_checkpointing);
        if let Some(earlier) = self.share.take_if(|share| share.made_for != made_for) {
            self.keep_old(&earlier);
        }
        let share = self.share.take().unwrap_or_else(|| Share { made_for, ..self.divide(config, ranks, device) });
        self.share.insert(share)
    }

    /// Once the weights have been updated, `old` cannot be computed again.
    fn keep_old(&mut self, Share { tokens, own, .. }: &Share) {
        if tokens.iter().all(|tokens| tokens.old.defined()) {
            let mut all = tokens.iter().flat_map(|tokens| download::<f32>(&tokens.old));
            for index in own {
                let episode = &mut self.episodes[*index];
                episode.old = all.by_ref().take(episode.trajectory.trained_len()).collect();
            }
        }
    }

    /// Where the episodes have no `old`, that is left undefined, and taken from the update's own pass.
    fn divide(&self, config: &Config, ranks: &Collective, device: Device) -> Share {
        let denominator = |episode: &Episode| match config.loss.aggregation {
            Aggregation::Token => self.trained_tokens,
            Aggregation::Sequence => self.samples * episode.trajectory.trained_len(),
            Aggregation::Constant => self.samples * config.most_sampled_tokens(),
        };
        let output = match config.loss.entropy_bonus > 0.0 {
            true => Output::WithEntropy(config.temperature),
            false => Output::LogProbs(config.temperature),
        };
        let (mut share, all) = (Share::default(), examples(&self.episodes));
        for examples in divide(&all, ranks, config.micro_batch_tokens()) {
            let per_token = |value: &dyn Fn(&Episode, usize) -> f32| {
                let episodes = examples.iter().map(|example| &self.episodes[example.index]);
                let values =
                    episodes.flat_map(|episode| (0..episode.trajectory.trained_len()).map(|at| value(episode, at)));
                upload(&Tensor::from_slice(&values.collect::<Vec<_>>()), device)
            };
            let has_old = examples.iter().any(|example| !self.episodes[example.index].old.is_empty());
            let weights = per_token(&|episode, _| (denominator(episode) as f32).recip());
            if config.algo == Algo::Ppo {
                share.critic_passes.push((pack(examples, device), Output::Values));
                share.targets.push(ValueTargets {
                    old: per_token(&|episode, at| episode.values[at]),
                    returns: per_token(&|episode, at| episode.returns[at] as f32),
                    share: weights.shallow_clone(),
                });
            }
            let sequence =
                (0i64..).zip(examples).flat_map(|(index, example)| vec![index; example.trajectory.trained_len()]);
            share.own.extend(examples.iter().map(|example| example.index));
            share.passes.push((pack(examples, device), output));
            share.teacher.push((!config.teacher.is_empty()).then(|| per_token(&|episode, at| episode.teacher[at])));
            share.tokens.push(Tokens {
                sampler: per_token(&|episode, at| episode.trajectory.logprobs[at]),
                old: if has_old { per_token(&|episode, at| episode.old[at]) } else { Tensor::new() },
                reference: config.has_reference().then(|| per_token(&|episode, at| episode.reference[at])),
                advantage: per_token(&|episode, at| episode.advantages[at] as f32),
                share: weights,
                sequence: upload(&Tensor::from_slice(&sequence.collect::<Vec<_>>()), device),
            });
        }
        let SupervisedPasses { passes, count, .. } = SupervisedPasses::new(config, ranks, self.pretraining, device);
        share.passes.extend(passes);
        Share { pretraining_tokens: count, ..share }
    }
}
