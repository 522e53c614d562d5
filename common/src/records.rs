//! The rows of a run folder's files. Fields may be added, but never renamed or dropped.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::files::write_atomically;
use crate::tools::ToolCounts;

pub const CONFIG_FILE: &str = "config.toml";
pub const WORKERS_FILE: &str = "workers.json";
pub const MODEL_FOLDER: &str = "model";
pub const ADAPTER_FOLDER: &str = "adapter";
/// In each checkpoint.
pub const STATE_FILE: &str = "state.json";
pub const CHECKPOINTS_FOLDER: &str = "checkpoints";
pub const TENSORBOARD_FOLDER: &str = "tensorboard";
/// Small copies of the images in `samples.jsonl`.
pub const IMAGES_FOLDER: &str = "sample-images";
pub const LOGS_FOLDER: &str = "logs";

/// A row of the JSON Lines file with this name.
pub trait Record: Serialize + DeserializeOwned {
    const FILE: &str;

    /// Every whole row. A last line that is still being written, or that a crash cut short, is left out.
    fn read_all(run: &Path) -> Result<Vec<Self>> {
        let path = run.join(Self::FILE);
        let bytes = if path.exists() { std::fs::read(&path) } else { Ok(Vec::new()) };
        let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
        let lines = bytes.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"));
        let parse = |(index, line)| {
            serde_json::from_slice(line).with_context(|| format!("{}, line {}", path.display(), index + 1))
        };
        lines.enumerate().map(parse).collect()
    }

    /// Removes the rows that `keep` refuses, and any that a crash cut short.
    fn retain(run: &Path, keep: impl Fn(&Self) -> bool) -> Result<()> {
        let path = run.join(Self::FILE);
        if !path.exists() {
            return Ok(());
        }
        let bytes = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let kept = |line: &&[u8]| line.ends_with(b"\n") && serde_json::from_slice(line).is_ok_and(|row| keep(&row));
        write_atomically(&path, bytes.split_inclusive(|byte| *byte == b'\n').filter(kept).collect::<Vec<_>>().concat())
    }

    /// Adds rows in one write, so that a reader sees them as soon as this returns.
    fn append(run: &Path, rows: &[Self]) -> Result<()> {
        let path: PathBuf = run.join(Self::FILE);
        let mut lines = Vec::new();
        for row in rows {
            serde_json::to_writer(&mut lines, row)?;
            lines.push(b'\n');
        }
        let file = File::options().append(true).create(true).open(&path);
        file.and_then(|mut file| file.write_all(&lines)).with_context(|| format!("cannot write {}", path.display()))
    }
}

/// One training step. `docs/run-folder.md` defines each field; what was not measured is null.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepMetrics {
    pub step: u64,
    pub time_s: f64,
    pub reward: f64,
    pub reward_std: Option<f64>,
    pub completion_tokens: u64,
    pub length: f64,
    pub entropy: f64,
    pub truncated_share: f64,
    pub zero_variance_share: Option<f64>,
    pub loss: Option<f64>,
    pub grad_norm: Option<f64>,
    pub lr: f64,
    pub update_ratio: Option<f64>,
    pub kl: Option<f64>,
    pub clip_share: Option<f64>,
    pub clip_low_share: Option<f64>,
    pub clip_high_share: Option<f64>,
    pub clip_high_rare_share: Option<f64>,
    pub clip_high_common_share: Option<f64>,
    pub value_loss: Option<f64>,
    pub explained_variance: Option<f64>,
    pub pretrain_loss: Option<f64>,
    pub staleness: Option<u64>,
    pub lag_mean: Option<f64>,
    pub lag_max: Option<u64>,
    pub logprob_gap_mean: Option<f64>,
    pub logprob_gap_max: Option<f64>,
    pub is_ess: Option<f64>,
    pub is_ratio_max: Option<f64>,
    pub is_truncated_share: Option<f64>,
    pub trust_masked_share: Option<f64>,
    pub trust_step_scale: Option<f64>,
    pub learner_idle: f64,
    pub rollout_idle: Option<f64>,
    pub sync_bytes: Option<u64>,
    pub computed_tokens: u64,
    pub masked_samples: u64,
    pub replaced_groups: u64,
    pub skipped_updates: u64,
    pub filtered_groups: u64,
    pub unscored_samples: u64,
    pub reward_failures: u64,
    pub reward_error: Option<String>,
    pub scores: BTreeMap<String, f64>,
    pub score_stds: BTreeMap<String, f64>,
    pub logged: BTreeMap<String, f64>,
    pub turns: Option<f64>,
    pub tool_calls: Option<f64>,
    pub tool_errors: u64,
    pub tools: BTreeMap<String, ToolCounts>,
    pub restarts: u64,
    pub limits_reached: BTreeMap<String, u64>,
    pub overridden_requests: u64,
    pub expert_flip_share: Option<f64>,
    pub expert_load_max: Option<f64>,
    pub idle_expert_share: Option<f64>,
    pub rewards_by_source: BTreeMap<String, f64>,
    pub resting_prompts: Option<u64>,
    pub teacher_kl: Option<f64>,
    pub learner_peak_share: Option<f64>,
    pub sampler_bandwidth_share: Option<f64>,
    pub prefix_hit_share: Option<f64>,
}

