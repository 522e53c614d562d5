//! The user's side of one episode.
//!
//! What a tool gets wrong is the model's to read, and comes back as text. An error from here is a [`Setback`], or means that
//! the user's code has failed and the episode is lost.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use stagger_common::config::{CALCULATOR, Tool};
use stagger_common::{Image, ToolUse, image};
use tokio::time::{sleep, timeout};

use super::{Clock, Programs, calculator, names_of};
use crate::python::{Blame, Fault, STUCK, Worker};
use crate::reward::{Row, Score};
use crate::vision::marker::EDGE;
use crate::vision::parts::Gallery;
use crate::{Tokenizer, ToolCall};

/// A worker is stuck as a whole if it gives no sign of life for this much longer than a call may take.
const GRACE: Duration = Duration::from_secs(4);
/// After so many deaths of its worker that may have been its doing, an episode's calls run with no other beside them.
const SUSPECT: u32 = 2;
const MOST_DEATHS: u32 = 4;

/// What becomes of an episode whose worker has died, or has found that its code needs the main thread.
#[derive(Debug, thiserror::Error)]
pub enum Setback {
    #[error("it must be played again")]
    Again,
    /// Its own call ended the process, and not by chance.
    #[error("{0}")]
    Fatal(String),
    /// Workers keep dying under it, and nothing says why. Longer episodes are hit more often.
    #[error("{0}, time after time")]
    Hopeless(String),
}

/// What a tool or an environment shows the model.
#[derive(Deserialize)]
pub struct ToolReply {
    /// With a marker's edge in the place of each of the `images`, which are data URLs.
    pub text: String,
    #[serde(default)]
    images: Vec<Value>,
    /// What went wrong, for the user.
    pub error: Option<String>,
}

impl ToolReply {
    /// In the form that TRL gives an exception.
    pub fn error(cause: &str) -> Self {
        Self { error: Some(cause.into()), ..Self::of_text(format!("{{'error': '{}'}}", cause.replace('\'', "\\'"))) }
    }

    fn of_text(text: String) -> Self {
        Self { text, images: Vec::new(), error: None }
    }

    /// Its text with a marker for each image, which then joins those `shown` so far.
    pub fn with_markers(&self, tokenizer: &Tokenizer, shown: &mut Vec<Image>) -> Result<String> {
        let (mut gallery, mut pieces) = (Gallery::new(tokenizer), self.text.split(EDGE));
        let mut text = pieces.next().unwrap_or_default().to_owned();
        let mut images = self.images.iter();
        for piece in pieces {
            text += &(images.next().map(|image| gallery.add(image)).transpose()?.unwrap_or_default() + piece);
        }
        image::join(shown, gallery.into_images()?);
        Ok(text)
    }
}

pub struct Player {
    programs: Arc<Programs>,
    clock: Arc<Clock>,
    /// New for each time that the episode is played.
    number: usize,
    /// An environment or an agent binds the episode to its worker. Tools alone hold one only during a call.
    worker: Option<Arc<Worker>>,
    environment: Option<usize>,
    deaths: u32,
    /// The model has had its last turn.
    is_scoring: bool,
    is_finished: bool,
}

impl Player {
    pub fn new(programs: Arc<Programs>, clock: Arc<Clock>) -> Self {
        let number = programs.episodes.fetch_add(1, Ordering::Relaxed);
        Self {
            programs,
            clock,
            number,
            worker: None,
            environment: None,
            deaths: 0,
            is_scoring: false,
            is_finished: false,
        }
    }

    /// For playing the episode again.
    pub fn again(self, clock: Arc<Clock>) -> Self {
        let mut player = Self::new(self.programs.clone(), clock);
        player.deaths = self.deaths;
        player
    }

    /// The schemas of those that the model may call, once the episode has been [reset](Self::reset).
    pub fn tools(&self) -> &[Value] {
        let found = &self.programs.found;
        self.environment.map_or(&found.tools, |index| &found.environments[index].tools)
    }

    /// Whether a failure from here on can still be the model's doing.
    pub fn is_playing(&self) -> bool {
        !self.is_scoring
    }

    /// What the environment shows first, if there is one. `row` is a lease's.
    pub async fn reset(&mut self, row: &str) -> Result<Option<ToolReply>> {
        let environments = &self.programs.config.env;
        let is_picked = environments.are_picked();
        self.environment = environments.pick(Row::parse(row)?.text("environment").as_deref())?;
        let Some(kind) = self.environment else { return Ok(None) };
        self.ask::<()>("open", json!({"kind": kind}), None).await?;
        self.ask("reset", json!({"row": row, "is_picked": is_picked}), None).await
    }

    /// `written` is its arguments' JSON. The reply has one character more than `episodes.max_tool_chars` if it was longer.
    /// A tool that does not exist has no use.
    pub async fn call(&mut self, call: &ToolCall, written: &str) -> Result<(ToolReply, Option<ToolUse>)> {
        let ToolCall { name, arguments } = call;
        if names_of(self.tools()).all(|known| known != name) {
            let known = names_of(self.tools()).collect::<Vec<_>>().join(", ");
            return Ok((ToolReply::error(&format!("there is no tool {name}; there is {known}")), None));
        }
        let reply = if name == CALCULATOR && self.programs.config.tools.0.contains(&Tool::Calculator) {
            let reply = calculator::call(arguments).map(ToolReply::of_text);
            reply.unwrap_or_else(|cause| ToolReply::error(&cause.to_string()))
        } else if self.environment.is_some() {
            self.call_python(name, written).await?
        } else {
            self.call_stateless(name, written).await?
        };
        let used = ToolUse { name: name.clone(), error: reply.error.clone() };
        Ok((reply, Some(used)))
    }

