//! A model in training on one rank: its weights, its gradients, and this rank's slice of the optimizer.

use anyhow::Result;
use stagger_common::{Config, pulse};
use stagger_model::{Collective, Compute, Decoder, Packed, Source, Weights};
use tch::{Kind, Tensor};

use crate::AdamW;

pub struct Policy {
    pub decoder: Decoder,
    /// Zero between updates.
    pub gradients: Weights,
    pub optimizer: AdamW,
    pub collective: Collective,
}

impl Policy {
    pub fn load(config: &Config, source: &Source, compute: Compute, collective: Collective) -> Result<Self> {
        // The gradients' buffer first carries the weights, so that the master copy keeps all the stored digits.
        let mut gradients = Weights::load(source, Compute { kind: Kind::Float, ..compute }, collective.size())?;
        if config.sft.from_scratch {
            gradients.randomize(config.seed);
        }
        let weights = Weights::zeros(&source.architecture, compute, collective.size());
        let mut masters = Vec::new();
        for (bucket, exact) in weights.buckets().zip(gradients.buckets()) {
            bucket.shallow_clone().copy_(exact);
            let fp32 = compute.kind == Kind::Float;
            masters.push(if fp32 { collective.own_slice(bucket) } else { collective.own_slice(exact).copy() });
            let _ = exact.shallow_clone().zero_();
        }
        let decoder = Decoder::new(&source.architecture, weights);
        Ok(Self { decoder, gradients, optimizer: AdamW::new(masters), collective })
    }

    /// Leaves in this rank's slices the gradient of the sum of `loss(index, log-probabilities)` over the
    /// micro-batches of all ranks. A rank may have none.
    pub fn accumulate(
        &mut self,
        config: &Config,
        micro_batches: &[Packed],
        mut loss: impl FnMut(usize, &Tensor) -> Tensor,
    ) -> Result<()> {
        let Self { decoder, gradients, collective, .. } = self;
        for (index, packed) in micro_batches.iter().enumerate() {
            pulse::beat();
            let (log_probs, tape) =
                decoder.forward(packed, config.temperature, !config.learner.activation_checkpointing);
            let log_probs = log_probs.set_requires_grad(true);
            let gradient = Tensor::run_backward(&[loss(index, &log_probs)], &[&log_probs], false, false).remove(0);
            // The last backward pass sends each bucket off while it works on the next.
            let last = index + 1 == micro_batches.len();
            decoder.backward(tape, &gradient, gradients, |bucket| {
                if last { collective.start_sum_slices(bucket) } else { Ok(()) }
            })?;
        }
        if micro_batches.is_empty() {
            gradients.buckets().rev().try_for_each(|bucket| collective.start_sum_slices(bucket))?;
        }
        collective.wait()
    }

    /// Applies the accumulated gradient, and returns its norm. If that is not finite, every rank skips the update.
    pub fn update(&mut self, config: &Config, lr: f64) -> Result<Option<f64>> {
        let slices: Vec<_> = self.gradients.buckets().map(|bucket| self.collective.own_slice(bucket)).collect();
        // One fp32 sum over a whole bucket would lose digits.
        let norms: Vec<_> = slices.iter().flat_map(|slice| slice.split(1 << 20, 0)).map(|part| part.norm()).collect();
        let [squares] =
            self.collective.sum([Tensor::stack(&norms, 0).to_kind(Kind::Double).norm().double_value(&[]).powi(2)])?;
        let norm = Some(squares.sqrt()).filter(|norm| norm.is_finite());
        if let Some(norm) = norm {
            self.optimizer.update(&config.optimizer, lr, &slices, norm);
            self.spread_masters()?;
        }
        self.gradients.buckets().for_each(|bucket| drop(bucket.shallow_clone().zero_()));
        Ok(norm)
    }

    /// Brings every rank's working weights up to date with all ranks' master weights.
    pub(crate) fn spread_masters(&mut self) -> Result<()> {
        for (bucket, master) in self.decoder.weights.buckets().zip(&self.optimizer.weights) {
            // In fp32 the two are one tensor.
            if bucket.kind() != Kind::Float {
                self.collective.own_slice(bucket).copy_(master);
            }
            self.collective.start_gather_slices(bucket)?;
        }
        self.collective.wait()
    }
}
