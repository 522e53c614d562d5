//! Runs to conclusions: summaries, the simulator, reports and studies.
//!
//! This crate is internal to Stagger. Its items may change in any release.

pub mod answer;
pub mod compare;
pub mod evaluation;
mod health;
pub mod report;
mod run;
pub mod simulate;
pub mod statistics;
pub mod studies;
pub mod sweep;

pub use health::Health;
pub use run::{Run, Summary};
