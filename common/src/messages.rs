//! What rollout servers and the learner say to each other.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
pub use stagger_proto::wire::Effort;

use crate::{Config, Image, Snapshot, Trajectory};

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
    pub images: Vec<Image>,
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
    pub idle_credit: u64,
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
