//! An MLP and experts side by side, each between norms of its own.

use tch::Tensor;

use super::experts::{self, Experts};
use super::mlp::{self, Mlp};
use super::{Cache, Finder, Pass};
use crate::architecture::spec::{BranchNorms, ExpertsSpec};
use crate::ops::Parameter;

pub struct Branches {
    mlp: Mlp,
    experts: Experts,
    norms: BranchNorms<Parameter>,
}

pub struct Activations {
    mlp: mlp::Activations,
    pub experts: experts::Activations,
    /// Before their norms.
    of_mlp: Tensor,
    of_experts: Tensor,
}

impl Branches {
    /// Nothing, for experts that are joined in another way.
    pub fn new(spec: &ExpertsSpec, find: &Finder) -> Option<Self> {
        let [before_mlp, after_mlp, before_router, before_experts, after_experts] =
            spec.branch_norms()?.all().map(|name| find.parameter(name));
        Some(Self {
            mlp: Mlp::new(&spec.shared.as_ref()?.mlp, find),
            experts: Experts::new(spec, find),
            norms: BranchNorms { before_mlp, after_mlp, before_router, before_experts, after_experts },
        })
    }

    fn router_factor(x: &Tensor) -> f64 {
        (x.size()[1] as f64).sqrt().recip()
    }

    /// Those of the MLP, the router and the experts.
    fn inputs(&self, pass: Pass, x: &Tensor) -> [Tensor; 3] {
        let BranchNorms { before_mlp, before_router, before_experts, .. } = &self.norms;
        let [mlp, router, experts] = [before_mlp, before_router, before_experts].map(|own| pass.normalize(x, own));
        [mlp, router * Self::router_factor(x), experts]
    }

    /// From the stream `x` `[rows, hidden]`.
    pub fn forward(&self, pass: Pass, x: &Tensor, cache: Option<Cache>) -> (Tensor, Activations) {
        let [for_mlp, for_router, for_experts] = self.inputs(pass, x);
        let (of_mlp, mlp) = self.mlp.forward(pass, &for_mlp);
        let (of_experts, experts) = self.experts.forward(pass, &for_experts, &for_router, cache);
        let [of_mlp, of_experts] = [of_mlp, of_experts].map(|own| pass.summed_over_ranks(own));
        let y = pass.normalize(&of_mlp, &self.norms.after_mlp) + pass.normalize(&of_experts, &self.norms.after_experts);
        (y, Activations { mlp, experts, of_mlp, of_experts })
    }

    /// Returns the gradient of `x`.
    pub fn backward(&self, pass: Pass, x: &Tensor, kept: Activations, dy: &Tensor) -> Tensor {
        let ([for_mlp, for_router, for_experts], norms) = (self.inputs(pass, x), &self.norms);
        let d_of_mlp = pass.normalize_backward(dy, &kept.of_mlp, &norms.after_mlp);
        let d_for_mlp = self.mlp.backward(pass, &for_mlp, kept.mlp, &d_of_mlp);
        let d_of_experts = pass.normalize_backward(dy, &kept.of_experts, &norms.after_experts);
        let (d_for_experts, d_for_router) =
            self.experts.backward(pass, &for_experts, &for_router, kept.experts, &d_of_experts);
        pass.normalize_backward(&d_for_mlp, x, &norms.before_mlp)
            + pass.normalize_backward(&d_for_experts, x, &norms.before_experts)
            + pass.normalize_backward(&(d_for_router * Self::router_factor(x)), x, &norms.before_router)
    }
}
