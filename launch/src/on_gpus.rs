//! What a run needs of GPUs that this machine may not have, from its model's config alone.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use stagger_common::Config;
use stagger_common::config::{DeviceChoice, Overrides, Precision, Shard};
use stagger_lab::sizes::OnGpus;
use stagger_model::{Architecture, ModelFiles, Source};

use crate::presets::{of_data, presets};

/// The settings that a run on GPUs would have, and its model's shape.
pub fn settle(given: &Overrides) -> Result<(Config, Architecture)> {
    let given = of_data(given)?.then(given);
    let mut plain = given.resolve()?;
    let of_files = || ModelFiles::without_weights(&plain.model)?.map(|files| files.architecture()).transpose();
    let model = of_files().with_context(|| format!("cannot load the model `{}`", plain.model))?;
    let model = model.map_or_else(|| Source::open(&plain.model).map(|source| source.architecture), Ok)?;
    // The built-in task's short answers are no guide to a run whose data is yet to be named.
    if !given.contains("data") {
        plain.data.clear();
    }
    let mut config = presets(&plain, &model).then(&given).resolve()?;
    config.device = DeviceChoice::Cuda;
    if config.precision == Precision::Auto {
        config.precision = Precision::Bf16;
    }
    config.check_for_training().map(|()| (config, model))
}

/// Whether each process fits a GPU of this size, in which layout, and the smallest layout that would.
pub fn verdict(config: &Config, model: &Architecture, gpu_gb: f64) -> Value {
    let layout = |OnGpus { config, learner_gb, server_gb, .. }: &OnGpus| {
        json!({
            "learners": config.learners,
            "shard": if config.shards_parameters() { Shard::Parameters } else { Shard::Optimizer },
            "activation_checkpointing": config.learner.activation_checkpointing,
            "learner_gpu_gb": (10.0 * learner_gb).ceil() / 10.0,
            "server_gpu_gb": (10.0 * server_gb).ceil() / 10.0,
        })
    };
    let (asked, smallest) = (OnGpus::new(config, model, gpu_gb), OnGpus::smallest(config, model, gpu_gb));
    json!({"fits": asked.fits, "layout": layout(&asked), "smallest_layout": smallest.as_ref().map(layout)})
}
