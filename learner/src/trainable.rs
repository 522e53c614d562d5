//! A model in training on one rank: its weights, its gradients, and this rank's slice of the optimizer.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use stagger_common::config::{Optimizer, Precision};
use stagger_common::{Config, pulse};
use stagger_model::{
    Buckets, Compute, Decoder, Holding, Keep, Lora, Mesh, OutOfMemory, Output, Packed, Partition, Publisher, Reach,
    Source, Training, Values, Weights, download,
};
use tch::{Device, Kind, Tensor};

use crate::AdamW;
use crate::optimizer::zeros_like;
use crate::routing::Routing;

/// One micro-batch, and what to compute for it.
pub type Pass = (Packed, Output);

pub struct Trainable {
    pub decoder: Decoder,
    pub optimizer: AdamW,
    pub(crate) publisher: Publisher,
    /// Since it was last read.
    pub(crate) routing: Routing,
    /// Closes once a checkpoint has read the optimizer's state, which must not change before.
    pub(crate) being_saved: Option<Receiver<()>>,
}

impl Trainable {
    pub fn load(
        config: &Config,
        source: &Source,
        lora: Option<Lora>,
        compute: Compute,
        partition: Partition,
    ) -> Result<Self> {
        let kind = if config.precision == Precision::Bf16Pure { compute.kind } else { Kind::Float };
        let offloads = config.learner.offload_optimizer;
        // Beside the masters, a slice in the working type would only be a copy.
        let training = Training { seed: config.seed, slices: if offloads { compute.kind } else { kind } };
        let is_new = config.sft.from_scratch && lora.is_none();
        let values = if is_new { Values::Random(&source.architecture, config.seed) } else { Values::Stored(source) };
        let weights = Weights::load(values, Holding { compute, partition, lora, training: Some(training) })?;
        let gradients = weights.gradients.as_ref().expect("the weights were loaded to be trained");
        let mut masters = weights.trained.own_slices();
        if offloads || masters.iter().any(|own| own.kind() != kind) {
            masters = zeros_like(&masters, (kind, if offloads { Device::Cpu } else { compute.device }));
            masters.iter_mut().zip(gradients.own_slices()).for_each(|(master, exact)| master.copy_(&exact));
        }
        gradients.clear();
        // A critic has routers of its own.
        let replays = config.learner.replay_experts && !source.architecture.scorer;
        Ok(Self {
            publisher: Publisher::new(&weights.trained, compute.with(config.rollout.precision).kind),
            decoder: Decoder::new(weights, config.kernels)?.reaching(Reach::of(config)).replaying_experts(replays),
            routing: Routing::new(&source.architecture, compute.device),
            optimizer: AdamW::new(masters),
            being_saved: None,
        })
    }

    /// Zero between updates.
    pub fn gradients(&self) -> &Buckets {
        self.decoder.weights.gradients.as_ref().expect("the weights were loaded to be trained")
    }

    pub(crate) fn device(&self) -> Device {
        self.decoder.compute().device
    }

    /// Leaves in this rank's slices the gradient of the sum of `loss(index, output)` over the passes of all ranks.
    /// A rank may have none. After running out of memory, it leaves nothing.
    pub fn accumulate(
        &self,
        keep: Keep,
        mesh: &mut Mesh,
        passes: &[Pass],
        mut loss: impl FnMut(usize, &Tensor) -> Tensor,
    ) -> Result<()> {
        let mut routings = Vec::new();
        let result = self.decoder.accumulate_each(mesh, passes, keep, |index, output, routing| {
            routings.extend(routing.map(Tensor::shallow_clone));
            let output = output.set_requires_grad(true);
            Tensor::run_backward(&[loss(index, &output)], &[&output], false, false).remove(0)
        });
        match &result {
            Ok(()) => routings.iter().for_each(|routing| self.routing.add(routing)),
            Err(error) if error.is::<OutOfMemory>() => self.gradients().clear(),
            Err(_) => {}
        }
        result
    }

    /// Applies the accumulated gradient, and returns its norm. If that is not finite, every rank skips the update.
    pub fn update(&mut self, settings: &Optimizer, mesh: &mut Mesh, lr: f64) -> Result<Option<f64>> {
        let slices = self.gradients().own_slices();
        // On a CPU, one fp32 sum over a whole bucket would lose digits. A GPU sums in a tree.
        let piece = if self.decoder.compute().device.is_cuda() { 1 << 30 } else { 1 << 20 };
        let norms: Vec<_> = slices.iter().flat_map(|slice| slice.split(piece, 0)).map(|part| part.norm()).collect();
        let own = download::<f64>(&Tensor::stack(&norms, 0).to_kind(Kind::Double).norm())[0];
        let [squares] = mesh.sum([own.powi(2)])?;
        let norm = Some(squares.sqrt()).filter(|norm| norm.is_finite());
        if let Some(norm) = norm {
            let saving = self.being_saved.take();
            while saving
                .as_ref()
                .is_some_and(|saving| saving.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout))
            {
                pulse::beat();
            }
            self.publisher.await_copies();
            self.optimizer.update(settings, lr, &slices, norm);
            self.spread_masters(mesh)?;
        }
        self.gradients().clear();
        Ok(norm)
    }

    /// Brings every rank's working weights up to date with all ranks' master weights.
    pub(crate) fn spread_masters(&self, mesh: &mut Mesh) -> Result<()> {
        let weights = &self.decoder.weights.trained;
        for (mut own, master) in weights.own_slices().into_iter().zip(&self.optimizer.weights) {
            // The two may be one tensor.
            if own.data_ptr() != master.data_ptr() {
                own.copy_(master);
            }
        }
        weights.spread(mesh)
    }
}
