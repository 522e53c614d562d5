//! The families of models. Each is a short file that reads its config, and lists a block's layers.

mod block;
mod gemma3;
mod granite_moe;
mod llama;
mod mistral;
mod olmo2;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod smollm3;

use anyhow::{Context, Result};
pub use block::Block;
use serde_json::Value;

use crate::architecture::config_file::Keys;
use crate::architecture::spec::LayerSpec;

const FAMILIES: [Family; 11] = [
    gemma3::FAMILY,
    granite_moe::FAMILY,
    llama::FAMILY,
    mistral::FAMILY,
    olmo2::FAMILY,
    phi3::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_5::FAMILY,
    qwen3_moe::FAMILY,
    smollm3::FAMILY,
];

pub struct Family {
    pub model_type: &'static str,
    /// How the name of its classifier starts in transformers.
    pub class: &'static str,
    /// What transformers takes for the keys that a config leaves out.
    pub defaults: fn() -> Value,
    pub scales: fn(&Keys) -> Result<Scales>,
    pub block: fn(&Block) -> Result<Vec<LayerSpec>>,
}

/// The constant factors that some families put around their layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scales {
    pub embedding: f64,
    /// Of each layer's result.
    pub residual: f64,
    pub logits: f64,
    /// Added to the weights of each norm, which are then stored around 0.
    pub norm_offset: f64,
}

impl Scales {
    pub const NONE: Self = Self { embedding: 1.0, residual: 1.0, logits: 1.0, norm_offset: 0.0 };
}

/// The type of a model with a vision tower is that of its text model, less `_text`.
pub fn find(model_type: &str) -> Result<Family> {
    let bare = |name: &'static str| name.trim_end_matches("_text");
    let known = FAMILIES.map(|family| bare(family.model_type)).join(", ");
    let found = FAMILIES.into_iter().find(|family| [family.model_type, bare(family.model_type)].contains(&model_type));
    found.with_context(|| format!("the architecture `{model_type}` is not supported; use a model of type {known}"))
}
