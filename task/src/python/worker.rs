//! The client of one Python process, which may have many requests at once.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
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

/// Why a request has no value.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    /// By the user's code. The worker lives on.
    #[error("{0}")]
    Raised(String),
    #[error("the {0} needs the main thread")]
    Misplaced(String),
    #[error("its process {how}")]
    Ended { how: String, blame: Blame },
}

/// Whose code was running when a process ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blame {
    Own,
    Others,
    /// This request's among others, or nobody's.
    Unclear,
}

/// How a process ends that has hung as a whole.
pub const STUCK: &str = "gave no answer in time, and was ended";

type Answer = Result<Value, Fault>;

/// All but the last have the number of their request.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply {
    Begun(u64),
    Value(u64, Value),
    Error(u64, String),
    Misplaced(u64, String),
    /// It will not give up the main thread, so the process ends.
    Stuck(u64),
    Ended(String),
}

struct Asked {
    take: Box<dyn FnOnce(Answer) + Send>,
    /// Dropped once the request has had its turn.
    in_queue: Option<oneshot::Sender<()>>,
    /// Its code may be why the process ends.
    is_suspect: bool,
}

#[derive(Default)]
struct Waiting {
    requests: HashMap<u64, Asked>,
    /// What any request gets once the process has ended.
    ended: Option<Fault>,
}

impl Waiting {
    fn end(&mut self, how: &str) {
        let running = self.requests.values().filter(|asked| asked.is_suspect).count();
        let fault = |was_running: bool| {
            let blame = match (was_running, running) {
                (true, 1) => Blame::Own,
                (false, 1..) => Blame::Others,
                _ => Blame::Unclear,
            };
            Fault::Ended { how: how.into(), blame }
        };
        self.ended.get_or_insert(fault(false));
        self.requests.drain().for_each(|(_, asked)| (asked.take)(Err(fault(asked.is_suspect))));
    }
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
            shared.lock().expect(UNPOISONED).end(&how);
        });
        let writer = Some((lines, writing));
        Ok(Self { socket, writer, requests: AtomicU64::new(1), waiting, is_retired: AtomicBool::new(false) })
    }

    /// What it returns is ready when the request has had its turn, or its answer.
    fn send(&self, mut request: Value, take: impl FnOnce(Answer) + Send + 'static) -> oneshot::Receiver<()> {
        let id = self.requests.fetch_add(1, Ordering::Relaxed);
        request["id"] = id.into();
        let (in_queue, turn) = oneshot::channel();
        let mut waiting = self.waiting.lock().expect(UNPOISONED);
        if let Some(ended) = &waiting.ended {
            take(Err(ended.clone()));
        } else if let Some((lines, _)) = &self.writer {
            waiting.requests.insert(id, Asked { take: Box::new(take), in_queue: Some(in_queue), is_suspect: false });
            let _ = lines.send(format!("{request}\n"));
        }
        turn
    }

    /// The request goes out at once, whether or not anybody waits for the answer. The error may be a [`Fault`].
    pub fn ask<T: DeserializeOwned>(&self, kind: &str, with: Value) -> impl Future<Output = Result<T>> + use<T> {
        self.ask_in_turn(kind, with, json!({})).1
    }

    /// Also gives what is ready when the user's code starts, which runs under these `terms`.
    pub fn ask_in_turn<T: DeserializeOwned>(
        &self,
        kind: &str,
        with: Value,
        terms: Value,
    ) -> (oneshot::Receiver<()>, impl Future<Output = Result<T>> + use<T>) {
        let (sender, answer) = oneshot::channel();
        let turn = self.send(json!({"kind": kind, "with": with, "terms": terms}), |answer| drop(sender.send(answer)));
        (turn, async move { Ok(serde_json::from_value(answer.await??)?) })
    }

    /// Waits on this thread. A worker that gives no answer in time is retired.
    pub fn ask_within<T: DeserializeOwned>(&self, request: Value, timeout: Duration) -> Result<T> {
        let (sender, answer) = mpsc::channel();
        self.send(request, move |answer| drop(sender.send(answer)));
        let Ok(answer) = answer.recv_timeout(timeout) else {
            self.retire();
            anyhow::bail!("no answer within {timeout:?} (`rewards.timeout_s`)");
        };
        Ok(serde_json::from_value(answer?)?)
    }

    /// It should get no new work, because something in it may never return.
    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
    }

    pub fn takes_work(&self) -> bool {
        !self.is_retired.load(Ordering::Relaxed) && !self.has_ended()
    }

    pub fn has_ended(&self) -> bool {
        self.waiting.lock().expect(UNPOISONED).ended.is_some()
    }

    /// Every request is told `how`.
    pub fn end(&self, how: &str) {
        self.waiting.lock().expect(UNPOISONED).end(how);
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.end("was ended");
        // A task must not hold up its runtime. Anybody else waits, so that no worker outlives its command.
        if let (Some((lines, writing)), Err(_)) = (self.writer.take(), tokio::runtime::Handle::try_current()) {
            drop(lines);
            let _ = writing.join();
        }
    }
}

const UNPOISONED: &str = "nothing panics under this lock";

/// Hands out replies until the process ends, and returns how it did, if that is known.
fn deliver(replies: UnixStream, waiting: &Mutex<Waiting>) -> Option<String> {
    for line in BufReader::new(replies).lines() {
        let reply = serde_json::from_str(&line.ok()?).ok()?;
        let requests = &mut waiting.lock().expect(UNPOISONED).requests;
        let (id, answer) = match reply {
            Reply::Begun(id) => {
                let asked = requests.get_mut(&id)?;
                asked.in_queue = None;
                asked.is_suspect = true;
                continue;
            }
            Reply::Value(id, value) => (id, Ok(value)),
            Reply::Error(id, raised) => (id, Err(Fault::Raised(raised))),
            Reply::Misplaced(id, owner) => (id, Err(Fault::Misplaced(owner))),
            Reply::Stuck(id) => {
                let others = requests.iter_mut().filter(|(other, _)| **other != id);
                others.for_each(|(_, asked)| asked.is_suspect = false);
                return Some(STUCK.into());
            }
            Reply::Ended(how) => return Some(how),
        };
        let Some(asked) = requests.remove(&id) else {
            return Some("answered another request".into());
        };
        (asked.take)(answer);
    }
    None
}
