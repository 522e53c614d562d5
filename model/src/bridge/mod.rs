//! The Rust side of the C++ bridge, and the other calls that need `unsafe`.
//!
//! Every bridge function borrows its tensors only for the call (C++ takes its own references), catches all
//! exceptions, and writes its outputs only when it succeeds.
#![allow(unsafe_code)]

mod attention;
mod collective;
mod function;
mod gpu;
pub mod simulated;

use std::ffi::{CStr, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
pub use attention::{Softmaxed, dense_attention, dense_attention_backward, flash_attention};
pub use collective::{Group, Meeting, Operation, Rendezvous};
pub use function::GpuFunction;
pub use gpu::{
    Attribute, CudaGraph, Event, gpu_attribute, gpu_bytes, gpu_free_bytes, gpu_has_bf16, gpu_has_fp8,
    gpu_has_grouped_product, gpu_name, limit_gpu, on_copy_stream, pinned_like, start_copy, upload,
};
use tch::Tensor;
use torch_sys::C_tensor;

use crate::trace;

type In = *const C_tensor;
type Out = *mut *mut C_tensor;
type Error = *const c_char;
type Callback = extern "C" fn(*const c_void);

/// AdamW's settings for one update.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AdamStep {
    pub lr: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub weight_decay: f64,
    pub eps: f64,
}

/// AdamW's running means: of the gradient, and of its square.
pub struct Moments {
    pub first: Tensor,
    pub second: Tensor,
}

unsafe extern "C" {
    fn stagger_set_allocator(
        obtain: unsafe extern "C" fn(usize, usize) -> *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
    );
    fn stagger_on_each_thread(work: Callback, context: *const c_void);
    safe fn stagger_library() -> *const c_char;
    safe fn stagger_cpu_capability() -> *const c_char;
    safe fn stagger_load_nvrtc();
    /// Gives this thread an idle OpenMP team that has more threads than the process has cores.
    pub safe fn stagger_begin_spare_team();
    safe fn mi_option_set(option: i32, value: std::ffi::c_long);
    pub safe fn stagger_prefer_deterministic_kernels();
    safe fn stagger_observe_calls(enter: extern "C" fn(*const c_char), leave: extern "C" fn()) -> u64;
    safe fn stagger_stop_observing(handle: u64);
    fn stagger_adamw(weights: In, gradient: In, first: In, second: In, count: In, divisor: In, step: AdamStep)
    -> Error;
}

fn check(error: Error) -> Result<()> {
    if !error.is_null() {
        // SAFETY: the bridge returns a C string that lasts until this thread's next call.
        let message = unsafe { CStr::from_ptr(error) }.to_string_lossy();
        bail!("{}", message.lines().next().unwrap_or_default());
    }
    Ok(())
}

/// Runs a bridge function that makes `N` tensors. Like tch's own calls, it panics on an error.
fn tensors<const N: usize>(call: impl FnOnce([Out; N]) -> Error) -> [Tensor; N] {
    let mut made = [null_mut(); N];
    check(call(made.each_mut().map(|slot| slot as Out))).unwrap_or_else(|error| panic!("{error}"));
    // SAFETY: on success each slot holds a tensor from `new`, which is how tch's own are made and freed.
    made.map(|tensor| unsafe { Tensor::from_ptr(tensor) })
}

/// Makes libtorch take CPU memory from mimalloc. The system allocator maps each large tensor afresh, and so pays
/// a fault for every page of every temporary.
pub fn use_mimalloc() {
    // mimalloc's `mi_option_purge_delay`, in milliseconds. A step needs again all that the step before it freed.
    const PURGE_DELAY: i32 = 15;
    mi_option_set(PURGE_DELAY, 120_000);
    // SAFETY: the two functions are a matching pair, and each tensor remembers the one that frees it.
    unsafe { stagger_set_allocator(libmimalloc_sys::mi_malloc_aligned, libmimalloc_sys::mi_free) }
}

pub fn library() -> String {
    // SAFETY: the loader keeps this C string for as long as libtorch is loaded.
    unsafe { CStr::from_ptr(stagger_library()) }.to_string_lossy().into_owned()
}

pub fn prepare_cudnn() {
    static LOADED: std::sync::Once = std::sync::Once::new();
    LOADED.call_once(|| stagger_load_nvrtc());
}

/// For a setting that libtorch reads from the environment. No other thread may be running.
pub fn set_variable(name: &str, value: &str) {
    // SAFETY: with one thread, nothing reads the environment meanwhile.
    unsafe { std::env::set_var(name, value) }
}

