//! Attention for an image whose tokens all see each other, as in Gemma 3.
//!
//! The kernels are causal. So the few rows of such an image are computed again here, in libtorch calls on any device.

use std::ops::Range;

use tch::{Kind, Tensor};

use crate::ops::{Heads, Qkv, gradients};

pub(crate) struct WholeImage {
    /// In the pass.
    pub first_row: usize,
    pub positions: Range<usize>,
    /// Where its sequence's keys are: in a packed pass their first row, and otherwise their table.
    pub sequence: usize,
}

impl WholeImage {
    /// Its own of a pass's rows.
    pub fn rows_of(&self, all: &Tensor) -> Tensor {
        all.narrow(0, self.first_row as i64, self.positions.len() as i64)
    }

    /// The first position that any of its tokens sees, and how many they see.
    pub fn visible(&self, heads: Heads) -> (i64, i64) {
        let first = heads.window.map_or(0, |window| (self.positions.start as i64 + 1 - window).max(0));
        (first, self.positions.end as i64 - first)
    }

    /// Its queries, and the keys and values that they see, from those of a packed pass.
    pub fn part_of(&self, all: &Qkv) -> Qkv {
        let (first, count) = self.visible(all.heads);
        let [k, v] = [&all.k, &all.v].map(|own| own.narrow(0, self.sequence as i64 + first, count));
        Qkv { q: self.rows_of(&all.q), k, v, heads: all.heads }
    }
}

/// The keys end with the image's own. A window still hides those that lie too far back.
pub fn attend(Qkv { q, k, v, heads }: &Qkv) -> Tensor {
    let (queries, keys) = (q.size()[0], k.size()[0]);
    let by_head = |x: &Tensor| x.to_kind(Kind::Float).unflatten(1, [heads.keys, -1, heads.size]).permute([1, 2, 0, 3]);
    let mut scores = by_head(q).matmul(&by_head(k).transpose(2, 3)) * heads.scale;
    if let Some(window) = heads.window {
        let is_too_old = Tensor::ones([queries, keys], (Kind::Bool, q.device())).tril(keys - queries - window);
        scores = scores.masked_fill(&is_too_old, f64::NEG_INFINITY);
    }
    scores.softmax(3, Kind::Float).matmul(&by_head(v)).permute([2, 0, 1, 3]).flatten(1, 3).to_kind(q.kind())
}

/// Adds the gradients of `inputs` to the `totals`.
pub fn attend_backward(dy: &Tensor, inputs: &Qkv, totals: Qkv) {
    let own = gradients(dy, [&inputs.q, &inputs.k, &inputs.v], |all| {
        let [q, k, v] = all.map(Tensor::shallow_clone);
        attend(&Qkv { q, k, v, heads: inputs.heads })
    });
    [totals.q, totals.k, totals.v].iter_mut().zip(own).for_each(|(total, own)| *total += own);
}
