//! OLMo 2, which normalises each layer's result and not its input, and a token's queries and keys as a whole.

use anyhow::Result;
use serde_json::json;

use super::block::{Block, Family};
use crate::architecture::spec::{KindSpec, LayerSpec, Scales};

pub const FAMILY: Family = Family {
    model_type: "olmo2",
    class: "Olmo2",
    defaults: || json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "pad_token_id": 1}),
    scales: |_| Ok(Scales::NONE),
    block,
};

fn block(block: &Block) -> Result<Vec<LayerSpec>> {
    let mut attention = block.attention(block.config.is_on("attention_bias")?)?;
    attention.qk_norms = block.qk_norms(false);
    let layer = |kind, norm| LayerSpec::new(None, kind, Some(block.name(norm)));
    Ok(vec![
        layer(KindSpec::Attention(attention), "post_attention_layernorm"),
        layer(KindSpec::Mlp(block.mlp(false)?), "post_feedforward_layernorm"),
    ])
}
