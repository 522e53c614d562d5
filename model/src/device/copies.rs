//! Copies between the host and the device.
//!
//! A GPU reaches only pinned memory by itself. Pinning is slow, and libtorch rounds each piece up to a power of two, so
//! only a few small buffers are pinned, and anything large passes through them.

use tch::kind::Element;
use tch::{Device, Kind, Tensor};

use super::{has_queue, simulated};
use crate::bridge::{self, Event};
use crate::trace;

/// Queues the copy of a small host tensor. An ordinary copy would first wait for all that the GPU has yet to do.
pub fn upload(tensor: &Tensor, device: Device) -> Tensor {
    simulated::refuse_in_capture("the host's memory is read");
    if device.is_cuda() { bridge::upload(tensor, device) } else { tensor.shallow_clone() }
}

/// A tensor's values, row after row. The host waits for all that the device has yet to do.
pub fn download<T: Element + Copy>(tensor: &Tensor) -> Vec<T> {
    simulated::refuse_in_capture("the device is read");
    trace::as_one(trace::WAIT, || tensor.reshape(-1).try_into().expect("a flat tensor converts to a vector"))
}

/// As [`download`], in two halves. The host then waits for nothing that it has queued between them.
pub struct Arriving {
    host: Tensor,
    copy: QueuedCopy,
}

impl Arriving {
    pub fn start(tensor: &Tensor) -> Self {
        let host = pinned(&tensor.size(), tensor.kind(), tensor.device());
        Self { copy: trace::as_one("copy", || QueuedCopy::to_host(&host, tensor)), host }
    }

    pub fn wait<T: Element + Copy>(self) -> Vec<T> {
        trace::as_one(trace::WAIT, || {
            self.copy.wait();
            download(&self.host)
        })
    }
}

fn pinned(shape: &[i64], kind: Kind, device: Device) -> Tensor {
    let host = Tensor::empty(shape, (kind, Device::Cpu));
    if device.is_cuda() { bridge::pinned_like(&host) } else { host }
}

/// Between the device and pinned memory, which the host must leave alone until it has waited.
#[must_use]
enum QueuedCopy {
    Cuda(Event),
    Simulated { to: Tensor, from: Tensor },
}

impl QueuedCopy {
    /// Work that is queued later may overwrite `from`.
    fn to_host(to: &Tensor, from: &Tensor) -> Self {
        Self::start(to, &if from.device().is_cuda() { from.shallow_clone() } else { from.copy() }, from.device())
    }

    fn to_device(to: &Tensor, from: &Tensor) -> Self {
        Self::start(to, from, to.device())
    }

    fn start(to: &Tensor, from: &Tensor, device: Device) -> Self {
        simulated::refuse_in_capture("a copy crosses the bus");
        if let Device::Cuda(gpu) = device {
            bridge::start_copy(to, from);
            return Self::Cuda(Event::after_queued_work(gpu));
        }
        let _ = to.view(-1).view_dtype(Kind::Uint8).fill_(0xff);
        Self::Simulated { to: to.shallow_clone(), from: from.shallow_clone() }
    }

    fn wait(self) {
        match self {
            Self::Cuda(event) => event.wait(),
            Self::Simulated { mut to, from } => to.copy_(&from),
        }
    }
}

/// Two pinned buffers, so that the host fills or empties one while the other is on the bus.
struct Stages {
    buffers: Tensor,
    piece: i64,
}

impl Stages {
    /// For copying to or from these flat `bytes` on the device.
    fn new(bytes: &Tensor) -> Self {
        // On the simulated device, even the smallest copy takes several turns.
        let device = bytes.device();
        let piece = if device.is_cuda() { 1 << 25 } else { bytes.size()[0] / 5 + 1 };
        Self { buffers: pinned(&[2, piece], Kind::Uint8, device), piece }
    }

    /// Each piece of `host` and of `device`, with the buffer that it passes through.
    fn pieces(&self, host: &Tensor, device: &Tensor) -> impl Iterator<Item = [Tensor; 3]> {
        let pairs = host.split(self.piece, 0).into_iter().zip(device.split(self.piece, 0));
        (0..).zip(pairs).map(|(index, (host, device))| {
            let stage = self.buffers.get(index % 2).narrow(0, 0, host.size()[0]);
            [host, stage, device]
        })
    }
}

/// Copies the bytes of a tensor on any device into `bytes`, which must be as long.
pub fn copy_out(tensor: &Tensor, bytes: &mut [u8]) {
    let from = tensor.flatten(0, -1).view_dtype(Kind::Uint8);
    assert_eq!(bytes.len(), from.numel());
    bridge::with_bytes_mut(bytes, |to| {
        if !has_queue(from.device()) {
            return to.shallow_clone().copy_(&from);
        }
        let empty = |(copy, stage, mut host): (QueuedCopy, Tensor, Tensor)| {
            copy.wait();
            host.copy_(&stage);
        };
        let (stages, mut on_bus) = (Stages::new(&from), None);
        for [host, stage, device] in stages.pieces(to, &from) {
            on_bus.replace((QueuedCopy::to_host(&stage, &device), stage, host)).into_iter().for_each(empty);
        }
        on_bus.into_iter().for_each(empty);
    });
}

/// Overwrites a contiguous tensor on any device with `bytes`, which must be as long.
pub fn copy_in(tensor: &Tensor, bytes: &[u8]) {
    let mut to = tensor.view(-1).view_dtype(Kind::Uint8);
    assert_eq!(bytes.len(), to.numel());
    bridge::with_bytes(bytes, |from| {
        if !has_queue(to.device()) {
            return to.copy_(from);
        }
        let (stages, mut on_bus) = (Stages::new(&to), None);
        for [host, mut stage, device] in stages.pieces(from, &to) {
            stage.copy_(&host);
            on_bus.replace(QueuedCopy::to_device(&device, &stage)).into_iter().for_each(QueuedCopy::wait);
        }
        on_bus.into_iter().for_each(QueuedCopy::wait);
    });
}

/// A point in the device's queue, from which another thread can read what had been computed by then.
pub struct Mark(Option<(usize, Event)>);

impl Mark {
    pub fn after_queued_work(device: Device) -> Self {
        Self(if let Device::Cuda(gpu) = device { Some((gpu, Event::after_queued_work(gpu))) } else { None })
    }

    /// Waits for this point, and runs `copies` on a stream of their own. In training's, each would wait for whole passes.
    pub fn then<T>(self, copies: impl FnOnce() -> T) -> T {
        let Some((gpu, event)) = self.0 else { return copies() };
        event.wait();
        bridge::on_copy_stream(gpu, copies)
    }
}
