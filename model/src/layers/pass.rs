//! What a layer is told of the pass that goes through it.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;

use tch::{Kind, Tensor};

use super::WholeImage;
use crate::architecture::spec::Scales;
use crate::ops::packing::Spans;
use crate::ops::{Angles, DeltaStates, Extensions, Lanes, Norm, Ops, Parameter, Purpose, Sequences};
use crate::{Packed, Ranks};

/// What all layers of one pass share.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    pub ops: &'a dyn Ops,
    pub purpose: Purpose,
    pub norm_eps: f64,
    pub scales: Scales,
    pub order: &'a Order,
    pub context: Context<'a>,
    /// Whether rows go through the experts that their sampler chose, where the pass has those.
    pub replays_experts: bool,
    /// `[experts]`: the balancing loss's gradient for each row's share of each expert, in a backward pass that has one.
    pub balancing: Option<&'a Tensor>,
    /// On a server whose ranks each have a share of every layer.
    pub ranks: Option<&'a Ranks>,
}

/// What follows from a pass's tokens and their order, and what its layers leave for each other.
#[derive(Default)]
pub(crate) struct Order {
    /// For each of the architecture's ropes.
    pub angles: Vec<Angles>,
    /// In a packed pass through linear attention.
    pub sequences: Option<Sequences>,
    pub seen: Option<Seen>,
    /// `[rows, blocks, width]`: a second embedding. The backward pass turns it into its gradient, block by block.
    pub block_inputs: OnceCell<Tensor>,
    /// In a packed pass, by the block that lends them: keys and values for each span, and their borrowers' fp32 gradient.
    pub lent: RefCell<HashMap<usize, Tensor>>,
    pub lent_gradients: RefCell<HashMap<usize, Tensor>>,
}

/// The rows of a pass that are images' tokens.
pub(crate) struct Seen {
    pub rows: Tensor,
    /// `[those rows, hidden]` in fp32, in place of their embeddings.
    pub features: Tensor,
    /// If each image's tokens all see each other.
    pub wholes: Vec<WholeImage>,
}

/// What a token attends to.
#[derive(Clone, Copy)]
pub(crate) enum Context<'a> {
    /// Tokens of this pass.
    Packed(&'a Packed),
    /// Rows of the cache, which each lane reads for itself.
    Cached(&'a CachedLanes),
    /// Rows of the cache, which the lanes of one sequence read together.
    Extended(&'a CachedLanes, &'a Extensions),
}

pub(crate) struct CachedLanes {
    pub all: Lanes,
    /// The same lanes over the cache's recent rows, if it has any.
    pub recent: Option<Lanes>,
    /// For linear attention's steps: the lanes of each sequence, which follow each other.
    pub runs: Option<Spans>,
}

impl CachedLanes {
    /// For a layer that needs only a sequence's last tokens.
    pub fn recent(&self) -> &Lanes {
        self.recent.as_ref().expect("the cache of such a model has recent rows")
    }
}

/// One layer's part of the cache. Each tensor's last row is spare.
pub(crate) enum Store {
    Nothing,
    /// `[rows, keys and values]`.
    Everything(Tensor),
    /// `[recent rows, keys and values]`.
    Window(Tensor),
    /// With a row for each recent row.
    States(DeltaStates),
    /// `[rows, active experts]`, as bytes.
    Choices(Tensor),
}

/// Where a pass's tokens go in a layer's store.
#[derive(Clone, Copy)]
pub(crate) struct Cache<'a> {
    pub store: &'a Store,
    /// `[tokens]` each.
    pub rows: &'a Tensor,
    pub recent_rows: &'a Tensor,
}

impl Pass<'_> {
    pub fn norm<'w>(&self, weight: &'w Parameter) -> Norm<'w> {
        Norm { weight, eps: self.norm_eps, offset: self.scales.norm_offset }
    }

    /// Normalises rows of the model's type, apart from the stream.
    pub fn normalize(&self, x: &Tensor, weight: &Parameter) -> Tensor {
        self.ops.add_norm(&x.to_kind(Kind::Float).contiguous(), None, self.norm(weight)).output
    }

    pub fn normalize_backward(&self, dy: &Tensor, x: &Tensor, weight: &Parameter) -> Tensor {
        let x = x.to_kind(Kind::Float).contiguous();
        self.ops.norm_backward(&dy.contiguous(), &x, self.norm(weight), &x.zeros_like())
    }

    pub fn summed_over_ranks(&self, own: Tensor) -> Tensor {
        if let Some(ranks) = self.ranks { ranks.sum(own) } else { own }
    }

    /// The result of a norm or of an activation, unless the backward pass is to compute it again.
    pub fn keep(&self, cheap_result: Tensor) -> Option<Tensor> {
        (!self.ops.recomputes_cheap_results()).then_some(cheap_result)
    }

    pub fn whole_images(&self) -> &[WholeImage] {
        self.order.seen.as_ref().map_or(&[], |seen| &seen.wholes)
    }

    pub fn sequences(&self) -> &Sequences {
        self.order.sequences.as_ref().expect("a packed pass through linear attention has them")
    }

    pub fn packed(&self) -> &Packed {
        let Context::Packed(packed) = self.context else { unreachable!("training has no cache") };
        packed
    }
}
