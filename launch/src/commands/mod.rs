//! The commands other than training, sweeps and studies, one to a file.

pub mod compare;
pub mod doctor;
pub mod dry_runs;
pub mod eval;
pub mod export;
pub mod generate;
pub mod plan;
pub mod report;
pub mod score;
pub mod serve;
pub mod simulate;
