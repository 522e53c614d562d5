//! Llama, and the many models that share its layers.

use anyhow::Result;
use serde_json::json;

use super::block::{Block, Family};
use crate::architecture::spec::{KindSpec, LayerSpec, Scales};

pub const FAMILY: Family = Family {
    model_type: "llama",
    class: "Llama",
    defaults: || json!({"max_position_embeddings": 2048}),
    scales: |_| Ok(Scales::NONE),
    block,
};

fn block(block: &Block) -> Result<Vec<LayerSpec>> {
    let attention = block.attention(block.config.is_on("attention_bias")?)?;
    Ok(block.usual(KindSpec::Attention(attention), KindSpec::Mlp(block.mlp(block.config.is_on("mlp_bias")?)?)))
}
