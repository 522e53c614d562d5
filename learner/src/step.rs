//! One step of reinforcement learning on one rank: estimate advantages, and then, for each epoch and minibatch,
//! accumulate, reduce and update.

use anyhow::Result;
use stagger_common::config::{Aggregation, Place};
use stagger_common::records::StepMetrics;
use stagger_common::{Config, TrajectoryGroup};
use stagger_coordinator::is_masked;
use stagger_model::{Collective, Decoder, Output, download, upload};
use stagger_proto::wire::Batch;
use tch::{Kind, Tensor};

use crate::Trainer;
use crate::advantage::{self, Episode};
use crate::micro_batch::{Example, divide, pack};
use crate::objective::{self, Tokens, ValueTargets};
use crate::optimizer::{policy_schedule, schedule};
use crate::supervised::SupervisedPasses;
use crate::tally::Tally;
use crate::trainable::Pass;

/// One rank's share of an update.
#[derive(Default)]
struct Minibatch {
    /// On any rank. An update with none would still move the weights, by momentum.
    has_samples: bool,
    /// The policy's passes: one for each of `tokens`, then those over any pretraining rows.
    passes: Vec<Pass>,
    tokens: Vec<Tokens>,
    /// Beside each of those, any teacher's log-probabilities, until they have gone into the advantages.
    teacher: Vec<Option<Tensor>>,
    pretraining_tokens: f64,
    /// The critic's passes: one for each of `targets`.
    critic_passes: Vec<Pass>,
    targets: Vec<ValueTargets>,
}

impl Trainer {
    /// Returns the metrics that only the learners' passes can give.
    pub(crate) fn reinforcement_step(&mut self, batch: &Batch, pretraining: &[TrajectoryGroup]) -> Result<StepMetrics> {
        let (mut episodes, count) = (self.episodes(batch)?, self.config.learner.minibatches);
        let explained_variance = advantage::explained_variance(&episodes);
        if self.config.learner.log_tokens {
            self.token_details = self.detail_tokens(batch, &episodes)?;
        }
        let mut minibatches = Vec::new();
        for index in 0..count {
            let part = |len: usize| index * len / count..(index + 1) * len / count;
            let own = episodes.extract_if(.., |episode| part(batch.groups.len()).contains(&episode.group)).collect();
            minibatches.push(self.minibatch(own, &pretraining[part(pretraining.len())], index == 0)?);
        }

        let Self { config, policy, critic, collective, version, own_loss, .. } = self;
        let (critic_lr, lr) =
            (schedule(config, version.0) * config.critic.lr, policy_schedule(config, version.0) * config.lr);
        let mut tally = Tally::default();
        for epoch in 0..config.learner.epochs {
            for Minibatch { has_samples, passes, tokens, teacher, pretraining_tokens, critic_passes, targets } in
                &mut minibatches
            {
                if let Some(critic) = critic {
                    critic.accumulate(collective, critic_passes, |index, values| {
                        tally.add_value_loss(objective::critic_loss(config, values, &targets[index]))
                    })?;
                    tally.critic_norms.push(if *has_samples {
                        critic.update(collective, critic_lr)?
                    } else {
                        Some(0.0)
                    });
                }
                if version.0 < config.critic.warmup_steps {
                    continue;
                }
                tally.add_passes(passes);
                // The passes go on after a failure, so that the other ranks are not left in the middle of one.
                let mut failure = None;
                policy.accumulate(collective, passes, |index, output| {
                    let Some(tokens) = tokens.get_mut(index) else {
                        let loss = -output.sum(Kind::Float) / *pretraining_tokens;
                        return tally.add_pretraining_loss(loss) * config.pretrain.weight;
                    };
                    let columns = if output.dim() == 2 { output.unbind(1) } else { vec![output.shallow_clone()] };
                    if !tokens.old.defined() {
                        tokens.old = columns[0].detach();
                    }
                    if let Some(teacher) = teacher[index].take() {
                        tally.add_teacher_kl(&objective::distill(config, tokens, &teacher));
                    }
                    let loss = match own_loss.as_mut().filter(|_| failure.is_none()) {
                        Some(own) => own.loss(&columns[0], columns.get(1), tokens),
                        None => Ok(objective::loss(config, &columns[0], columns.get(1), tokens)),
                    };
                    let Ok(loss) = loss.map_err(|cause| failure = Some(cause)) else { return output.sum(Kind::Float) };
                    tally.add(config, tokens, &loss, epoch == 0);
                    loss.total
                })?;
                failure.map_or(Ok(()), Err)?;
                let scale = tally.add_trust(own_loss.as_ref().map_or(config, |own| &own.config), collective, tokens)?;
                let learns = *has_samples || *pretraining_tokens > 0.0;
                tally.norms.push(if learns { policy.update(collective, lr * scale)? } else { Some(0.0) });
            }
        }
        let metrics = StepMetrics { lr, explained_variance, ..tally.reduce(config, collective)? };
        policy.routing.report(collective, metrics)
    }

