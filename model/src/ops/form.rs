//! The choice among the forms of the operations.

use anyhow::Result;
use stagger_common::config::Kernels;
use tch::Device;

use super::{Ops, Portable, cpu, cuda};
use crate::runtime::{self, Fallback};
use crate::{Architecture, Compute};

/// What the setting `kernels` comes to on a device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Portable,
    Cpu,
    Cuda,
    Interpreted,
}

impl Form {
    /// On a GPU, `auto` stays portable until its user has checked the kernels and asks for `fused`.
    pub fn of(kernels: Kernels, device: Device) -> Self {
        match kernels {
            Kernels::Auto | Kernels::Fused if device == Device::Cpu => Self::Cpu,
            Kernels::Auto | Kernels::Portable => Self::Portable,
            Kernels::Fused => Self::Cuda,
            Kernels::Interpreted => Self::Interpreted,
        }
    }

    pub fn ops(self, architecture: &Architecture, device: Device) -> Result<&'static dyn Ops> {
        Ok(match self {
            Self::Portable => &Portable,
            Self::Cpu => &cpu::Cpu,
            Self::Cuda => cuda::on_gpu(architecture)?,
            Self::Interpreted => cuda::interpreted(architecture, device)?,
        })
    }
}

/// Whether, in a deterministic process, a sampled token has the same bits whatever else is in its batch.
pub fn is_batch_invariant(kernels: Kernels, architecture: &Architecture, compute: Compute) -> bool {
    match Form::of(kernels, compute.device) {
        Form::Cpu | Form::Interpreted => true,
        Form::Cuda => compute.has_flash(architecture.head_size) && !runtime::has_fallen_back(Fallback::GroupsAlone),
        Form::Portable => false,
    }
}
