//! Groups to new weights: the ledger, prompt data, the objective, the optimizer, and the loops around them.

mod advantage;
pub mod checkpoint;
mod coordinator;
pub mod data;
mod leader;
pub mod ledger;
mod micro_batch;
pub mod objective;
mod optimizer;
mod policy;
mod service;
mod step;
pub mod supervised;
mod timeline;
mod trainer;

pub use coordinator::Coordinator;
pub use leader::Leader;
pub use optimizer::AdamW;
pub use policy::Policy;
pub use service::Service;
pub use trainer::{Ending, Trainer};
