//! A decoder's parameters, layer by layer: views into the buckets that are trained, and into any that are frozen.

pub mod buckets;
pub mod lora;
pub mod publisher;
pub mod shards;

use anyhow::Result;
use stagger_common::Config;
use tch::{Device, Kind, Tensor};

use crate::architecture::spec::{Projection, Stack};
use crate::files::source::EMBEDDING;
use crate::layers::Layer;
use crate::layers::linear::{Adapter, GroupedLinear, Linear, Parameter};
use crate::ops::Products;
use crate::{Architecture, Buckets, Collective, Compute, Lora, Source};

const LISTED: &str = "the architecture lists every parameter";

pub struct Weights {
    /// What training changes and sends: every parameter or, under LoRA, the adapters alone.
    pub trained: Buckets,
    /// Under LoRA, the base.
    pub frozen: Option<(Lora, Buckets)>,
    /// Those of `trained`, in fp32, for weights that were loaded to be trained.
    pub gradients: Option<Buckets>,
    pub(crate) embedding: Parameter,
    pub(crate) blocks: Vec<Vec<Layer>>,
    pub(crate) norm: Parameter,
    pub(crate) head: Linear,
}

impl Weights {
    /// Room for weights that will arrive as bytes.
    pub fn zeros(architecture: &Architecture, lora: Option<Lora>, compute: Compute) -> Self {
        Self::zeros_with(architecture, lora, "", compute)
    }

    /// As [`Self::zeros`], with the adapters that this run has.
    #[doc(hidden)]
    pub fn zeros_for(config: &Config, architecture: &Architecture, compute: Compute) -> Self {
        Self::zeros_with(architecture, Lora::of(config), &config.lora.targets, compute)
    }

    fn zeros_with(architecture: &Architecture, lora: Option<Lora>, targets: &str, compute: Compute) -> Self {
        let base = Buckets::zeros(&architecture.buckets(), compute, 1);
        let Some(lora) = lora else { return Self::new(architecture, base, None, None) };
        Self::new(
            architecture,
            Buckets::zeros(&lora.layout(architecture, targets), compute, 1),
            Some((lora, base)),
            None,
        )
    }

    pub fn load(source: &Source, compute: Compute) -> Result<Self> {
        Ok(Self::new(&source.architecture, Buckets::load(source, compute, 1)?, None, None))
    }

    /// The gradients' buckets first hold the starting values, with all their stored digits, for an optimizer's
    /// master copy. Each bucket divides into `slices` equal parts.
    pub fn to_train(source: &Source, config: &Config, compute: Compute, slices: usize) -> Result<Self> {
        Self::to_train_over(source, config, compute, slices, None)
    }

    /// Room for what this run trains, beside any frozen base, which is loaded.
    #[doc(hidden)]
    pub fn to_restore(source: &Source, config: &Config, compute: Compute) -> Result<Self> {
        let weights = Self::zeros_for(config, &source.architecture, compute);
        if let Some((_, base)) = &weights.frozen {
            base.fill(None, Buckets::stored(source, compute.kind)?);
        }
        Ok(weights)
    }

    /// As [`Self::load`], keeping only this rank's slice of each bucket.
    #[doc(hidden)]
    pub fn load_sharded(source: &Source, compute: Compute, ranks: &Collective) -> Result<Self> {
        Ok(Self::new(&source.architecture, load_base(source, compute, Some(ranks))?, None, None))
    }

    /// As [`Self::to_train`], keeping only this rank's slices of the model and of its gradients. Adapters are small, and
    /// stay whole. The slices of the weights have the type `own`.
    #[doc(hidden)]
    pub fn to_train_sharded(
        source: &Source,
        config: &Config,
        compute: Compute,
        ranks: &Collective,
        own: Kind,
    ) -> Result<Self> {
        Self::to_train_over(source, config, compute, ranks.size(), Some((ranks, own)))
    }

