//! Gemma 3's text model. Most layers have a sliding window, and each has a norm on both sides.

use anyhow::{Result, ensure};
use serde_json::json;

use super::block::{Block, Family};
use crate::architecture::config_file::Keys;
use crate::architecture::spec::{KindSpec, LayerSpec, MlpSpec, Scales};

pub const FAMILY: Family = Family {
    model_type: "gemma3_text",
    class: "Gemma3Text",
    defaults: || {
        json!({
            "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072,
            "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
            "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
            "pad_token_id": 0,
        })
    },
    scales,
    block,
};

fn scales(config: &Keys) -> Result<Scales> {
    Ok(Scales { embedding: (config.size("hidden_size")? as f64).sqrt(), norm_offset: 1.0, ..Scales::NONE })
}

fn block(block: &Block) -> Result<Vec<LayerSpec>> {
    let config = block.config;
    let usually_slides = (block.index as i64 + 1) % config.size("sliding_window_pattern")? != 0;
    // The two types of layer turn at different speeds, and only full attention is scaled.
    let by_type = config.section("rope_parameters")?;
    ensure!(by_type.0.values().all(|value| value.is_object()), "`rope_parameters` must be given for each layer type");
    let mut settings = if block.is_of_type("sliding_attention", usually_slides)? {
        by_type.section("sliding_attention")?.over(json!({"rope_theta": config.0["rope_local_base_freq"]}))
    } else {
        let own = by_type.section("full_attention")?.over(json!({"rope_theta": config.0["rope_theta"]}));
        config.section("rope_scaling")?.over(own.0.into())
    };
    // transformers does not look for this key of YaRN's within a layer type.
    settings.0.remove("truncate");
    let mut attention = block.attention_with(config.is_on("attention_bias")?, block.partial_rope(&settings, 1.0)?);
    attention.qk_norms = block.qk_norms(true);
    attention.heads.scale = config.need::<f64>("query_pre_attn_scalar")?.sqrt().recip();
    attention.heads.window = block.window(usually_slides)?;
    let mlp = MlpSpec { activation: block.activation("hidden_activation")?, ..block.mlp(false)? };
    Ok(vec![
        block.between_norms("input_layernorm", KindSpec::Attention(attention), "post_attention_layernorm"),
        block.between_norms("pre_feedforward_layernorm", KindSpec::Mlp(mlp), "post_feedforward_layernorm"),
    ])
}
