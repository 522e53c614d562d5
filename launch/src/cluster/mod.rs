//! Runs on several hosts, whose processes a scheduler starts.

pub mod kubernetes;
pub mod learner;
mod order;
pub mod rollout;
pub mod slurm;
mod world;

pub use world::World;
