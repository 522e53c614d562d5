//! The commands other than training and sweeps, one to a file.

pub mod doctor;
pub mod generate;
pub mod plan;
pub mod sft;
pub mod simulate;
pub mod study;
