//! One decoder for the Llama, Qwen2 and Qwen3 families. Training and sampling share its block.

mod head;
mod infer;
mod replay;
mod train;

pub use head::Output;
pub use infer::{Draw, Drawn, KvCache, Lane};
pub use replay::Replay;
use tch::{Kind, Tensor};
pub use train::Tape;

use crate::ops::{self, Ops, Qkv};
use crate::weights::Block;
use crate::{Architecture, Compute, Packed, Weights};

pub const CHUNK_LOGITS: i64 = 1 << 26;

pub struct Decoder {
    pub architecture: Architecture,
    pub weights: Weights,
    /// The most logits that training holds at once. Only the last chunk is kept for the backward pass.
    pub chunk_logits: i64,
    ops: &'static dyn Ops,
    frequencies: Tensor,
}

/// The angle by which each row's heads turn, `[rows, head size / 2]`.
struct Angles {
    cos: Tensor,
    sin: Tensor,
}

/// What a block computed on its way, in order. The residual stream stays in fp32.
struct Activations {
    attention_input: Tensor,
    /// The queries and keys before their own norm, where there is one.
    unnormed: Option<[Tensor; 2]>,
    qkv: Tensor,
    attended: [Tensor; 2],
    middle: Tensor,
    mlp_input: Tensor,
    gate_up: Tensor,
    gated: Tensor,
}

impl Decoder {
    pub fn new(architecture: &Architecture, weights: Weights) -> Self {
        let device = weights.trained.compute().device;
        let frequencies = Tensor::from_slice(&architecture.frequencies).to_device(device);
        Self {
            architecture: architecture.clone(),
            weights,
            chunk_logits: CHUNK_LOGITS,
            ops: ops::for_device(device),
            frequencies,
        }
    }

    pub fn compute(&self) -> Compute {
        self.weights.trained.compute()
    }

    fn embed(&self, tokens: &Tensor, positions: &Tensor) -> (Tensor, Angles) {
        let angles = positions.to_kind(Kind::Float).outer(&self.frequencies);
        let x = self.weights.embedding.value.index_select(0, tokens).to_kind(Kind::Float);
        (x, Angles { cos: angles.cos(), sin: angles.sin() })
    }

    /// Takes `x` `[rows, hidden]` through a block. `attend` gets the queries, and the keys beside the values.
    fn block(
        &self,
        block: &Block,
        x: &Tensor,
        angles: &Angles,
        attend: impl FnOnce(&Tensor, &Tensor) -> [Tensor; 2],
    ) -> (Tensor, Activations) {
        let (ops, eps) = (self.ops, self.architecture.norm_eps);
        let (queries, keys) = self.architecture.attention_widths();
        let plus = |x: &Tensor, change: Tensor| {
            let sum = change.to_kind(Kind::Float);
            ops.accumulate(&sum, x);
            sum
        };

        let attention_input = ops.rms_norm(x, &block.attention_norm.value, eps);
        let qkv = block.qkv.forward(&attention_input);
        let unnormed = block.qk_norm.as_ref().map(|weights| {
            let mut parts = self.queries_and_keys(&qkv);
            [0, 1].map(|part| {
                let heads = parts[part].copy().view([-1, self.architecture.head_size]);
                let normed = ops.rms_norm(&heads, &weights[part].value, eps).view_as(&parts[part]);
                parts[part].copy_(&normed);
                heads
            })
        });
        ops.rotate(&qkv.narrow(1, 0, queries + keys), &angles.cos, &angles.sin);
        let attended = attend(&qkv.narrow(1, 0, queries), &qkv.narrow(1, queries, 2 * keys));
        let middle = plus(x, block.out.forward(&attended[0]));

        let mlp_input = ops.rms_norm(&middle, &block.mlp_norm.value, eps);
        let gate_up = block.gate_up.forward(&mlp_input);
        let gated = ops.swiglu(&gate_up);
        let y = plus(&middle, block.down.forward(&gated));
        (y, Activations { attention_input, unnormed, qkv, attended, middle, mlp_input, gate_up, gated })
    }

    fn queries_and_keys(&self, qkv: &Tensor) -> [Tensor; 2] {
        let (queries, keys) = self.architecture.attention_widths();
        [qkv.narrow(1, 0, queries), qkv.narrow(1, queries, keys)]
    }

    /// Calls `attend` with `q`, and with the two halves of `kv`.
    fn with_qkv<T>(&self, q: &Tensor, kv: &Tensor, attend: impl FnOnce(Qkv) -> T) -> T {
        let halves = kv.chunk(2, 1);
        attend(Qkv { q, k: &halves[0], v: &halves[1], head_size: self.architecture.head_size })
    }

    fn attend_packed(&self, packed: &Packed, q: &Tensor, kv: &Tensor) -> [Tensor; 2] {
        let kv = kv.index_select(0, &packed.key_rows);
        self.with_qkv(q, &kv, |qkv| self.ops.attend(qkv, &packed.queries, &packed.keys))
    }

    fn final_norm(&self, x: &Tensor) -> Tensor {
        self.ops.rms_norm(x, &self.weights.norm.value, self.architecture.norm_eps)
    }
}
