//! What a report holds, and how it is written.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use stagger_common::files::write_atomically;

use super::chart::{Figure, Point};
use crate::statistics::{Spread, mean};

pub(crate) const RANGES: &str =
    "Lines and dots are means across seeds. Bands and bars reach from the lowest seed to the highest.";
pub const REPORT_FILE: &str = "report.html";
/// Longer curves are averaged down to this many points.
const POINTS: usize = 50;

#[derive(Default, Serialize)]
pub(crate) struct Page {
    pub title: String,
    pub subtitle: String,
    /// Headline numbers, each with its label.
    pub figures: Vec<(&'static str, String)>,
    pub findings: Vec<String>,
    pub sections: Vec<Section>,
    pub config: Option<String>,
}

#[derive(Default, Serialize)]
pub(crate) struct Section {
    pub title: String,
    pub note: String,
    pub plots: Vec<Figure>,
    /// The first row is the header.
    pub table: Vec<Vec<String>>,
    /// For a column more: the JPEG files of each row after the header, in Base64.
    pub images: Vec<Vec<String>>,
}

pub(super) fn save(mut page: Page, folder: &Path) -> Result<PathBuf> {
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
    by_stretch(seeds.into_iter().collect(), mean)
}

/// The same, but each stretch gives its largest value, since a mean of maxima is no maximum.
pub(super) fn peaks(seeds: impl IntoIterator<Item = Vec<(f64, Option<f64>)>>) -> Vec<Point> {
    by_stretch(seeds.into_iter().collect(), |values| values.into_iter().reduce(f64::max))
}

fn by_stretch(seeds: Vec<Vec<(f64, Option<f64>)>>, reduce: fn(Vec<f64>) -> Option<f64>) -> Vec<Point> {
    let len = seeds.iter().map(Vec::len).min().unwrap_or(0);
    let stretch = len.div_ceil(POINTS).max(1);
    let point = |start: usize| {
        let parts = || seeds.iter().map(|seed| &seed[start..len.min(start + stretch)]);
        let y = Spread::of(parts().filter_map(|part| reduce(part.iter().filter_map(|(_, y)| *y).collect())))?;
        Some((mean(parts().flatten().map(|(x, _)| *x))?, y))
    };
    (0..len).step_by(stretch).filter_map(point).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_step_s_peak_survives_in_a_long_run() {
        let lags =
            || [Vec::from_iter((0..1000).map(|step| (f64::from(step), Some(if step == 333 { 21.0 } else { 1.0 }))))];
        let highest = |points: Vec<Point>| points.iter().map(|(_, y)| y.mean).fold(0.0, f64::max);
        assert_eq!([highest(peaks(lags())), highest(curve(lags()))], [21.0, 2.0]);
    }
}
