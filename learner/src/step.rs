//! One step of reinforcement learning on one rank: estimate advantages, and then, for each epoch and minibatch,
//! accumulate, reduce and update.

use anyhow::Result;
use stagger_common::records::StepMetrics;
use stagger_common::{Batch, Trajectory, TrajectoryGroup};
use stagger_coordinator::{TokenDetails, is_masked};
use stagger_model::{Decoder, Mesh, Output, download};
use tch::{Kind, Tensor};

use crate::Trainer;
use crate::advantage::{self, AdvantageSettings};
use crate::economy::Economy;
use crate::micro_batch::{Room, divide, pack};
use crate::minibatch::{Minibatch, Share};
use crate::objective::{self, LossSettings};
use crate::optimizer::schedule;
use crate::sample::Sample;
use crate::tally::Tally;
use crate::trainable::rows_of;

impl Trainer {
    /// Returns the metrics that only the learners' passes can give.
    pub(crate) fn reinforcement_step(&mut self, batch: &Batch) -> Result<StepMetrics> {
        let config = self.config.clone();
        let mut samples = self.samples(&batch.groups)?;
        let explained_variance = advantage::explained_variance(&samples);
        self.advantages = mean_advantages(&batch.groups, &samples);
        if config.learner.log_tokens {
            self.token_details = self.detail_tokens(&batch.groups, &samples)?;
        }
        let count = config.learner.minibatches;
        let mut minibatches = Vec::new();
        for index in 0..count {
            let Self { policy, mesh, economy, .. } = self;
            let part = |len: usize| index * len / count..(index + 1) * len / count;
            let own = samples.extract_if(.., |sample| part(batch.groups.len()).contains(&sample.group)).collect();
            let pretraining = &batch.supervised[part(batch.supervised.len())];
            let mut minibatch = Minibatch::new(&config, mesh.partition(), own, pretraining);
            // The first needs no pass for `old`, since the weights have not changed by its update's own.
            if index > 0 && minibatch.samples.iter().any(|sample| sample.old.is_empty()) {
                let output = Output::LogProbs(config.temperature);
                forward_all(economy, mesh, &policy.decoder, output, &mut minibatch.samples, |own| &mut own.old)?;
            }
            minibatches.push(minibatch);
        }

        // The policy's schedule begins when the critic's warm-up ends.
        let lr = schedule(&config.optimizer, self.version.0, config.critic.warmup_steps..config.steps) * config.lr;
        let mut tally = Tally::default();
        for epoch in 0..config.learner.epochs {
            for minibatch in &mut minibatches {
                self.update_critic(minibatch, &mut tally)?;
                if self.version.0 >= config.critic.warmup_steps {
                    self.update_policy(minibatch, lr, epoch == 0, &mut tally)?;
                }
            }
        }
        let metrics = StepMetrics { lr, explained_variance, ..tally.reduce(&config, &mut self.mesh)? };
        self.policy.routing.report(&mut self.mesh, metrics)
    }

    fn update_critic(&mut self, minibatch: &mut Minibatch, tally: &mut Tally) -> Result<()> {
        self.before_passes();
        let Self { config, policy, critic: Some(critic), mesh, economy, .. } = self else { return Ok(()) };
        *tally = economy.fit(mesh, |economy, mesh| {
            let mut tally = tally.clone();
            let Share { critic_passes, targets, .. } = minibatch.share(policy.room(economy));
            critic.accumulate(economy.keep, mesh, critic_passes, |index, values| {
                let loss = objective::critic_loss(config.critic.clip, values, &targets[index]);
                tally.value_loss.add([&loss]);
                loss
            })?;
            Ok(tally)
        })?;
        self.before_update()?;
        let Self { config, critic: Some(critic), mesh, version, .. } = self else { return Ok(()) };
        let lr = schedule(&config.optimizer, version.0, 0..config.steps) * config.critic.lr;
        let norm = if minibatch.has_samples() { critic.update(&config.optimizer, mesh, lr)? } else { Some(0.0) };
        tally.critic_norms.push(norm);
        Ok(())
    }

