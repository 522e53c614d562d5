//! The processes of a server that has several ranks. Rank 0 starts the others, on its own host, and none of them outlives
//! another. So to whoever started rank 0, the server is one process.

use std::io::{ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use stagger_common::Config;
use stagger_common::config::Tls;
use stagger_model::{Compute, Meeting, Ranks, Rendezvous, runtime};
use stagger_rollout::{Setup, Team};
use tch::{Device, Kind};
use tempfile::TempDir;

use crate::console::{output, signals};
use crate::sizing::tuning::Tuning;
use crate::train::access;

/// A rank may wait for work for any length of time. One that dies or freezes is found out by its pulse.
const FOR_EVER: Duration = Duration::from_secs(20 * 86_400);
/// Loading libtorch comes before a rank's first sign of life.
const START_UP: Duration = Duration::from_secs(60);

/// What a rank is told as it starts.
#[derive(Serialize, Deserialize)]
struct Post {
    rank: usize,
    ranks: usize,
    gpu: Option<usize>,
    threads: usize,
    deterministic: bool,
    tuning: Tuning,
    /// Only this user can read it. The ranks meet there.
    private: PathBuf,
    /// For a run's learners: the certificates, and the token's file.
    door: Option<(Tls, PathBuf)>,
}

impl Post {
    fn device(&self) -> Device {
        self.gpu.map_or(Device::Cpu, Device::Cuda)
    }

    fn join(&self) -> Result<Ranks> {
        let meeting = Meeting::File(self.private.join("store"));
        Ranks::join(Rendezvous { meeting, rank: self.rank, size: self.ranks, device: self.device(), timeout: FOR_EVER })
    }
}

/// They are killed when this is dropped.
struct Processes {
    children: Vec<Child>,
    is_over: Arc<AtomicBool>,
    private: TempDir,
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        self.children.iter_mut().for_each(|child| drop(child.kill()));
        self.children.iter_mut().for_each(|child| drop(child.wait()));
    }
}

/// Adopts the `tuning`, and starts a rank on each of the `devices` but the first, which is this process's.
pub fn start(config: &Config, devices: &[Device], tuning: Tuning, door: Option<(Tls, PathBuf)>) -> Result<Setup> {
    let compute = Compute { device: devices[0], kind: Kind::Float }.with(config.precision);
    let config = tuning.adopt(config, compute.device)?;
    if devices.len() == 1 {
        return Ok(Setup { config, compute, team: None });
    }
    let private =
        tempfile::Builder::new().prefix("stagger-").permissions(PermissionsExt::from_mode(0o700)).tempdir()?;
    let mut processes = Processes { children: Vec::new(), is_over: Arc::default(), private };
    let post = |rank: usize| Post {
        rank,
        ranks: devices.len(),
        gpu: if let Device::Cuda(gpu) = devices[rank] { Some(gpu) } else { None },
        threads: tch::get_num_threads() as usize,
        deterministic: config.deterministic,
        tuning,
        private: processes.private.path().into(),
        door: door.clone(),
    };
    for rank in 1..devices.len() {
        let ((tether, theirs), mut command) = (UnixStream::pair()?, signals::this_program()?);
        command.args(["rank", &serde_json::to_string(&post(rank))?]);
        if devices[..rank].contains(&devices[rank]) {
            // NCCL lets ranks share a GPU only if it takes them to be on different hosts.
            command.env("NCCL_HOSTID", format!("rank-{rank}"));
        }
        // In a group of its own it gets no Ctrl-C from the terminal.
        command.process_group(0).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        let child = command.spawn().with_context(|| format!("cannot start rank {rank} of this server"))?;
        tracing::info!("rank {rank} of this server is process {}", child.id());
        processes.children.push(child);
        let patience = Duration::from_secs_f64(config.rollout.lease_timeout_s.max(1.0));
        let (is_over, private) = (processes.is_over.clone(), processes.private.path().to_owned());
        std::thread::spawn(move || {
            let fate = watch(tether, patience);
            // A rank that waits for a lost one in NCCL does so within a kernel, and would never return an error.
            if !is_over.load(Ordering::Relaxed) {
                say!("error: rank {rank} of this server {fate}");
                let _ = std::fs::remove_dir_all(private);
                signal_hook::low_level::exit(1);
            }
        });
    }
    let ranks = post(0).join()?;
    Ok(Setup { config, compute, team: Some(Team::new(ranks, processes)) })
}

/// Returns once the pulse on a `tether` has stopped, and says how.
fn watch(mut tether: UnixStream, patience: Duration) -> &'static str {
    let mut longest = patience.max(START_UP);
    loop {
        match tether.set_read_timeout(Some(longest)).and_then(|()| tether.read(&mut [0; 64])) {
            Ok(1..) => longest = patience,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return "is frozen",
            _ => return "has ended",
        }
    }
}

/// The part of each rank but the first.
pub fn follow(post: &str) -> Result<()> {
    let post: Post = serde_json::from_str(post)?;
    signals::stay_tethered(Some(post.private.clone()))?;
    output::log_to(std::io::stderr);
    runtime::start(post.threads, post.deterministic);
    post.tuning.adopt(&Config::default(), post.device())?;
    let access = post.door.as_ref().map(|(tls, token_file)| access::access(tls, token_file)).transpose()?;
    stagger_rollout::follow(&post.join()?, post.device(), access.as_ref())
}
