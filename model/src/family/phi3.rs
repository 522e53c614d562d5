//! Phi-3 and Phi-4: Llama with its projections stored joined, and LongRoPE over all or part of each head.

use anyhow::Result;
use serde_json::json;

use super::block::{Block, Family};
use crate::architecture::rope::Rope;
use crate::architecture::spec::{KindSpec, LayerSpec, Scales};

pub const FAMILY: Family = Family {
    model_type: "phi3",
    class: "Phi3",
    defaults: || {
        json!({
            "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
            "pad_token_id": 32000,
        })
    },
    scales: |_| Ok(Scales::NONE),
    block,
};

fn block(block: &Block) -> Result<Vec<LayerSpec>> {
    let (model, mut settings) = (block.model, Rope::settings(block.config)?);
    // Early releases had other names for it.
    if ["su", "yarn"].contains(&Rope::kind(&settings)?.as_str()) {
        settings.0.insert("rope_type".into(), "longrope".into());
    }
    let mut attention = block.attention_with(false, block.partial_rope(&settings, 1.0)?);
    attention.qkv = block.projection(&[("self_attn.qkv_proj", attention.qkv.shape()[0])], model.hidden, false);
    attention.heads.window = block.window(true)?;
    let mut mlp = block.mlp(false)?;
    mlp.gate_up = block.projection(&[("mlp.gate_up_proj", 2 * model.intermediate)], model.hidden, false);
    Ok(block.usual(KindSpec::Attention(attention), KindSpec::Mlp(mlp)))
}
