//! What runs when: the ledger, the gRPC service, evaluation's schedule, the published versions and the run's records.
//! No libtorch.
//!
//! **This crate is internal to Stagger.** Its items may change in any release.

mod coordinator;
mod curriculum;
mod dashboard;
mod governor;
pub mod ledger;
mod orchestrator;
mod reinforcement;
mod relays;
mod scoring;
mod service;
mod shelf;
mod standings;
mod supervised;
mod thumbnails;
mod timeline;
mod transfers;

pub use coordinator::{Coordinator, ResumeState};
pub use governor::Drift;
pub use orchestrator::{Command, Ending, HeldOut, Orchestrator, StepResult, TokenDetails};
pub use reinforcement::{RlOrchestrator, is_masked};
pub use service::{ServedModel, Service};
pub use shelf::Shelf;
pub use standings::Standings;
pub use supervised::{SupervisedMetrics, SupervisedOrchestrator};
pub use transfers::Base;
