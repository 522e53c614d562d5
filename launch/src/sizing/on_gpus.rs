//! What a run needs of GPUs that this machine may not have, from its models' configs alone.

use anyhow::Result;
use serde_json::{Value, json};
use stagger_common::Config;
use stagger_common::config::{DeviceChoice, Overrides, Precision, Shard};
use stagger_common::terminal::warn;

use super::layouts::Layout;
use super::memory::{self, Models};
use super::shapes;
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

/// Whether each process fits a GPU of this size, in which layout, and the layouts that need the fewest GPUs.
pub fn verdict(config: &Config, models: &Models, gpu_gb: f64) -> Value {
    let rounded = |gb: f64| (10.0 * gb).ceil() / 10.0;
    let describe = |layout: &Layout| {
        let (config, [learner, _, server]) = (&layout.config, layout.needs(models));
        json!({
            "flags": layout.flags(),
            "gpus": layout.gpus(),
            "learners": config.learners,
            "gpus_per_rollout": config.gpus_per_rollout,
            "shard": if config.shards_parameters() { Shard::Parameters } else { Shard::Optimizer },
            "activation_checkpointing": config.learner.activation_checkpointing,
            "learner_gpu_gb": rounded(layout.learner_gb),
            "server_gpu_gb": rounded(layout.server_gb),
            "learner_host_gb": rounded(learner.host_gb),
            "server_host_gb": rounded(f64::from(server.processes > 0) * server.host_gb * config.gpus_per_rollout as f64),
            "sequences_at_once": (server.processes > 0).then(|| layout.sequences(models)),
        })
    };
    let asked = Layout::new(config, models, gpu_gb);
    let [smallest, cheapest] = [Layout::smallest, Layout::cheapest].map(|find| find(config, models, gpu_gb));
    let Config { prompts_per_step, group_size, max_new_tokens, .. } = config;
    let (checkpoint_gb, disk_gb) = memory::disk_gb(config, models);
    let for_any = cheapest.is_none().then(|| Layout::too_large_for_any(config, models, gpu_gb)).flatten();
    json!({
        "batch": {"prompts_per_step": prompts_per_step, "group_size": group_size, "max_new_tokens": max_new_tokens},
        "checkpoint_gb": rounded(checkpoint_gb),
        "disk_gb": rounded(disk_gb),
        "fits": asked.fits,
        "too_large": for_any.or_else(|| asked.too_large(models, gpu_gb)),
        "layout": describe(&asked),
        "smallest_layout": smallest.as_ref().map(describe),
        "cheapest_layout": cheapest.as_ref().map(describe),
    })
}
