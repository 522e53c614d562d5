//! One tensor in a safetensors file, and how its digits survive a narrower type.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use stagger_common::random::Seed;
use tch::{Device, Kind, Tensor};

use crate::device;
use crate::files::names::SCORE;

#[derive(Clone, PartialEq)]
pub(crate) struct StoredTensor<'a> {
    shape: Vec<i64>,
    kind: Kind,
    bytes: &'a [u8],
}

impl<'a> StoredTensor<'a> {
    /// It must have the `shape` that the model's config calls for.
    pub fn new(name: &str, tensor: &TensorView<'a>, shape: &[i64]) -> Result<Self> {
        let found = shape_of(tensor);
        if let (SCORE, [labels @ (2..), _]) = (name, &found[..]) {
            bail!("the classifier has {labels} labels, and a reward model has one; train it with `num_labels=1`");
        }
        ensure!(found == shape, "{name} has shape {found:?}, and config.json calls for {shape:?}");
        let kind = match tensor.dtype() {
            Dtype::F32 => Kind::Float,
            Dtype::BF16 => Kind::BFloat16,
            Dtype::F16 => Kind::Half,
            other => bail!("{name} has type {other:?}; use weights in fp32, bf16 or fp16"),
        };
        Ok(Self { shape: found, kind, bytes: tensor.data() })
    }

    pub fn row_count(&self) -> i64 {
        self.shape[0]
    }

    pub fn rows(&self, rows: Range<i64>) -> Self {
        let each = self.bytes.len() / self.shape[0] as usize;
        let shape = [&[rows.end - rows.start], &self.shape[1..]].concat();
        Self { shape, kind: self.kind, bytes: &self.bytes[rows.start as usize * each..rows.end as usize * each] }
    }

    /// If it is stored in this type.
    pub fn bytes_as(&self, kind: Kind) -> Option<&'a [u8]> {
        (self.kind == kind).then_some(self.bytes)
    }

    pub fn read_in_fp32(&self) -> Tensor {
        self.read().to_kind(Kind::Float)
    }

    pub fn read(&self) -> Tensor {
        let tensor = Tensor::empty(&self.shape, (self.kind, Device::Cpu));
        device::copy_in(&tensor, self.bytes);
        tensor
    }
}

pub(crate) fn bytes_of(tensor: &Tensor) -> Vec<u8> {
    let mut bytes = vec![0; tensor.numel() * tensor.kind().elt_size_in_bytes()];
    device::copy_out(tensor, &mut bytes);
    bytes
}

pub(crate) fn shape_of(tensor: &TensorView) -> Vec<i64> {
    tensor.shape().iter().map(|&size| size as i64).collect()
}

/// Rounds each fp32 value up or down to bf16, with the odds that leave its mean as it is, and the same way each time.
///
/// An adapter moves most weights of a bf16 base by less than half the gap between two bf16 numbers. Rounding to the
/// nearest would take each of those back to the base, and so undo most of what was learned.
pub(crate) fn round_without_bias(name: &str, exact: &Tensor) -> Tensor {
    let (stream, mut bytes) = (Seed::new(0).named(name), bytes_of(exact));
    for (index, value) in (0..).zip(bytes.as_chunks_mut().0) {
        let noise = (stream.uniform(index) * 65536.0) as u32;
        *value = (u32::from_le_bytes(*value).saturating_add(noise) & 0xffff_0000).to_le_bytes();
    }
    let rounded = Tensor::empty(exact.size(), (Kind::Float, exact.device()));
    device::copy_in(&rounded, &bytes);
    rounded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_below_half_a_step_survives_on_average_and_exact_values_stay() {
        let values = |value: f64| Tensor::full([100_000], value, (Kind::Float, Device::Cpu));
        let as_bf16 =
            |value: f64| round_without_bias("w", &values(value)).to_kind(Kind::BFloat16).to_kind(Kind::Double);
        for sign in [1.0, -1.0] {
            // The step above 1 is 1/128.
            assert!((as_bf16(sign * 1.001).mean(None).double_value(&[]) - sign * 1.001).abs() < 5e-5);
            assert!(as_bf16(sign * 1.5).equal(&values(sign * 1.5).to_kind(Kind::Double)));
        }
    }
}
