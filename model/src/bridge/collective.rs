//! Collectives among the learners, through c10d. With one learner each is a no-op, so there is one code path.
//!
//! The model's tensors go from device to device. Commands and single numbers go from host to host, since a rank may wait
//! long for those, and NCCL waits in a kernel that spins.

use std::ffi::{CString, c_char, c_void};
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::os::fd::IntoRawFd;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::time::Duration;

use anyhow::{Context, Result};
use tch::{Device, Kind, Tensor};

use super::{Error, In, check};
use crate::trace;

#[repr(i32)]
#[derive(Clone, Copy)]
enum Operation {
    Broadcast,
    Sum,
    Max,
    SumSlices,
    GatherSlices,
}

#[repr(C)]
struct RawMeeting {
    place: *const c_char,
    prefix: *const c_char,
    own_address: *const c_char,
    port: i32,
    listener: i32,
}

unsafe extern "C" {
    fn stagger_group_join(
        meeting: &RawMeeting,
        rank: i32,
        size: i32,
        gpu: &mut i32,
        ms: i64,
        out: *mut *mut c_void,
    ) -> Error;
    fn stagger_group_start(group: *mut c_void, operation: Operation, tensor: In) -> Error;
    fn stagger_group_on_host(group: *mut c_void, operation: Operation, tensor: In) -> Error;
    fn stagger_group_wait(group: *mut c_void) -> Error;
    fn stagger_group_leave(group: *mut c_void, together: bool) -> Error;
}

/// How learners find each other.
#[derive(Debug)]
pub enum Meeting {
    /// On one host: a path that does not exist yet, in a folder that only this user can read.
    File(PathBuf),
    /// A store at `host`, whose keys start with `prefix`. One rank may serve it, on `listener`.
    Network { host: String, port: u16, prefix: String, own_address: IpAddr, listener: Option<TcpListener> },
}

#[derive(Debug)]
pub struct Rendezvous {
    pub meeting: Meeting,
    pub rank: usize,
    pub size: usize,
    /// A GPU that no other learner uses, for NCCL; the CPU, for Gloo.
    pub device: Device,
    pub timeout: Duration,
}

/// Every rank must make the same calls in the same order.
pub struct Collective {
    /// Null when alone.
    group: *mut c_void,
    rank: usize,
    size: usize,
    device: Device,
    /// Tensors of another device, each with the copy that stands in for it until the next wait.
    staged: Vec<(Tensor, Tensor)>,
    parted: bool,
}

impl Collective {
    /// Begins the error of a rank that is not itself at fault.
    pub const LOST: &str = "lost touch with another learner";

    pub fn alone() -> Self {
        Self { group: null_mut(), rank: 0, size: 1, device: Device::Cpu, staged: Vec::new(), parted: false }
    }

    /// Blocks until all ranks have joined.
    pub fn join(Rendezvous { meeting, rank, size, device, timeout }: Rendezvous) -> Result<Self> {
        let (place, port, prefix, own_address, listener) = match meeting {
            Meeting::File(path) => (path.into_os_string(), 0, String::new(), Ipv4Addr::LOCALHOST.into(), None),
            Meeting::Network { host, port, prefix, own_address, listener } => {
                (host.into(), port, prefix, own_address, listener)
            }
        };
        let texts =
            [CString::new(place.into_encoded_bytes())?, CString::new(prefix)?, CString::new(own_address.to_string())?];
        let ([place, prefix, own_address], listener) =
            (texts.each_ref().map(|text| text.as_ptr()), listener.map_or(-1, IntoRawFd::into_raw_fd));
        let meeting = RawMeeting { place, prefix, own_address, port: port.into(), listener };
        let mut gpu = if let Device::Cuda(index) = device { index as i32 } else { -1 };
        let (mut group, ms) = (null_mut(), timeout.as_millis() as i64);
        // SAFETY: the C strings outlive the call, the store takes the socket over, and `group` is written only on success.
        check(unsafe { stagger_group_join(&meeting, rank as i32, size as i32, &mut gpu, ms, &mut group) })
            .context("cannot join the other learners")?;
        let device = if gpu < 0 { Device::Cpu } else { device };
        Ok(Self { group, rank, size, device, staged: Vec::new(), parted: false })
    }

