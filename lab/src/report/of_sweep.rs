//! The page of a sweep: results against k, then learning curves for each family of settings.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;

use super::chart::{Chart, Figure, Point};
use super::of_run::{LAG, by_lag, by_step, held_out, reward_by_time, supervised};
use super::{Page, RANGES, Section};
use crate::answer::baseline;
use crate::statistics::{Spread, mean};
use crate::studies::{Study, tabled};
use crate::sweep::{Arm, Status, Sweep};
use crate::{Run, Summary};

const ANSWER: &str = "Rewards are held out. They and the speeds have 95% intervals over the seeds. A setting holds if its difference from the \
    synchronous runs is surely within a quarter of what those gained. The time is until its training reward first reached \
    their final one.";

/// Arms that differ only in their staleness.
struct Family<'a> {
    label: String,
    arms: Vec<&'a Arm>,
}

fn families(arms: &[Arm]) -> Vec<Family<'_>> {
    let mut seen = BTreeSet::new();
    let family = |first: &Arm| {
        let mut own: Vec<&Arm> = arms.iter().filter(|arm| arm.family == first.family).collect();
        own.sort_by_key(|arm| arm.config.staleness);
        let named =
            !first.name.is_empty() && arms.iter().all(|arm| (arm.name == first.name) == (arm.family == first.family));
        Family { label: if named { first.name.clone() } else { first.family.clone() }, arms: own }
    };
    arms.iter().filter(|arm| seen.insert(&arm.family)).map(family).collect()
}

pub fn page(sweep: &Sweep, folder: &Path) -> Result<Page> {
    let arms = sweep.arms(folder)?;
    let families = families(&arms);
    let bounds: Vec<_> = arms.iter().map(|arm| arm.config.staleness).collect::<BTreeSet<_>>().into_iter().collect();
    let answer = sweep.answer(&arms)?;
    let mut sections = vec![Section { note: ANSWER.into(), ..tabled("Against synchronous training", &answer.table()) }];
    if bounds.len() > 1 {
        sections.push(against_k(&families, &bounds)?);
        sections.push(against_lag(&families)?);
    }
    sections.push(Section {
        title: "Results".into(),
        note: "The mean across seeds, and their range.".into(),
        table: table(&families),
        ..Section::default()
    });
    if bounds.len() > 1 {
        let synchronous = |arm: &Arm| baseline(&arms, arm);
        for (index, Family { label, arms }) in families.iter().enumerate() {
            // Each bound has the same colour in every family.
            let shown = || arms.iter().copied().chain(synchronous(arms[0]));
            let runs = |bound| shown().find(|arm| arm.config.staleness == bound).map_or(&[][..], |arm| &arm.runs);
            let lines: Vec<_> = bounds.iter().map(|bound| (format!("k = {bound}"), runs(*bound))).collect();
            sections.push(curves(
                if label.is_empty() { "Learning" } else { label },
                &format!("-{}", index + 1),
                &lines,
            )?);
        }
    } else {
        let lines: Vec<_> = families.iter().map(|family| (family.label.clone(), &family.arms[0].runs[..])).collect();
        sections.push(curves("Learning", "", &lines)?);
    }
    let study = sweep.study.as_deref().map(Study::named).transpose()?;
    let analysis = study.map(|study| study.training()?.analyse(sweep, folder)).transpose()?.unwrap_or_default();
    if !analysis.sections.is_empty() {
        sections = analysis.sections;
    }
    sections.push(warnings(&arms));
    let unfinished = sweep.experiments.iter().filter(|experiment| experiment.status != Status::Done);
    let unfinished = unfinished
        .map(|e| vec![e.id.clone(), format!("{:?}", e.status).to_lowercase(), e.error.clone().unwrap_or_default()]);
    let table = [["id", "status", "error"].map(String::from).into()].into_iter().chain(unfinished).collect();
    sections.push(Section {
        title: "Unfinished runs".into(),
        note: "These are in no plot.".into(),
        table,
        ..Section::default()
    });

    let done: usize = arms.iter().map(|arm| arm.runs.len()).sum();
    let models: Vec<_> = arms
        .iter()
        .map(|arm| format!("{} on {}. ", arm.config.model, arm.config.data))
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    Ok(Page {
        title: match study {
            Some(study) => study.title.into(),
            None => format!("Sweep {}", folder.canonicalize()?.file_name().unwrap_or_default().display()),
        },
        subtitle: format!(
            "{}{done} of {} runs are done. Each has its own report, with its timeline and samples, under runs/.",
            models.concat(),
            sweep.experiments.len()
        ),
        findings: if study.is_some() { analysis.findings } else { answer.findings() },
        sections,
        ..Page::default()
    })
}