/// The vector instructions that libtorch's own kernels use.
pub fn libtorch_instructions() -> String {
    // SAFETY: the bridge keeps this C string for the rest of the process.
    unsafe { CStr::from_ptr(stagger_cpu_capability()) }.to_string_lossy().to_lowercase()
}

/// Runs `work`, and tells [`trace`] of the start and the end of each libtorch call on this thread.
pub fn observe_calls(work: impl FnOnce()) {
    extern "C" fn enter(name: *const c_char) {
        // SAFETY: libtorch passes a C string that outlives this call.
        trace::enter(&unsafe { CStr::from_ptr(name) }.to_string_lossy());
    }
    extern "C" fn leave() {
        trace::leave();
    }
    let handle = stagger_observe_calls(enter, leave);
    work();
    stagger_stop_observing(handle);
}

/// Gives `call` a C callback that runs `work`. A panic in it goes on once `call` has returned.
fn with_callback<T>(work: &dyn Fn(), call: impl FnOnce(Callback, *const c_void) -> T) -> T {
    extern "C" fn trampoline(context: *const c_void) {
        // SAFETY: `context` points to the reference below, which outlives the call.
        unsafe { (*context.cast::<&dyn Fn()>())() }
    }
    let panicked = Mutex::new(None);
    let caught: &dyn Fn() = &|| {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(work)) {
            panicked.lock().expect("nothing panics under this lock").get_or_insert(panic);
        }
    };
    let result = call(trampoline, (&raw const caught).cast());
    if let Ok(Some(panic)) = panicked.into_inner() {
        resume_unwind(panic);
    }
    result
}

/// Runs `work` once on each of libtorch's threads, so that our kernels need no second pool.
pub fn on_each_thread(work: &(dyn Fn() + Sync)) {
    // SAFETY: `work` is `Sync`, and the call returns only when all threads are done.
    with_callback(work, |call, context| unsafe { stagger_on_each_thread(call, context) });
}

/// One fused AdamW update, in place, with `gradient / divisor`. `count` includes this update. Both are scalars.
pub fn adamw(weights: &Tensor, gradient: &Tensor, moments: &Moments, count: &Tensor, divisor: &Tensor, step: AdamStep) {
    let [weights, gradient, first, second, count, divisor] =
        [weights, gradient, &moments.first, &moments.second, count, divisor].map(Tensor::as_ptr);
    // SAFETY: see the module's note.
    let [] = tensors(|[]| unsafe { stagger_adamw(weights, gradient, first, second, count, divisor, step) });
}

/// A weights file, so that a model far larger than one tensor is never read into memory whole.
#[derive(Clone)]
pub struct MappedFile(Arc<memmap2::Mmap>);

impl MappedFile {
    pub fn open(path: &std::path::Path) -> std::io::Result<Self> {
        // SAFETY: the map is read only while loading. Stagger replaces model files by renaming, as the Hub client does,
        // and never changes one in place.
        Ok(Self(Arc::new(unsafe { memmap2::Mmap::map(&std::fs::File::open(path)?) }?)))
    }

    /// What has been read stops counting as this process's memory. It can still be read again.
    pub fn release_pages(&self) {
        // SAFETY: the pages of a file that is only read come back as they were.
        let _ = unsafe { self.0.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
    }
}

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Maps a private file that a child process maps too.
pub fn map_shared(file: &std::fs::File) -> std::io::Result<memmap2::MmapMut> {
    // SAFETY: the two processes take turns, and the file only ever grows.
    unsafe { memmap2::MmapMut::map_mut(file) }
}

/// Lends `bytes` to libtorch to write. `work` must keep no view of the tensor.
pub fn with_bytes_mut(bytes: &mut [u8], work: impl FnOnce(&Tensor)) {
    // SAFETY: the view covers exactly `bytes`, and is dropped before the borrow ends. Bytes need no alignment.
    work(&unsafe { byte_view(bytes.as_mut_ptr(), bytes.len()) });
}

/// As [`with_bytes_mut`], only to read.
pub fn with_bytes(bytes: &[u8], work: impl FnOnce(&Tensor)) {
    // SAFETY: as above.
    work(&unsafe { byte_view(bytes.as_ptr(), bytes.len()) });
}

/// # Safety
/// `data` must be valid for `len` bytes for as long as the tensor lives.
unsafe fn byte_view(data: *const u8, len: usize) -> Tensor {
    // SAFETY: passed on to the caller.
    unsafe { Tensor::from_blob(data, &[len as i64], &[1], tch::Kind::Uint8, tch::Device::Cpu) }
}
