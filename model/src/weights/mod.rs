//! A decoder's parameters, layer by layer: views into the buckets that are trained, and into any that are frozen.

pub mod buckets;
pub mod lora;
pub mod publisher;
mod shards;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use self::lora::{Factors, halves_of};
use crate::files::names::EMBEDDING;
use crate::files::stored::round_without_bias;
use crate::layers::linear::Linear;
use crate::layers::{Finder, Layer};
use crate::ops::{Parameter, Products};
use crate::{Architecture, Buckets, Compute, Frozen, Lora, Mesh, Partition, Source};

pub struct Weights {
    pub architecture: Architecture,
    /// What training changes and sends: every parameter or, under LoRA, the adapters alone.
    pub trained: Buckets,
    pub frozen: Option<Frozen>,
    /// Those of `trained`, in fp32, for weights that were loaded to be trained.
    pub gradients: Option<Buckets>,
    pub(crate) embedding: Parameter,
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
        Self { compute, partition: Partition::WHOLE, lora: None, training: None }
    }
}

impl Values<'_> {
    /// For a model that computes in `working`, which may be narrower than the buckets.
    fn write(self, buckets: Buckets, working: Kind) -> Result<Buckets> {
        match self {
            Self::Stored(source) => {
                let mut all = source.parameters()?;
                let needs_care = working == Kind::BFloat16 && source.has_fine_changes();
                buckets.fill(|_, parameter| {
                    // A new scorer's head is not stored, and stays 0.
                    let Some((name, stored)) = all.next() else { return };
                    let is_wide = needs_care && stored.kind() == Kind::Float;
                    parameter.copy_(&if is_wide { round_without_bias(&name, &stored) } else { stored });
                });
            }
            Self::Random(architecture, seed) => buckets.fill(random(seed, architecture)),
            Self::Zeros(_) => {}
        }
        Ok(buckets)
    }
}

impl Weights {
    /// For training, the gradients' buckets first hold the starting values, with all their stored digits, for an
    /// optimizer's master copy.
    pub fn load(values: Values, Holding { compute, partition, lora, training }: Holding) -> Result<Self> {
        let architecture = match values {
            Values::Stored(source) => &source.architecture,
            Values::Random(architecture, _) | Values::Zeros(architecture) => architecture,
        };
        let model = || values.write(Buckets::of_model(architecture, compute, partition, compute.kind), compute.kind);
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
                    None => exact = values.write(exact, compute.kind)?,
                }
                let trained = zeros(compute.kind, slices);
                trained.kept().iter_mut().zip(exact.kept()).for_each(|(own, exact)| own.copy_(&exact));
                (trained, Some(exact))
            }
        };
        let frozen = lora.map(|lora| model().map(|base| Frozen { lora, base })).transpose()?;
        Ok(Self::new(architecture, trained, frozen, gradients))
    }

    fn new(architecture: &Architecture, trained: Buckets, frozen: Option<Frozen>, gradients: Option<Buckets>) -> Self {
        let find = Finder { architecture, trained: &trained, frozen: frozen.as_ref(), gradients: gradients.as_ref() };
        let head = ["score.weight", "lm_head.weight"].into_iter().find_map(|name| find.stacked(name, name));
        let block = |layers: &Vec<_>| layers.iter().map(|layer| Layer::new(layer, &find)).collect();
        Self {
            architecture: architecture.clone(),
            embedding: find.parameter(EMBEDDING),
            blocks: architecture.blocks().map(block).collect(),
            norm: find.weight("model.norm"),
            head: Linear::plain(head.unwrap_or_else(|| find.parameter(EMBEDDING))),
            trained,
            frozen,
            gradients,
        }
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
        self.frozen.as_ref().map(|frozen| Self::new(&self.architecture, frozen.base.clone(), None, None))
    }

    /// All of them on rank 0, for an export. Sharded ones go to its host's memory. Every rank must call this.
    pub fn gather(&self, mesh: &mut Mesh) -> Result<Option<Self>> {
        let mut model = (mesh.rank() == 0).then(|| self.of_model().clone());
        if !self.of_model().is_whole() {
            let on_host = Compute { device: Device::Cpu, ..self.trained.compute() };
            model = model.map(|_| Buckets::whole(self.architecture.buckets(), on_host, Partition::WHOLE));
            let mut places = model.as_ref().map(Buckets::unpadded);
            self.of_model()
                .gather_each(mesh, |index, bucket| places.iter_mut().for_each(|all| all[index].copy_(bucket)))?;
        }
        Ok(model.map(|model| match self.frozen.clone() {
            Some(frozen) => {
                Self::new(&self.architecture, self.trained.clone(), Some(Frozen { base: model, ..frozen }), None)
            }
            None => Self::new(&self.architecture, model, None, None),
        }))
    }

    /// Speeds up decoding on a CPU, by rearranging the matrices in place. They are then
    /// good for nothing else. Call it once, and once more each time that `trained` has been set again.
    pub(crate) fn prepack(&mut self) {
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

/// Sets each tensor in turn to the starting point of an untrained model, as transformers draws it.
fn random(seed: u64, architecture: &Architecture) -> impl FnMut(&str, &mut Tensor) {
    let norm_offset = architecture.scales.norm_offset;
    let padding = architecture.padding;
    tch::manual_seed(seed as i64);
    move |name, parameter| {
        let _ = match name {
            // The norm within linear attention has no offset.
            _ if name.ends_with("linear_attn.norm.weight") => parameter.fill_(1.0),
            _ if name.ends_with("norm.weight") => parameter.fill_(1.0 - norm_offset),
            _ if name.ends_with(".bias") => parameter.zero_(),
            _ => parameter.normal_(0.0, 0.02),
        };
        if let Some(padding) = padding.filter(|_| name == EMBEDDING) {
            let _ = parameter.get(padding).zero_();
        }
    }
}
