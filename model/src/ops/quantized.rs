//! Matrices of few bits, their layout, and what they mean in libtorch calls.
//!
//! An integer weight is a signed *code* times the bf16 *scale* of its *group*, which is 32 neighbouring inputs of one
//! output. Codes lie in 32-bit words, first input lowest. A *line* has one word for each of a *panel's* 32 outputs, so a
//! CPU's vectors and a GPU's warps both read it as it lies.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::cpu;

pub const GROUP: i64 = 32;
pub const PANEL: i64 = 32;
/// The largest number in FP8's e4m3.
pub const FP8_MOST: f64 = 448.0;
/// So many numbers are rounded at a time, which bounds their copies in fp32.
const AT_ONCE: i64 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Int8,
    Int4,
    /// With a scale for each output. Its products round their inputs too, and go to cuBLAS.
    Fp8,
}

/// One matrix `[outputs, inputs]`, or one for each expert.
pub struct Quantized {
    pub format: Format,
    /// `[matrices, panels, lines, PANEL]` of int32, padded with zeros. In FP8, `[matrices, outputs, inputs]` as bytes.
    pub codes: Tensor,
    /// `[matrices, panels, groups, PANEL]` of bf16. In FP8, `[matrices, outputs]` of fp32.
    pub scales: Tensor,
    pub outputs: i64,
    pub inputs: i64,
}

fn whole(count: i64, unit: i64) -> i64 {
    (count + unit - 1) / unit
}

impl Format {
    pub fn bits(self) -> i64 {
        if self == Self::Int4 { 4 } else { 8 }
    }

    /// cuBLAS has FP8 only for one matrix with aligned sides.
    pub fn for_shape(self, [matrices, outputs, inputs]: [i64; 3]) -> Self {
        if self == Self::Fp8 && (matrices > 1 || outputs % 16 != 0 || inputs % 16 != 0) { Self::Int8 } else { self }
    }

    /// The 32-bit words that the codes take, and then the scales.
    pub fn words(self, [matrices, outputs, inputs]: [i64; 3]) -> [i64; 2] {
        let groups = matrices * whole(outputs, PANEL) * PANEL * whole(inputs, GROUP);
        match self {
            Self::Fp8 => [matrices * outputs * inputs / 4, matrices * outputs],
            Self::Int8 | Self::Int4 => [groups * self.bits(), groups / 2],
        }
    }
}

impl Clone for Quantized {
    fn clone(&self) -> Self {
        Self { codes: self.codes.shallow_clone(), scales: self.scales.shallow_clone(), ..*self }
    }
}

impl Quantized {
    /// In `memory`, which has as many [words](Format::words) as it needs.
    pub fn new(format: Format, shape: [i64; 3], memory: &Tensor) -> Self {
        let [matrices, outputs, inputs] = shape;
        let parts = memory.split_with_sizes(format.words(shape), 0);
        let by_panel = [matrices, whole(outputs, PANEL), -1, PANEL];
        let (codes, scales) = match format {
            Format::Fp8 => (parts[0].view_dtype(Kind::Uint8).view(shape), parts[1].view([matrices, outputs])),
            _ => (parts[0].view_dtype(Kind::Int).view(by_panel), parts[1].view_dtype(Kind::BFloat16).view(by_panel)),
        };
        Self { format, codes, scales, outputs, inputs }
    }

    /// `values` `[matrices, outputs, inputs]`, rounded into memory of their own.
    pub fn of(format: Format, values: &Tensor) -> Self {
        let shape = values.size3().expect("there are matrices").into();
        let memory = Tensor::empty([format.words(shape).iter().sum::<i64>()], (Kind::Float, values.device()));
        let quantized = Self::new(format, shape, &memory);
        quantized.set(values);
        quantized
    }

    pub fn matrices(&self) -> i64 {
        self.codes.size()[0]
    }

    /// A view of some outputs of some matrices. The outputs must begin a panel.
    pub fn part(&self, matrices: Range<i64>, outputs: Range<i64>) -> Self {
        assert!(outputs.start % PANEL == 0 && outputs.end <= self.outputs);
        let unit = if self.format == Format::Fp8 { 1 } else { PANEL };
        let [codes, scales] = [&self.codes, &self.scales].map(|all| {
            all.slice(0, matrices.start, matrices.end, 1).slice(1, outputs.start / unit, whole(outputs.end, unit), 1)
        });
        Self { codes, scales, outputs: outputs.end - outputs.start, ..*self }
    }

    pub fn matrix(&self, index: i64) -> Self {
        self.part(index..index + 1, 0..self.outputs)
    }

    /// Takes on `values` `[matrices, outputs, inputs]`, rounded. Every device rounds them alike.
    pub fn set(&self, values: &Tensor) {
        if values.device() == Device::Cpu && self.format != Format::Fp8 {
            return cpu::quantize(values, self);
        }
        self.set_portably(values);
    }

