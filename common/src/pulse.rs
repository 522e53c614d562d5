//! A sign of life from the thread that does a process's work, by which its supervisor tells slow from stuck.

use std::sync::atomic::{AtomicBool, Ordering};

static MOVED: AtomicBool = AtomicBool::new(false);

pub fn beat() {
    MOVED.store(true, Ordering::Relaxed);
}

/// Whether there was a beat since the last call.
pub fn take() -> bool {
    MOVED.swap(false, Ordering::Relaxed)
}
