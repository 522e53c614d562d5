//! The whole loss. Every tensor is `[tokens]`, over the completion tokens of one micro-batch.

use stagger_common::Config;
use stagger_common::config::{ClipAgainst, Tis};
use tch::{Kind, Tensor};

/// Log-ratios are clamped to this before any exponential, so that no gradient overflows.
const MAX_LOG_RATIO: f64 = 20.0;

/// All that the loss needs besides the policy's own log-probabilities. None of it has a gradient.
pub struct Tokens {
    /// Log-probabilities: as drawn, by the learner before this step, and by the starting model.
    pub sampler: Tensor,
    pub old: Tensor,
    pub reference: Option<Tensor>,
    pub advantage: Tensor,
    /// The token's weight in the mean over the whole update, on all ranks.
    pub share: Tensor,
    /// The index of the token's completion within this micro-batch.
    pub sequence: Tensor,
}

pub struct Loss {
    /// This micro-batch's part of the update's loss.
    pub total: Tensor,
    /// Where clipping silenced the token's gradient.
    pub clipped: Tensor,
    pub kl: Option<Tensor>,
}

/// `-w min(r A, clip(r) A) + beta KL`, where `r = policy / old`, and `w` corrects for `old / sampler`.
pub fn loss(config: &Config, policy: &Tensor, tokens: &Tokens) -> Loss {
    let Tokens { sampler, old, reference, advantage, share, sequence } = tokens;
    let weight = Importance::new(config.tis, config.tis_cap, &(old - sampler), sequence).weight;
    let ratio = clamp(policy - if config.loss.clip_against == ClipAgainst::Old { old } else { sampler }).exp();
    let plain = &ratio * advantage;
    let cautious = ratio.clamp(1.0 - config.loss.clip_low, 1.0 + config.loss.clip_high) * advantage;
    let clipped = cautious.lt_tensor(&plain);
    let mut per_token = -weight * cautious.where_self(&clipped, &plain);

    // Schulman's k3 estimator.
    let kl = reference.as_ref().map(|reference| clamp(reference - policy)).map(|gap| gap.exp() - gap - 1.0);
    if let Some(kl) = &kl {
        per_token += kl * config.kl_beta;
    }
    Loss { total: (per_token * share).sum(policy.kind()), clipped, kl }
}

pub struct Importance {
    /// Before any cap: the token's own ratio, or its sequence's in the `seq` modes.
    pub ratio: Tensor,
    pub weight: Tensor,
}

impl Importance {
    /// From each token's `log(learner / sampler)`.
    pub fn new(tis: Tis, cap: f64, log_ratio: &Tensor, sequence: &Tensor) -> Self {
        let log_ratio = match tis {
            Tis::None | Tis::Token | Tis::TokenTis => log_ratio.shallow_clone(),
            Tis::Seq | Tis::SeqTis => {
                log_ratio.zeros_like().index_add(0, sequence, log_ratio).index_select(0, sequence)
            }
        };
        let ratio = clamp(log_ratio).exp();
        let weight = match tis {
            Tis::None => ratio.ones_like(),
            Tis::Token | Tis::Seq => ratio.shallow_clone(),
            Tis::TokenTis | Tis::SeqTis => ratio.clamp_max(cap),
        };
        Self { ratio, weight }
    }

    /// How many tokens the cap touched.
    pub fn truncated(&self, tis: Tis) -> f64 {
        let capped = matches!(tis, Tis::TokenTis | Tis::SeqTis);
        if capped { self.weight.lt_tensor(&self.ratio).sum(Kind::Double).double_value(&[]) } else { 0.0 }
    }
}

fn clamp(log_ratio: Tensor) -> Tensor {
    log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
}
