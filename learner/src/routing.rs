//! What a mixture of experts' routers did in a step's passes, summed on the device.

use anyhow::Result;
use stagger_common::records::StepMetrics;
use stagger_model::{Architecture, Mesh, download};
use tch::{Device, Kind, Tensor};

/// As a tape's `routing`. A dense model has none.
pub struct Routing {
    sums: Option<Tensor>,
    /// How many experts a token goes through in all layers.
    per_token: f64,
}

impl Routing {
    pub fn new(model: &Architecture, device: Device) -> Self {
        let sums =
            model.expert_counts().map(|(layers, experts)| Tensor::zeros([layers, experts + 1], (Kind::Float, device)));
        Self { sums, per_token: model.experts_per_token() as f64 }
    }

    pub fn add(&self, of_pass: &Tensor) {
        if let Some(sums) = &self.sums {
            let _ = sums.shallow_clone().g_add_(of_pass);
        }
    }

    /// Adds the figures of all ranks to `metrics`, and starts afresh.
    pub fn report(&self, mesh: &mut Mesh, mut metrics: StepMetrics) -> Result<StepMetrics> {
        let Some(sums) = &self.sums else { return Ok(metrics) };
        mesh.sum_tensor(&sums.view(-1))?;
        let all = download::<f64>(&sums.to_kind(Kind::Double));
        let experts = sums.size()[1] as usize - 1;
        let _ = sums.shallow_clone().zero_();
        let loads: Vec<f64> = all.chunks(experts + 1).flat_map(|layer| &layer[..experts]).copied().collect();
        let total = loads.iter().sum::<f64>();
        let flips = all.chunks(experts + 1).map(|layer| layer[experts]);
        if total > 0.0 {
            let count = loads.len() as f64;
            let tokens = total / self.per_token;
            metrics.expert_flip_share = Some(flips.sum::<f64>() / (tokens * count / experts as f64));
            metrics.expert_load_max = Some(loads.iter().copied().fold(0.0, f64::max) * count / total);
            metrics.idle_expert_share = Some(loads.iter().filter(|load| **load == 0.0).count() as f64 / count);
        }
        Ok(metrics)
    }
}