    fn update_policy(
        &mut self,
        minibatch: &mut Minibatch,
        lr: f64,
        is_first_epoch: bool,
        tally: &mut Tally,
    ) -> Result<()> {
        self.before_passes();
        let Self { config, policy, mesh, economy, own_loss, .. } = self;
        let settings = LossSettings::of(config);
        *tally = economy.fit(mesh, |economy, mesh| {
            let Share { passes, tokens, teacher, pretraining_tokens, .. } = minibatch.share(policy.room(economy));
            let mut tally = tally.clone();
            tally.rows += rows_of(passes);
            // The passes go on after a failure, so that the other ranks are not left in the middle of one.
            let mut failure = None;
            policy.accumulate(economy.keep, mesh, passes, |index, output| {
                let Some(tokens) = tokens.get_mut(index) else {
                    let loss = -output.sum(Kind::Float) / *pretraining_tokens;
                    tally.pretraining_loss.add([&loss]);
                    return loss * config.pretrain.weight;
                };
                let columns = if output.dim() == 2 { output.unbind(1) } else { vec![output.shallow_clone()] };
                if !tokens.old.defined() {
                    tokens.old = columns[0].detach();
                }
                if let Some(teacher) = teacher[index].take() {
                    let kl = objective::distill(&config.distill, tokens, &teacher);
                    if is_first_epoch {
                        tally.teacher_kl.add([&kl]);
                    }
                }
                let loss = match own_loss.as_mut().filter(|_| failure.is_none()) {
                    Some(own) => own.loss(&columns[0], columns.get(1), tokens),
                    None => Ok(objective::loss(&settings, &columns[0], columns.get(1), tokens)),
                };
                let Ok(loss) = loss.map_err(|cause| failure = Some(cause)) else { return output.sum(Kind::Float) };
                tally.add(settings.correction, tokens, &loss, is_first_epoch);
                loss.total
            })?;
            failure.map_or(Ok(tally), Err)
        })?;
        let has_samples = minibatch.has_samples();
        let Share { tokens, pretraining_tokens, .. } = minibatch.share(policy.room(*economy));
        let scale = tally.add_trust(own_loss.as_ref().map_or(&settings, |own| &own.settings), mesh, tokens)?;
        let learns = has_samples || *pretraining_tokens > 0.0;
        self.before_update()?;
        let Self { config, policy, mesh, .. } = self;
        let before = policy.optimizer.some_weights();
        tally.norms.push(if learns { policy.update(&config.optimizer, mesh, lr * scale)? } else { Some(0.0) });
        tally.movement.add([&(policy.optimizer.some_weights() - &before).square(), &before.square()]);
        Ok(())
    }

