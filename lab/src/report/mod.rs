//! `report.html` for a run or a sweep: one self-contained page, whose plots are also saved as SVG files.

pub(crate) mod chart;
mod of_run;
mod of_sweep;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use chart::{Figure, Point};
use serde::Serialize;
use stagger_common::files::write_atomically;
use stagger_common::records::CONFIG_FILE;

use crate::Run;
use crate::statistics::{Spread, mean};
use crate::studies::Analysis;
use crate::sweep::{MANIFEST_FILE, Sweep};

pub(crate) const RANGES: &str =
    "Lines and dots are means across seeds. Bands and bars reach from the lowest seed to the highest.";
pub const REPORT_FILE: &str = "report.html";
/// Longer curves are averaged down to this many points.
const POINTS: usize = 50;

#[derive(Default, Serialize)]
struct Page {
    title: String,
    subtitle: String,
    /// Headline numbers, each with its label.
    figures: Vec<(&'static str, String)>,
    findings: Vec<String>,
    sections: Vec<Section>,
    config: Option<String>,
}

#[derive(Default, Serialize)]
pub(crate) struct Section {
    pub title: String,
    pub note: String,
    pub plots: Vec<Figure>,
    /// The first row is the header.
    pub table: Vec<Vec<String>>,
}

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

fn save(mut page: Page, folder: &Path) -> Result<PathBuf> {
    page.sections.retain(|section| !section.plots.is_empty() || section.table.len() > 1);

    std::fs::create_dir_all(folder.join("plots"))?;
    for plot in page.sections.iter().flat_map(|section| &section.plots) {
        std::fs::write(folder.join("plots").join(format!("{}.svg", plot.name)), &plot.svg)?;
    }
    // The template's name makes minijinja escape every value that is not marked safe.
    let html = minijinja::Environment::new().render_named_str("page.html", include_str!("page.html"), &page)?;
    write_atomically(&folder.join(REPORT_FILE), html)?;
    Ok(folder.join(REPORT_FILE))
}

/// One curve from those of several seeds: their mean and their range, each first averaged over stretches of steps.
pub(crate) fn curve(seeds: impl IntoIterator<Item = Vec<(f64, Option<f64>)>>) -> Vec<Point> {
    let seeds: Vec<_> = seeds.into_iter().collect();
    let len = seeds.iter().map(Vec::len).min().unwrap_or(0);
    let stretch = len.div_ceil(POINTS).max(1);
    let point = |start: usize| {
        let parts = || seeds.iter().map(|seed| &seed[start..len.min(start + stretch)]);
        let y = Spread::of(parts().filter_map(|part| mean(part.iter().filter_map(|(_, y)| *y))))?;
        Some((mean(parts().flatten().map(|(x, _)| *x))?, y))
    };
    (0..len).step_by(stretch).filter_map(point).collect()
}
