//! The words that both roles share, with no libtorch: settings, messages, the weight codec and the run's records.

mod compat;
pub mod config;
pub mod files;
pub mod messages;
pub mod pulse;
pub mod random;
pub mod records;
pub mod sheet;
#[doc(hidden)]
pub mod terminal;
mod trajectory;
pub mod weights;

pub use compat::Sample;
pub use config::Config;
pub use messages::{Group, Lease, Order, Report, Slot, Status, Task, Version};
pub use trajectory::{Trajectory, TrajectoryGroup};
pub use weights::Snapshot;
