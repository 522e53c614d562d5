//! A group of processes in c10d: NCCL between GPUs, and Gloo between hosts.

use std::ffi::{CString, c_char, c_void};
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::os::fd::IntoRawFd;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::time::Duration;

use anyhow::{Context, Result};
use tch::{Device, Tensor};

use super::{Error, In, check};
use crate::trace;

#[repr(i32)]
#[derive(Clone, Copy)]
pub enum Operation {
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

pub struct Group {
    group: *mut c_void,
    /// Where the tensors of [`Self::start`] must lie.
    pub device: Device,
    /// Every rank has made its last call. Otherwise, dropping aborts whatever is under way.
    pub has_parted: bool,
}

// SAFETY: c10d's groups may be called from any thread, and `&mut self` lets only one call at a time.
unsafe impl Send for Group {}

impl Group {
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
        let [place, prefix, own_address] = texts.each_ref().map(|text| text.as_ptr());
        let listener = listener.map_or(-1, IntoRawFd::into_raw_fd);
        let meeting = RawMeeting { place, prefix, own_address, port: port.into(), listener };
        let mut gpu = if let Device::Cuda(index) = device { index as i32 } else { -1 };
        let mut group = null_mut();
        let ms = timeout.as_millis() as i64;
        // SAFETY: the C strings outlive the call, the store takes the socket over, and `group` is written only on success.
        check(unsafe { stagger_group_join(&meeting, rank as i32, size as i32, &mut gpu, ms, &mut group) })
            .context("cannot join the other learners")?;
        let device = if gpu < 0 { Device::Cpu } else { device };
        Ok(Self { group, device, has_parted: false })
    }

    /// The result is there after [`Self::wait`].
    pub fn start(&mut self, operation: Operation, tensor: &Tensor) -> Result<()> {
        // SAFETY: as in `wait`; c10d keeps its own reference to the tensor until the work ends.
        let start = || unsafe { stagger_group_start(self.group, operation, tensor.as_ptr()) };
        check(trace::as_one(trace::COLLECTIVE, start))
    }

    pub fn wait(&mut self) -> Result<()> {
        // SAFETY: the group lives until `drop`, and `&mut self` keeps other calls out.
        check(unsafe { stagger_group_wait(self.group) })
    }

    pub fn on_host(&mut self, operation: Operation, tensor: &Tensor) -> Result<()> {
        // SAFETY: as in `wait`.
        check(unsafe { stagger_group_on_host(self.group, operation, tensor.as_ptr()) })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // SAFETY: the group came from `join`, and is not used again. An error while leaving changes nothing.
        unsafe { stagger_group_leave(self.group, self.has_parted) };
    }
}
