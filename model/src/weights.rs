//! A decoder's parameters, layer by layer: views into the buckets that are trained, and into any that are frozen.

use anyhow::Result;
use stagger_common::Config;
use tch::{Device, Kind};

use crate::family::{self, Projection};
use crate::layers::Layer;
use crate::linear::{Adapter, Linear, Parameter};
use crate::ops::Products;
use crate::{Architecture, Buckets, Compute, Lora, Source};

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
        let base = Buckets::zeros(&architecture.buckets(), compute, 1);
        let Some(lora) = lora else { return Self::new(architecture, base, None, None) };
        Self::new(architecture, Buckets::zeros(&lora.layout(architecture), compute, 1), Some((lora, base)), None)
    }

    pub fn load(source: &Source, compute: Compute) -> Result<Self> {
        Ok(Self::new(&source.architecture, Buckets::load(source, compute, 1)?, None, None))
    }

    /// The gradients' buckets first hold the starting values, with all their stored digits, for an optimizer's
    /// master copy. Each bucket divides into `slices` equal parts.
    pub fn to_train(source: &Source, config: &Config, compute: Compute, slices: usize) -> Result<Self> {
        let (architecture, exactly) = (&source.architecture, Compute { kind: Kind::Float, ..compute });
        let lora = Lora::of(config);
        let layout = lora.map_or_else(|| architecture.buckets(), |lora| lora.layout(architecture));
        let (exact, frozen) = match lora {
            Some(lora) => (Buckets::zeros(&layout, exactly, slices), Some((lora, Buckets::load(source, compute, 1)?))),
            None => (Buckets::load_for(compute.kind, source, exactly, slices)?, None),
        };
        if lora.is_some() {
            Lora::initialize(&exact, config.seed);
        } else if config.sft.from_scratch {
            randomize(&exact, config.seed);
        }
        let trained = Buckets::zeros(&layout, compute, slices);
        trained.iter().zip(exact.iter()).for_each(|(bucket, exact)| bucket.shallow_clone().copy_(exact));
        Ok(Self::new(architecture, trained, frozen, Some(exact)))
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
        // The `part` of each of several modules that lie next to each other, as one.
        let parameter = |modules: &[String], part: &str| {
            let [first, last] = [modules.first()?, modules.last()?].map(|module| format!("{module}.{part}"));
            let value = trained.stacked(&first, &last).or_else(|| frozen.as_ref()?.1.stacked(&first, &last))?;
            Some(Parameter { value, gradient: gradients.as_ref().and_then(|all| all.stacked(&first, &last)) })
        };
        let weight = |module: &str| parameter(&[module.into()], "weight");
        let plain = |weight| Linear { weight, bias: None, adapters: Vec::new(), packed: None };
        let adapter = |module: &String| {
            let [down, up] = ["lora_A", "lora_B"].map(|half| weight(&format!("{module}.{half}")).map(plain));
            Some(Adapter { down: down?, up: up?, scale: frozen.as_ref()?.0.scale() })
        };
        const LISTED: &str = "the architecture lists every parameter";
        let linear = |projection: &Projection| {
            let modules: Vec<String> = projection.parts.iter().map(|(module, _)| module.clone()).collect();
            let (bias, adapters) = (parameter(&modules, "bias"), modules.iter().filter_map(adapter).collect());
            Linear { bias, adapters, ..plain(parameter(&modules, "weight").expect(LISTED)) }
        };
        let block = |index: usize| {
            let layers = family::block(architecture, index);
            layers.iter().map(|layer| Layer::new(layer, linear, |module| weight(module).expect(LISTED))).collect()
        };
        Self {
            embedding: weight("model.embed_tokens").expect(LISTED),
            blocks: (0..architecture.layers).map(block).collect(),
            norm: weight("model.norm").expect(LISTED),
            head: plain(["score", "lm_head", "model.embed_tokens"].into_iter().find_map(weight).expect(LISTED)),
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

/// The starting point of an untrained model, as transformers draws it.
fn randomize(buckets: &Buckets, seed: u64) {
    tch::manual_seed(seed as i64);
    for (name, parameter) in buckets.named() {
        let _ = match name {
            _ if name.ends_with("norm.weight") => parameter.shallow_clone().fill_(1.0),
            _ if name.ends_with(".bias") => parameter.shallow_clone().zero_(),
            _ => parameter.shallow_clone().normal_(0.0, 0.02),
        };
    }
}
