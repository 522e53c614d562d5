//! Episodes of many turns. Each is a task on a thread beside the engine's, and holds a lane only while the model writes.

mod agents;
mod part;
mod play;
mod record;

use std::sync::Arc;
use std::time::Duration;

use agents::Agents;
use anyhow::{Result, anyhow, ensure};
use play::Episode;
use record::Record;
use stagger_common::{Config, Image, Trajectory, image};
use stagger_model::ModelFiles;
use stagger_task::programs::{Player, Programs, Setback};
use stagger_task::{Chat, Tokenizer};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::engine::Engine;
use crate::sampler::{Request, Sampler};

/// What all of an engine's episodes share.
struct Stage {
    config: Config,
    chat: Arc<Chat>,
    /// The most tokens that the model holds.
    context: usize,
    vocabulary: usize,
    sampler: Arc<dyn Sampler>,
    programs: Arc<Programs>,
    agents: Option<Agents>,
}

pub struct Episodes {
    stage: Arc<Stage>,
    runtime: Runtime,
    /// For a taskset, which writes its own prompts.
    _tokenizer: Option<TempDir>,
}

impl Episodes {
    pub fn new(config: &Config, files: &ModelFiles, chat: Arc<Chat>, engine: &Engine) -> Result<Self> {
        ensure!(chat.tokenizer.has_chat_template(), "an episode is a conversation, and the model has no chat template");
        crate::endpoint::allow_many_connections();
        let programs = Arc::new(Programs::load(config)?);
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let listen = || runtime.block_on(async { Agents::listen(chat.clone(), config.model.clone()) });
        let agents = config.has_agent().then(listen).transpose()?;
        let tokenizer = config.env.taskset.as_ref().map(|_| tokenizer_folder(files)).transpose()?;
        tokenizer.iter().for_each(|folder| programs.set_tokenizer_folder(folder.path().into()));
        let (context, vocabulary, sampler) = (engine.context(), engine.vocabulary(), engine.sampler());
        let stage = Stage { config: config.clone(), chat, context, vocabulary, sampler, programs, agents };
        Ok(Self { stage: Arc::new(stage), runtime, _tokenizer: tokenizer })
    }

    pub fn programs(&self) -> &Programs {
        &self.stage.programs
    }

    /// Starts an episode for each sample of `request`, on a lease's `row`. Each writes its own prompt.
    pub fn play(&self, request: &Request, row: &str) -> impl Future<Output = Result<Vec<Trajectory>>> + use<> {
        let row = Arc::<str>::from(row);
        let start = |index: usize| {
            let seed = request.seed.branch(index as u64);
            let episode = Episode::new(self.stage.clone(), request.task, request.sampling.clone(), seed);
            self.runtime.spawn(play(episode, row.clone(), request.images.clone()))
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

/// As an export has it, so that transformers gives a text the ids that we do.
fn tokenizer_folder(files: &ModelFiles) -> Result<TempDir> {
    let (folder, mut files) = (tempfile::tempdir()?, files.clone());
    files.amend_file("tokenizer_config.json", Tokenizer::portable_config(&files)?)?;
    for (name, bytes) in files.0.iter().filter(|(name, _)| !name.contains('/')) {
        std::fs::write(folder.path().join(name), bytes)?;
    }
    Ok(folder)
}

/// They travel to the learner together, in one message.
fn check_images(group: &[Record]) -> Result<()> {
    const MOST_BYTES: usize = 1 << 30;
    let mut all = Vec::new();
    image::join(&mut all, group.iter().flat_map(|record| record.images.clone()));
    let bytes: usize = all.iter().map(|image| image.file.len()).sum();
    ensure!(bytes <= MOST_BYTES, "a group's episodes were shown over 1 GiB of images; make their files smaller");
    Ok(image::check_told_apart(&all)?)
}

fn finish(group: Vec<Record>) -> Result<Vec<Trajectory>> {
    let void = group.iter().find_map(|record| record.voids_group.clone());
    if let Err(cause) = check_images(&group) {
        return group.iter().map(|_| Record::default().lost(Some(cause.to_string())).into_trajectory()).collect();
    }
    let judged = |record: Record| match record.counts.own_reward {
        _ if void.is_some() => record.lost(void.clone()),
        Some(reward) if reward.abs() > f64::from(f32::MAX) => {
            record.lost(Some(format!("a reward of {reward:e} is too large")))
        }
        _ => record,
    };
    group.into_iter().map(judged).map(Record::into_trajectory).collect()
}

/// An episode that a worker's trouble has cut off is played again from its start, with the same seed. To leave it out would
/// leave its group with just the episodes that were over by then.
async fn play(mut episode: Arc<Episode>, row: Arc<str>, images: Vec<Image>) -> Record {
    let mut player = Player::new(episode.stage.programs.clone(), episode.clock.clone());
    let played = loop {
        match play_once(&episode, &mut player, &row, &images).await {
            Err(error) if matches!(error.downcast_ref(), Some(Setback::Again)) => {}
            played => break played,
        }
        episode = Episode::new(episode.stage.clone(), episode.task, episode.sampling.clone(), episode.seed);
        player = player.again(episode.clock.clone());
    };
    let mut record = std::mem::take(&mut *episode.record.lock().await);
    // A first prompt that is too long is so in every run, and with no error it does not stop a deterministic one.
    if episode.stage.config.deterministic && !record.has_turns() && record.is_cut {
        return record.lost(None);
    }
    if played.is_ok() && record.is_all_forced() {
        let cause = "the model broke the episode's grammar at every token, so there is nothing to train on; \
                     say in the prompt what form the answer takes";
        return record.lost((!episode.stage.config.deterministic).then(|| cause.into()));
    }
    let Err(error) = played else { return record };
    let cause = format!("{} failed: {error:#}", episode.stage.programs.what());
    let is_model_s_doing = record.has_turns() && !record.is_all_forced() && player.is_playing();
    match error.downcast_ref() {
        Some(Setback::Hopeless(_)) => {
            record.voids_group = Some(cause);
            record
        }
        Some(Setback::Fatal(_)) if is_model_s_doing => record.forfeit(cause),
        // It ran out of time, or its agent could not cope with an answer that was cut short.
        None if is_model_s_doing && record.is_cut => record.forfeit(cause),
        _ => record.lost(Some(cause)),
    }
}

async fn play_once(episode: &Arc<Episode>, player: &mut Player, row: &str, images: &[Image]) -> Result<()> {
    let limit = Duration::from_secs_f64(episode.stage.config.episodes.timeout_s);
    let playing = async {
        match &episode.stage.agents {
            Some(agents) => agents.play(episode, player, row).await,
            None => episode.play_with_tools(player, row, images).await,
        }
    };
    tokio::select! {
        played = playing => return played,
        () = episode.clock.run_out(limit) => {}
    }
    player.give_up().await?;
    let mut record = episode.record.lock().await;
    record.reach("episodes.timeout_s");
    record.is_cut |= record.has_turns();
    Err(anyhow!("the episode took over {limit:?} (`episodes.timeout_s`)"))
}
