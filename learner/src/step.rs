//! One training step on one rank: advantages, then for each epoch and minibatch, accumulate, reduce and update.

use anyhow::Result;
use stagger_common::config::Aggregation;
use stagger_common::records::StepMetrics;
use stagger_common::{Config, Sample, pulse};
use stagger_model::{Collective, Decoder, Packed};
use stagger_proto::wire::{Batch, batch::Entry};
use tch::{Kind, Tensor};

use crate::micro_batch::{Example, continuations, divide};
use crate::objective::{self, Importance, Loss, Tokens};
use crate::optimizer::learning_rate;
use crate::{Policy, advantage};

struct Scored<'a> {
    sample: &'a Sample,
    advantage: f64,
    /// The weight of each of its tokens in the update's mean.
    share: f64,
}

/// Trains on `batch` as step `step`, counted from 0. Returns the metrics that only the learners' passes can give.
pub fn train(
    policy: &mut Policy,
    reference: Option<&Decoder>,
    config: &Config,
    step: u64,
    batch: &Batch,
) -> Result<StepMetrics> {
    let (groups, count) = (&batch.groups, config.learner.minibatches);
    let mut minibatches = Vec::new();
    for index in 0..count {
        let examples = examples(config, &groups[index * groups.len() / count..(index + 1) * groups.len() / count]);
        let ranks = [policy.collective.rank(), policy.collective.size()];
        let prepare = |examples| prepare(config, examples, &policy.decoder, reference, index > 0);
        let micro_batches = divide(&examples, ranks, config.learner.micro_batch_tokens);
        minibatches.push(micro_batches.into_iter().map(prepare).unzip::<_, _, Vec<_>, Vec<_>>());
    }

    let (lr, mut tally, mut norms) = (learning_rate(config, step), Tally::default(), Vec::new());
    for epoch in 0..config.learner.epochs {
        for (packed, tokens) in &mut minibatches {
            tally.rows += packed.iter().map(Packed::rows).sum::<usize>() as f64;
            policy.accumulate(config, packed, |index, log_probs| {
                let tokens = &mut tokens[index];
                if !tokens.old.defined() {
                    tokens.old = log_probs.detach();
                }
                let loss = objective::loss(config, log_probs, tokens);
                tally.add(config, tokens, &loss, epoch == 0);
                loss.total
            })?;
            norms.push(policy.update(config, lr)?);
        }
    }
    Ok(StepMetrics { step: step + 1, lr, ..tally.reduce(config, &norms, &mut policy.collective)? })
}

pub fn is_masked(config: &Config, group: &Entry, sample: &Sample) -> bool {
    group.masked || (sample.truncated && config.loss.mask_truncated)
}

/// The samples of one update that need a pass. A masked sample counts nowhere but in its group's baseline. One
/// with no advantage stays in the mean's denominator.
fn examples<'a>(config: &Config, groups: &'a [Entry]) -> Vec<Example<'a, Scored<'a>>> {
    let mut examples = Vec::new();
    for (index, group) in groups.iter().enumerate() {
        let advantages = advantage::grpo(&group.samples.iter().map(|sample| sample.reward).collect::<Vec<_>>());
        for (sample, advantage) in group.samples.iter().zip(advantages) {
            if !is_masked(config, group, sample) {
                let extra = Scored { sample, advantage, share: 0.0 };
                examples.push(Example { group: index, prompt: &group.prompt, completion: &sample.tokens, extra });
            }
        }
    }
    let (samples, tokens) = (examples.len(), examples.iter().map(|example| example.completion.len()).sum());
    for example in &mut examples {
        let denominator = match config.loss.aggregation {
            Aggregation::Token => tokens,
            Aggregation::Sequence => samples * example.completion.len(),
            Aggregation::Constant => samples * config.max_new_tokens,
        };
        example.extra.share = (denominator as f64).recip();
    }
    if config.learner.skip_zero_advantage && config.kl_beta == 0.0 {
        examples.retain(|example| example.extra.advantage != 0.0);
    }
    examples
}

