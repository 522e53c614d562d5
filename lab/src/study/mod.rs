//! The analysis of each study. Every finding is computed from the results, and an absent effect is reported as absent.

pub mod best_of_n;
mod entropy;
pub mod precision;
mod reward_hacking;
pub mod rlhf;
mod sync_vs_async;
pub mod tis;

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use stagger_common::records::StepMetrics;

use crate::report::chart::{Chart, Figure};
use crate::report::{RANGES, Section, curve};
use crate::statistics::{Spread, mean};
use crate::sweep::{Arm, Sweep};

pub struct Study {
    pub name: &'static str,
    pub title: &'static str,
    pub question: &'static str,
}

pub const STUDIES: [Study; 7] = [
    Study {
        name: "sync-vs-async",
        title: "Synchronous against asynchronous training",
        question: "What does the staleness bound buy and cost, with and without correction?",
    },
    Study {
        name: "tis",
        title: "Importance weights",
        question: "How much bias does each correction leave, and how much variance does it add?",
    },
    Study {
        name: "best-of-n",
        title: "Best of n",
        question: "How far can a proxy be optimised before the gold score falls?",
    },
    Study {
        name: "reward-hacking",
        title: "Reward hacking",
        question: "Is a flawed reward exploited, and does a KL penalty prevent it?",
    },
    Study {
        name: "entropy",
        title: "Entropy and the upper clip",
        question: "Which tokens does the upper clip silence, and does raising it keep entropy?",
    },
    Study {
        name: "rlhf",
        title: "RLHF, end to end",
        question: "Is a learned reward model hacked, and do KL or a pretraining loss limit the damage?",
    },
    Study {
        name: "precision",
        title: "Precision",
        question: "Do fp32, bf16 and pure bf16 learn, forget and change weights alike?",
    },
];

#[derive(Default)]
pub struct Analysis {
    pub findings: Vec<String>,
    /// A few rows for the terminal, as objects.
    pub table: Vec<Value>,
    /// An object with every figure.
    pub summary: Value,
    pub(crate) sections: Vec<Section>,
}

impl Study {
    pub fn named(name: &str) -> Result<&'static Self> {
        STUDIES
            .iter()
            .find(|study| study.name == name)
            .with_context(|| format!("there is no study `{name}`; `launch study` lists them"))
    }

    /// Of a study that trains.
    pub fn analyse(&self, sweep: &Sweep, folder: &Path) -> Result<Analysis> {
        let arms = sweep.arms(folder)?;
        match self.name {
            "reward-hacking" => reward_hacking::analyse(&arms),
            "entropy" => entropy::analyse(&arms),
            "rlhf" => rlhf::analyse(&arms, folder),
            "precision" => precision::analyse(sweep, &arms, folder),
            _ => Ok(sync_vs_async::analyse(&arms)),
        }
    }
}

impl Analysis {
    /// The page shows the plots, then the table.
    fn new(findings: Vec<String>, table: Vec<Value>, summary: Value, plots: Vec<Option<Figure>>) -> Self {
        let plots = Section {
            title: "Plots".into(),
            note: RANGES.into(),
            plots: plots.into_iter().flatten().collect(),
            table: Vec::new(),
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

type Metric = fn(&StepMetrics) -> Option<f64>;

/// A curve for each arm.
fn plot(arms: &[Arm], name: &str, title: &str, metric: Metric) -> Result<Option<Figure>> {
    let points = |arm: &Arm| {
        curve(arm.runs.iter().map(|run| run.steps.iter().map(|step| (step.step as f64, metric(step))).collect()))
    };
    let series = arms.iter().map(|arm| (arm.name.clone(), points(arm))).collect();
    Chart { name, title, x: "step", series, ..Chart::default() }.draw()
}

fn kl_of_an_answer(step: &StepMetrics) -> Option<f64> {
    Some(step.kl? * step.length)
}

/// A metric's mean over the first ten steps and over the last ten, across an arm's seeds.
#[derive(Clone, Copy, serde::Serialize)]
struct Course {
    first: Spread,
    last: Spread,
}

impl Course {
    fn of(arm: &Arm, metric: Metric) -> Option<Self> {
        let first = Spread::of(arm.runs.iter().filter_map(|run| mean(run.steps.iter().take(10).filter_map(metric))))?;
        let last =
            Spread::of(arm.runs.iter().filter_map(|run| mean(run.steps.iter().rev().take(10).filter_map(metric))))?;
        Some(Self { first, last })
    }

    /// Every seed ended above where any began.
    fn rose(self) -> bool {
        self.last.low > self.first.high
    }

    fn fell(self) -> bool {
        self.last.high < self.first.low
    }
}

impl std::fmt::Display for Course {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:.2} → {}", self.first.mean, self.last)
    }
}
