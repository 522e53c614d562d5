//! What a run needs of GPUs that this machine may not have, from its models' configs alone.

use anyhow::Result;
use serde_json::{Value, json};
use stagger_common::Config;
use stagger_common::config::{DeviceChoice, Overrides, Precision, Shard};
use stagger_common::terminal::warn;

use super::memory::Models;
use super::shapes;
use super::sizes::OnGpus;
use crate::job::presets::{of_data, presets};

/// The settings that a run on GPUs of this size would have, and its models' shapes.
pub fn settle(given: &Overrides, gpu_gb: f64) -> Result<(Config, Models)> {
    let given = of_data(given)?.then(given);
    let mut plain = given.resolve()?;
    let model = shapes::of_model(&plain.model)?;
    // The built-in task's short answers are no guide to a run whose data is yet to be named.
    if !given.contains("data") {
        plain.data = Default::default();
    }
    let mut config = presets(&plain, &model, Some(gpu_gb)).then(&given).resolve()?;
    config.device = DeviceChoice::Cuda;
    if config.precision == Precision::Auto {
        config.precision = Precision::Bf16;
    }
    config.check_for_training().and(config.check_sizes())?;
    let models = shapes::of_run(&config, &model);
    for name in shapes::other_names(&config).filter(|name| !models.others.contains_key(name)) {
        warn(format!("cannot read the config of `{name}`, so it is taken to be as large as the policy"));
    }
    Ok((config, models))
}

/// Whether each process fits a GPU of this size, in which layout, and the smallest layout that would.
pub fn verdict(config: &Config, models: &Models, gpu_gb: f64) -> Value {
    let layout = |OnGpus { config, learner_gb, server_gb, .. }: &OnGpus| {
        json!({
            "learners": config.learners,
            "shard": if config.shards_parameters() { Shard::Parameters } else { Shard::Optimizer },
            "activation_checkpointing": config.learner.activation_checkpointing,
            "learner_gpu_gb": (10.0 * learner_gb).ceil() / 10.0,
            "server_gpu_gb": (10.0 * server_gb).ceil() / 10.0,
        })
    };
    let asked = OnGpus::new(config, models, gpu_gb);
    let smallest = OnGpus::smallest(config, models, gpu_gb);
    let Config { prompts_per_step, group_size, max_new_tokens, .. } = config;
    let batch =
        json!({"prompts_per_step": prompts_per_step, "group_size": group_size, "max_new_tokens": max_new_tokens});
    json!({"batch": batch, "fits": asked.fits, "layout": layout(&asked), "smallest_layout": smallest.as_ref().map(layout)})
}
