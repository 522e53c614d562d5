//! Entropy under several upper clips, and which tokens the clip silences.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::{Analysis, Course, Method, Metric, Study, Training, plot, recipe};
use crate::statistics::{Spread, mean};
use crate::sweep::{Arm, Sweep};

pub const STUDY: Study = Study {
    name: "entropy",
    title: "Entropy and the upper clip",
    question: "Which tokens does the upper clip silence, and does raising it keep entropy?",
    method: Method::Trains(&Entropy),
};

struct Entropy;

impl Training for Entropy {
    fn recipe(&self) -> &'static [(&'static str, &'static str)] {
        recipe!("entropy": "runs.csv", "settings.toml")
    }

    fn analyse(&self, sweep: &Sweep, folder: &Path) -> Result<Analysis> {
        analyse(&sweep.arms(folder)?)
    }
}

const ENTROPY: Metric = |step| Some(step.entropy);
const ACCURACY: Metric = |step| Some(step.reward);
const RARE: Metric = |step| step.clip_high_rare_share;
const COMMON: Metric = |step| step.clip_high_common_share;

#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    seeds: usize,
    #[serde(skip)]
    clip_high: f64,
    entropy: Course,
    accuracy: Course,
    /// Over all steps that have such tokens.
    rare_clipped: Spread,
    common_clipped: Spread,
}

fn row(arm: &Arm) -> Option<Row<'_>> {
    let share =
        |metric: Metric| Spread::of(arm.runs.iter().filter_map(|run| mean(run.steps.iter().filter_map(metric))));
    Some(Row {
        name: &arm.name,
        seeds: arm.runs.len(),
        clip_high: arm.config.loss.clip_high,
        entropy: Course::of(arm, ENTROPY)?,
        accuracy: Course::of(arm, ACCURACY)?,
        rare_clipped: share(RARE)?,
        common_clipped: share(COMMON)?,
    })
}

fn analyse(arms: &[Arm]) -> Result<Analysis> {
    let (mut rows, mut findings) = (arms.iter().filter_map(row).collect::<Vec<_>>(), Vec::new());
    rows.sort_by(|a, b| a.clip_high.total_cmp(&b.clip_high));
    let falls_on_rare = rows.first().map(|row| row.rare_clipped.low > row.common_clipped.high);
    if let [Row { name, rare_clipped, common_clipped, entropy, .. }, wider @ ..] = &rows[..] {
        let verdict =
            if falls_on_rare == Some(true) { "falls on rare tokens" } else { "does not clearly favour common tokens" };
        findings.push(format!("{name}: the clip {verdict}. It silences {rare_clipped:.3} of the rare ones with a positive advantage, and {common_clipped:.4} of the common ones."));
        findings.push(format!(
            "{name}: entropy {}, {entropy}.",
            if entropy.fell() { "falls" } else { "does not clearly fall" }
        ));
        findings.extend(wider.iter().map(|row| {
            let verdict = if row.entropy.last.low > entropy.last.high {
                "keeps more entropy"
            } else {
                "keeps no clearly higher entropy"
            };
            format!("{} {verdict}: it ends at {}, with accuracy {}.", row.name, row.entropy.last, row.accuracy.last)
        }));
    }
    let line = |Row { name, entropy, accuracy, rare_clipped, common_clipped, .. }: &Row| {
        let [rare, common] = [rare_clipped, common_clipped].map(|share| format!("{:.4}", share.mean));
        json!({"arm": name, "entropy": entropy.to_string(), "accuracy": accuracy.to_string(), "rare_clipped": rare, "common_clipped": common})
    };
    let plots = vec![
        plot(arms, "rare", "Share of rare tokens clipped (p < 0.2)", RARE)?,
        plot(arms, "common", "Share of common tokens clipped (p > 0.8)", COMMON)?,
        plot(arms, "entropy", "Entropy, nats a token", ENTROPY)?,
        plot(arms, "accuracy", "Accuracy", ACCURACY)?,
    ];
    Ok(Analysis::new(
        findings,
        rows.iter().map(line).collect(),
        json!({"clip_falls_on_rare_tokens": falls_on_rare, "arms": rows}),
        plots,
    ))
}
