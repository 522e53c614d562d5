//! What an adapter does to a parameter. All of it is in fp32, since the result has more digits than the base.

use std::collections::BTreeMap;
use std::ops::Range;

use tch::{Kind, Tensor};

use crate::files::stored::StoredTensor;
use crate::weights::lora::Factors;

/// By the parameter's name, in the order in which they apply. No list is empty.
pub(crate) type Changes<'a> = BTreeMap<String, Vec<Change<'a>>>;

#[derive(Clone, PartialEq)]
pub(crate) enum Change<'a> {
    Replace(StoredTensor<'a>),
    SetRows {
        indices: Vec<i64>,
        rows: StoredTensor<'a>,
    },
    /// Takes out of a matrix the product with which its adapter began.
    Subtract {
        start: Start,
        rank: i64,
        scale: f64,
    },
    Add(Product<'a>),
    /// An embedding's factors are those of its transpose.
    AddTransposed(Product<'a>),
    /// For a matrix of each of the experts in `own`. The factors' ranks hold those of `all` experts.
    AddToExperts {
        product: Product<'a>,
        all: i64,
        own: Range<i64>,
        /// Each matrix is `[in, out]`.
        is_transposed: bool,
    },
    AddBias {
        bias: StoredTensor<'a>,
        scale: f64,
    },
    /// DoRA gives each vector along this dimension a length of its own.
    SetLengths {
        lengths: StoredTensor<'a>,
        dimension: i64,
    },
}

#[derive(Clone, PartialEq)]
pub(crate) struct Product<'a> {
    pub down: StoredTensor<'a>,
    pub up: StoredTensor<'a>,
    pub scale: f64,
}

/// The ways of starting an adapter as a part of its base's matrix.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Start {
    /// The largest singular values.
    Pissa,
    /// The first columns of Q and rows of R, times the adapter's scale.
    Olora,
}

impl Product<'_> {
    pub fn read(&self) -> Factors {
        Factors { down: self.down.read_in_fp32(), up: self.up.read_in_fp32(), scale: self.scale }
    }
}

impl Change<'_> {
    pub fn apply(&self, parameter: Tensor) -> Tensor {
        let parameter = parameter.to_kind(Kind::Float);
        match self {
            Self::Replace(whole) => whole.read_in_fp32(),
            Self::SetRows { indices, rows } => {
                parameter.index_copy(0, &Tensor::from_slice(indices), &rows.read_in_fp32())
            }
            Self::Subtract { start, rank, scale } => {
                let (basis, share) = match start {
                    Start::Pissa => (parameter.svd(true, true).0.slice(1, 0, *rank, 1), 1.0),
                    Start::Olora => (Tensor::linalg_qr(&parameter.slice(1, 0, *rank, 1), "reduced").0, *scale),
                };
                &parameter - basis.mm(&basis.tr().mm(&parameter)) * share
            }
            Self::Add(product) => product.read().added_to(&parameter),
            Self::AddTransposed(product) => product.read().added_to(&parameter.tr()).tr().contiguous(),
            Self::AddToExperts { product, all, own, is_transposed } => {
                // `down` is `[all, rank, in]`, and `up` is `[out, rank, all]`.
                let rank = product.down.row_count() / all;
                let down = product.down.rows(own.start * rank..own.end * rank).read_in_fp32();
                let up = product.up.read_in_fp32().view([-1, rank, *all]).slice(2, own.start, own.end, 1);
                let each = up.permute([2, 0, 1]).bmm(&down.view([own.end - own.start, rank, -1]));
                let each = if *is_transposed { each.transpose(1, 2) } else { each };
                each.reshape_as(&parameter) * product.scale + parameter
            }
            Self::AddBias { bias, scale } => parameter + bias.read_in_fp32() * *scale,
            Self::SetLengths { lengths, dimension } => {
                let found = parameter.norm_scalaropt_dim(2, [*dimension], true);
                parameter * (lengths.read_in_fp32().view_as(&found) / found)
            }
        }
    }
}
