//! What a command needs before it starts: its settings resolved, its model found, and its data readable.

use std::path::Path;

use anyhow::{Result, ensure};
use stagger_common::Config;
use stagger_common::config::{DeviceChoice, Overrides};
use stagger_learner::data::{ADDITION, Answers, Data, Reader};
use stagger_model::{Compute, Source, Tokenizer};
use stagger_rollout::Reward;

use crate::presets::{Purpose, presets};

pub struct Job {
    /// With nothing left on `auto`, and paths that hold from any folder.
    pub config: Config,
    pub source: Source,
    pub tokenizer: Tokenizer,
    pub compute: Compute,
    purpose: Purpose,
}

impl Job {
    pub fn resolve(purpose: Purpose, given: &Overrides) -> Result<Self> {
        // What can be refused without the model is refused before any download.
        let plain = given.resolve()?;
        Reward::named(&plain.reward)?;
        Compute::choose(plain.device, plain.precision)?;
        if purpose == Purpose::Reinforce {
            plain.check_for_training()?;
        }
        ensure!(
            !plain.sft.from_scratch || purpose == Purpose::Supervise,
            "`sft.from_scratch` is for `launch sft` alone"
        );

        let source = Source::open(&plain.model)?;
        let mut config = presets(purpose, &source.architecture, &plain.data).then(given).resolve()?;
        if purpose == Purpose::Reinforce {
            config.check_for_training()?;
        }
        let compute = Compute::choose(config.device, config.precision)?;
        config.precision = compute.precision();
        config.device = if compute.device.is_cuda() { DeviceChoice::Cuda } else { DeviceChoice::Cpu };
        let Config { model, data, eval, tls, .. } = &mut config;
        for path in [model, data, &mut eval.data, &mut tls.certificate, &mut tls.key, &mut tls.authority] {
            if ![Source::TINY, ADDITION].contains(&path.as_str()) && Path::new(path).exists() {
                *path = std::path::absolute(&path)?.to_string_lossy().into_owned();
            }
        }
        Self::new(purpose, config, source, compute)
    }

    pub fn new(purpose: Purpose, config: Config, source: Source, compute: Compute) -> Result<Self> {
        let tokenizer = Tokenizer::new(&source.files)
            .map_err(|error| error.context(format!("cannot load the model `{}`", config.model)))?;
        Ok(Self { config, source, tokenizer, compute, purpose })
    }

    pub fn reader(&self) -> Reader<'_> {
        let answers = match self.purpose {
            Purpose::Reinforce => Answers::Scored,
            Purpose::Supervise => Answers::Imitated,
            Purpose::Generate => Answers::Unused,
        };
        Reader { config: &self.config, tokenizer: &self.tokenizer, architecture: &self.source.architecture, answers }
    }

    /// Reads the training data, and says so if rows were skipped.
    pub fn data(&self) -> Result<Data> {
        let data = self.reader().for_training()?;
        if data.skipped > 0 {
            say!("warning: skipped {} over-long prompts, and kept {}", data.skipped, data.train.len());
        }
        Ok(data)
    }

    /// Starts libtorch for a command that has the machine to itself.
    pub fn start_runtime(&self) {
        let threads =
            if self.config.threads == 0 { crate::train::placement::cores().len() } else { self.config.threads };
        stagger_model::runtime::start(threads, self.config.deterministic);
    }
}
