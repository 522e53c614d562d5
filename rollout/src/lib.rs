//! Prompts to scored groups: the sampling engine, episodes, and the rollout server around them.
//!
//! This crate is internal to Stagger. Its items may change in any release.

mod answer;
mod endpoint;
mod engine;
mod episode;
mod rollouts;
mod sampler;
mod sampling;
mod server;
mod setup;
mod thinking;

pub use endpoint::serving::Serving;
pub use engine::runner::Team;
pub use engine::{Engine, Limits};
pub use rollouts::Rollouts;
pub use sampler::{Pending, Reply, Request, Sampler};
pub use sampling::{Finish, Nucleus, Sampling};
pub use server::Server;
pub use server::client::{Host, serve};
pub use server::follower::follow;
pub use setup::{Origin, Setup};
