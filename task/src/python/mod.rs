//! The Python processes that run the user's code. Each has a socket as its standard input, with a line of JSON each way.

mod functions;
mod wandb;
mod worker;

use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::json;
use stagger_common::config::PythonItem;

pub use self::functions::{GroupRewards, LossInputs, PythonAdvantage, PythonLoss};
pub use self::wandb::{Following, Wandb};
pub use self::worker::{Blame, Fault, STUCK, Worker};

/// Imports may take far longer than one call.
pub const START_UP: Duration = Duration::from_secs(120);

/// The source of a worker, and the modules that it imports.
pub struct Program {
    main: &'static str,
    modules: &'static [(&'static str, &'static str)],
}

const SHARED: (&str, &str) = ("stagger_worker", include_str!("stagger_worker.py"));
const SPARES: (&str, &str) = ("stagger_spares", include_str!("stagger_spares.py"));
const COPIES: (&str, &str) = ("stagger_copies", include_str!("stagger_copies.py"));
pub const REWARDS: Program = Program { main: include_str!("rewards.py"), modules: &[SHARED, COPIES] };
const FUNCTIONS: Program = Program { main: include_str!("functions.py"), modules: &[SHARED] };
const WANDB: Program = Program { main: include_str!("to_wandb.py"), modules: &[SHARED] };
pub const EPISODES: Program = Program {
    main: include_str!("episodes.py"),
    modules: &[
        SHARED,
        COPIES,
        ("stagger_load", include_str!("stagger_load.py")),
        ("stagger_calls", include_str!("stagger_calls.py")),
        ("stagger_schema", include_str!("stagger_schema.py")),
        ("stagger_taskset", include_str!("stagger_taskset.py")),
    ],
};

/// Makes modules of the sources in its argument, so that nothing has to be installed, and runs the last.
const LOADER: &str = "import json, sys, types
for name, source in json.loads(sys.argv.pop()):
    exec(compile(source, f'<{name}>', 'exec'), vars(sys.modules.setdefault(name, types.ModuleType(name))))";

struct Process {
    child: Child,
    socket: UnixStream,
}

impl Process {
    fn start(python: &str, Program { main, modules }: &Program) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let sources = json!([&[SPARES], *modules, &[("__main__", *main)][..]].concat());
        // What the user's code prints must not mix with a command's results.
        let child = Command::new(python)
            .args(["-c", LOADER, &sources.to_string()])
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(std::io::stderr())
            .spawn();
        Ok(Self { child: child.with_context(|| format!("cannot start `{python}`; set `rewards.python`"))?, socket })
    }
}

impl Drop for Process {
    /// The worker takes all that it has started down when the socket closes.
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let deadline = Instant::now() + Duration::from_secs(2);
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        // Whatever is left of a worker that was killed, or that hangs.
        let _ = killpg(Pid::from_raw(self.child.id() as i32), Signal::SIGKILL);
        let _ = self.child.wait();
    }
}

/// A file is read once, so that a worker that starts later runs the same code. Python decodes it, so here each byte is
/// a character. A module has none, since each worker imports it.
pub fn source_of(file: &str) -> Result<Option<String>> {
    if PythonItem::is_module(file) {
        return Ok(None);
    }
    ensure!(Path::new(file).is_file(), "there is no file {file}");
    Ok(Some(std::fs::read(file)?.into_iter().map(char::from).collect()))
}
