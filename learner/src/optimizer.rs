//! AdamW over flat slices, and the learning-rate schedule.

use std::ops::Range;

use stagger_common::config::{Optimizer, Schedule};
use stagger_model::{AdamStep, Moments, adamw, lasting_zeros};
use tch::{Device, Kind, Tensor};

/// The whole state is in the public fields, so saving them and making another from them changes no bit.
pub struct AdamW {
    /// The master weights. They and the moments are fp32, except under `bf16-pure`.
    pub weights: Vec<Tensor>,
    pub moments: Vec<Moments>,
    pub updates: u64,
}

impl AdamW {
    pub fn new(weights: Vec<Tensor>) -> Self {
        let options = |tensor: &Tensor| (tensor.kind(), tensor.device());
        let alike = || weights.chunk_by(|a, b| options(a) == options(b));
        let zeros = || alike().flat_map(|alike| zeros_like(alike, options(&alike[0])));
        let moments = zeros().zip(zeros()).map(|(first, second)| Moments { first, second }).collect();
        Self { weights, moments, updates: 0 }
    }

    /// A copy of some of the weights, evenly spaced and always the same ones, by which to see how far an update moves them.
    pub(crate) fn some_weights(&self) -> Tensor {
        const WANTED: usize = 1 << 14;
        // An odd stride does not keep to one column.
        let stride = (self.weights.iter().map(Tensor::numel).sum::<usize>() / WANTED) | 1;
        let some = self.weights.iter().map(|weights| weights.view(-1).slice(0, None, None, stride as i64));
        Tensor::cat(&Vec::from_iter(some), 0).to_kind(Kind::Double)
    }

    /// One update, with the gradients scaled down if `norm`, that of all ranks' together, is above the limit.
    pub fn update(&mut self, settings: &Optimizer, lr: f64, gradients: &[Tensor], norm: f64) {
        self.updates += 1;
        let &Optimizer { beta1, beta2, eps, weight_decay, max_grad_norm, .. } = settings;
        let scalar = |value: f64| Tensor::scalar_tensor(value, (Kind::Float, self.weights[0].device()));
        let count = scalar(self.updates as f64);
        let divisor = scalar(((norm + 1e-6) / max_grad_norm).max(1.0));
        for ((weights, moments), gradient) in self.weights.iter().zip(&self.moments).zip(gradients) {
            stagger_common::pulse::beat();
            adamw(
                weights,
                &gradient.to_kind(weights.kind()).to_device(weights.device()),
                moments,
                &count,
                &divisor,
                AdamStep { lr, beta1, beta2, weight_decay, eps },
            );
        }
    }
}

/// With the shapes of `tensors`.
pub(crate) fn zeros_like(tensors: &[Tensor], options: (Kind, Device)) -> Vec<Tensor> {
    let flat = lasting_zeros(&Vec::from_iter(tensors.iter().map(|tensor| tensor.numel() as i64)), options);
    flat.iter().zip(tensors).map(|(flat, tensor)| flat.view_as(tensor)).collect()
}

/// The share of the peak rate in `step`, for a model that learns during `steps`. Within those it is never 0, so no step
/// is wasted.
pub fn schedule(settings: &Optimizer, step: u64, steps: Range<u64>) -> f64 {
    let Some(step) = step.checked_sub(steps.start) else { return 0.0 };
    let warmup = settings.warmup_steps;
    if step < warmup {
        return (step + 1) as f64 / warmup as f64;
    }
    let done = (step - warmup) as f64 / (steps.end - steps.start - warmup) as f64;
    match settings.schedule {
        Schedule::Constant => 1.0,
        Schedule::Linear => 1.0 - done,
        Schedule::Cosine => 0.5 + 0.5 * (std::f64::consts::PI * done).cos(),
    }
}

#[cfg(test)]
mod tests {
    use stagger_common::Config;

    use super::*;

    #[test]
    fn each_moment_has_the_shape_and_the_type_of_its_weights() {
        let given = [(vec![2, 3], Kind::Float), (vec![5], Kind::Float), (vec![4], Kind::BFloat16)];
        let ones = |(shape, kind): &(Vec<i64>, Kind)| Tensor::ones(shape, (*kind, Device::Cpu));
        let AdamW { moments, .. } = AdamW::new(given.iter().map(ones).collect());
        assert_eq!(Vec::from_iter(moments.iter().map(|own| (own.first.size(), own.first.kind()))), given);
        assert_eq!(Vec::from_iter(moments.iter().map(|own| (own.second.size(), own.second.kind()))), given);
    }

    #[test]
    fn the_policy_warms_up_after_the_critic() {
        let toml = "optimizer = {warmup_steps = 2, schedule = 'linear'}";
        let config = Config::from_toml(toml).unwrap();
        assert_eq!(
            [0, 1, 2, 3, 4, 5].map(|step| schedule(&config.optimizer, step, 2..6)),
            [0.0, 0.0, 0.5, 1.0, 1.0, 0.5]
        );
    }

    #[test]
    fn the_rate_warms_up_and_then_falls() {
        for (schedule, expected) in [
            ("constant", [0.5, 1.0, 1.0, 1.0, 1.0]),
            ("linear", [0.5, 1.0, 1.0, 2.0 / 3.0, 1.0 / 3.0]),
            ("cosine", [0.5, 1.0, 1.0, 0.75, 0.25]),
        ] {
            let toml = format!("[optimizer]\nwarmup_steps = 2\nschedule = '{schedule}'");
            let config = Config::from_toml(&toml).unwrap();
            assert!(
                (0..5).all(
                    |step| (super::schedule(&config.optimizer, step, 0..5) - expected[step as usize]).abs() < 1e-12
                ),
                "{schedule}"
            );
        }
    }
}
