//! The range of each setting, and the combinations that make no sense.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};

use super::{Algo, Baseline, ClipAgainst, Config, Judge, Late, Place, Precision, Staleness, Surrogate, Tis};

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
            ("max_turns", self.max_turns, 1..=10_000),
            ("episodes.max_tokens", self.episodes.max_tokens, 0..=MANY),
            ("episodes.max_tool_chars", self.episodes.max_tool_chars, 1..=MANY),
            ("episodes.in_flight", self.episodes.in_flight, 1..=16_384),
            ("episodes.python_workers", self.episodes.python_workers, 1..=1024),
            ("prompts.max_tokens", self.prompts.max_tokens, 1..=MANY),
            ("learner.epochs", self.learner.epochs, 1..=1000),
            ("learner.minibatches", self.learner.minibatches, 1..=MANY),
            ("learner.micro_batch_tokens", self.learner.micro_batch_tokens, 0..=MANY),
            ("learner.keep_checkpoints", self.learner.keep_checkpoints, 1..=MANY),
            ("rollout.lanes", self.rollout.lanes, 0..=MANY),
            ("lora_rank", self.lora_rank, 0..=4096),
            ("rewards.python_workers", self.rewards.python_workers, 1..=1024),
            ("rewards.http_concurrency", self.rewards.http_concurrency, 1..=1024),
            ("pretrain.rows", self.pretrain.rows, 1..=MANY),
            ("eval.prompts", self.eval.prompts, 1..=MANY),
            ("eval.samples", self.eval.samples, 1..=4096),
        ] {
            within(key, value, range)?;
        }
        within("steps", self.steps, 1..=1_000_000_000)?;
        within("rewards.max_failures", self.rewards.max_failures, 1..=1_000_000_000)?;
        within("rollout.run_ahead", self.rollout.run_ahead, 0..=1_000_000)?;
        for (key, value, range) in [
            ("lr", self.lr, 0.0..=1.0),
            ("passes", self.passes, 0.0..=1e6),
            ("curriculum.rest_passes", self.curriculum.rest_passes, 0.0..=1e6),
            ("distill.weight", self.distill.weight, 0.0..=1e6),
            ("distill.reward_weight", self.distill.reward_weight, 0.0..=1e6),
            ("kl_beta", self.kl_beta, 0.0..=1e6),
            ("temperature", self.temperature, 0.0..=100.0),
            ("loss.clip_low", self.loss.clip_low, 0.0..=1.0),
            ("loss.clip_high", self.loss.clip_high, 0.0..=f64::INFINITY),
            ("loss.trust_radius", self.loss.trust_radius, 1e-6..=1.0),
            ("loss.trust_halving_share", self.loss.trust_halving_share, 1e-6..=f64::INFINITY),
            ("loss.dual_clip", self.loss.dual_clip, 1.0..=f64::INFINITY),
            ("loss.entropy_bonus", self.loss.entropy_bonus, 0.0..=100.0),
            ("advantage.gamma", self.advantage.gamma, 0.0..=1.0),
            ("advantage.lambda", self.advantage.lambda, 0.0..=1.0),
            ("advantage.overlong_share", self.advantage.overlong_share, 0.0..=1.0),
            ("advantage.overlong_penalty", self.advantage.overlong_penalty, 0.0..=1e6),
            ("critic.lr", self.critic.lr, 0.0..=1.0),
            ("pretrain.weight", self.pretrain.weight, 0.0..=1e6),
            ("lora.alpha", self.lora.alpha, 1e-6..=1e6),
            ("rewards.timeout_s", self.rewards.timeout_s, 0.01..=1e6),
            ("episodes.tool_timeout_s", self.episodes.tool_timeout_s, 0.01..=1e6),
            ("episodes.timeout_s", self.episodes.timeout_s, 0.01..=1e6),
            ("optimizer.beta1", self.optimizer.beta1, 0.0..=0.999_999),
            ("optimizer.beta2", self.optimizer.beta2, 0.0..=0.999_999),
            ("optimizer.weight_decay", self.optimizer.weight_decay, 0.0..=100.0),
            ("learner.timeout_s", self.learner.timeout_s, 0.1..=1e6),
            ("rollout.cache_gb", self.rollout.cache_gb, 0.0..=f64::INFINITY),
            ("rollout.lease_timeout_s", self.rollout.lease_timeout_s, 0.1..=1e6),
            ("eval.temperature", self.eval.temperature, 0.0..=100.0),
            ("sft.target_accuracy", self.sft.target_accuracy, 0.0..=1.0),
        ] {
            within(key, value, range)?;
        }
        positive("tis_cap", self.tis_cap)?;
        positive("critic.clip", self.critic.clip)?;
        ensure!(
            self.rollout.precision != Precision::Bf16Pure,
            "`rollout.precision` cannot be bf16-pure, which is about the optimizer; use bf16"
        );
        ensure!(
            serde_json::from_str::<serde_json::Map<_, _>>(&self.prompts.variables).is_ok(),
            r#"`prompts.variables` must be a JSON object, such as {{"enable_thinking": false}}"#
        );
        self.check_episodes()?;
        self.python_loss().and(self.python_advantage())?;
        let terms = self.reward_terms()?;
        let hosts = terms.iter().filter_map(|term| match &term.judge {
            Judge::Http(url) => url.split(['/', '?']).nth(2),
            _ => None,
        });
        ensure!(
            self.rewards.http_headers.is_empty() || hosts.collect::<BTreeSet<_>>().len() < 2,
            "`rewards.http_headers` would go to several hosts; call all but one from a Python reward"
        );
        let address = &self.prometheus.address;
        ensure!(
            address.is_empty() || address.parse::<std::net::SocketAddr>().is_ok(),
            "`prometheus.address` is {address:?}, and must be an IP address with a port, such as 0.0.0.0:9100"
        );
        positive("optimizer.eps", self.optimizer.eps)?;
        positive("optimizer.max_grad_norm", self.optimizer.max_grad_norm)
    }

    /// Refuses settings that are each in range, but that make no sense together.
    pub fn check_for_training(&self) -> Result<()> {
        refuse([
            (
                self.tls.certificate.is_empty() != self.tls.key.is_empty()
                    || (self.tls.key.is_empty() && !self.tls.authority.is_empty()),
                "TLS needs both `tls.certificate` and `tls.key`",
            ),
            (
                self.rollout.relay_fanout > 0 && !self.tls.key.is_empty(),
                "servers have no certificates, so they cannot relay under TLS; leave out `rollout.relay_fanout`",
            ),
            (
                self.single_node && (self.rollouts, self.learners) != (1, 1),
                "`--single-node` is one process; leave out `--rollouts` and `--learners`",
            ),
            (
                self.sft.from_scratch && (!self.algo.is_supervised() || self.lora_rank > 0),
                "`sft.from_scratch` is for `launch sft` and `launch reward-model`, without LoRA",
            ),
            (
                self.algo != Algo::Ppo && (!self.critic.model.is_empty() || self.critic.warmup_steps > 0),
                "only PPO has a critic; add `--algo ppo`, or leave out the `critic` settings",
            ),
            (self.lora_rank == 0 && !self.lora.targets.is_empty(), "`lora.targets` needs `--lora-rank` too"),
        ])?;
        if self.algo.is_supervised() { self.check_supervised() } else { self.check_sampling().and(self.check_loss()) }
    }

    fn check_supervised(&self) -> Result<()> {
        refuse([
            (self.has_episodes(), "supervised training plays no episodes; leave out `--tools`, `--env` and `--agent`"),
            (
                !(self.teacher.is_empty() && self.loss.function.is_empty() && self.advantage.function.is_empty()),
                "supervised training has its own loss; leave out `--teacher`, `--loss` and `--advantage`",
            ),
            (self.curriculum.rest_passes > 0.0, "a curriculum goes by rewards; leave out `curriculum.rest_passes`"),
            (self.rollouts > 1, "supervised training samples nothing; leave out `--rollouts`"),
            (
                self.has_reference() || !self.pretrain.data.is_empty(),
                "supervised training has no KL and no second loss; leave out `--kl-beta` and `pretrain.data`",
            ),
            (
                (self.learner.epochs, self.learner.minibatches) != (1, 1),
                "supervised training makes one update a step; set `--steps` for more passes over the data",
            ),
            (self.sft.target_accuracy > 0.0 && self.eval.every == 0, "`sft.target_accuracy` needs `eval.every` too"),
            (
                self.algo == Algo::RewardModel && self.lora_rank > 0,
                "a reward model's new head has no base to adapt; leave out `--lora-rank`",
            ),
        ])
    }

    fn check_sampling(&self) -> Result<()> {
        ensure!(
            self.temperature >= 0.01,
            "training needs a `temperature` of at least 0.01, not {}: greedy samples have no gradient; try 1",
            self.temperature
        );
        ensure!(
            self.learner.minibatches <= self.prompts_per_step,
            "`learner.minibatches` is {}, and a step has only {} groups to divide; raise `prompts_per_step`",
            self.learner.minibatches,
            self.prompts_per_step
        );
        let largest_group = self.largest_group();
        ensure!(
            self.lanes() >= largest_group,
            "`rollout.lanes` is {}, and must be at least {largest_group} to hold one group",
            self.lanes()
        );
        refuse([
            (
                self.deterministic && (self.late != Late::Wait || self.staleness == Staleness::Unbounded),
                "`--deterministic` needs `--late wait` and a finite `--staleness`",
            ),
            (
                self.reward_terms()?.iter().all(|term| term.weight == 0.0)
                    && !self.has_own_prompts()
                    && !self.is_unrewarded(),
                "every reward has weight 0, so nothing would be learned; give one a weight",
            ),
            (
                self.is_unrewarded()
                    && (self.eval.patience > 0 || self.advantage.filter_flat || self.curriculum.rest_passes > 0.0),
                "`eval.patience`, `advantage.filter_flat` and a curriculum go by rewards; add a `--reward`",
            ),
            (self.sft.target_accuracy > 0.0, "`sft.target_accuracy` is for supervised training; leave it out"),
        ])
    }

    fn check_loss(&self) -> Result<()> {
        let Self { advantage, loss, .. } = self;
        let by_group = advantage.baseline != Baseline::None;
        let is_rewarded = self.teacher.is_empty() || self.distill.reward_weight > 0.0;
        let compares = by_group && is_rewarded && advantage.function.is_empty();
        refuse([
            (
                !advantage.function.is_empty() && !by_group,
                "`--advantage` takes the place of a group's baseline, so it does not go with PPO or `baseline=none`",
            ),
            (
                !is_rewarded && self.kl_weight(Place::Reward) > 0.0,
                "a KL in the reward would be dropped with it; set `kl.place=loss`, or `distill.reward_weight=1`",
            ),
            (self.algo == Algo::Ppo && by_group, "PPO's baseline is its critic; set `advantage.baseline=none`"),
            (
                self.group_size < 2 && (compares || advantage.filter_flat || self.curriculum.rest_passes > 0.0),
                "these settings compare the completions of a prompt, so `group_size` must be at least 2",
            ),
            (
                advantage.divide_by_std && !by_group,
                "`advantage.divide_by_std` needs a group's baseline; turn it off, and see `advantage.whiten`",
            ),
            (advantage.gamma < 1.0 && by_group, "`advantage.gamma` discounts by token, so it needs `baseline=none`"),
            (
                loss.clip_against == ClipAgainst::Sampler && self.tis != Tis::None,
                "`loss.clip_against = sampler` already puts the sampler in the ratio; add `--tis none`",
            ),
            (
                loss.tis_mask && !matches!(self.tis, Tis::TokenTis | Tis::SeqTis | Tis::Trust),
                "`loss.tis_mask` acts at the cap, so it needs `--tis token-tis`, `seq-tis` or `trust`",
            ),
            (
                loss.surrogate == Surrogate::Cispo && loss.dual_clip.is_finite(),
                "CISPO silences no token, so it has no dual clip; leave out `loss.dual_clip`",
            ),
            (
                self.critic.warmup_steps >= self.steps,
                "`critic.warmup_steps` leaves the policy no step to learn in; lower it, or raise `steps`",
            ),
        ])
    }
}

/// The first reason that applies.
fn refuse<const N: usize>(reasons: [(bool, &'static str); N]) -> Result<()> {
    reasons.into_iter().try_for_each(|(applies, reason)| if applies { bail!(reason) } else { Ok(()) })
}
