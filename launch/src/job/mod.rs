//! What a command needs before it starts: its settings resolved, its model found, and its data readable.

pub mod paths;
pub mod placement;
pub mod presets;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use stagger_common::Config;
use stagger_common::config::{Algo, DeviceChoice, Kernels, Overrides, Precision};
use stagger_model::{Architecture, Compute, Lora, Share, Source, Uses, check_kernels, runtime};
use stagger_task::Tokenizer;
use stagger_task::data::{Data, Reader, Row, Use};
use stagger_task::programs::{Found, Programs};
use stagger_task::vision::Vision;
use tch::Device;

use self::presets::{of_data, presets};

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
            !job.config.has_episodes() || job.tokenizer.has_chat_template(),
            "an episode is a conversation, and `{model}` has no chat template; use a chat model"
        );
        ensure!(
            job.config.env.classes.is_empty() || given.contains("data"),
            "an environment needs `--data`, whose columns go to its `reset`; a row may be just {{\"seed\": 1}}"
        );
        ensure!(
            !job.source.architecture.scorer,
            "`{model}` is a reward model, and writes no text; use it as `--reward model:{model}`"
        );
        Ok(job)
    }

    pub fn resolve(given: &Overrides) -> Result<Self> {
        // What can be refused without the model is refused before any download.
        let plain = of_data(given)?.then(given).resolve()?;
        let compute = choose_compute(&plain)?;
        let source = Source::open(&plain.model)?;
        let config = settle(given, &source.architecture, compute)?;
        let compute = compute.with(config.precision);
        Lora::new(config.lora_rank, &config.lora)
            .iter()
            .try_for_each(|lora| lora.check_targets(&source.architecture))?;
        source.architecture.share(Share { rank: 0, ranks: config.gpus_per_rollout.max(1) })?;
        // Kernels that were asked for by name must be there.
        check_kernels(config.kernels, &source.architecture, Uses::of(&config), compute)?;
        Self::new(config, source, compute)
    }

    pub fn new(config: Config, source: Source, compute: Compute) -> Result<Self> {
        let unloadable = || format!("cannot load the model `{}`", config.model);
        let is_scorer = config.algo == Algo::RewardModel;
        let mut source = if is_scorer { source.into_reward_model().with_context(unloadable)? } else { source };
        // The servers and the export then have this bound too.
        let most_pixels = Some(config.prompts.max_pixels).filter(|most| *most > 0);
        if let Some((file, changes)) = most_pixels.and_then(|most| Vision::with_most_pixels(&source.files, most)) {
            source.files.amend_file(file, changes)?;
        }
        let tokenizer = Tokenizer::new(&source.files).with_context(unloadable)?.seeing_if(source.check_tower());
        Ok(Self { tokenizer: tokenizer.with_variables(&config.prompts.variables), config, source, compute })
    }

    /// Loads the tools, the environment or the agent, so that a fault in one is found before any work.
    pub fn check_programs(&self) -> Result<Found> {
        Programs::load(&self.config).map(|programs| programs.found)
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
        let size = self.source.architecture.vocabulary;
        let difference = self.tokenizer.first_difference(&Tokenizer::new(&other.files)?, size as u32);
        Ok(other.architecture.vocabulary == size && difference.is_none())
    }

    pub fn training_data(&self) -> Result<Data> {
        self.training_reader().for_training()
    }

    pub fn training_reader(&self) -> Reader<'_> {
        self.reader(match self.config.algo {
            Algo::Sft => Use::Imitate,
            Algo::Dpo => Use::Prefer,
            Algo::RewardModel => Use::Rank,
            Algo::Grpo | Algo::Ppo => Use::Score,
        })
    }

    /// For a command that has the machine to itself.
    pub fn threads(&self) -> usize {
        if self.config.threads == 0 { crate::job::placement::cores().len() } else { self.config.threads }
    }

    pub fn start_runtime(&self) {
        runtime::start(self.threads(), self.config.deterministic);
    }
}

/// The settings that are `given`, over the presets, with the device and the precision chosen and the paths anchored.
pub fn settle(given: &Overrides, architecture: &Architecture, compute: Compute) -> Result<Config> {
    let given = &of_data(given)?.then(given);
    let gpu_gb = if let Device::Cuda(gpu) = compute.device { Some(runtime::gpu_bytes(gpu) as f64 / 1e9) } else { None };
    let mut config = presets(&given.resolve()?, architecture, gpu_gb).then(given).resolve()?;
    // As in TRL, an environment that gives a reward needs no other.
    if !config.env.classes.is_empty() && !given.contains("reward") {
        let found = Programs::load(&config)?.found.environments;
        let lacking = config.env.classes.iter().zip(&found).find(|(_, found)| !found.has_reward);
        match lacking {
            None => config.reward.terms.clear(),
            Some((own, _)) => ensure!(
                found.iter().all(|found| !found.has_reward),
                "the environment `{}` has no `get_reward`, as others have; add one, or give `--reward`",
                own.name()
            ),
        }
    }
    if config.precision == Precision::Auto {
        config.precision = compute.with(Precision::Auto).precision();
    }
    config.device = if compute.device.is_cuda() { DeviceChoice::Cuda } else { DeviceChoice::Cpu };
    paths::anchor(&mut config).map(|()| config)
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
