//! What is asked and how it is judged: data, the tokenizer and its chat template, tools and rewards. No libtorch.
//!
//! **This crate is internal to Stagger.** Its items may change in any release.

mod chat;
mod conversation;
pub mod data;
pub mod hub;
mod model_folder;
pub mod programs;
mod python;
mod reward;
mod template;
mod tokenizer;
pub mod vision;

pub use chat::{CallFormat, Chat, Demanded, Dialogue, Exchange, Grammar, Said, ToolCall, before_possible};
pub use model_folder::ModelFolder;
pub use python::{Following, GroupRewards, LossInputs, PythonAdvantage, PythonLoss, Wandb};
pub use reward::{Case, Failures, RewardModel, Rewards, Score};
pub use template::Variables;
pub use tokenizer::{Prompt, Tokenizer, TooLong};
