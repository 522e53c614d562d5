//! The kernels that the build compiled. `kernels/compile.py` says what a variant is.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use serde::Deserialize;

// The constants `LIST`, which is JSON, and `PTX`, which has an entry for each of its variants.
include!(concat!(env!("OUT_DIR"), "/kernels.rs"));

#[derive(Debug, Deserialize)]
pub struct Variant {
    pub kernel: String,
    pub constants: BTreeMap<String, i64>,
    pub parameters: Vec<Parameter>,
    pub warps: u32,
    pub shared_bytes: u32,
    #[serde(skip)]
    index: usize,
}

#[derive(Debug, Deserialize)]
pub struct Parameter {
    /// As Triton writes it, such as `*bf16` or `i32`.
    pub r#type: String,
    /// What the compiler was promised of an address or an integer.
    pub multiple_of: usize,
}

static BY_KERNEL: LazyLock<HashMap<String, Vec<Variant>>> = LazyLock::new(|| {
    let mut by_kernel = HashMap::<_, Vec<_>>::new();
    let list: Vec<Variant> = serde_json::from_str(LIST).expect("the build wrote this list");
    for (index, variant) in list.into_iter().enumerate() {
        by_kernel.entry(variant.kernel.clone()).or_default().push(Variant { index, ..variant });
    }
    by_kernel
});

/// False if the build found no Triton.
pub fn is_built() -> bool {
    !BY_KERNEL.is_empty()
}

/// From the fastest to the most general, and from the smallest constants to the largest.
pub fn of(kernel: &str) -> &'static [Variant] {
    BY_KERNEL.get(kernel).map_or(&[], Vec::as_slice)
}

impl Variant {
    /// Unique among all kernels.
    pub fn index(&self) -> usize {
        self.index
    }

    pub fn ptx(&self) -> &'static str {
        PTX[self.index]
    }
}
