//! Turns a tensor of experts from the form in which a checkpoint has it into ours, and back.

use tch::Tensor;

use crate::Architecture;
use crate::architecture::spec::Orientation;

impl Architecture {
    pub fn orientation(&self, tensor: &str) -> Orientation {
        let of_stack = self.stacks().find_map(|stack| match stack.bias.as_deref() {
            Some(bias) if bias == tensor => Some(Orientation { is_transposed: false, ..stack.stored }),
            _ => (stack.joined == tensor).then_some(stack.stored),
        });
        of_stack.unwrap_or_default()
    }
}

impl Orientation {
    pub(crate) fn stored_shape(self, own: &[i64]) -> Vec<i64> {
        if self.is_transposed { vec![own[0], own[2], own[1]] } else { own.into() }
    }

    pub(crate) fn to_own(self, stored: Tensor) -> Tensor {
        let by_output = if self.is_transposed { stored.transpose(1, 2) } else { stored };
        self.with_outputs_regrouped(by_output, [-1, 2])
    }

    pub fn to_stored(self, own: Tensor) -> Tensor {
        let by_output = self.with_outputs_regrouped(own, [2, -1]);
        if self.is_transposed { by_output.transpose(1, 2) } else { by_output }
    }

    /// Reads the outputs, which are the second dimension, as a table of this shape, column by column.
    fn with_outputs_regrouped(self, tensor: Tensor, table: [i64; 2]) -> Tensor {
        if self.is_interleaved { tensor.unflatten(1, table).transpose(1, 2).flatten(1, 2) } else { tensor }
    }
}
