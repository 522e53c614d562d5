//! The gRPC protocol between rollout servers and learner 0, and the set-up of both ends of a channel.

mod channel;
mod trajectory;

pub use channel::{Access, Client, connect, serve};

/// The messages and stubs generated from `stagger.proto`.
pub mod wire {
    tonic::include_proto!("stagger.v1");
}

/// Raised whenever an older server could misread a message.
pub const PROTOCOL: u32 = 1;