impl Record for StepMetrics {
    const FILE: &str = "metrics.jsonl";
}

/// Completion tokens trained a second. The first step, which includes warm-up, counts only if it is alone.
pub fn tokens_per_s(steps: &[StepMetrics]) -> Option<f64> {
    match steps {
        [] => None,
        [only] => Some(only.completion_tokens as f64 / only.time_s),
        [first, rest @ ..] => {
            let tokens: u64 = rest.iter().map(|step| step.completion_tokens).sum();
            Some(tokens as f64 / (rest.last()?.time_s - first.time_s))
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SampleRecord {
    pub step: u64,
    pub slot: u64,
    pub prompt: String,
    pub completion: String,
    pub answer: String,
    pub reward: Option<f64>,
    /// The mean over its trained tokens. Absent for a sample that was masked.
    pub advantage: Option<f64>,
    /// The images that it was shown, in order, by their names in the run's folder of those.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<String>,
    /// Of an episode: each message from the model's first turn on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub messages: Vec<serde_json::Value>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub logged: BTreeMap<String, serde_json::Value>,
}

impl Record for SampleRecord {
    const FILE: &str = "samples.jsonl";
}

/// A sample as the loss saw it. Each list has an entry for each token of the completion.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenRecord {
    #[serde(flatten)]
    pub sample: SampleRecord,
    /// Absent for a sample that was masked.
    pub advantages: Option<Vec<f64>>,
    pub tokens: Vec<u32>,
    pub lags: Vec<u64>,
    pub sampler_logprobs: Vec<f32>,
    pub learner_logprobs: Vec<Option<f32>>,
}

impl Record for TokenRecord {
    const FILE: &str = "tokens.jsonl";
}

/// The held-out reward of the weights after `step` steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Evaluation {
    pub step: u64,
    /// When those weights were published.
    pub time_s: f64,
    pub reward: f64,
    pub length: f64,
    pub prompts: usize,
    #[serde(default)]
    pub scores: BTreeMap<String, f64>,
    #[serde(default)]
    pub logged: BTreeMap<String, f64>,
    #[serde(default)]
    pub rewards_by_source: BTreeMap<String, f64>,
    /// Samples that a failure left without a reward. `reward` and `prompts` are only of the others.
    #[serde(default)]
    pub lost_samples: usize,
    /// With each of those counted as 0, or as the lowest reward if that is less. Absent when none was lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reward_floor: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl Record for Evaluation {
    const FILE: &str = "eval.jsonl";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Learner,
    Rollout,
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// A stretch of time in which one process worked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub rank: u32,
    pub start_s: f64,
    pub end_s: f64,
    #[serde(flatten)]
    pub work: Work,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "lowercase")]
pub enum Work {
    /// `lengths` has, for each group, that of its prompt and then that of each completion.
    Learner {
        step: u64,
        computed_tokens: u64,
        lengths: Vec<Vec<usize>>,
    },
    Rollout {
        decode_steps: u64,
        decode_tokens: u64,
        decode_s: f64,
        prefill_tokens: u64,
        prefill_s: f64,
        swap_s: f64,
    },
}

impl Span {
    pub fn role(&self) -> Role {
        match self.work {
            Work::Learner { .. } => Role::Learner,
            Work::Rollout { .. } => Role::Rollout,
        }
    }
}

impl Record for Span {
    const FILE: &str = "timeline.jsonl";
}
