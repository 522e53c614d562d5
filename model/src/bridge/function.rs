//! A kernel that the CUDA driver has loaded.

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;

use anyhow::Result;

use super::{Error, check};

unsafe extern "C" {
    fn stagger_function_load(
        gpu: i8,
        ptx: *const c_char,
        name: *const c_char,
        shared_bytes: u32,
        out: *mut *mut c_void,
    ) -> Error;
    fn stagger_function_launch(
        function: *const c_void,
        grid: &[u32; 3],
        threads: u32,
        values: *const u64,
        count: usize,
    ) -> Error;
}

/// It is never unloaded.
pub struct GpuFunction(*mut c_void);

// SAFETY: the bridge only reads what it points to, and the driver takes calls from any thread.
unsafe impl Send for GpuFunction {}

impl GpuFunction {
    pub fn load(gpu: usize, ptx: &str, name: &str, shared_bytes: u32) -> Result<Self> {
        let (ptx, name, mut function) = (CString::new(ptx)?, CString::new(name)?, null_mut());
        // SAFETY: the C strings outlive the call, and `function` is written only on success.
        check(unsafe { stagger_function_load(gpu as i8, ptx.as_ptr(), name.as_ptr(), shared_bytes, &mut function) })?;
        Ok(Self(function))
    }

    /// Queues it on libtorch's current stream, behind all that libtorch has queued.
    ///
    /// # Safety
    /// `values` must be the kernel's parameters, and its addresses those of tensors that hold all that it touches.
    pub unsafe fn launch(&self, grid: [u32; 3], threads: u32, values: &[u64]) -> Result<()> {
        // SAFETY: passed on to the caller.
        check(unsafe { stagger_function_launch(self.0, &grid, threads, values.as_ptr(), values.len()) })
    }
}
