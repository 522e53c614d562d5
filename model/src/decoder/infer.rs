//! Sampling's passes: a prefill that fills the KV cache, and a decode step that reads it.

use std::ops::Range;

use tch::Tensor;

use super::Decoder;
use crate::packing::{Spans, indices};
use crate::{Continuations, Packed};

/// One preallocated arena for each layer, `[rows, keys and values]`. Its user decides which rows hold what.
pub struct KvCache(Vec<Tensor>);

/// A sequence in a decode step.
#[derive(Clone, Debug)]
pub struct Lane {
    /// The token drawn last.
    pub token: u32,
    /// The cache rows of its prompt.
    pub prompt: Range<usize>,
    /// The cache rows of its completion so far. The step writes the last, which is `token`'s.
    pub own: Range<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct Draw {
    /// 0 takes the likeliest token.
    pub temperature: f32,
    pub uniform: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Drawn {
    pub token: u32,
    pub logprob: f32,
    pub entropy: f32,
}

impl Drawn {
    /// Brings the rows that [`Ops::sample`](crate::ops::Ops::sample) made to the host.
    pub(super) fn read(rows: &Tensor) -> Vec<Self> {
        let values = Vec::<f32>::try_from(rows.view(-1)).expect("draws are fp32");
        let drawn = |&[token, logprob, entropy]: &[f32; 3]| Self { token: token as u32, logprob, entropy };
        values.as_chunks().0.iter().map(drawn).collect()
    }
}

impl KvCache {
    /// A row past those asked for, which the lanes that only pad a batch use.
    pub(super) fn spare_row(&self) -> usize {
        self.0[0].size()[0] as usize - 1
    }
}

impl Decoder {
    pub fn new_cache(&self, rows: usize) -> KvCache {
        let shape = [rows as i64 + 1, 2 * self.architecture.attention_widths().1];
        KvCache((0..self.architecture.layers).map(|_| Tensor::empty(shape, self.compute().options())).collect())
    }

    /// Stores each prompt from the cache row given. Returns the logits of each one's next token.
    pub fn prefill(&self, cache: &mut KvCache, prompts: &[(&[u32], usize)]) -> Tensor {
        let device = self.compute().device;
        let groups: Vec<_> = prompts.iter().map(|&(prompt, _)| Continuations { prompt, completions: vec![] }).collect();
        let packed = Packed::new(&groups, device);
        let rows = indices(prompts.iter().flat_map(|&(prompt, start)| start..start + prompt.len()), device);
        let x = self.through_blocks(cache, [&packed.tokens, &packed.positions, &rows], |q, kv, _| {
            let [out, _] = self.attend_packed(&packed, q, kv);
            out
        });
        let last_rows = indices(packed.queries.ranges.iter().map(|rows| rows.end - 1), device);
        self.weights.head.forward(&self.final_norm(&x.index_select(0, &last_rows)))
    }

    /// The logits of each lane's next token.
    pub fn decode(&self, cache: &mut KvCache, lanes: &[Lane]) -> Tensor {
        let device = self.compute().device;
        let tokens = indices(lanes.iter().map(|lane| lane.token as usize), device);
        let positions = indices(lanes.iter().map(|lane| lane.prompt.len() + lane.own.len() - 1), device);
        let rows = indices(lanes.iter().map(|lane| lane.own.end - 1), device);
        let prompts = Spans::new(lanes.iter().map(|lane| lane.prompt.clone()).collect(), device);
        let own = Spans::new(lanes.iter().map(|lane| lane.own.clone()).collect(), device);
        self.decode_rows(cache, [&tokens, &positions, &rows], [&prompts, &own])
    }

    /// `inputs` are each lane's token, its position, and the cache row that it goes into.
    pub(super) fn decode_rows(&self, cache: &KvCache, inputs: [&Tensor; 3], spans: [&Spans; 2]) -> Tensor {
        let x = self.through_blocks(cache, inputs, |q, _, arena| {
            self.with_qkv(q, arena, |qkv| self.ops.attend_cached(qkv, spans))
        });
        self.weights.head.forward(&self.final_norm(&x))
    }

    /// Draws a token from each row of `logits`, on their device.
    pub fn sample(&self, logits: &Tensor, draws: &[Draw]) -> Vec<Drawn> {
        let draws: Vec<f32> = draws.iter().flat_map(|draw| [draw.temperature, draw.uniform]).collect();
        let drawn = self.ops.sample(logits, &Tensor::from_slice(&draws).view([-1, 2]).to_device(logits.device()));
        Drawn::read(&drawn)
    }

    /// `attend` gets the new queries, the new keys and values, and the layer's arena with those already in it.
    fn through_blocks(
        &self,
        cache: &KvCache,
        [tokens, positions, rows]: [&Tensor; 3],
        attend: impl Fn(&Tensor, &Tensor, &Tensor) -> Tensor,
    ) -> Tensor {
        let (mut x, angles) = self.embed(tokens, positions);
        for (block, arena) in self.weights.blocks.iter().zip(&cache.0) {
            (x, _) = self.block(block, &x, &angles, |q, kv| {
                let _ = arena.shallow_clone().index_copy_(0, rows, kv);
                [attend(q, kv, arena), Tensor::new()]
            });
        }
        x
    }
}
