//! The last layer of a training pass. Logits exist only a chunk at a time.

use tch::{Kind, Tensor};

use super::Decoder;
use crate::Packed;
use crate::layers::Matrix;
use crate::ops::{Parameter, Purpose};

/// What a pass gives for each completion token, in fp32.
#[derive(Clone, Copy, Debug)]
pub enum Output {
    /// `[tokens]`, at this temperature.
    LogProbs(f64),
    /// `[tokens, 2]`: the log-probability, and the entropy of the distribution that it is from.
    WithEntropy(f64),
    /// `[tokens]`: a scorer's value of all that comes before the token.
    Values,
}

impl Decoder {
    /// From normed rows `[tokens, hidden]`. Also returns the last chunk's logits, which the backward pass needs first.
    pub(super) fn head(&self, rows: &Tensor, targets: &Tensor, output: Output) -> (Tensor, Option<Tensor>) {
        let (Output::LogProbs(temperature) | Output::WithEntropy(temperature)) = output else {
            return (rows.to_kind(Kind::Float).mv(&self.score_weights()), None);
        };
        let mut results = Vec::new();
        let mut last = None;
        for (rows, targets) in self.chunks(rows).iter().zip(self.chunks(targets)) {
            drop(last.take());
            let logits = last.insert(self.chunk_of_logits(rows));
            results.push(self.ops.log_probs(logits, &targets, temperature, matches!(output, Output::WithEntropy(_))));
        }
        (Tensor::cat(&results, 0), last)
    }

    /// Returns the gradient of `rows`.
    pub(super) fn head_backward(
        &self,
        rows: &Tensor,
        targets: &Tensor,
        dy: &Tensor,
        output: Output,
        mut last_logits: Option<Tensor>,
    ) -> Tensor {
        let head = &self.weights.head;
        let (Output::LogProbs(temperature) | Output::WithEntropy(temperature)) = output else {
            self.score().add_gradient(|| dy.unsqueeze(0).mm(&rows.to_kind(Kind::Float)));
            return dy.outer(&self.score_weights()).to_kind(rows.kind());
        };
        let [rows, targets, dy] = [rows, targets, dy].map(|all| self.chunks(all));
        let mut d_rows = Vec::new();
        for ((rows, targets), dy) in rows.iter().zip(&targets).zip(&dy).rev() {
            let logits = last_logits.take().unwrap_or_else(|| self.chunk_of_logits(rows));
            let slopes =
                self.architecture.scales.logit_cap.map(|cap| 1.0 - (logits.to_kind(Kind::Float) / cap).square_());
            let mut d_logits = self.ops.log_probs_backward(dy, logits, targets, temperature);
            slopes.iter().for_each(|slopes| d_logits *= slopes);
            d_rows.insert(0, head.backward(self.ops, rows, &d_logits));
        }
        Tensor::cat(&d_rows, 0)
    }

    /// The KL from this model's distribution to `other`'s at each completion token, over the whole vocabulary.
    pub fn divergence(&self, other: &Self, packed: &Packed) -> Tensor {
        let [ours, theirs] = [self, other]
            .map(|model| self.chunks(&model.forward_alone(packed, Output::LogProbs(1.0)).1.predictors.output));
        let log_p = |model: &Self, rows| model.chunk_of_logits(rows).log_softmax(1, Kind::Float);
        let chunk = |(ours, theirs)| {
            let ours = log_p(self, ours);
            let theirs = log_p(other, theirs);
            (ours.exp() * (&ours - theirs)).sum_dim_intlist(1, false, Kind::Float)
        };
        Tensor::cat(&ours.iter().zip(&theirs).map(chunk).collect::<Vec<_>>(), 0)
    }

    /// A value rounded to bf16 would keep under three digits, so a scorer's head works in fp32.
    fn score_weights(&self) -> Tensor {
        self.score().value.to_kind(Kind::Float).view(-1)
    }

    fn score(&self) -> &Parameter {
        let Matrix::Plain(weights) = &self.weights.head.weight else { unreachable!("a scorer's head is always plain") };
        weights
    }

    fn chunk_of_logits(&self, rows: &Tensor) -> Tensor {
        self.capped(self.weights.head.forward(self.ops, rows, Purpose::Training))
    }

    fn chunks(&self, rows: &Tensor) -> Vec<Tensor> {
        rows.split((self.chunk_logits / self.architecture.vocabulary).max(1), 0)
    }
}
