//! Weights that are published in FP8 or in MXFP4. They are widened as they are read, and are ordinary weights from then on.

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tch::{Device, Kind, Tensor};

use super::names::Tensors;
use super::stored::{StoredTensor, shape_of};
use crate::architecture::config_file::Keys;
use crate::device;

pub(crate) const CONFIG_KEY: &str = "quantization_config";
/// What the name of a weight's FP8 scales adds to its own. Despite the first, each multiplies.
pub(crate) const SCALES: [&str; 2] = ["_scale_inv", "_scale"];
/// The side of a block that shares a scale, where the config gives none.
const USUAL_BLOCK: i64 = 128;
/// The numbers that share an exponent in MXFP4, and what the eight codes without a sign stand for.
const GROUP: i64 = 32;
const FP4: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

pub(crate) fn check_method(config: &Keys) -> Result<()> {
    let Some(settings) = config.get(CONFIG_KEY)?.map(Keys) else { return Ok(()) };
    let method = settings.get::<String>("quant_method")?.unwrap_or_default();
    let is_fp8 =
        method == "compressed-tensors" && settings.get::<String>("format")?.as_deref() == Some("float-quantized");
    ensure!(
        is_fp8 || ["fp8", "fbgemm_fp8", "mxfp4"].contains(&method.as_str()),
        "the model is quantized by `{method}`, and only FP8 and MXFP4 are read; use its original weights with `--base-precision`"
    );
    Ok(())
}

/// Whether a tensor of a quantized checkpoint only says how to read or to multiply another.
pub(crate) fn is_scale(name: &str) -> bool {
    SCALES.iter().any(|ending| name.ends_with(ending))
}

pub(crate) enum Encoded<'a> {
    /// With a scale for each block of these sides, which may be a whole row or all.
    Fp8 { codes: TensorView<'a>, scales: StoredTensor<'a>, block: [i64; 2] },
    /// `[experts, out, groups, 16]` with two codes in a byte, and `[experts, out, groups]`.
    Mxfp4 { codes: TensorView<'a>, exponents: TensorView<'a> },
}

fn bytes_as_tensor(bytes: &[u8], shape: &[i64]) -> Tensor {
    let tensor = Tensor::empty(shape, (Kind::Uint8, Device::Cpu));
    device::copy_in(&tensor, bytes);
    tensor
}

impl<'a> Encoded<'a> {
    /// Nothing, if the tensor is stored plainly or not at all. `block` is what the config says of FP8's.
    pub fn find(stored: &Tensors<'a>, name: &str, shape: &[i64], block: Option<[i64; 2]>) -> Result<Option<Self>> {
        let beside = |ending: &str| stored.get(&format!("{name}{ending}"));
        if let (Some(codes), &[experts, inputs, outputs]) = (beside("_blocks"), shape) {
            let exponents = beside("_scales").with_context(|| format!("the weights lack {name}_scales"))?;
            let groups = [experts, outputs, inputs / GROUP];
            let has = |view: &TensorView, shape: &[i64]| shape_of(view) == shape && view.dtype().bitsize() == 8;
            ensure!(
                inputs % GROUP == 0 && has(codes, &[&groups[..], &[GROUP / 2]].concat()) && has(exponents, &groups),
                "{name}_blocks has shape {:?}, which is no MXFP4 of the {shape:?} that config.json calls for",
                codes.shape()
            );
            return Ok(Some(Self::Mxfp4 { codes: codes.clone(), exponents: exponents.clone() }));
        }
        let Some(codes) = stored.get(name).filter(|codes| codes.dtype() == Dtype::F8_E4M3) else { return Ok(None) };
        ensure!(shape_of(codes) == shape, "{name} has shape {:?}, and config.json calls for {shape:?}", codes.shape());
        let scales =
            SCALES.into_iter().find_map(beside).with_context(|| format!("{name} is in FP8, and has no scales"))?;
        let (&[rows, columns], &[down, across, ..]) = (shape, &[shape_of(scales), vec![1, 1]].concat()[..]) else {
            bail!("{name} is in FP8, and is no matrix")
        };
        ensure!(scales.shape().len() <= 2, "the scales of {name} have shape {:?}", scales.shape());
        let side = |size: i64, count: i64, given: Option<i64>| {
            let sides = given.into_iter().chain([USUAL_BLOCK, size / count.max(1)]);
            let fits = |side: &i64| *side > 0 && (size + side - 1) / side == count;
            sides
                .into_iter()
                .find(fits)
                .with_context(|| format!("{count} scales fit no blocks of the {size} that {name} has"))
        };
        let block = [side(rows, down, block.map(|own| own[0]))?, side(columns, across, block.map(|own| own[1]))?];
        Ok(Some(Self::Fp8 { codes: codes.clone(), scales: StoredTensor::new(name, scales, &shape_of(scales))?, block }))
    }

    /// With every digit, as the tensor would be stored plainly.
    pub fn read(&self) -> Tensor {
        match self {
            Self::Fp8 { codes, scales, block } => {
                let shape = shape_of(codes);
                let of_each = |side: usize| {
                    Tensor::arange(shape[side], (Kind::Int64, Device::Cpu)).floor_divide_scalar(block[side])
                };
                let scales = scales.read_in_fp32().view([(shape[0] + block[0] - 1) / block[0], -1]);
                let values = bytes_as_tensor(codes.data(), &shape).view_dtype(Kind::Float8e4m3fn).to_kind(Kind::Float);
                values * scales.index_select(0, &of_each(0)).index_select(1, &of_each(1))
            }
            Self::Mxfp4 { codes, exponents } => {
                let &[experts, outputs, groups] = &shape_of(exponents)[..] else {
                    unreachable!("its shape was checked")
                };
                let number = |code: u8| if code < 8 { FP4[usize::from(code)] } else { -FP4[usize::from(code - 8)] };
                let of_bytes = Vec::from_iter((0..=u8::MAX).flat_map(|byte| [number(byte & 15), number(byte >> 4)]));
                let of_bytes = Tensor::from_slice(&of_bytes).view([-1, 2]);
                let all = Tensor::empty([experts, outputs, groups * GROUP], (Kind::BFloat16, Device::Cpu));
                let each = (outputs * groups) as usize;
                let stored = codes.data().chunks(each * GROUP as usize / 2).zip(exponents.data().chunks(each));
                for (expert, (codes, exponents)) in all.unbind(0).iter().zip(stored) {
                    let codes = bytes_as_tensor(codes, &[codes.len() as i64]).to_kind(Kind::Int);
                    let scales = (bytes_as_tensor(exponents, &[each as i64, 1]).to_kind(Kind::Float) - 127.0).exp2();
                    expert.view([-1, GROUP]).copy_(&(of_bytes.index_select(0, &codes).view([-1, GROUP]) * scales));
                }
                all.transpose(1, 2)
            }
        }
    }
}
