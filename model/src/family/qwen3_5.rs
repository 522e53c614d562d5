//! Qwen3.5's text model. Most layers have linear attention, and the rest gate the result of full attention.

use anyhow::{Result, ensure};
use serde_json::json;

use super::block::{Block, Family};
use crate::architecture::rope::Rope;
use crate::architecture::spec::{Activation, DeltaShape, KindSpec, LayerSpec, LinearAttentionSpec, Scales};

pub const FAMILY: Family = Family {
    model_type: "qwen3_5_text",
    class: "Qwen3_5Text",
    defaults: || {
        json!({
            "max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256, "full_attention_interval": 4,
            "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
            "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        })
    },
    scales: |_| Ok(Scales { norm_offset: 1.0, ..Scales::NONE }),
    block,
};

fn block(block: &Block) -> Result<Vec<LayerSpec>> {
    Ok(block.usual(attention(block)?, KindSpec::Mlp(block.mlp(false)?)))
}

pub fn attention(block: &Block) -> Result<KindSpec> {
    let usually_linear = (block.index as i64 + 1) % block.config.size("full_attention_interval")? != 0;
    if block.is_of_type("linear_attention", usually_linear)? { linear(block) } else { full(block) }
}

fn full(block: &Block) -> Result<KindSpec> {
    ensure!(block.config.get("attn_output_gate")? != Some(false), "`attn_output_gate` cannot be turned off");
    let rope = block.partial_rope(&Rope::settings(block.config)?, 0.25)?;
    let mut attention = block.attention_with(block.config.is_on("attention_bias")?, rope);
    attention.qk_norms = block.qk_norms(true);
    attention.is_gated = true;
    attention.qkv.parts[0].1 *= 2;
    Ok(KindSpec::Attention(attention))
}

fn linear(block: &Block) -> Result<KindSpec> {
    let (config, hidden) = (block.config, block.model.hidden);
    ensure!(block.activation("hidden_act")? == Activation::Silu, "linear attention supports only the activation silu");
    let shape = DeltaShape {
        key_heads: config.size("linear_num_key_heads")?,
        value_heads: config.size("linear_num_value_heads")?,
        key_size: config.size("linear_key_head_dim")?,
        value_size: config.size("linear_value_head_dim")?,
        taps: config.size("linear_conv_kernel_dim")?,
    };
    let DeltaShape { key_heads, value_heads, .. } = shape;
    ensure!(value_heads % key_heads == 0, "{value_heads} value heads cannot share {key_heads} key heads");
    ensure!(shape.taps > 1, "`linear_conv_kernel_dim` is 1, and a convolution must span at least 2 tokens");
    let inputs = [
        ("linear_attn.in_proj_qkv", shape.convolved_width()),
        ("linear_attn.in_proj_z", shape.value_width()),
        ("linear_attn.in_proj_b", value_heads),
        ("linear_attn.in_proj_a", value_heads),
    ];
    let vectors = [
        ("linear_attn.conv1d.weight", vec![shape.convolved_width(), 1, shape.taps]),
        ("linear_attn.A_log", vec![value_heads]),
        ("linear_attn.dt_bias", vec![value_heads]),
        ("linear_attn.norm.weight", vec![shape.value_size]),
    ];
    Ok(KindSpec::LinearAttention(LinearAttentionSpec {
        shape,
        inputs: block.projection(&inputs, hidden, false),
        out: block.projection(&[("linear_attn.out_proj", hidden)], shape.value_width(), false),
        vectors: vectors.map(|(name, shape)| (block.name(name), shape)),
    }))
}
