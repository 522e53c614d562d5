//! Which of the processor's vector instructions the kernels use, and the user's cap on them.

use std::sync::LazyLock;

use anyhow::{Result, bail};

use crate::bridge;

const CAP: &str = "STAGGER_MAX_ISA";

/// On one kind of processor, each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Isa {
    /// Whatever the compiler makes of plain loops.
    Plain,
    #[cfg(target_arch = "aarch64")]
    Neon,
    /// With fused multiply-add.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
}

impl Isa {
    /// In the order declared, each with its name, and the caps that hold libtorch's own kernels, oneDNN and MKL to it.
    const ALL: &[(Self, &str, [&str; 3])] = &[
        (Self::Plain, "plain", ["default", "SSE41", "SSE4_2"]),
        #[cfg(target_arch = "aarch64")]
        (Self::Neon, "neon", ["default", "ADVANCED_SIMD", ""]),
        #[cfg(target_arch = "x86_64")]
        (Self::Avx2, "avx2", ["avx2", "AVX2", "AVX2"]),
        #[cfg(target_arch = "x86_64")]
        (Self::Avx512, "avx512", ["avx512", "AVX512_CORE", "AVX512"]),
        #[cfg(target_arch = "x86_64")]
        (Self::Avx512Bf16, "avx512-bf16", ["avx512", "AVX512_CORE_BF16", "AVX512_E3"]),
    ];

    /// The best that this processor has, within the cap.
    pub fn current() -> Self {
        static CURRENT: LazyLock<Isa> = LazyLock::new(|| {
            let cap = cap().unwrap_or_else(|error| panic!("{error}"));
            Isa::at_hand().take_while(|isa| cap.is_none_or(|cap| *isa <= cap)).last().unwrap_or(Isa::Plain)
        });
        *CURRENT
    }

    /// [`Self::current`], less any bf16 arithmetic that is slower than fp32's. A cap that names it has it all the same,
    /// so that it can be timed.
    pub fn for_products() -> Self {
        #[cfg(target_arch = "x86_64")]
        if Self::current() == Self::Avx512Bf16 && has_slow_bf16() && matches!(cap(), Ok(None)) {
            return Self::Avx512;
        }
        Self::current()
    }

    /// All that this processor can run.
    pub fn at_hand() -> impl Iterator<Item = Self> {
        Self::ALL.iter().map(|(isa, ..)| *isa).take_while(|isa| isa.is_detected())
    }

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    /// The best up to this one whose panels do not leave most of so many columns empty.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub fn within(self, columns: usize) -> Self {
        #[cfg(target_arch = "x86_64")]
        if self > Self::Avx2 && columns <= 32 {
            return Self::Avx2;
        }
        self
    }

    pub fn multiplies_bf16(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return self == Self::Avx512Bf16;
        #[cfg(not(target_arch = "x86_64"))]
        false
    }

    fn is_detected(self) -> bool {
        match self {
            Self::Plain => true,
            #[cfg(target_arch = "aarch64")]
            Self::Neon => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => is_x86_feature_detected!("avx512bf16"),
        }
    }
}

/// Intel's cores since Sapphire Rapids, the first with fp16 arithmetic, multiply bf16 at half the rate of fp32, and
/// AMD's at twice that rate. A timing would also tell them apart, but would let noise choose the results' last bits.
#[cfg(target_arch = "x86_64")]
fn has_slow_bf16() -> bool {
    // In Rust 1.91 this call is unsafe, and in later ones it is not.
    #[allow(unsafe_code, unused_unsafe)]
    // SAFETY: every such processor has the instruction.
    let vendor = unsafe { std::arch::x86_64::__cpuid(0) };
    let is_intel = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"GenuineIntel";
    is_intel && is_x86_feature_detected!("avx512fp16")
}

fn cap() -> Result<Option<Isa>> {
    let Some(wanted) = std::env::var_os(CAP).filter(|name| !name.is_empty()) else { return Ok(None) };
    let Some((isa, ..)) = Isa::ALL.iter().find(|(_, name, _)| wanted.eq_ignore_ascii_case(name)) else {
        let names: Vec<&str> = Isa::ALL.iter().map(|(_, name, _)| *name).collect();
        bail!("{CAP} is {wanted:?}, and on this kind of processor it must be one of {}", names.join(", "))
    };
    Ok(Some(*isa))
}

/// Passes any cap in `STAGGER_MAX_ISA` on to libtorch. Call it before any tensor work, and before other threads start.
pub fn cap_instructions() -> Result<()> {
    if cap()?.is_some() {
        // Not the cap itself: libtorch would use instructions that it is told of, even if the processor lacks them.
        let variables = ["ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"];
        for (variable, value) in variables.into_iter().zip(Isa::ALL[Isa::current() as usize].2) {
            bridge::set_variable(variable, value);
        }
    }
    Ok(())
}
