//! Adapters as PEFT saves them. One that is read is worked into its base's weights as those are read.

pub mod change;
mod reading;
pub mod writing;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use regex::Regex;
use serde_json::{Value, json};
use stagger_common::files::read_json;
use xxhash_rust::xxh3::Xxh3;

use self::change::Start;
use crate::bridge;

pub(crate) const CONFIG_FILE: &str = "adapter_config.json";
pub(crate) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// Within an adapter that we write, its base, if that exists nowhere else as a whole model.
pub(crate) const BASE_FOLDER: &str = "base";
const MERGE_IT: &str = "merge it with PEFT's `merge_and_unload` first";
/// The first three choose adapters token by token, or add layers. The others have factors of other forms.
const UNSUPPORTED: [&str; 5] =
    ["alora_invocation_tokens", "arrow_config", "layer_replication", "kasa_config", "use_bdlora"];

#[derive(Clone)]
pub(crate) struct Adapter {
    /// The model that it was trained on, as a folder or a Hub id.
    pub base: String,
    /// That model's output layer is its embedding.
    pub is_base_tied: bool,
    config: Value,
    weights: Bytes,
    alpha: f64,
    /// The first pattern that matches a module gives its alpha.
    alphas: Vec<(Regex, f64)>,
    start: Option<Start>,
}

impl Adapter {
    pub fn open(folder: &Path) -> Result<Self> {
        let config: Value = read_json(&folder.join(CONFIG_FILE))?;
        let alpha = match config["peft_type"].as_str() {
            Some("LORA") => config["lora_alpha"].as_f64().unwrap_or(8.0),
            Some("TRAINABLE_TOKENS") => 0.0,
            _ => bail!("the adapter is of type {}, and only LoRA is read; {MERGE_IT}", config["peft_type"]),
        };
        let task = config["task_type"].as_str().unwrap_or("CAUSAL_LM");
        ensure!(
            ["CAUSAL_LM", "SEQ_CLS", "FEATURE_EXTRACTION"].contains(&task),
            "the adapter's `task_type` is {task}, so it is neither a language model nor a reward model"
        );
        if let Some(option) = UNSUPPORTED.into_iter().find(|option| is_set(&config[option])) {
            bail!("the adapter's `{option}` is not supported; {MERGE_IT}");
        }
        ensure!(
            folder.join(WEIGHTS_FILE).exists(),
            "there is no {WEIGHTS_FILE}; save the adapter with `safe_serialization=True`"
        );
        let weights = bridge::MappedFile::open(&folder.join(WEIGHTS_FILE))
            .with_context(|| format!("cannot read {WEIGHTS_FILE}"))?;
        let revision = config["revision"].as_str().map(|revision| format!("@{revision}")).unwrap_or_default();
        Ok(Self {
            base: format!("{}{revision}", config["base_model_name_or_path"].as_str().unwrap_or_default()),
            is_base_tied: false,
            weights: Bytes::from_owner(weights),
            alpha,
            alphas: config["alpha_pattern"].as_object().into_iter().flatten().map(alpha_of).collect::<Result<_>>()?,
            start: start_of(&config)?,
            config,
        })
    }

    /// Over another adapter, PEFT puts this one in the other's place, on each module that both have. One that
    /// Stagger once wrote over another was trained on top of it, and only those have this one key without the other.
    pub fn takes_the_place_of_others(&self) -> bool {
        self.config.get("revision").is_none() || self.config.get("inference_mode").is_some()
    }

    pub fn hash(&self, hash: &mut Xxh3) {
        hash.update(&self.weights);
        hash.update(&self.alpha.to_le_bytes());
        for option in ["alpha_pattern", "trainable_token_indices", "token_indices"].map(|name| &self.config[name]) {
            if is_set(option) {
                hash.update(option.to_string().as_bytes());
            }
        }
    }

    /// Of the product on a module, which has this `name` in the model that the adapter was made for.
    fn scale(&self, name: &str, rank: i64) -> f64 {
        let alpha = self.alphas.iter().find(|(pattern, _)| pattern.is_match(name)).map_or(self.alpha, |(_, own)| *own);
        alpha / if self.config["use_rslora"] == true { (rank as f64).sqrt() } else { rank as f64 }
    }

    /// Under `ensure_weight_tying` the output layer has the embedding's factors, and is still scaled by a rank of its own.
    fn rank_of_tied_head(&self, name: &str) -> Option<i64> {
        let patterns = self.config["rank_pattern"].as_object().into_iter().flatten();
        let own = patterns.filter_map(|entry| alpha_of(entry).ok()).find(|(pattern, _)| pattern.is_match(name));
        let rank = own.map(|(_, rank)| rank as i64).or(self.config["r"].as_i64());
        rank.filter(|_| self.is_base_tied && self.config["ensure_weight_tying"] == true)
    }
}

fn is_set(option: &Value) -> bool {
    ![Value::Null, json!(false), json!({}), json!([])].contains(option)
}

fn alpha_of((pattern, alpha): (&String, &Value)) -> Result<(Regex, f64)> {
    let read = Regex::new(&format!(r"^(.*\.)?({pattern})$")).ok().zip(alpha.as_f64());
    read.with_context(|| format!("`{pattern}` in the adapter's `alpha_pattern` cannot be read; {MERGE_IT}"))
}

fn start_of(config: &Value) -> Result<Option<Start>> {
    match config["init_lora_weights"].as_str().map(str::to_lowercase).as_deref() {
        None | Some("gaussian" | "eva" | "orthogonal" | "mica" | "nora") => Ok(None),
        Some("pissa") => Ok(Some(Start::Pissa)),
        Some("olora") => Ok(Some(Start::Olora)),
        Some(other) => bail!(
            "the adapter's `init_lora_weights` is {other}, which changed its base by data or by chance, in a way that \
             its files do not record; {MERGE_IT}"
        ),
    }
}
