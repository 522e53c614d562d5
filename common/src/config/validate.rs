//! The range of each setting, and the combinations that make no sense.

use std::fmt::Display;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};

use super::{ClipAgainst, Config, Late, Staleness, Tis};

fn within<T: PartialOrd + Display>(key: &str, value: T, range: RangeInclusive<T>) -> Result<()> {
    ensure!(range.contains(&value), "`{key}` is {value}, and must be from {} to {}", range.start(), range.end());
    Ok(())
}

fn positive(key: &str, value: f64) -> Result<()> {
    ensure!(value > 0.0, "`{key}` is {value}, and must be above 0");
    Ok(())
}

impl Config {
    pub(super) fn check_ranges(&self) -> Result<()> {
        const MANY: usize = 1_000_000;
        for (key, value, range) in [
            ("rollouts", self.rollouts, 1..=4096),
            ("learners", self.learners, 1..=4096),
            ("threads", self.threads, 0..=1024),
            ("prompts_per_step", self.prompts_per_step, 1..=MANY),
            ("group_size", self.group_size, 1..=4096),
            ("max_new_tokens", self.max_new_tokens, 1..=MANY),
            ("prompts.max_tokens", self.prompts.max_tokens, 1..=MANY),
            ("learner.epochs", self.learner.epochs, 1..=1000),
            ("learner.minibatches", self.learner.minibatches, 1..=MANY),
            ("learner.micro_batch_tokens", self.learner.micro_batch_tokens, 1..=MANY),
            ("learner.keep_checkpoints", self.learner.keep_checkpoints, 1..=MANY),
            ("rollout.lanes", self.rollout.lanes, 0..=MANY),
            ("eval.prompts", self.eval.prompts, 1..=MANY),
            ("eval.samples", self.eval.samples, 1..=4096),
        ] {
            within(key, value, range)?;
        }
        within("steps", self.steps, 1..=1_000_000_000)?;
        within("rollout.run_ahead", self.rollout.run_ahead, 0..=1_000_000)?;
        for (key, value, range) in [
            ("lr", self.lr, 0.0..=1.0),
            ("kl_beta", self.kl_beta, 0.0..=1e6),
            ("temperature", self.temperature, 0.0..=100.0),
            ("loss.clip_low", self.loss.clip_low, 0.0..=1.0),
            ("loss.clip_high", self.loss.clip_high, 0.0..=f64::INFINITY),
            ("optimizer.beta1", self.optimizer.beta1, 0.0..=0.999_999),
            ("optimizer.beta2", self.optimizer.beta2, 0.0..=0.999_999),
            ("optimizer.weight_decay", self.optimizer.weight_decay, 0.0..=100.0),
            ("learner.timeout_s", self.learner.timeout_s, 0.1..=1e6),
            ("rollout.lease_timeout_s", self.rollout.lease_timeout_s, 0.1..=1e6),
            ("eval.temperature", self.eval.temperature, 0.0..=100.0),
            ("sft.target_accuracy", self.sft.target_accuracy, 0.0..=1.0),
        ] {
            within(key, value, range)?;
        }
        positive("tis_cap", self.tis_cap)?;
        positive("optimizer.eps", self.optimizer.eps)?;
        positive("optimizer.max_grad_norm", self.optimizer.max_grad_norm)?;
        positive("rollout.cache_gb", self.rollout.cache_gb)
    }

    /// Refuses settings that are in range, but that reinforcement learning cannot use.
    pub fn check_for_training(&self) -> Result<()> {
        ensure!(
            self.temperature >= 0.01,
            "training needs a `temperature` of at least 0.01, not {}: greedy samples have no gradient; try 1",
            self.temperature
        );
        ensure!(self.group_size >= 2, "GRPO compares the completions of a prompt, so `group_size` must be at least 2");
        ensure!(
            self.learner.minibatches <= self.prompts_per_step,
            "`learner.minibatches` is {}, and a step has only {} groups to divide; raise `prompts_per_step`",
            self.learner.minibatches,
            self.prompts_per_step
        );
        let largest_group = self.group_size.max(self.eval.samples);
        ensure!(
            self.lanes() >= largest_group,
            "`rollout.lanes` is {}, and must be at least {largest_group} to hold one group",
            self.lanes()
        );
        ensure!(
            self.loss.clip_against == ClipAgainst::Old || self.tis == Tis::None,
            "`loss.clip_against = sampler` already puts the sampler in the ratio; add `--tis none`"
        );
        ensure!(
            !self.deterministic || (self.late == Late::Wait && self.staleness != Staleness::Unbounded),
            "`--deterministic` needs `--late wait` and a finite `--staleness`"
        );
        ensure!(
            self.tls.certificate.is_empty() == self.tls.key.is_empty(),
            "TLS needs both `tls.certificate` and `tls.key`"
        );
        ensure!(
            !self.single_node || (self.rollouts, self.learners) == (1, 1),
            "`--single-node` is one process; leave out `--rollouts` and `--learners`"
        );
        Ok(())
    }
}
