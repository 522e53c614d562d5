//! Copies a run to Weights & Biases. W&B's own client does that, in a process that only reads the run's records, so training
//! never waits for it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use stagger_common::Config;
use stagger_common::terminal::warn;

use super::{START_UP, WANDB, Worker};

/// How long the end of a run waits for the rest to be sent.
const PATIENCE: Duration = Duration::from_secs(45);

pub struct Wandb(Worker);

impl Wandb {
    /// Nothing, unless the run asks for it. Fails if the client is not installed.
    pub fn find(config: &Config) -> Result<Option<Self>> {
        let find = || {
            let worker = Worker::start(&config.rewards.python, &WANDB)?;
            worker.ask_within(json!({}), START_UP).map(|()| Self(worker))
        };
        (!config.wandb.is_empty()).then(find).transpose().context("cannot use `--wandb`")
    }

    /// Sends what the run's folder holds, and then whatever is added to it, until this is dropped.
    pub fn follow(self, config: &Config, folder: &Path) -> Result<Following> {
        let mut settings = config.shown_values();
        settings.remove("rewards.http_headers");
        let request = json!({"folder": std::path::absolute(folder)?, "project": config.wandb, "settings": settings});
        self.0.ask_within(request, START_UP).map(|()| Following(self.0))
    }
}

pub struct Following(Worker);

impl Drop for Following {
    fn drop(&mut self) {
        if let Err(cause) = self.0.ask_within::<()>(json!({}), PATIENCE) {
            let cause = cause.to_string().replace(" (`rewards.timeout_s`)", "");
            warn(format!("Weights & Biases may lack some of this run: {cause}; `--resume` sends what is missing"));
        }
    }
}
