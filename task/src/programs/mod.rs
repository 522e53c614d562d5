//! The user's side of episodes: tools, environments or an agent, and the worker processes that run them.

mod calculator;
mod clock;
mod player;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock, Weak};

use anyhow::{Context, Result, ensure};
pub use clock::Clock;
pub use player::{Player, Setback, ToolReply};
use serde::Deserialize;
use serde_json::{Value, json};
use stagger_common::Config;
use stagger_common::config::Tool;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::python::{EPISODES, START_UP, Worker, source_of};

pub struct Programs {
    config: Config,
    /// The first request to each worker.
    items: Vec<Value>,
    seats: Vec<Mutex<Seat>>,
    episodes: AtomicUsize,
    /// The names by which rewards may read an environment. Without them, none is copied.
    attributes: OnceLock<Vec<String>>,
    /// Where a taskset finds the model's tokenizer.
    tokenizer_folder: OnceLock<PathBuf>,
    /// The tools, environments or agent that a worker has found to need its main thread.
    needs_main: Mutex<BTreeSet<String>>,
    pub found: Found,
}

/// The place of one of `episodes.python_workers`.
#[derive(Default)]
struct Seat {
    /// It is started when it is first needed.
    worker: Option<Arc<Worker>>,
    /// The retired one before it, which lives for as long as an episode uses it.
    former: Weak<Worker>,
}

/// What the user's files hold.
#[derive(Default, Deserialize)]
pub struct Found {
    /// The schema of each that belongs to no environment.
    pub tools: Vec<Value>,
    pub environments: Vec<FoundEnvironment>,
    /// For each of the config's Python items, its file and the neighbours that it imported.
    pub files: Vec<Vec<PathBuf>>,
}

#[derive(Deserialize)]
pub struct FoundEnvironment {
    /// All that its episodes may call.
    tools: Vec<Value>,
    /// It has `get_reward`.
    pub has_reward: bool,
}

impl Programs {
    /// Fails if a file cannot be loaded, or a tool cannot be described.
    pub fn load(config: &Config) -> Result<Self> {
        let mut items = Vec::new();
        for (key, item) in config.programs() {
            items.push(json!({"key": key, "path": item.file, "name": item.name, "source": source_of(&item.file)?}));
        }
        if let Some(id) = &config.env.taskset {
            let Config { model, max_turns, prompts, episodes, .. } = config;
            let run = json!({"model": model, "max_turns": max_turns, "variables": prompts.variables.0});
            items.push(json!({"key": "taskset", "id": id, "settings": episodes.verifiers.0, "run": run}));
        }
        let mut programs = Self {
            config: config.clone(),
            items,
            seats: (0..config.episodes.python_workers).map(|_| Mutex::default()).collect(),
            episodes: AtomicUsize::new(0),
            attributes: OnceLock::new(),
            tokenizer_folder: OnceLock::new(),
            needs_main: Mutex::default(),
            found: Found::default(),
        };
        if !programs.items.is_empty() {
            let inspect = async {
                let found = programs.worker(0).await?.ask("inspect", json!({}));
                timeout(START_UP, found).await.context("the environment was not made in time")?
            };
            let found = tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(inspect);
            programs.found = found.with_context(|| format!("cannot load {}", programs.what()))?;
        }
        let Found { tools, environments, .. } = &mut programs.found;
        for tools in environments.iter_mut().map(|own| &mut own.tools).chain([tools]) {
            tools.extend(config.tools.0.contains(&Tool::Calculator).then(calculator::schema));
            let mut names = BTreeSet::new();
            for name in names_of(tools) {
                ensure!(names.insert(name), "two tools are called `{name}`; rename one");
            }
        }
        Ok(programs)
    }

    /// For a message.
    pub fn what(&self) -> &'static str {
        match &self.config {
            config if !config.agent.is_empty() => "the agent",
            config if config.env.taskset.is_some() => "the taskset",
            config if !config.env.is_empty() => "the environment",
            _ => "the tools",
        }
    }

    /// From now on, each episode ends with a copy of its environment, for rewards that use these `names`.
    pub fn copy_attributes(&self, names: &[String]) {
        self.attributes.get_or_init(|| names.to_vec());
    }

    pub fn set_tokenizer_folder(&self, folder: PathBuf) {
        self.tokenizer_folder.get_or_init(|| folder);
    }

    /// The taskset's own rows, each as the text of a JSON object. It may take its time, since it may download them.
    pub fn tasks(&self) -> Result<Vec<String>> {
        let asked = async { self.worker(0).await?.ask("tasks", json!({})).await };
        let tasks = tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(asked);
        tasks.context("cannot read the taskset's rows")
    }

    /// A retired worker is replaced only once the one before it has gone, so that they cannot pile up.
    async fn worker(&self, episode: usize) -> Result<Arc<Worker>> {
        let mut seat = self.seats[episode % self.seats.len()].lock().await;
        if let Some(worker) = seat.worker.clone().filter(|worker| !worker.has_ended()) {
            if worker.takes_work() || seat.former.strong_count() > 0 {
                return Ok(worker);
            }
            seat.former = Arc::downgrade(&worker);
        }
        seat.worker = None;
        let worker = Worker::start(&self.config.rewards.python, &EPISODES)?;
        let loaded = timeout(START_UP, worker.ask::<()>("load", json!({"items": self.items}))).await;
        loaded.with_context(|| format!("its imports took over {START_UP:?}"))??;
        Ok(seat.worker.insert(Arc::new(worker)).clone())
    }
}

fn names_of(tools: &[Value]) -> impl Iterator<Item = &str> {
    tools.iter().filter_map(|tool| tool["function"]["name"].as_str())
}
