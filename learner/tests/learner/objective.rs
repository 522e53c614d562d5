use stagger_common::Config;
use stagger_common::config::{Aggregation, Tis};
use stagger_learner::AdamW;
use stagger_learner::objective::{Correction, Importance, LossSettings, Tokens, loss};
use tch::{Kind, Tensor};

use crate::{config_of, distance, fixture, tensor};

fn value_and_gradient(config: &str, policy: Tensor, tokens: &Tokens) -> (f64, Tensor) {
    let policy = policy.set_requires_grad(true);
    let total = loss(&LossSettings::of(&config_of(config)), &policy, None, tokens).total;
    (total.double_value(&[]), Tensor::run_backward(&[total], &[&policy], false, false).remove(0))
}

#[test]
fn the_loss_and_its_gradient_match_trl_wherever_it_has_the_same() {
    let given = fixture("objective");
    for case in given["cases"].as_array().unwrap() {
        let [sampler, old, reference, advantage, sequence] =
            ["sampler", "old", "reference", "advantage", "sequence"].map(|name| tensor(&given[name]));
        let (settings, sequence) = (case["settings"].as_str().unwrap(), sequence.to_kind(Kind::Int64));
        let share = match Config::from_toml(settings).unwrap().loss.aggregation {
            Aggregation::Token => old.ones_like() / 29.0,
            Aggregation::Sequence => sequence.bincount(None::<Tensor>, 0).index_select(0, &sequence).reciprocal() / 4.0,
            Aggregation::Constant => old.ones_like() / 4.0 / 256.0,
        };
        let tokens = Tokens { sampler, old, reference: Some(reference), advantage, share, sequence };
        let (value, gradient) = value_and_gradient(settings, tensor(&given["policy"]), &tokens);
        assert!((value - case["loss"].as_f64().unwrap()).abs() < 1e-5, "{settings}");
        assert!(distance(&gradient, &tensor(&case["gradient"])) < 1e-6, "{settings}");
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
    let importance = Importance::new(
        Correction { tis: Tis::TokenTis, cap: 2.0, masks: false },
        &ratios.log(),
        &Tensor::from_slice(&[0i64; 3]),
    );
    assert!(distance(&importance.weight, &Tensor::from_slice(&[0.5f32, 1.0, 2.0])) < 1e-6);
    assert!(distance(&importance.ratio, &ratios) < 1e-5);
    assert!(importance.is_truncated(Tis::TokenTis).equal(&Tensor::from_slice(&[false, false, true])));
}

#[test]
fn adamw_with_clipping_matches_pytorch_for_ten_steps() {
    let (given, config) = (fixture("adamw"), "[optimizer]\nbeta1 = 0.8\nbeta2 = 0.95\nweight_decay = 0.1");
    let mut optimizer = AdamW::new(vec![tensor(&given["weights"][0])]);
    for step in 0..10 {
        let gradient = tensor(&given["gradients"][step]);
        let norm = gradient.norm().double_value(&[]);
        optimizer.update(&config_of(config).optimizer, 0.01, &[gradient], norm);
        assert!(distance(&optimizer.weights[0], &tensor(&given["weights"][step + 1])) < 1e-6, "step {step}");
    }
}
