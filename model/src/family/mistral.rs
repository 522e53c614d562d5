//! Mistral: Llama, with a sliding window where its config has one.

use anyhow::Result;
use serde_json::json;

use super::block::{Block, Family};
use crate::architecture::spec::{KindSpec, LayerSpec, Scales};

pub const FAMILY: Family = Family {
    model_type: "mistral",
    class: "Mistral",
    defaults: || json!({"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}),
    scales: |_| Ok(Scales::NONE),
    block,
};

fn block(block: &Block) -> Result<Vec<LayerSpec>> {
    let mut attention = block.attention(false)?;
    attention.heads.window = block.window(true)?;
    Ok(block.usual(KindSpec::Attention(attention), KindSpec::Mlp(block.mlp(false)?)))
}
