//! The cases for matrices of few bits.

use tch::{Kind, Tensor};

use super::Bench;
use crate::architecture::spec::LayerSpec;
use crate::ops::{Format, Ops, Purpose, Quantized};

impl Bench {
    /// Whole numbers up to 32,767, which each row reaches. A CPU's product rounds none of them.
    fn whole_inputs(&self, rows: i64, inputs: i64) -> Tensor {
        let x = (self.floats(0, &[rows, inputs]) * 1e4).round();
        let _ = x.select(1, 0).fill_(32767.0);
        x.to_kind(self.compute.kind)
    }

    pub(super) fn quantized_products(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let (rows, inputs) = (self.rows.min(37), self.model.hidden);
        let outputs = self.model.attention_heads().query_width();
        let (x, bias) = (self.whole_inputs(rows, inputs), self.random(1, &[outputs]) * 1e4);
        let mut results = Vec::new();
        for format in [Format::Int8, Format::Int4] {
            let weight = Quantized::of(format, &self.random(2, &[1, outputs, inputs]));
            results.push(ops.widen(&weight, self.compute.kind));
            results.push(ops.quantized_linear(&x, &weight, Some(&bias), Purpose::Sampling));
            results.push(ops.quantized_linear(&x, &weight, None, Purpose::Training));
        }
        if let Some(spec) = self.model.specs().find_map(LayerSpec::experts) {
            let [_, outputs, inputs] = spec.down.shape;
            let weights = Quantized::of(Format::Int4, &self.random(2, &[4, outputs, inputs]));
            let (x, ends) = (self.whole_inputs(40, inputs), self.indices([3, 3, 39, 40]).to_kind(Kind::Int));
            results.extend(
                [Purpose::Sampling, Purpose::Training]
                    .map(|purpose| ops.grouped_quantized_linear(&x, &weights, &ends, purpose)),
            );
        }
        results
    }

    /// An identity gives back the rounded inputs, down to the smallest.
    pub fn fp8_products(&self, ops: &dyn Ops) -> Vec<Tensor> {
        const WIDTH: i64 = 48;
        let sizes = (self.indices(0..WIDTH).to_kind(Kind::Float) * -0.25).exp();
        let x = (self.floats(0, &[3, WIDTH]) * sizes).to_kind(self.compute.kind);
        // With a scale of 2^-7, no division rounds.
        let _ = x.select(1, 0).fill_(3.5);
        let identity = Quantized::of(Format::Fp8, &Tensor::eye(WIDTH, self.compute.options()).unsqueeze(0));
        let weight = Quantized::of(Format::Fp8, &self.random(1, &[1, 32, WIDTH]));
        let mut results = ops.quantized_linear(&x, &identity, None, Purpose::Sampling).split(4, 1);
        results.push(ops.quantized_linear(&x, &weight, Some(&self.random(2, &[32])), Purpose::Sampling));
        results
    }
}
