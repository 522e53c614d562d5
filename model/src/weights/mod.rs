//! A decoder's parameters, layer by layer: views into the buckets that are trained, and into any that are frozen.

pub mod apart;
pub mod buckets;
pub mod lora;
pub mod publisher;
mod shards;
pub mod storage;
pub mod versions;

use anyhow::Result;
use stagger_common::Config;
use tch::{Kind, Tensor};

use self::apart::Apart;
use self::lora::{Factors, halves_of};
use crate::architecture::spec::{Named, Stack};
use crate::files::names::{EMBEDDING, HEAD, SCORE};
use crate::layers::linear::Linear;
use crate::layers::{BlockInputs, Finder, Layer};
use crate::ops::Parameter;
use crate::{Architecture, Buckets, Compute, Frozen, Lora, Partition, Share, Sight, Source, Storage};

pub struct Weights {
    /// On a server of several ranks, this one's share.
    pub architecture: Architecture,
    /// What training changes and sends: every parameter or, under LoRA, the adapters alone.
    pub trained: Buckets,
    pub frozen: Option<Frozen>,
    /// Those of `trained`, in fp32, for weights that were loaded to be trained.
    pub gradients: Option<Buckets>,
    /// Of a stored model that has a vision tower.
    pub sight: Option<Sight>,
    /// The model's own matrices that are in no bucket.
    pub(crate) apart: Apart,
    pub(crate) embedding: Parameter,
    pub(crate) block_inputs: Option<BlockInputs>,
    pub(crate) blocks: Vec<Vec<Layer>>,
    pub(crate) norm: Parameter,
    pub(crate) head: Linear,
}

