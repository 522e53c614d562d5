//! What is asked and how it is judged: data, the tokenizer and its chat template, and rewards. No libtorch.
//!
//! **This crate is internal to Stagger.** Its items may change in any release.

mod conversation;
pub mod data;
mod first_release;
pub mod hub;
mod model_folder;
mod reward;
mod template;
mod tokenizer;

pub use first_release::lesson_of;
pub use model_folder::ModelFolder;
pub use reward::{Case, RewardModel, Rewards};
pub use template::Variables;
pub use tokenizer::{Prompt, Tokenizer};
