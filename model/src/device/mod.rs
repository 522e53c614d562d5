//! What a GPU has and a CPU lacks: a queue that runs behind the host, copies over a bus, and graphs.
//!
//! Each has a [`simulated`] form, so the code above this module takes the same path in a test as on a GPU.

mod allocation;
mod copies;
mod graph;
mod host_buffer;
mod peak;
pub mod simulated;
#[cfg(test)]
mod tests;

pub use allocation::lasting_zeros;
pub use copies::{Arriving, Mark, copy_in, copy_out, download, upload};
pub use graph::Graph;
pub use host_buffer::{HostBuffer, HostBuffers};
pub use peak::Peak;
use tch::Device;

/// Whether this is a GPU, or stands for one.
pub fn has_queue(device: Device) -> bool {
    device.is_cuda() || simulated::is_on()
}
