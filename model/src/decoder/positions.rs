//! The angles by which a pass's rows turn.
//!
//! LongRoPE has one set of frequencies for short sequences and another for long ones. transformers changes sets, and
//! computes everything again, when a sequence outgrows the short context. A sampler and a learner must agree on every
//! token, so here a sequence has one set throughout: the long one if it *may* outgrow that context.

use std::iter::repeat_n;

use stagger_common::Config;
use tch::{Device, Kind, Tensor};

use crate::layers::scaled;
use crate::ops::Angles;
use crate::{Architecture, Packed, upload};

pub struct Rotary {
    ropes: Vec<Frequencies>,
    /// Under LongRoPE.
    short_context: Option<usize>,
    /// The most tokens that may follow a prompt.
    reach: usize,
}

struct Frequencies {
    usual: Tensor,
    long: Option<Tensor>,
    gain: f64,
}

impl Rotary {
    pub fn new(architecture: &Architecture, device: Device) -> Self {
        let tensor = |values: &[f32]| Tensor::from_slice(values).to_device(device);
        let ropes = architecture.ropes().into_iter().map(|rope| Frequencies {
            usual: tensor(&rope.frequencies),
            long: rope.long.as_ref().map(|(_, long)| tensor(long)),
            gain: rope.gain,
        });
        Self { ropes: ropes.collect(), short_context: architecture.short_context(), reach: 0 }
    }

    pub fn expect(&mut self, config: &Config) {
        let short = self.short_context.unwrap_or(0);
        self.reach = match config {
            _ if config.algo.is_supervised() => 0,
            _ if !config.has_episodes() => config.max_new_tokens,
            // The sampler and the learner divide an episode into prompt and rest differently, so all take one set.
            _ if config.prompts.max_tokens + config.longest_sample() > short => short + 1,
            _ => 0,
        };
    }

    /// For a prompt of this length, after which so many tokens are known to come. Nothing, unless under LongRoPE.
    pub fn is_long(&self, prompt: usize, rest: usize) -> Option<bool> {
        self.short_context.map(|short| prompt + rest.max(self.reach) > short)
    }

    pub fn of_packed(&self, packed: &Packed) -> Vec<Angles> {
        let by_group =
            packed.groups.iter().map(|group| Some(repeat_n(self.is_long(group.prompt, group.longest)?, group.rows)));
        let is_long = by_group.collect::<Option<Vec<_>>>().map(|groups| Vec::from_iter(groups.into_iter().flatten()));
        let is_long = is_long.map(|rows| upload(&Tensor::from_slice(&rows), packed.positions.device()));
        self.angles(&packed.positions, is_long.as_ref())
    }

    /// Both are `[rows]`.
    pub fn angles(&self, positions: &Tensor, is_long: Option<&Tensor>) -> Vec<Angles> {
        let positions = positions.to_kind(Kind::Float).unsqueeze(1);
        let angles = |Frequencies { usual, long, gain }: &Frequencies| {
            let own = long.as_ref().zip(is_long).map(|(long, is_long)| long.where_self(&is_long.unsqueeze(1), usual));
            let angles = &positions * own.as_ref().unwrap_or(usual);
            Angles { cos: scaled(angles.cos(), *gain), sin: scaled(angles.sin(), *gain) }
        };
        self.ropes.iter().map(angles).collect()
    }
}
