//! A LoRA adapter as PEFT saves it, which is added to its base's weights as they are read.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::Value;
use stagger_common::files::read_json;
use tch::{Kind, Tensor};

use crate::bridge;
use crate::files::stored::{StoredTensor, text_name};

pub(crate) const CONFIG_FILE: &str = "adapter_config.json";
pub(crate) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// Each changes the arithmetic in a way that adding a product to a matrix does not give.
const UNSUPPORTED: [&str; 6] =
    ["use_dora", "fan_in_fan_out", "alpha_pattern", "layer_replication", "alora_invocation_tokens", "use_qalora"];

#[derive(Clone)]
pub(crate) struct Adapter {
    /// The model that it was trained on, as a folder or a Hub id.
    pub base: String,
    pub weights: Bytes,
    pub alpha: f64,
    /// Its products are divided by the root of the rank, and not by the rank.
    is_rank_stabilized: bool,
}

/// What an adapter does to one parameter.
pub(crate) enum Change<'a> {
    Replace(StoredTensor<'a>),
    Add { down: StoredTensor<'a>, up: StoredTensor<'a>, scale: f64 },
}

impl Adapter {
    pub fn open(folder: &Path) -> Result<Self> {
        let config: Value = read_json(&folder.join(CONFIG_FILE))?;
        ensure!(config["peft_type"] == "LORA", "the adapter is of type {}, and only LoRA is read", config["peft_type"]);
        let is_on =
            |value: &Value| !(value.is_null() || *value == false || ["{}", "[]"].contains(&&*value.to_string()));
        // PiSSA and its like take their starting values out of the base.
        let changes_base = config["init_lora_weights"].as_str().is_some_and(|how| !["gaussian", "eva"].contains(&how));
        let option = UNSUPPORTED.into_iter().find(|option| is_on(&config[option]));
        if let Some(option) = option.or(changes_base.then_some("init_lora_weights")) {
            anyhow::bail!("the adapter's `{option}` is not supported; merge it with PEFT's `merge_and_unload` first");
        }
        let weights = bridge::MappedFile::open(&folder.join(WEIGHTS_FILE))
            .with_context(|| format!("cannot read {WEIGHTS_FILE}"))?;
        let revision = config["revision"].as_str().map(|revision| format!("@{revision}")).unwrap_or_default();
        Ok(Self {
            base: format!("{}{revision}", config["base_model_name_or_path"].as_str().unwrap_or_default()),
            weights: Bytes::from_owner(weights),
            alpha: config["lora_alpha"].as_f64().context("the adapter's config has no `lora_alpha`")?,
            is_rank_stabilized: config["use_rslora"] == true,
        })
    }

    /// By the name of the parameter. Each of the adapter's tensors must fit one of `parameters`.
    pub fn changes(&self, parameters: &[(String, Vec<i64>)]) -> Result<BTreeMap<String, Change<'_>>> {
        let file = SafeTensors::deserialize(&self.weights).with_context(|| format!("{WEIGHTS_FILE} is damaged"))?;
        let bare = |name: String| text_name(name.trim_start_matches("base_model.model.")).replace(".base_layer.", ".");
        let mut left: BTreeMap<String, TensorView> = file.tensors().into_iter().map(|(n, t)| (bare(n), t)).collect();
        let mut changes = BTreeMap::new();
        for (name, shape) in parameters {
            let halves = ["A", "B"].map(|half| name.replace(".weight", &format!(".lora_{half}.weight")));
            if name.ends_with(".weight")
                && let ([outputs, inputs], Some(down)) = (&shape[..], left.remove(&halves[0]))
            {
                let up = left.remove(&halves[1]).with_context(|| format!("the adapter lacks {}", halves[1]))?;
                let rank = down.shape().first().map_or(0, |rank| *rank as i64);
                let down = StoredTensor::new(&halves[0], &down, &[rank, *inputs])?;
                let up = StoredTensor::new(&halves[1], &up, &[*outputs, rank])?;
                let scale = self.alpha / if self.is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 };
                changes.insert(name.clone(), Change::Add { down, up, scale });
            } else if let Some(whole) = left.remove(name) {
                changes.insert(name.clone(), Change::Replace(StoredTensor::new(name, &whole, shape)?));
            }
        }
        let stray = left.keys().next();
        ensure!(
            stray.is_none(),
            "the adapter's {} fits nothing in its base; merge it with PEFT's `merge_and_unload` first",
            stray.map_or("", String::as_str)
        );
        Ok(changes)
    }
}

impl Change<'_> {
    /// In fp32, since the sum has more digits than the base.
    pub fn apply(&self, parameter: Tensor) -> Tensor {
        match self {
            Self::Replace(whole) => whole.read(),
            Self::Add { down, up, scale } => crate::weights::lora::merged(&parameter, &down.read(), &up.read(), *scale),
        }
        .to_kind(Kind::Float)
    }
}
