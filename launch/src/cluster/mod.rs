//! Runs on several hosts, whose processes a scheduler starts.

pub mod learner;
pub mod rollout;
pub mod slurm;
mod world;

pub use world::World;
