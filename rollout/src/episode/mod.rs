//! Episodes of many turns. Each is a task on a thread beside the engine's, and holds a lane only while the model writes.

mod agents;
mod clock;
mod play;
mod record;

use std::sync::Arc;
use std::time::Duration;

use agents::Agents;
use anyhow::{Context, Result, anyhow, ensure};
use clock::Clock;
use play::Episode;
use record::Record;
use stagger_common::{Config, Trajectory};
use stagger_task::Chat;
use stagger_task::programs::Programs;
use tokio::runtime::Runtime;

use crate::sampler::{Request, Sampler};

/// What all of an engine's episodes share.
struct Stage {
    config: Config,
    chat: Arc<Chat>,
    /// The most tokens that the model holds.
    context: usize,
    sampler: Arc<dyn Sampler>,
    programs: Arc<Programs>,
    agents: Option<Agents>,
}

pub struct Episodes {
    stage: Arc<Stage>,
    runtime: Runtime,
}

impl Episodes {
    pub fn new(config: &Config, chat: Arc<Chat>, context: usize, sampler: Arc<dyn Sampler>) -> Result<Self> {
        ensure!(chat.tokenizer.has_chat_template(), "an episode is a conversation, and the model has no chat template");
        crate::endpoint::allow_many_connections();
        let programs = Arc::new(Programs::load(config)?);
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let listen = || runtime.block_on(async { Agents::listen(chat.clone(), config.model.clone()) });
        let agents = (!config.agent.is_empty()).then(listen).transpose()?;
        let stage = Stage { config: config.clone(), chat, context, sampler, programs, agents };
        Ok(Self { stage: Arc::new(stage), runtime })
    }

    /// Starts an episode for each sample of `request`, on a lease's `row`. Each writes its own prompt.
    pub fn play(&self, request: &Request, row: &str) -> impl Future<Output = Result<Vec<Trajectory>>> + use<> {
        let row = Arc::<str>::from(row);
        let start = |index: usize| {
            let episode = Episode {
                stage: self.stage.clone(),
                task: request.task,
                sampling: request.sampling.clone(),
                seed: request.seed.branch(index as u64),
                record: Default::default(),
                clock: Clock::new(),
            };
            self.runtime.spawn(play(Arc::new(episode), row.clone()))
        };
        let playing = Vec::from_iter((0..request.samples).map(start));
        async move {
            let mut played = Vec::new();
            for episode in playing {
                let lost = |cause| Record::default().lost(Some(format!("the episode failed: {cause}")));
                played.push(episode.await.unwrap_or_else(lost));
            }
            finish(played)
        }
    }
}

fn finish(group: Vec<Record>) -> Result<Vec<Trajectory>> {
    let gives_rewards = group.iter().any(|record| record.counts.own_reward.is_some());
    let judged = |record: Record| match record.counts.own_reward {
        _ if record.counts.is_lost => record,
        Some(reward) if reward.abs() > f64::from(f32::MAX) => {
            record.lost(Some(format!("a reward of {reward:e} is too large")))
        }
        // `--reward` would score it on another scale than the rest of its group.
        None if record.was_refused && gives_rewards => record.lost(Some(UNCAUGHT.into())),
        _ => record,
    };
    group.into_iter().map(judged).map(Record::into_trajectory).collect()
}

const UNCAUGHT: &str =
    "the agent was refused a turn at a limit and gave no reward; catch `openai.BadRequestError`, and return one";

async fn play(episode: Arc<Episode>, row: Arc<str>) -> Record {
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
    // A first prompt that is too long is so in every run, and with no error it does not stop a deterministic one.
    let repeats = config.deterministic && !record.has_turns() && record.is_cut;
    match failure {
        _ if repeats => record.lost(None),
        Some(cause) => record.lost(Some(format!("{cause:#}"))),
        None => record,
    }
}
