use stagger_common::Config;
use stagger_common::config::Tis;
use stagger_learner::AdamW;
use stagger_learner::objective::{Importance, Tokens, loss};
use tch::{Kind, Tensor};

use crate::{distance, fixture, tensor};

fn value_and_gradient(config: &str, policy: Tensor, tokens: &Tokens) -> (f64, Tensor) {
    let policy = policy.set_requires_grad(true);
    let total = loss(&Config::from_toml(config).unwrap(), &policy, tokens).total;
    (total.double_value(&[]), Tensor::run_backward(&[total], &[&policy], false, false).remove(0))
}

#[test]
fn the_loss_and_its_gradient_match_pytorch_in_each_mode() {
    let given = fixture("objective");
    let [sampler, old, reference, advantage, sequence] =
        ["sampler", "old", "reference", "advantage", "sequence"].map(|name| tensor(&given[name]));
    let (share, sequence) = (old.ones_like() / 29.0, sequence.to_kind(Kind::Int64));
    let tokens = Tokens { sampler, old, reference: Some(reference), advantage, share, sequence };
    for tis in ["none", "token", "token-tis", "seq", "seq-tis"] {
        let config = format!("tis = '{tis}'\ntis_cap = 1.5\nkl_beta = 0.1\nloss.clip_high = 0.28");
        let (value, gradient) = value_and_gradient(&config, tensor(&given["policy"]), &tokens);
        assert!((value - given["modes"][tis]["loss"].as_f64().unwrap()).abs() < 1e-5, "{tis}");
        assert!(distance(&gradient, &tensor(&given["modes"][tis]["gradient"])) < 1e-5, "{tis}");
    }
}

#[test]
fn extreme_log_ratios_leave_gradients_finite() {
    let of = |values: [f32; 4]| Tensor::from_slice(&values);
    let tokens = Tokens {
        sampler: of([-200.0, 0.0, -200.0, -1.0]),
        old: of([0.0, -100.0, -100.0, -1.0]),
        reference: Some(of([0.0, -100.0, -100.0, f32::NEG_INFINITY])),
        advantage: of([1.0, -1.0, 1.0, -1.0]),
        share: of([0.25; 4]),
        sequence: Tensor::from_slice(&[0i64, 1, 2, 2]),
    };
    for tis in ["none", "token", "token-tis", "seq", "seq-tis"] {
        let config = format!("tis = '{tis}'\nkl_beta = 1\nloss.clip_high = inf");
        let (value, gradient) = value_and_gradient(&config, of([-100.0, 0.0, 0.0, -1.0]), &tokens);
        assert!(value.is_finite() && gradient.isfinite().all().int64_value(&[]) == 1, "{tis}");
    }
}

#[test]
fn clipping_against_the_sampler_silences_a_stale_token_that_the_old_policy_would_not() {
    let one = |value: f32| Tensor::from_slice(&[value]);
    let sequence = Tensor::from_slice(&[0i64]);
    let tokens =
        Tokens { sampler: one(-2.0), old: one(-1.0), reference: None, advantage: one(1.0), share: one(1.0), sequence };
    let gradient =
        |against| value_and_gradient(&format!("tis = 'none'\nloss.clip_against = '{against}'"), one(-1.0), &tokens).1;
    assert_eq!((gradient("old").double_value(&[0]), gradient("sampler").double_value(&[0])), (-1.0, 0.0));
}

#[test]
fn the_cap_changes_weights_but_not_the_reported_ratios() {
    let ratios = Tensor::from_slice(&[0.5f32, 1.0, 12.0]);
    let importance = Importance::new(Tis::TokenTis, 2.0, &ratios.log(), &Tensor::from_slice(&[0i64; 3]));
    assert!(distance(&importance.weight, &Tensor::from_slice(&[0.5f32, 1.0, 2.0])) < 1e-6);
    assert!(distance(&importance.ratio, &ratios) < 1e-5 && importance.truncated(Tis::TokenTis) == 1.0);
}

#[test]
fn adamw_with_clipping_matches_pytorch_for_ten_steps() {
    let (given, config) = (fixture("adamw"), "[optimizer]\nbeta1 = 0.8\nbeta2 = 0.95\nweight_decay = 0.1");
    let mut optimizer = AdamW::new(vec![tensor(&given["weights"][0])]);
    for step in 0..10 {
        let gradient = tensor(&given["gradients"][step]);
        let norm = gradient.norm().double_value(&[]);
        optimizer.update(&Config::from_toml(config).unwrap().optimizer, 0.01, &[gradient], norm);
        assert!(distance(&optimizer.weights[0], &tensor(&given["weights"][step + 1])) < 1e-6, "step {step}");
    }
}
