//! The memory that a training pass takes for each token. A test compares this with what the passes really allocate.

use stagger_common::config::Kernels;
use tch::Kind;

use crate::architecture::spec::{KindSpec, LayerSpec};
use crate::ops::Form;
use crate::{Architecture, Compute};

/// In bytes for each token, without its logits.
#[derive(Clone, Copy, Debug)]
pub struct PassMemory {
    /// What all blocks leave for the backward pass.
    kept: f64,
    /// The fp32 stream before each block, from which that can be computed again.
    inputs: f64,
    /// What the largest block leaves.
    block: f64,
    /// What is in use besides, while the most demanding layer computes its gradients.
    working: f64,
}

/// The bytes of the two types that a pass uses.
#[derive(Clone, Copy)]
struct ValueBytes {
    value: i64,
    /// That of a value that is cheap to compute again: 0 where it is not kept.
    cheap: i64,
}

const FLOAT: i64 = 4;
const INDEX: i64 = 8;
/// A token's id, position and log-probability, and their like.
const SCALARS: i64 = 32 * INDEX;

impl PassMemory {
    pub fn new(model: &Architecture, kernels: Kernels, compute: Compute) -> Self {
        let (form, hidden) = (Form::of(kernels, compute.device), model.hidden);
        let value = if compute.kind == Kind::Float { FLOAT } else { 2 };
        let bytes = ValueBytes { value, cheap: if form == Form::Cpu { 0 } else { value } };
        let of_block = |block: &Vec<LayerSpec>| block.iter().map(|layer| kept(layer, hidden, bytes)).sum::<i64>();
        let in_layer = model.specs().map(|layer| working(layer, hidden, value, form)).max().unwrap_or(0);
        // The rows that predict a token, before the final norm and after it; their gradients; and the stream's.
        let around = 4 * (FLOAT + value) * hidden + SCALARS;
        // A second embedding lasts the whole pass, and its backward pass has several fp32 copies. Lent keys last too.
        let second = model.block_inputs.as_ref().map_or(0, |spec| spec.projection.shape()[0]);
        let lenders = model.specs().filter_map(LayerSpec::attention).filter(|spec| spec.lends_as.is_some());
        let lent: i64 = lenders.map(|spec| 2 * (value + FLOAT) * spec.cached_width()).sum();
        let (in_layer, around) = (in_layer.max((4 * FLOAT + 2 * value) * second), around + value * second + lent);
        let angles: usize = model.ropes().iter().map(|rope| 2 * FLOAT as usize * rope.frequencies.len()).sum();
        Self {
            kept: model.blocks().map(of_block).sum::<i64>() as f64,
            inputs: (FLOAT * hidden * model.layers as i64) as f64,
            block: model.blocks().map(of_block).max().unwrap_or(0) as f64,
            working: (in_layer + around) as f64 + angles as f64,
        }
    }

    pub fn in_training(self, recomputes_blocks: bool) -> f64 {
        self.working + if recomputes_blocks { self.inputs + self.block } else { self.kept }
    }

    /// With no backward pass to follow.
    pub fn forward_only(self) -> f64 {
        self.working + self.block
    }
}

/// As each layer's `Activations` list it.
fn kept(layer: &LayerSpec, hidden: i64, ValueBytes { value, cheap }: ValueBytes) -> i64 {
    let own = match &layer.kind {
        KindSpec::Attention(spec) => {
            let (queries, qkv) = (spec.heads.query_width(), spec.heads.query_width() + 2 * spec.heads.key_width());
            let before_norms = if spec.qk_norms.is_some() { qkv } else { 0 };
            let gates = if spec.is_gated { queries } else { 0 };
            value * (qkv + before_norms + queries + gates) + FLOAT * spec.heads.queries
        }
        KindSpec::LinearAttention(spec) => value * (spec.inputs.shape()[0] + spec.out.inputs),
        KindSpec::Mlp(spec) => (2 * value + cheap) * spec.down.inputs,
        KindSpec::BlockInput(spec) => 2 * value * spec.out.inputs,
        KindSpec::Experts(spec) => {
            let [experts, _, inner] = spec.down.shape;
            let shared =
                spec.shared.as_ref().map_or(0, |own| (2 * value + cheap) * own.mlp.down.inputs + value * (hidden + 1));
            let branches = if spec.branch_norms().is_some() { value * hidden } else { 0 };
            shared
                + branches
                + value * experts
                + spec.active * ((2 * value + cheap) * inner + value * hidden + 4 * INDEX + FLOAT)
        }
    };
    own + (FLOAT + cheap + if layer.result_norm.is_some() { value } else { 0 }) * hidden
}

/// The most that a layer's backward pass has allocated at once.
fn working(layer: &LayerSpec, hidden: i64, value: i64, form: Form) -> i64 {
    let is_fused = matches!(form, Form::Cuda | Form::Interpreted);
    match &layer.kind {
        // The gradients, and a long span's padded copies of them and of the inputs. Flash attention's sums are no larger.
        KindSpec::Attention(spec) => {
            let all = 2 * (spec.heads.query_width() + spec.heads.key_width());
            value * all * if form == Form::Cpu { 2 } else { 4 }
        }
        KindSpec::LinearAttention(spec) => {
            let (heads, width) = (spec.shape.value_heads, spec.shape.head_width());
            // A state and its gradient for each chunk, and two matrices over the chunk's tokens.
            let chunk = if is_fused && value == FLOAT { 16 } else { 64 };
            let of_chunks = heads * (2 * spec.shape.key_size * spec.shape.value_size / chunk + 2 * chunk);
            match is_fused {
                true => value * (spec.inputs.shape()[0] + 2 * heads * width + 4 * spec.out.inputs + of_chunks),
                // Autograd keeps every step between the two projections.
                false => FLOAT * (16 * heads * width + 3 * of_chunks),
            }
        }
        // A CPU's product also has fp32 sums, and a copy of an operand, which is wider where bf16 has no arithmetic.
        KindSpec::Mlp(spec) if form == Form::Cpu => 2 * (value * spec.down.inputs + FLOAT * hidden),
        KindSpec::Mlp(spec) => value * spec.down.inputs * if form == Form::Portable { 6 } else { 2 },
        KindSpec::BlockInput(spec) => 4 * value * spec.out.inputs + 2 * FLOAT * hidden,
        KindSpec::Experts(spec) => {
            let copies = if is_fused { value } else { 3 * (value + FLOAT) };
            // A bias makes a second result, to be added to the first.
            spec.active
                * (copies * hidden + 2 * value * spec.down.shape[2] * if spec.down.bias.is_some() { 2 } else { 1 })
        }
    }
}
