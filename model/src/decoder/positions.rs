//! The angles by which a pass's rows turn.
//!
//! LongRoPE has one set of frequencies for short sequences and another for long ones. transformers changes sets, and
//! computes everything again, when a sequence outgrows the short context. A sampler and a learner must agree on every
//! token, so here a sequence has one set throughout: the long one if it *may* outgrow that context.

use std::iter::repeat_n;

use serde::{Deserialize, Serialize};
use stagger_common::Config;
use tch::{Device, Kind, Tensor};

use crate::layers::scaled;
use crate::ops::Angles;
use crate::ops::packing::indices;
use crate::{Architecture, Packed, upload};

/// How long a sequence may grow.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Reach {
    /// No longer than it is.
    Known,
    /// By so many tokens after its prompt.
    NewTokens(usize),
    /// To so many tokens in all. The sampler and the learner divide an episode into prompt and rest differently, so all
    /// episodes take one set of frequencies.
    Total(usize),
}

impl Reach {
    pub fn of(config: &Config) -> Self {
        match config {
            _ if config.algo.is_supervised() => Self::Known,
            _ if config.has_episodes() => Self::Total(config.prompts.max_tokens + config.longest_sample()),
            _ => Self::NewTokens(config.max_new_tokens),
        }
    }
}

pub struct Rotary {
    ropes: Vec<Frequencies>,
    /// Under LongRoPE.
    short_context: Option<usize>,
    pub reach: Reach,
}

struct Frequencies {
    usual: Tensor,
    long: Option<Tensor>,
    gain: f64,
    /// By which of three positions each pair turns.
    axes: Tensor,
}

impl Rotary {
    pub fn new(architecture: &Architecture, device: Device) -> Self {
        let tensor = |values: &[f32]| Tensor::from_slice(values).to_device(device);
        // Pairs take the axes in turn, for as long as each axis has its share left.
        let sections = architecture.rope_sections().unwrap_or_default();
        let axis = |pair: usize| if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 };
        let ropes = architecture.ropes().into_iter().map(|rope| Frequencies {
            usual: tensor(&rope.frequencies),
            long: rope.long.as_ref().map(|(_, long)| tensor(long)),
            gain: rope.gain,
            axes: indices((0..rope.frequencies.len()).map(axis), device),
        });
        Self { ropes: ropes.collect(), short_context: architecture.short_context(), reach: Reach::Known }
    }

    /// For a prompt of this length, after which so many tokens are known to come. Nothing, unless under LongRoPE.
    pub fn is_long(&self, prompt: usize, rest: usize) -> Option<bool> {
        let longest = match self.reach {
            Reach::Known => prompt + rest,
            Reach::NewTokens(most) => prompt + rest.max(most),
            Reach::Total(most) => most.max(prompt + rest),
        };
        self.short_context.map(|short| longest > short)
    }

    pub fn of_packed(&self, packed: &Packed, positions: &Tensor) -> Vec<Angles> {
        let by_group =
            packed.groups.iter().map(|group| Some(repeat_n(self.is_long(group.prompt, group.longest)?, group.rows)));
        let is_long = by_group.collect::<Option<Vec<_>>>().map(|groups| Vec::from_iter(groups.into_iter().flatten()));
        let is_long = is_long.map(|rows| upload(&Tensor::from_slice(&rows), packed.positions.device()));
        self.angles(positions, is_long.as_ref())
    }

    /// Both are `[rows]`, but for positions on three axes, which are `[rows, 3]`.
    pub fn angles(&self, positions: &Tensor, is_long: Option<&Tensor>) -> Vec<Angles> {
        let positions = positions.to_kind(Kind::Float);
        let angles = |Frequencies { usual, long, gain, axes }: &Frequencies| {
            let positions = if positions.dim() == 2 { positions.index_select(1, axes) } else { positions.unsqueeze(1) };
            let own = long.as_ref().zip(is_long).map(|(long, is_long)| long.where_self(&is_long.unsqueeze(1), usual));
            let angles = &positions * own.as_ref().unwrap_or(usual);
            Angles { cos: scaled(angles.cos(), *gain), sin: scaled(angles.sin(), *gain) }
        };
        self.ropes.iter().map(angles).collect()
    }
}
