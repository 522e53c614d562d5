//! What a command needs before it starts: its settings resolved, its model found, and its data readable.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use stagger_common::Config;
use stagger_common::config::{Algo, DeviceChoice, Judge, Kernels, Overrides, Precision, Term};
use stagger_model::{Compute, Source, check_kernels};
use stagger_task::Tokenizer;
use stagger_task::data::{Data, Reader, Row, Use, is_built_in};

use crate::presets::presets;

pub struct Job {
    /// With the device and the precision settled, and paths that hold from any folder.
    pub config: Config,
    pub source: Source,
    pub tokenizer: Tokenizer,
    pub compute: Compute,
}

impl Job {
    /// For a command that samples from its model, or trains it to be sampled from.
    pub fn to_sample(given: &Overrides) -> Result<Self> {
        let job = Self::resolve(given)?;
        let model = &job.config.model;
        ensure!(
            !job.source.architecture.scorer,
            "`{model}` is a reward model, and writes no text; use it as `--reward model:{model}`"
        );
        Ok(job)
    }

    pub fn resolve(given: &Overrides) -> Result<Self> {
        // What can be refused without the model is refused before any download.
        let plain = given.resolve()?;
        let compute = choose_compute(&plain)?;
        let source = Source::open(&plain.model)?;
        let mut config = presets(&plain, &source.architecture).then(given).resolve()?;
        let compute = compute.with(config.precision);
        if config.precision == Precision::Auto {
            config.precision = compute.precision();
        }
        config.device = if compute.device.is_cuda() { DeviceChoice::Cuda } else { DeviceChoice::Cpu };
        anchor_paths(&mut config)?;
        // Kernels that were asked for by name must be there.
        check_kernels(config.kernels, &source.architecture, config.lora_rank, compute)?;
        Self::new(config, source, compute)
    }

    pub fn new(config: Config, source: Source, compute: Compute) -> Result<Self> {
        let tokenizer =
            Tokenizer::new(&source.files).with_context(|| format!("cannot load the model `{}`", config.model))?;
        let source = if config.algo == Algo::RewardModel { source.into_scorer()? } else { source };
        Ok(Self { tokenizer: tokenizer.with_variables(&config.prompts.variables)?, config, source, compute })
    }

    pub fn reader(&self, usage: Use) -> Reader<'_> {
        let architecture = &self.source.architecture;
        Reader {
            config: &self.config,
            tokenizer: &self.tokenizer,
            context: architecture.context,
            vocabulary: architecture.vocabulary as u32,
            usage,
        }
    }

    /// Whether each token id means the same to that model.
    pub fn shares_tokens_with(&self, other: &Source) -> Result<bool> {
        let (size, theirs) = (self.source.architecture.vocabulary, Tokenizer::new(&other.files)?);
        let ids = Vec::from_iter(0..size as u32);
        Ok(other.architecture.vocabulary == size && theirs.show(&ids) == self.tokenizer.show(&ids))
    }

    pub fn training_data(&self) -> Result<Data> {
        self.training_reader().for_training()
    }

    pub fn training_reader(&self) -> Reader<'_> {
        self.reader(match self.config.algo {
            Algo::Sft => Use::Imitate,
            Algo::RewardModel => Use::Rank,
            Algo::Grpo | Algo::Ppo => Use::Score,
        })
    }

    /// For a command that has the machine to itself.
    pub fn threads(&self) -> usize {
        if self.config.threads == 0 { crate::train::placement::cores().len() } else { self.config.threads }
    }

    pub fn start_runtime(&self) {
        stagger_model::runtime::start(self.threads(), self.config.deterministic);
    }
}

/// The interpreter turns `auto` into the CPU and fp32.
pub fn choose_compute(config: &Config) -> Result<Compute> {
    let interpreted = config.kernels == Kernels::Interpreted;
    let device = if interpreted && config.device == DeviceChoice::Auto { DeviceChoice::Cpu } else { config.device };
    let precision = if interpreted && config.precision == Precision::Auto { Precision::Fp32 } else { config.precision };
    Compute::choose(device, precision)
}

/// Says how many rows were skipped, and what the model will not see of those that are `kept`.
pub fn warn_of_rows(skipped: usize, kept: &[Row]) {
    if skipped > 0 {
        say!("warning: skipped {skipped} over-long prompts, and kept {}", kept.len());
    }
    let mut lines = BTreeMap::<&str, Vec<usize>>::new();
    for row in kept {
        if let Some(warning) = row.warning {
            lines.entry(warning).or_default().push(row.line);
        }
    }
    for (warning, lines) in lines {
        say!("warning: {warning} ({} of {} rows; the first is row {})", lines.len(), kept.len(), lines[0]);
    }
}

fn anchor_paths(config: &mut Config) -> Result<()> {
    let mut terms = config.reward_terms()?;
    let Config { model, data, eval, tls, critic, pretrain, rewards, .. } = config;
    let of_rewards = terms.iter_mut().filter_map(|term| match &mut term.judge {
        Judge::Model(path) | Judge::Python { file: path, .. } => Some(path),
        _ => None,
    });
    // A bare name is looked up on the PATH.
    let python = Some(&mut rewards.python).filter(|python| python.contains('/'));
    let own = [
        model,
        data,
        &mut eval.data,
        &mut critic.model,
        &mut pretrain.data,
        &mut tls.certificate,
        &mut tls.key,
        &mut tls.authority,
    ];
    for path in own.into_iter().chain(of_rewards).chain(python) {
        if path != Source::TINY && !is_built_in(path) && Path::new(path).exists() {
            *path = std::path::absolute(&path)?.to_string_lossy().into_owned();
        }
    }
    config.reward = Term::join(&terms);
    Ok(())
}
