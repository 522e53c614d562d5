//! A decoder's shape, read from `config.json` as transformers 4 or 5 writes it.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::buckets::Layout;
use crate::family;
use crate::ops::Heads;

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
}

#[derive(Deserialize)]
struct Family {
    model_type: String,
}

#[derive(Deserialize)]
struct Stored {
    architectures: Option<Vec<String>>,
    vocab_size: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u16,
    num_attention_heads: u16,
    num_key_value_heads: Option<u16>,
    head_dim: Option<u16>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f64>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    use_sliding_window: Option<bool>,
    quantization_config: Option<serde_json::Value>,
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    /// Transformers 5's home for both of the above.
    rope_parameters: Option<Rope>,
}

#[derive(Default, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

impl Architecture {
    pub fn from_json(json: &[u8]) -> Result<Self> {
        let family = serde_json::from_slice::<Family>(json)?.model_type;
        let (qwen2, qwen3) = (family == "qwen2", family == "qwen3");
        ensure!(
            family == "llama" || qwen2 || qwen3,
            "the architecture `{family}` is not supported; use a model of type llama, qwen2 or qwen3"
        );
        let stored: Stored = serde_json::from_slice(json)?;
        let activation = stored.hidden_act.as_deref().unwrap_or("silu");
        ensure!(activation == "silu", "the activation `{activation}` is not supported; use a model with silu");
        ensure!(stored.use_sliding_window != Some(true), "sliding-window attention is not supported");
        ensure!(stored.quantization_config.is_none(), "a quantized model cannot be trained; use its original weights");

        let (hidden, heads) = (i64::from(stored.hidden_size), i64::from(stored.num_attention_heads));
        let kv_heads = stored.num_key_value_heads.map_or(heads, i64::from);
        ensure!(
            heads > 0 && kv_heads > 0 && heads % kv_heads == 0,
            "{heads} attention heads cannot share {kv_heads} key-value heads"
        );
        let head_size = stored.head_dim.map_or(if qwen3 { 128 } else { hidden / heads }, i64::from);
        ensure!(head_size > 0 && head_size % 2 == 0, "the head size is {head_size}, and must be even");
        ensure!(hidden > 0 && stored.vocab_size > 0 && stored.intermediate_size > 0, "a layer's size is 0");
        let rope = stored.rope_scaling.or(stored.rope_parameters).unwrap_or_default();
        let attention_bias = stored.attention_bias == Some(true);
        Ok(Self {
            vocabulary: stored.vocab_size.into(),
            hidden,
            intermediate: stored.intermediate_size.into(),
            layers: stored.num_hidden_layers.into(),
            heads,
            kv_heads,
            head_size,
            context: stored.max_position_embeddings.unwrap_or(if family == "llama" { 2048 } else { 32768 }),
            norm_eps: stored.rms_norm_eps.unwrap_or(1e-6),
            tied: stored.tie_word_embeddings == Some(true),
            scorer: stored.architectures.iter().flatten().any(|class| class.ends_with(CLASSIFIER)),
            qkv_bias: qwen2 || attention_bias,
            out_bias: !qwen2 && attention_bias,
            mlp_bias: family == "llama" && stored.mlp_bias == Some(true),
            qk_norm: qwen3,
            frequencies: rope.frequencies(rope.rope_theta.or(stored.rope_theta).unwrap_or(1e4), head_size)?,
        })
    }

    /// The widths of a token's queries and of its keys, which is also that of its values.
    pub fn attention_widths(&self) -> (i64, i64) {
        (self.heads * self.head_size, self.kv_heads * self.head_size)
    }

    pub(crate) fn attention_heads(&self) -> Heads {
        Heads { queries: self.heads, keys: self.kv_heads, size: self.head_size }
    }

    /// The numbers that the KV cache holds for one token.
    pub fn cached_per_token(&self) -> usize {
        2 * self.layers * self.attention_widths().1 as usize
    }

    pub fn parameters(&self) -> u64 {
        self.buckets().iter().flatten().map(|(_, shape)| shape.iter().product::<i64>() as u64).sum()
    }

    /// Each parameter's name in transformers and its shape, in the order stored: a bucket for the embedding, one
    /// for each block, and one for the output. Parameters that are multiplied as one lie next to each other.
    pub(crate) fn buckets(&self) -> Layout {
        let Self { vocabulary, hidden, .. } = *self;
        let block = |index: usize| family::tensors(&family::block(self, index), hidden);
        let embedding = vec![("model.embed_tokens.weight".into(), vec![vocabulary, hidden])];
        let mut output = vec![("model.norm.weight".into(), vec![hidden])];
        if self.scorer {
            output.push(("score.weight".into(), vec![1, hidden]));
        } else if !self.tied {
            output.push(("lm_head.weight".into(), vec![vocabulary, hidden]));
        }
        [embedding].into_iter().chain((0..self.layers).map(block)).chain([output]).collect()
    }
}

impl Rope {
    fn frequencies(&self, theta: f64, head_size: i64) -> Result<Vec<f32>> {
        let given = |value: Option<f64>, name: &str| value.with_context(|| format!("the RoPE scaling lacks `{name}`"));
        let scale = |frequency: f64| -> Result<f64> {
            Ok(match self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default") {
                "default" => frequency,
                "linear" => frequency / given(self.factor, "factor")?,
                "llama3" => {
                    // Pairs that turn often within the original context keep their speed; slow ones are slowed.
                    let context = given(self.original_max_position_embeddings, "original_max_position_embeddings")?;
                    let low = given(self.low_freq_factor, "low_freq_factor")?;
                    let high = given(self.high_freq_factor, "high_freq_factor")?;
                    let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    frequency * (kept + (1.0 - kept) / given(self.factor, "factor")?)
                }
                other => bail!("the RoPE scaling `{other}` is not supported; use none, linear or llama3"),
            })
        };
        (0..head_size / 2).map(|pair| Ok(scale(theta.powf(-2.0 * pair as f64 / head_size as f64))? as f32)).collect()
    }
}
