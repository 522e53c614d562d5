//! What rollout servers and the learner say to each other, and the checks on what arrives from the wire.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stagger_proto::wire;
pub use stagger_proto::wire::Effort;

use crate::{Config, Snapshot, Trajectory};

/// The longest text of a reward's error in a sample.
pub const MAX_ERROR_BYTES: usize = 1000;

/// The number of finished training steps behind a set of weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Version(pub u64);

/// A numbered place in the run's training data, which one group will fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Slot(pub u64);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One prompt to sample and score. Tasks sort in the order that they should be served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Task {
    Eval { version: Version, index: u64 },
    Train { slot: Slot, attempt: u32 },
}

impl Task {
    /// How many completions the task takes.
    pub fn samples(self, config: &Config) -> usize {
        match self {
            Task::Eval { .. } => config.eval.samples,
            Task::Train { .. } => config.group_size,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    pub task: Task,
    pub prompt: Vec<u32>,
    pub answer: String,
    pub row: String,
    /// The oldest version that may sample this group or, when pinned, the only one.
    pub version: Version,
    pub pinned: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub task: Task,
    pub samples: Vec<Trajectory>,
}

impl Group {
    /// The oldest and the newest version that drew one of the tokens.
    pub fn versions(&self) -> (Version, Version) {
        let all = || self.samples.iter().flat_map(|sample| sample.versions.iter().copied());
        (Version(all().min().unwrap_or(0)), Version(all().max().unwrap_or(0)))
    }
}

/// A rollout server's heartbeat. `stagger.proto` describes the fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    pub rank: u32,
    pub version: Option<Version>,
    pub credit: u64,
    pub held: Vec<Task>,
    pub progress: u64,
    pub effort: Effort,
}

/// From a rollout server to the learner.
#[derive(Clone, Debug)]
pub enum Report {
    Status(Status),
    Group(Group),
    /// Asks for this version of the weights, or for the newest. Over gRPC it becomes a call of its own.
    Fetch(Option<Version>),
}

/// From the learner to a rollout server.
#[derive(Clone, Debug)]
pub enum Order {
    Lease(Lease),
    Latest(Version),
    /// Answers a fetch; empty when the learner no longer keeps that version.
    Weights(Option<Arc<Snapshot>>),
    Stop,
}

#[derive(Debug, thiserror::Error)]
#[error("invalid message: {0}")]
pub struct Invalid(pub String);

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::messages::Invalid(format!($($message)+)));
        }
    }};
}
pub(crate) use require;

/// Turns wire messages into checked ones, for one run and one model.
#[derive(Clone)]
pub struct Checker {
    pub config: Config,
    pub vocabulary: u32,
}

impl Checker {
    pub fn lease(&self, lease: wire::Lease) -> Result<Lease, Invalid> {
        if !self.config.has_own_prompts() {
            self.tokens("prompt", &lease.prompt, self.config.prompts.max_tokens)?;
        }
        let wire::Lease { task, prompt, answer, row, version, pinned } = lease;
        Ok(Lease { task: required(task)?, prompt, answer, row, version: Version(version), pinned })
    }

    pub fn group(&self, group: wire::Group) -> Result<Group, Invalid> {
        let task = required(group.task)?;
        let (given, expected) = (group.samples.len(), task.samples(&self.config));
        require!(given == expected, "a group has {given} samples, and must have {expected}");
        for sample in &group.samples {
            require!(sample.episode.is_some() == self.config.has_episodes(), "a sample is not of this run's kind");
            // An episode may fail before the model's first turn.
            if !(sample.episode.is_some() && sample.unscored && sample.tokens.is_empty()) {
                self.spans(sample)?;
            }
            let (tokens, logprobs, versions) = (sample.trained_len(), sample.logprobs.len(), sample.versions.len());
            require!(
                logprobs == tokens && versions == tokens,
                "{tokens} tokens come with {logprobs} log-probabilities and {versions} versions"
            );
            // Rounding may put a certain token slightly above 0.
            let plausible = |logprob: &f32| logprob.is_finite() && *logprob < 1e-3;
            require!(sample.logprobs.iter().all(plausible), "a log-probability is positive or not finite");
            require!(sample.reward.is_finite() && sample.entropy.is_finite(), "a reward or an entropy is not finite");
            let terms = self.config.reward.terms.len();
            require!(
                sample.scores.len() <= terms && !sample.scores.iter().any(|score| score.is_infinite()),
                "a sample has an infinite score, or more than {terms}"
            );
            let is_whole = sample.experts.len() == sample.experts_per_token() * sample.tokens.len();
            require!(is_whole, "a sample lists more experts for some tokens than for others");
            require!(sample.error.len() <= MAX_ERROR_BYTES, "an error is longer than {MAX_ERROR_BYTES} bytes");
        }
        Ok(Group { task, samples: group.samples })
    }

    fn spans(&self, sample: &Trajectory) -> Result<(), Invalid> {
        let (config, is_episode) = (&self.config, sample.episode.is_some());
        let prompts = if is_episode { config.max_turns * config.prompts.max_tokens } else { 0 };
        self.tokens("completion", &sample.tokens, prompts + config.longest_sample())?;
        // So a trajectory ends with a trained token, and no span is empty. Only an episode starts with an observed one.
        let bounds = sample.observed.iter().flat_map(|span| [span.start as usize, span.end as usize]);
        let start = (!is_episode).then_some(0);
        require!(
            start.into_iter().chain(bounds).chain([sample.tokens.len()]).is_sorted_by(|a, b| a < b),
            "each observed span must lie between trained tokens, in order"
        );
        let has_parts = sample.parts().all(|part| !part.is_empty()) && (is_episode || sample.restarts.is_empty());
        require!(
            has_parts && (!is_episode || sample.openings().all(|opening| !opening.is_empty())),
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
            held: status.held.into_iter().map(Task::from).collect(),
            progress: status.progress,
            effort,
        })
    }

    fn tokens(&self, what: &str, tokens: &[u32], limit: usize) -> Result<(), Invalid> {
        require!(
            (1..=limit).contains(&tokens.len()),
            "a {what} has {} tokens, and must have 1 to {limit}",
            tokens.len()
        );
        let largest = tokens.iter().copied().max().unwrap_or(0);
        require!(largest < self.vocabulary, "a {what} has token id {largest}; the model has {} ids", self.vocabulary);
        Ok(())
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
    fn from(Lease { task, prompt, answer, row, version, pinned }: Lease) -> Self {
        Self { task: Some(task.into()), prompt, answer, row, version: version.0, pinned }
    }
}

impl From<Group> for wire::Group {
    fn from(group: Group) -> Self {
        Self { task: Some(group.task.into()), samples: group.samples }
    }
}

impl From<Status> for wire::Status {
    fn from(status: Status) -> Self {
        Self {
            rank: status.rank,
            version: status.version.map(|version| version.0),
            credit: status.credit,
            held: status.held.into_iter().map(Into::into).collect(),
            progress: status.progress,
            effort: Some(status.effort),
        }
    }
}
