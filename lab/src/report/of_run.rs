//! The page of one run.

use std::collections::{BTreeMap, BTreeSet};

use std::path::Path;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use stagger_common::records::{Evaluation, IMAGES_FOLDER, Record, Role, SampleRecord, Span, StepMetrics};
use stagger_coordinator::Standings;
use stagger_coordinator::SupervisedMetrics;

use super::chart::{self, Chart, Figure, Point};
use super::page::peaks;
use super::{Page, Section, curve};
use crate::Run;
use crate::statistics::Spread;

pub(super) const LAG: &str = "a step's mean lag, versions";

/// A metric's label, and how to read it.
pub(super) type Metric = (&'static str, fn(&StepMetrics) -> Option<f64>);

pub(super) fn by_step(runs: &[Run], metric: Metric) -> Vec<Point> {
    curve(runs.iter().map(|run| run.steps.iter().map(|step| (step.step as f64, metric.1(step))).collect()))
}

pub(super) fn reward_by_time(runs: &[Run]) -> Vec<Point> {
    curve(runs.iter().map(|run| run.steps.iter().map(|step| (step.time_s, Some(step.reward))).collect()))
}

pub(super) fn held_out(runs: &[Run], x: fn(&Evaluation) -> f64) -> Vec<Point> {
    curve(
        runs.iter().map(|run| {
            run.evaluations.iter().map(|evaluation| (x(evaluation), Standings::score(evaluation))).collect()
        }),
    )
}

pub(super) fn supervised(runs: &[Run], figure: fn(&SupervisedMetrics) -> Option<f64>) -> Vec<Point> {
    curve(runs.iter().map(|run| run.supervised.iter().map(|step| (step.step as f64, figure(step))).collect()))
}

/// A metric's mean and range over the steps with each mean lag, to the nearest version.
pub(super) fn by_lag<'a>(
    runs: impl IntoIterator<Item = &'a Run>,
    metric: fn(&StepMetrics) -> Option<f64>,
) -> Vec<Point> {
    let mut values = BTreeMap::<u64, Vec<f64>>::new();
    for step in runs.into_iter().flat_map(|run| &run.steps) {
        if let Some((lag, value)) = step.lag_mean.zip(metric(step)) {
            values.entry(lag.round() as u64).or_default().push(value);
        }
    }
    values.into_iter().filter_map(|(lag, values)| Some((lag as f64, Spread::of(values)?))).collect()
}

/// Each named score, where a run has several.
fn scores(run: &Run) -> Vec<(&str, Vec<Point>)> {
    let names: BTreeSet<&str> = run.steps.iter().flat_map(|step| step.scores.keys().map(String::as_str)).collect();
    let points =
        |name: &str| curve([run.steps.iter().map(|step| (step.step as f64, step.scores.get(name).copied())).collect()]);
    names.into_iter().map(|name| (name, points(name))).collect()
}

/// For each tool that was called, the share of its calls that failed.
fn tool_errors(run: &Run) -> Vec<(&str, Vec<Point>)> {
    let names: BTreeSet<&str> = run.steps.iter().flat_map(|step| step.tools.keys().map(String::as_str)).collect();
    let share = |step: &StepMetrics, name: &str| {
        step.tools.get(name).filter(|own| own.calls > 0).map(|own| own.errors as f64 / own.calls as f64)
    };
    let points = |name: &str| curve([run.steps.iter().map(|step| (step.step as f64, share(step, name))).collect()]);
    names.into_iter().map(|name| (name, points(name))).collect()
}

