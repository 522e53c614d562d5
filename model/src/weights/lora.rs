//! LoRA: a pair of thin matrices beside the projections of each block, named as PEFT names them.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use stagger_common::config;
use stagger_common::random::Seed;
use tch::{Kind, Tensor};

use crate::architecture::spec::{LayerSpec, Layout, Named, Projection, numbers};
use crate::{Architecture, Buckets};

#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    pub rank: i64,
    pub alpha: f64,
    /// The last part of each adapted module's name. None at all means every one, like PEFT's `all-linear`.
    targets: Vec<String>,
    /// Otherwise a mixture has adapters only in attention.
    reaches_experts: bool,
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
            reaches_experts: settings.experts,
        })
    }

    pub fn parameters(&self, architecture: &Architecture) -> u64 {
        numbers(&self.layout(architecture).concat()) as u64
    }

    /// Refuses a target that names no module which could have an adapter.
    pub fn check_targets(&self, architecture: &Architecture) -> Result<()> {
        let all = Self::candidates(architecture, self.reaches_experts).concat();
        let known = BTreeSet::from_iter(all.iter().flat_map(|(module, shape)| names_of(module, shape)));
        let unknown = self.targets.iter().find(|target| !known.contains(target.as_str()));
        unknown.map_or(Ok(()), |target| bail!("`lora.targets` names `{target}`, and this model has {known:?}"))
    }

    pub(crate) fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }

    /// Each block's modules that could have an adapter, with their `[out, in]` or `[experts, out, in]`.
    pub(crate) fn candidates(architecture: &Architecture, with_experts: bool) -> Layout {
        let is_reached = |layer: &&LayerSpec| {
            with_experts
                || architecture.experts_per_token() == 0
                || layer.attention().is_some()
                || layer.linear_attention().is_some()
        };
        let of_block = |block: &Vec<LayerSpec>| {
            let mut modules = Vec::new();
            for layer in block.iter().filter(is_reached) {
                for Projection { parts, inputs, .. } in layer.wide_projections() {
                    modules.extend(parts.iter().map(|(module, outputs)| (module.clone(), vec![*outputs, *inputs])));
                }
                let stacks = layer.experts().into_iter().flat_map(|spec| [&spec.gate_up, &spec.down]);
                modules.extend(stacks.map(|stack| (stack.joined.clone(), stack.shape.into())));
            }
            modules
        };
        architecture.blocks().map(of_block).collect()
    }

    /// As many buckets as the model has, of which the first and the last are empty.
    pub(crate) fn layout(&self, architecture: &Architecture) -> Layout {
        let is_target = |(module, shape): &Named| {
            self.targets.is_empty()
                || names_of(module, shape).iter().any(|name| self.targets.iter().any(|own| own == name))
        };
        let halves = |(module, shape): Named| {
            let ([down, up], (experts, &[outputs, inputs])) =
                (halves_of(&module), shape.split_last_chunk().expect("it is a matrix"));
            [(down, [experts, &[self.rank, inputs]].concat()), (up, [experts, &[outputs, self.rank]].concat())]
        };
        let of_block = |modules: Vec<Named>| modules.into_iter().filter(is_target).flat_map(halves).collect();
        let blocks = Self::candidates(architecture, self.reaches_experts).into_iter().map(of_block);
        [Vec::new()].into_iter().chain(blocks).chain([Vec::new()]).collect()
    }

    /// Draws each `A` uniformly within `1 / sqrt(inputs)`. Each `B` stays 0, so training starts from the base.
    pub(crate) fn initialize(adapters: &Buckets, seed: u64) {
        for (name, mut down) in adapters.named().filter(|(name, _)| name.ends_with("lora_A.weight")) {
            let stream = Seed::new(seed).named(name);
            let bound = (down.size()[down.dim() - 1] as f64).sqrt().recip();
            let values: Vec<f64> = (0..down.numel() as u64).map(|i| bound * (2.0 * stream.uniform(i) - 1.0)).collect();
            down.copy_(&Tensor::from_slice(&values).view_as(&down));
        }
    }
}

/// The last part of a module's name, by which it is chosen.
pub(crate) fn target_of(module: &str) -> &str {
    module.rsplit_once('.').map_or(module, |(_, last)| last)
}

/// Those by which a module is chosen. The experts' gates and values have one adapter, which either name gives.
fn names_of<'a>(module: &'a str, shape: &[i64]) -> Vec<&'a str> {
    let name = target_of(module);
    if shape.len() == 3 && name == "gate_up_proj" { vec![name, "gate_proj", "up_proj"] } else { vec![name] }
}

/// The names of a module's `A` and `B`.
pub(crate) fn halves_of(module: &str) -> [String; 2] {
    ["A", "B"].map(|half| format!("{module}.lora_{half}.weight"))
}

/// What an adapter adds to a matrix: `scale * up down`. One on experts has a first dimension more.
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
