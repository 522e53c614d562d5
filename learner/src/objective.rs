//! The whole loss. Every tensor is `[tokens]`, over the completion tokens of one micro-batch.

use stagger_common::Config;
use stagger_common::config::{self, ClipAgainst, Distill, Estimator, Place, Surrogate, Tis};
use tch::{Kind, Tensor};

/// Log-ratios are clamped to this before any exponential, so that no gradient overflows.
pub(crate) const MAX_LOG_RATIO: f64 = 20.0;

#[derive(Clone)]
pub struct LossSettings {
    pub loss: config::Loss,
    pub correction: Correction,
    /// Of the KL in the loss.
    pub kl_weight: f64,
    pub kl_estimator: Estimator,
}

/// How a token is weighed for having been drawn by other weights than the learner's.
#[derive(Clone, Copy)]
pub struct Correction {
    pub tis: Tis,
    pub cap: f64,
    /// A weight above the cap becomes 0, and not the cap.
    pub masks: bool,
}

impl LossSettings {
    pub fn of(config: &Config) -> Self {
        Self {
            loss: config.loss.clone(),
            correction: Correction::of(config),
            kl_weight: config.kl_weight(Place::Loss),
            kl_estimator: config.kl.estimator,
        }
    }
}

impl Correction {
    pub fn of(config: &Config) -> Self {
        Self { tis: config.tis, cap: config.tis_cap, masks: config.loss.tis_mask }
    }
}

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
    /// Where the ratio was clipped: from below, and from above.
    pub clipped_low: Tensor,
    pub clipped_high: Tensor,
    pub kl: Option<Tensor>,
}

/// `-w surrogate(r, A) + beta KL - bonus H`, where `r = policy / old`, and `w` corrects for `old / sampler`.
pub fn loss(settings: &LossSettings, policy: &Tensor, entropy: Option<&Tensor>, tokens: &Tokens) -> Loss {
    let Tokens { sampler, old, advantage, share, sequence, .. } = tokens;
    let config::Loss { surrogate, clip_against, clip_low, clip_high, dual_clip, .. } = settings.loss;
    let mut log_ratio = policy - if clip_against == ClipAgainst::Old { old } else { sampler };
    if surrogate == Surrogate::Gspo {
        log_ratio = by_sequence(&log_ratio, sequence) / by_sequence(&old.ones_like(), sequence);
    }
    let ratio = clamp(log_ratio).exp();
    let low = 1.0 - clip_low;
    let high = 1.0 + clip_high;
    let bounded = match surrogate {
        Surrogate::Cispo => ratio.clamp(low, high),
        // The same as min(r A, clip(r) A): a ratio is held only on the side that its advantage pushes it to.
        _ => ratio.clamp_max(high).where_self(&advantage.ge(0.0), &ratio.clamp(low, dual_clip)),
    };
    let gain = if surrogate == Surrogate::Cispo { bounded.detach() * policy } else { bounded.shallow_clone() };
    let (penalties, kl) = penalties(settings, policy, entropy, tokens);
    let per_token = penalties.iter().fold(-correction(settings, tokens) * gain * advantage, |sum, term| sum + term);
    let clipped_low = bounded.gt_tensor(&ratio).logical_and(&advantage.ne(0.0));
    let clipped_high = bounded.lt_tensor(&ratio).logical_and(&advantage.ne(0.0));
    Loss { total: (per_token * share).sum(policy.kind()), clipped_low, clipped_high, kl }
}

/// `w`: each token's weight for having been drawn by other weights than `old`'s.
pub(crate) fn correction(settings: &LossSettings, tokens: &Tokens) -> Tensor {
    let Tokens { sampler, old, advantage, sequence, .. } = tokens;
    let weight = Importance::new(settings.correction, &(old - sampler), sequence).weight;
    if settings.correction.tis != Tis::Trust {
        return weight;
    }
    // A good token that the learner has made rarer keeps its whole pull. Its ratio would weaken just that.
    let fading = advantage.gt(0.0).logical_and(&old.lt_tensor(sampler));
    weight.masked_fill(&fading, 1.0).masked_fill(&outside_trust_region(settings, tokens), 0.0)
}

/// Whichever there are of `beta KL` and `-bonus H`, and the KL itself.
pub(crate) fn penalties(
    settings: &LossSettings,
    policy: &Tensor,
    entropy: Option<&Tensor>,
    tokens: &Tokens,
) -> (Vec<Tensor>, Option<Tensor>) {
    let kl = tokens.reference.as_ref().map(|reference| match (settings.kl_estimator, clamp(policy - reference)) {
        (Estimator::K1, gap) => gap,
        (Estimator::K2, gap) => gap.square() / 2.0,
        (Estimator::K3, gap) => (-&gap).expm1() + gap,
    });
    let of_kl = kl.as_ref().map(|kl| kl * settings.kl_weight);
    (of_kl.into_iter().chain(entropy.map(|entropy| -entropy * settings.loss.entropy_bonus)).collect(), kl)
}

