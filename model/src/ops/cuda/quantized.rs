//! The launches for matrices of few bits.

use tch::{Kind, Tensor};

use super::{Backend, Fused, Launch, blocks, floats, like, shape};
use crate::ops::Quantized;
use crate::ops::quantized::{PANEL, fp8_product};

/// With more rows, arithmetic is the limit, and cuBLAS on a widened copy is the faster.
pub const MOST_ROWS: i64 = 128;

impl<B: Backend> Fused<B> {
    pub(super) fn widen_integers(&self, weight: &Quantized, kind: Kind) -> Tensor {
        const DEPTH: i64 = 128;
        let (matrices, &Quantized { outputs, inputs, .. }) = (weight.matrices(), weight);
        let out = Tensor::empty([matrices, outputs, inputs], (kind, weight.codes.device()));
        let launch = Launch::new("widen", &[matrices * blocks(outputs, PANEL), blocks(inputs, DEPTH)])
            .tensors([&weight.codes, &weight.scales, &out])
            .ints([outputs, inputs]);
        self.run(launch.constant("DEPTH", DEPTH).constant("BITS", weight.format.bits()));
        out
    }

    /// With `ends`, each group of rows has a matrix of its own.
    pub(super) fn integer_product(
        &self,
        x: &Tensor,
        weight: &Quantized,
        bias: Option<&Tensor>,
        ends: Option<&Tensor>,
    ) -> Tensor {
        const ROWS: i64 = 32;
        let (rows, matrices) = (shape(x).0, weight.matrices());
        // Each group may end in a tile that is not full.
        let tiles = if matrices > 1 { (rows / ROWS + matrices).min(rows) } else { blocks(rows, ROWS) };
        let out = like(x, &[rows, weight.outputs]);
        let launch = Launch::new("quantized_product", &[tiles, blocks(weight.outputs, PANEL)])
            .tensors([x, &weight.codes, &weight.scales, bias.unwrap_or(x), ends.unwrap_or(&weight.codes), &out])
            .ints([rows, matrices, bias.is_some().into(), weight.inputs, weight.outputs]);
        self.run(launch.constant("ROWS", ROWS).constant("BITS", weight.format.bits()).at_least("GROUPS", matrices));
        out
    }

    pub(super) fn product_in_fp8(&self, x: &Tensor, weight: &Quantized, bias: Option<&Tensor>) -> Tensor {
        let (rows, width) = shape(x);
        let (codes, scales) = (Tensor::empty([rows, width], (Kind::Uint8, x.device())), floats(&[rows], x));
        self.run(Launch::new("round_to_fp8", &[rows]).tensors([x, &codes, &scales]).ints([width]));
        fp8_product(&codes, &scales, weight, bias)
    }
}