    /// The samples that are not masked, with their advantages. Every rank has them all.
    fn episodes<'a>(&mut self, batch: &'a Batch) -> Result<Vec<Episode<'a>>> {
        let Self { config, policy, critic, reference, teacher, own_advantage, collective, .. } = self;
        let mut episodes = Vec::new();
        for (index, group) in batch.groups.iter().enumerate().filter(|(_, group)| !group.masked) {
            let scored = group.samples.iter().filter(|sample| !sample.unscored);
            episodes.extend(
                scored.map(|sample| Episode::new(index, &group.prompt, sample, is_masked(config, group, sample))),
            );
        }
        let log_probs = Output::LogProbs(config.temperature);
        if let Some(reference) = reference {
            forward_all(config, collective, reference, log_probs, &mut episodes, |episode| &mut episode.reference)?;
        }
        if config.kl_weight(Place::Reward) > 0.0 {
            forward_all(config, collective, &policy.decoder, log_probs, &mut episodes, |episode| &mut episode.old)?;
        }
        if let Some(critic) = critic {
            forward_all(config, collective, &critic.decoder, Output::Values, &mut episodes, |episode| {
                &mut episode.values
            })?;
        }
        if config.advantage.function.is_empty() {
            advantage::estimate(config, &mut episodes);
        } else {
            // Only rank 0 has the function, so that all agree even if it draws random numbers.
            let own = own_advantage.as_mut().map(|own| own.estimate(&advantage::group_rewards(config, &episodes)));
            let bytes = collective.broadcast(serde_json::to_vec(&own.transpose()?.unwrap_or_default().concat())?)?;
            advantage::adopt(config, &mut episodes, serde_json::from_slice(&bytes)?);
        }
        episodes.retain(|episode| !episode.masked);
        if let Some(teacher) = teacher {
            forward_all(config, collective, teacher, log_probs, &mut episodes, |episode| &mut episode.teacher)?;
        }
        Ok(episodes)
    }

    /// The `first` minibatch needs no pass for `old`: that is left undefined, and taken from the update's own pass.
    fn minibatch(
        &mut self,
        mut episodes: Vec<Episode>,
        pretraining: &[TrajectoryGroup],
        first: bool,
    ) -> Result<Minibatch> {
        let Self { config, policy, critic, collective, .. } = self;
        // Samples that skip the passes stay in the mean's denominator.
        let (samples, tokens) = (episodes.len(), episodes.iter().map(|episode| episode.trajectory.trained_len()).sum());
        let share = |episode: &Episode| match config.loss.aggregation {
            Aggregation::Token => tokens,
            Aggregation::Sequence => samples * episode.trajectory.trained_len(),
            Aggregation::Constant => samples * config.most_sampled_tokens(),
        };
        let (bonus, device) = (config.loss.entropy_bonus > 0.0, policy.decoder.compute().device);
        let has_teacher = !config.teacher.is_empty();
        if config.learner.skip_zero_advantage && !(bonus || config.has_reference() || has_teacher || critic.is_some()) {
            episodes.retain(|episode| episode.advantages.iter().any(|advantage| *advantage != 0.0));
        }
        let log_probs = Output::LogProbs(config.temperature);
        if !first && episodes.iter().any(|episode| episode.old.is_empty()) {
            forward_all(config, collective, &policy.decoder, log_probs, &mut episodes, |episode| &mut episode.old)?;
        }

        let (mut minibatch, all) = (Minibatch::default(), examples(&episodes));
        for examples in divide(&all, collective, config.micro_batch_tokens()) {
            let per_token = |value: &dyn Fn(&Episode, usize) -> f32| {
                let episodes = examples.iter().map(|example| &episodes[example.index]);
                let values =
                    episodes.flat_map(|episode| (0..episode.trajectory.trained_len()).map(|at| value(episode, at)));
                upload(&Tensor::from_slice(&values.collect::<Vec<_>>()), device)
            };
            let has_old = !episodes[0].old.is_empty();
            let shares = per_token(&|episode, _| (share(episode) as f32).recip());
            if critic.is_some() {
                minibatch.critic_passes.push((pack(examples, device), Output::Values));
                minibatch.targets.push(ValueTargets {
                    old: per_token(&|episode, at| episode.values[at]),
                    returns: per_token(&|episode, at| episode.returns[at] as f32),
                    share: shares.shallow_clone(),
                });
            }
            let sequence =
                (0i64..).zip(examples).flat_map(|(index, example)| vec![index; example.trajectory.trained_len()]);
            minibatch.passes.push((
                pack(examples, device),
                if bonus { Output::WithEntropy(config.temperature) } else { log_probs },
            ));
            minibatch.teacher.push(has_teacher.then(|| per_token(&|episode, at| episode.teacher[at])));
            minibatch.tokens.push(Tokens {
                sampler: per_token(&|episode, at| episode.trajectory.logprobs[at]),
                old: if has_old { per_token(&|episode, at| episode.old[at]) } else { Tensor::new() },
                reference: config.has_reference().then(|| per_token(&|episode, at| episode.reference[at])),
                advantage: per_token(&|episode, at| episode.advantages[at] as f32),
                share: shares,
                sequence: upload(&Tensor::from_slice(&sequence.collect::<Vec<_>>()), device),
            });
        }
        let SupervisedPasses { passes, count, .. } = SupervisedPasses::new(config, collective, pretraining, device);
        minibatch.passes.extend(passes);
        Ok(Minibatch { has_samples: samples > 0, pretraining_tokens: count, ..minibatch })
    }
}

