//! Prompts to scored groups: the sampling engine, rewards, and the rollout server around them.

mod client;
mod engine;
mod limits;
mod nucleus;
mod pool;
mod reward;
mod scheduler;
mod server;

pub use client::{Host, serve, serve_tuned};
pub use engine::{Engine, Request};
pub use limits::Limits;
pub use nucleus::Nucleus;
pub use reward::{Case, Rewards};
pub use server::Server;
