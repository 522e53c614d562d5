//! The process's use of libtorch: device, precision, threads, and errors that arrive as panics.

pub(crate) mod instructions;
mod spinning;
pub mod trace;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use stagger_common::config::{DeviceChoice, Precision};
use tch::{Cuda, Device, Kind};

use crate::bridge;
use crate::bridge::gpu_has_bf16;
pub use crate::bridge::{gpu_bytes, gpu_free_bytes, gpu_has_fp8, libtorch_instructions, set_variable};
use crate::runtime::instructions::Isa;
pub use crate::runtime::instructions::cap_instructions;

/// The release that this build is linked to, and the library that was loaded.
pub fn libtorch() -> String {
    format!("{} from {}", env!("STAGGER_LIBTORCH"), bridge::library())
}

/// The `torch` package that holds the library that was loaded.
pub fn pytorch_folder() -> Option<String> {
    Some(std::path::Path::new(&bridge::library()).ancestors().nth(2)?.to_str()?.into())
}

/// Where a model's weights live, and the type in which they are multiplied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Compute {
    pub device: Device,
    pub kind: Kind,
}

impl Compute {
    /// `auto` means a GPU if there is one, and bf16 wherever that is faster than fp32.
    pub fn choose(device: DeviceChoice, precision: Precision) -> Result<Self> {
        let device = match device {
            DeviceChoice::Cpu => Device::Cpu,
            DeviceChoice::Auto => Device::cuda_if_available(),
            DeviceChoice::Cuda if Cuda::is_available() => Device::Cuda(0),
            DeviceChoice::Cuda if tch::utils::has_cudart() => {
                bail!("`--device cuda` needs a GPU, and CUDA sees none; check nvidia-smi, or use `--device cpu`")
            }
            DeviceChoice::Cuda => bail!("`--device cuda` needs a libtorch built with CUDA; use `--device cpu`"),
        };
        let is_faster = || gpu_has_bf16(device) || (device == Device::Cpu && Isa::current() != Isa::Plain);
        let kind = if precision == Precision::Auto && is_faster() { Kind::BFloat16 } else { Kind::Float };
        Ok(Self { device, kind }.with(precision))
    }

    /// For planning, on a machine that need not have that device.
    pub fn planned(device: DeviceChoice, precision: Precision) -> Self {
        let device = if device == DeviceChoice::Cpu { Device::Cpu } else { Device::Cuda(0) };
        Self { device, kind: Kind::BFloat16 }.with(precision)
    }

    pub fn precision(self) -> Precision {
        if self.kind == Kind::BFloat16 { Precision::Bf16 } else { Precision::Fp32 }
    }

    /// The same device in another precision. `auto` keeps this one.
    pub fn with(self, precision: Precision) -> Self {
        match precision {
            Precision::Auto => self,
            Precision::Fp32 => Self { kind: Kind::Float, ..self },
            Precision::Bf16 | Precision::Bf16Pure => Self { kind: Kind::BFloat16, ..self },
        }
    }

    pub(crate) fn has_flash(self, head_size: i64) -> bool {
        self.kind == Kind::BFloat16 && gpu_has_bf16(self.device) && head_size % 8 == 0 && head_size <= 256
    }

    pub fn options(self) -> (Kind, Device) {
        (self.kind, self.device)
    }
}

/// The vector instructions that the CPU's kernels use, by their name in `STAGGER_MAX_ISA`.
pub fn cpu_instructions() -> &'static str {
    Isa::current().name()
}

pub fn cpu_has_bf16() -> bool {
    Isa::current().multiplies_bf16()
}

static DETERMINISTIC: AtomicBool = AtomicBool::new(false);

pub(crate) fn is_deterministic() -> bool {
    DETERMINISTIC.load(Ordering::Relaxed)
}

/// What a process does without, when a [check](crate::check_kernels) of the fused kernels has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fallback {
    /// Without all of them. That is the setting `kernels`, and needs no call of [`fall_back`].
    PortableKernels,
    /// Without cuDNN.
    FlashAttention,
    /// Without batch invariance.
    GroupsAlone,
}

static FALLBACKS: AtomicU8 = AtomicU8::new(0);

/// Holds for the rest of the process.
pub fn fall_back(to: Fallback) {
    FALLBACKS.fetch_or(1 << to as u8, Ordering::Relaxed);
}

pub(crate) fn has_fallen_back(to: Fallback) -> bool {
    FALLBACKS.load(Ordering::Relaxed) & 1 << to as u8 != 0
}

/// Prepares libtorch. Call it on the thread that will do the tensor work.
pub fn start(threads: usize, deterministic: bool) {
    static ALLOCATOR: std::sync::Once = std::sync::Once::new();
    ALLOCATOR.call_once(bridge::use_mimalloc);
    tch::set_num_threads(threads as i32);
    static WATCH: std::sync::Once = std::sync::Once::new();
    if threads > 1 {
        WATCH.call_once(crate::runtime::spinning::watch);
    }
    if deterministic {
        DETERMINISTIC.store(true, Ordering::Relaxed);
        bridge::stagger_prefer_deterministic_kernels();
    }
}

/// From now on, this process runs out of memory when its tensors would take more of the device than this. A CPU has no
/// such limit, and the simulated device has one for each thread.
pub fn limit_memory(device: Device, bytes: u64) -> Result<()> {
    match device {
        Device::Cuda(gpu) => bridge::limit_gpu(gpu, bytes)?,
        _ => bridge::simulated::limit_memory(bytes),
    }
    Ok(())
}

/// Whether libtorch or one of NVIDIA's libraries has said so.
pub fn is_out_of_memory(error: &anyhow::Error) -> bool {
    let text = format!("{error:#}");
    ["out of memory", "ALLOC_FAILED"].iter().any(|sign| text.contains(sign))
}

/// Runs tensor work. tch panics on every libtorch error, running out of memory included; this turns the panic into
/// an error of one line, without the C++ backtrace.
pub fn guard<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        // tch formats the message with `{:?}`, which spells its line breaks out.
        let text = text.unwrap_or("a thread panicked").replace("\\n", "\n");
        let line = text.lines().next().unwrap_or_default();
        Err(anyhow!("{}", line.split_once("Torch(\"").map_or(line, |(_, message)| message)))
    })
}
