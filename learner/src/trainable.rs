//! A model in training on one rank: its weights, its gradients, and this rank's slice of the optimizer.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use stagger_common::activity::Activity;
use stagger_common::config::{Optimizer, Precision};
use stagger_common::{Config, pulse};
use stagger_model::{
    Buckets, Compute, Decoder, Holding, Keep, Lora, Mesh, OutOfMemory, Output, Packed, Partition, Publisher, Reach,
    Sight, Source, Storage, Training, Values, Weights, download,
};
use tch::{Device, Kind, Tensor};

use crate::AdamW;
use crate::economy::Economy;
use crate::micro_batch::Room;
use crate::optimizer::zeros_like;
use crate::routing::Routing;

/// One micro-batch, in one piece or several, and what to compute for it.
pub type Pass = (Vec<Packed>, Output);

pub fn rows_of(passes: &[Pass]) -> usize {
    passes.iter().flat_map(|(pieces, _)| pieces).map(Packed::rows).sum()
}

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
        let storage = if lora.is_some() { Storage::of_learner(config, compute) } else { Storage::PLAIN };
        let kind = if config.precision == Precision::Bf16Pure { compute.kind } else { Kind::Float };
        let offloads = config.learner.offload_optimizer;
        // Beside the masters, a slice in the working type would only be a copy.
        let training = Training { seed: config.seed, slices: if offloads { compute.kind } else { kind } };
        let is_new = config.sft.from_scratch && lora.is_none();
        let values = if is_new { Values::Random(&source.architecture, config.seed) } else { Values::Stored(source) };
        let holding = Holding { partition, lora, training: Some(training), storage, ..Holding::plain(compute) };
        let mut weights = Weights::load(values, holding)?;
        // A model that starts from scratch still has its stored tower.
        weights.sight = weights.sight.or_else(|| Sight::of(source, compute));
        let gradients = weights.gradients.as_ref().expect("the weights were loaded to be trained");
        let mut masters = weights.trained.own_slices();
        if offloads || masters.iter().any(|own| own.kind() != kind) {
            masters = zeros_like(&masters, (kind, if offloads { Device::Cpu } else { compute.device }));
            masters.iter_mut().zip(gradients.own_slices()).for_each(|(master, exact)| master.copy_(&exact));
        }
        gradients.clear();
        // A critic has routers of its own.
        let replays = config.learner.replay_experts && !source.architecture.scorer;
        let mut decoder = Decoder::new(weights, config.kernels)?.reaching(Reach::of(config)).replaying_experts(replays);
        decoder.balancing = if source.architecture.scorer { 0.0 } else { config.loss.balancing };
        Ok(Self {
            publisher: Publisher::new(
                &decoder.weights.trained,
                compute.with(config.rollout.precision.unquantized()).kind,
            ),
            decoder,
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

    pub(crate) fn room(&self, economy: Economy) -> Room {
        Room::of(&self.decoder, economy)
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
        // A loss may need all of its micro-batch. So all pieces but the first are measured ahead, and then computed again.
        let (mut all, mut later) = (Vec::new(), Vec::new());
        for (index, (pieces, output)) in passes.iter().enumerate() {
            all.extend(pieces.iter().map(|piece| (index, piece, *output)));
            later.extend(pieces[1..].iter().map(|piece| (piece, *output)));
        }
        let mut ahead = VecDeque::new();
        self.decoder.measure_each(mesh, later.len(), |at| later[at], |_, output| ahead.push_back(output))?;

        let (mut routings, mut gradients) = (Vec::new(), VecDeque::new());
        let pieces = Vec::from_iter(all.iter().map(|(_, piece, output)| (*piece, *output)));
        let training = Activity::begin(format!("training: pass 1 of {}", pieces.len()));
        let result = self.decoder.accumulate_each(mesh, &pieces, keep, |at, first, routing| {
            training.set(format!("training: pass {} of {}", at + 1, pieces.len()));
            routings.extend(routing.map(Tensor::shallow_clone));
            if gradients.is_empty() {
                let index = all[at].0;
                let outputs = Vec::from_iter([first].into_iter().chain(ahead.drain(..passes[index].0.len() - 1)));
                let whole = Tensor::cat(&outputs, 0).set_requires_grad(true);
                let gradient = Tensor::run_backward(&[loss(index, &whole)], &[&whole], false, false).remove(0);
                gradients.extend(gradient.split_with_sizes(Vec::from_iter(outputs.iter().map(|own| own.size()[0])), 0));
            }
            gradients.pop_front().expect("each piece has its gradient")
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
