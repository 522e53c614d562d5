//! LoRA: a pair of thin matrices beside the projections of each block, named as PEFT names them.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use stagger_common::config;
use stagger_common::random::Seed;
use tch::{Kind, Tensor};

use crate::architecture::spec::{LayerSpec, Layout, Projection, numbers};
use crate::{Architecture, Buckets};

#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    pub rank: i64,
    pub alpha: f64,
    /// The last part of each adapted module's name. None at all means every one, like PEFT's `all-linear`.
    targets: Vec<String>,
}

/// The model beneath the adapters.
#[derive(Clone)]
pub struct Frozen {
    pub lora: Lora,
    pub base: Buckets,
}

impl Lora {
    /// Nothing, at rank 0.
    pub fn new(rank: usize, settings: &config::Lora) -> Option<Self> {
        let targets = settings.targets.split([',', ' ']).filter(|target| !["", "all-linear"].contains(target));
        (rank > 0).then(|| Self {
            rank: rank as i64,
            alpha: settings.alpha,
            targets: targets.map(Into::into).collect(),
        })
    }

    pub fn parameters(&self, architecture: &Architecture) -> u64 {
        numbers(&self.layout(architecture).concat()) as u64
    }

    /// Refuses a target that names no module which could have an adapter.
    pub fn check_targets(&self, architecture: &Architecture) -> Result<()> {
        let all = Self { targets: Vec::new(), ..*self }.layout(architecture).concat();
        let known = BTreeSet::from_iter(all.iter().filter_map(|(name, _)| name.rsplit('.').nth(2)));
        let unknown = self.targets.iter().find(|target| !known.contains(target.as_str()));
        unknown.map_or(Ok(()), |target| bail!("`lora.targets` names `{target}`, and this model has {known:?}"))
    }

    pub(crate) fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }

    /// As many buckets as the model has, of which the first and the last are empty.
    pub(crate) fn layout(&self, architecture: &Architecture) -> Layout {
        // PEFT has no common form for adapters on experts, so in such a model only attention has them.
        let is_dense = architecture.experts_per_token() == 0;
        let is_target = |module: &str| {
            self.targets.is_empty() || self.targets.iter().any(|target| module.rsplit('.').next() == Some(target))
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
        for (name, mut down) in adapters.named().filter(|(name, _)| name.ends_with("lora_A.weight")) {
            let stream = Seed::new(seed).named(name);
            let bound = (down.size()[1] as f64).sqrt().recip();
            let values: Vec<f64> = (0..down.numel() as u64).map(|i| bound * (2.0 * stream.uniform(i) - 1.0)).collect();
            down.copy_(&Tensor::from_slice(&values).view_as(&down));
        }
    }
}

/// A matrix with its adapter's product added, in fp32 and on the matrix's device.
pub(crate) fn merged(weight: &Tensor, down: &Tensor, up: &Tensor, scale: f64) -> Tensor {
    let [weight, down, up] = [weight, down, up].map(|tensor| tensor.to_device(weight.device()).to_kind(Kind::Float));
    weight + up.mm(&down) * scale
}
