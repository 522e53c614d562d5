//! The gRPC protocol between rollout servers and learner 0, and the set-up of both ends of a channel.
//!
//! This crate is internal to Stagger. Its items may change in any release.

mod channel;
mod only_weights;

pub use channel::{Access, Client, connect, connect_later, serve};
pub use only_weights::{OnlyWeights, Replies};

/// The messages and stubs generated from `stagger.proto`.
pub mod wire {
    tonic::include_proto!("stagger.v1");
}

/// Raised whenever an older server could misread a message.
pub const PROTOCOL: u32 = 4;

/// Headers of `Describe`. With the first, a server offers to relay weights at an address. With the second, the learner
/// names the server that it should get its own from.
pub const RELAY_HEADERS: [&str; 2] = ["stagger-relay", "stagger-upstream"];
