//! The ready-made experiments. Each is one file here, and one line in [`STUDIES`].
//!
//! Every finding is computed from the results, and an absent effect is reported as absent.

mod analysis;
mod best_of_n;
mod entropy;
mod precision;
mod reward_hacking;
mod rlhf;
mod runner;
mod study;
mod sync_vs_async;
mod tis;

pub use analysis::Analysis;
pub(crate) use analysis::tabled;
use analysis::{Course, Metric, kl_of_an_answer, plot};
use anyhow::{Context, Result};
pub use runner::{Evaluation, ModelInfo, Runner, ScoredText};
use study::recipe;
pub use study::{Calculation, Method, Study, Training};

pub const STUDIES: &[Study] = &[
    sync_vs_async::STUDY,
    tis::STUDY,
    best_of_n::STUDY,
    reward_hacking::STUDY,
    entropy::STUDY,
    rlhf::STUDY,
    precision::STUDY,
];

impl Study {
    pub fn named(name: &str) -> Result<&'static Self> {
        STUDIES
            .iter()
            .find(|study| study.name == name)
            .with_context(|| format!("there is no study `{name}`; `launch study` lists them"))
    }
}
