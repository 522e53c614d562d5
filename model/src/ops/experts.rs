//! What the operations of a mixture of experts take and give, and the groups of rows that each have their own matrix.

use tch::{Kind, Tensor};

use crate::download;

#[derive(Clone, Copy)]
pub struct Router {
    /// How many experts each token goes through.
    pub active: i64,
    /// Their weights add up to 1, and not to their share of the softmax over all experts.
    pub is_normalized: bool,
}

/// Both are `[rows, active]`.
pub struct Routed {
    /// The experts with the highest logits, whether or not others were given.
    pub best: Tensor,
    /// In fp32, of the experts that are used.
    pub weights: Tensor,
}

/// A token has a copy for each of its experts. These are in the order of their experts, and then of their tokens.
pub struct Sorted {
    /// `[copies]`: the row of each one's token.
    pub rows: Tensor,
    /// `[rows, active]`: where each choice's copy stands.
    pub places: Tensor,
    /// `[experts]` of int32: where each one's copies end.
    pub ends: Tensor,
}

/// The gradients of the inputs of [`Ops::mix_rows`](super::Ops::mix_rows).
pub struct Mixed {
    pub x: Tensor,
    pub weights: Tensor,
}

impl Router {
    /// From fp32 `logits` `[rows, experts]`.
    pub fn weights(self, logits: &Tensor, chosen: &Tensor) -> Tensor {
        if self.is_normalized {
            logits.gather(1, chosen, false).softmax(1, Kind::Float)
        } else {
            logits.softmax(1, Kind::Float).gather(1, chosen, false)
        }
    }
}

/// The index, first row and number of rows of each group that has some. This waits for the device.
pub fn groups(ends: &Tensor) -> Vec<(i64, i64, i64)> {
    let ends = download::<i64>(&ends.to_kind(Kind::Int64));
    let starts = [0].into_iter().chain(ends.iter().copied());
    let all = (0..).zip(starts).zip(&ends).map(|((group, start), end)| (group, start, end - start));
    all.filter(|(.., count)| *count > 0).collect()
}

/// One group after another.
pub fn each(x: &Tensor, ends: &Tensor, product: impl Fn(i64, &Tensor) -> Tensor) -> Tensor {
    let parts = groups(ends).into_iter().map(|(group, start, count)| product(group, &x.narrow(0, start, count)));
    Tensor::cat(&parts.collect::<Vec<_>>(), 0)
}
