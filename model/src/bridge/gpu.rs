//! A GPU's properties, CUDA graphs, events, and copies through pinned memory.

use std::ffi::c_void;
use std::ptr::null_mut;

use anyhow::{Context, Result, bail};
use tch::{Device, Tensor};

use super::{Callback, Error, In, Out, check, tensors, with_callback};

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
    safe fn stagger_gpu_free_bytes(gpu: i8, bytes: &mut u64) -> Error;
    safe fn stagger_event_record(gpu: i8, out: &mut *mut c_void) -> Error;
    fn stagger_event_wait(event: *mut c_void) -> Error;
    fn stagger_event_free(event: *mut c_void);
    fn stagger_pinned_bytes(count: i64, out: Out) -> Error;
    fn stagger_upload(from: In, gpu: i8, out: Out) -> Error;
    fn stagger_start_copy(to: In, from: In) -> Error;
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

/// What no process has taken. Asking starts CUDA on that GPU, which holds some of its memory until this process ends.
pub fn gpu_free_bytes(gpu: usize) -> Result<u64> {
    let mut bytes = 0;
    check(stagger_gpu_free_bytes(gpu as i8, &mut bytes))?;
    Ok(bytes)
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

/// Zeros.
pub(super) fn pinned_bytes(count: usize) -> Tensor {
    // SAFETY: see the parent module's note.
    let [bytes] = tensors(|[out]| unsafe { stagger_pinned_bytes(count as i64, out) });
    bytes
}

/// A host tensor on a GPU, without waiting for that GPU.
pub fn upload(tensor: &Tensor, device: Device) -> Tensor {
    let Device::Cuda(gpu) = device else { panic!("{device:?} is no GPU") };
    // SAFETY: see the parent module's note.
    let [copy] = tensors(|[out]| unsafe { stagger_upload(tensor.as_ptr(), gpu as i8, out) });
    copy
}

/// From a GPU into pinned memory, the copy is only queued. Any other is over when this returns.
pub fn start_copy(to: &Tensor, from: &Tensor) {
    // SAFETY: see the parent module's note.
    let [] = tensors(|[]| unsafe { stagger_start_copy(to.as_ptr(), from.as_ptr()) });
}

/// A point in a GPU's queue.
pub struct Event(*mut c_void);

// SAFETY: CUDA lets any thread wait for an event, or free it.
unsafe impl Send for Event {}

impl Event {
    /// Nothing on a CPU, which has no queue.
    pub fn after_queued_work(device: Device) -> Option<Self> {
        let Device::Cuda(gpu) = device else { return None };
        let mut event = null_mut();
        let [] = tensors(|[]| stagger_event_record(gpu as i8, &mut event));
        Some(Self(event))
    }

    pub fn wait(&self) {
        // SAFETY: the event lives until `drop`.
        let [] = tensors(|[]| unsafe { stagger_event_wait(self.0) });
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event came from the bridge, and is not used again.
        unsafe { stagger_event_free(self.0) }
    }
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

/// Hopper and Blackwell's data-centre chips. On others libtorch loops over the groups, from the host.
pub fn gpu_has_grouped_product(device: Device) -> bool {
    matches!(device, Device::Cuda(gpu) if matches!(properties(gpu).1, 9 | 10))
}