fn against_k(families: &[Family], bounds: &[stagger_common::config::Staleness]) -> Result<Section> {
    let categories: Vec<String> = bounds.iter().map(ToString::to_string).collect();
    let chart = |name, title, figure: fn(&Run) -> Option<f64>| {
        let point = |arm: &&Arm| {
            Some((
                bounds.binary_search(&arm.config.staleness).ok()? as f64,
                Spread::of(arm.runs.iter().filter_map(figure))?,
            ))
        };
        let series = families
            .iter()
            .map(|family| (family.label.clone(), family.arms.iter().filter_map(point).collect()))
            .collect();
        Chart { name, title, x: "staleness bound k", categories: &categories, series, from_zero: true }.draw()
    };
    let held_out = chart("reward-k", "Final held-out reward", |run| run.summary().held_out_reward)?;
    let plots = [
        if held_out.is_some() {
            held_out
        } else {
            chart("reward-k", "Final training reward", |run| run.summary().reward)?
        },
        chart("throughput-k", "Throughput, tokens a second", |run| run.summary().tokens_per_s)?,
        chart("lag-k", "Measured lag, versions", |run| run.summary().lag_mean)?,
        chart("mismatch-k", "Sampler-learner mismatch, nats", |run| {
            mean(run.steps.iter().filter_map(|s| s.logprob_gap_mean))
        })?,
    ];
    Ok(Section {
        title: "What k buys, and what it costs".into(),
        note: RANGES.into(),
        plots: plots.into_iter().flatten().collect(),
        ..Section::default()
    })
}

fn against_lag(families: &[Family]) -> Result<Section> {
    let chart = |name, title, metric| {
        let points = |family: &Family| by_lag(family.arms.iter().flat_map(|arm| &arm.runs), metric);
        let series = families.iter().map(|family| (family.label.clone(), points(family))).collect();
        Chart { name, title, x: LAG, series, from_zero: true, ..Chart::default() }.draw()
    };
    let plots = [
        chart("mismatch-lag", "Mismatch against lag, nats", |step| step.logprob_gap_mean)?,
        chart("masked-lag", "Masked share against lag", |step| step.trust_masked_share)?,
    ];
    Ok(Section {
        title: "What lag does to a step".into(),
        note: "Over all steps of all runs. Bands reach from the lowest step to the highest.".into(),
        plots: plots.into_iter().flatten().collect(),
        ..Section::default()
    })
}

fn warnings(arms: &[Arm]) -> Section {
    let mut table = vec![vec!["run".to_owned(), "warning".to_owned()]];
    for run in arms.iter().flat_map(|arm| &arm.runs) {
        let name = run.folder.file_name().unwrap_or_default().display().to_string();
        table.extend(run.warnings().into_iter().map(|warning| vec![name.clone(), warning]));
    }
    Section { title: "Warnings".into(), table, ..Section::default() }
}

fn curves(title: &str, suffix: &str, lines: &[(String, &[Run])]) -> Result<Section> {
    let chart = |name: &str, title, x, points: fn(&[Run]) -> Vec<Point>| -> Result<Option<Figure>> {
        let series = lines.iter().map(|(label, runs)| (label.clone(), points(runs))).collect();
        Chart { name: &format!("{name}{suffix}"), title, x, series, ..Chart::default() }.draw()
    };
    let plots = [
        chart("reward", "Training reward against steps", "step", |runs| by_step(runs, ("", |s| Some(s.reward))))?,
        chart("reward-time", "Training reward against wall time", "seconds", reward_by_time)?,
        chart("held-out", "Held-out reward", "step", |runs| held_out(runs, |evaluation| evaluation.step as f64))?,
        chart("held-out-time", "Held-out reward against wall time", "seconds", |runs| {
            held_out(runs, |evaluation| evaluation.time_s)
        })?,
        chart("mismatch", "Sampler-learner mismatch, nats", "step", |runs| {
            by_step(runs, ("", |s| s.logprob_gap_mean))
        })?,
        chart("loss", "Loss, nats", "step", |runs| supervised(runs, |s| s.loss))?,
        chart("accuracy", "Held-out accuracy", "step", |runs| supervised(runs, |s| s.accuracy))?,
    ];
    Ok(Section {
        title: title.into(),
        note: RANGES.into(),
        plots: plots.into_iter().flatten().collect(),
        ..Section::default()
    })
}

fn table(families: &[Family]) -> Vec<Vec<String>> {
    type Column = (&'static str, fn(&Summary) -> Option<f64>, usize);
    let mut columns: Vec<Column> = vec![
        ("final reward", |run| run.reward, 2),
        ("held out", |run| run.held_out_reward.or(run.accuracy), 2),
        ("loss", |run| run.loss, 3),
        ("tokens a second", |run| run.tokens_per_s, 0),
        ("mean lag", |run| run.lag_mean, 1),
        ("seconds", |run| run.time_s, 1),
    ];
    let arms = || families.iter().flat_map(|family| family.arms.iter().map(|arm| (&family.label, *arm)));
    columns.retain(|(_, figure, _)| arms().any(|(_, arm)| arm.spread(figure).is_some()));
    let header =
        ["settings", "k", "seeds"].into_iter().chain(columns.iter().map(|column| column.0)).map(String::from).collect();
    let rows = arms().map(|(label, arm)| {
        let cells = columns
            .iter()
            .map(|(_, figure, places)| arm.spread(figure).map(|s| format!("{s:.places$}")).unwrap_or_default());
        [label.clone(), arm.config.staleness.to_string(), arm.runs.len().to_string()].into_iter().chain(cells).collect()
    });
    [header].into_iter().chain(rows).collect()
}
