//! The learner's tests, as one binary so that libtorch is linked once.

mod mesh;
mod objective;
mod step;

use serde_json::Value;
use stagger_common::Config;
use stagger_common::config::Overrides;
use tch::Tensor;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/pytorch");

fn fixture(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(format!("{FIXTURES}/{name}.json")).unwrap()).unwrap()
}

fn tensor(numbers: &Value) -> Tensor {
    Tensor::from_slice(&serde_json::from_value::<Vec<f32>>(numbers.clone()).unwrap())
}

fn distance(a: &Tensor, b: &Tensor) -> f64 {
    assert_eq!(a.size(), b.size());
    (a - b).abs().max().double_value(&[])
}

/// The fixtures were made with `token-tis` wherever their settings name no other correction.
fn config_of(settings: &str) -> Config {
    Overrides::from_toml("tis = 'token-tis'").unwrap().then(&Overrides::from_toml(settings).unwrap()).resolve().unwrap()
}
