//! `launch study`: a recipe run as a sweep, with whatever comes before and after it, and then its analysis.

mod asked;
mod recipe;
mod runner;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use asked::Asked;
use recipe::Recipe;
use runner::Launcher;
use serde_json::json;
use stagger_common::config::Overrides;
use stagger_common::files::write_json;
use stagger_common::records::CONFIG_FILE;
use stagger_lab::report;
use stagger_lab::studies::{Analysis, Calculation, Method, STUDIES, Study, Training};
use stagger_lab::sweep::{MANIFEST_FILE, SUMMARY_FILE, Sweep};

use crate::console::failure::preflight;
use crate::console::output;
use crate::sweep::{self, Options, Request};
use crate::train::run_folder;

/// The stages before and after a study's own.
const TRAIN: &str = "train";
const ANALYSE: &str = "analyse";

#[derive(clap::Args)]
pub struct Arguments {
    /// The study; with none, they are listed
    name: Option<String>,
    /// Write the study's recipe into this new folder, to be changed, and run nothing
    #[arg(long, value_name = "DIR", requires = "name")]
    copy: Option<PathBuf>,
    /// Run the recipe in this folder in place of the study's own
    #[arg(long, value_name = "DIR", conflicts_with = "copy")]
    from: Option<PathBuf>,
    /// Run only this stage of a study that has stages: `train`, one of its own, or `analyse`
    #[arg(long, requires = "out")]
    stage: Option<String>,
    #[command(flatten)]
    options: Options,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { name, copy, from, stage, options } = arguments;
    let Some(name) = name else {
        let studies =
            Vec::from_iter(STUDIES.iter().map(|study| json!({"study": study.name, "question": study.question})));
        return if options.json { output::line(json!(studies)) } else { output::table(&studies) };
    };
    let out = run_folder::choose(options.out.as_deref());
    let (study, given) = preflight(|| {
        let study = Study::named(name)?;
        ensure!(from.is_none() || study.training().is_ok(), "`{name}` trains nothing; leave out `--from`");
        stage.as_deref().map_or(Ok(()), |stage| check_stage(study, stage))?;
        Ok((study, options.settings.overrides()?))
    })?;
    if let Some(folder) = copy {
        preflight(|| {
            ensure!(!folder.exists(), "{} exists; give `--copy` a new folder", folder.display());
            Recipe::place(study.training()?, None, folder)
        })?;
        say!("change its files, then run `launch study {name} --from {}`", folder.display());
        return Ok(());
    }
    let later_stage = stage.as_deref().filter(|stage| *stage != TRAIN);
    let earlier = preflight(|| {
        let earlier = out.join(MANIFEST_FILE).exists().then(|| Sweep::open(&out)).transpose()?;
        let goes_on = options.resume || later_stage.is_some();
        let is_another = earlier.as_ref().is_some_and(|earlier| earlier.study.as_ref() != Some(name));
        if !goes_on || is_another || out.join(CONFIG_FILE).exists() {
            run_folder::check_unused(&out)?;
        }
        Ok(earlier)
    })?;
    match (study.method, later_stage) {
        (Method::Calculates(calculation), _) => calculate(study, calculation, &given, options, &out),
        (Method::Trains(training), None) => train(name, training, arguments, &given, earlier.as_ref(), &out),
        (Method::Trains(training), Some(stage)) => {
            let sweep = preflight(|| Sweep::open(&out))?;
            if given != Overrides::default() || !options.seeds.is_empty() {
                say!("this stage takes its runs and their settings from {}, and not from the flags", out.display());
            }
            if options.dry_run {
                let runs = sweep.experiments.len();
                return output::fields(options.json, &json!({"study": name, "runs": runs, "out": out}));
            }
            training.measure(&sweep, &out, Some(stage), &Launcher { options, out: &out })?;
            say!("report: {}", report::write(&out)?.display());
            publish(&training.analyse(&sweep, &out)?, options.json, &out)
        }
    }
}