    pub fn set_portably(&self, values: &Tensor) {
        let matrices = (AT_ONCE / (self.outputs * self.inputs)).max(1);
        let outputs = whole(AT_ONCE / self.inputs, PANEL) * PANEL;
        for (first_matrix, some) in (0..).step_by(matrices as usize).zip(values.split(matrices, 0)) {
            for (first, values) in (0..).step_by(outputs as usize).zip(some.split(outputs, 1)) {
                let mut part = self.part(first_matrix..first_matrix + matrices, first..first + values.size()[1]);
                let (codes, scales) = match self.format {
                    Format::Fp8 => to_fp8(&values),
                    _ => to_integers(&values, self.format.bits()),
                };
                part.codes.copy_(&codes);
                part.scales.copy_(&scales);
            }
        }
    }

    /// The rounded values, as `[matrices, outputs, inputs]`. fp32 holds an integer's exactly.
    pub fn widen_portably(&self, kind: Kind) -> Tensor {
        if self.format == Format::Fp8 {
            return from_fp8(&self.codes, &self.scales).to_kind(kind);
        }
        let [words, scales] = [&self.codes, &self.scales].map(|all| all.transpose(2, 3).flatten(1, 2).contiguous());
        let mut codes = words.view_dtype(Kind::Int8);
        if self.format == Format::Int4 {
            let low_on_top = codes.bitwise_left_shift_tensor_scalar(4);
            codes = Tensor::stack(&[low_on_top, codes], 3).bitwise_right_shift_tensor_scalar(4).flatten(2, 3);
        }
        let values = codes.unflatten(2, [-1, GROUP]) * scales.to_kind(Kind::Float).unsqueeze(3);
        values.flatten(2, 3).narrow(1, 0, self.outputs).narrow(2, 0, self.inputs).to_kind(kind).contiguous()
    }
}

/// A group's value that is furthest from 0 gets the lowest code, which has no positive twin. So no code is wasted.
fn to_integers(values: &Tensor, bits: i64) -> (Tensor, Tensor) {
    let (_, outputs, inputs) = values.size3().expect("there are matrices");
    let padding = [0, (-inputs).rem_euclid(GROUP), 0, (-outputs).rem_euclid(PANEL)];
    let groups = values.to_kind(Kind::Float).constant_pad_nd(padding).unflatten(2, [-1, GROUP]);
    let (lowest, highest) = groups.aminmax(3, true);
    let least = -f64::from(1 << (bits - 1));
    let scales = (highest.where_self(&highest.gt_tensor(&-&lowest), &lowest) / least).to_kind(Kind::BFloat16);
    let codes = (groups / scales.to_kind(Kind::Float)).masked_fill(&scales.eq(0.0), 0.0);
    let mut bytes = codes.round().clamp(least, -least - 1.0).to_kind(Kind::Int8).flatten(2, 3);
    if bits == 4 {
        let [low, high] = [0, 1].map(|first| bytes.slice(2, first, None, 2));
        bytes = low.bitwise_and(15).bitwise_or_tensor(&high.bitwise_left_shift_tensor_scalar(4)).contiguous();
    }
    let by_panel = |all: Tensor| all.unflatten(1, [-1, PANEL]).transpose(2, 3);
    (by_panel(bytes.view_dtype(Kind::Int)), by_panel(scales.squeeze_dim(3)))
}

/// The bytes of each row in FP8, and each row's scale.
pub fn to_fp8(values: &Tensor) -> (Tensor, Tensor) {
    let values = values.to_kind(Kind::Float);
    let scales = values.abs().amax([-1], true).clamp_min(1e-20) / FP8_MOST;
    let codes = (values / &scales).clamp(-FP8_MOST, FP8_MOST).to_kind(Kind::Float8e4m3fn);
    (codes.view_dtype(Kind::Uint8), scales.squeeze_dim(-1))
}

/// In fp32.
pub fn from_fp8(codes: &Tensor, scales: &Tensor) -> Tensor {
    codes.view_dtype(Kind::Float8e4m3fn).to_kind(Kind::Float) * scales.unsqueeze(-1)
}

/// The product of rows that [`to_fp8`] has rounded, in bf16, by widening both sides.
pub fn widened_fp8_product(codes: &Tensor, scales: &Tensor, weight: &Quantized, bias: Option<&Tensor>) -> Tensor {
    let bias = bias.map(|bias| bias.to_kind(Kind::Float));
    from_fp8(codes, scales).linear(&weight.widen_portably(Kind::Float).get(0), bias).to_kind(Kind::BFloat16)
}

/// The same in a GPU's own arithmetic, which the interpreter's CPU lacks.
pub fn fp8_product(codes: &Tensor, scales: &Tensor, weight: &Quantized, bias: Option<&Tensor>) -> Tensor {
    if !codes.device().is_cuda() {
        return widened_fp8_product(codes, scales, weight, bias);
    }
    let [x, matrix] = [codes, &weight.codes.get(0)].map(|bytes| bytes.view_dtype(Kind::Float8e4m3fn));
    x.internal_scaled_mm(&matrix.tr(), &scales.unsqueeze(1), &weight.scales, bias, None, Kind::BFloat16, true)
}
