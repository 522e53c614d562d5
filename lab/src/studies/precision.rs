//! Compares precisions across seeds, on what each run learned, what it forgot, and how its weights moved.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, json};
use stagger_common::Config;
use stagger_common::config::{Overrides, Precision};
use stagger_common::files::{read_json, write_json};
use stagger_common::records::MODEL_FOLDER;
use stagger_model::Source;
use tch::Kind;

use super::{Analysis, Evaluation, Method, Runner, Study, Training, plot, recipe, tabled};
use crate::Run;
use crate::compare::{Comparison, Difference, ETA, compare};
use crate::evaluation::TaskResult;
use crate::report::chart::Chart;
use crate::statistics::{Contrast, Estimate};
use crate::sweep::{Arm, Sweep};

pub const STUDY: Study = Study {
    name: "precision",
    title: "Precision",
    question: "Do fp32, bf16, pure bf16 and an int8 sampler learn, forget and change weights alike?",
    method: Method::Trains(&Precisions),
};

struct Precisions;

impl Training for Precisions {
    fn recipe(&self) -> &'static [(&'static str, &'static str)] {
        recipe!("precision": "runs.csv", "settings.toml", "base.toml")
    }

    fn analyse(&self, sweep: &Sweep, folder: &Path) -> Result<Analysis> {
        analyse(sweep, &sweep.arms(folder)?, folder)
    }

    fn seeds(&self) -> u32 {
        5
    }

    fn check(&self, settings: &mut Overrides, _: &Path, runner: &dyn Runner) -> Result<()> {
        let config = runner.inspect(settings)?.config;
        if config.eval.every == 0 && config.eval.data.is_empty() && !config.data.is_built_in() {
            // A run holds rows of a file out only if it evaluates.
            settings.insert("eval.every", config.steps as i64)?;
        }
        Ok(())
    }

    /// The built-in model first learns other tasks too, so that it has skills to lose.
    fn prepare(&self, settings: &mut Overrides, recipe: &Path, folder: &Path, runner: &dyn Runner) -> Result<()> {
        if settings.resolve()?.model != Source::TINY {
            return Ok(());
        }
        let base = runner.fine_tune(Overrides::from_file(&recipe.join("base.toml"))?, &folder.join("base"))?;
        settings.insert("model", &*base.to_string_lossy())
    }

    fn stages(&self) -> &'static [&'static str] {
        &["evaluate", "sparsity"]
    }

    fn measure(&self, sweep: &Sweep, folder: &Path, stage: Option<&str>, runner: &dyn Runner) -> Result<()> {
        let arms = sweep.arms(folder)?;
        for run in arms.iter().flat_map(|arm| &arm.runs).filter(|run| run.folder.join(MODEL_FOLDER).exists()) {
            let model = run.folder.join(MODEL_FOLDER).to_string_lossy().into_owned();
            let is_due = |own, file: &str| stage.map_or(!run.folder.join(file).exists(), |stage| stage == own);
            if is_due("evaluate", EVALUATION_FILE) {
                write_json(&run.folder.join(EVALUATION_FILE), &evaluate(run, &model, runner)?)?;
            }
            if is_due("sparsity", COMPARISON_FILE) {
                let found = compare(&Source::open(&run.config.model)?, &Source::open(&model)?, Kind::BFloat16, ETA)?;
                write_json(&run.folder.join(COMPARISON_FILE), &found)?;
            }
        }
        Ok(())
    }
}

/// Every model is measured in fp32 and with the same draws, so that only its weights differ.
fn evaluate(run: &Run, model: &str, runner: &dyn Runner) -> Result<Vec<TaskResult>> {
    let eval = &run.config.eval;
    let config = Config {
        model: model.into(),
        group_size: eval.samples,
        temperature: eval.temperature,
        seed: 0,
        precision: Precision::Fp32,
        ..run.config.clone()
    };
    let own_task = if eval.data.is_empty() { &run.config.data } else { &eval.data }.as_str();
    let of_task = |(index, task): (usize, &str)| {
        let on_task = index == 0;
        let mut settings = config.to_overrides();
        settings.insert("data", task)?;
        if !on_task {
            settings =
                settings.then(&Overrides::from_toml("reward = 'math'\nprompts = {column = '', answer_column = ''}")?);
        }
        let held_out_only = on_task && eval.every > 0;
        runner.evaluate(&Evaluation {
            settings,
            base: &run.config.model,
            on_task,
            held_out_only,
            most_rows: eval.prompts,
        })
    };
    [own_task, "subtraction", "reversal"].into_iter().enumerate().map(of_task).collect()
}

/// What the stages leave in each run's folder.
pub const EVALUATION_FILE: &str = "evaluation.json";
pub const COMPARISON_FILE: &str = "comparison.json";

fn comparison(run: &Run) -> Option<Comparison> {
    read_json(&run.folder.join(COMPARISON_FILE)).ok()
}

