//! The simulated device's memory, and its record of the libtorch calls in a graph.

use std::ffi::c_void;
use std::ptr::null_mut;

use anyhow::Result;
use tch::Tensor;

use super::{Error, In, Out, check};

unsafe extern "C" {
    /// Call it once.
    pub safe fn stagger_simulate_device();
    safe fn stagger_simulated_memory(live: &mut i64, peak: &mut i64);
    safe fn stagger_simulated_limit(bytes: i64);
    safe fn stagger_record_begin() -> *mut c_void;
    safe fn stagger_record_end();
    fn stagger_record_length(record: *const c_void) -> usize;
    fn stagger_record_address(record: *mut c_void, tensor: In) -> usize;
    fn stagger_record_tensor(record: *const c_void, address: usize, out: Out) -> Error;
    fn stagger_record_run(record: *const c_void, call: usize) -> Error;
    fn stagger_record_poison_scratch(record: *const c_void);
    fn stagger_record_free(record: *mut c_void);
}

/// The bytes of the tensors that this thread has made on the simulated device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    pub live: i64,
    /// Since the last reading.
    pub peak: i64,
}

pub fn memory() -> Memory {
    let mut memory = Memory::default();
    stagger_simulated_memory(&mut memory.live, &mut memory.peak);
    memory
}

pub fn limit_memory(bytes: u64) {
    stagger_simulated_limit(bytes.min(i64::MAX as u64) as i64);
}

/// It stays on the thread that made it.
pub struct Record {
    record: *mut c_void,
    is_open: bool,
}

/// Where a tensor lay, within a [`Record`].
#[derive(Clone, Copy)]
pub struct Address(usize);

impl Record {
    /// Until it is closed, this thread's libtorch calls go into the record, and do not run.
    pub fn open() -> Self {
        Self { record: stagger_record_begin(), is_open: true }
    }

    pub fn close(&mut self) {
        if std::mem::take(&mut self.is_open) {
            stagger_record_end();
        }
    }

    pub fn calls(&self) -> usize {
        // SAFETY: the record lives until `drop`.
        unsafe { stagger_record_length(self.record) }
    }

    pub fn address(&mut self, tensor: &Tensor) -> Address {
        // SAFETY: as above.
        Address(unsafe { stagger_record_address(self.record, tensor.as_ptr()) })
    }

    /// An error if its memory has been freed.
    pub fn tensor(&self, Address(index): Address) -> Result<Tensor> {
        let mut tensor = null_mut();
        // SAFETY: as above, and the bridge checks the index.
        check(unsafe { stagger_record_tensor(self.record, index, &mut tensor) })?;
        // SAFETY: on success this is a tensor from `new`.
        Ok(unsafe { Tensor::from_ptr(tensor) })
    }

    pub fn run(&self, call: usize) -> Result<()> {
        // SAFETY: the record lives until `drop`, and the bridge checks the index.
        check(unsafe { stagger_record_run(self.record, call) })
    }

    /// Fills all that was allocated during the capture with NaN.
    pub fn poison_scratch(&self) {
        // SAFETY: the record lives until `drop`, and keeps that memory alive.
        unsafe { stagger_record_poison_scratch(self.record) }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.close();
        // SAFETY: the record came from `open`, no call goes into it any more, and it is not used again.
        unsafe { stagger_record_free(self.record) }
    }
}
