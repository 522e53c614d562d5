//! `report.html` for a run or a sweep: one self-contained page, whose plots are also saved as SVG files.

pub(crate) mod chart;
mod of_run;
mod of_sweep;
mod page;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
pub use page::REPORT_FILE;
use page::{Page, save};
pub(crate) use page::{RANGES, Section, curve};
use stagger_common::records::CONFIG_FILE;

use crate::Run;
use crate::studies::Analysis;
use crate::sweep::{MANIFEST_FILE, Sweep};

/// Draws the report of the run or the sweep in `folder`, and returns its path.
pub fn write(folder: &Path) -> Result<PathBuf> {
    let is_sweep = folder.join(MANIFEST_FILE).exists();
    ensure!(
        is_sweep || folder.join(CONFIG_FILE).exists(),
        "{} holds no run and no sweep; give the `--out` of one",
        folder.display()
    );
    save(
        if is_sweep { of_sweep::page(&Sweep::open(folder)?, folder)? } else { of_run::page(&Run::open(folder)?)? },
        folder,
    )
}

/// The report of a study that trains nothing.
pub fn write_calculated(title: &str, question: &str, analysis: Analysis, folder: &Path) -> Result<PathBuf> {
    let Analysis { findings, sections, .. } = analysis;
    save(Page { title: title.into(), subtitle: question.into(), findings, sections, ..Page::default() }, folder)
}
