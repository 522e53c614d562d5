//! Training's passes. Backward runs a block at a time and adds into flat fp32 buckets, so that each bucket can be
//! reduced as soon as it is whole, and a block's activations can be computed again instead of kept.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::{Decoder, Output};
use crate::Packed;
use crate::layers::{Activations, Context, Hidden, HiddenGradient, Layer, Order, Pass};
use crate::ops::{Normed, Purpose};

/// What a forward pass leaves for its backward pass.
pub struct Tape<'a> {
    packed: &'a Packed,
    output: Output,
    order: Order,
    blocks: Vec<Kept>,
    /// The rows that predict a token, before the final norm and after it.
    pub(super) predictors: Normed,
    last_logits: Option<Tensor>,
    /// With experts, `[their layers, experts + 1]`: the rows that each expert took, and then the rows for which the
    /// model would have chosen other experts than their sampler.
    pub routing: Option<Tensor>,
    balancing: Option<Tensor>,
}

impl Tape<'_> {
    /// Adds to this pass's loss so much of Switch Transformer's, as transformers has it: over all layers together, the number of
    /// experts times the sum of each one's share of the rows times its mean probability.
    pub fn balance(&mut self, weight: f64) {
        let Some(routing) = self.routing.as_ref().filter(|_| weight > 0.0) else { return };
        let (layers, experts) = (routing.size()[0], routing.size()[1] - 1);
        let loads = routing.narrow(1, 0, experts).sum_dim_intlist(0, false, Kind::Float);
        self.balancing = Some(loads * (weight * experts as f64 / (layers as f64 * self.packed.rows() as f64).powi(2)));
    }
}

/// What a forward pass keeps of each block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keep {
    Activations,
    /// Only its input, from which the backward pass computes it again.
    Input,
    /// No backward pass follows.
    Nothing,
}

/// Of one block.
enum Kept {
    Activations(Vec<Activations>),
    /// The stream that went in, from which they are computed again.
    Input(Tensor),
}

fn through_block(block: &[Layer], pass: Pass, stream: &mut Hidden) -> Vec<Activations> {
    block.iter().map(|layer| layer.forward(pass, stream, None)).collect()
}

impl Decoder {
    /// A forward pass with no backward pass to follow.
    pub fn measure(&self, packed: &Packed, output: Output) -> Tensor {
        self.forward_alone(packed, output).0
    }

    pub(super) fn forward_alone<'a>(&self, packed: &'a Packed, output: Output) -> (Tensor, Tape<'a>) {
        assert!(self.weights.of_model().is_whole(), "a pass over sharded weights needs the other ranks");
        self.forward(packed, output, Keep::Nothing, &mut |_| Ok(())).expect("the model can see any images")
    }

    /// The `output` for each completion token, and the tape for [`Self::backward`]. Calls `enter` with the index of each
    /// bucket before it reads that one's weights.
    pub fn forward<'a>(
        &self,
        packed: &'a Packed,
        output: Output,
        keep: Keep,
        enter: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<(Tensor, Tape<'a>)> {
        enter(0)?;
        self.count_pass(packed, !matches!(keep, Keep::Nothing));
        let order = self.order_of(packed)?;
        let pass = self.pass(Purpose::Training, &order, Context::Packed(packed));
        let mut stream = self.embed(pass, &packed.tokens.rows);
        let mut blocks = Vec::new();
        let mut routing = Vec::new();
        for (index, block) in self.weights.blocks.iter().enumerate() {
            enter(index + 1)?;
            let activations = through_block(block, pass, &mut stream);
            routing.extend(activations.iter().filter_map(Activations::routing));
            match keep {
                Keep::Activations => blocks.push(Kept::Activations(activations)),
                Keep::Input => blocks.push(Kept::Input(activations[0].input.shallow_clone())),
                Keep::Nothing => {}
            }
        }
        enter(self.weights.blocks.len() + 1)?;
        let predictors = self.finish(&stream, Some(&packed.sources.rows));
        let (result, last_logits) = self.head(&predictors.output, &packed.targets, output);
        let routing = (!routing.is_empty()).then(|| Tensor::stack(&routing, 0));
        Ok((result, Tape { packed, output, order, blocks, predictors, last_logits, routing, balancing: None }))
    }

    /// Adds to the weights' gradients, given that of the output. Calls `leave` with the index of each bucket once it is
    /// done with that one, before it reads the one below.
    pub fn backward(&self, tape: Tape, dy: &Tensor, leave: &mut dyn FnMut(usize) -> Result<()>) -> Result<()> {
        let Tape { packed, output, order, blocks, predictors, last_logits, balancing, .. } = tape;
        let pass =
            Pass { balancing: balancing.as_ref(), ..self.pass(Purpose::Training, &order, Context::Packed(packed)) };

        let d_normed = self.head_backward(&predictors.output, &packed.targets, dy, output, last_logits);
        let d_predictors = predictors.input.zeros_like();
        let _ = self.ops.norm_backward(
            &self.scale_for_logits(d_normed),
            &predictors.input,
            self.final_norm(),
            &d_predictors,
        );
        let exact = Tensor::zeros([packed.rows() as i64, self.architecture.hidden], (Kind::Float, dy.device()));
        self.ops.add_rows(&exact, &packed.sources, &d_predictors);
        let mut gradient = HiddenGradient { rounded: exact.to_kind(self.compute().kind), exact };
        leave(blocks.len() + 1)?;

        for (index, (block, kept)) in self.weights.blocks.iter().zip(blocks).enumerate().rev() {
            let activations = match kept {
                Kept::Activations(activations) => activations,
                Kept::Input(residual) => through_block(block, pass, &mut Hidden { residual, change: None }),
            };
            for (layer, activations) in block.iter().zip(activations).rev() {
                layer.backward(pass, activations, &mut gradient);
            }
            leave(index + 1)?;
        }
        self.embed_backward(pass, gradient.exact);
        leave(0)
    }
}
