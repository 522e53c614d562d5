//! How a process learns that it should end: by a signal, or by its parent going away.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;
use stagger_common::pulse;

use super::failure::INTERRUPTED;

pub const PULSE: Duration = Duration::from_millis(100);

/// The flag that a first Ctrl-C, SIGTERM or hang-up sets, to ask for an orderly stop. A second ends the process at once.
pub fn interruption() -> Result<Arc<AtomicBool>> {
    listen(true)
}

/// A worker may be asked twice, by a scheduler that signals every process and then by its launcher.
pub fn stop_request() -> Result<Arc<AtomicBool>> {
    listen(false)
}

fn listen(second_ends: bool) -> Result<Arc<AtomicBool>> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        if second_ends {
            flag::register_conditional_shutdown(signal, INTERRUPTED.into(), interrupted.clone())?;
        }
        flag::register(signal, interrupted.clone())?;
    }
    // A terminal that closes may send this twice, from the kernel and from the shell.
    if !may_ignore_hang_ups() {
        flag::register(SIGHUP, interrupted.clone())?;
    }
    Ok(interrupted)
}

/// Under `nohup` a run must go on. Only Linux tells whether that is so.
fn may_ignore_hang_ups() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_none_or(|signals| signals & (1 << (SIGHUP - 1)) != 0)
}

/// A command that starts this very program, even after a rebuild has replaced its file.
pub fn this_program() -> std::io::Result<Command> {
    let path = std::env::current_exe()?;
    let mut command = Command::new(if cfg!(target_os = "linux") { "/proc/self/exe".as_ref() } else { path.as_path() });
    command.arg0(path);
    Ok(command)
}

/// Sends SIGTERM. The child must not have been waited for, so that its id is still its own.
pub fn ask_to_stop(child: &Child) {
    let _ = kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM);
}

/// Standard input is a socket to the parent. A byte on it says that this process lives, and whether its work
/// moves. Once the parent is gone, however it went, the write fails, and the process removes `leftovers` and ends.
pub fn stay_tethered(leftovers: Option<PathBuf>) -> Result<()> {
    let mut parent = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    std::thread::spawn(move || {
        while parent.write_all(&[pulse::take().into()]).is_ok() {
            std::thread::sleep(PULSE);
        }
        let _ = leftovers.map(std::fs::remove_dir_all);
        // Ordinary exit would run libtorch's destructors under the working thread's feet.
        signal_hook::low_level::exit(1);
    });
    Ok(())
}
