//! The weight of a product, in any of its forms. Only this file knows which.

use std::ops::Range;

use tch::{Kind, Tensor};

use crate::ops::{Ops, PackedWeight, Parameter, Products, Purpose, Quantized, groups};

/// A backward pass widens about so many numbers at a time.
pub const WIDENED: i64 = 1 << 26;
/// Every form of panels is this wide, or a divisor of it.
const WIDEST_PANEL: i64 = 64;

/// `[out, in]` or, for experts, `[experts, out, in]`. Only a plain one can be trained.
pub(crate) enum Matrix {
    Plain(Parameter),
    /// As a CPU's kernel reads it, with one for each expert.
    Panels(Vec<PackedWeight>),
    Quantized(Quantized),
}

impl Matrix {
    pub fn outputs(&self) -> i64 {
        match self {
            Self::Plain(Parameter { value, .. }) => value.size()[value.dim() - 2],
            Self::Panels(each) => each[0].outputs as i64,
            Self::Quantized(weight) => weight.outputs,
        }
    }

    pub fn product(&self, ops: &dyn Ops, x: &Tensor, bias: Option<&Tensor>, purpose: Purpose) -> Tensor {
        match self {
            Self::Plain(weight) => ops.linear(x, &weight.value, bias, purpose),
            Self::Panels(only) => Products::best().packed(x, &only[0], bias),
            Self::Quantized(weight) => ops.quantized_linear(x, weight, bias, purpose),
        }
    }

    /// Adds to its own gradient, if it has one, and returns that of `x`.
    pub fn backward(&self, ops: &dyn Ops, x: &Tensor, dy: &Tensor) -> Tensor {
        let Self::Plain(Parameter { value, gradient }) = self else { return self.backward_in_blocks(ops, 0, x, dy) };
        gradient.iter().for_each(|total| ops.add_weight_gradient(total, dy, x));
        ops.linear_backward(dy, value)
    }

    fn backward_in_blocks(&self, ops: &dyn Ops, matrix: i64, x: &Tensor, dy: &Tensor) -> Tensor {
        let height = (WIDENED / x.size()[1] / WIDEST_PANEL).max(1) * WIDEST_PANEL;
        let block = |(first, dy): (i64, Tensor)| {
            ops.linear_backward(&dy, &self.rows(ops, matrix, first..first + dy.size()[1], dy.kind()))
        };
        let blocks = (0..).step_by(height as usize).zip(dy.split(height, 1)).map(block);
        blocks.reduce(|sum, term| sum.to_kind(Kind::Float) + term).expect("it has an output").to_kind(dy.kind())
    }

    /// As [`Ops::grouped_linear`].
    pub fn grouped_product(&self, ops: &dyn Ops, x: &Tensor, ends: &Tensor, purpose: Purpose) -> Tensor {
        match self {
            Self::Plain(weights) => ops.grouped_linear(x, &weights.value, ends, purpose),
            Self::Panels(each) => Products::best().packed_groups(x, each, &groups(ends)),
            Self::Quantized(weights) => ops.grouped_quantized_linear(x, weights, ends, purpose),
        }
    }

    pub fn grouped_backward(&self, ops: &dyn Ops, x: &Tensor, ends: &Tensor, dy: &Tensor) -> Tensor {
        match self {
            Self::Plain(Parameter { value, gradient }) => {
                gradient.iter().for_each(|total| ops.add_grouped_weight_gradient(total, dy, x, ends));
                ops.grouped_linear_backward(dy, value, ends)
            }
            Self::Panels(_) => {
                let one = |(matrix, first, count)| self.backward_in_blocks(ops, matrix, x, &dy.narrow(0, first, count));
                Tensor::cat(&Vec::from_iter(groups(ends).into_iter().map(one)), 0)
            }
            Self::Quantized(weights) => ops.grouped_quantized_backward(dy, weights, ends),
        }
    }

    /// These rows of one of its matrices, from the start of a panel. Only a quantized one's are made in this `kind`.
    pub fn rows(&self, ops: &dyn Ops, matrix: i64, rows: Range<i64>, kind: Kind) -> Tensor {
        match self {
            Self::Plain(Parameter { value, .. }) => {
                value.flatten(0, -2).narrow(0, matrix * self.outputs() + rows.start, rows.end - rows.start)
            }
            Self::Panels(each) => each[matrix as usize].rows(rows),
            Self::Quantized(weights) => ops.widen(&weights.part(matrix..matrix + 1, rows), kind).get(0),
        }
    }

    /// Takes on `values` `[matrices, out, in]`, in place.
    pub fn set(&self, values: &Tensor) {
        match self {
            Self::Plain(Parameter { value, .. }) => value.view_as(values).copy_(values),
            Self::Panels(each) => each.iter().zip(values.unbind(0)).for_each(|(own, values)| own.set(&values)),
            Self::Quantized(weights) => weights.set(values),
        }
    }
}

/// A clone has the same memory.
impl Clone for Matrix {
    fn clone(&self) -> Self {
        match self {
            Self::Plain(Parameter { value, gradient }) => Self::Plain(Parameter {
                value: value.shallow_clone(),
                gradient: gradient.as_ref().map(Tensor::shallow_clone),
            }),
            Self::Panels(each) => Self::Panels(each.clone()),
            Self::Quantized(weights) => Self::Quantized(weights.clone()),
        }
    }
}
