//! Granite's mixture of experts, which has a constant factor at four places.

use anyhow::Result;
use serde_json::json;

use super::block::{Block, Family};
use crate::architecture::config_file::Keys;
use crate::architecture::spec::{KindSpec, LayerSpec, Scales, Stack};

pub const FAMILY: Family = Family {
    model_type: "granitemoe",
    class: "GraniteMoe",
    defaults: || {
        json!({
            "max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001,
            "embedding_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1, "attention_multiplier": 1,
        })
    },
    scales,
    block,
};

fn scales(config: &Keys) -> Result<Scales> {
    Ok(Scales {
        embedding: config.need("embedding_multiplier")?,
        residual: config.need("residual_multiplier")?,
        logits: config.need::<f64>("logits_scaling")?.recip(),
        ..Scales::NONE
    })
}

fn block(block: &Block) -> Result<Vec<LayerSpec>> {
    let (model, config) = (block.model, block.config);
    let mut attention = block.attention(config.is_on("attention_bias")?)?;
    attention.heads.scale = config.need("attention_multiplier")?;
    let count = block.expert_count("num_local_experts")?;
    let stack = |module: &str, joined: &str, outputs, inputs| {
        let shape = [count, outputs, inputs];
        let tensors = vec![(block.name(&format!("block_sparse_moe.{module}.weight")), shape.into())];
        Stack::plain(block.name(&format!("block_sparse_moe.experts.{joined}")), tensors, shape)
    };
    let gate_up = stack("input_linear", "gate_up_proj", 2 * model.intermediate, model.hidden);
    let down = stack("output_linear", "down_proj", model.hidden, model.intermediate);
    let experts = block.experts("block_sparse_moe.router.layer", gate_up, down, true)?;
    Ok(block.usual(KindSpec::Attention(attention), KindSpec::Experts(experts)))
}
