//! The parts from which a family's file puts a block together. They have Llama's names, as most families do.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use crate::Architecture;
use crate::architecture::config_file::Keys;
use crate::architecture::rope::Rope;
use crate::architecture::spec::{
    Activation, AttentionSpec, ExpertsSpec, Heads, KeySource, KindSpec, LayerSpec, MlpSpec, Projection, QkNorms,
    Scales, Stack,
};

/// A sampler records each expert in a byte.
const MOST_EXPERTS: i64 = 256;

pub struct Family {
    pub model_type: &'static str,
    /// How the name of its classifier starts in transformers.
    pub class: &'static str,
    /// What transformers takes for the keys that a config leaves out.
    pub defaults: fn() -> Value,
    pub scales: fn(&Keys) -> Result<Scales>,
    pub block: fn(&Block) -> Result<Vec<LayerSpec>>,
}

pub struct Block<'a> {
    /// Its widths are known by now.
    pub model: &'a Architecture,
    pub config: &'a Keys,
    pub index: usize,
}

impl Block<'_> {
    pub fn name(&self, module: &str) -> String {
        format!("model.layers.{}.{module}", self.index)
    }

    pub fn projection(&self, parts: &[(&str, i64)], inputs: i64, bias: bool) -> Projection {
        Projection {
            parts: parts.iter().map(|(module, outputs)| (self.name(module), *outputs)).collect(),
            inputs,
            bias,
        }
    }

    /// Two layers, each with a norm before it.
    pub fn usual(&self, first: KindSpec, second: KindSpec) -> Vec<LayerSpec> {
        let layer = |norm, kind| LayerSpec::new(Some(self.name(norm)), kind, None);
        vec![layer("input_layernorm", first), layer("post_attention_layernorm", second)]
    }

    /// A layer with a norm on both sides.
    pub fn between_norms(&self, before: &str, kind: KindSpec, after: &str) -> LayerSpec {
        LayerSpec::new(Some(self.name(before)), kind, Some(self.name(after)))
    }

    /// Full attention, in which all of each head turns. `bias` is for all four projections.
    pub fn attention(&self, bias: bool) -> Result<AttentionSpec> {
        let settings = Rope::settings(self.config)?;
        // Without a scaling, transformers turns the whole head in these families too.
        let is_whole = settings.get::<f64>("partial_rotary_factor")?.is_none_or(|share| share == 1.0);
        ensure!(
            is_whole || Rope::kind(&settings)? == "default",
            "`partial_rotary_factor` is not supported in this family"
        );
        Ok(self.attention_with(bias, Rope::new(&settings, self.model.head_size, self.model.context)?))
    }

    pub fn attention_with(&self, bias: bool, rope: Rope) -> AttentionSpec {
        self.attention_of(self.model.attention_heads(), bias, rope)
    }

    pub fn attention_of(&self, heads: Heads, bias: bool, rope: Rope) -> AttentionSpec {
        let hidden = self.model.hidden;
        let queries = heads.query_width();
        let keys = heads.key_width();
        let qkv = [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        AttentionSpec {
            heads,
            rope,
            qkv: self.projection(&qkv, hidden, bias),
            out: self.projection(&[("self_attn.o_proj", hidden)], queries, bias),
            qk_norms: None,
            keys: KeySource::Projected,
            normalizes_values: false,
            lends_as: None,
            is_gated: false,
            sinks: None,
        }
    }

    /// Turns only the share of each head that `partial_rotary_factor` gives.
    pub fn partial_rope(&self, settings: &Keys, usual_share: f64) -> Result<Rope> {
        let share: f64 = settings.get("partial_rotary_factor")?.unwrap_or(usual_share);
        ensure!(share <= 1.0, "`partial_rotary_factor` is {share}, and must be at most 1");
        Rope::new(settings, (self.model.head_size as f64 * share) as i64, self.model.context)
    }

    pub fn qk_norms(&self, by_head: bool) -> Option<QkNorms> {
        Some(QkNorms {
            queries: self.name("self_attn.q_norm"),
            keys: Some(self.name("self_attn.k_norm")),
            by_head,
            among_ranks: None,
        })
    }

    /// Whether `layer_types` gives this layer the type `other`, and not full attention. Without that list it is `usually` so.
    pub fn is_of_type(&self, other: &str, usually: bool) -> Result<bool> {
        let Some(types) = self.config.get::<Vec<String>>("layer_types")? else { return Ok(usually) };
        match types.get(self.index).map(String::as_str) {
            Some("full_attention") => Ok(false),
            Some(given) if given == other => Ok(true),
            Some(given) => bail!("the layer type `{given}` is not supported in this family"),
            None => bail!("`layer_types` lists {} of the {} layers", types.len(), self.model.layers),
        }
    }

    /// The tokens that this layer sees, if it slides.
    pub fn window(&self, usually_slides: bool) -> Result<Option<i64>> {
        let slides = self
            .is_of_type("sliding_attention", usually_slides && self.config.get::<i64>("sliding_window")?.is_some())?;
        slides.then(|| self.config.size("sliding_window")).transpose()
    }

    pub fn activation(&self, key: &str) -> Result<Activation> {
        match self.config.get::<String>(key)?.as_deref().unwrap_or("silu") {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
            other => bail!("the activation `{other}` is not supported; use a model with silu or gelu_pytorch_tanh"),
        }
    }

    pub fn mlp(&self, bias: bool) -> Result<MlpSpec> {
        self.mlp_named("mlp", self.model.intermediate, bias)
    }

    pub fn mlp_named(&self, module: &str, inner: i64, bias: bool) -> Result<MlpSpec> {
        let [gate, up, down] = ["gate_proj", "up_proj", "down_proj"].map(|part| format!("{module}.{part}"));
        Ok(MlpSpec {
            gate_up: self.projection(&[(&gate, inner), (&up, inner)], self.model.hidden, bias),
            down: self.projection(&[(&down, self.model.hidden)], inner, bias),
            activation: self.activation("hidden_act")?,
        })
    }

    pub fn expert_count(&self, key: &str) -> Result<i64> {
        let count = self.config.size(key)?;
        ensure!(count <= MOST_EXPERTS, "`{key}` is {count}, and at most {MOST_EXPERTS} are supported");
        Ok(count)
    }

    pub fn experts(&self, router: &str, gate_up: Stack, down: Stack, is_normalized: bool) -> Result<ExpertsSpec> {
        let count = gate_up.shape[0];
        let key = if self.config.0.contains_key("top_k_experts") { "top_k_experts" } else { "num_experts_per_tok" };
        let active = self.config.size(key)?;
        ensure!(active <= count, "`{key}` is {active}, and there are {count} experts");
        let router = self.projection(&[(router, count)], self.model.hidden, false);
        let activation = self.activation("hidden_act")?;
        Ok(ExpertsSpec { router, gate_up, down, activation, active, is_normalized, factors: None, shared: None })
    }
}
