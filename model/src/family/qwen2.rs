//! Qwen2 and Qwen2.5: Llama with a bias on the queries, keys and values.

use anyhow::Result;
use serde_json::json;

use super::block::{Block, Family};
use crate::architecture::spec::{KindSpec, LayerSpec, Scales};

pub const FAMILY: Family = Family {
    model_type: "qwen2",
    class: "Qwen2",
    defaults: || json!({"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}),
    scales: |_| Ok(Scales::NONE),
    block,
};

fn block(block: &Block) -> Result<Vec<LayerSpec>> {
    let mut attention = block.attention(true)?;
    attention.out.bias = false;
    attention.heads.window = window(block)?;
    Ok(block.usual(KindSpec::Attention(attention), KindSpec::Mlp(block.mlp(false)?)))
}

/// Where windows are turned on, the first layers still see everything.
pub fn window(block: &Block) -> Result<Option<i64>> {
    if !block.config.is_on("use_sliding_window")? {
        return Ok(None);
    }
    block.window(block.index >= block.config.need("max_window_layers")?)
}