fn check_stage(study: &Study, stage: &str) -> Result<()> {
    let own = study.training().map(|training| training.stages()).unwrap_or_default();
    ensure!(!own.is_empty(), "`{}` has no stages; leave out `--stage`", study.name);
    let all = [&[TRAIN], own, &[ANALYSE]].concat();
    ensure!(all.contains(&stage), "`{}` has no stage `{stage}`; it has {}", study.name, all.join(", "));
    Ok(())
}

fn train(
    name: &str,
    study: &dyn Training,
    Arguments { from, stage, options, .. }: &Arguments,
    given: &Overrides,
    earlier: Option<&Sweep>,
    out: &Path,
) -> Result<()> {
    let mut options = options.clone();
    options.out = Some(out.into());
    let launcher = Launcher { options: &options, out };
    let scratch = tempfile::tempdir()?;
    let as_before = *given == Overrides::default() && options.seeds.is_empty() && from.is_none();
    let asked = preflight(|| Asked::new(given, &options.seeds, options.out.as_ref().filter(|_| options.resume)))?;
    // A resumed study keeps the recipe that it began with.
    let from = from.clone().or(Some(out.join("recipe")).filter(|own| options.resume && own.exists()));
    let request = |folder: &Path| {
        let recipe = preflight(|| Recipe::place(study, from.as_deref(), &folder.join("recipe")))?;
        asked.save(folder)?;
        let mut base = preflight(|| recipe.settings(&asked.settings()?))?;
        preflight(|| study.check(&mut base, &recipe.0, &launcher))?;
        if folder == out {
            study.prepare(&mut base, &recipe.0, out, &launcher)?;
        }
        let seeds = if asked.seeds.is_empty() { (1..=study.seeds()).collect() } else { asked.seeds.clone() };
        let rows = preflight(|| sweep::expand(recipe.rows(&base)?, &[], &seeds))?;
        anyhow::Ok(Request { rows, base, command: "train".into(), study: Some(name.into()) })
    };
    let request = match (earlier.is_some(), options.dry_run || options.list) {
        (true, _) if as_before => None,
        (_, true) => Some(request(scratch.path())?),
        _ => {
            // Bad settings are refused before anything is written.
            let trial = request(scratch.path())?;
            preflight(|| sweep::check(trial, 1, earlier))?;
            Some(request(out)?)
        }
    };
    sweep::execute(request, &options, |sweep, folder| {
        if stage.is_none() {
            study.measure(sweep, folder, None, &launcher)?;
        }
        publish(&study.analyse(sweep, folder)?, options.json, folder)
    })
}

fn calculate(
    study: &Study,
    calculation: &dyn Calculation,
    given: &Overrides,
    options: &Options,
    out: &Path,
) -> Result<()> {
    let analysis = preflight(|| {
        let read = calculation.settings();
        let unread = given.keys().find(|key| !read.contains(key));
        ensure!(unread.is_none(), "`{}` trains nothing, and of the settings reads only {read:?}", study.name);
        calculation.calculate(given, if options.seeds.is_empty() { &[0] } else { &options.seeds })
    })?;
    if options.dry_run || options.list {
        return output::fields(options.json, &json!({"study": study.name, "runs": 0, "out": out}));
    }
    let _lock = preflight(|| run_folder::lock(out))?;
    publish(&analysis, options.json, out)?;
    say!("report: {}", report::write_calculated(study.title, study.question, analysis, out)?.display());
    Ok(())
}

fn publish(Analysis { findings, table, summary, .. }: &Analysis, json: bool, folder: &Path) -> Result<()> {
    let mut summary = summary.clone();
    summary["findings"] = json!(findings);
    write_json(&folder.join(SUMMARY_FILE), &summary)?;
    if json {
        return output::line(summary);
    }
    output::table(table)?;
    output::line("")?;
    findings.iter().try_for_each(|finding| output::line(output::printable(finding)))
}
