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
        let all = Self::candidates(architecture).concat();
        let known = BTreeSet::from_iter(all.iter().map(|(module, _)| target_of(module)));
        let unknown = self.targets.iter().find(|target| !known.contains(target.as_str()));
        unknown.map_or(Ok(()), |target| bail!("`lora.targets` names `{target}`, and this model has {known:?}"))
    }

    pub(crate) fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }

    /// Each block's modules that could have an adapter, with their `[out, in]`.
    pub(crate) fn candidates(architecture: &Architecture) -> Vec<Vec<(String, [i64; 2])>> {
        // PEFT has no common form for adapters on experts, so in such a model only attention has them.
        let is_dense = architecture.experts_per_token() == 0;
        let of_block = |block: &Vec<LayerSpec>| {
            let mut modules = Vec::new();
            let layers = block.iter().filter(|layer| is_dense || layer.attention().is_some());
            for Projection { parts, inputs, .. } in layers.flat_map(LayerSpec::projections) {
                modules.extend(parts.iter().map(|(module, outputs)| (module.clone(), [*outputs, *inputs])));
            }
            modules
        };
        architecture.blocks().map(of_block).collect()
    }

    /// As many buckets as the model has, of which the first and the last are empty.
    pub(crate) fn layout(&self, architecture: &Architecture) -> Layout {
        let is_target =
            |module: &str| self.targets.is_empty() || self.targets.iter().any(|own| own == target_of(module));
        let halves = |(module, [outputs, inputs]): (String, [i64; 2])| {
            let [down, up] = halves_of(&module);
            [(down, vec![self.rank, inputs]), (up, vec![outputs, self.rank])]
        };
        let of_block = |modules: Vec<(String, [i64; 2])>| {
            modules.into_iter().filter(|(module, _)| is_target(module)).flat_map(halves).collect()
        };
        let blocks = Self::candidates(architecture).into_iter().map(of_block);
        [Vec::new()].into_iter().chain(blocks).chain([Vec::new()]).collect()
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

/// The last part of a module's name, by which it is chosen.
pub(crate) fn target_of(module: &str) -> &str {
    module.rsplit_once('.').map_or(module, |(_, last)| last)
}

/// The names of a module's `A` and `B`.
pub(crate) fn halves_of(module: &str) -> [String; 2] {
    ["A", "B"].map(|half| format!("{module}.lora_{half}.weight"))
}

/// What an adapter adds to a matrix: `scale * up down`.
pub(crate) struct Factors {
    /// `[rank, in]`.
    pub down: Tensor,
    /// `[out, rank]`.
    pub up: Tensor,
    pub scale: f64,
}

impl Factors {
    /// In fp32, on the matrix's device.
    pub fn added_to(&self, weight: &Tensor) -> Tensor {
        let exact = |tensor: &Tensor| tensor.to_device(weight.device()).to_kind(Kind::Float);
        exact(weight) + exact(&self.up).mm(&exact(&self.down)) * self.scale
    }
}