pub fn page(run: &Run) -> Result<Page> {
    let (config, summary, runs) = (&run.config, run.summary(), std::slice::from_ref(run));
    let chart = |name, title, x, series: Vec<(&str, Vec<Point>)>| {
        let series = series.into_iter().map(|(label, points)| (label.to_owned(), points)).collect();
        Chart { name, title, x, series, from_zero: !name.starts_with("reward"), ..Chart::default() }.draw()
    };
    let steps = |name, title, metrics: &[Metric]| {
        chart(name, title, "step", metrics.iter().map(|m| (m.0, by_step(runs, *m))).collect())
    };
    let means = |metric| by_step(runs, ("", metric));
    let largest = |metric: fn(&StepMetrics) -> Option<f64>| {
        peaks([run.steps.iter().map(|step| (step.step as f64, metric(step))).collect()])
    };
    let section = |title: &str, note: &str, plots: Vec<Option<Figure>>| Section {
        title: title.into(),
        note: note.into(),
        plots: plots.into_iter().flatten().collect(),
        ..Section::default()
    };
    let rewards = |training, x| vec![("training", training), ("held out", held_out(runs, x))];
    let clips = run.steps.iter().any(|step| step.clip_share > Some(0.0));
    let learning = vec![
        chart(
            "reward",
            "Reward against steps",
            "step",
            rewards(by_step(runs, ("", |s| Some(s.reward))), |e| e.step as f64),
        )?,
        chart("reward-time", "Reward against wall time", "seconds", rewards(reward_by_time(runs), |e| e.time_s))?,
        steps("entropy", "Entropy, nats a token", &[("", |s| Some(s.entropy))])?,
        steps("length", "Completion length, tokens", &[("", |s| Some(s.length))])?,
        steps("policy-loss", "Loss", &[("", |s| s.loss)])?,
        chart(
            "grad-norm",
            "The gradient's norm, before clipping",
            "step",
            vec![
                ("mean", [means(|s| s.grad_norm), supervised(runs, |s| s.grad_norm)].concat()),
                ("largest", largest(|s| s.grad_norm)),
            ],
        )?,
        chart("tool-errors", "Share of each tool's calls that failed", "step", tool_errors(run))?,
        steps("kl", "KL to the starting model, nats a token", &[("", |s| s.kl)])?,
        chart("scores", "Each reward", "step", scores(run))?,
        steps(
            "clipping",
            "Share of tokens clipped",
            &[("below", |s| s.clip_low_share), ("above", |s| s.clip_high_share)],
        )?
        .filter(|_| clips),
        steps(
            "signal",
            "Samples with little to teach",
            &[("in groups of equal rewards", |s| s.zero_variance_share), ("unfinished", |s| Some(s.truncated_share))],
        )?,
        steps(
            "critic",
            "The critic",
            &[
                ("value loss", |s| s.value_loss),
                ("explained variance", |s| s.explained_variance.map(|share| share.max(-1.0))),
            ],
        )?,
        chart(
            "loss",
            "Loss, nats",
            "step",
            vec![("training", supervised(runs, |s| s.loss)), ("held out", supervised(runs, |s| s.held_out_loss))],
        )?,
        chart("accuracy", "Held-out accuracy", "step", vec![("", supervised(runs, |s| s.accuracy))])?,
    ];
    let staleness = vec![
        chart(
            "lag",
            "Lag, versions",
            "step",
            vec![
                ("mean", means(|s| s.lag_mean)),
                ("largest", largest(|s| s.lag_max.map(|lag| lag as f64))),
                ("bound", largest(|s| s.staleness.map(|bound| bound as f64))),
            ],
        )?,
        chart(
            "mismatch",
            "Sampler-learner mismatch, nats",
            "step",
            vec![("mean", means(|s| s.logprob_gap_mean)), ("largest", largest(|s| s.logprob_gap_max))],
        )?,
        steps("masked", "Share of tokens outside the trust region", &[("", |s| s.trust_masked_share)])?,
        steps("step-scale", "Size of an update, as the trust region scales it", &[("", |s| s.trust_step_scale)])?,
        chart("mismatch-lag", "Mismatch against lag, nats", LAG, vec![("", by_lag(runs, |s| s.logprob_gap_mean))])?,
        chart("masked-lag", "Masked share against lag", LAG, vec![("", by_lag(runs, |s| s.trust_masked_share))])?,
    ];
    let time = vec![
        timeline(run)?,
        steps(
            "idle",
            "Share of time spent waiting",
            &[("learners", |s| Some(s.learner_idle)), ("rollout servers", |s| s.rollout_idle)],
        )?,
        steps(
            "sync",
            "Weights sent in a step, MB",
            &[("", |s| s.sync_bytes.filter(|sent| *sent > 0).map(|sent| sent as f64 / 1e6))],
        )?,
    ];
    let figures = [
        ("steps", Some(summary.steps as f64), 0),
        ("first reward", summary.first_reward, 3),
        (if summary.steps < config.steps { "latest reward" } else { "final reward" }, summary.reward, 3),
        (
            if config.from.is_empty() { "held out, untrained" } else { "held out, at the start" },
            summary.start_reward,
            3,
        ),
        ("held-out reward", summary.held_out_reward, 3),
        ("held-out accuracy", summary.accuracy, 3),
        ("tokens a second", summary.tokens_per_s, 0),
        ("mean lag", summary.lag_mean, 2),
        ("seconds", summary.time_s, 1),
    ];
    let layout = match (run.supervised.is_empty(), config.single_node) {
        (false, _) => "supervised".into(),
        (_, true) => format!("one process, k = {}", config.staleness),
        _ => format!("rollout servers {}, learners {}, k = {}", config.rollouts, config.learners, config.staleness),
    };
    Ok(Page {
        title: format!("Run {}", run.folder.canonicalize()?.file_name().unwrap_or_default().display()),
        subtitle: format!("{} on {}: {layout}, {} on {}", config.model, config.data, config.precision, config.device),
        figures: figures
            .into_iter()
            .filter_map(|(label, value, places)| Some((label, format!("{:.places$}", value?))))
            .collect(),
        findings: run.warnings().iter().map(|warning| format!("Warning at {warning}")).collect(),
        sections: vec![
            section(
                "Learning",
                "Long curves are averaged over stretches of steps. A largest value stays the largest of its stretch.",
                learning,
            ),
            section(
                "Staleness",
                "Mismatch is the gap between a token's log-probability as drawn and under the learner. \
                 Against lag, the band reaches from the lowest step to the highest.",
                staleness,
            ),
            section("Where the time went", "The learners move in step, so they share a row. Grey is waiting.", time),
            samples(run)?,
        ],
        config: Some(config.without_keys().to_toml()),
    })
}