/// Adds a teacher's pull to the advantages, and returns each token's estimate of the reverse KL, `log(old / teacher)`.
/// With its negative as the advantage, the policy gradient is that of the KL at each of the student's own prefixes.
pub(crate) fn distill(settings: &Distill, tokens: &mut Tokens, teacher: &Tensor) -> Tensor {
    let kl = &tokens.old - teacher;
    tokens.advantage = &tokens.advantage * settings.reward_weight - clamp(kl.shallow_clone()) * settings.weight;
    kl
}

/// The tokens whose probability has already moved from the sampler's by more than the radius, the way that their
/// advantage pushes it. Those that would pull it back are inside.
pub(crate) fn outside_trust_region(settings: &LossSettings, Tokens { sampler, old, advantage, .. }: &Tokens) -> Tensor {
    ((old.exp() - sampler.exp()) * advantage.sign()).gt(settings.loss.trust_radius)
}

/// What an update's rate is multiplied by, given the share of its tokens that are outside the trust region. Masking alone
/// would not slow the drift, since Adam takes steps of one size however little gradient is left.
pub(crate) fn trust_step_scale(settings: &LossSettings, masked_share: f64) -> f64 {
    1.0 / (1.0 + masked_share / settings.loss.trust_halving_share)
}

/// What the critic's loss needs for each token besides its value now.
pub struct ValueTargets {
    /// Its value before this step.
    pub old: Tensor,
    pub returns: Tensor,
    pub share: Tensor,
}

/// The critic's loss: half the larger squared error, of the value as it is and as clipped around the old one.
pub fn critic_loss(clip: f64, values: &Tensor, ValueTargets { old, returns, share }: &ValueTargets) -> Tensor {
    let clipped = old + (values - old).clamp(-clip, clip);
    ((values - returns).square().maximum(&(clipped - returns).square()) * share).sum(values.kind()) / 2.0
}

/// Bradley and Terry's loss over every pair in a ranking, as a mean. `scores` is `[texts]`, from the best down.
pub fn ranking_loss(scores: &Tensor) -> Tensor {
    -margins(scores).log_sigmoid().mean(scores.kind())
}

/// For each pair in a ranking, the better text's score less the worse one's.
pub fn margins(scores: &Tensor) -> Tensor {
    let count = scores.size()[0];
    let pairs = Tensor::triu_indices(count, count, 1, (Kind::Int64, scores.device()));
    scores.index_select(0, &pairs.get(0)) - scores.index_select(0, &pairs.get(1))
}

pub struct Importance {
    /// Before any cap: the token's own ratio, or its sequence's in the `seq` modes.
    pub ratio: Tensor,
    pub weight: Tensor,
}

impl Importance {
    /// From each token's `log(learner / sampler)`.
    pub fn new(Correction { tis, cap, masks }: Correction, log_ratio: &Tensor, sequence: &Tensor) -> Self {
        let log_ratio = match tis {
            Tis::None | Tis::Token | Tis::TokenTis | Tis::Trust => log_ratio.shallow_clone(),
            Tis::Seq | Tis::SeqTis => by_sequence(log_ratio, sequence),
        };
        let ratio = clamp(log_ratio).exp();
        let weight = match tis {
            Tis::None => ratio.ones_like(),
            Tis::Token | Tis::Seq => ratio.shallow_clone(),
            Tis::TokenTis | Tis::SeqTis | Tis::Trust if masks => ratio.masked_fill(&ratio.gt(cap), 0.0),
            Tis::TokenTis | Tis::SeqTis | Tis::Trust => ratio.clamp_max(cap),
        };
        Self { ratio, weight }
    }

    /// Whether the cap touched each token.
    pub fn is_truncated(&self, tis: Tis) -> Tensor {
        let capped = matches!(tis, Tis::TokenTis | Tis::SeqTis | Tis::Trust);
        self.weight.lt_tensor(if capped { &self.ratio } else { &self.weight })
    }
}

/// For each token, the sum over its sequence.
fn by_sequence(values: &Tensor, sequence: &Tensor) -> Tensor {
    values.zeros_like().index_add(0, sequence, values).index_select(0, sequence)
}

fn clamp(log_ratio: Tensor) -> Tensor {
    log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
}
