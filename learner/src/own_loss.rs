//! The user's Python loss in the place of the surrogate. What it does not take by name is still done around it: the
//! correction for stale samples, and the KL.

use anyhow::Result;
use stagger_common::Config;
use stagger_common::config::Tis;
use stagger_model::{download, upload};
use stagger_task::{LossInputs, PythonLoss};
use tch::{Kind, Tensor};

use crate::objective::{Loss, LossSettings, Tokens, correction, penalties};

pub struct OwnLoss {
    function: PythonLoss,
    /// The run's, without what the function does itself.
    pub settings: LossSettings,
}

impl OwnLoss {
    pub fn load(config: &Config) -> Result<Option<Self>> {
        Ok(PythonLoss::load(config)?.map(|function| {
            let mut settings = LossSettings::of(config);
            if function.takes_sampler() {
                settings.correction.tis = Tis::None;
            }
            if function.takes_reference() {
                settings.kl_weight = 0.0;
            }
            Self { function, settings }
        }))
    }

    /// As [`crate::objective::loss`].
    pub fn loss(&mut self, policy: &Tensor, entropy: Option<&Tensor>, tokens: &Tokens) -> Result<Loss> {
        let numbers = |tensor: &Tensor| download::<f32>(&tensor.detach().to_kind(Kind::Float));
        let inputs = LossInputs {
            logprobs: numbers(policy),
            old_logprobs: numbers(&tokens.old),
            sampler_logprobs: numbers(&tokens.sampler),
            reference_logprobs: tokens.reference.as_ref().map(numbers).unwrap_or_default(),
            advantages: numbers(&tokens.advantage),
            sequence: numbers(&tokens.sequence),
            weights: numbers(&(correction(&self.settings, tokens) * &tokens.share)),
        };
        // A pass that overflowed is not the function's fault. Its update is skipped, as under the built-in loss.
        let (value, gradient) = if inputs.logprobs.iter().chain(&inputs.weights).all(|number| number.is_finite()) {
            self.function.differentiate(&inputs)?
        } else {
            (f64::NAN, vec![f32::NAN; inputs.logprobs.len()])
        };
        // This has the function's value, and its gradient.
        let gradient = upload(&Tensor::from_slice(&gradient), policy.device());
        let own = ((policy - policy.detach()) * gradient).sum(policy.kind()) + value;
        let (penalties, kl) = penalties(&self.settings, policy, entropy, tokens);
        let total = penalties.iter().fold(own, |sum, term| sum + (term * &tokens.share).sum(policy.kind()));
        let nowhere = || tokens.advantage.zeros_like().to_kind(Kind::Bool);
        Ok(Loss { total, clipped_low: nowhere(), clipped_high: nowhere(), kl })
    }
}