/// A dozen steps from the middle of the run, since more would blur.
fn timeline(run: &Run) -> Result<Option<Figure>> {
    let first = run.steps.len().saturating_sub(12) / 2;
    let Some(last) = run.steps.iter().skip(first).take(12).next_back() else { return Ok(None) };
    let window = [first.checked_sub(1).map_or(0.0, |before| run.steps[before].time_s), last.time_s];
    let mut rows: BTreeMap<(Role, u32), Vec<[f64; 2]>> = BTreeMap::new();
    for span in Span::read_all(&run.folder)? {
        let visible = span.end_s > window[0] && span.start_s < window[1];
        rows.entry((span.role(), span.rank)).or_default().extend(visible.then_some([span.start_s, span.end_s]));
    }
    let row = |((role, rank), stretches)| match role {
        Role::Learner => ("learners".to_owned(), 0, stretches),
        Role::Rollout => (format!("rollout {rank}"), 1, stretches),
    };
    let (rows, title) = (
        rows.into_iter().map(row).collect::<Vec<_>>(),
        format!("Who worked when, steps {} to {}", run.steps[first].step, last.step),
    );
    (!rows.is_empty()).then(|| chart::timeline(&title, &rows, window)).transpose()
}

fn samples(run: &Run) -> Result<Section> {
    let (all, last) = (SampleRecord::read_all(&run.folder)?, run.steps.len() as u64);
    let mut steps = Vec::from([1, last.div_ceil(2), last].map(|own| run.config.first_version() + own));
    steps.dedup();
    let shown = steps.into_iter().flat_map(|step| all.iter().filter(move |sample| sample.step == step).take(8));
    // A copy of the folder may have left them behind.
    let read = |name: &String| std::fs::read(run.folder.join(IMAGES_FOLDER).join(Path::new(name).file_name()?)).ok();
    let of_sample = |own: &SampleRecord| {
        Vec::from_iter(own.images.iter().filter_map(read).map(|file| BASE64_STANDARD.encode(file)))
    };
    let images = Some(Vec::from_iter(shown.clone().map(of_sample))).filter(|all| all.iter().any(|own| !own.is_empty()));
    let rows = shown.map(|s| {
        vec![
            s.step.to_string(),
            s.prompt.clone(),
            if s.messages.is_empty() { s.completion.clone() } else { turn_by_turn(&s.messages) },
            s.answer.clone(),
            s.reward.map_or("none".into(), |reward| reward.to_string()),
            s.advantage.map(|advantage| format!("{advantage:.2}")).unwrap_or_default(),
        ]
    });
    let header = ["step", "prompt", "completion", "answer", "reward", "advantage"].map(String::from);
    Ok(Section {
        title: "Samples".into(),
        note: "From the first step, the middle one and the last.".into(),
        table: [header.into()].into_iter().chain(rows).collect(),
        images: images.unwrap_or_default(),
        plots: Vec::new(),
    })
}

/// An episode's messages, each after its role.
fn turn_by_turn(messages: &[Value]) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let turn = |message: &Value| {
        let calls = message["tool_calls"].as_array().into_iter().flatten().map(|call| &call["function"]);
        let calls = calls.map(|call| format!("calls {}({})", text(&call["name"]), call["arguments"]));
        let thought = message["reasoning_content"].as_str().map(|thought| format!("<think>{thought}</think>"));
        let lines = thought.into_iter().chain([text(&message["content"])]).chain(calls).filter(|line| !line.is_empty());
        format!("{}: {}", text(&message["role"]), lines.collect::<Vec<_>>().join("\n"))
    };
    messages.iter().map(turn).collect::<Vec<_>>().join("\n")
}
