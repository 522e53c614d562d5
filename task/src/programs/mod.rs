//! The user's side of an episode: tools, an environment or an agent.
//!
//! What a tool gets wrong is the model's to read, and comes back as text. An error from here means that the episode
//! is lost, as when its worker has died.

mod calculator;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use stagger_common::Config;
use stagger_common::config::{CALCULATOR, Tool};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::ToolCall;
use crate::python::{EPISODES, START_UP, Worker, source_of};

/// A worker that does not answer a ping within this time is stuck as a whole.
const PING: Duration = Duration::from_secs(5);

pub struct Programs {
    config: Config,
    /// The first request to each worker.
    items: Vec<Value>,
    /// Each is started when it is first needed, and again when it has died or been retired.
    workers: Vec<Mutex<Option<Arc<Worker>>>>,
    episodes: AtomicUsize,
    pub found: Found,
}

/// What the user's files hold.
#[derive(Default, Deserialize)]
pub struct Found {
    /// The schema of each.
    pub tools: Vec<Value>,
    /// The environment has `get_reward`.
    pub has_reward: bool,
    /// For each of the config's Python items, its file and the neighbours that it imported.
    pub files: Vec<Vec<PathBuf>>,
}

#[derive(Deserialize)]
pub struct ToolReply {
    pub text: String,
    pub failed: bool,
}

impl ToolReply {
    /// In the form that TRL gives an exception.
    pub fn error(cause: &str) -> Self {
        Self { text: format!("{{'error': '{}'}}", cause.replace('\'', "\\'")), failed: true }
    }
}

/// How an environment stood at the end of an episode.
#[derive(Deserialize)]
pub struct Ending {
    pub reward: Option<f64>,
    /// As a JSON object.
    pub attributes: String,
}

impl Programs {
    /// Fails if a file cannot be loaded, or a tool cannot be described.
    pub fn load(config: &Config) -> Result<Self> {
        let mut items = Vec::new();
        for (key, item) in config.programs() {
            items.push(json!({"key": key, "path": item.file, "name": item.name, "source": source_of(&item.file)?}));
        }
        let workers = (0..config.episodes.python_workers).map(|_| Mutex::default()).collect();
        let mut programs =
            Self { config: config.clone(), items, workers, episodes: AtomicUsize::new(0), found: Found::default() };
        if !programs.items.is_empty() {
            let inspect = async {
                let found = programs.worker(0).await?.ask("inspect", json!({}));
                timeout(START_UP, found).await.context("the environment was not made in time")?
            };
            let found = tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(inspect);
            programs.found = found.with_context(|| format!("cannot load {}", programs.what()))?;
        }
        programs.found.tools.extend(config.tools.0.contains(&Tool::Calculator).then(calculator::schema));
        let mut names = BTreeSet::new();
        for name in programs.tool_names() {
            ensure!(names.insert(name), "two tools are called `{name}`; rename one");
        }
        Ok(programs)
    }

    /// For a message.
    pub fn what(&self) -> &'static str {
        match &self.config {
            config if !config.agent.is_empty() => "the agent",
            config if !config.env.is_empty() => "the environment",
            _ => "the tools",
        }
    }

    fn tool_names(&self) -> impl Iterator<Item = &str> {
        self.found.tools.iter().filter_map(|tool| tool["function"]["name"].as_str())
    }

    async fn worker(&self, episode: usize) -> Result<Arc<Worker>> {
        let mut slot = self.workers[episode % self.workers.len()].lock().await;
        if let Some(worker) = slot.as_ref().filter(|worker| worker.takes_work()) {
            return Ok(worker.clone());
        }
        let worker = Worker::start(&self.config.rewards.python, &EPISODES)?;
        let loaded = timeout(START_UP, worker.ask::<()>("load", json!({"items": self.items}))).await;
        loaded.with_context(|| format!("its imports took over {START_UP:?}"))??;
        Ok(slot.insert(Arc::new(worker)).clone())
    }

    /// Waits for a worker, if the episode needs one.
    pub async fn join(self: &Arc<Self>) -> Result<Player> {
        let episode = self.episodes.fetch_add(1, Ordering::Relaxed);
        let worker = if self.items.is_empty() { None } else { Some(self.worker(episode).await?) };
        Ok(Player { programs: self.clone(), episode, worker })
    }
}