    /// Says that every rank has made its last call. Without it, dropping aborts whatever is under way.
    pub fn part(&mut self) {
        self.parted = true;
    }

    /// Takes [`Self::part`] back, since there are more calls to make.
    #[doc(hidden)]
    pub fn stay(&mut self) {
        self.parted = false;
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// This rank's part of a flat tensor whose length is a multiple of the group's size.
    pub fn own_slice(&self, flat: &Tensor) -> Tensor {
        let len = (flat.numel() / self.size) as i64;
        flat.narrow(0, self.rank as i64 * len, len)
    }

    /// Starts to sum `flat` over the ranks. After [`Self::wait`] only this rank's own slice is meaningful.
    pub fn start_sum_slices(&mut self, flat: &Tensor) -> Result<()> {
        self.start(Operation::SumSlices, flat)
    }

    /// Starts to fill each slice of `flat` from the rank that owns it.
    pub fn start_gather_slices(&mut self, flat: &Tensor) -> Result<()> {
        self.start(Operation::GatherSlices, flat)
    }

    pub fn wait(&mut self) -> Result<()> {
        if !self.group.is_null() {
            // SAFETY: the group lives until `drop`, and `&mut self` keeps other calls out.
            check(unsafe { stagger_group_wait(self.group) }).context(Self::LOST)?;
        }
        self.staged.drain(..).for_each(|(mut tensor, copy)| tensor.copy_(&copy));
        Ok(())
    }

    pub fn sum<const N: usize>(&mut self, values: [f64; N]) -> Result<[f64; N]> {
        self.reduce(Operation::Sum, values)
    }

    /// Sums a whole tensor over the ranks, in place.
    pub fn sum_tensor(&mut self, tensor: &Tensor) -> Result<()> {
        self.start(Operation::Sum, tensor)?;
        self.wait()
    }

    pub fn max<const N: usize>(&mut self, values: [f64; N]) -> Result<[f64; N]> {
        self.reduce(Operation::Max, values)
    }

    /// Rank 0's bytes. What the others pass is ignored.
    pub fn broadcast(&mut self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        let [len] = self.reduce(Operation::Broadcast, [bytes.len() as f64])?;
        if self.group.is_null() || len == 0.0 {
            return Ok(if len == 0.0 { Vec::new() } else { bytes });
        }
        let tensor = match self.rank {
            0 => Tensor::from_slice(&bytes),
            _ => Tensor::empty([len as i64], (Kind::Uint8, Device::Cpu)),
        };
        self.on_host(Operation::Broadcast, &tensor)?;
        Ok(tensor.try_into()?)
    }

    fn reduce<const N: usize>(&mut self, operation: Operation, mut values: [f64; N]) -> Result<[f64; N]> {
        let tensor = Tensor::from_slice(&values);
        self.on_host(operation, &tensor)?;
        tensor.copy_data(&mut values, N);
        Ok(values)
    }

    fn on_host(&mut self, operation: Operation, tensor: &Tensor) -> Result<()> {
        if self.group.is_null() {
            return Ok(());
        }
        // SAFETY: as in `wait`.
        check(unsafe { stagger_group_on_host(self.group, operation, tensor.as_ptr()) }).context(Self::LOST)
    }

    fn start(&mut self, operation: Operation, tensor: &Tensor) -> Result<()> {
        if self.group.is_null() {
            return Ok(());
        }
        let local = tensor.to_device(self.device);
        // SAFETY: as in `wait`; c10d keeps its own reference to the tensor until the work ends.
        let start = || unsafe { stagger_group_start(self.group, operation, local.as_ptr()) };
        check(trace::as_one(trace::COLLECTIVE, start))?;
        if tensor.device() != self.device {
            self.staged.push((tensor.shallow_clone(), local));
        }
        Ok(())
    }
}

impl Drop for Collective {
    fn drop(&mut self) {
        if !self.group.is_null() {
            // SAFETY: the group came from `join`, and is not used again. An error while leaving changes nothing.
            unsafe { stagger_group_leave(self.group, self.parted) };
        }
    }
}
