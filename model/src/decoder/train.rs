//! Training's passes. Backward runs a block at a time and adds into flat fp32 buckets, so that each bucket can be
//! reduced as soon as it is whole, and a block's activations can be computed again instead of kept.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::{Activations, Angles, Decoder};
use crate::weights::Block;
use crate::{Packed, Weights};

/// What a forward pass leaves for its backward pass.
pub struct Tape<'a> {
    packed: &'a Packed,
    temperature: f64,
    angles: Angles,
    /// Each block's input, and its activations unless they are to be computed again.
    blocks: Vec<(Tensor, Option<Activations>)>,
    /// The rows that predict a token, before the final norm and after it.
    predictors: [Tensor; 2],
    last_logits: Option<Tensor>,
}

impl Decoder {
    /// The log-probability of each completion token, `[completion tokens]` in fp32.
    pub fn log_probs(&self, packed: &Packed, temperature: f64) -> Tensor {
        self.forward(packed, temperature, false).0
    }

    /// As [`Self::log_probs`], with the tape for [`Self::backward`].
    pub fn forward<'a>(&self, packed: &'a Packed, temperature: f64, keep_activations: bool) -> (Tensor, Tape<'a>) {
        let (mut x, angles) = self.embed(&packed.tokens, &packed.positions);
        let mut blocks = Vec::new();
        for block in &self.weights.blocks {
            let (y, activations) = self.block(block, &x, &angles, |q, kv| self.attend_packed(packed, q, kv));
            blocks.push((std::mem::replace(&mut x, y), keep_activations.then_some(activations)));
        }
        let predictors = x.index_select(0, &packed.sources);
        let normed = self.final_norm(&predictors);
        let (mut log_probs, mut last_logits) = (Vec::new(), None);
        for (rows, targets) in self.chunks(&normed).iter().zip(self.chunks(&packed.targets)) {
            drop(last_logits.take());
            log_probs.push(self.ops.log_probs(
                last_logits.insert(self.weights.head.forward(rows)),
                &targets,
                temperature,
            ));
        }
        let tape = Tape { packed, temperature, angles, blocks, predictors: [predictors, normed], last_logits };
        (Tensor::cat(&log_probs, 0), tape)
    }

    /// Adds to `gradients`, given the gradient of the log-probabilities. Calls `finished` with each bucket of
    /// `gradients` once this pass is done with it, from the last to the first.
    pub fn backward(
        &self,
        mut tape: Tape,
        d_log_probs: &Tensor,
        gradients: &Weights,
        mut finished: impl FnMut(&Tensor) -> Result<()>,
    ) -> Result<()> {
        let (packed, mut buckets) = (tape.packed, gradients.buckets());
        let mut next_finished = || finished(buckets.next_back().expect("each stage has a bucket"));

        let d_predictors = self.head_backward(&mut tape, d_log_probs, gradients);
        let mut dx = d_predictors
            .new_zeros([packed.rows() as i64, self.architecture.hidden], (Kind::Float, d_predictors.device()));
        let _ = dx.index_add_(0, &packed.sources, &d_predictors);
        next_finished()?;
        for (block, gradient) in self.weights.blocks.iter().zip(&gradients.blocks).rev() {
            let (x, kept) = tape.blocks.pop().expect("each block is on the tape");
            let again = || self.block(block, &x, &tape.angles, |q, kv| self.attend_packed(packed, q, kv)).1;
            self.block_backward([block, gradient], &tape, &x, kept.unwrap_or_else(again), &dx);
            next_finished()?;
        }
        let _ = gradients.embedding.shallow_clone().index_add_(0, &packed.tokens, &dx);
        next_finished()
    }

    fn chunks(&self, rows: &Tensor) -> Vec<Tensor> {
        rows.split((self.chunk_logits / self.architecture.vocabulary).max(1), 0)
    }

    /// Returns the gradient of the rows that predict a token.
    fn head_backward(&self, tape: &mut Tape, d_log_probs: &Tensor, gradients: &Weights) -> Tensor {
        let (head, [predictors, normed]) = (&self.weights.head, &tape.predictors);
        let [rows, targets, dy] = [normed, &tape.packed.targets, d_log_probs].map(|all| self.chunks(all));
        let mut d_normed = Vec::new();
        for chunk in (0..rows.len()).rev() {
            let logits = tape.last_logits.take().unwrap_or_else(|| head.forward(&rows[chunk]));
            let d_logits = self.ops.log_probs_backward(&dy[chunk], logits, &targets[chunk], tape.temperature);
            d_normed.insert(0, head.backward(self.ops, &gradients.head, &rows[chunk], &d_logits));
        }
        let (d_predictors, eps) = (predictors.zeros_like(), self.architecture.norm_eps);
        let totals = [&d_predictors, &gradients.norm];
        self.ops.rms_norm_backward(&Tensor::cat(&d_normed, 0), predictors, &self.weights.norm, eps, totals);
        d_predictors
    }

    /// Turns `dx` from the gradient of the block's output into that of its input `x`.
    fn block_backward(&self, [block, gradient]: [&Block; 2], tape: &Tape, x: &Tensor, kept: Activations, dx: &Tensor) {
        let (ops, eps, kind, packed) = (self.ops, self.architecture.norm_eps, self.compute().kind, tape.packed);
        let (queries, keys) = self.architecture.attention_widths();

        let d_gated = block.down.backward(self.ops, &gradient.down, &kept.gated, &dx.to_kind(kind));
        let d_gate_up = ops.swiglu_backward(&d_gated, &kept.gate_up);
        let d_input = block.gate_up.backward(self.ops, &gradient.gate_up, &kept.mlp_input, &d_gate_up);
        ops.rms_norm_backward(&d_input, &kept.middle, &block.mlp_norm, eps, [dx, &gradient.mlp_norm]);

        let d_attended = block.out.backward(self.ops, &gradient.out, &kept.attended[0], &dx.to_kind(kind));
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
        if let (Some(unnormed), Some(weights), Some(totals)) = (&kept.unnormed, &block.qk_norm, &gradient.qk_norm) {
            for (part, mut dy) in self.queries_and_keys(&d_qkv).into_iter().enumerate() {
                let (heads, d_heads) =
                    (&unnormed[part], Tensor::zeros(unnormed[part].size(), (Kind::Float, dx.device())));
                ops.rms_norm_backward(&dy.reshape_as(heads), heads, &weights[part], eps, [&d_heads, &totals[part]]);
                dy.copy_(&d_heads.view_as(&dy));
            }
        }
        let d_input = block.qkv.backward(self.ops, &gradient.qkv, &kept.attention_input, &d_qkv);
        ops.rms_norm_backward(&d_input, x, &block.attention_norm, eps, [dx, &gradient.attention_norm]);
    }
}
