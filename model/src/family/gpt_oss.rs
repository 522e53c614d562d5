//! gpt-oss: attention with sinks, of which every other layer slides, and experts with biases and a clamped gate.

use anyhow::Result;
use serde_json::json;

use super::block::{Block, Family};
use crate::architecture::rope::Rope;
use crate::architecture::spec::{Activation, KindSpec, LayerSpec, Orientation, Scales, Stack};

pub const FAMILY: Family = Family {
    model_type: "gpt_oss",
    class: "GptOss",
    defaults: || {
        json!({
            "max_position_embeddings": 131_072, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
            "rope_theta": 150_000.0, "rms_norm_eps": 1e-5, "attention_bias": true, "num_local_experts": 128,
            "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7.0, "router_aux_loss_coef": 0.001,
        })
    },
    scales: |_| Ok(Scales::NONE),
    block,
};

fn block(block: &Block) -> Result<Vec<LayerSpec>> {
    let (model, config) = (block.model, block.config);
    let mut settings = Rope::settings(config)?;
    if config.section("rope_parameters")?.0.is_empty() && config.section("rope_scaling")?.0.is_empty() {
        let usual =
            json!({"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096});
        settings = settings.over(usual);
    }
    let rope = Rope::new(&settings, model.head_size, model.context)?;
    let mut attention = block.attention_with(config.is_on("attention_bias")?, rope);
    attention.heads.window = block.window(block.index.is_multiple_of(2))?;
    attention.sinks = Some(block.name("self_attn.sinks"));

    let count = block.expert_count("num_local_experts")?;
    let stack = |parameter: &str, outputs, inputs, is_interleaved| {
        let (name, shape) = (block.name(&format!("mlp.experts.{parameter}")), [count, outputs, inputs]);
        let (bias, stored) = (Some(format!("{name}_bias")), Orientation { is_transposed: true, is_interleaved });
        Stack { tensors: vec![(name.clone(), shape.into())], joined: name, shape, bias, stored }
    };
    let gate_up = stack("gate_up_proj", 2 * model.intermediate, model.hidden, true);
    let down = stack("down_proj", model.hidden, model.intermediate, false);
    let mut experts = block.experts("mlp.router", gate_up, down, true)?;
    experts.router.bias = true;
    experts.activation =
        Activation::Clamped { slope: config.need("swiglu_alpha")?, limit: config.need("swiglu_limit")? };
    Ok(block.usual(KindSpec::Attention(attention), KindSpec::Experts(experts)))
}