/// A run's figures by name, as far as its stages have gone.
fn measures(run: &Run) -> Vec<(String, f64)> {
    let mut found = Vec::new();
    for task in read_json::<Vec<TaskResult>>(&run.folder.join(EVALUATION_FILE)).unwrap_or_default() {
        let name = if task.on_task { "on-task" } else { &task.task };
        let change = task.change.and_then(|change| change.mean.or(change.greedy));
        for (measure, value) in
            [("score", task.scores.mean.or(task.scores.greedy)), ("change", change), ("KL", task.kl)]
        {
            found.extend(value.map(|value| (format!("{name} {measure}"), value.mean)));
        }
    }
    if let Some(Comparison { overall, .. }) = comparison(run) {
        found.extend([("sparsity".into(), overall.sparsity), ("relative update".into(), overall.relative_update)]);
    }
    found
}

pub fn analyse(sweep: &Sweep, arms: &[Arm], folder: &Path) -> Result<Analysis> {
    let (mut names, mut values) = (Vec::<String>::new(), BTreeMap::<(String, usize), Vec<f64>>::new());
    for (index, arm) in arms.iter().enumerate() {
        for (name, value) in arm.runs.iter().flat_map(measures) {
            names.extend((!names.contains(&name)).then(|| name.clone()));
            values.entry((name, index)).or_default().push(value);
        }
    }
    let of = |name: &String, arm: usize| values.get(&(name.clone(), arm)).map_or(&[][..], Vec::as_slice);
    let (mut table, mut means, mut tests, mut findings) = (Vec::new(), Map::new(), Vec::new(), Vec::new());
    for name in &names {
        let estimates =
            || arms.iter().enumerate().map(|(index, arm)| (arm.name.clone(), Estimate::of(of(name, index))));
        let cells = estimates().map(|(arm, estimate)| (arm, estimate.map(|estimate| format!("{estimate:.3}"))));
        table.push([("measure".to_owned(), Some(name.clone()))].into_iter().chain(cells).collect());
        means.insert(name.clone(), estimates().map(|(arm, estimate)| (arm, json!(estimate))).collect());
    }
    for (index, arm) in arms.iter().enumerate().skip(1) {
        let (mut differing, before) = (Vec::new(), tests.len());
        for (name, found) in names.iter().filter_map(|name| Some((name, Contrast::of(of(name, index), of(name, 0))?))) {
            let Contrast { difference, t, p, d } = found;
            tests.push(json!({"arm": arm.name, "against": arms[0].name, "measure": name, "difference": difference, "welch_t": t, "p": p, "cohens_d": d}));
            differing.extend((p < 0.05).then(|| format!("{name} ({difference:+.3}, p = {p:.1e})")));
        }
        let (pair, count) = (format!("{} against {}", arm.name, arms[0].name), tests.len() - before);
        findings.push(match &differing[..] {
            _ if count == 0 => format!("{pair}: nothing can be tested until two seeds of each are evaluated."),
            [] => format!("{pair}: none of {count} measures differs at p < 0.05."),
            some => format!(
                "{pair}: {} of {count} measures differ at an uncorrected p < 0.05: {}.",
                some.len(),
                some.join(", ")
            ),
        });
    }
    let skipped = sweep.experiments.iter().filter(|run| !run.folder(folder).join(MODEL_FOLDER).exists());
    let skipped: Vec<&str> = skipped.map(|run| &*run.id).collect();
    findings.extend((!skipped.is_empty()).then(|| format!("Skipped for having no model: {}.", skipped.join(", "))));

    let compared: Vec<Vec<Comparison>> =
        arms.iter().map(|arm| arm.runs.iter().filter_map(comparison).collect()).collect();
    let layers: Vec<String> =
        compared.iter().flatten().take(1).flat_map(|first| &first.layers).map(|layer| layer.layer.clone()).collect();
    let by_layer = |name, title, figure: fn(&Difference) -> f64| {
        let point = |runs: &[Comparison], at: usize| {
            let values: Vec<f64> = runs.iter().filter_map(|run| run.layers.get(at).map(figure)).collect();
            Some((at as f64, crate::statistics::Spread::of(values)?))
        };
        let series = arms
            .iter()
            .zip(&compared)
            .map(|(arm, runs)| (arm.name.clone(), (0..layers.len()).filter_map(|at| point(runs, at)).collect()));
        let categories = if layers.len() <= 8 { &layers[..] } else { &[] };
        Chart {
            name,
            title,
            x: "layer, from the embedding to the output",
            categories,
            series: series.collect(),
            from_zero: true,
        }
        .draw()
    };
    let plots = vec![
        by_layer("sparsity", "Share of weights unchanged in bf16", |layer| layer.sparsity)?,
        by_layer("updates", "Size of the update, relative to the weights", |layer| layer.relative_update)?,
        plot(arms, "reward", "Training reward", |step| Some(step.reward))?,
        plot(arms, "mismatch", "Sampler-learner mismatch, nats", |step| step.logprob_gap_mean)?,
    ];
    let mut analysis =
        Analysis::new(findings, table, json!({"measures": means, "tests": tests, "skipped": skipped}), plots);
    analysis.sections[1].note = "Means across seeds, with 95% intervals.".into();
    analysis.sections.push(tabled("Welch's tests", &tests));
    Ok(analysis)
}
