//! The words that both roles share, with no libtorch: settings, messages, the weight codec and the run's records.
//!
//! This crate is internal to Stagger. Its items may change in any release.

pub mod activity;
pub mod config;
pub mod files;
pub mod hints;
pub mod image;
pub mod messages;
pub mod migrate;
pub mod pulse;
pub mod random;
pub mod records;
pub mod run_model;
pub mod sheet;
pub mod terminal;
pub mod tools;
mod trajectory;
pub mod weights;
mod wire;

pub use config::Config;
pub use image::{Image, Placed};
pub use messages::{Group, Lease, Order, Report, Slot, Status, Task, Version};
pub use trajectory::{Batch, Content, Logged, ToolUse, Trajectory, TrajectoryGroup, Transcript};
pub use weights::Snapshot;
pub use wire::Checker;
