//! Prompts to scored groups: the sampling engine, and the rollout server around it.

mod client;
mod compat;
mod engine;
mod limits;
mod nucleus;
mod pool;
mod scheduler;
mod server;

pub use client::{Host, serve, serve_tuned};
pub use compat::*;
pub use engine::{Engine, Request};
pub use limits::Limits;
pub use nucleus::Nucleus;
pub use server::Server;