/// Where a model's own parameters come from.
#[derive(Clone, Copy)]
pub enum Values<'a> {
    Stored(&'a Source),
    /// Those of an untrained model, from this seed.
    Random(&'a Architecture, u64),
    /// Room for values that will come later.
    Zeros(&'a Architecture),
}

/// How a rank holds them.
pub struct Holding {
    pub compute: Compute,
    pub partition: Partition,
    /// Adapters are small, and stay whole on every rank. They are zeros unless they are to be trained.
    pub lora: Option<Lora>,
    pub training: Option<Training>,
    /// Of the model itself. In any form but the plain one, it is neither trained nor sharded.
    pub storage: Storage,
    pub share: Share,
}

pub struct Training {
    /// Of the adapters' starting values.
    pub seed: u64,
    /// The type of this rank's slices of sharded weights, so that they can be an optimizer's master copy too.
    pub slices: Kind,
}

impl Holding {
    /// In one process, with no adapters and no gradients.
    pub fn plain(compute: Compute) -> Self {
        let (storage, share) = (Storage::PLAIN, Share::WHOLE);
        Self { compute, partition: Partition::WHOLE, lora: None, training: None, storage, share }
    }

    /// As these settings have a sampler hold a model with no adapters. `compute` is the learner's.
    pub fn of_sampler(config: &Config, compute: Compute) -> Self {
        let plain = Self::plain(compute.with(config.rollout.precision.unquantized()));
        Self { storage: Storage::of_sampler(config, compute), ..plain }
    }
}

impl Values<'_> {
    /// For `own`, which is the model or a share of it, and computes in `working`. That may be narrower than the buckets.
    fn write(self, own: &Architecture, apart: &Apart, buckets: Buckets, working: Kind) -> Result<Buckets> {
        let fill = |set: &mut dyn FnMut(&str, &mut Tensor)| {
            apart.write(&buckets, |stretch| {
                stretch.named().for_each(|(name, mut tensor)| set(name, &mut tensor));
                Ok(())
            })
        };
        match self {
            Self::Stored(source) => {
                let mut all = source.parameters(working)?;
                fill(&mut |name, parameter| {
                    // A new scorer's head is not stored, and stays 0.
                    if let Some((_, whole)) = all.find(|(stored, _)| stored == name) {
                        parameter.copy_(&own.cut(name, whole));
                    }
                })?;
            }
            Self::Random(architecture, seed) => fill(&mut random(seed, architecture))?,
            Self::Zeros(_) => {}
        }
        Ok(buckets)
    }
}

impl Weights {
    /// For training, the gradients' buckets first hold the starting values, with all their stored digits, for an
    /// optimizer's master copy.
    pub fn load(values: Values, holding: Holding) -> Result<Self> {
        let Holding { compute, partition, lora, training, storage, share } = holding;
        let architecture = &match values {
            Values::Stored(source) => source.architecture.share(share)?,
            Values::Random(architecture, _) | Values::Zeros(architecture) => architecture.share(share)?,
        };
        let apart = Apart::new(architecture, storage, compute);
        let write = |buckets: Buckets| values.write(architecture, &apart, buckets, compute.kind);
        let model = || match apart.is_empty() {
            true => write(Buckets::of_model(architecture, compute, partition, compute.kind)),
            false => write(Buckets::whole(apart.rest(), compute, partition)),
        };
        let zeros = |kind: Kind, slices: Kind| match &lora {
            Some(lora) => Buckets::whole(lora.layout(architecture), Compute { kind, ..compute }, partition),
            None => Buckets::of_model(architecture, Compute { kind, ..compute }, partition, slices),
        };
        let (trained, gradients) = match training {
            None if lora.is_none() => (model()?, None),
            None => (zeros(compute.kind, compute.kind), None),
            Some(Training { seed, slices }) => {
                let mut exact = zeros(Kind::Float, Kind::Float);
                match lora {
                    Some(_) => Lora::initialize(&exact, seed),
                    None => exact = write(exact)?,
                }
                let trained = zeros(compute.kind, slices);
                trained.kept().iter_mut().zip(exact.kept()).for_each(|(own, exact)| own.copy_(&exact));
                (trained, Some(exact))
            }
        };
        let frozen = lora.map(|lora| model().map(|base| Frozen { lora, base })).transpose()?;
        let sight = if let Values::Stored(source) = values { Sight::of(source, compute) } else { None };
        Ok(Self { sight, ..Self::new(architecture, trained, frozen, gradients, apart) })
    }

    fn new(
        architecture: &Architecture,
        trained: Buckets,
        frozen: Option<Frozen>,
        gradients: Option<Buckets>,
        apart: Apart,
    ) -> Self {
        let find = Finder {
            architecture,
            trained: &trained,
            frozen: frozen.as_ref(),
            gradients: gradients.as_ref(),
            apart: &apart,
        };
        let head = [SCORE, HEAD, EMBEDDING].into_iter().find_map(|name| find.matrix(name, name));
        let block = |layers: &Vec<_>| layers.iter().map(|layer| Layer::new(layer, &find)).collect();
        Self {
            architecture: architecture.clone(),
            embedding: find.parameter(EMBEDDING),
            block_inputs: architecture.block_inputs.as_ref().map(|spec| BlockInputs::new(spec, &find)),
            blocks: architecture.blocks().map(block).collect(),
            norm: find.weight("model.norm"),
            head: Linear::bare(head.expect("a model has an embedding")),
            sight: None,
            trained,
            frozen,
            gradients,
            apart,
        }
    }

    /// For a sampler in the same process: this very memory, but for any adapters, which it may need at another version.
    pub fn lend(&self) -> Self {
        let trained = match &self.frozen {
            Some(_) => Buckets::whole(self.trained.layout().clone(), self.trained.compute(), Partition::WHOLE),
            None => self.trained.clone(),
        };
        self.with_buckets(trained, self.frozen.clone())
    }

    fn with_buckets(&self, trained: Buckets, frozen: Option<Frozen>) -> Self {
        Self { sight: self.sight.clone(), ..Self::new(&self.architecture, trained, frozen, None, self.apart.clone()) }
    }

    /// One of the model's own tensors, with any adapter on it. One of all experts comes an expert at a time. If it is sharded,
    /// its bucket must have been entered.
    pub(crate) fn merged(&self, (name, shape): &Named) -> impl Iterator<Item = Tensor> {
        let plain = self.of_model().stacked(name, name);
        let in_stack = |stack: &Stack| {
            Some((stack.tensors.iter().position(|(own, _)| own == name)? as i64, stack.joined.clone(), stack.shape[1]))
        };
        let stack = self.architecture.stacks().find_map(in_stack);
        let (count, rows) = if stack.is_some() && shape.len() == 3 { (shape[0], shape[1]) } else { (1, shape[0]) };
        let adapter = stack.as_ref().map(|(_, joined, _)| joined.as_str()).or(name.strip_suffix(".weight"));
        let adapter = adapter.and_then(|module| self.adapter(module));
        (0..count).map(move |piece| {
            let values = match &plain {
                Some(all) if stack.is_some() && all.dim() == 3 => all.get(piece),
                Some(all) => all.shallow_clone(),
                None => self
                    .apart
                    .rows(name, piece * rows..(piece + 1) * rows, self.trained.compute().device)
                    .expect("it is held in one way or the other"),
            };
            match (&adapter, &stack) {
                (Some(all), Some((index, _, outputs))) => {
                    let first = (index + piece) * rows;
                    let up = all.up.get(first / outputs).narrow(0, first % outputs, rows);
                    Factors { down: all.down.get(first / outputs), up, scale: all.scale }.added_to(&values)
                }
                (Some(adapter), None) => adapter.added_to(&values),
                (None, _) => values,
            }
        })
    }

    /// The buckets of the model itself, without any adapters.
    pub(crate) fn of_model(&self) -> &Buckets {
        self.frozen.as_ref().map_or(&self.trained, |frozen| &frozen.base)
    }

    /// The adapter that is trained on a module, if there is one.
    pub(crate) fn adapter(&self, module: &str) -> Option<Factors> {
        let [down, up] = halves_of(module).map(|half| self.trained.stacked(&half, &half));
        Some(Factors { down: down?, up: up?, scale: self.frozen.as_ref()?.lora.scale() })
    }

    /// Under LoRA, the model without its adapters, in the same memory.
    pub fn base(&self) -> Option<Self> {
        self.frozen.as_ref().map(|frozen| self.with_buckets(frozen.base.clone(), None))
    }
}

/// Sets each tensor in turn to the starting point of an untrained model, as transformers draws it.
fn random(seed: u64, architecture: &Architecture) -> impl FnMut(&str, &mut Tensor) {
    let norm_offset = architecture.scales.norm_offset;
    let padding = architecture.padding;
    tch::manual_seed(seed as i64);
    move |name, parameter| {
        let _ = match name {
            // The norm within linear attention has no offset.
            _ if name.ends_with("linear_attn.norm.weight") => parameter.fill_(1.0),
            _ if name.ends_with("scale") || name.ends_with("scalar") => parameter.fill_(1.0),
            _ if name.ends_with("norm.weight") || name.contains("layernorm_") => parameter.fill_(1.0 - norm_offset),
            _ if name.ends_with("bias") && !name.ends_with("dt_bias") => parameter.zero_(),
            _ => parameter.normal_(0.0, 0.02),
        };
        if let Some(padding) = padding.filter(|_| name == EMBEDDING) {
            let _ = parameter.get(padding).zero_();
        }
    }
}
