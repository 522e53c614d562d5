//! Small tensors between the host and the device. Only [`download`] makes the host wait.

use tch::kind::Element;
use tch::{Device, Tensor};

use crate::{bridge, trace};

/// Queues the copy of a host tensor. An ordinary copy would first wait for all that the GPU has yet to do.
pub fn upload(tensor: &Tensor, device: Device) -> Tensor {
    if device.is_cuda() { bridge::upload(tensor, device) } else { tensor.shallow_clone() }
}

/// A tensor's values, row after row.
pub fn download<T: Element + Copy>(tensor: &Tensor) -> Vec<T> {
    trace::as_one(trace::WAIT, || tensor.reshape(-1).try_into().expect("a flat tensor converts to a vector"))
}
