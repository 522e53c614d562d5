//! How a command ends: one line on standard error, and an exit code that tells the kinds of failure apart.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::process::ExitCode;

use anyhow::{Result, anyhow};

pub const INTERRUPTED: u8 = 130;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// Bad usage or input, found before any work began.
    #[error("{0:#}")]
    Input(anyhow::Error),
    #[error("{0}")]
    Interrupted(String),
}

impl Failure {
    pub fn resumable(out: &std::path::Path) -> Self {
        Self::Interrupted(format!("go on with `--resume --out {}`", out.display()))
    }
}

/// Runs the checks that come before a command's work, so that whatever fails in them counts as bad input.
pub fn preflight<T>(checks: impl FnOnce() -> Result<T>) -> Result<T> {
    checks().map_err(|error| Failure::Input(error).into())
}

/// If memory ran out, adds the settings to change, and how to go on with the run in `out`.
pub fn with_memory_advice(error: anyhow::Error, out: Option<&std::path::Path>) -> anyhow::Error {
    let text = format!("{error:#}");
    if !stagger_model::runtime::is_out_of_memory(&error) {
        return error;
    }
    let sampling = "lower `rollout.cache_gb` or `rollout.lanes`";
    match out {
        None => anyhow!("{text}; {sampling}"),
        Some(out) => anyhow!(
            "{text}; for a learner, lower `learner.micro_batch_tokens` or set `learner.activation_checkpointing=true`, \
             and for a sampler, {sampling}; the logs give the sizes in use, and \
             `launch --resume --out {} --set KEY=VALUE` goes on with others",
            out.display()
        ),
    }
}

/// The error with which the process that wrote this log ended.
pub fn last_error(log: &std::path::Path) -> Option<String> {
    Some(String::from_utf8_lossy(&std::fs::read(log).ok()?).lines().last()?.strip_prefix("error: ")?.to_owned())
}

pub fn exit_code(command: impl FnOnce() -> Result<()>) -> ExitCode {
    // The main thread's panics become errors below. Another thread's would leave a process that looks alive.
    std::panic::set_hook(Box::new(|panic| {
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            say!("{panic}\n{backtrace}");
        }
        let thread = std::thread::current();
        if thread.name() == Some(crate::http::THREAD_NAME) {
            say!("warning: a request failed: {}", panic.to_string().replace('\n', " "));
        } else if thread.name() != Some("main") {
            say!("error: {}", panic.to_string().replace('\n', " "));
            std::process::exit(1);
        }
    }));
    let Err(error) = stagger_model::runtime::guard(command) else { return ExitCode::SUCCESS };
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return ExitCode::FAILURE;
    }
    let (label, code) = match error.downcast_ref() {
        Some(Failure::Input(_)) => ("error", 2),
        Some(Failure::Interrupted(_)) => ("interrupted", INTERRUPTED),
        None => ("error", 1),
    };
    say!("{label}: {}", format!("{error:#}").replace('\n', " "));
    code.into()
}
