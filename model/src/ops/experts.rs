//! A mixture of experts in libtorch calls: the router's choice, the sorting of tokens by expert, and products in which
//! each group of rows has its own matrix.

use tch::{Kind, Tensor};

use super::{CacheWrite, Ops};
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

/// The gradients of the inputs of [`Ops::mix_rows`].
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

pub fn route(logits: &Tensor, router: Router, given: Option<&Tensor>, record: Option<CacheWrite>) -> Routed {
    let logits = logits.to_kind(Kind::Float);
    let (_, best) = logits.topk(router.active, 1, true, true);
    let chosen = given.unwrap_or(&best);
    if let Some(CacheWrite { pool, rows }) = record {
        let _ = pool.shallow_clone().index_copy_(0, rows, &chosen.to_kind(Kind::Uint8));
    }
    Routed { weights: router.weights(&logits, chosen), best }
}

pub fn sort(chosen: &Tensor, experts: i64) -> Sorted {
    let (by_expert, order) = chosen.reshape(-1).sort_stable(true, 0, false);
    Sorted {
        rows: order.floor_divide_scalar(chosen.size()[1]),
        places: order.argsort(0, false).view_as(chosen),
        ends: Tensor::arange(experts, (Kind::Int64, chosen.device())).bucketize(&by_expert, true, true),
    }
}

pub fn mix_backward(dy: &Tensor, x: &Tensor, Sorted { rows, places, .. }: &Sorted, weights: &Tensor) -> Mixed {
    let dy = dy.index_select(0, rows);
    let sorted_weights = weights.take(&places.view(-1).argsort(0, false));
    Mixed {
        x: (&dy * sorted_weights.unsqueeze(1)).to_kind(dy.kind()),
        weights: (dy.to_kind(Kind::Float) * x).sum_dim_intlist(1, false, Kind::Float).take(places),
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

pub fn add_each(ops: &(impl Ops + ?Sized), total: &Tensor, dy: &Tensor, x: &Tensor, ends: &Tensor) {
    for (group, start, count) in groups(ends) {
        ops.add_weight_gradient(&total.get(group), &dy.narrow(0, start, count), &x.narrow(0, start, count));
    }
}
