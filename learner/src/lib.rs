//! Trajectories to new weights: advantages, the objective, the training step, the optimizer and checkpoints.

mod advantage;
pub mod checkpoint;
mod compat;
mod economy;
mod micro_batch;
mod minibatch;
pub mod objective;
mod optimizer;
mod own_loss;
mod routing;
mod step;
mod supervised;
mod tally;
mod token_log;
mod trainable;
mod trainer;

pub use compat::*;
pub use optimizer::AdamW;
pub use trainable::Trainable;
pub use trainer::Trainer;
