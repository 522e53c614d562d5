//! Finds a layer's parameters among the buckets, by their names.

use tch::{Kind, Tensor};

use super::Matrix;
use super::linear::{Adapter, GroupedAdapter, GroupedLinear, Linear};
use crate::architecture::spec::{Projection, Stack};
use crate::ops::Parameter;
use crate::weights::apart::Apart;
use crate::weights::lora::halves_of;
use crate::{Architecture, Buckets, Frozen};

const LISTED: &str = "the architecture lists every parameter";

pub(crate) struct Finder<'a> {
    pub architecture: &'a Architecture,
    pub trained: &'a Buckets,
    pub frozen: Option<&'a Frozen>,
    pub gradients: Option<&'a Buckets>,
    pub apart: &'a Apart,
}

impl Finder<'_> {
    pub fn precision(&self) -> Kind {
        self.trained.compute().kind
    }

    /// The tensors from `first` to `last`, which lie next to each other, as one.
    pub fn stacked(&self, first: &str, last: &str) -> Option<Parameter> {
        let value = self.trained.stacked(first, last).or_else(|| self.frozen?.base.stacked(first, last))?;
        Some(Parameter { value, gradient: self.gradients.and_then(|all| all.stacked(first, last)) })
    }

    pub fn parameter(&self, name: &str) -> Parameter {
        self.stacked(name, name).expect(LISTED)
    }

    /// The weights of a norm that has none of its own.
    pub fn ones(&self, width: i64) -> Parameter {
        Parameter { value: Tensor::ones([width], self.trained.compute().options()), gradient: None }
    }

    pub fn weight(&self, module: &str) -> Parameter {
        self.parameter(&format!("{module}.weight"))
    }

    /// As [`Self::stacked`], in whatever form they are held.
    pub fn matrix(&self, first: &str, last: &str) -> Option<Matrix> {
        self.apart.matrix(first).or_else(|| self.stacked(first, last).map(Matrix::Plain))
    }

    pub fn linear(&self, Projection { parts, .. }: &Projection) -> Linear {
        let ends = |part: &str| [&parts[0], &parts[parts.len() - 1]].map(|(module, _)| format!("{module}.{part}"));
        let ([first, last], [first_bias, last_bias]) = (ends("weight"), ends("bias"));
        let adapter = |(index, (module, _)): (usize, &(String, i64))| {
            let first_column = parts[..index].iter().map(|(_, outputs)| outputs).sum();
            let [down, up] = halves_of(module).map(|name| self.matrix(&name, &name).map(Linear::bare));
            Some(Adapter { down: down?, up: up?, scale: self.frozen?.lora.scale(), first_column })
        };
        Linear {
            weight: self.matrix(&first, &last).expect(LISTED),
            bias: self.stacked(&first_bias, &last_bias),
            adapters: parts.iter().enumerate().filter_map(adapter).collect(),
        }
    }

    pub fn grouped(&self, Stack { joined, tensors, shape, bias, .. }: &Stack) -> GroupedLinear {
        let weights = match self.matrix(&tensors[0].0, &tensors[tensors.len() - 1].0).expect(LISTED) {
            Matrix::Plain(Parameter { value, gradient }) => {
                Matrix::Plain(Parameter { value: value.view(*shape), gradient: gradient.map(|all| all.view(*shape)) })
            }
            held_apart => held_apart,
        };
        let adapter = || {
            let [down, up] = halves_of(joined).map(|name| self.matrix(&name, &name));
            Some(GroupedAdapter { down: down?, up: up?, scale: self.frozen?.lora.scale() })
        };
        GroupedLinear { weights, bias: bias.as_ref().map(|name| self.parameter(name)), adapter: adapter() }
    }
}
