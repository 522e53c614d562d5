//! A GPU's properties, CUDA graphs, and copies through pinned memory.

use std::ffi::c_void;
use std::ptr::null_mut;

use anyhow::{Context, Result, bail};
use tch::{Device, Tensor};

use super::{Callback, Error, In, check, tensors, with_callback};

unsafe extern "C" {
    safe fn stagger_gpu_properties(gpu: i8, bytes: &mut u64, generation: &mut i32) -> Error;
    fn stagger_graph_capture(
        gpu: i8,
        sibling: *mut c_void,
        work: Callback,
        context: *const c_void,
        out: *mut *mut c_void,
    ) -> Error;
    fn stagger_graph_replay(graph: *mut c_void) -> Error;
    fn stagger_graph_free(graph: *mut c_void);
    fn stagger_transfer(to: In, from: In) -> Error;
}

/// The memory and the major compute capability; zeros if they cannot be found.
fn properties(gpu: usize) -> (u64, i32) {
    let (mut bytes, mut generation) = (0, 0);
    stagger_gpu_properties(gpu as i8, &mut bytes, &mut generation);
    (bytes, generation)
}

/// A GPU's whole memory, or 0 if that cannot be found.
pub fn gpu_bytes(gpu: usize) -> u64 {
    properties(gpu).0
}

/// Ampere and later GPUs have bf16 products, and with them flash attention.
pub fn gpu_has_bf16(device: Device) -> bool {
    matches!(device, Device::Cuda(gpu) if properties(gpu).1 >= 8)
}

/// Copies between flat byte tensors, of which at most one is on a GPU.
pub(super) fn transfer(to: &mut Tensor, from: &Tensor) {
    if to.device() == from.device() {
        return to.copy_(from);
    }
    // SAFETY: see the parent module's note.
    let [] = tensors(|[]| unsafe { stagger_transfer(to.as_ptr(), from.as_ptr()) });
}

/// Recorded GPU work, which reads and writes the same addresses on every replay.
pub struct Graph(*mut c_void);

impl Graph {
    /// Runs `work` once, then records it. It must never read from the GPU, and must keep no tensor that it makes,
    /// since a `sibling` uses the same scratch memory.
    pub fn capture(device: Device, sibling: Option<&Self>, work: &dyn Fn()) -> Result<Self> {
        let Device::Cuda(gpu) = device else { bail!("only a GPU has graphs") };
        let (sibling, mut graph) = (sibling.map_or(null_mut(), |sibling| sibling.0), null_mut());
        with_callback(work, |call, context| {
            // SAFETY: the bridge calls back only on this thread, before it returns.
            check(unsafe { stagger_graph_capture(gpu as i8, sibling, call, context, &mut graph) })
        })
        .context("cannot capture a CUDA graph; set `rollout.cuda_graphs=false`")?;
        Ok(Self(graph))
    }

    /// Every tensor that the work used from outside must still be alive.
    pub fn replay(&self) -> Result<()> {
        // SAFETY: the graph lives until `drop`.
        check(unsafe { stagger_graph_replay(self.0) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph came from `capture`, and is not used again.
        unsafe { stagger_graph_free(self.0) }
    }
}
