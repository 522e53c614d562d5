//! Finds a layer's parameters among the buckets, by their names.

use tch::{Kind, Tensor};

use super::linear::{Adapter, GroupedLinear, Linear};
use crate::architecture::spec::{Projection, Stack};
use crate::ops::Parameter;
use crate::weights::lora::halves_of;
use crate::{Architecture, Buckets, Frozen};

const LISTED: &str = "the architecture lists every parameter";

pub(crate) struct Finder<'a> {
    pub architecture: &'a Architecture,
    pub trained: &'a Buckets,
    pub frozen: Option<&'a Frozen>,
    pub gradients: Option<&'a Buckets>,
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

    pub fn weight(&self, module: &str) -> Parameter {
        self.parameter(&format!("{module}.weight"))
    }

    pub fn linear(&self, Projection { parts, .. }: &Projection) -> Linear {
        let joined = |part: &str| {
            self.stacked(&format!("{}.{part}", parts[0].0), &format!("{}.{part}", parts[parts.len() - 1].0))
        };
        let adapter = |(index, (module, _)): (usize, &(String, i64))| {
            let first_column = parts[..index].iter().map(|(_, outputs)| outputs).sum();
            let [down, up] = halves_of(module).map(|name| self.stacked(&name, &name).map(Linear::plain));
            Some(Adapter { down: down?, up: up?, scale: self.frozen?.lora.scale(), first_column })
        };
        let adapters = parts.iter().enumerate().filter_map(adapter).collect();
        Linear { bias: joined("bias"), adapters, ..Linear::plain(joined("weight").expect(LISTED)) }
    }

    pub fn grouped(&self, Stack { tensors, shape, .. }: &Stack) -> GroupedLinear {
        let Parameter { value, gradient } = self.stacked(&tensors[0].0, &tensors[tensors.len() - 1].0).expect(LISTED);
        let weights = Parameter { value: value.view(*shape), gradient: gradient.map(|all| all.view(*shape)) };
        let one = |value: Tensor| Linear::plain(Parameter { value, gradient: None });
        GroupedLinear { each: weights.value.unbind(0).into_iter().map(one).collect(), weights }
    }
}
