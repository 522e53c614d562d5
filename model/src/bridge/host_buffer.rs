//! Host memory for a model's bytes, which a GPU reaches at full speed and which is made only once. Pinning a gigabyte
//! takes 30 times as long as filling it.

use std::sync::{Arc, Mutex};

use tch::{Device, Kind, Tensor};

use super::gpu;

/// Buffers of one length. Each comes back here when it is dropped.
#[derive(Clone)]
pub struct HostBuffers {
    len: usize,
    device: Device,
    free: Arc<Mutex<Vec<Tensor>>>,
}

pub struct HostBuffer {
    /// Taken only when it is dropped.
    tensor: Option<Tensor>,
    home: HostBuffers,
}

// SAFETY: a shared reference gives only the bytes, to read.
unsafe impl Sync for HostBuffer {}

impl HostBuffers {
    /// For copies to and from `device`. The first `count` are made now, and any more when they are needed.
    pub fn new(len: usize, device: Device, count: usize) -> Self {
        let buffers = Self { len, device, free: Arc::default() };
        drop((0..count).map(|_| buffers.take()).collect::<Vec<_>>());
        buffers
    }

    /// Its bytes are those of its last use, or zeros.
    pub fn take(&self) -> HostBuffer {
        let free = self.free.lock().expect("nothing panics under this lock").pop();
        let new = || match self.device {
            Device::Cuda(_) => gpu::pinned_bytes(self.len),
            _ => Tensor::zeros([self.len as i64], (Kind::Uint8, Device::Cpu)),
        };
        HostBuffer { tensor: Some(free.unwrap_or_else(new)), home: self.clone() }
    }
}

impl HostBuffer {
    /// The same memory, for libtorch to write. Its writes must be over before the bytes are next read.
    pub(crate) fn tensor(&mut self) -> &Tensor {
        self.tensor.as_ref().expect("it has not been dropped")
    }

    fn data(&self) -> *mut u8 {
        self.tensor.as_ref().expect("it has not been dropped").data_ptr().cast()
    }
}

impl AsRef<[u8]> for HostBuffer {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the tensor has this many initialised bytes on the host, and this is its only owner.
        unsafe { std::slice::from_raw_parts(self.data(), self.home.len) }
    }
}

impl AsMut<[u8]> for HostBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.data(), self.home.len) }
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        self.home.free.lock().expect("nothing panics under this lock").extend(self.tensor.take());
    }
}
