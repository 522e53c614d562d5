//! The commands other than training, one to a file.

pub mod doctor;
pub mod generate;
pub mod sft;
