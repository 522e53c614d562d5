//! One Python process that serves many episodes at once.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::python::{EPISODES, Process, Reply};

/// The process ends when the last episode lets go of this.
pub struct Worker {
    socket: UnixStream,
    /// A thread writes these, since a process that hangs reads nothing.
    lines: mpsc::Sender<String>,
    requests: AtomicU64,
    waiting: Arc<Mutex<Waiting>>,
    is_retired: AtomicBool,
}

#[derive(Default)]
struct Waiting {
    /// Each gets a value, or what the user's code raised.
    requests: HashMap<u64, oneshot::Sender<Result<Value, String>>>,
    /// How the process ended, once it has.
    ended: Option<String>,
}

impl Worker {
    pub fn start(python: &str) -> Result<Self> {
        let process = Process::start(python, &EPISODES)?;
        let (socket, replies) = (process.socket.try_clone()?, process.socket.try_clone()?);
        let (lines, unsent) = mpsc::channel::<String>();
        std::thread::spawn(move || {
            let _ = unsent.into_iter().try_for_each(|line| (&process.socket).write_all(line.as_bytes()));
            drop(process);
        });
        let waiting = Arc::<Mutex<Waiting>>::default();
        let shared = waiting.clone();
        std::thread::spawn(move || {
            let how = deliver(replies, &shared).unwrap_or("has ended".into());
            *shared.lock().expect(UNPOISONED) = Waiting { requests: HashMap::new(), ended: Some(how) };
        });
        Ok(Self { socket, lines, requests: AtomicU64::new(0), waiting, is_retired: AtomicBool::new(false) })
    }

    /// The request goes out at once, whether or not anybody waits for the answer.
    pub fn ask<T: DeserializeOwned>(&self, kind: &str, with: Value) -> impl Future<Output = Result<T>> + use<T> {
        let (id, (sender, answer)) = (self.requests.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        let mut waiting = self.waiting.lock().expect(UNPOISONED);
        if waiting.ended.is_none() {
            waiting.requests.insert(id, sender);
            let _ = self.lines.send(format!("{}\n", json!({"id": id, "kind": kind, "with": with})));
        }
        let waiting = self.waiting.clone();
        async move {
            let ended =
                || format!("its process {}", waiting.lock().expect(UNPOISONED).ended.as_deref().unwrap_or_default());
            let value = answer.await.ok().with_context(ended)?.map_err(|raised| anyhow!(raised))?;
            Ok(serde_json::from_value(value)?)
        }
    }

    /// It gets no new episodes, because something in it may never return. Says whether this is news.
    pub fn retire(&self) -> bool {
        !self.is_retired.swap(true, Ordering::Relaxed)
    }

    pub fn takes_episodes(&self) -> bool {
        !self.is_retired.load(Ordering::Relaxed) && !self.has_ended()
    }

    pub fn has_ended(&self) -> bool {
        self.waiting.lock().expect(UNPOISONED).ended.is_some()
    }

    pub fn end(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.end();
    }
}

const UNPOISONED: &str = "nothing panics under this lock";

/// Hands out replies until the process ends, and returns how it did, if that is known.
fn deliver(replies: UnixStream, waiting: &Mutex<Waiting>) -> Option<String> {
    for line in BufReader::new(replies).lines() {
        let (id, answer) = match serde_json::from_str(&line.ok()?).ok()? {
            Reply::Value(id, value) => (id, Ok(value)),
            Reply::Error(id, raised) => (id, Err(raised)),
            Reply::Ended(how) => return Some(how),
        };
        let _ = waiting.lock().expect(UNPOISONED).requests.remove(&id)?.send(answer);
    }
    None
}
