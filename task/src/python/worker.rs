//! A Python process that answers one request at a time.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Process, Program, Reply, START_UP};

pub struct Worker {
    _process: Process,
    socket: BufReader<UnixStream>,
    requests: u64,
}

impl Worker {
    pub fn start(python: &str, program: &Program, timeout: Duration) -> Result<Self> {
        let process = Process::start(python, program)?;
        process.socket.set_write_timeout(Some(timeout.max(START_UP)))?;
        Ok(Self { socket: BufReader::new(process.socket.try_clone()?), _process: process, requests: 0 })
    }

    /// The outer error means that the worker is of no more use.
    pub fn ask<T: DeserializeOwned>(&mut self, mut request: Value, timeout: Duration) -> Result<Result<T>> {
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
