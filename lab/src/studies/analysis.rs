//! What a study ends in, and the tools that the analyses share.

use anyhow::Result;
use serde_json::Value;
use stagger_common::records::StepMetrics;

use crate::report::chart::{Chart, Figure};
use crate::report::{RANGES, Section, curve};
use crate::statistics::{Spread, mean};
use crate::sweep::Arm;

#[derive(Default)]
pub struct Analysis {
    pub findings: Vec<String>,
    /// A few rows for the terminal, as objects.
    pub table: Vec<Value>,
    /// An object with every figure.
    pub summary: Value,
    pub(crate) sections: Vec<Section>,
}

impl Analysis {
    /// The page shows the plots, then the table.
    pub(super) fn new(findings: Vec<String>, table: Vec<Value>, summary: Value, plots: Vec<Option<Figure>>) -> Self {
        let plots = Section {
            title: "Plots".into(),
            note: RANGES.into(),
            plots: plots.into_iter().flatten().collect(),
            ..Section::default()
        };
        Self { sections: vec![plots, tabled("Results", &table)], findings, table, summary }
    }
}

pub(crate) fn tabled(title: &str, rows: &[Value]) -> Section {
    let objects = || rows.iter().filter_map(Value::as_object);
    let header = objects().take(1).map(|row| row.keys().map(|name| name.replace('_', " ")).collect());
    let cell = |value: &Value| match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => format!("{:.4}", number.as_f64().unwrap_or_default()),
        Value::Null => String::new(),
        other => other.to_string(),
    };
    let table = header.chain(objects().map(|row| row.values().map(cell).collect())).collect();
    Section { title: title.into(), table, ..Section::default() }
}

pub(super) type Metric = fn(&StepMetrics) -> Option<f64>;

/// A curve for each arm.
pub(super) fn plot(arms: &[Arm], name: &str, title: &str, metric: Metric) -> Result<Option<Figure>> {
    let points = |arm: &Arm| {
        curve(arm.runs.iter().map(|run| run.steps.iter().map(|step| (step.step as f64, metric(step))).collect()))
    };
    let series = arms.iter().map(|arm| (arm.name.clone(), points(arm))).collect();
    Chart { name, title, x: "step", series, ..Chart::default() }.draw()
}

pub(super) fn kl_of_an_answer(step: &StepMetrics) -> Option<f64> {
    Some(step.kl? * step.length)
}

/// A metric's mean over the first ten steps and over the last ten, across an arm's seeds.
#[derive(Clone, Copy, serde::Serialize)]
pub(super) struct Course {
    pub(super) first: Spread,
    pub(super) last: Spread,
}

impl Course {
    pub(super) fn of(arm: &Arm, metric: Metric) -> Option<Self> {
        let first = Spread::of(arm.runs.iter().filter_map(|run| mean(run.steps.iter().take(10).filter_map(metric))))?;
        let last =
            Spread::of(arm.runs.iter().filter_map(|run| mean(run.steps.iter().rev().take(10).filter_map(metric))))?;
        Some(Self { first, last })
    }

    /// Every seed ended above where any began.
    pub(super) fn rose(self) -> bool {
        self.last.low > self.first.high
    }

    pub(super) fn fell(self) -> bool {
        self.last.high < self.first.low
    }
}

impl std::fmt::Display for Course {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:.2} → {}", self.first.mean, self.last)
    }
}