/// The user's side of one episode.
pub struct Player {
    programs: Arc<Programs>,
    episode: usize,
    worker: Option<Arc<Worker>>,
}

impl Player {
    fn worker(&self) -> &Worker {
        self.worker.as_ref().expect("Python code has a worker")
    }

    fn has_environment(&self) -> bool {
        !self.programs.config.env.is_empty()
    }

    /// What the environment shows first, if there is one. `row` is a lease's.
    pub async fn reset(&self, row: &str) -> Result<Option<String>> {
        if !self.has_environment() {
            return Ok(None);
        }
        self.worker().ask("reset", json!({"episode": self.episode, "row": row})).await
    }

    /// The reply has one character more than `episodes.max_tool_chars` if it was longer.
    pub async fn call(&mut self, ToolCall { name, arguments }: &ToolCall) -> Result<ToolReply> {
        let programs = self.programs.clone();
        let settings = &programs.config.episodes;
        if programs.tool_names().all(|known| known != name) {
            let known = programs.tool_names().collect::<Vec<_>>().join(", ");
            return Ok(ToolReply::error(&format!("there is no tool {name}; there is {known}")));
        } else if name == CALCULATOR && programs.config.tools.0.contains(&Tool::Calculator) {
            let reply = calculator::call(arguments).map(|text| ToolReply { text, failed: false });
            return Ok(reply.unwrap_or_else(|cause| ToolReply::error(&cause.to_string())));
        }
        // Only an environment binds an episode to its worker.
        if !self.has_environment() {
            self.worker = Some(programs.worker(self.episode).await?);
        }
        let most_chars = settings.max_tool_chars + 1;
        let request = json!({"episode": self.episode, "name": name, "arguments": arguments, "most_chars": most_chars});
        match timeout(Duration::from_secs_f64(settings.tool_timeout_s), self.worker().ask("call", request)).await {
            Ok(reply) => reply,
            Err(_) => self.after_timeout().await,
        }
    }

    /// A call may have timed out only because another has stalled the whole process. The first to time out is taken to
    /// be that one. The rest say nothing about their tools, and so must not be shown to the model.
    async fn after_timeout(&self) -> Result<ToolReply> {
        let (worker, seconds) = (self.worker(), self.programs.config.episodes.tool_timeout_s);
        let is_first = worker.retire();
        if !matches!(timeout(PING, worker.ask::<()>("ping", json!({}))).await, Ok(Ok(()))) {
            worker.end();
            if !is_first {
                bail!("a call held up its whole process for over {seconds} s (`episodes.tool_timeout_s`)");
            }
        }
        Ok(ToolReply::error(&format!("no answer within {seconds} s")))
    }

    pub async fn finish(&self) -> Result<Option<Ending>> {
        if !self.has_environment() {
            return Ok(None);
        }
        let with_attributes = self.programs.config.reward.functions().next().is_some();
        self.worker().ask("finish", json!({"episode": self.episode, "with_attributes": with_attributes})).await
    }

    /// Runs the agent, and gives what it returns. The outer error is its worker's, and the inner one what it raised.
    pub async fn play(&self, row: &str, base_url: &str, api_key: &str) -> Result<Result<Option<f64>>> {
        match self.worker().ask("play", json!({"row": row, "base_url": base_url, "api_key": api_key})).await {
            Err(cause) if self.worker().has_ended() => Err(cause),
            returned => Ok(returned),
        }
    }

    /// For an episode that ran out of time, and whose code may still be running.
    pub fn give_up(&self) {
        if let Some(worker) = &self.worker {
            worker.retire();
        }
    }
}

impl Drop for Player {
    fn drop(&mut self) {
        if self.has_environment() {
            drop(self.worker().ask::<()>("abandon", json!({"episode": self.episode})));
        }
    }
}
