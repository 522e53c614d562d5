//! Host memory for a model's bytes, which is used again for later versions. Fresh memory takes many times as long to fill.

use std::sync::{Arc, Mutex};

/// Buffers of one length. Each comes back here when it is dropped.
#[derive(Clone)]
pub struct HostBuffers {
    len: usize,
    free: Arc<Mutex<Vec<Vec<u8>>>>,
}

pub struct HostBuffer {
    bytes: Vec<u8>,
    home: HostBuffers,
}

impl HostBuffers {
    pub fn new(len: usize) -> Self {
        Self { len, free: Arc::default() }
    }

    /// Its bytes are those of its last use, or zeros.
    pub fn take(&self) -> HostBuffer {
        let free = self.free.lock().expect("nothing panics under this lock").pop();
        HostBuffer { bytes: free.unwrap_or_else(|| vec![0; self.len]), home: self.clone() }
    }
}

impl AsRef<[u8]> for HostBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsMut<[u8]> for HostBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        self.home.free.lock().expect("nothing panics under this lock").push(std::mem::take(&mut self.bytes));
    }
}
