//! The shapes of a run's models, for planning its memory. Only their configs are fetched.

use anyhow::{Context, Result};
use stagger_common::Config;
use stagger_model::{Architecture, ModelFiles, Source};

use super::memory::Models;
use crate::job::paths;

pub fn of_model(name: &str) -> Result<Architecture> {
    let shape = || match ModelFiles::without_weights(name)? {
        Some(files) => files.architecture(),
        None => Ok(Source::open(name)?.architecture),
    };
    shape().with_context(|| format!("cannot load the model `{name}`"))
}

/// The critic, the teacher and the reward models, as the settings name them.
pub fn other_names(config: &Config) -> impl Iterator<Item = String> {
    paths::models(config).into_iter().map(|(_, name)| name).filter(|name| *name != config.model)
}

/// Leaves out any that cannot be read. A host need have only the models of its own roles, and loading those says what is wrong.
pub fn of_run(config: &Config, policy: &Architecture) -> Models {
    let others = other_names(config).filter_map(|name| of_model(&name).ok().map(|shape| (name, shape)));
    Models { policy: policy.clone(), others: others.collect(), demand: config.demand().within(policy.context) }
}
