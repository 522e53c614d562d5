//! A GPU's properties, CUDA graphs, events, and copies through pinned memory.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use anyhow::Result;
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
    safe fn stagger_gpu_name(gpu: i8, name: &mut [u8; 256]) -> Error;
    safe fn stagger_gpu_limit(gpu: i8, bytes: u64) -> Error;
    safe fn stagger_gpu_attribute(gpu: i8, attribute: i32, value: &mut i32) -> Error;
    fn stagger_pinned_like(like: In, out: Out) -> Error;
    fn stagger_upload(from: In, gpu: i8, out: Out) -> Error;
    fn stagger_start_copy(to: In, from: In) -> Error;
    fn stagger_on_copy_stream(gpu: i8, work: Callback, context: *const c_void) -> Error;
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

/// From now on, libtorch runs out of memory when this process's tensors would take more of the GPU than this.
pub fn limit_gpu(gpu: usize, bytes: u64) -> Result<()> {
    check(stagger_gpu_limit(gpu as i8, bytes))
}

/// By their numbers in the CUDA driver.
#[derive(Clone, Copy)]
pub enum Attribute {
    ClockKhz = 13,
    Processors = 16,
    MemoryClockKhz = 36,
    BusBits = 37,
    Major = 75,
    Minor = 76,
}

pub fn gpu_attribute(gpu: usize, attribute: Attribute) -> Result<u32> {
    let mut value = 0;
    check(stagger_gpu_attribute(gpu as i8, attribute as i32, &mut value))?;
    Ok(value as u32)
}

pub fn gpu_name(gpu: usize) -> Result<String> {
    let mut name = [0; 256];
    check(stagger_gpu_name(gpu as i8, &mut name))?;
    Ok(CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned())
}

/// Its values are undefined. libtorch keeps such memory for the next call.
pub fn pinned_like(host: &Tensor) -> Tensor {
    // SAFETY: see the parent module's note.
    let [pinned] = tensors(|[out]| unsafe { stagger_pinned_like(host.as_ptr(), out) });
    pinned
}

/// Runs `work` with a stream that no other work of this process waits behind.
pub fn on_copy_stream<T>(gpu: usize, work: impl FnOnce() -> T) -> T {
    let (work, result) = (Cell::new(Some(work)), Cell::new(None));
    let [] = with_callback(&|| result.set(work.take().map(|work| work())), |call, context| {
        // SAFETY: the bridge calls back only on this thread, before it returns.
        tensors(|[]| unsafe { stagger_on_copy_stream(gpu as i8, call, context) })
    });
    result.take().expect("the bridge has run it")
}

/// A host tensor on a GPU, without waiting for that GPU.
pub fn upload(tensor: &Tensor, device: Device) -> Tensor {
    let Device::Cuda(gpu) = device else { panic!("{device:?} is no GPU") };
    // SAFETY: see the parent module's note.
    let [copy] = tensors(|[out]| unsafe { stagger_upload(tensor.as_ptr(), gpu as i8, out) });
    copy
}

/// Between a GPU and pinned memory, the copy is only queued.
pub fn start_copy(to: &Tensor, from: &Tensor) {
    // SAFETY: see the parent module's note.
    let [] = tensors(|[]| unsafe { stagger_start_copy(to.as_ptr(), from.as_ptr()) });
}

/// A point in a GPU's queue.
pub struct Event(*mut c_void);

// SAFETY: CUDA lets any thread wait for an event, or free it.
unsafe impl Send for Event {}

impl Event {
    pub fn after_queued_work(gpu: usize) -> Self {
        let mut event = null_mut();
        let [] = tensors(|[]| stagger_event_record(gpu as i8, &mut event));
        Self(event)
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

/// See [`Graph`](crate::device::Graph).
pub struct CudaGraph(*mut c_void);

impl CudaGraph {
    pub fn capture(gpu: usize, sibling: Option<&Self>, work: &dyn Fn()) -> Result<Self> {
        let (sibling, mut graph) = (sibling.map_or(null_mut(), |sibling| sibling.0), null_mut());
        with_callback(work, |call, context| {
            // SAFETY: the bridge calls back only on this thread, before it returns.
            check(unsafe { stagger_graph_capture(gpu as i8, sibling, call, context, &mut graph) })
        })?;
        Ok(Self(graph))
    }

    pub fn replay(&self) -> Result<()> {
        // SAFETY: the graph lives until `drop`.
        check(unsafe { stagger_graph_replay(self.0) })
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: the graph came from `capture`, and is not used again.
        unsafe { stagger_graph_free(self.0) }
    }
}

/// Hopper and Blackwell's data-centre chips. On others libtorch loops over the groups, from the host.
pub fn gpu_has_grouped_product(device: Device) -> bool {
    matches!(device, Device::Cuda(gpu) if matches!(properties(gpu).1, 9 | 10))
}

/// Ada, whose capability is 8.9, and all later GPUs.
pub fn gpu_has_fp8(device: Device) -> bool {
    const MINOR_CAPABILITY: i32 = 76;
    let (Device::Cuda(gpu), mut minor) = (device, 0) else { return false };
    stagger_gpu_attribute(gpu as i8, MINOR_CAPABILITY, &mut minor);
    (properties(gpu).1, minor) >= (8, 9)
}
