//! A decoder's shape, read from `config.json` as transformers 4 or 5 writes it.

pub mod config_file;
pub mod rope;
pub mod spec;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::architecture::config_file::Keys;
use crate::architecture::rope::Rope;
use crate::architecture::spec::{DeltaShape, KindSpec, LayerSpec};
use crate::family::{self, Block, Scales};
use crate::ops::Heads;
use crate::weights::buckets::Layout;

/// Keys that would change the arithmetic, in ways that no layer here has. Each must be absent, null or empty.
const UNSUPPORTED: [&str; 5] = [
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "clip_qkv",
    "per_layer_config",
];

/// How the name of a sequence classifier's class ends in transformers.
pub(crate) const CLASSIFIER: &str = "ForSequenceClassification";

#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    pub vocabulary: i64,
    pub hidden: i64,
    pub intermediate: i64,
    pub layers: usize,
    pub heads: i64,
    pub kv_heads: i64,
    pub head_size: i64,
    /// The most tokens in a prompt and its completion together.
    pub context: usize,
    pub norm_eps: f64,
    /// The output layer shares the embedding's weights.
    pub tied: bool,
    /// The output is one number, as for a critic or a reward model, instead of logits.
    pub scorer: bool,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub mlp_bias: bool,
    /// Each query and key head is normalised before it is rotated.
    pub qk_norm: bool,
    /// Radians a position, for each pair of a head's values.
    pub frequencies: Vec<f32>,
    #[doc(hidden)]
    pub design: Design,
}

/// All that the passes go by. The fields beside it only sum it up.
#[derive(Clone, Debug, PartialEq)]
pub struct Design {
    pub(crate) blocks: Vec<Vec<LayerSpec>>,
    pub(crate) scales: Scales,
    pub(crate) class: &'static str,
    /// The checkpoint has other towers too, and its config keeps this model's under `text_config`.
    pub(crate) is_nested: bool,
}

/// The text model's own keys, with those that hold for the whole checkpoint.
pub(crate) fn text_config(whole: &Keys) -> Result<Keys> {
    let mut text = if whole.0.contains_key("text_config") { whole.section("text_config")? } else { whole.clone() };
    for key in ["architectures", "tie_word_embeddings", "quantization_config", "eos_token_id", "pad_token_id"] {
        text.0.extend(whole.get::<Value>(key)?.map(|value| (key.to_owned(), value)));
    }
    Ok(text)
}

