//! A model in training on one rank: its weights, its gradients, and this rank's slice of the optimizer.

use anyhow::Result;
use stagger_common::config::Precision;
use stagger_common::{Config, pulse};
use stagger_model::{Buckets, Collective, Compute, Decoder, Output, Packed, Source, Weights, download};
use tch::{Kind, Tensor};

use crate::AdamW;
use crate::routing::Routing;

/// One micro-batch, and what to compute for it.
pub type Pass = (Packed, Output);

pub struct Trainable {
    pub decoder: Decoder,
    pub optimizer: AdamW,
    /// Since it was last read.
    pub(crate) routing: Routing,
    config: Config,
}

impl Trainable {
    pub fn load(config: &Config, source: &Source, compute: Compute, collective: &Collective) -> Result<Self> {
        let weights = Weights::to_train(source, config, compute, collective.size())?;
        let own_masters = compute.kind != Kind::Float && config.precision != Precision::Bf16Pure;
        let mut masters = Vec::new();
        for (bucket, exact) in weights.trained.iter().zip(weights.gradients.iter().flat_map(Buckets::iter)) {
            masters.push(if own_masters { collective.own_slice(exact).copy() } else { collective.own_slice(bucket) });
            let _ = exact.shallow_clone().zero_();
        }
        let decoder = Decoder::with_kernels(&source.architecture, weights, config.kernels)?.for_run(config);
        // A critic has routers of its own.
        let decoder = decoder.replaying_experts(config.learner.replay_experts && !source.architecture.scorer);
        Ok(Self {
            decoder,
            routing: Routing::new(&source.architecture, compute.device),
            optimizer: AdamW::new(masters),
            config: config.clone(),
        })
    }

    /// Zero between updates.
    pub fn gradients(&self) -> &Buckets {
        self.decoder.weights.gradients.as_ref().expect("the weights were loaded to be trained")
    }

    /// Leaves in this rank's slices the gradient of the sum of `loss(index, output)` over the passes of all ranks.
    /// A rank may have none.
    pub fn accumulate(
        &self,
        collective: &mut Collective,
        passes: &[Pass],
        mut loss: impl FnMut(usize, &Tensor) -> Tensor,
    ) -> Result<()> {
        for (index, (packed, output)) in passes.iter().enumerate() {
            pulse::beat();
            let (output, tape) = self.decoder.forward(packed, *output, !self.config.learner.activation_checkpointing);
            self.routing.add(tape.routing.as_ref());
            let output = output.set_requires_grad(true);
            let gradient = Tensor::run_backward(&[loss(index, &output)], &[&output], false, false).remove(0);
            // The last backward pass sends each bucket off while it works on the next.
            let last = index + 1 == passes.len();
            self.decoder.backward(
                tape,
                &gradient,
                |bucket| {
                    if last { collective.start_sum_slices(bucket) } else { Ok(()) }
                },
            )?;
        }
        if passes.is_empty() {
            self.gradients().iter().rev().try_for_each(|bucket| collective.start_sum_slices(bucket))?;
        }
        collective.wait()
    }

    /// Applies the accumulated gradient, and returns its norm. If that is not finite, every rank skips the update.
    pub fn update(&mut self, collective: &mut Collective, lr: f64) -> Result<Option<f64>> {
        let slices: Vec<_> = self.gradients().iter().map(|bucket| collective.own_slice(bucket)).collect();
        // On a CPU, one fp32 sum over a whole bucket would lose digits. A GPU sums in a tree.
        let piece = if self.decoder.compute().device.is_cuda() { 1 << 30 } else { 1 << 20 };
        let norms: Vec<_> = slices.iter().flat_map(|slice| slice.split(piece, 0)).map(|part| part.norm()).collect();
        let own = download::<f64>(&Tensor::stack(&norms, 0).to_kind(Kind::Double).norm())[0];
        let [squares] = collective.sum([own.powi(2)])?;
        let norm = Some(squares.sqrt()).filter(|norm| norm.is_finite());
        if let Some(norm) = norm {
            self.optimizer.update(&self.config.optimizer, lr, &slices, norm);
            self.spread_masters(collective)?;
        }
        self.gradients().iter().for_each(|bucket| drop(bucket.shallow_clone().zero_()));
        Ok(norm)
    }

    /// Brings every rank's working weights up to date with all ranks' master weights.
    pub(crate) fn spread_masters(&self, collective: &mut Collective) -> Result<()> {
        for (bucket, master) in self.decoder.weights.trained.iter().zip(&self.optimizer.weights) {
            // In one precision the two are one tensor.
            if bucket.kind() != master.kind() {
                collective.own_slice(bucket).copy_(master);
            }
            collective.start_gather_slices(bucket)?;
        }
        collective.wait()
    }
}
