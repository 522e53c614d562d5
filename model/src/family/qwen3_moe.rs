//! Qwen3's mixture of experts.

use anyhow::Result;
use serde_json::json;

use super::block::{Block, Family};
use crate::architecture::spec::{ExpertsSpec, KindSpec, LayerSpec, Scales, Stack};

pub const FAMILY: Family = Family {
    model_type: "qwen3_moe",
    class: "Qwen3Moe",
    defaults: || {
        json!({
            "max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096, "decoder_sparse_step": 1,
            "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "router_aux_loss_coef": 0.001,
        })
    },
    scales: |_| Ok(Scales::NONE),
    block,
};

fn block(block: &Block) -> Result<Vec<LayerSpec>> {
    let config = block.config;
    let mut attention = block.attention(config.is_on("attention_bias")?)?;
    attention.qk_norms = block.qk_norms(true);
    attention.heads.window = block.window(config.is_on("use_sliding_window")?)?;
    let is_dense = config.get::<Vec<usize>>("mlp_only_layers")?.is_some_and(|dense| dense.contains(&block.index))
        || (block.index as i64 + 1) % config.size("decoder_sparse_step")? != 0;
    let second = if is_dense {
        KindSpec::Mlp(block.mlp(false)?)
    } else {
        KindSpec::Experts(experts(block, config.is_on("norm_topk_prob")?)?)
    };
    Ok(block.usual(KindSpec::Attention(attention), second))
}

pub fn experts(block: &Block, is_normalized: bool) -> Result<ExpertsSpec> {
    // Transformers 5 writes the first name, and 4 the second.
    let count = block.expert_count(if block.config.0.contains_key("num_local_experts") {
        "num_local_experts"
    } else {
        "num_experts"
    })?;
    let (hidden, inner) = (block.model.hidden, block.config.size("moe_intermediate_size")?);
    let stack = |modules: &[&str], joined: &str, outputs: i64, inputs: i64| {
        let names = (0..count)
            .flat_map(|expert| modules.iter().map(move |module| format!("mlp.experts.{expert}.{module}.weight")));
        let tensors = names.map(|name| (block.name(&name), vec![outputs, inputs])).collect();
        let joined = block.name(&format!("mlp.experts.{joined}"));
        Stack::plain(joined, tensors, [count, modules.len() as i64 * outputs, inputs])
    };
    let gate_up = stack(&["gate_proj", "up_proj"], "gate_up_proj", inner, hidden);
    let down = stack(&["down_proj"], "down_proj", hidden, inner);
    block.experts("mlp.gate", gate_up, down, is_normalized)
}
