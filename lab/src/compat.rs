//! The first release's items that have moved or been replaced, as re-exports and thin wrappers.
#![allow(deprecated)]

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::studies::Analysis;

#[deprecated(note = "use `write_calculated`")]
pub fn write_exact(study: &study::Study, analysis: Analysis, folder: &Path) -> Result<PathBuf> {
    crate::report::write_calculated(study.title, study.question, analysis, folder)
}

#[deprecated(note = "use `studies`")]
pub mod study {
    use std::path::Path;

    use anyhow::{Context, Result};

    pub use crate::studies::Analysis;
    use crate::studies::{self as now, entropy, reward_hacking, sync_vs_async};
    use crate::sweep::Sweep;

    pub mod best_of_n {
        pub use crate::studies::best_of_n::{Pool, analyse, synthetic};
    }

    pub mod precision {
        pub use crate::studies::precision::{COMPARISON_FILE, EVALUATION_FILE, analyse};
    }

    pub mod rlhf {
        pub use crate::studies::rlhf::{ANSWERS_FILE, Group, MODEL_FILE, RewardModel, analyse};
    }

    pub mod tis {
        pub use crate::studies::tis::analyse;
    }

    pub struct Study {
        pub name: &'static str,
        pub title: &'static str,
        pub question: &'static str,
    }

    pub const STUDIES: [Study; 7] = [
        Study::of(sync_vs_async::STUDY),
        Study::of(now::tis::STUDY),
        Study::of(now::best_of_n::STUDY),
        Study::of(reward_hacking::STUDY),
        Study::of(entropy::STUDY),
        Study::of(now::rlhf::STUDY),
        Study::of(now::precision::STUDY),
    ];

    impl Study {
        const fn of(now::Study { name, title, question, .. }: now::Study) -> Self {
            Self { name, title, question }
        }

        pub fn named(name: &str) -> Result<&'static Self> {
            STUDIES.iter().find(|study| study.name == name).with_context(|| format!("there is no study `{name}`"))
        }

        pub fn analyse(&self, sweep: &Sweep, folder: &Path) -> Result<Analysis> {
            now::Study::named(self.name)?.training()?.analyse(sweep, folder)
        }
    }
}
