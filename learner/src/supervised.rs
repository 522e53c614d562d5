//! One step on rows from a file: imitating their trained spans, or ranking their texts, as a reward model or by DPO.

use anyhow::Result;
use stagger_common::config::Algo;
use stagger_common::records::StepMetrics;
use stagger_common::{Batch, Config, TrajectoryGroup};
use stagger_coordinator::HeldOut;
use stagger_model::{Decoder, Mesh, Output, Partition, download};
use tch::{Kind, Tensor};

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
    /// For each pass: the length of each trained span, and the number of texts in each ranking.
    spans: Vec<Vec<i64>>,
    rankings: Vec<Vec<i64>>,
    /// Under DPO, the starting model's output of each pass.
    reference: Vec<Tensor>,
    /// The loss's denominator: the trained tokens, or the rankings, of all ranks.
    pub count: f64,
}

impl SupervisedPasses {
    pub fn new(algo: Algo, groups: &[TrajectoryGroup], partition: Partition, room: Room) -> Self {
        let samples = Sample::all(groups);
        let tokens: usize = samples.iter().map(|sample| sample.trajectory.trained_len()).sum();
        let (batches, count) = match algo {
            Algo::Dpo | Algo::RewardModel => (divide_whole_groups(&samples, partition, room.budget), groups.len()),
            _ => (divide(&samples, partition, room.budget), tokens),
        };
        let output = if algo == Algo::RewardModel { Output::Values } else { Output::LogProbs(1.0) };
        let (passes, spans, rankings, reference) = Default::default();
        let mut all = Self { passes, spans, rankings, reference, count: count as f64 };
        for own in batches.into_iter().map(|own| &samples[own]) {
            let spans = own.iter().flat_map(|sample| sample.trajectory.trained_spans());
            all.passes.push((pack(own, room), output));
            all.spans.push(spans.map(|span| span.len() as i64).collect());
            all.rankings.push(own.chunk_by(Sample::same_group).map(|ranking| ranking.len() as i64).collect());
        }
        all
    }

    fn against(mut self, reference: Option<&Decoder>, mesh: &mut Mesh) -> Result<Self> {
        self.reference = reference.map_or(Ok(Vec::new()), |model| self.outputs(model, mesh))?;
        Ok(self)
    }

    fn outputs(&self, model: &Decoder, mesh: &mut Mesh) -> Result<Vec<Tensor>> {
        let mut outputs = Vec::new();
        // A stored row has one part, and so is never in pieces.
        let make = |index: usize| (&self.passes[index].0[0], self.passes[index].1);
        model.measure_each(mesh, self.passes.len(), make, |_, output| outputs.push(output))?;
        Ok(outputs)
    }

    /// The scores of each ranking in the pass `index`. DPO's score is `beta * log(policy / reference)` of a whole answer.
    fn scores(&self, config: &Config, index: usize, output: &Tensor) -> Vec<Tensor> {
        let of_dpo = |reference: &Tensor| {
            let answers = (output - reference).split_with_sizes(&self.spans[index], 0);
            Tensor::stack(&Vec::from_iter(answers.iter().map(|answer| answer.sum(output.kind()))), 0) * config.beta
        };
        self.reference.get(index).map_or(output.shallow_clone(), of_dpo).split_with_sizes(&self.rankings[index], 0)
    }

    fn summed_loss(&self, config: &Config, index: usize, output: &Tensor) -> Tensor {
        match config.algo {
            Algo::Sft => -output.sum(output.kind()),
            _ => self.scores(config, index, output).iter().map(ranking_loss).sum(),
        }
    }

    /// The chance that the model writes each span, or whether it ranks each pair rightly. A tie counts as a half.
    fn chances(&self, config: &Config, index: usize, output: &Tensor) -> Tensor {
        let of_span = |span: &Tensor| span.sum(Kind::Double).exp().unsqueeze(0);
        let of_ranking = |scores: &Tensor| (margins(scores).sign() + 1.0) / 2.0;
        let chances: Vec<Tensor> = match config.algo {
            Algo::Sft => output.split_with_sizes(&self.spans[index], 0).iter().map(of_span).collect(),
            _ => self.scores(config, index, output).iter().map(of_ranking).collect(),
        };
        Tensor::cat(&chances, 0)
    }
}

impl Trainer {
    pub(crate) fn supervised_step(&mut self, groups: &[TrajectoryGroup]) -> Result<StepMetrics> {
        let Self { config, policy, reference, mesh, economy, version, .. } = self;
        let (total, rows) = economy.fit(mesh, |economy, mesh| {
            let own = SupervisedPasses::new(config.algo, groups, mesh.partition(), policy.room(economy));
            let own = own.against(reference.as_ref(), mesh)?;
            let mut total = Sums::<1>::default();
            policy.accumulate(economy.keep, mesh, &own.passes, |index, output| {
                let loss = own.summed_loss(config, index, output) / own.count;
                total.add([&loss]);
                loss
            })?;
            Ok((total, rows_of(&own.passes) as f64))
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

    /// This rank's passes, and the output of each in fp64.
    fn outputs(&mut self, groups: &[TrajectoryGroup]) -> Result<(SupervisedPasses, Vec<Tensor>)> {
        let Self { config, policy, reference, mesh, economy, .. } = self;
        economy.fit(mesh, |economy, mesh| {
            let own = SupervisedPasses::new(config.algo, groups, mesh.partition(), policy.room(economy));
            let own = own.against(reference.as_ref(), mesh)?;
            let outputs = own.outputs(&policy.decoder, mesh)?;
            Ok((own, outputs.iter().map(|output| output.to_kind(Kind::Double)).collect()))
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
        let (own, outputs) = self.outputs(groups)?;
        let mut sums = Sums::default();
        for (index, output) in outputs.iter().enumerate() {
            let chances = own.chances(&self.config, index, output);
            sums.add([&own.summed_loss(&self.config, index, output), &chances, &chances.ones_like()]);
        }
        let [loss, right, tried] = self.mesh.sum(sums.read())?;
        Ok(HeldOut { loss: loss / own.count, accuracy: right / tried })
    }
}
