//! Runs to conclusions: summaries, the simulator, the memory plan, reports and studies.
//!
//! This crate is internal to Stagger. Its items may change in any release.

pub mod answer;
pub mod compare;
pub mod evaluation;
mod health;
pub mod memory;
pub mod report;
mod run;
pub mod simulate;
pub mod sizes;
pub mod statistics;
pub mod studies;
pub mod sweep;
pub mod workload;

pub use health::Health;
pub use run::{Run, Summary};
