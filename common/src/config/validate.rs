//! Holds each setting to its range, and refuses the combinations that make no sense.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::{
    Algo, BasePrecision, Baseline, ClipAgainst, Config, Judge, Late, Place, Rule, SamplerPrecision, Staleness,
    Surrogate, Tis,
};

fn check_number(key: &str, value: f64, rule: Rule) -> Result<()> {
    match rule {
        Rule::Within { least, most } => {
            ensure!((least..=most).contains(&value), "`{key}` is {value}, and must be from {least} to {most}");
        }
        Rule::Positive => ensure!(value > 0.0, "`{key}` is {value}, and must be above 0"),
        _ => {}
    }
    Ok(())
}

impl Config {
    pub(super) fn check_ranges(&self) -> Result<()> {
        for (setting, value) in self.values() {
            if let Some(number) = value.as_float().or(value.as_integer().map(|whole| whole as f64)) {
                setting.rules.iter().try_for_each(|rule| check_number(&setting.key, number, *rule))?;
            }
        }
        ensure!(
            self.base_precision == BasePrecision::Auto || self.rollout.precision == SamplerPrecision::Auto,
            "the sampler takes the weights that `--base-precision` gives; leave out `rollout.precision`"
        );
        ensure!(
            !self.deterministic || self.rollout.precision != SamplerPrecision::Fp8,
            "products in FP8 may give a token other bits in another batch; use `rollout.precision=int8`"
        );
        ensure!(
            self.agent.is_empty() || (self.tools.is_empty() && self.env.is_empty()),
            "an agent calls its own tools; leave out `--tools` and `--env`, or `--agent`"
        );
        ensure!(
            self.env.taskset.is_none() || self.tools.is_empty(),
            "a taskset brings its own tools; leave out `--tools`"
        );
        ensure!(
            !self.reward.terms.is_empty() || self.has_own_prompts() || !self.teacher.is_empty(),
            "`reward` is empty, and no environment, agent or teacher takes its place"
        );
        let hosts = self.reward.terms.iter().filter_map(|term| match &term.judge {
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
        Ok(())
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
                self.single_node && self.gpus_per_rollout > 1,
                "`--single-node` is one process; leave out `--gpus-per-rollout`",
            ),
            (
                self.base_precision != BasePrecision::Auto && self.lora_rank == 0,
                "a quantized base is frozen, so `--base-precision` needs `--lora-rank` too",
            ),
            (
                self.sft.from_scratch && (!self.algo.is_supervised() || self.lora_rank > 0),
                "`sft.from_scratch` is for `launch sft` and `launch reward-model`, without LoRA",
            ),
            (
                self.algo != Algo::Ppo && (!self.critic.model.is_empty() || self.critic.warmup_steps > 0),
                "only PPO has a critic; add `--algo ppo`, or leave out the `critic` settings",
            ),
            (
                self.algo != Algo::Dpo && self.beta > 0.0,
                "`beta` is for `launch dpo`; the weight of the KL in RL is `--kl-beta`",
            ),
            (self.lora_rank == 0 && !self.lora.targets.is_empty(), "`lora.targets` needs `--lora-rank` too"),
        ])?;
        if self.algo.is_supervised() { self.check_supervised() } else { self.check_sampling().and(self.check_loss()) }
    }

    /// The same, for the sizes whose defaults follow from the model and the data.
    pub fn check_sizes(&self) -> Result<()> {
        ensure!(
            self.learner.minibatches <= self.prompts_per_step,
            "`learner.minibatches` is {}, and a step has only {} groups to divide; raise `prompts_per_step`",
            self.learner.minibatches,
            self.prompts_per_step
        );
        ensure!(
            self.critic.warmup_steps < self.steps,
            "`critic.warmup_steps` leaves the policy no step to learn in; lower it, or raise `steps`"
        );
        Ok(())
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
            (self.algo == Algo::Dpo && self.beta == 0.0, "DPO has no gradient at a `beta` of 0; try 0.1"),
            (self.algo == Algo::Dpo && self.kl_beta > 0.0, "DPO takes `--beta`, and no `--kl-beta`"),
            (
                self.algo == Algo::Dpo && self.sft.from_scratch,
                "DPO needs a trained model; leave out `sft.from_scratch`",
            ),
            (
                self.kl_beta > 0.0 || self.kl.watch || !self.pretrain.data.is_empty(),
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
        let lanes = self.rollout.lanes;
        let largest_group = self.demand().largest_group;
        ensure!(
            lanes == 0 || lanes >= largest_group,
            "`rollout.lanes` is {lanes}, and must be at least {largest_group} to hold one group"
        );
        refuse([
            (
                self.deterministic && (self.late != Late::Wait || !matches!(self.staleness, Staleness::Bounded(_))),
                "`--deterministic` needs `--late wait` and a finite `--staleness`, given as a number",
            ),
            (
                self.reward.terms.iter().all(|term| term.weight == 0.0)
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
        ])
    }
}

/// The first reason that applies.
fn refuse<const N: usize>(reasons: [(bool, &'static str); N]) -> Result<()> {
    reasons.into_iter().try_for_each(|(applies, reason)| if applies { bail!(reason) } else { Ok(()) })
}
