//! Prompts to scored groups: the sampling engine, rewards, and the rollout server around them.

mod arena;
mod client;
mod engine;
mod nucleus;
mod reward;
mod server;

pub use client::{Host, serve};
pub use engine::{Engine, Limits, Request};
pub use nucleus::Nucleus;
pub use reward::{Case, Rewards};
pub use server::Server;
