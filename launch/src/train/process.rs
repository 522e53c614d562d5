//! A worker process as the launcher sees it: alive, hung, or ended, and why.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use stagger_common::Config;
use stagger_common::records::Role;
use stagger_model::Mesh;

use super::run_folder::RunFolder;
use super::worker::Assignment;
use crate::console::failure::{INTERRUPTED, last_error};
use crate::console::signals::{self, PULSE};
use crate::job::placement::LOOPBACK;

/// Loading libtorch comes before a worker's first sign of life.
const START_UP_S: f64 = 30.0;
/// What c10d logs when a rank has waited too long in NCCL, or hears that another has. It then aborts the process.
const NCCL_TIMEOUTS: [&str; 3] =
    ["Watchdog caught collective operation timeout", "Observed flight recorder dump signal", "Received a dump signal"];

#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    Done,
    Interrupted,
    /// It was killed or it hung, which may not happen a second time.
    Lost(String),
    /// It gave an error of its own.
    Failed(String),
}

/// Killed when dropped.
pub struct Process {
    pub assignment: Assignment,
    pub fate: Option<Fate>,
    child: Child,
    tether: UnixStream,
    log: PathBuf,
    /// How much of it earlier processes wrote.
    log_start: u64,
    /// Seconds since any sign of life, and since its work moved.
    silent_s: f64,
    stuck_s: f64,
    polled: Instant,
}

impl Process {
    pub fn start(assignment: Assignment, folder: &RunFolder) -> Result<Self> {
        let name = format!("{}-{}", assignment.seat.role, assignment.seat.rank);
        let ((tether, theirs), log) = (UnixStream::pair()?, folder.log(&name)?);
        tether.set_nonblocking(true)?;
        let log_start = log.metadata()?.len();
        let mut command = signals::this_program()?;
        command.args(["worker", &serde_json::to_string(&assignment)?]).envs(LOOPBACK);
        // In a group of its own it gets no Ctrl-C from the terminal, so the launcher decides how it stops.
        command.process_group(0).stdin(OwnedFd::from(theirs)).stdout(log.try_clone()?).stderr(log);
        let child = command.spawn().with_context(|| format!("cannot start {name}"))?;
        let (log, polled) = (folder.log_path(&name), Instant::now());
        Ok(Self {
            assignment,
            fate: None,
            child,
            tether,
            log,
            log_start,
            silent_s: -START_UP_S,
            stuck_s: -START_UP_S,
            polled,
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn ask_to_stop(&self) {
        if self.fate.is_none() {
            signals::ask_to_stop(&self.child);
        }
    }

    /// Brings `fate` up to date, and kills the process if it has hung.
    pub fn poll(&mut self, config: &Config) -> Result<()> {
        if self.fate.is_some() {
            return Ok(());
        }
        // Time in which the launcher itself was suspended is not held against the worker.
        let passed = std::mem::replace(&mut self.polled, Instant::now()).elapsed().min(Duration::from_millis(500));
        let mut pulses = Vec::new();
        let _ = self.tether.read_to_end(&mut pulses);
        self.silent_s = if pulses.is_empty() { self.silent_s + passed.as_secs_f64() } else { 0.0 };
        self.stuck_s = if pulses.contains(&1) { 0.0 } else { self.stuck_s + passed.as_secs_f64() };

        let (patience, timeout) =
            (config.rollout.lease_timeout_s.max(10.0 * PULSE.as_secs_f64()), config.learner.timeout_s);
        // A stuck server must be replaced before the learner gives up on it. A learner that only waits for another
        // gets the time to report that itself.
        let stuck_limit = timeout * if self.assignment.seat.role == Role::Rollout { 0.5 } else { 2.0 };
        self.fate = match self.child.try_wait()? {
            Some(status) if status.success() => Some(Fate::Done),
            Some(status) if status.code() == Some(INTERRUPTED.into()) => Some(Fate::Interrupted),
            Some(status) if status.signal().is_some() => Some(Fate::Lost(format!("was killed ({status})"))),
            Some(status) => Some(Fate::Failed(last_error(&self.log).unwrap_or(status.to_string()))),
            None if self.silent_s > patience.min(timeout) => {
                Some(Fate::Lost(format!("was frozen for {:.0} s", self.silent_s)))
            }
            None if self.stuck_s > stuck_limit.max(patience.min(timeout)) => {
                Some(Fate::Lost(format!("made no progress for {:.0} s", self.stuck_s)))
            }
            None => return Ok(()),
        };
        self.kill();
        Ok(())
    }

    /// Whether it is a learner that has stopped waiting for another, and so is not itself at fault.
    pub fn has_given_up(&self) -> bool {
        let read = || -> std::io::Result<_> {
            let (mut file, mut bytes) = (File::open(&self.log)?, Vec::new());
            file.seek(SeekFrom::Start(self.log_start))?;
            file.read_to_end(&mut bytes).map(|_| String::from_utf8_lossy(&bytes).into_owned())
        };
        matches!(&self.fate, Some(Fate::Failed(error)) if error.contains(Mesh::LOST))
            || read().is_ok_and(|log| NCCL_TIMEOUTS.iter().any(|line| log.contains(line)))
    }

    /// The role, the rank, the cause and the log.
    pub fn obituary(&self) -> String {
        let cause = match &self.fate {
            Some(Fate::Lost(cause)) => cause.clone(),
            Some(Fate::Failed(error)) => format!("failed: {error}"),
            Some(Fate::Done | Fate::Interrupted) => "stopped".into(),
            None => "stalled".into(),
        };
        format!("{} {} {cause} (see {})", self.assignment.seat.role, self.assignment.seat.rank, self.log.display())
    }

    fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
