//! The start of every pass, and the end of a backward pass.

use tch::{Kind, Tensor};

use super::Decoder;
use crate::layers::{Hidden, Pass, Seen, scaled};
use crate::ops::Parameter;

impl Decoder {
    /// The rows of a `table` for these `tokens`. On a server of several ranks, each has some of its rows.
    fn look_up(&self, table: &Parameter, tokens: &Tensor) -> Tensor {
        let Some(ranks) = &self.ranks else { return table.value.index_select(0, tokens) };
        let rows = tokens - self.architecture.own_tokens().start;
        let own = rows.clamp(0, table.value.size()[0] - 1);
        ranks.sum(table.value.index_select(0, &own).masked_fill(&own.ne_tensor(&rows).unsqueeze(1), 0.0))
    }

    /// `[rows, hidden]`, in fp32.
    fn embedded(&self, tokens: &Tensor) -> Tensor {
        scaled(self.look_up(&self.weights.embedding, tokens).to_kind(Kind::Float), self.architecture.scales.embedding)
    }

    pub(super) fn embed(&self, pass: Pass, tokens: &Tensor) -> Hidden {
        let mut residual = self.embedded(tokens);
        if let Some(Seen { rows, features, .. }) = &pass.order.seen {
            let _ = residual.index_copy_(0, rows, features);
        }
        if let Some(second) = &self.weights.block_inputs {
            let first = residual.to_kind(self.compute().kind);
            pass.order.block_inputs.get_or_init(|| second.forward(pass, &first, &self.look_up(&second.table, tokens)));
        }
        Hidden { residual, change: None }
    }

    /// From the stream's fp32 `gradient`. Under LoRA nothing here is trained.
    pub(super) fn embed_backward(&self, pass: Pass, mut gradient: Tensor) {
        if self.weights.embedding.gradient.is_none() {
            return;
        }
        if let Some(Seen { rows, .. }) = &pass.order.seen {
            let _ = gradient.index_fill_(0, rows, 0.0);
        }
        let tokens = &pass.packed().tokens;
        let add = |table: &Parameter, mut gradient: Tensor| {
            if let Some(padding) = self.architecture.padding {
                let _ = gradient.masked_fill_(&tokens.rows.eq(padding).unsqueeze(1), 0.0);
            }
            table.gradient.iter().for_each(|total| self.ops.add_rows(total, tokens, &gradient));
        };
        if let Some((second, dy)) = self.weights.block_inputs.as_ref().zip(pass.order.block_inputs.get()) {
            let (of_first, of_table) = second.backward(pass, &self.embedded(&tokens.rows).to_kind(dy.kind()), dy);
            gradient += of_first;
            add(&second.table, of_table);
        }
        add(&self.weights.embedding, scaled(gradient, self.architecture.scales.embedding));
    }
}
