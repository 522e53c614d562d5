//! What the operations take and give.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::packing::Spans;
use crate::architecture::spec::Heads;

pub struct Parameter {
    pub value: Tensor,
    /// In fp32. Absent when the parameter is not being trained.
    pub gradient: Option<Tensor>,
}

impl Parameter {
    /// `gradient` is computed only if the parameter is being trained.
    pub fn add_gradient(&self, gradient: impl FnOnce() -> Tensor) {
        if let Some(total) = &self.gradient {
            let _ = total.shallow_clone().g_add_(&gradient());
        }
    }
}

/// What a product is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A row's result should not depend on the other rows.
    Sampling,
    Training,
}

#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub weight: &'a Parameter,
    pub eps: f64,
    /// Added to each weight.
    pub offset: f64,
}

pub struct Normed {
    /// The fp32 rows that were normalised.
    pub input: Tensor,
    /// In the type of the norm's weight.
    pub output: Tensor,
}

/// The angle by which each row's heads turn, `[rows, pairs]`. Value `i` turns with value `i + pairs`, and any after
/// the last pair stay as they are.
pub struct Angles {
    pub cos: Tensor,
    pub sin: Tensor,
}

#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    pub heads: Heads,
    pub angles: &'a Angles,
    pub head_norms: Option<HeadNorms<'a>>,
}

/// Applied to each head before it turns.
#[derive(Clone, Copy)]
pub struct HeadNorms<'a> {
    pub queries: Norm<'a>,
    pub keys: Norm<'a>,
}

/// Where a pass stores its keys and values.
#[derive(Clone, Copy)]
pub struct CacheWrite<'a> {
    /// One layer's pool, `[cache rows, keys and values]`.
    pub pool: &'a Tensor,
    /// `[rows]`: the cache row of each.
    pub rows: &'a Tensor,
}

/// Which cache rows each lane attends to. A lane is one new token.
pub struct Lanes {
    /// `[tables, width]` of int32: the cache rows of each sequence, by position. Two that have the same row at a position
    /// may stand in for each other up to there.
    pub tables: Tensor,
    /// `[lanes]`: each one's table, and the position of its token, which is the last that it sees.
    pub lane_tables: Tensor,
    pub positions: Tensor,
    /// Above every position, and at most the tables' width.
    pub longest: i64,
}

/// Queries `[rows, heads * size]`, and keys and values `[key rows, kv heads * size]`; or their gradients.
pub struct Qkv {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub heads: Heads,
}

/// For each query head, a score that joins its softmax and has no value. Most families have none.
pub type Sinks<'a> = Option<&'a Parameter>;

/// The projection of gated attention, taken apart.
pub struct Gated {
    pub qkv: Tensor,
    /// From 0 to 1, for each value of attention's result.
    pub gates: Tensor,
}

pub struct Attended {
    pub output: Tensor,
    pub saved: Saved,
}

/// What attention's backward pass needs besides the inputs and the output.
pub enum Saved {
    Nothing,
    LogSumExp(Tensor),
    Runs(Vec<Run>),
}

/// Spans that lie next to each other and are computed in one call, with what its backward pass needs.
pub struct Run {
    pub query_rows: Range<usize>,
    pub key_rows: Range<usize>,
    pub call: Call,
}

pub enum Call {
    Short {
        queries: Spans,
        keys: Spans,
        logsumexp: Option<Tensor>,
    },
    /// One span. Its padded copies are made again in the backward pass, since they are as large as all else that
    /// attention keeps.
    Long {
        logsumexp: Tensor,
    },
}

impl Heads {
    pub fn keys_and_values(self, qkv: &Tensor) -> Tensor {
        qkv.narrow(1, self.query_width(), 2 * self.key_width())
    }

    /// Views of the queries in `qkv`, and of the two halves of `kv`.
    pub fn split(self, qkv: &Tensor, kv: &Tensor) -> Qkv {
        Qkv {
            q: qkv.narrow(1, 0, self.query_width()),
            k: kv.narrow(1, 0, self.key_width()),
            v: kv.narrow(1, self.key_width(), self.key_width()),
            heads: self,
        }
    }
}

/// The gradient of each input of `forward`, given that of its output.
pub fn gradients<const N: usize>(
    dy: &Tensor,
    inputs: [&Tensor; N],
    forward: impl Fn([&Tensor; N]) -> Tensor,
) -> [Tensor; N] {
    let inputs = inputs.map(|input| input.detach().set_requires_grad(true));
    let product = (forward(inputs.each_ref()) * dy).sum(Kind::Float);
    Tensor::run_backward(&[product], &inputs, false, false).try_into().expect("each input has a gradient")
}
