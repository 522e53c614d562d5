//! Runs to conclusions: summaries, the simulator, the memory plan, reports and studies.

pub mod answer;
pub mod compare;
mod compat;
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

#[allow(deprecated)]
pub use compat::study;
pub use health::Health;
pub use run::{Run, Summary};