impl Architecture {
    pub fn from_json(json: &[u8]) -> Result<Self> {
        let whole = Keys(serde_json::from_slice(json)?);
        let family = family::find(&whole.need::<String>("model_type")?)?;
        let config = text_config(&whole)?.over((family.defaults)());
        ensure!(
            config.get::<Value>("quantization_config")?.is_none(),
            "a quantized model cannot be trained; use its original weights"
        );
        ensure!(config.get("is_causal")? != Some(false), "`is_causal` is false, and only causal models are supported");
        for key in UNSUPPORTED {
            let is_off = config.get::<Value>(key)?.is_none_or(|value| value == false || value == json!({}));
            ensure!(is_off, "the option `{key}` is not supported");
        }

        let (hidden, heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
        let kv_heads = config.get::<u16>("num_key_value_heads")?.map_or(heads, i64::from);
        ensure!(
            kv_heads > 0 && heads % kv_heads == 0,
            "{heads} attention heads cannot share {kv_heads} key-value heads"
        );
        let head_size = config.get::<u16>("head_dim")?.map_or(hidden / heads, i64::from);
        ensure!(head_size > 0 && head_size % 2 == 0, "the head size is {head_size}, and must be even");
        let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
        let is_nested = whole.0.contains_key("text_config");
        let mut model = Self {
            vocabulary: config.size("vocab_size")?,
            hidden,
            intermediate: config.size("intermediate_size")?,
            layers: config.need::<u16>("num_hidden_layers")?.into(),
            heads,
            kv_heads,
            head_size,
            context: config.need("max_position_embeddings")?,
            norm_eps: config.get("rms_norm_eps")?.unwrap_or(1e-6),
            tied: config.is_on("tie_word_embeddings")?,
            scorer: classes.iter().any(|class| class.ends_with(CLASSIFIER)),
            qkv_bias: false,
            out_bias: false,
            mlp_bias: false,
            qk_norm: false,
            frequencies: Vec::new(),
            design: Design { blocks: Vec::new(), scales: (family.scales)(&config)?, class: family.class, is_nested },
        };
        let block = |index| (family.block)(&Block { model: &model, config: &config, index });
        model.design.blocks = (0..model.layers).map(block).collect::<Result<_>>()?;
        model.sum_up();
        Ok(model)
    }

    fn sum_up(&mut self) {
        let first = self.specs().find_map(LayerSpec::attention).cloned();
        if let Some(attention) = first {
            self.qkv_bias = attention.qkv.bias;
            self.out_bias = attention.out.bias;
            self.qk_norm = attention.qk_norms.is_some_and(|norms| norms.by_head);
            self.frequencies = attention.rope.frequencies;
        }
        let mlp_bias = self.specs().any(|layer| matches!(&layer.kind, KindSpec::Mlp(mlp) if mlp.down.bias));
        self.mlp_bias = mlp_bias;
        self.context = self.ropes().iter().map(|rope| rope.context).fold(self.context, usize::max);
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = &Vec<LayerSpec>> {
        self.design.blocks.iter().take(self.layers)
    }

    /// Every layer of every block.
    pub(crate) fn specs(&self) -> impl Iterator<Item = &LayerSpec> {
        self.blocks().flatten()
    }

    /// Each distinct way in which layers turn their heads.
    pub(crate) fn ropes(&self) -> Vec<&Rope> {
        let mut ropes = Vec::new();
        for attention in self.specs().filter_map(LayerSpec::attention) {
            if !ropes.contains(&&attention.rope) {
                ropes.push(&attention.rope);
            }
        }
        ropes
    }

    /// That of every layer of linear attention, if there are any.
    pub(crate) fn delta_shape(&self) -> Option<DeltaShape> {
        self.specs().find_map(LayerSpec::linear_attention).map(|spec| spec.shape)
    }

    /// Under LongRoPE, the longest sequence that takes its short factors.
    #[doc(hidden)]
    pub fn short_context(&self) -> Option<usize> {
        self.ropes().iter().find_map(|rope| Some(rope.long.as_ref()?.0))
    }

    /// How many experts a token goes through, in all layers together.
    #[doc(hidden)]
    pub fn experts_per_token(&self) -> usize {
        self.specs().filter_map(LayerSpec::experts).map(|experts| experts.active as usize).sum()
    }

    /// How many layers have experts, if any do, and how many each has.
    #[doc(hidden)]
    pub fn expert_counts(&self) -> Option<(i64, i64)> {
        let layers = || self.specs().filter_map(LayerSpec::experts);
        layers().next().map(|first| (layers().count() as i64, first.down.shape[0]))
    }

    /// The widths of a token's queries and of its keys, which is also that of its values.
    pub fn attention_widths(&self) -> (i64, i64) {
        (self.heads * self.head_size, self.kv_heads * self.head_size)
    }

    /// With the usual scale, and no window.
    pub(crate) fn attention_heads(&self) -> Heads {
        let scale = (self.head_size as f64).sqrt().recip();
        Heads { queries: self.heads, keys: self.kv_heads, size: self.head_size, scale, window: None }
    }

    /// The numbers that the KV cache holds for one token, while it is within every window.
    pub fn cached_per_token(&self) -> usize {
        2 * self.specs().filter_map(LayerSpec::attention).count() * self.attention_widths().1 as usize
    }

    pub fn parameters(&self) -> u64 {
        self.buckets().iter().flatten().map(|(_, shape)| shape.iter().product::<i64>() as u64).sum()
    }

    /// The parameters that a learner with sharded weights has room for at once, besides its own slices.
    #[doc(hidden)]
    pub fn gathered_parameters(&self) -> u64 {
        let layout = self.buckets();
        let lengths = crate::weights::buckets::lengths(&layout, 1).map(|(len, _)| len);
        crate::weights::shards::slot_lengths(&crate::weights::shards::slots(self), lengths).iter().sum::<i64>() as u64
    }

    /// Each parameter's name in transformers and its shape, in the order stored: a bucket for the embedding, one
    /// for each block, and one for the output. Parameters that are multiplied as one lie next to each other.
    pub(crate) fn buckets(&self) -> Layout {
        let Self { vocabulary, hidden, .. } = *self;
        let blocks = self.blocks().map(|block| spec::tensors(block, hidden));
        let embedding = vec![("model.embed_tokens.weight".into(), vec![vocabulary, hidden])];
        let mut output = vec![("model.norm.weight".into(), vec![hidden])];
        if self.scorer {
            output.push(("score.weight".into(), vec![1, hidden]));
        } else if !self.tied {
            output.push(("lm_head.weight".into(), vec![vocabulary, hidden]));
        }
        [embedding].into_iter().chain(blocks).chain([output]).collect()
    }
}
