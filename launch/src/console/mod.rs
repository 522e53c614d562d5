//! A command's contact with its user: flags, output, errors with their exit codes, and signals.

pub mod failure;
pub mod hints;
pub mod output;
pub mod settings;
pub mod signals;
