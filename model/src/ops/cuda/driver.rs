//! The back end for GPUs: the CUDA driver compiles a variant's PTX on first use, and runs it on libtorch's stream.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Mutex;

use anyhow::{Result, bail};
use tch::Device;

use super::launch::{Backend, Launch};
use super::variants::Variant;
use crate::bridge::GpuFunction;

pub struct Driver;

/// By GPU and variant.
static LOADED: Mutex<BTreeMap<(usize, usize), GpuFunction>> = Mutex::new(BTreeMap::new());

impl Backend for Driver {
    #[allow(unsafe_code)]
    fn run(&self, launch: &Launch, variant: &'static Variant) -> Result<()> {
        let Device::Cuda(gpu) = launch.device() else { bail!("its tensors are not on a GPU") };
        let mut loaded = LOADED.lock().expect("nothing panics under this lock");
        let function = match loaded.entry((gpu, variant.index())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(GpuFunction::load(gpu, variant.ptx(), &variant.kernel, variant.shared_bytes)?)
            }
        };
        // Triton appends two pointers to scratch memory, which these kernels do not use.
        let values = launch.arguments.iter().map(|argument| argument.type_and_bits().1 as u64).chain([0, 0]);
        // SAFETY: the arguments have the variant's types and alignment, and the build checked that its PTX takes just
        // those. That a kernel stays within its tensors is tested in the interpreter, which guards every access.
        unsafe { function.launch(launch.grid, 32 * variant.warps, &values.collect::<Vec<_>>()) }
    }
}
