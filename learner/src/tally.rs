//! The metrics that a step's passes give, summed on each rank and then over the ranks. The sums stay on the
//! device until the step is over, since each read would wait for the pass that is under way.

use std::rc::Rc;

use anyhow::Result;
use stagger_common::Config;
use stagger_common::config::Tis;
use stagger_common::records::StepMetrics;
use stagger_model::{Mesh, download};
use tch::{Kind, Tensor};

use crate::objective::{Correction, Importance, Loss, LossSettings, Tokens, outside_trust_region, trust_step_scale};

/// The old probabilities below which a token is rare, and above which it is common.
const RARE: f64 = 0.2;
const COMMON: f64 = 0.8;

#[derive(Clone, Default)]
pub struct Tally {
    /// Of each update's gradient; absent where it was skipped.
    pub norms: Vec<Option<f64>>,
    pub critic_norms: Vec<Option<f64>>,
    pub rows: usize,
    policy_loss: Sums<1>,
    pub value_loss: Sums<1>,
    pub pretraining_loss: Sums<1>,
    pub teacher_kl: Sums<1>,
    /// Over some of the weights: the squares of their changes, and of their values.
    pub movement: Sums<2>,
    /// Tokens clipped from below and from above; then for rare and for common tokens with a positive advantage,
    /// how many were clipped from above and how many there were.
    clips: Sums<6>,
    /// Over the first epoch: tokens, KL, gap, importance ratio, its square, and truncated weights.
    mismatch: Sums<6>,
    trust: TrustSums,
    /// The gap and the importance ratio.
    largest: Option<Rc<Tensor>>,
}

/// Over a step's updates, on all ranks.
#[derive(Clone, Default)]
struct TrustSums {
    masked: f64,
    with_advantage: f64,
    scales: f64,
}

/// `N` running sums on the device.
#[derive(Clone, Default)]
pub struct Sums<const N: usize>(Option<Rc<Tensor>>);

impl<const N: usize> Sums<N> {
    pub fn add(&mut self, values: [&Tensor; N]) {
        let sums = Tensor::stack(&values.map(|values| values.detach().sum(Kind::Double)), 0);
        self.0 = Some(self.0.iter().fold(sums, |sums, earlier| sums + &**earlier).into());
    }

    pub fn read(&self) -> [f64; N] {
        read(self.0.as_deref())
    }
}

/// Zeros, where there was no pass.
fn read<const N: usize>(values: Option<&Tensor>) -> [f64; N] {
    values.map_or([0.0; N], |values| download::<f64>(values).try_into().expect("there are N values"))
}

impl Tally {
    /// Counts an update's tokens against the trust region, on all ranks, and returns what its rate is multiplied by.
    pub fn add_trust(&mut self, settings: &LossSettings, mesh: &mut Mesh, update: &[Tokens]) -> Result<f64> {
        if settings.correction.tis != Tis::Trust {
            return Ok(1.0);
        }
        let mut counts = Sums::default();
        for tokens in update {
            counts.add([&outside_trust_region(settings, tokens), &tokens.advantage.ne(0.0)]);
        }
        let [masked, with_advantage] = mesh.sum(counts.read())?;
        let scale = trust_step_scale(settings, masked / with_advantage.max(1.0));
        self.trust.masked += masked;
        self.trust.with_advantage += with_advantage;
        self.trust.scales += scale;
        Ok(scale)
    }

    pub fn add(&mut self, correction: Correction, tokens: &Tokens, loss: &Loss, first_epoch: bool) {
        self.policy_loss.add([&loss.total]);
        let Loss { clipped_low: low, clipped_high: high, .. } = loss;
        let rising = tokens.advantage.gt(0.0);
        let [rare, common] =
            [tokens.old.lt(RARE.ln()), tokens.old.gt(COMMON.ln())].map(|kind| kind.logical_and(&rising));
        self.clips.add([low, high, &high.logical_and(&rare), &rare, &high.logical_and(&common), &common]);
        if first_epoch {
            let log_ratio = &tokens.old - &tokens.sampler;
            let importance = Importance::new(correction, &log_ratio, &tokens.sequence);
            let gap = log_ratio.abs();
            let ratio = &importance.ratio;
            let none = gap.zeros_like();
            let kl = loss.kl.as_ref().unwrap_or(&none);
            self.mismatch.add([
                &gap.ones_like(),
                kl,
                &gap,
                ratio,
                &ratio.square(),
                &importance.is_truncated(correction.tis),
            ]);
            let largest = Tensor::stack(&[gap.max(), ratio.max()], 0);
            self.largest = Some(self.largest.iter().fold(largest, |largest, earlier| largest.fmax(earlier)).into());
        }
    }

    pub fn reduce(self, config: &Config, mesh: &mut Mesh) -> Result<StepMetrics> {
        let [[loss], [value_loss], [pretraining_loss], [teacher_kl]] =
            [&self.policy_loss, &self.value_loss, &self.pretraining_loss, &self.teacher_kl].map(Sums::read);
        let [changes, sizes] = self.movement.read();
        let [rows, loss, value_loss, pretraining_loss, teacher_kl, changes, sizes] =
            mesh.sum([self.rows as f64, loss, value_loss, pretraining_loss, teacher_kl, changes, sizes])?;
        let [low, high, rare_clipped, rare, common_clipped, common] = mesh.sum(self.clips.read())?;
        let [tokens, kl, gap, ratio, ratio_squared, truncated] = mesh.sum(self.mismatch.read())?;
        let [largest_gap, largest_ratio] = mesh.max(read(self.largest.as_deref()))?;
        let finite = |value: f64| value.is_finite().then_some(value);
        let measured = |value: f64| finite(value).filter(|_| tokens > 0.0);
        // What the user's own loss clips is not known.
        let clipped = |share: f64| measured(share).filter(|_| config.loss.function.is_empty());
        let updates = self.norms.len() as f64;
        let seen = tokens * config.learner.epochs as f64;
        let applied: Vec<f64> = self.norms.iter().flatten().copied().collect();
        Ok(StepMetrics {
            loss: measured(loss / updates),
            value_loss: finite(value_loss / self.critic_norms.len() as f64),
            pretrain_loss: finite(pretraining_loss / updates).filter(|_| !config.pretrain.data.is_empty()),
            grad_norm: finite(applied.iter().sum::<f64>() / applied.len() as f64),
            update_ratio: finite((changes / sizes).sqrt()),
            kl: measured(kl / tokens).filter(|_| config.has_reference()),
            teacher_kl: measured(teacher_kl / tokens).filter(|_| !config.teacher.is_empty()),
            clip_share: clipped((low + high) / seen),
            clip_low_share: clipped(low / seen),
            clip_high_share: clipped(high / seen),
            clip_high_rare_share: clipped(rare_clipped / rare),
            clip_high_common_share: clipped(common_clipped / common),
            logprob_gap_mean: measured(gap / tokens),
            logprob_gap_max: measured(largest_gap),
            is_ess: measured(ratio * ratio / ratio_squared / tokens),
            is_ratio_max: measured(largest_ratio),
            is_truncated_share: measured(truncated / tokens),
            trust_masked_share: finite(self.trust.masked / self.trust.with_advantage),
            trust_step_scale: finite(self.trust.scales / updates).filter(|_| self.trust.scales > 0.0),
            computed_tokens: rows as u64,
            skipped_updates: self.norms.iter().chain(&self.critic_norms).filter(|norm| norm.is_none()).count() as u64,
            ..StepMetrics::default()
        })
    }
}
