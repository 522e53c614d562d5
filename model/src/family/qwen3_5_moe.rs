//! Qwen3.5's mixture: Qwen3.5's attention and Qwen3's experts, beside one more that every token goes through.

use anyhow::Result;
use serde_json::json;

use super::block::{Block, Family};
use super::{qwen3_5, qwen3_moe};
use crate::architecture::spec::{Joining, KindSpec, LayerSpec, SharedExpertSpec};

pub const FAMILY: Family = Family {
    model_type: "qwen3_5_moe_text",
    class: "Qwen3_5MoeText",
    defaults: || {
        let mut keys = (qwen3_5::FAMILY.defaults)();
        let own = json!({
            "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8, "router_aux_loss_coef": 0.001,
            "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "intermediate_size": 512,
        });
        own.as_object().into_iter().flatten().for_each(|(key, value)| keys[key] = value.clone());
        keys
    },
    scales: qwen3_5::FAMILY.scales,
    block,
};

fn block(block: &Block) -> Result<Vec<LayerSpec>> {
    let mut experts = qwen3_moe::experts(block, true)?;
    experts.shared = Some(SharedExpertSpec {
        mlp: block.mlp_named("mlp.shared_expert", block.config.size("shared_expert_intermediate_size")?, false)?,
        joining: Joining::Gated(block.projection(&[("mlp.shared_expert_gate", 1)], block.model.hidden, false)),
    });
    Ok(block.usual(qwen3_5::attention(block)?, KindSpec::Experts(experts)))
}