fn examples<'a>(episodes: &[Episode<'a>]) -> Vec<Example<'a>> {
    let example = |(index, &Episode { group, prompt, trajectory, .. })| Example { index, group, prompt, trajectory };
    episodes.iter().enumerate().map(example).collect()
}

/// Fills a `field` of every episode, on every rank, from forward passes that the ranks share out.
pub(crate) fn forward_all<'a>(
    config: &Config,
    collective: &mut Collective,
    decoder: &Decoder,
    output: Output,
    episodes: &mut [Episode<'a>],
    field: for<'e> fn(&'e mut Episode<'a>) -> &'e mut Vec<f32>,
) -> Result<()> {
    let all = examples(episodes);
    let starts: Vec<usize> =
        all.iter().scan(0, |end, e| Some(std::mem::replace(end, *end + e.trajectory.trained_len()))).collect();
    let total = all.iter().map(|example| example.trajectory.trained_len()).sum::<usize>().max(1);
    let whole = Tensor::zeros([total as i64], (Kind::Float, decoder.compute().device));
    let own = divide(&all, collective, config.micro_batch_tokens());
    let make = |index: usize| (pack(own[index], decoder.compute().device), output);
    decoder.measure_each(collective, own.len(), make, |index, values| {
        whole.narrow(0, starts[own[index][0].index] as i64, values.numel() as i64).copy_(&values);
    })?;
    collective.sum_tensor(&whole)?;
    let whole = download::<f32>(&whole);
    for (episode, start) in episodes.iter_mut().zip(starts) {
        *field(episode) = whole[start..start + episode.trajectory.trained_len()].to_vec();
    }
    Ok(())
}
