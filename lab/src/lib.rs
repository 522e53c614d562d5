//! Runs to conclusions: summaries, the simulator, the memory plan, statistics and reports.

mod health;
mod run;

pub use health::Health;
pub use run::{Run, Summary};