    fn to_train_over(
        source: &Source,
        config: &Config,
        compute: Compute,
        slices: usize,
        sharding: Option<(&Collective, Kind)>,
    ) -> Result<Self> {
        let (architecture, lora, ranks) = (&source.architecture, Lora::of(config), sharding.map(|(ranks, _)| ranks));
        let layout =
            lora.map_or_else(|| architecture.buckets(), |lora| lora.layout(architecture, &config.lora.targets));
        let exactly = Compute { kind: Kind::Float, ..compute };
        let [exact, trained] = match sharding.filter(|_| lora.is_none()) {
            Some((_, own)) => [(exactly, Kind::Float), (compute, own)]
                .map(|(compute, own)| Buckets::sharded(architecture, compute, slices, own)),
            None => [exactly, compute].map(|compute| Buckets::zeros(&layout, compute, slices)),
        };
        if lora.is_some() {
            Lora::initialize(&exact, config.seed);
        } else if config.sft.from_scratch {
            exact.fill(ranks, random(config.seed, architecture.design.scales.norm_offset));
        } else {
            exact.fill(ranks, Buckets::stored(source, compute.kind)?);
        }
        let kept = |buckets: &Buckets| match ranks.filter(|_| buckets.is_sharded()) {
            Some(ranks) => buckets.own_slices(ranks),
            None => buckets.iter().map(Tensor::shallow_clone).collect(),
        };
        kept(&trained).iter_mut().zip(kept(&exact)).for_each(|(bucket, exact)| bucket.copy_(&exact));
        let frozen = lora.map(|lora| anyhow::Ok((lora, load_base(source, compute, ranks)?))).transpose()?;
        Ok(Self::new(architecture, trained, frozen, Some(exact)))
    }

    /// The buckets of the model itself, without any adapters.
    pub(crate) fn of_model(&self) -> &Buckets {
        self.frozen.as_ref().map_or(&self.trained, |(_, base)| base)
    }

    /// For an export of sharded weights: all of them in rank 0's host memory. Every rank must call this.
    #[doc(hidden)]
    pub fn gathered(
        &self,
        config: &Config,
        architecture: &Architecture,
        collective: &mut Collective,
    ) -> Result<Option<Self>> {
        let on_host = Compute { device: Device::Cpu, ..self.trained.compute() };
        let whole = (collective.rank() == 0).then(|| Self::zeros_for(config, architecture, on_host));
        let places = Vec::from_iter(whole.iter().flat_map(|whole| whole.of_model().iter()));
        self.of_model().gather_each(collective, |index, bucket| {
            places.get(index).inspect(|place| place.narrow(0, 0, bucket.numel() as i64).copy_(bucket));
        })?;
        whole.iter().filter(|_| self.frozen.is_some()).for_each(|whole| whole.trained.copy_from(&self.trained));
        Ok(whole)
    }

    /// Under LoRA, the model without its adapters, in the same memory.
    pub fn base(&self, architecture: &Architecture) -> Option<Self> {
        self.frozen.as_ref().map(|(_, base)| Self::new(architecture, base.share(), None, None))
    }

    fn new(
        architecture: &Architecture,
        trained: Buckets,
        frozen: Option<(Lora, Buckets)>,
        gradients: Option<Buckets>,
    ) -> Self {
        let find = Finder { architecture, trained: &trained, frozen: frozen.as_ref(), gradients: gradients.as_ref() };
        let head = ["score.weight", "lm_head.weight", EMBEDDING].into_iter().find_map(|name| find.stacked(name, name));
        Self {
            embedding: find.parameter(EMBEDDING),
            blocks: architecture
                .blocks()
                .map(|block| block.iter().map(|layer| Layer::new(layer, &find)).collect())
                .collect(),
            norm: find.weight("model.norm"),
            head: Linear::plain(head.expect(LISTED)),
            trained,
            frozen,
            gradients,
        }
    }

