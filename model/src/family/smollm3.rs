//! SmolLM3: Llama, with no positions in every few layers.

use anyhow::{Context, Result};
use serde_json::json;

use super::block::{Block, Family};
use crate::architecture::rope::Rope;
use crate::architecture::spec::{KindSpec, LayerSpec, Scales};

pub const FAMILY: Family = Family {
    model_type: "smollm3",
    class: "SmolLM3",
    defaults: || {
        json!({
            "max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true,
            "no_rope_layer_interval": 4, "pad_token_id": 128_004,
        })
    },
    scales: |_| Ok(Scales::NONE),
    block,
};

fn block(block: &Block) -> Result<Vec<LayerSpec>> {
    let (config, mut attention) = (block.config, block.attention(block.config.is_on("attention_bias")?)?);
    // Despite its name, this list has a 1 for each layer that has positions.
    let has_positions = match config.get::<Vec<u8>>("no_rope_layers")? {
        Some(list) => *list.get(block.index).context("`no_rope_layers` is shorter than the model")? != 0,
        None => (block.index as i64 + 1) % config.size("no_rope_layer_interval")? != 0,
    };
    if !has_positions {
        attention.rope = Rope::none(block.model.head_size);
    }
    attention.heads.window = block.window(config.is_on("use_sliding_window")? && !has_positions)?;
    Ok(block.usual(KindSpec::Attention(attention), KindSpec::Mlp(block.mlp(config.is_on("mlp_bias")?)?)))
}
