//! One step of reinforcement learning on one rank: estimate advantages, and then, for each epoch and minibatch,
//! accumulate, reduce and update.

use anyhow::Result;
use stagger_common::config::Place;
use stagger_common::records::StepMetrics;
use stagger_common::{Config, TrajectoryGroup};
use stagger_coordinator::is_masked;
use stagger_model::{Collective, Decoder, Output, download};
use stagger_proto::wire::Batch;
use tch::{Kind, Tensor};

use crate::Trainer;
use crate::advantage::{self, Episode};
use crate::economy::within_memory;
use crate::micro_batch::{divide, pack};
use crate::minibatch::{Minibatch, Share, examples};
use crate::objective;
use crate::optimizer::{policy_schedule, schedule};
use crate::tally::Tally;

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
            let mut minibatch = Minibatch::new(&self.config, own, &pretraining[part(pretraining.len())]);
            // The first needs no pass for `old`, since the weights have not changed by its update's own.
            if index > 0 && minibatch.episodes.iter().any(|episode| episode.old.is_empty()) {
                let Self { config, policy, collective, .. } = self;
                let (output, episodes) = (Output::LogProbs(config.temperature), &mut minibatch.episodes);
                forward_all(config, collective, &policy.decoder, output, episodes, |episode| &mut episode.old)?;
            }
            minibatches.push(minibatch);
        }

        let (lr, mut tally) = (policy_schedule(&self.config, self.version.0) * self.config.lr, Tally::default());
        for epoch in 0..self.config.learner.epochs {
            for minibatch in &mut minibatches {
                self.update_critic(minibatch, &mut tally)?;
                if self.version.0 >= self.config.critic.warmup_steps {
                    self.update_policy(minibatch, lr, epoch == 0, &mut tally)?;
                }
            }
        }
        let metrics = StepMetrics { lr, explained_variance, ..tally.reduce(&self.config, &mut self.collective)? };
        self.policy.routing.report(&mut self.collective, metrics)
    }

    fn update_critic(&mut self, minibatch: &mut Minibatch, tally: &mut Tally) -> Result<()> {
        let Self { config, critic: Some(critic), collective, version, .. } = self else { return Ok(()) };
        *tally = within_memory(config, collective, |config, collective| {
            let mut tally = tally.clone();
            let Share { critic_passes, targets, .. } = minibatch.share(config, collective, critic.device());
            critic.accumulate(config, collective, critic_passes, |index, values| {
                tally.add_value_loss(objective::critic_loss(config, values, &targets[index]))
            })?;
            Ok(tally)
        })?;
        let lr = schedule(config, version.0) * config.critic.lr;
        tally.critic_norms.push(if minibatch.has_samples() {
            critic.update(config, collective, lr)?
        } else {
            Some(0.0)
        });
        Ok(())
    }

    fn update_policy(
        &mut self,
        minibatch: &mut Minibatch,
        lr: f64,
        is_first_epoch: bool,
        tally: &mut Tally,
    ) -> Result<()> {
        let Self { config, policy, collective, own_loss, .. } = self;
        *tally = within_memory(config, collective, |config, collective| {
            let Share { passes, tokens, teacher, pretraining_tokens, .. } =
                minibatch.share(config, collective, policy.device());
            let mut tally = tally.clone();
            tally.add_passes(passes);
            // The passes go on after a failure, so that the other ranks are not left in the middle of one.
            let mut failure = None;
            policy.accumulate(config, collective, passes, |index, output| {
                let Some(tokens) = tokens.get_mut(index) else {
                    let loss = -output.sum(Kind::Float) / *pretraining_tokens;
                    return tally.add_pretraining_loss(loss) * config.pretrain.weight;
                };
                let columns = if output.dim() == 2 { output.unbind(1) } else { vec![output.shallow_clone()] };
                if !tokens.old.defined() {
                    tokens.old = columns[0].detach();
                }
                if let Some(teacher) = teacher[index].take() {
                    let kl = objective::distill(config, tokens, &teacher);
                    if is_first_epoch {
                        tally.add_teacher_kl(&kl);
                    }
                }
                let loss = match own_loss.as_mut().filter(|_| failure.is_none()) {
                    Some(own) => own.loss(&columns[0], columns.get(1), tokens),
                    None => Ok(objective::loss(config, &columns[0], columns.get(1), tokens)),
                };
                let Ok(loss) = loss.map_err(|cause| failure = Some(cause)) else { return output.sum(Kind::Float) };
                tally.add(config, tokens, &loss, is_first_epoch);
                loss.total
            })?;
            failure.map_or(Ok(tally), Err)
        })?;
        let has_samples = minibatch.has_samples();
        let Share { tokens, pretraining_tokens, .. } = minibatch.share(config, collective, policy.device());
        let scale = tally.add_trust(own_loss.as_ref().map_or(config, |own| &own.config), collective, tokens)?;
        let learns = has_samples || *pretraining_tokens > 0.0;
        tally.norms.push(if learns { policy.update(config, collective, lr * scale)? } else { Some(0.0) });
        Ok(())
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
}

/// Fills a `field` of every episode, on every rank, from forward passes that the ranks share out.
pub(crate) fn forward_all<'a>(
    config: &mut Config,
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
    within_memory(config, collective, |config, collective| {
        let own = divide(&all, collective, config.micro_batch_tokens());
        let make = |index: usize| (pack(own[index], decoder.compute().device), output);
        decoder.measure_each(collective, own.len(), make, |index, values| {
            whole.narrow(0, starts[own[index][0].index] as i64, values.numel() as i64).copy_(&values);
        })
    })?;
    collective.sum_tensor(&whole)?;
    let whole = download::<f32>(&whole);
    for (episode, start) in episodes.iter_mut().zip(starts) {
        *field(episode) = whole[start..start + episode.trajectory.trained_len()].to_vec();
    }
    Ok(())
}