    /// Speeds up decoding on a CPU, by rearranging the matrices in place. They are then
    /// good for nothing else. Call it once, and once more each time that `trained` has been set again.
    pub fn prepack(&mut self) {
        let blocks = self.blocks.iter_mut().flatten().flat_map(Layer::linears);
        for Linear { weight: Parameter { value, .. }, packed, .. } in blocks.chain([&mut self.head]) {
            if value.device() == Device::Cpu && (self.frozen.is_none() || packed.is_none()) {
                *packed = None;
                // A tied embedding is still looked up by row.
                let tied = value.data_ptr() == self.embedding.value.data_ptr();
                *packed = Some(Products::best().pack(value, tied));
            }
        }
    }
}

/// Finds a layer's parameters among the buckets, by their names.
pub(crate) struct Finder<'a> {
    pub architecture: &'a Architecture,
    trained: &'a Buckets,
    frozen: Option<&'a (Lora, Buckets)>,
    gradients: Option<&'a Buckets>,
}

impl Finder<'_> {
    pub fn precision(&self) -> Kind {
        self.trained.compute().kind
    }

    /// The tensors from `first` to `last`, which lie next to each other, as one.
    fn stacked(&self, first: &str, last: &str) -> Option<Parameter> {
        let value = self.trained.stacked(first, last).or_else(|| self.frozen?.1.stacked(first, last))?;
        Some(Parameter { value, gradient: self.gradients.and_then(|all| all.stacked(first, last)) })
    }

    pub fn parameter(&self, name: &str) -> Parameter {
        self.stacked(name, name).expect(LISTED)
    }

    pub fn weight(&self, module: &str) -> Parameter {
        self.parameter(&format!("{module}.weight"))
    }

    pub fn linear(&self, Projection { parts, .. }: &Projection) -> Linear {
        let joined = |part: &str| {
            self.stacked(&format!("{}.{part}", parts[0].0), &format!("{}.{part}", parts[parts.len() - 1].0))
        };
        let adapter = |(index, (module, _)): (usize, &(String, i64))| {
            let first_column = parts[..index].iter().map(|(_, outputs)| outputs).sum();
            let halves = ["A", "B"].map(|half| format!("{module}.lora_{half}.weight"));
            let [down, up] = halves.map(|name| self.stacked(&name, &name).map(Linear::plain));
            Some(Adapter { down: down?, up: up?, scale: self.frozen?.0.scale(), first_column })
        };
        let adapters = parts.iter().enumerate().filter_map(adapter).collect();
        Linear { bias: joined("bias"), adapters, ..Linear::plain(joined("weight").expect(LISTED)) }
    }

    pub fn grouped(&self, Stack { tensors, shape }: &Stack) -> GroupedLinear {
        let Parameter { value, gradient } = self.stacked(&tensors[0].0, &tensors[tensors.len() - 1].0).expect(LISTED);
        let weights = Parameter { value: value.view(*shape), gradient: gradient.map(|all| all.view(*shape)) };
        let one = |value: Tensor| Linear::plain(Parameter { value, gradient: None });
        GroupedLinear { each: weights.value.unbind(0).into_iter().map(one).collect(), weights }
    }
}

fn load_base(source: &Source, compute: Compute, ranks: Option<&Collective>) -> Result<Buckets> {
    let Some(ranks) = ranks else { return Buckets::load(source, compute, 1) };
    let buckets = Buckets::sharded(&source.architecture, compute, ranks.size(), compute.kind);
    buckets.fill(Some(ranks), Buckets::stored(source, compute.kind)?);
    Ok(buckets)
}

/// Sets each tensor in turn to the starting point of an untrained model, as transformers draws it.
fn random(seed: u64, norm_offset: f64) -> impl FnMut(&str, &mut Tensor) {
    tch::manual_seed(seed as i64);
    move |name, parameter| {
        let _ = match name {
            // The norm within linear attention has no offset.
            _ if name.ends_with("linear_attn.norm.weight") => parameter.fill_(1.0),
            _ if name.ends_with("norm.weight") => parameter.fill_(1.0 - norm_offset),
            _ if name.ends_with(".bias") => parameter.zero_(),
            _ => parameter.normal_(0.0, 0.02),
        };
    }
}
