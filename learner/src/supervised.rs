//! One step on stored rows: imitating answers, or ranking them as a reward model.

use anyhow::Result;
use stagger_common::config::Algo;
use stagger_common::records::StepMetrics;
use stagger_common::{Config, pulse};
use stagger_model::{Collective, Output, Packed};
use stagger_proto::wire::Lesson;
use tch::{Device, Kind, Tensor};

use crate::Trainer;
use crate::micro_batch::{Example, continuations, divide};
use crate::objective::{margins, ranking_loss};
use crate::optimizer::schedule;
use crate::tally::Sums;
use crate::trainable::Pass;

/// One rank's passes over some rows' answers.
pub(crate) struct Imitation {
    pub passes: Vec<Pass>,
    /// The length of each answer in each pass.
    lengths: Vec<Vec<i64>>,
    /// Answer tokens, on all ranks.
    pub tokens: f64,
}

impl Imitation {
    pub fn new(config: &Config, ranks: &Collective, lessons: &[Lesson], device: Device) -> Self {
        let parts = lessons.iter().flat_map(|lesson| &lesson.parts).enumerate();
        let all: Vec<_> = parts
            .map(|(group, part)| Example { group, prompt: &part.prompt, completion: &part.completion, extra: () })
            .collect();
        let length = |example: &Example<()>| example.completion.len() as i64;
        let pass =
            |own| ((Packed::new(&continuations(own), device), Output::LogProbs(1.0)), own.iter().map(length).collect());
        let (passes, lengths) = divide(&all, ranks, config.micro_batch_tokens()).into_iter().map(pass).unzip();
        Self { passes, lengths, tokens: all.iter().map(length).sum::<i64>() as f64 }
    }
}

/// One rank's passes over rankings, each of which stays whole, with the number of texts in each.
fn rankings(config: &Config, ranks: &Collective, lessons: &[Lesson], device: Device) -> (Vec<Pass>, Vec<Vec<i64>>) {
    let (mut batches, mut room) = (Vec::<Vec<&Lesson>>::new(), 0);
    for lesson in lessons.iter().skip(ranks.rank()).step_by(ranks.size()) {
        let tokens = lesson.parts.iter().map(|part| part.prompt.len()).sum();
        if tokens > room {
            batches.push(Vec::new());
            room = config.micro_batch_tokens();
        }
        room = room.saturating_sub(tokens);
        batches.last_mut().expect("a batch was just begun").push(lesson);
    }
    let pass = |batch: &Vec<&Lesson>| {
        let texts = batch.iter().flat_map(|lesson| &lesson.parts).map(|part| &part.prompt[..]);
        ((Packed::ends(texts, device), Output::Values), batch.iter().map(|lesson| lesson.parts.len() as i64).collect())
    };
    batches.iter().map(pass).unzip()
}

impl Trainer {
    /// This rank's passes, how each one's output divides into answers or rankings, and the loss's denominator.
    fn lay_out(&self, lessons: &[Lesson]) -> (Vec<Pass>, Vec<Vec<i64>>, f64) {
        let device = self.policy.decoder.compute().device;
        if self.config.algo == Algo::RewardModel {
            let (passes, sizes) = rankings(&self.config, &self.collective, lessons, device);
            return (passes, sizes, lessons.len() as f64);
        }
        let Imitation { passes, lengths, tokens } = Imitation::new(&self.config, &self.collective, lessons, device);
        (passes, lengths, tokens)
    }

    pub(crate) fn supervise(&mut self, lessons: &[Lesson]) -> Result<StepMetrics> {
        let ((passes, sizes, count), mut total) = (self.lay_out(lessons), Sums::<1>::default());
        self.policy.accumulate(&mut self.collective, &passes, |index, output| {
            let loss = summed_loss(self.config.algo, output, &sizes[index]) / count;
            total.add([&loss]);
            loss
        })?;
        let lr = self.config.lr * schedule(&self.config, self.version.0);
        let (grad_norm, [loss]) = (self.policy.update(&mut self.collective, lr)?, self.collective.sum(total.read())?);
        Ok(StepMetrics {
            loss: Some(loss),
            grad_norm,
            lr,
            skipped_updates: grad_norm.is_none().into(),
            ..StepMetrics::default()
        })
    }

    /// The loss and the accuracy on held-out rows: the chance that a sampled answer is exactly right, or the share
    /// of pairs that are in the right order, with a tie as a half.
    pub(crate) fn assess(&mut self, lessons: &[Lesson]) -> Result<[f64; 2]> {
        let ((passes, sizes, count), mut totals) = (self.lay_out(lessons), [0.0; 3]);
        for ((packed, output), sizes) in passes.iter().zip(sizes) {
            pulse::beat();
            let output = self.policy.decoder.measure(packed, *output).to_device(Device::Cpu).to_kind(Kind::Double);
            totals[0] += summed_loss(self.config.algo, &output, &sizes).double_value(&[]);
            for part in output.split_with_sizes(&sizes, 0) {
                let right = match self.config.algo {
                    Algo::RewardModel => (margins(&part).sign() + 1.0) / 2.0,
                    _ => part.sum(Kind::Double).exp(),
                };
                totals[1] += right.sum(Kind::Double).double_value(&[]);
                totals[2] += right.numel() as f64;
            }
        }
        let [loss, right, tried] = self.collective.sum(totals)?;
        Ok([loss / count, right / tried])
    }
}

fn summed_loss(algo: Algo, output: &Tensor, sizes: &[i64]) -> Tensor {
    match algo {
        Algo::RewardModel => output.split_with_sizes(sizes, 0).iter().map(ranking_loss).sum(),
        _ => -output.sum(output.kind()),
    }
}
