//! A user's Python function, in worker processes that are replaced when they hang or die.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use stagger_common::Config;

use super::{Case, Pool, Verdict};

/// A reward's imports may take far longer than one call of it.
const START_UP: Duration = Duration::from_secs(120);

pub fn pool(config: &Config, file: &str, function: &str, verdicts: &Sender<Verdict>) -> Result<Pool> {
    ensure!(Path::new(file).is_file(), "there is no file {file}");
    let words = [&config.rewards.python, "-c", include_str!("worker.py"), file, function].map(String::from);
    let (timeout, steps) = (Duration::from_secs_f64(config.rewards.timeout_s), config.steps);
    let (first, takes_groups) = Worker::start(&words, timeout)?;
    let scorer = |mut worker: Option<Worker>| {
        let words = words.clone();
        move |case: &Case, samples: Range<usize>| {
            let mut own = worker.take().map_or_else(|| Worker::start(&words, timeout).map(|(worker, _)| worker), Ok)?;
            let ids: Vec<_> = case.samples[samples.clone()].iter().map(|sample| &sample.tokens).collect();
            let step = case.samples[samples.start].versions.last().copied().unwrap_or_default();
            let texts = &case.texts[samples];
            let call = json!({"row": case.row, "answer": case.answer, "texts": texts, "ids": ids, "step": step, "steps": steps});
            own.socket.get_mut().write_all(format!("{call}\n").as_bytes()).context("its process has ended")?;
            let reply = own.receive(timeout)?;
            worker = Some(own);
            reply
        }
    };
    let workers = [Some(first)].into_iter().chain(std::iter::repeat_with(|| None));
    Ok(Pool::new(workers.take(config.rewards.python_workers).map(scorer), takes_groups, verdicts))
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply<T> {
    Value(T),
    /// The function raised this, and the worker lives on.
    Error(String),
    Ended(String),
}

struct Worker {
    child: Child,
    socket: BufReader<UnixStream>,
}

impl Worker {
    /// Also says whether the function takes a whole group at once.
    fn start([python, arguments @ ..]: &[String; 5], timeout: Duration) -> Result<(Self, bool)> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_write_timeout(Some(timeout))?;
        // What the function prints must not mix with a command's results.
        let child = Command::new(python)
            .args(arguments)
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(std::io::stderr())
            .spawn();
        let child = child.with_context(|| format!("cannot start `{python}`; set `rewards.python`"))?;
        let mut worker = Self { child, socket: BufReader::new(socket) };
        let takes_groups = worker.receive(timeout.max(START_UP))??;
        Ok((worker, takes_groups))
    }

    /// The outer error means that the worker is of no more use.
    fn receive<T: DeserializeOwned>(&mut self, timeout: Duration) -> Result<Result<T>> {
        self.socket.get_ref().set_read_timeout(Some(timeout))?;
        let mut line = Vec::new();
        match self.socket.read_until(b'\n', &mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("no answer within {timeout:?} (`rewards.timeout_s`)")
            }
            read => ensure!(read? > 0, "its process has ended"),
        }
        match serde_json::from_slice(&line)? {
            Reply::Value(value) => Ok(Ok(value)),
            Reply::Error(error) => Ok(Err(anyhow!(error))),
            Reply::Ended(how) => bail!("its process {how}"),
        }
    }
}

impl Drop for Worker {
    /// The worker takes its whole process group down when the socket closes.
    fn drop(&mut self) {
        let _ = self.socket.get_ref().shutdown(Shutdown::Both);
        let deadline = Instant::now() + Duration::from_secs(2);
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
