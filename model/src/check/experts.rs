//! The cases for a mixture of experts.

use tch::{Kind, Tensor};

use super::Bench;
use crate::architecture::spec::LayerSpec;
use crate::ops::{CacheWrite, Ops, Purpose, Router};

impl Bench {
    /// With the experts that the logits choose, and with others that are given.
    pub(super) fn routing(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let Some(spec) = self.model.specs().find_map(LayerSpec::experts) else { return Vec::new() };
        let rows = self.rows;
        let experts = spec.down.shape[0];
        let active = spec.active;
        // No two of a row are equal, even in bf16, since libtorch breaks ties in no stated way.
        let shuffled = |seed| self.floats(seed, &[rows, experts]).argsort(1, false);
        let logits = (shuffled(0).to_kind(Kind::Float) / 16.0).to_kind(self.compute.kind);
        let given = shuffled(1).narrow(1, 0, active).contiguous();
        let record = Tensor::zeros([2 * rows, active + 3], (Kind::Uint8, self.compute.device));
        let pool = record.narrow(1, 2, active);
        let cache_rows = self.indices((0..rows).rev().map(|row| 2 * row));

        let router = Router { active, is_normalized: spec.is_normalized };
        let own = ops.route(&logits, router, None, Some(CacheWrite { pool: &pool, rows: &cache_rows }));
        let replayed = ops.route(&logits, router, Some(&given), None);
        let sorted = ops.sort_choices(&given, experts);
        let results = self.random(2, &[rows * active, self.model.hidden]);
        let mixed = ops.mix_rows(&results, &sorted.places, &own.weights);
        let d_mixed = ops.mix_rows_backward(&self.random(3, &mixed.size()), &results, &sorted, &own.weights);
        let routes = [own.best, own.weights, record, replayed.best, replayed.weights];
        routes.into_iter().chain([sorted.rows, sorted.places, sorted.ends, mixed, d_mixed.x, d_mixed.weights]).collect()
    }

    /// Six of them. Two have no rows, and one has more than any tile.
    pub(super) fn experts(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let Some(spec) = self.model.specs().find_map(LayerSpec::experts) else { return Vec::new() };
        let rows = 166;
        let ends = self.indices([3, 3, 35, 165, 166, 166]).to_kind(Kind::Int);
        let products = [&spec.gate_up, &spec.down].map(|stack| {
            let [_, outputs, inputs] = stack.shape;
            let x = self.random(0, &[rows, inputs]);
            let dy = self.random(1, &[rows, outputs]);
            let weights = self.random(2, &[6, outputs, inputs]);
            let total = self.floats(3, &[6, outputs, inputs]);
            ops.add_grouped_weight_gradient(&total, &dy, &x, &ends);
            [
                ops.grouped_linear(&x, &weights, &ends, Purpose::Sampling),
                ops.grouped_linear(&x, &weights, &ends, Purpose::Training),
                ops.grouped_linear_backward(&dy, &weights, &ends),
                total.get(1),
                total,
            ]
        });
        products.into_iter().flatten().collect()
    }
}
