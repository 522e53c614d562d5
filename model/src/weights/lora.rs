//! LoRA: a pair of thin matrices beside the projections of each block, named as PEFT names them.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use stagger_common::Config;
use stagger_common::random::Stream;
use tch::{Kind, Tensor};

use crate::architecture::spec::{LayerSpec, Projection};
use crate::weights::buckets::Layout;
use crate::{Architecture, Buckets};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lora {
    pub rank: i64,
    pub alpha: f64,
}

impl Lora {
    pub fn of(config: &Config) -> Option<Self> {
        (config.lora_rank > 0).then_some(Self { rank: config.lora_rank as i64, alpha: config.lora.alpha })
    }

    pub fn parameters(self, architecture: &Architecture) -> u64 {
        self.parameters_on(architecture, "")
    }

    /// With adapters on the modules of `lora.targets` alone.
    #[doc(hidden)]
    pub fn parameters_on(self, architecture: &Architecture, targets: &str) -> u64 {
        let layout = self.layout(architecture, targets);
        layout.iter().flatten().map(|(_, shape)| shape.iter().product::<i64>() as u64).sum()
    }

    /// Refuses a target that names no module which could have an adapter.
    #[doc(hidden)]
    pub fn check_targets(self, architecture: &Architecture, targets: &str) -> Result<()> {
        let all = self.layout(architecture, "").concat();
        let known = BTreeSet::from_iter(all.iter().filter_map(|(name, _)| name.rsplit('.').nth(2)));
        let unknown = split(targets).find(|target| !known.contains(target));
        unknown.map_or(Ok(()), |target| bail!("`lora.targets` names `{target}`, and this model has {known:?}"))
    }

    pub(crate) fn scale(self) -> f64 {
        self.alpha / self.rank as f64
    }

    /// As many buckets as the model has, of which the first and the last are empty.
    pub(crate) fn layout(self, architecture: &Architecture, targets: &str) -> Layout {
        // PEFT has no common form for adapters on experts, so in such a model only attention has them.
        let is_dense = architecture.experts_per_token() == 0;
        let is_target = |module: &str| {
            split(targets).next().is_none() || split(targets).any(|target| module.rsplit('.').next() == Some(target))
        };
        let of_block = |block: &Vec<LayerSpec>| {
            let mut tensors = Vec::new();
            let layers = block.iter().filter(|layer| is_dense || layer.attention().is_some());
            for Projection { parts, inputs, .. } in layers.flat_map(LayerSpec::projections) {
                for (module, outputs) in parts.iter().filter(|(module, _)| is_target(module)) {
                    tensors.push((format!("{module}.lora_A.weight"), vec![self.rank, *inputs]));
                    tensors.push((format!("{module}.lora_B.weight"), vec![*outputs, self.rank]));
                }
            }
            tensors
        };
        [Vec::new()].into_iter().chain(architecture.blocks().map(of_block)).chain([Vec::new()]).collect()
    }

    /// Draws each `A` uniformly within `1 / sqrt(inputs)`. Each `B` stays 0, so training starts from the base.
    pub(crate) fn initialize(adapters: &Buckets, seed: u64) {
        for (name, down) in adapters.named().iter().filter(|(name, _)| name.ends_with("lora_A.weight")) {
            let (stream, bound) = (Stream::new(seed).named(name), (down.size()[1] as f64).sqrt().recip());
            let values: Vec<f64> = (0..down.numel() as u64).map(|i| bound * (2.0 * stream.uniform(i) - 1.0)).collect();
            down.shallow_clone().copy_(&Tensor::from_slice(&values).view_as(down));
        }
    }
}

/// PEFT's `all-linear` is what no target at all means.
fn split(targets: &str) -> impl Iterator<Item = &str> {
    targets.split([',', ' ']).filter(|target| !target.is_empty() && *target != "all-linear")
}

/// A matrix with its adapter's product added, in fp32.
pub(crate) fn merged(weight: &Tensor, down: &Tensor, up: &Tensor, scale: f64) -> Tensor {
    let [weight, down, up] = [weight, down, up].map(|tensor| tensor.to_kind(Kind::Float));
    weight + up.mm(&down) * scale
}
