//! The last layer of a training pass. Logits exist only a chunk at a time.

use tch::{Kind, Tensor};

use super::Decoder;
use crate::Packed;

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

/// `p` and `p log p`, over the whole vocabulary.
fn masses(logits: &Tensor, temperature: f64) -> [Tensor; 2] {
    let log_p = (logits.to_kind(Kind::Float) / temperature).log_softmax(1, Kind::Float);
    let p = log_p.exp();
    [p.shallow_clone(), p * log_p]
}

impl Decoder {
    /// From normed rows `[tokens, hidden]`. Also returns the last chunk's logits, which the backward pass needs first.
    pub(super) fn head(&self, rows: &Tensor, targets: &Tensor, output: Output) -> (Tensor, Option<Tensor>) {
        let (Output::LogProbs(temperature) | Output::WithEntropy(temperature)) = output else {
            return (rows.to_kind(Kind::Float).mv(&self.score_weights()), None);
        };
        let (mut results, mut last) = (Vec::new(), None);
        for (rows, targets) in self.chunks(rows).iter().zip(self.chunks(targets)) {
            drop(last.take());
            let logits = last.insert(self.weights.head.forward(rows));
            let mut result = self.ops.log_probs(logits, &targets, temperature);
            if let Output::WithEntropy(_) = output {
                let entropy = -masses(logits, temperature)[1].sum_dim_intlist(1, false, Kind::Float);
                result = Tensor::stack(&[result, entropy], 1);
            }
            results.push(result);
        }
        (Tensor::cat(&results, 0), last)
    }

    /// Returns the gradient of `rows`.
    pub(super) fn head_backward(
        &self,
        [rows, targets, dy]: [&Tensor; 3],
        output: Output,
        mut last_logits: Option<Tensor>,
    ) -> Tensor {
        let head = &self.weights.head;
        let (Output::LogProbs(temperature) | Output::WithEntropy(temperature)) = output else {
            if let Some(total) = &head.weight.gradient {
                self.ops.accumulate(total, &dy.unsqueeze(0).mm(&rows.to_kind(Kind::Float)));
            }
            return dy.outer(&self.score_weights()).to_kind(rows.kind());
        };
        let [rows, targets, dy] = [rows, targets, dy].map(|all| self.chunks(all));
        let mut d_rows = Vec::new();
        for ((rows, targets), dy) in rows.iter().zip(&targets).zip(&dy).rev() {
            let logits = last_logits.take().unwrap_or_else(|| head.forward(rows));
            let d_logits = if let Output::WithEntropy(_) = output {
                let [p, terms] = masses(&logits, temperature);
                let slope = p * terms.sum_dim_intlist(1, true, Kind::Float) - terms;
                let from_entropy = slope * (dy.narrow(1, 1, 1) / temperature);
                let from_log_probs = self.ops.log_probs_backward(&dy.select(1, 0), logits, targets, temperature);
                (from_log_probs + from_entropy).to_kind(rows.kind())
            } else {
                self.ops.log_probs_backward(dy, logits, targets, temperature)
            };
            d_rows.insert(0, head.backward(self.ops, rows, &d_logits));
        }
        Tensor::cat(&d_rows, 0)
    }

    /// The KL from this model's distribution to `other`'s at each completion token, over the whole vocabulary.
    pub fn divergence(&self, other: &Self, packed: &Packed) -> Tensor {
        let [ours, theirs] =
            [self, other].map(|model| self.chunks(model.forward(packed, Output::LogProbs(1.0), false).1.normed()));
        let log_p = |model: &Self, rows| model.weights.head.forward(rows).log_softmax(1, Kind::Float);
        let chunk = |(ours, theirs)| {
            let (ours, theirs) = (log_p(self, ours), log_p(other, theirs));
            (ours.exp() * (&ours - theirs)).sum_dim_intlist(1, false, Kind::Float)
        };
        Tensor::cat(&ours.iter().zip(&theirs).map(chunk).collect::<Vec<_>>(), 0)
    }

    /// A value rounded to bf16 would keep under three digits, so a scorer's head works in fp32.
    fn score_weights(&self) -> Tensor {
        self.weights.head.weight.value.to_kind(Kind::Float).view(-1)
    }

    fn chunks(&self, rows: &Tensor) -> Vec<Tensor> {
        rows.split((self.chunk_logits / self.architecture.vocabulary).max(1), 0)
    }
}
