//! A user's Python function, in worker processes that are replaced when they hang or die.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use stagger_common::Config;

use super::{Case, Pool, Verdict};

/// A reward's imports may take far longer than one call of it.
const START_UP: Duration = Duration::from_secs(120);

/// Also gives the files that the function has loaded from its own folder.
pub fn pool(config: &Config, file: &str, function: &str, verdicts: &Sender<Verdict>) -> Result<(Pool, Vec<PathBuf>)> {
    ensure!(Path::new(file).is_file(), "there is no file {file}");
    // Read once, so that a worker that starts later runs the same code. Python decodes it, so each byte is a character.
    let source: String = std::fs::read(file)?.into_iter().map(char::from).collect();
    let start = Start {
        python: config.rewards.python.clone(),
        request: json!({"path": file, "function": function, "source": source}),
        timeout: Duration::from_secs_f64(config.rewards.timeout_s),
    };
    let ((first, loaded), steps) = (start.worker()?, config.steps);
    let scorer = |mut worker: Option<Worker>| {
        let start = start.clone();
        move |case: &Case, samples: Range<usize>| {
            let mut own = worker.take().map_or_else(|| start.worker().map(|(worker, _)| worker), Ok)?;
            let ids: Vec<_> = case.samples[samples.clone()].iter().map(|sample| &sample.tokens).collect();
            let step = case.samples[samples.start].versions.last().copied().unwrap_or_default();
            let texts = &case.texts[samples];
            let call = json!({"row": case.row, "answer": case.answer, "texts": texts, "ids": ids, "step": step, "steps": steps});
            let reply = own.ask(call, start.timeout)?;
            worker = Some(own);
            reply
        }
    };
    let workers = [Some(first)].into_iter().chain(std::iter::repeat_with(|| None)).take(config.rewards.python_workers);
    Ok((Pool::new(workers.map(scorer), loaded.takes_groups, verdicts), loaded.files))
}

/// How each worker of one reward starts.
#[derive(Clone)]
struct Start {
    python: String,
    request: Value,
    timeout: Duration,
}

#[derive(Deserialize)]
struct Loaded {
    takes_groups: bool,
    files: Vec<PathBuf>,
}

impl Start {
    fn worker(&self) -> Result<(Worker, Loaded)> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_write_timeout(Some(self.timeout.max(START_UP)))?;
        // What the function prints must not mix with a command's results.
        let child = Command::new(&self.python)
            .args(["-c", include_str!("worker.py")])
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(std::io::stderr())
            .spawn();
        let child = child.with_context(|| format!("cannot start `{}`; set `rewards.python`", self.python))?;
        let mut worker = Worker { child, socket: BufReader::new(socket), requests: 0 };
        let loaded = worker.ask(self.request.clone(), self.timeout.max(START_UP))??;
        Ok((worker, loaded))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply<T> {
    /// Each with the number of its request.
    Value(u64, T),
    /// The function raised this, and the worker lives on.
    Error(u64, String),
    Ended(String),
}

struct Worker {
    child: Child,
    socket: BufReader<UnixStream>,
    requests: u64,
}

impl Worker {
    /// The outer error means that the worker is of no more use.
    fn ask<T: DeserializeOwned>(&mut self, mut request: Value, timeout: Duration) -> Result<Result<T>> {
        self.requests += 1;
        request["id"] = self.requests.into();
        self.socket.get_mut().write_all(format!("{request}\n").as_bytes()).context("its process has ended")?;
        self.socket.get_ref().set_read_timeout(Some(timeout))?;
        let mut line = Vec::new();
        match self.socket.read_until(b'\n', &mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("no answer within {timeout:?} (`rewards.timeout_s`)")
            }
            read => ensure!(read.context("its process has ended")? > 0, "its process has ended"),
        }
        match serde_json::from_slice(&line)? {
            Reply::Value(id, value) if id == self.requests => Ok(Ok(value)),
            Reply::Error(id, error) if id == self.requests => Ok(Err(anyhow!(error))),
            Reply::Ended(how) => bail!("its process {how}"),
            _ => bail!("its process answered another request"),
        }
    }
}

impl Drop for Worker {
    /// The worker takes all that it has started down when the socket closes.
    fn drop(&mut self) {
        let _ = self.socket.get_ref().shutdown(Shutdown::Both);
        let deadline = Instant::now() + Duration::from_secs(2);
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
