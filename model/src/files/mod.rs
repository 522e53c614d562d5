//! Models on disk: finding and reading them, and writing them for other libraries.

pub mod encoded;
pub mod export;
pub mod names;
mod orientation;
mod parameters;
pub mod peft;
pub mod source;
pub mod stored;
mod writing;
