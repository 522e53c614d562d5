//! Messages to protobuf's form and back, with the checks on what arrives.

use std::ops::Range;

use prost::Message;
use stagger_proto::wire;

use crate::image::{self, Image, Placed, is_image};
use crate::messages::{Invalid, require};
use crate::trajectory::MAX_ERROR_BYTES;
use crate::{Batch, Config, Content, Group, Lease, Slot, Status, Task, Trajectory, TrajectoryGroup, Version};

/// Turns wire messages into checked ones, for one run and one model.
#[derive(Clone)]
pub struct Checker {
    pub config: Config,
    pub vocabulary: u32,
}

impl Checker {
    pub fn lease(&self, lease: wire::Lease) -> Result<Lease, Invalid> {
        if !self.config.has_own_prompts() {
            self.tokens("prompt", &lease.prompt, &lease.images, self.config.prompts.max_tokens)?;
        }
        let wire::Lease { task, prompt, images, answer, row, version, pinned } = lease;
        Ok(Lease { task: required(task)?, prompt, images, answer, row, version: Version(version), pinned })
    }

    pub fn group(&self, group: wire::Group) -> Result<Group, Invalid> {
        let task = required(group.task)?;
        let given = group.samples.len();
        let expected = task.samples(&self.config);
        require!(given == expected, "a group has {given} samples, and must have {expected}");
        let mut samples: Vec<Trajectory> =
            group.samples.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?;
        samples.iter_mut().for_each(|sample| sample.images.clone_from(&group.images));
        samples.iter().try_for_each(|sample| self.sample(sample))?;
        Ok(Group { task, samples })
    }

    /// What must hold of a sample of this run, besides what holds of any trajectory.
    fn sample(&self, sample: &Trajectory) -> Result<(), Invalid> {
        let config = &self.config;
        let is_episode = sample.episode.is_some();
        require!(is_episode == config.has_episodes(), "a sample is not of this run's kind");
        require!(sample.reward.is_none_or(f64::is_finite), "a reward is not finite");
        let terms = config.reward.terms.len();
        require!(
            sample.scores.len() <= terms && sample.scores.iter().flatten().all(|score| score.is_finite()),
            "a sample has an infinite score, or more than {terms}"
        );
        let error_bytes = sample.error.as_ref().map_or(0, String::len);
        require!(error_bytes <= MAX_ERROR_BYTES, "an error is longer than {MAX_ERROR_BYTES} bytes");
        // An episode may fail before the model's first turn.
        if is_episode && sample.reward.is_none() && sample.tokens.is_empty() {
            return Ok(());
        }
        let prompts = if is_episode { config.max_turns * config.prompts.max_tokens } else { 0 };
        self.tokens("completion", &sample.tokens, &sample.images, prompts + config.longest_sample())?;
        require!(
            sample.observed.iter().all(|span| (is_episode || span.start > 0) && span.end < sample.tokens.len()),
            "each observed span must lie between trained tokens, in order"
        );
        require!(!sample.logprobs.is_empty(), "{} tokens come with 0 log-probabilities", sample.trained_len());
        require!(
            if is_episode { sample.openings().all(|opening| !opening.is_empty()) } else { sample.restarts.is_empty() },
            "each part of an episode must start with its prompt, and no other sample has parts"
        );
        Ok(())
    }

    pub fn status(&self, status: wire::Status) -> Result<Status, Invalid> {
        let effort = status.effort.unwrap_or_default();
        for seconds in [effort.decode_s, effort.prefill_s, effort.swap_s, effort.least_decode_s] {
            require!((0.0..1e9).contains(&seconds), "a duration of {seconds} s is not between 0 and 1e9");
        }
        Ok(Status {
            rank: status.rank,
            version: status.version.map(Version),
            credit: status.credit,
            idle_credit: status.idle_credit,
            held: status.held.into_iter().map(Task::from).collect(),
            progress: status.progress,
            effort,
        })
    }

    fn tokens(&self, what: &str, tokens: &[u32], images: &[Image], limit: usize) -> Result<(), Invalid> {
        require!(
            (1..=limit).contains(&tokens.len()),
            "a {what} has {} tokens, and must have 1 to {limit}",
            tokens.len()
        );
        let largest = tokens.iter().copied().filter(|id| !is_image(*id)).max().unwrap_or(0);
        require!(largest < self.vocabulary, "a {what} has token id {largest}; the model has {} ids", self.vocabulary);
        Placed::all(tokens, images).map(drop)
    }
}

fn required(task: Option<wire::Task>) -> Result<Task, Invalid> {
    task.map(Task::from).ok_or_else(|| Invalid("the task is missing".into()))
}

