//! The client of one Python process, which may have many requests at once.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{Process, Program};

/// The process ends when this is dropped.
pub struct Worker {
    socket: UnixStream,
    /// A thread writes these, since a process that hangs reads nothing. It then ends the process.
    writer: Option<(mpsc::Sender<String>, JoinHandle<()>)>,
    requests: AtomicU64,
    waiting: Arc<Mutex<Waiting>>,
    is_retired: AtomicBool,
}

/// A value, or what the user's code raised.
type Answer = Result<Value, String>;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply {
    /// Each with the number of its request.
    Value(u64, Value),
    /// The user's code raised this, and the worker lives on.
    Error(u64, String),
    Ended(String),
}

#[derive(Default)]
struct Waiting {
    requests: HashMap<u64, Box<dyn FnOnce(Answer) + Send>>,
    /// How the process ended, once it has.
    ended: Option<String>,
}

impl Worker {
    pub fn start(python: &str, program: &Program) -> Result<Self> {
        let process = Process::start(python, program)?;
        let socket = process.socket.try_clone()?;
        let replies = process.socket.try_clone()?;
        let (lines, unsent) = mpsc::channel::<String>();
        let writing = std::thread::spawn(move || {
            let _ = unsent.into_iter().try_for_each(|line| (&process.socket).write_all(line.as_bytes()));
            drop(process);
        });
        let waiting = Arc::<Mutex<Waiting>>::default();
        let shared = waiting.clone();
        std::thread::spawn(move || {
            let how = deliver(replies, &shared).unwrap_or("has ended".into());
            *shared.lock().expect(UNPOISONED) = Waiting { requests: HashMap::new(), ended: Some(how) };
        });
        let writer = Some((lines, writing));
        Ok(Self { socket, writer, requests: AtomicU64::new(1), waiting, is_retired: AtomicBool::new(false) })
    }

    /// `take` is dropped, and never called, if the process ends first.
    fn send(&self, mut request: Value, take: impl FnOnce(Answer) + Send + 'static) {
        let id = self.requests.fetch_add(1, Ordering::Relaxed);
        request["id"] = id.into();
        let mut waiting = self.waiting.lock().expect(UNPOISONED);
        if let (None, Some((lines, _))) = (&waiting.ended, &self.writer) {
            waiting.requests.insert(id, Box::new(take));
            let _ = lines.send(format!("{request}\n"));
        }
    }

    /// The request goes out at once, whether or not anybody waits for the answer.
    pub fn ask<T: DeserializeOwned>(&self, kind: &str, with: Value) -> impl Future<Output = Result<T>> + use<T> {
        let (sender, answer) = oneshot::channel();
        self.send(json!({"kind": kind, "with": with}), |answer| drop(sender.send(answer)));
        let waiting = self.waiting.clone();
        async move { value_of(answer.await.ok(), &waiting) }
    }

    /// Waits on this thread. A worker that gives no answer in time is retired.
    pub fn ask_within<T: DeserializeOwned>(&self, request: Value, timeout: Duration) -> Result<T> {
        let (sender, answer) = mpsc::channel();
        self.send(request, move |answer| drop(sender.send(answer)));
        let answer = answer.recv_timeout(timeout);
        if answer == Err(mpsc::RecvTimeoutError::Timeout) {
            self.retire();
            anyhow::bail!("no answer within {timeout:?} (`rewards.timeout_s`)");
        }
        value_of(answer.ok(), &self.waiting)
    }

    /// It gets no new work, because something in it may never return. Says whether this is news.
    pub fn retire(&self) -> bool {
        !self.is_retired.swap(true, Ordering::Relaxed)
    }

    pub fn takes_work(&self) -> bool {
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
        // A task must not hold up its runtime. Anybody else waits, so that no worker outlives its command.
        if let (Some((lines, writing)), Err(_)) = (self.writer.take(), tokio::runtime::Handle::try_current()) {
            drop(lines);
            let _ = writing.join();
        }
    }
}

fn value_of<T: DeserializeOwned>(answer: Option<Answer>, waiting: &Mutex<Waiting>) -> Result<T> {
    let ended = || format!("its process {}", waiting.lock().expect(UNPOISONED).ended.as_deref().unwrap_or_default());
    Ok(serde_json::from_value(answer.with_context(ended)?.map_err(|raised| anyhow!(raised))?)?)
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
        let Some(take) = waiting.lock().expect(UNPOISONED).requests.remove(&id) else {
            return Some("answered another request".into());
        };
        take(answer);
    }
    None
}