    /// With no environment, a worker's death costs only the call.
    async fn call_stateless(&mut self, name: &str, written: &str) -> Result<ToolReply> {
        self.deaths = 0;
        loop {
            let reply = self.call_python(name, written).await;
            self.worker = None;
            match reply.as_ref().map_err(|error| error.downcast_ref()) {
                Err(Some(Setback::Again)) => {}
                Err(Some(Setback::Fatal(cause))) => return Ok(ToolReply::error(cause)),
                _ => return reply,
            }
        }
    }

    async fn call_python(&mut self, name: &str, arguments: &str) -> Result<ToolReply> {
        let settings = &self.programs.config.episodes;
        let (seconds, most_chars) = (settings.tool_timeout_s, settings.max_tool_chars + 1);
        let with = json!({"name": name, "arguments": arguments, "most_chars": most_chars});
        let reply: Option<ToolReply> = self.ask("call", with, Some(seconds)).await?;
        Ok(reply.unwrap_or_else(|| {
            // Its thread, or a process that it started, may still be running.
            self.worker.iter().for_each(|worker| worker.retire());
            ToolReply::error(&format!("no answer within {seconds} s"))
        }))
    }

    /// The environment's own score, and its copy for the rewards.
    pub async fn finish(&mut self) -> Result<(Score, String)> {
        self.is_scoring = true;
        let programs = self.programs.clone();
        let (mut score, mut copy) = Default::default();
        let Some(index) = self.environment else { return Ok((score, copy)) };
        if programs.found.environments[index].has_reward {
            score = self.ask("reward", json!({}), None).await?;
        }
        if let Some(wanted) = programs.attributes.get() {
            copy = self.ask("copy", json!({"wanted": wanted}), None).await?;
        }
        self.is_finished = true;
        Ok((score, copy))
    }

    /// Runs the agent, and gives what it returns.
    pub async fn play(&mut self, row: &str, base_url: &str, api_key: &str) -> Result<Score> {
        let tokenizer = self.programs.tokenizer_folder.get().cloned();
        self.ask("play", json!({"row": row, "base_url": base_url, "api_key": api_key, "tokenizer": tokenizer}), None)
            .await
    }

    /// For an episode that ran out of time. If its whole worker is stuck, that may be another's doing.
    pub async fn give_up(&mut self) -> Result<(), Setback> {
        let Some(worker) = self.worker.clone() else { return Ok(()) };
        worker.retire();
        if matches!(timeout(GRACE, worker.ask::<()>("ping", json!({}))).await, Ok(Ok(()))) {
            return Ok(());
        }
        worker.end(STUCK);
        Err(self.after_death(STUCK, Blame::Unclear))
    }

    /// Has the worker run some of the user's code. The worker itself stops a call that takes over `limit_s`.
    async fn ask<T: DeserializeOwned>(&mut self, kind: &str, with: Value, limit_s: Option<f64>) -> Result<T> {
        let clock = self.clock.clone();
        let pause = clock.pause();
        let worker = match &self.worker {
            Some(worker) => worker.clone(),
            None => self.worker.insert(self.programs.worker(self.number).await?).clone(),
        };
        let config = &self.programs.config;
        // An agent's one call is its whole episode, which is too long to hold up the others for.
        let is_alone = self.deaths >= SUSPECT && !config.has_agent();
        let needs_main = self.programs.needs_main.lock().await.clone();
        let terms = json!({"episode": self.number, "is_alone": is_alone, "limit_s": limit_s, "needs_main": needs_main});
        let (turn, answer) = worker.ask_in_turn(kind, with, terms);
        let answer = async {
            let _ = turn.await;
            pause.finish();
            answer.await
        };
        let patience = Duration::from_secs_f64(limit_s.unwrap_or(config.episodes.timeout_s)) + GRACE;
        let answer = tokio::select! {
            answer = answer => answer,
            never = end_when_stuck(&worker, patience) => match never {},
        };
        match answer.as_ref().map_err(|error| error.downcast_ref()) {
            Err(Some(Fault::Misplaced(owner))) => self.programs.needs_main.lock().await.insert(owner.clone()),
            Err(Some(Fault::Ended { how, blame })) => return Err(self.after_death(how, *blame).into()),
            _ => return answer,
        };
        Err(Setback::Again.into())
    }

    /// A process may be killed from outside, so one death proves nothing. It cannot hang from outside.
    fn after_death(&mut self, how: &str, blame: Blame) -> Setback {
        if blame == Blame::Others {
            return Setback::Again;
        }
        self.deaths += if how == STUCK { SUSPECT } else { 1 };
        match format!("its process {how}") {
            cause if blame == Blame::Own && self.deaths >= SUSPECT => Setback::Fatal(cause),
            cause if self.deaths >= MOST_DEATHS => Setback::Hopeless(cause),
            _ => Setback::Again,
        }
    }
}

/// A call that holds the interpreter's lock, or that will not be interrupted, keeps a worker from timing any.
async fn end_when_stuck(worker: &Worker, patience: Duration) -> std::convert::Infallible {
    loop {
        sleep(Duration::from_secs(1)).await;
        if timeout(patience, worker.ask::<()>("ping", json!({}))).await.is_err() {
            worker.end(STUCK);
        }
    }
}

impl Drop for Player {
    fn drop(&mut self) {
        if let Some(worker) = &self.worker {
            let with = json!({"is_finished": self.is_finished});
            drop(worker.ask_in_turn::<()>("close", with, json!({"episode": self.number})));
        }
    }
}
