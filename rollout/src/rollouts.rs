//! Turns prompts into trajectories, for training and for every command. A completion is an episode of one turn.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use anyhow::Result;
use stagger_common::{Config, Content, Trajectory};
use stagger_model::ModelFiles;
use stagger_task::{Chat, Rewards, Tokenizer};

use crate::engine::Engine;
use crate::episode::Episodes;
use crate::sampler::{Reply, Request, note_draws, with_last_token};
use crate::sampling::{Finish, Sampling};

/// How long an engine with nothing to do waits for an episode's next turn.
const TURN_WAIT: Duration = Duration::from_millis(2);

pub struct Rollouts<Id> {
    pub engine: Engine,
    pub chat: Arc<Chat>,
    /// As the settings have it. A request may start from this.
    pub sampling: Sampling,
    episodes: Option<Episodes>,
    groups: Vec<Group<Id>>,
}

/// One prompt's samples, while they are under way.
struct Group<Id> {
    id: Id,
    samples: usize,
    trajectories: Pin<Box<dyn Future<Output = Result<Vec<Trajectory>>>>>,
}

impl<Id> Rollouts<Id> {
    pub fn new(config: &Config, files: &ModelFiles, engine: Engine) -> Result<Self> {
        let chat = Arc::new(Chat::new(Tokenizer::new(files)?.with_variables(&config.prompts.variables)));
        let episodes = || Episodes::new(config, files, chat.clone(), &engine);
        let episodes = config.has_episodes().then(episodes).transpose()?;
        Ok(Self { sampling: Sampling::new(config, &chat), engine, chat, episodes, groups: Vec::new() })
    }

    /// Has each episode keep what these `rewards` read of its environment.
    pub fn keep_for<Of>(&self, rewards: &Rewards<Of>) {
        if let Some((episodes, names)) = self.episodes.as_ref().zip(rewards.attributes()) {
            episodes.programs().copy_attributes(names);
        }
    }

    /// Episodes write their own prompts, from a lease's `row`.
    pub fn submit(&mut self, id: Id, request: Request, row: &str) {
        let samples = request.samples;
        let trajectories: Pin<Box<dyn Future<Output = _>>> = match &self.episodes {
            Some(episodes) => Box::pin(episodes.play(&request, row)),
            None => {
                let prompt = request.prompt.len();
                let replies = self.engine.submit(request);
                Box::pin(async move { replies.await?.into_iter().map(|reply| reply.into_completion(prompt)).collect() })
            }
        };
        self.groups.push(Group { id, samples, trajectories });
    }

    /// How many more samples could start now. An episode holds no lane between its turns.
    pub fn room(&self) -> usize {
        let under_way = || self.groups.iter().map(|group| group.samples).sum();
        self.engine.limits().episodes.map_or(self.engine.free_lanes(), |most| most.saturating_sub(under_way()))
    }

    /// One step of the engine. Returns the groups that have ended.
    pub fn step(&mut self) -> Result<Vec<(Id, Vec<Trajectory>)>> {
        self.engine.step(if self.groups.is_empty() { Duration::ZERO } else { TURN_WAIT })?;
        let mut ended = Vec::new();
        // Each is looked at after every step, so none needs waking.
        for mut group in std::mem::take(&mut self.groups) {
            match group.trajectories.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(trajectories) => ended.push((group.id, trajectories?)),
                Poll::Pending => self.groups.push(group),
            }
        }
        Ok(ended)
    }
}

impl Reply {
    /// As the one trained span that follows a `prompt` of so many tokens.
    pub fn into_completion(self, prompt: usize) -> Result<Trajectory> {
        let mut content = Content { tokens: self.ids(), ..Content::default() };
        note_draws(&mut content, &self.tokens);
        let ids = prompt + self.tokens.len();
        let mut experts = with_last_token(self.experts, ids);
        content.experts = experts.split_off(experts.len() / ids * prompt).into();
        content.prompt_experts = experts.into();
        let mut completion = Trajectory::new(content)?;
        completion.truncated = self.finish == Finish::Length;
        Ok(completion)
    }
}
