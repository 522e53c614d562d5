//! Runs to conclusions: summaries, the simulator, the memory plan, reports and studies.

mod health;
pub mod memory;
pub mod report;
mod run;
pub mod simulate;
mod statistics;
pub mod sweep;
pub mod sync_vs_async;

pub use health::Health;
pub use run::{Run, Summary};
