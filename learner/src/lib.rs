//! Groups to new weights: the ledger, prompt data, the objective, the optimizer, and the loops around them.

mod advantage;
pub mod checkpoint;
mod coordinator;
mod dashboard;
pub mod data;
mod leader;
pub mod ledger;
mod micro_batch;
pub mod objective;
mod optimizer;
mod scoring;
mod service;
mod step;
mod supervised;
mod tally;
mod timeline;
mod token_log;
mod trainable;
mod trainer;
mod tutor;

pub use coordinator::Coordinator;
pub use leader::Leader;
pub use optimizer::AdamW;
pub use service::Service;
pub use trainable::Trainable;
pub use trainer::{Ending, Lead, Trainer};
pub use tutor::{SupervisedMetrics, Tutor};
