//! One step on rows from a file: imitating their trained spans, or ranking their texts as a reward model.

use anyhow::Result;
use stagger_common::Batch;
use stagger_common::TrajectoryGroup;
use stagger_common::config::Algo;
use stagger_common::records::StepMetrics;
use stagger_coordinator::HeldOut;
use stagger_model::{Output, Partition, download};
use tch::{Device, Kind, Tensor};

use crate::Trainer;
use crate::micro_batch::{Room, divide, divide_whole_groups, pack};
use crate::objective::{margins, ranking_loss};
use crate::optimizer::schedule;
use crate::sample::Sample;
use crate::tally::Sums;
use crate::trainable::{Pass, rows_of};

/// One rank's passes over a supervised batch.
pub(crate) struct SupervisedPasses {
    pub passes: Vec<Pass>,
    /// How each pass's output divides: into trained spans, or into rankings.
    sizes: Vec<Vec<i64>>,
    /// The loss's denominator: the trained tokens, or the rankings, of all ranks.
    pub count: f64,
}

impl SupervisedPasses {
    pub fn new(algo: Algo, groups: &[TrajectoryGroup], partition: Partition, room: Room) -> Self {
        let samples = Sample::all(groups);
        let mut passes = Vec::new();
        let mut sizes = Vec::new();
        if algo == Algo::RewardModel {
            for own in divide_whole_groups(&samples, partition, room.budget).into_iter().map(|own| &samples[own]) {
                passes.push((pack(own, room), Output::Values));
                sizes.push(own.chunk_by(Sample::same_group).map(|ranking| ranking.len() as i64).collect());
            }
            return Self { passes, sizes, count: groups.len() as f64 };
        }
        for own in divide(&samples, partition, room.budget).into_iter().map(|own| &samples[own]) {
            passes.push((pack(own, room), Output::LogProbs(1.0)));
            let spans = own.iter().flat_map(|sample| sample.trajectory.trained_spans());
            sizes.push(spans.map(|span| span.len() as i64).collect());
        }
        let tokens: usize = samples.iter().map(|sample| sample.trajectory.trained_len()).sum();
        Self { passes, sizes, count: tokens as f64 }
    }
}

impl Trainer {
    pub(crate) fn supervised_step(&mut self, groups: &[TrajectoryGroup]) -> Result<StepMetrics> {
        let Self { config, policy, mesh, economy, version, .. } = self;
        let (total, rows) = economy.fit(mesh, |economy, mesh| {
            let SupervisedPasses { passes, sizes, count } =
                SupervisedPasses::new(config.algo, groups, mesh.partition(), policy.room(economy));
            let mut total = Sums::<1>::default();
            policy.accumulate(economy.keep, mesh, &passes, |index, output| {
                let loss = summed_loss(config.algo, output, &sizes[index]) / count;
                total.add([&loss]);
                loss
            })?;
            Ok((total, rows_of(&passes) as f64))
        })?;
        let lr = config.lr * schedule(&config.optimizer, version.0, 0..config.steps);
        self.before_update()?;
        let Self { config, policy, mesh, .. } = self;
        let grad_norm = policy.update(&config.optimizer, mesh, lr)?;
        let [loss, rows] = mesh.sum([total.read()[0], rows])?;
        Ok(StepMetrics {
            loss: Some(loss),
            grad_norm,
            lr,
            computed_tokens: rows as u64,
            skipped_updates: grad_norm.is_none().into(),
            ..StepMetrics::default()
        })
    }

    /// This rank's passes, and the output of each on the host, in fp64.
    fn outputs(&mut self, groups: &[TrajectoryGroup]) -> Result<(SupervisedPasses, Vec<Tensor>)> {
        let Self { config, policy, mesh, economy, .. } = self;
        economy.fit(mesh, |economy, mesh| {
            let own = SupervisedPasses::new(config.algo, groups, mesh.partition(), policy.room(economy));
            let mut outputs = Vec::new();
            // A stored row has one part, and so is never in pieces.
            let make = |index: usize| (&own.passes[index].0[0], own.passes[index].1);
            let take = |_, output: Tensor| outputs.push(output.to_device(Device::Cpu).to_kind(Kind::Double));
            policy.decoder.measure_each(mesh, own.passes.len(), make, take)?;
            Ok((own, outputs))
        })
    }

    /// A reward model's mean score for the texts that rank 0 brings. Every rank must call this.
    pub fn mean_score(&mut self, supervised: Vec<TrajectoryGroup>) -> Result<f64> {
        let bytes = self.mesh.broadcast(Batch { supervised, ..Batch::default() }.encode())?;
        let (_, outputs) = self.outputs(&Batch::decode(&bytes)?.supervised)?;
        let scores: Vec<f64> = outputs.iter().flat_map(download::<f64>).collect();
        let [sum, count] = self.mesh.sum([scores.iter().sum(), scores.len() as f64])?;
        Ok(sum / count)
    }

    pub(crate) fn evaluate(&mut self, groups: &[TrajectoryGroup]) -> Result<HeldOut> {
        let (SupervisedPasses { sizes, count, .. }, outputs) = self.outputs(groups)?;
        let mut loss = 0.0;
        let mut right = 0.0;
        let mut tried = 0.0;
        for (output, sizes) in outputs.into_iter().zip(sizes) {
            loss += summed_loss(self.config.algo, &output, &sizes).double_value(&[]);
            for part in output.split_with_sizes(&sizes, 0) {
                let chances = match self.config.algo {
                    // A tie counts as a half.
                    Algo::RewardModel => (margins(&part).sign() + 1.0) / 2.0,
                    _ => part.sum(Kind::Double).exp(),
                };
                right += chances.sum(Kind::Double).double_value(&[]);
                tried += chances.numel() as f64;
            }
        }
        let [loss, right, tried] = self.mesh.sum([loss, right, tried])?;
        Ok(HeldOut { loss: loss / count, accuracy: right / tried })
    }
}

fn summed_loss(algo: Algo, output: &Tensor, sizes: &[i64]) -> Tensor {
    match algo {
        Algo::RewardModel => output.split_with_sizes(sizes, 0).iter().map(ranking_loss).sum(),
        _ => -output.sum(output.kind()),
    }
}
