//! Gemma 4's text models. Full attention has wider heads than the sliding layers. The small models have a second embedding
//! with a part for each block, and their later blocks borrow keys and values. One has experts beside each MLP.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::block::{Block, Family};
use crate::Architecture;
use crate::architecture::config_file::Keys;
use crate::architecture::rope::Rope;
use crate::architecture::spec::{
    AttentionSpec, BlockInputSpec, BlockInputsSpec, BranchNorms, Heads, Joining, KeySource, KindSpec, LayerSpec,
    MlpSpec, Projection, Scales, SharedExpertSpec, Stack,
};

pub const FAMILY: Family = Family {
    model_type: "gemma4_text",
    class: "Gemma4Text",
    defaults: || {
        json!({
            "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
            "max_position_embeddings": 131_072, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
            "sliding_window": 512, "pad_token_id": 0, "vocab_size_per_layer_input": 262_144,
            "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 0, "top_k_experts": null,
            "final_logit_softcapping": null, "use_bidirectional_attention": null, "per_layer_config": null,
        })
    },
    scales,
    block,
};

/// The same text model, in a checkpoint that takes images and sound with no towers.
pub const UNIFIED: Family = Family {
    model_type: "gemma4_unified_text",
    class: "Gemma4UnifiedText",
    defaults: || {
        let own = json!({"max_position_embeddings": 262_144, "sliding_window": 1024, "hidden_size_per_layer_input": 0});
        Keys::default().over(own).over((FAMILY.defaults)()).0.into()
    },
    ..FAMILY
};

fn scales(config: &Keys) -> Result<Scales> {
    let bidirectional: Option<String> = config.get("use_bidirectional_attention")?;
    ensure!(
        bidirectional.is_none_or(|tokens| tokens == "vision"),
        "`use_bidirectional_attention` holds for text, and only causal models are supported"
    );
    let embedding = (config.size("hidden_size")? as f64).sqrt();
    Ok(Scales { embedding, logit_cap: config.get("final_logit_softcapping")?, ..Scales::NONE })
}

fn block(block: &Block) -> Result<Vec<LayerSpec>> {
    let (config, hidden) = (block.config, block.model.hidden);
    let attention = attention(block)?;
    let is_wide = config.is_on("use_double_wide_mlp")? && matches!(attention.keys, KeySource::Borrowed(_));
    let activation = block.activation("hidden_activation")?;
    let inner = block.model.intermediate * if is_wide { 2 } else { 1 };
    let mlp = MlpSpec { activation, ..block.mlp_named("mlp", inner, false)? };
    let mut layers = vec![
        block.between_norms("input_layernorm", KindSpec::Attention(attention), "post_attention_layernorm"),
        match config.is_on("enable_moe_block")? {
            true => LayerSpec::new(None, beside_experts(block, mlp)?, Some(block.name("post_feedforward_layernorm"))),
            false => block.between_norms("pre_feedforward_layernorm", KindSpec::Mlp(mlp), "post_feedforward_layernorm"),
        },
    ];
    if let Some(width @ 1..) = config.get::<i64>("hidden_size_per_layer_input")? {
        ensure!(
            config.size("vocab_size_per_layer_input")? == block.model.vocabulary,
            "`vocab_size_per_layer_input` must equal `vocab_size`"
        );
        let kind = KindSpec::BlockInput(BlockInputSpec {
            block: block.index as i64,
            gate: block.projection(&[("per_layer_input_gate", width)], hidden, false),
            out: block.projection(&[("per_layer_projection", hidden)], width, false),
            activation,
        });
        layers.push(LayerSpec::new(None, kind, Some(block.name("post_per_layer_input_norm"))));
    }
    layers.last_mut().expect("a block has layers").stream_factor = Some(block.name("layer_scalar"));
    Ok(layers)
}

/// The last layer never does, whatever the config says.
fn slides(block: &Block, index: usize) -> Result<bool> {
    let listed = Block { index, ..*block }.is_of_type("sliding_attention", !(index + 1).is_multiple_of(6))?;
    Ok(listed && index + 1 < block.model.layers)
}

