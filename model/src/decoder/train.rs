//! Training's passes. Backward runs a block at a time and adds into flat fp32 buckets, so that each bucket can be
//! reduced as soon as it is whole, and a block's activations can be computed again instead of kept.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::{Activations, Angles, Decoder, Output};
use crate::Packed;
use crate::linear::Parameter;
use crate::weights::Block;

/// What a forward pass leaves for its backward pass.
pub struct Tape<'a> {
    packed: &'a Packed,
    output: Output,
    angles: Angles,
    /// Each block's input, and its activations unless they are to be computed again.
    blocks: Vec<(Tensor, Option<Activations>)>,
    /// The rows that predict a token, before the final norm and after it.
    predictors: [Tensor; 2],
    last_logits: Option<Tensor>,
}

impl Tape<'_> {
    pub(super) fn normed(&self) -> &Tensor {
        &self.predictors[1]
    }
}

impl Decoder {
    /// A forward pass with no backward pass to follow.
    pub fn measure(&self, packed: &Packed, output: Output) -> Tensor {
        self.forward(packed, output, false).0
    }

    /// The `output` for each completion token, and the tape for [`Self::backward`].
    pub fn forward<'a>(&self, packed: &'a Packed, output: Output, keep_activations: bool) -> (Tensor, Tape<'a>) {
        let (mut x, angles) = self.embed(&packed.tokens, &packed.positions);
        let mut blocks = Vec::new();
        for block in &self.weights.blocks {
            let (y, activations) = self.block(block, &x, &angles, |q, kv| self.attend_packed(packed, q, kv));
            blocks.push((std::mem::replace(&mut x, y), keep_activations.then_some(activations)));
        }
        let predictors = x.index_select(0, &packed.sources);
        let normed = self.final_norm(&predictors);
        let (result, last_logits) = self.head(&normed, &packed.targets, output);
        (result, Tape { packed, output, angles, blocks, predictors: [predictors, normed], last_logits })
    }

    /// Adds to the weights' gradients, given that of the output. Calls `finished` with each of their buckets once
    /// this pass is done with it, from the last to the first.
    pub fn backward(&self, mut tape: Tape, dy: &Tensor, mut finished: impl FnMut(&Tensor) -> Result<()>) -> Result<()> {
        let (packed, mut buckets) = (tape.packed, self.weights.gradients.iter().flat_map(|all| all.iter()));
        let mut next_finished = || finished(buckets.next_back().expect("the weights were loaded to be trained"));

        let [predictors, normed] = &tape.predictors;
        let d_normed = self.head_backward([normed, &packed.targets, dy], tape.output, tape.last_logits.take());
        let d_predictors = predictors.zeros_like();
        self.norm_backward(&self.weights.norm, predictors, &d_normed, &d_predictors);
        let mut dx = Tensor::zeros([packed.rows() as i64, self.architecture.hidden], (Kind::Float, dy.device()));
        let _ = dx.index_add_(0, &packed.sources, &d_predictors);
        next_finished()?;
        for block in self.weights.blocks.iter().rev() {
            let (x, kept) = tape.blocks.pop().expect("each block is on the tape");
            let again = || self.block(block, &x, &tape.angles, |q, kv| self.attend_packed(packed, q, kv)).1;
            self.block_backward(block, &tape, &x, kept.unwrap_or_else(again), &dx);
            next_finished()?;
        }
        if let Some(total) = &self.weights.embedding.gradient {
            let _ = total.shallow_clone().index_add_(0, &packed.tokens, &dx);
        }
        next_finished()
    }

    /// Adds the gradient of a norm's input `x` to `dx`.
    fn norm_backward(&self, weight: &Parameter, x: &Tensor, dy: &Tensor, dx: &Tensor) {
        let unwanted = || Tensor::zeros(weight.value.size(), (Kind::Float, dx.device()));
        let total = weight.gradient.as_ref().map_or_else(unwanted, Tensor::shallow_clone);
        self.ops.rms_norm_backward(dy, x, &weight.value, self.architecture.norm_eps, [dx, &total]);
    }

    /// Turns `dx` from the gradient of the block's output into that of its input `x`.
    fn block_backward(&self, block: &Block, tape: &Tape, x: &Tensor, kept: Activations, dx: &Tensor) {
        let (ops, kind, packed) = (self.ops, self.compute().kind, tape.packed);
        let (queries, keys) = self.architecture.attention_widths();

        let d_gated = block.down.backward(ops, &kept.gated, &dx.to_kind(kind));
        let d_gate_up = ops.swiglu_backward(&d_gated, &kept.gate_up);
        let d_input = block.gate_up.backward(ops, &kept.mlp_input, &d_gate_up);
        self.norm_backward(&block.mlp_norm, &kept.middle, &d_input, dx);

        let d_attended = block.out.backward(ops, &kept.attended[0], &dx.to_kind(kind));
        let kv = kept.qkv.narrow(1, queries, 2 * keys).index_select(0, &packed.key_rows);
        let [dq, dk, dv] = self.with_qkv(&kept.qkv.narrow(1, 0, queries), &kv, |qkv| {
            ops.attend_backward(&d_attended, qkv, &packed.queries, &packed.keys, &kept.attended)
        });
        // A prompt's keys and values collect the gradients from all its completions.
        let [dk, dv] = [dk, dv].map(|gathered| {
            let mut total = Tensor::zeros([packed.rows() as i64, keys], (Kind::Float, dx.device()));
            total.index_add_(0, &packed.key_rows, &gathered.to_kind(Kind::Float)).to_kind(kind)
        });
        let d_qkv = Tensor::cat(&[dq, dk, dv], 1);
        ops.rotate(&d_qkv.narrow(1, 0, queries + keys), &tape.angles.cos, &-&tape.angles.sin);
        if let (Some(unnormed), Some(weights)) = (&kept.unnormed, &block.qk_norm) {
            for (part, mut dy) in self.queries_and_keys(&d_qkv).into_iter().enumerate() {
                let (heads, d_heads) =
                    (&unnormed[part], Tensor::zeros(unnormed[part].size(), (Kind::Float, dx.device())));
                self.norm_backward(&weights[part], heads, &dy.reshape_as(heads), &d_heads);
                dy.copy_(&d_heads.view_as(&dy));
            }
        }
        let d_input = block.qkv.backward(ops, &kept.attention_input, &d_qkv);
        self.norm_backward(&block.attention_norm, x, &d_input, dx);
    }
}