/// The first minibatch needs no pass for `old`: it is left undefined, and taken from the first update's own pass.
fn prepare(
    config: &Config,
    examples: &[Example<Scored>],
    policy: &Decoder,
    reference: Option<&Decoder>,
    needs_old: bool,
) -> (Packed, Tokens) {
    pulse::beat();
    let device = policy.compute().device;
    let packed = Packed::new(&continuations(examples), device);
    let per_token = |value: &dyn Fn(usize, &Scored, usize) -> f32| {
        let tokens = examples.iter().enumerate().flat_map(|(index, example)| {
            (0..example.completion.len()).map(move |position| value(index, &example.extra, position))
        });
        Tensor::from_slice(&tokens.collect::<Vec<_>>()).to_device(device)
    };
    let tokens = Tokens {
        sampler: per_token(&|_, scored, position| scored.sample.logprobs[position]),
        old: if needs_old { policy.log_probs(&packed, config.temperature) } else { Tensor::new() },
        reference: reference.map(|reference| reference.log_probs(&packed, config.temperature)),
        advantage: per_token(&|_, scored, _| scored.advantage as f32),
        share: per_token(&|_, scored, _| scored.share as f32),
        sequence: per_token(&|index, _, _| index as f32).to_kind(Kind::Int64),
    };
    (packed, tokens)
}

/// Sums and maxima over this rank's passes. Those about the sampler and the reference cover the first epoch.
#[derive(Default)]
struct Tally {
    rows: f64,
    loss: f64,
    clipped: f64,
    tokens: f64,
    kl: f64,
    gap: f64,
    ratio: f64,
    ratio_squared: f64,
    truncated: f64,
    largest_gap: f64,
    largest_ratio: f64,
}

impl Tally {
    fn add(&mut self, config: &Config, tokens: &Tokens, loss: &Loss, first_epoch: bool) {
        let sum = |values: &Tensor| values.detach().sum(Kind::Double).double_value(&[]);
        self.loss += sum(&loss.total);
        self.clipped += sum(&loss.clipped);
        if first_epoch {
            let log_ratio = &tokens.old - &tokens.sampler;
            let importance = Importance::new(config.tis, config.tis_cap, &log_ratio, &tokens.sequence);
            self.tokens += log_ratio.numel() as f64;
            self.kl += loss.kl.as_ref().map_or(0.0, sum);
            self.gap += sum(&log_ratio.abs());
            self.ratio += sum(&importance.ratio);
            self.ratio_squared += sum(&importance.ratio.square());
            self.truncated += importance.truncated(config.tis);
            self.largest_gap = self.largest_gap.max(log_ratio.abs().max().double_value(&[]));
            self.largest_ratio = self.largest_ratio.max(importance.ratio.max().double_value(&[]));
        }
    }

    fn reduce(self, config: &Config, norms: &[Option<f64>], collective: &mut Collective) -> Result<StepMetrics> {
        let Self { rows, loss, clipped, tokens, kl, gap, ratio, ratio_squared, truncated, .. } = self;
        let [rows, loss, clipped, tokens, kl, gap, ratio, ratio_squared, truncated] =
            collective.sum([rows, loss, clipped, tokens, kl, gap, ratio, ratio_squared, truncated])?;
        let [largest_gap, largest_ratio] = collective.max([self.largest_gap, self.largest_ratio])?;
        let measured = |value: f64| (tokens > 0.0 && value.is_finite()).then_some(value);
        let applied: Vec<f64> = norms.iter().flatten().copied().collect();
        Ok(StepMetrics {
            loss: measured(loss / norms.len() as f64),
            grad_norm: (!applied.is_empty()).then(|| applied.iter().sum::<f64>() / applied.len() as f64),
            kl: measured(kl / tokens).filter(|_| config.kl_beta > 0.0),
            clip_share: measured(clipped / tokens / config.learner.epochs as f64),
            logprob_gap_mean: measured(gap / tokens),
            logprob_gap_max: measured(largest_gap),
            is_ess: measured(ratio * ratio / ratio_squared / tokens),
            is_ratio_max: measured(largest_ratio),
            is_truncated_share: measured(truncated / tokens),
            computed_tokens: rows as u64,
            skipped_updates: (norms.len() - applied.len()) as u64,
            ..StepMetrics::default()
        })
    }
}