fn attention(block: &Block) -> Result<AttentionSpec> {
    let (config, is_sliding) = (block.config, slides(block, block.index)?);
    let window = is_sliding.then(|| config.size("sliding_window")).transpose()?;
    let heads = Heads { scale: 1.0, window, ..heads(block, block.index)? };
    let by_type = config.section("rope_parameters")?.over(json!({
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    }));
    let settings = by_type.section(if is_sliding { "sliding_attention" } else { "full_attention" })?;
    let rope = Rope::new(&settings, heads.size, block.model.context)?;
    let mut attention = block.attention_of(heads, config.is_on("attention_bias")?, rope);
    attention.qk_norms = block.qk_norms(true);

    // Those that borrow take the keys and values of the last earlier block of their own type.
    let first_borrower = block.model.layers.saturating_sub(config.get("num_kv_shared_layers")?.unwrap_or(0));
    let lender = (0..first_borrower).rfind(|index| slides(block, *index).is_ok_and(|other| other == is_sliding));
    if block.index >= first_borrower {
        let lender = lender.context("`num_kv_shared_layers` leaves a type of layer with none to share from")?;
        let theirs = self::heads(block, lender)?;
        ensure!((theirs.keys, theirs.size) == (heads.keys, heads.size), "layers that share keys have other heads");
        attention.keys = KeySource::Borrowed(lender);
        attention.qkv.parts.truncate(1);
        attention.qk_norms.iter_mut().for_each(|norms| norms.keys = None);
        return Ok(attention);
    }
    attention.normalizes_values = true;
    attention.lends_as = lender.filter(|lender| *lender == block.index && first_borrower < block.model.layers);
    if config.is_on("attention_k_eq_v")? && !is_sliding {
        attention.keys = KeySource::KeysAsValues;
        attention.qkv.parts.truncate(2);
    }
    Ok(attention)
}

/// Released configs have two keys for all layers of full attention, and transformers saves an entry for each.
fn heads(block: &Block, index: usize) -> Result<Heads> {
    let (config, usual) = (block.config, block.model.attention_heads());
    let own = match config.get::<BTreeMap<String, Map<String, Value>>>("per_layer_config")? {
        Some(all) => Keys(all.into_iter().find(|(key, _)| key.parse() == Ok(index)).unwrap_or_default().1),
        None if slides(block, index)? => Keys::default(),
        None => {
            let has_own_keys = config.is_on("attention_k_eq_v")?;
            let keys = config.get::<u16>("num_global_key_value_heads")?.filter(|_| has_own_keys);
            Keys::default().over(json!({"head_dim": config.size("global_head_dim")?, "num_key_value_heads": keys}))
        }
    };
    let other = own.0.keys().find(|key| !["head_dim", "num_key_value_heads"].contains(&key.as_str()));
    ensure!(other.is_none(), "`per_layer_config` has `{}`, and only the heads may differ", other.map_or("", |key| key));
    let keys = own.get::<u16>("num_key_value_heads")?.map_or(usual.keys, i64::from);
    ensure!(
        keys > 0 && usual.queries % keys == 0,
        "{} attention heads cannot share {keys} key-value heads",
        usual.queries
    );
    Ok(Heads { keys, size: own.get::<u16>("head_dim")?.map_or(usual.size, i64::from), ..usual })
}

fn beside_experts(block: &Block, mlp: MlpSpec) -> Result<KindSpec> {
    let (hidden, inner) = (block.model.hidden, block.config.size("moe_intermediate_size")?);
    let count = block.expert_count("num_experts")?;
    let stack = |parameter: &str, shape: [i64; 3]| {
        Stack::plain(block.name(parameter), vec![(block.name(parameter), shape.into())], shape)
    };
    let gate_up = stack("experts.gate_up_proj", [count, 2 * inner, hidden]);
    let down = stack("experts.down_proj", [count, hidden, inner]);
    let mut experts = block.experts("router.proj", gate_up, down, true)?;
    let norms = BranchNorms {
        before_mlp: block.name("pre_feedforward_layernorm.weight"),
        after_mlp: block.name("post_feedforward_layernorm_1.weight"),
        before_router: block.name("router.scale"),
        before_experts: block.name("pre_feedforward_layernorm_2.weight"),
        after_experts: block.name("post_feedforward_layernorm_2.weight"),
    };
    experts.activation = mlp.activation;
    experts.factors = Some(block.name("router.per_expert_scale"));
    experts.shared = Some(SharedExpertSpec { mlp, joining: Joining::Normed(norms) });
    Ok(KindSpec::Experts(experts))
}

/// The second embedding, if the blocks of the `model` read one.
pub fn block_inputs(model: &Architecture) -> Option<BlockInputsSpec> {
    let width_of =
        |layer: &LayerSpec| if let KindSpec::BlockInput(spec) = &layer.kind { Some(spec.out.inputs) } else { None };
    let width = model.specs().find_map(width_of)?;
    let parts = vec![("model.per_layer_model_projection".into(), model.layers as i64 * width)];
    Some(BlockInputsSpec {
        table: "model.embed_tokens_per_layer".into(),
        projection: Projection { parts, inputs: model.hidden, bias: false },
        norm: "model.per_layer_projection_norm".into(),
        width,
    })
}
