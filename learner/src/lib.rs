//! Trajectories to new weights: advantages, the objective, the training step, the optimizer and checkpoints.
//!
//! This crate is internal to Stagger, and any of its items may change.

mod advantage;
pub mod checkpoint;
mod economy;
mod micro_batch;
mod minibatch;
pub mod objective;
mod optimizer;
mod own_loss;
mod routing;
mod sample;
mod step;
mod supervised;
mod tally;
mod trainable;
mod trainer;

pub use optimizer::AdamW;
pub use trainable::Trainable;
pub use trainer::Trainer;
