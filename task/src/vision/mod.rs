//! Images on their way to a model: from a file to a [marker](marker) in a message, and from that to ids.

pub mod marker;
pub mod parts;
pub mod pixels;
mod processor;

pub use processor::{Filter, Processing, Vision};
