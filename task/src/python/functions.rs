//! The user's own loss and advantages. A loss sees only numbers for each token, so the user's PyTorch can differentiate it in a
//! worker, and send the gradient back.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use stagger_common::Config;
use stagger_common::config::{PythonItem, Rewards};
use stagger_common::random::Seed;

use super::{FUNCTIONS, START_UP, Worker, source_of};

#[derive(Deserialize)]
struct Loaded {
    /// The arguments that it names.
    takes: Vec<String>,
    files: Vec<PathBuf>,
}

struct Function {
    /// For messages.
    title: String,
    worker: Worker,
    timeout: Duration,
    loaded: Loaded,
}

impl Function {
    fn load(settings: &Rewards, kind: &str, PythonItem { file, name }: &PythonItem) -> Result<Self> {
        let (title, timeout) = (format!("the {kind} `{name}`"), Duration::from_secs_f64(settings.timeout_s));
        let start = || {
            let request = json!({"kind": kind, "path": file, "function": name, "source": source_of(file)?});
            let worker = Worker::start(&settings.python, &FUNCTIONS)?;
            anyhow::Ok((worker.ask_within(request, timeout.max(START_UP))?, worker))
        };
        let (loaded, worker) = start().with_context(|| format!("cannot load {title}"))?;
        Ok(Self { title, worker, timeout, loaded })
    }

    fn call<T: DeserializeOwned>(&mut self, request: Value) -> Result<T> {
        self.worker.ask_within(request, self.timeout).with_context(|| format!("{} failed", self.title))
    }
}

/// Each has a number for every token of a micro-batch.
pub struct LossInputs {
    pub logprobs: Vec<f32>,
    pub old_logprobs: Vec<f32>,
    pub sampler_logprobs: Vec<f32>,
    /// Empty if there is no reference.
    pub reference_logprobs: Vec<f32>,
    pub advantages: Vec<f32>,
    pub sequence: Vec<f32>,
    /// What each token's loss is multiplied by in the sum.
    pub weights: Vec<f32>,
}

pub struct PythonLoss(Function);

impl PythonLoss {
    pub fn load(config: &Config) -> Result<Option<Self>> {
        config.loss.function.0.as_ref().map(|item| Function::load(&config.rewards, "loss", item).map(Self)).transpose()
    }

    /// Its file, and the neighbours that it imported.
    pub fn files(&self) -> &[PathBuf] {
        &self.0.loaded.files
    }

    /// If so, it corrects for stale samples itself.
    pub fn takes_sampler(&self) -> bool {
        self.0.loaded.takes.iter().any(|name| name == "sampler_logprobs")
    }

    /// If so, any KL in the loss is its own.
    pub fn takes_reference(&self) -> bool {
        self.0.loaded.takes.iter().any(|name| name == "reference_logprobs")
    }

    /// The weighted sum of the tokens' losses, and its gradient by each of `logprobs`.
    pub fn differentiate(&mut self, inputs: &LossInputs) -> Result<(f64, Vec<f32>)> {
        self.ask(inputs, false)
    }

    /// Whether tokens with no advantage give no gradient, and so need no pass. It is tried on made-up tokens of every kind.
    pub fn ignores_zero_advantage(&mut self) -> bool {
        const TOKENS: u64 = 4096;
        let logprobs = |name: &str| {
            let uniform = |index: u64| Seed::new(0).named(name).uniform(index);
            (0..TOKENS).map(|index| (-40.0 * uniform(index).powi(4)) as f32).collect()
        };
        let inputs = LossInputs {
            logprobs: logprobs("now"),
            old_logprobs: logprobs("old"),
            sampler_logprobs: logprobs("sampler"),
            reference_logprobs: logprobs("reference"),
            // Every other sequence has an advantage, which a loss might spread to its neighbours.
            advantages: (0..TOKENS).map(|index| [0.0, 1.5, 0.0, -0.5][index as usize / 64 % 4]).collect(),
            sequence: (0..TOKENS).map(|index| (index / 64) as f32).collect(),
            weights: vec![1.0; TOKENS as usize],
        };
        let is_silent = |(gradient, advantage): (&f32, &f32)| *advantage != 0.0 || *gradient == 0.0;
        self.ask(&inputs, true).is_ok_and(|(_, gradient)| gradient.iter().zip(&inputs.advantages).all(is_silent))
    }

    fn ask(&mut self, inputs: &LossInputs, is_trial: bool) -> Result<(f64, Vec<f32>)> {
        let encode =
            |values: &[f32]| BASE64_STANDARD.encode(Vec::from_iter(values.iter().flat_map(|x| x.to_ne_bytes())));
        let (loss, gradient): (f64, String) = self.0.call(json!({
            "is_trial": is_trial,
            "logprobs": encode(&inputs.logprobs),
            "old_logprobs": encode(&inputs.old_logprobs),
            "sampler_logprobs": encode(&inputs.sampler_logprobs),
            "reference_logprobs": encode(&inputs.reference_logprobs),
            "advantages": encode(&inputs.advantages),
            "sequence": encode(&inputs.sequence),
            "weights": encode(&inputs.weights),
        }))?;
        let bytes = BASE64_STANDARD.decode(gradient)?;
        ensure!(bytes.len() == 4 * inputs.logprobs.len(), "{} sent a gradient of another length", self.0.title);
        Ok((loss, bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect()))
    }
}

/// A number for each scored sample of a group.
#[derive(Serialize)]
pub struct GroupRewards {
    pub rewards: Vec<f64>,
    pub lengths: Vec<usize>,
}

pub struct PythonAdvantage(Function);

impl PythonAdvantage {
    pub fn load(config: &Config) -> Result<Option<Self>> {
        config
            .advantage
            .function
            .0
            .as_ref()
            .map(|item| Function::load(&config.rewards, "advantage", item).map(Self))
            .transpose()
    }

    pub fn files(&self) -> &[PathBuf] {
        &self.0.loaded.files
    }

    /// For each sample of each group.
    pub fn estimate(&mut self, groups: &[GroupRewards]) -> Result<Vec<Vec<f64>>> {
        self.0.call(json!({"groups": groups}))
    }
}
