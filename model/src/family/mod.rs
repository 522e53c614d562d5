//! The families of models. Each is a short file that reads its config, and lists a block's layers.

mod block;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite_moe;
mod llama;
mod mistral;
mod olmo2;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod smollm3;

use anyhow::{Context, Result, ensure};
use block::{Block, Family};
use serde_json::{Value, json};

use crate::Architecture;
use crate::architecture::config_file::Keys;
use crate::architecture::spec::{KindSpec, LayerSpec};
use crate::architecture::tower::TowerSpec;
use crate::files::encoded;

const FAMILIES: [Family; 15] = [
    gemma3::FAMILY,
    gemma4::FAMILY,
    gemma4::UNIFIED,
    gpt_oss::FAMILY,
    granite_moe::FAMILY,
    llama::FAMILY,
    mistral::FAMILY,
    olmo2::FAMILY,
    phi3::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5_moe::FAMILY,
    qwen3_moe::FAMILY,
    smollm3::FAMILY,
];

/// Keys that would change the arithmetic. Each must be absent, null or empty, unless the family has a default for it.
const UNSUPPORTED: [&str; 5] = [
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "clip_qkv",
    "per_layer_config",
];

/// How the name of a sequence classifier's class ends in transformers.
pub(crate) const CLASSIFIER: &str = "ForSequenceClassification";

/// The text model's own keys, with those that hold for the whole checkpoint.
pub(crate) fn text_config(whole: &Keys) -> Result<Keys> {
    let mut text = if whole.0.contains_key("text_config") { whole.section("text_config")? } else { whole.clone() };
    for key in ["architectures", "tie_word_embeddings", "quantization_config", "eos_token_id"] {
        text.0.extend(whole.get::<Value>(key)?.map(|value| (key.to_owned(), value)));
    }
    Ok(text)
}

impl Architecture {
    /// Reads a `config.json` as transformers 4 or 5 writes it.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        let whole = Keys(serde_json::from_slice(json)?);
        let family = find(&whole.need::<String>("model_type")?)?;
        let config = text_config(&whole)?.over((family.defaults)());
        encoded::check_method(&config)?;
        ensure!(config.get("is_causal")? != Some(false), "`is_causal` is false, and only causal models are supported");
        for key in UNSUPPORTED.into_iter().filter(|key| (family.defaults)().get(key).is_none()) {
            let is_off = config.get::<Value>(key)?.is_none_or(|value| value == false || value == json!({}));
            ensure!(is_off, "the option `{key}` is not supported");
        }

        let hidden = config.size("hidden_size")?;
        let heads = config.size("num_attention_heads")?;
        let kv_heads = config.get::<u16>("num_key_value_heads")?.map_or(heads, i64::from);
        ensure!(
            kv_heads > 0 && heads % kv_heads == 0,
            "{heads} attention heads cannot share {kv_heads} key-value heads"
        );
        let head_size = config.get::<u16>("head_dim")?.map_or(hidden / heads, i64::from);
        ensure!(head_size > 0 && head_size % 2 == 0, "the head size is {head_size}, and must be even");
        let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
        let vocabulary = config.size("vocab_size")?;
        // A negative one counts from the end.
        let padding = config.0.get("pad_token_id").and_then(Value::as_i64);
        let mut model = Self {
            vocabulary,
            padding: padding.filter(|id| (-vocabulary..vocabulary).contains(id)).map(|id| id.rem_euclid(vocabulary)),
            hidden,
            intermediate: config.size("intermediate_size")?,
            layers: config.need::<u16>("num_hidden_layers")?.into(),
            heads,
            kv_heads,
            head_size,
            context: config.need("max_position_embeddings")?,
            norm_eps: config.get("rms_norm_eps")?.unwrap_or(1e-6),
            balancing: config.get("router_aux_loss_coef")?.unwrap_or_default(),
            tied: config.is_on("tie_word_embeddings")?,
            scorer: classes.iter().any(|class| class.ends_with(CLASSIFIER)),
            blocks: Vec::new(),
            block_inputs: None,
            // A tower that cannot be run keeps nobody from training on text.
            tower: TowerSpec::read(&whole, &config).ok(),
            scales: (family.scales)(&config)?,
            class: family.class,
            is_nested: whole.0.contains_key("text_config"),
            cuts: None,
        };
        let block = |index| (family.block)(&Block { model: &model, config: &config, index });
        model.blocks = (0..model.layers).map(block).collect::<Result<_>>()?;
        model.block_inputs = gemma4::block_inputs(&model);
        let head_sizes = model.specs().filter_map(LayerSpec::attention).map(|spec| spec.heads.size);
        model.head_size = head_sizes.fold(head_size, i64::max);
        model.context = model.ropes().iter().map(|rope| rope.context).fold(model.context, usize::max);
        for layer in model.blocks.iter_mut().flatten() {
            if let KindSpec::Attention(attention) = &mut layer.kind {
                // Some configs turn a window off by making it longer than any sequence.
                attention.heads.window.take_if(|window| *window as usize >= model.context);
            }
        }
        Ok(model)
    }

    /// How the text model's modules begin, in each class as which transformers may load the checkpoint.
    pub(crate) fn prefixes(&self) -> &'static [&'static str] {
        match self.is_nested {
            false => &["model."],
            // `AutoModelForCausalLM` leaves these families' towers out.
            true if [qwen3_5::FAMILY.class, qwen3_5_moe::FAMILY.class].contains(&self.class) => {
                &["model.", "model.language_model."]
            }
            true => &["model.language_model."],
        }
    }
}

/// The type of a model with a vision tower is that of its text model, less `_text`.
fn find(model_type: &str) -> Result<Family> {
    let bare = |name: &'static str| name.trim_end_matches("_text");
    let known = FAMILIES.map(|family| bare(family.model_type)).join(", ");
    let found = FAMILIES.into_iter().find(|family| [family.model_type, bare(family.model_type)].contains(&model_type));
    found.with_context(|| format!("the architecture `{model_type}` is not supported; use a model of type {known}"))
}
