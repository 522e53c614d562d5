//! Episodes of many turns. Each is a task on a thread beside the engine's, and holds a lane only while the model writes.

mod agents;
mod clock;
mod play;
mod record;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use agents::Agents;
use anyhow::{Context, Result, anyhow, ensure};
use clock::Clock;
use play::Episode;
use record::Record;
use stagger_common::{Config, Task, Trajectory};
use stagger_task::programs::Programs;
use stagger_task::{Chat, Tokenizer};
use tokio::runtime::Runtime;

use crate::sampler::Sampler;
use crate::{Engine, Request};

/// What all of an engine's episodes share.
struct Stage {
    config: Config,
    chat: Arc<Chat>,
    /// The most tokens that the model holds.
    context: usize,
    sampler: Sampler,
    programs: Arc<Programs>,
    agents: Option<Agents>,
}

/// Plays groups of episodes on an engine, whose owner must keep calling `take_turns` and `step`.
pub struct Episodes<Id> {
    stage: Arc<Stage>,
    runtime: Runtime,
    in_flight: usize,
    ended: (mpsc::Sender<Ended<Id>>, mpsc::Receiver<Ended<Id>>),
}

type Ended<Id> = (Id, Vec<Trajectory>);

impl<Id: Send + 'static> Episodes<Id> {
    pub fn new(config: &Config, tokenizer: Tokenizer, context: usize, engine: &Engine<Id>) -> Result<Self> {
        ensure!(tokenizer.has_chat_template(), "an episode is a conversation, and the model has no chat template");
        crate::endpoint::allow_many_connections();
        let (programs, chat) = (Arc::new(Programs::load(config)?), Arc::new(Chat::new(tokenizer)));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let listen = || runtime.block_on(async { Agents::listen(chat.clone(), config.model.clone()) });
        let agents = (!config.agent.is_empty()).then(listen).transpose()?;
        let stage = Stage { config: config.clone(), chat, context, sampler: engine.sampler(), programs, agents };
        Ok(Self { stage: Arc::new(stage), runtime, in_flight: 0, ended: mpsc::channel() })
    }

    /// Starts an episode for each sample of `request`, on a lease's `row`. Each writes its own prompt.
    pub fn submit(&mut self, id: Id, request: &Request, row: &str, task: Option<Task>) {
        let (&Request { samples, temperature, stream, .. }, row) = (request, Arc::<str>::from(row));
        let start = |index: usize| {
            let (stage, stream) = (self.stage.clone(), stream.branch(index as u64));
            let episode = Episode { stage, task, temperature, stream, record: Default::default(), clock: Clock::new() };
            self.runtime.spawn(play(Arc::new(episode), row.clone()))
        };
        let (playing, ended): (Vec<_>, _) = ((0..samples).map(start).collect(), self.ended.0.clone());
        self.runtime.spawn(async move {
            let mut played = Vec::new();
            for episode in playing {
                let lost = |cause| (Record::default(), Some(format!("the episode failed: {cause}")));
                played.push(episode.await.unwrap_or_else(lost));
            }
            ended.send((id, finish(played))).is_ok()
        });
        self.in_flight += samples;
    }

    /// The episodes of the groups that have not been collected.
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn collect(&mut self) -> Vec<Ended<Id>> {
        let ended: Vec<_> = self.ended.1.try_iter().collect();
        self.in_flight -= ended.iter().map(|(_, group)| group.len()).sum::<usize>();
        ended
    }
}

/// Each record comes with the cause of its failure, if it has one.
fn finish(group: Vec<(Record, Option<String>)>) -> Vec<Trajectory> {
    let gives_rewards = group.iter().any(|(record, _)| record.counts.own_reward.is_some());
    let finish = |(record, failure): (Record, Option<String>)| {
        let fault = match record.counts.own_reward {
            Some(reward) if reward.abs() > f64::from(f32::MAX) => Some(format!("a reward of {reward:e} is too large")),
            // `--reward` would score it on another scale than the rest of its group.
            None if record.was_refused && gives_rewards => Some(UNCAUGHT.to_owned()),
            _ => None,
        };
        record.finish(failure.or(fault))
    };
    group.into_iter().map(finish).collect()
}

const UNCAUGHT: &str =
    "the agent was refused a turn at a limit and gave no reward; catch `openai.BadRequestError`, and return one";

async fn play(episode: Arc<Episode>, row: Arc<str>) -> (Record, Option<String>) {
    let Stage { config, programs, agents, .. } = &*episode.stage;
    let limit = Duration::from_secs_f64(config.episodes.timeout_s);
    let mut is_late = false;
    let played = async {
        // A worker's start is no episode's time.
        let pause = episode.clock.pause();
        let mut player = programs.join().await?;
        pause.finish();
        let playing = async {
            match agents {
                Some(agents) => agents.play(&episode, &player, &row).await,
                None => episode.play_with_tools(&mut player, &row).await,
            }
        };
        tokio::select! {
            played = playing => return played,
            () = episode.clock.run_out(limit) => is_late = true,
        }
        player.give_up();
        Err(anyhow!("the episode took over {limit:?} (`episodes.timeout_s`)"))
    };
    let failure = played.await.with_context(|| format!("{} failed", programs.what())).err();
    let mut record = std::mem::take(&mut *episode.record.lock().await);
    if is_late {
        record.reach("episodes.timeout_s");
    }
    let cause = failure.map(|cause| format!("{cause:#}"));
    // A first prompt that is too long is so in every run, and with no error it does not stop a deterministic one.
    let repeats = config.deterministic && !record.has_turns() && record.is_cut;
    (record, if repeats { Some(String::new()) } else { cause })
}
