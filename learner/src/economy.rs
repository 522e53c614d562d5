//! What a learner does when a pass does not fit its memory after all.

use anyhow::{Context, Result};
use stagger_common::Config;
use stagger_model::{Collective, OutOfMemory};
use tracing::warn;

/// Repeats `attempt` with more frugal settings until its passes fit. Those settings then stay. Every rank must call this.
pub fn within_memory<T>(
    config: &mut Config,
    collective: &mut Collective,
    mut attempt: impl FnMut(&Config, &mut Collective) -> Result<T>,
) -> Result<T> {
    loop {
        let result = attempt(config, collective);
        let Some(&OutOfMemory { rows }) = result.as_ref().err().and_then(|error| error.downcast_ref()) else {
            return result;
        };
        if config.deterministic {
            return result.context("smaller passes would change the bits of a deterministic run");
        }
        // Ranks that measured their own memory may differ, and must decide alike.
        let [budget] = collective.max([config.micro_batch_tokens() as f64])?;
        // Only a sequence that is alone in its pass exceeds the budget, and that cannot be cut.
        if (2..=budget as usize).contains(&rows) {
            config.learner.micro_batch_tokens = config.micro_batch_tokens().min(rows / 2);
            warn!("{}; going on with learner.micro_batch_tokens={}", OutOfMemory { rows }, config.micro_batch_tokens());
        } else if collective.max([f64::from(!config.learner.activation_checkpointing)])? == [1.0] {
            config.learner.activation_checkpointing = true;
            warn!("{}; going on with learner.activation_checkpointing=true", OutOfMemory { rows });
        } else {
            return result;
        }
    }
}
