//! The words that both roles share, with no libtorch: settings, messages, the weight codec and the run's records.

pub mod config;
pub mod files;
pub mod messages;
pub mod pulse;
pub mod random;
pub mod records;
pub mod sheet;
pub mod weights;

pub use config::Config;
pub use messages::{Group, Lease, Order, Report, Sample, Slot, Status, Task, Version};
pub use weights::Snapshot;
