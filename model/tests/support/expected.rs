//! What transformers computed for a small model, and the comparison with it.

use std::collections::BTreeMap;

use serde::Deserialize;
use stagger_common::config::Kernels;
use stagger_model::{Decoder, Keep, Output, Packed, download};
use tch::{Device, Kind, Tensor};

#[derive(Deserialize)]
pub struct Expected {
    pub groups: Vec<(Vec<u32>, Vec<Vec<u32>>)>,
    pub greedy: Vec<Vec<u32>>,
    pub log_probs: Vec<f32>,
    pub gradients: Digests,
    /// Of a mixture's balancing loss, on the second group.
    pub balancing: Option<Digests>,
}

/// Each gradient's norm, and its product with a wave. One that is all zeros is left out.
pub type Digests = BTreeMap<String, [f64; 2]>;

/// Every form of the kernels that runs natively, on every device at hand.
pub fn native() -> Vec<(Kernels, Device)> {
    let mut forms = vec![(Kernels::Fused, Device::Cpu), (Kernels::Portable, Device::cuda_if_available())];
    forms.extend(tch::Cuda::is_available().then_some((Kernels::Fused, Device::Cuda(0))));
    forms
}

/// The log-probabilities of a pass, and its gradients.
pub fn assert_pass(name: &str, decoder: &Decoder, packed: &Packed, kernels: Kernels, expected: &Expected) {
    let keep = if kernels == Kernels::Portable { Keep::Input } else { Keep::Activations };
    let (log_probs, tape) = decoder.forward(packed, Output::LogProbs(1.0), keep, &mut |_| Ok(())).unwrap();
    assert_eq!(log_probs.numel(), expected.log_probs.len());
    for (ours, theirs) in download::<f32>(&log_probs).iter().zip(&expected.log_probs) {
        assert!((ours - theirs).abs() < 1e-4, "{name} gives {ours}, not {theirs}");
    }
    let upstream = wave(log_probs.numel(), log_probs.device()).to_kind(Kind::Float);
    decoder.backward(tape, &upstream, &mut |_| Ok(())).unwrap();
    assert_gradients(name, decoder, &expected.gradients, 0.1);
}

pub fn wave(length: usize, device: Device) -> Tensor {
    Tensor::arange(length as i64, (Kind::Double, device)).cos()
}

pub fn assert_gradients(name: &str, decoder: &Decoder, expected: &Digests, small: f64) {
    let stored = BTreeMap::from_iter(expected.iter().map(|(name, own)| (name.replace("language_model.", ""), *own)));
    for (tensor, gradient) in decoder.weights.gradients.as_ref().unwrap().named() {
        let ours = decoder.architecture.orientation(tensor).to_stored(gradient).to_kind(Kind::Double).reshape(-1);
        let [norm, product] = stored.get(tensor).copied().unwrap_or_default();
        let errors = [ours.norm() - norm, ours.dot(&wave(ours.numel(), ours.device())) - product];
        let errors = errors.map(|error| error.double_value(&[]));
        assert!(
            errors.iter().all(|error| error.abs() < 5e-4 * (small + norm)),
            "{tensor} of {name}: {errors:?} in {norm}"
        );
    }
}
