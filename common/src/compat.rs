//! The first release's names for items that have since been renamed.

#[deprecated(note = "use `Trajectory`")]
pub use crate::Trajectory as Sample;
