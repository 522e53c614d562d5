//! What a learner does when a pass does not fit its memory after all.

use anyhow::{Context, Result};
use stagger_common::Config;
use stagger_model::{Keep, Mesh, OutOfMemory};
use tracing::warn;

/// How much memory a pass may take.
#[derive(Clone, Copy, PartialEq)]
pub struct Economy {
    pub micro_batch_tokens: usize,
    /// The parts of an episode that mostly repeat each other stay in one pass up to this, which a plan leaves room for.
    pub longest_episode: usize,
    pub keep: Keep,
    is_deterministic: bool,
}

impl Economy {
    pub fn of(config: &Config) -> Self {
        Self {
            micro_batch_tokens: config.micro_batch_tokens(),
            longest_episode: if config.has_episodes() {
                config.prompts.max_tokens + config.longest_sample()
            } else {
                0
            },
            keep: if config.learner.activation_checkpointing { Keep::Input } else { Keep::Activations },
            is_deterministic: config.deterministic,
        }
    }

    /// Repeats `attempt` more frugally until its passes fit, and then stays that frugal. Every rank must call this.
    pub fn fit<T>(&mut self, mesh: &mut Mesh, mut attempt: impl FnMut(Self, &mut Mesh) -> Result<T>) -> Result<T> {
        loop {
            let result = attempt(*self, mesh);
            let Some(&OutOfMemory { rows }) = result.as_ref().err().and_then(|error| error.downcast_ref()) else {
                return result;
            };
            if self.is_deterministic {
                return result.context("smaller passes would change the bits of a deterministic run");
            }
            // Ranks that measured their own memory may differ, and must decide alike.
            let [budget] = mesh.max([self.micro_batch_tokens as f64])?;
            // Only a sequence that is alone in its pass exceeds the budget.
            if (2..=budget as usize).contains(&rows) {
                self.micro_batch_tokens = self.micro_batch_tokens.min(rows / 2);
                warn!("{}; going on with learner.micro_batch_tokens={}", OutOfMemory { rows }, self.micro_batch_tokens);
            } else if mesh.max([f64::from(self.keep == Keep::Activations)])? == [1.0] {
                self.keep = Keep::Input;
                warn!("{}; going on with learner.activation_checkpointing=true", OutOfMemory { rows });
            } else if std::mem::take(&mut self.longest_episode) > 0 {
                warn!("{}; going on with episodes in smaller pieces", OutOfMemory { rows });
            } else {
                return result;
            }
        }
    }
}
