//! Prompts to scored groups: the sampling engine, and the rollout server around it.
//!
//! This crate is internal to Stagger. Its items may change in any release.

mod client;
mod endpoint;
mod engine;
mod episode;
mod fetcher;
mod limits;
mod nucleus;
mod pool;
mod relay;
mod rows;
mod sampler;
mod scheduler;
mod server;
mod serving;
mod stop_strings;
mod turn;

pub use client::{Host, serve};
pub use engine::{Engine, Request};
pub use episode::Episodes;
pub use limits::Limits;
pub use nucleus::Nucleus;
pub use server::Server;
pub use serving::Serving;