impl From<wire::Task> for Task {
    fn from(task: wire::Task) -> Self {
        match task.evaluates {
            Some(version) => Task::Eval { version: Version(version), index: task.slot },
            None => Task::Train { slot: Slot(task.slot), attempt: task.attempt },
        }
    }
}

impl From<Task> for wire::Task {
    fn from(task: Task) -> Self {
        match task {
            Task::Eval { version, index } => Self { slot: index, attempt: 0, evaluates: Some(version.0) },
            Task::Train { slot, attempt } => Self { slot: slot.0, attempt, evaluates: None },
        }
    }
}

impl From<Lease> for wire::Lease {
    fn from(Lease { task, prompt, images, answer, row, version, pinned }: Lease) -> Self {
        Self { task: Some(task.into()), prompt, images, answer, row, version: version.0, pinned }
    }
}

impl From<Group> for wire::Group {
    fn from(group: Group) -> Self {
        let mut images = Vec::new();
        image::join(&mut images, group.samples.iter().flat_map(|sample| sample.images.clone()));
        Self { task: Some(group.task.into()), samples: group.samples.iter().map(Into::into).collect(), images }
    }
}

impl From<Status> for wire::Status {
    fn from(status: Status) -> Self {
        Self {
            rank: status.rank,
            version: status.version.map(|version| version.0),
            credit: status.credit,
            idle_credit: status.idle_credit,
            held: status.held.into_iter().map(Into::into).collect(),
            progress: status.progress,
            effort: Some(status.effort),
        }
    }
}

impl From<&Trajectory> for wire::Sample {
    fn from(sample: &Trajectory) -> Self {
        let span = |span: &Range<usize>| wire::TokenSpan { start: span.start as u32, end: span.end as u32 };
        Self {
            tokens: sample.tokens.clone(),
            observed: sample.observed.iter().map(span).collect(),
            restarts: sample.restarts.iter().map(|at| *at as u32).collect(),
            logprobs: sample.logprobs.clone(),
            versions: sample.versions.clone(),
            entropy: sample.entropy,
            experts: sample.experts.clone(),
            prompt_experts: sample.prompt_experts.clone(),
            truncated: sample.truncated,
            reward: sample.reward,
            scores: sample.scores.iter().map(|score| score.unwrap_or(f64::NAN)).collect(),
            logged: sample.logged.clone(),
            error: sample.error.clone(),
            episode: sample.episode.clone(),
        }
    }
}

impl TryFrom<wire::Sample> for Trajectory {
    type Error = Invalid;

    fn try_from(sample: wire::Sample) -> Result<Self, Invalid> {
        let wire::Sample { tokens, logprobs, versions, entropy, experts, prompt_experts, .. } = sample;
        let observed = sample.observed.iter().map(|span| span.start as usize..span.end as usize).collect();
        let restarts = sample.restarts.iter().map(|at| *at as usize).collect();
        let mut own =
            Self::new(Content { tokens, observed, restarts, logprobs, versions, entropy, experts, prompt_experts })?;
        own.truncated = sample.truncated;
        own.reward = sample.reward;
        own.scores = sample.scores.into_iter().map(|score| Some(score).filter(|score| !score.is_nan())).collect();
        own.logged = sample.logged;
        own.error = sample.error;
        own.episode = sample.episode;
        Ok(own)
    }
}

impl Batch {
    pub fn encode(&self) -> Vec<u8> {
        let entry = |TrajectoryGroup { prompt, samples, masked, images }: &TrajectoryGroup| wire::batch::Entry {
            prompt: prompt.clone(),
            samples: samples.iter().map(Into::into).collect(),
            masked: *masked,
            images: images.clone(),
        };
        let all = [&self.groups, &self.supervised, &self.evaluation];
        let [groups, supervised, evaluation] = all.map(|groups| groups.iter().map(entry).collect());
        wire::Batch { groups, supervised, evaluation }.encode_to_vec()
    }

    pub fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        let group = |wire::batch::Entry { prompt, samples, masked, images }| {
            let samples = samples.into_iter().map(TryInto::try_into).collect::<Result<_, Invalid>>()?;
            anyhow::Ok(TrajectoryGroup { prompt, samples, masked, images })
        };
        let groups_of =
            |entries: Vec<wire::batch::Entry>| entries.into_iter().map(group).collect::<anyhow::Result<_>>();
        let wire::Batch { groups, supervised, evaluation } = wire::Batch::decode(bytes)?;
        Ok(Self { groups: groups_of(groups)?, supervised: groups_of(supervised)?, evaluation: groups_of(evaluation)? })
    }
}
