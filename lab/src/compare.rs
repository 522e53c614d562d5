//! How many weights differ between two models, and by how much. Only one tensor of each is in memory at a time.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use stagger_model::Source;
use tch::Kind;

/// A weight is unchanged if `|a - b| <= ETA max(|a|, |b|)`, as in Zhu et al. 2025.
pub const ETA: f64 = 1e-3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Difference {
    pub layer: String,
    pub parameters: u64,
    pub unchanged: u64,
    /// The share that is unchanged.
    pub sparsity: f64,
    pub mean_abs_update: f64,
    pub max_abs_update: f64,
    pub update_norm: f64,
    /// Over the norm of the base's weights.
    pub relative_update: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comparison {
    #[serde(flatten)]
    pub overall: Difference,
    pub layers: Vec<Difference>,
}

/// Counts are pooled, so that each weight counts the same, whatever its tensor.
#[derive(Default)]
struct Totals {
    parameters: u64,
    unchanged: u64,
    sum: f64,
    largest: f64,
    /// Of the update, and of the base.
    squares: [f64; 2],
}

impl Totals {
    fn add(&mut self, base: &[f32], tuned: &[f32], eta: f64) {
        self.parameters += base.len() as u64;
        for (a, b) in base.iter().zip(tuned).map(|(a, b)| (f64::from(*a), f64::from(*b))) {
            let size = (a - b).abs();
            self.unchanged += u64::from(size <= eta * a.abs().max(b.abs()));
            (self.sum, self.largest) = (self.sum + size, self.largest.max(size));
            self.squares = [self.squares[0] + size * size, self.squares[1] + a * a];
        }
    }

    fn of(&self, layer: &str) -> Difference {
        Difference {
            layer: layer.into(),
            parameters: self.parameters,
            unchanged: self.unchanged,
            sparsity: self.unchanged as f64 / self.parameters as f64,
            mean_abs_update: self.sum / self.parameters as f64,
            max_abs_update: self.largest,
            update_norm: self.squares[0].sqrt(),
            relative_update: (self.squares[0] / self.squares[1]).sqrt(),
        }
    }
}

/// Both models are first rounded to `kind`.
pub fn compare(base: &Source, tuned: &Source, kind: Kind, eta: f64) -> Result<Comparison> {
    let counts = [base, tuned].map(|source| source.architecture.parameters());
    ensure!(
        counts[0] == counts[1],
        "the models have {} and {} parameters; compare a model with its own base",
        counts[0],
        counts[1]
    );
    let (mut overall, mut layers) = (Totals::default(), Vec::<(String, Totals)>::new());
    for ((name, a), (other, b)) in base.parameters(Kind::Float)?.zip(tuned.parameters(Kind::Float)?) {
        ensure!(
            name == other && a.size() == b.size(),
            "the models differ in shape at {name}; compare a model with its own base"
        );
        let outer = if name.contains("embed") { "embedding" } else { "output" };
        let layer = name.strip_prefix("model.layers.").and_then(|rest| rest.split('.').next()).unwrap_or(outer);
        if layers.last().is_none_or(|(last, _)| last != layer) {
            layers.push((layer.into(), Totals::default()));
        }
        let [a, b] = [a, b].map(|tensor| Vec::<f32>::try_from(tensor.to_kind(kind).view(-1)));
        let (a, b) = (a?, b?);
        for totals in layers.last_mut().map(|(_, totals)| totals).into_iter().chain([&mut overall]) {
            totals.add(&a, &b, eta);
        }
    }
    Ok(Comparison { overall: overall.of("all"), layers: layers.iter().map(|(name, totals)| totals.of(name)).collect() })
}