    /// Those that are not masked, with their advantages. Every rank has them all.
    fn samples<'a>(&mut self, groups: &'a [TrajectoryGroup]) -> Result<Vec<Sample<'a>>> {
        let Self { config, policy, critic, reference, teacher, own_advantage, mesh, economy, .. } = self;
        let settings = AdvantageSettings::of(config);
        let mut samples = Sample::all(groups);
        samples.retain(|sample| !groups[sample.group].masked && sample.trajectory.reward.is_some());
        for sample in &mut samples {
            sample.masked = is_masked(&config.loss, &groups[sample.group], sample.trajectory);
        }
        let log_probs = Output::LogProbs(config.temperature);
        if let Some(reference) = reference {
            forward_all(economy, mesh, reference, log_probs, &mut samples, |own| &mut own.reference)?;
        }
        if settings.kl_weight > 0.0 {
            forward_all(economy, mesh, &policy.decoder, log_probs, &mut samples, |own| &mut own.old)?;
        }
        if let Some(critic) = critic {
            forward_all(economy, mesh, &critic.decoder, Output::Values, &mut samples, |own| &mut own.values)?;
        }
        if settings.advantage.function.is_empty() {
            advantage::estimate(&settings, &mut samples);
        } else {
            // Only rank 0 has the function, so that all agree even if it draws random numbers.
            let own = own_advantage.as_mut().map(|own| own.estimate(&advantage::group_rewards(&settings, &samples)));
            let bytes = mesh.broadcast(serde_json::to_vec(&own.transpose()?.unwrap_or_default().concat())?)?;
            advantage::adopt(&settings, &mut samples, serde_json::from_slice(&bytes)?);
        }
        samples.retain(|sample| !sample.masked);
        if let Some(teacher) = teacher {
            forward_all(economy, mesh, teacher, log_probs, &mut samples, |own| &mut own.teacher)?;
        }
        Ok(samples)
    }

    /// What `learner.log_tokens` keeps of every trajectory that has tokens, in order. Its forward pass is apart from
    /// training's, and so changes nothing.
    fn detail_tokens(&mut self, groups: &[TrajectoryGroup], trained: &[Sample]) -> Result<Vec<TokenDetails>> {
        let Self { config, policy, mesh, economy, .. } = self;
        let mut all = Sample::all(groups);
        all.retain(|sample| !sample.trajectory.tokens.is_empty());
        forward_all(economy, mesh, &policy.decoder, Output::LogProbs(config.temperature), &mut all, |own| {
            &mut own.old
        })?;
        let mut trained = trained.iter().peekable();
        let details = |sample: Sample| {
            let own = trained.next_if(|other| std::ptr::eq(other.trajectory, sample.trajectory));
            TokenDetails { logprobs: sample.old, advantages: own.map(|own| own.advantages.clone()) }
        };
        Ok(all.into_iter().map(details).collect())
    }
}

/// For every trajectory of the `groups`, in order. Those that are not `trained` have none.
fn mean_advantages(groups: &[TrajectoryGroup], trained: &[Sample]) -> Vec<Option<f64>> {
    let mut trained = trained.iter().peekable();
    let mean = |trajectory: &Trajectory| {
        let Sample { advantages, .. } = trained.next_if(|sample| std::ptr::eq(sample.trajectory, trajectory))?;
        Some(advantages.iter().sum::<f64>() / advantages.len() as f64)
    };
    groups.iter().flat_map(|group| &group.samples).map(mean).collect()
}

/// Fills a `field` of every sample, on every rank, from forward passes that the ranks share out.
fn forward_all<'a>(
    economy: &mut Economy,
    mesh: &mut Mesh,
    decoder: &Decoder,
    output: Output,
    samples: &mut [Sample<'a>],
    field: for<'s> fn(&'s mut Sample<'a>) -> &'s mut Vec<f32>,
) -> Result<()> {
    let device = decoder.compute().device;
    let mut starts = vec![0];
    for (index, sample) in samples.iter().enumerate() {
        starts.push(starts[index] + sample.trajectory.trained_len());
    }
    let whole = Tensor::zeros([starts[samples.len()].max(1) as i64], (Kind::Float, device));
    economy.fit(mesh, |economy, mesh| {
        let own = divide(samples, mesh.partition(), economy.micro_batch_tokens);
        let mut filled = own.first().map_or(0, |first| starts[first.start]) as i64;
        let pieces = Vec::from_iter(own.into_iter().flat_map(|own| pack(&samples[own], Room::of(decoder, economy))));
        decoder.measure_each(
            mesh,
            pieces.len(),
            |at| (&pieces[at], output),
            |_, values| {
                whole.narrow(0, filled, values.numel() as i64).copy_(&values);
                filled += values.numel() as i64;
            },
        )
    })?;
    mesh.sum_tensor(&whole)?;
    let whole = download::<f32>(&whole);
    for (index, sample) in samples.iter_mut().enumerate() {
        *field(sample) = whole[starts[index]..starts[index + 1]].to_vec();
    }
    Ok(())
}
