//! Qwen3, which normalises each query and key head.

use anyhow::Result;
use serde_json::json;

use super::block::{Block, Family};
use crate::architecture::spec::{KindSpec, LayerSpec, Scales};

pub const FAMILY: Family = Family {
    model_type: "qwen3",
    class: "Qwen3",
    defaults: || json!({"max_position_embeddings": 32768, "head_dim": 128, "sliding_window": 4096, "max_window_layers": 28}),
    scales: |_| Ok(Scales::NONE),
    block,
};

fn block(block: &Block) -> Result<Vec<LayerSpec>> {
    let mut attention = block.attention(block.config.is_on("attention_bias")?)?;
    attention.qk_norms = block.qk_norms(true);
    attention.heads.window = super::qwen2::window(block)?;
    Ok(block.usual(KindSpec::Attention(attention), KindSpec::Mlp(block.mlp(false)?)))
}
