//! `launch study`: a recipe run as a sweep, with whatever comes before and after it, and then its analysis.

mod asked;
mod precision;
mod recipe;
mod rlhf;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use asked::Asked;
use precision::Stage;
use recipe::Recipe;
use serde_json::json;
use stagger_common::config::Overrides;
use stagger_common::files::write_json;
use stagger_common::records::CONFIG_FILE;
use stagger_lab::report;
use stagger_lab::study::best_of_n::Pool;
use stagger_lab::study::{Analysis, STUDIES, Study, best_of_n, tis};
use stagger_lab::sweep::{MANIFEST_FILE, SUMMARY_FILE, Sweep};
use stagger_learner::data::numbers;

use crate::failure::preflight;
use crate::sweep::{self, Options, Request};
use crate::{output, run_folder};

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
    /// Run only this stage of `precision`
    #[arg(long, requires = "out")]
    stage: Option<Stage>,
    #[command(flatten)]
    options: Options,
}

pub fn run(Arguments { name, copy, from, stage, options }: &Arguments) -> Result<()> {
    let Some(name) = name else {
        let studies = STUDIES.map(|study| json!({"study": study.name, "question": study.question}));
        return if options.json { output::line(json!(studies)) } else { output::table(&studies) };
    };
    let out = run_folder::choose(options.out.as_deref());
    let is_exact = ["tis", "best-of-n"].contains(&name.as_str());
    let (study, given) = preflight(|| {
        ensure!(from.is_none() || !is_exact, "`{name}` trains nothing; leave out `--from`");
        ensure!(stage.is_none() || name == "precision", "only `precision` has stages; leave out `--stage`");
        Ok((Study::named(name)?, options.settings.overrides()?))
    })?;
    if let Some(folder) = copy {
        preflight(|| {
            ensure!(!folder.exists(), "{} exists; give `--copy` a new folder", folder.display());
            Recipe::place(name, None, folder)
        })?;
        say!("change its files, then run `launch study {name} --from {}`", folder.display());
        return Ok(());
    }
    let earlier = preflight(|| {
        let earlier = out.join(MANIFEST_FILE).exists().then(|| Sweep::open(&out)).transpose()?;
        let goes_on = options.resume || stage.is_some_and(|stage| stage != Stage::Train);
        let is_another = earlier.as_ref().is_some_and(|earlier| earlier.study.as_ref() != Some(name));
        if !goes_on || is_another || out.join(CONFIG_FILE).exists() {
            run_folder::check_unused(&out)?;
        }
        Ok(earlier)
    })?;
    if is_exact {
        return calculate(study, &given, options, &out);
    } else if let Some(stage) = stage.filter(|stage| *stage != Stage::Train) {
        let sweep = preflight(|| Sweep::open(&out))?;
        if given != Overrides::default() || !options.seeds.is_empty() {
            say!("this stage takes its runs and their settings from {}, and not from the flags", out.display());
        }
        if options.dry_run {
            return output::fields(options.json, &json!({"study": name, "runs": sweep.experiments.len(), "out": out}));
        }
        precision::measure(&sweep, &out, Some(stage))?;
        say!("report: {}", report::write(&out)?.display());
        return publish(&study.analyse(&sweep, &out)?, options.json, &out);
    }

    let mut options = options.clone();
    options.out = Some(out.clone());
    let (scratch, as_before) =
        (tempfile::tempdir()?, given == Overrides::default() && options.seeds.is_empty() && from.is_none());
    let asked = preflight(|| Asked::new(&given, &options.seeds, options.resume.then_some(&out)))?;
    // A resumed study keeps the recipe that it began with.
    let from = from.clone().or(Some(out.join("recipe")).filter(|own| options.resume && own.exists()));
    let request = |folder: &Path, for_real: bool| {
        let recipe = preflight(|| Recipe::place(name, from.as_deref(), &folder.join("recipe")))?;
        asked.save(folder)?;
        let mut base = preflight(|| recipe.settings(&asked.settings()?))?;
        match study.name {
            "rlhf" => rlhf::prepare(&base, &recipe, for_real.then_some(&out))?,
            "precision" => precision::prepare(&mut base, &recipe, &options, for_real.then_some(&out))?,
            _ => {}
        }
        let usual = Vec::from_iter(1..=if name == "precision" { 5 } else { 3 });
        let rows = preflight(|| {
            sweep::expand(recipe.rows(&base)?, &[], if asked.seeds.is_empty() { &usual } else { &asked.seeds })
        })?;
        anyhow::Ok(Request { rows, base, command: "train".into(), study: Some(name.clone()) })
    };
    let request = match (earlier.is_some(), options.dry_run || options.list) {
        (true, _) if as_before => None,
        (_, true) => Some(request(scratch.path(), false)?),
        _ => {
            // Bad settings are refused before anything is written.
            let trial = request(scratch.path(), false)?;
            preflight(|| sweep::check(trial, 1, earlier.as_ref()))?;
            Some(request(&out, true)?)
        }
    };
    sweep::execute(request, &options, |sweep, folder| {
        match study.name {
            "rlhf" => rlhf::ask_each_model(sweep, folder)?,
            "precision" if stage.is_none() => precision::measure(sweep, folder, None)?,
            _ => {}
        }
        publish(&study.analyse(sweep, folder)?, options.json, folder)
    })
}

/// The studies that train nothing.
fn calculate(study: &Study, given: &Overrides, options: &Options, out: &Path) -> Result<()> {
    let analysis = preflight(|| {
        let (config, seeds) = (given.resolve()?, if options.seeds.is_empty() { &[0] } else { &options.seeds[..] });
        let read: &[&str] = if study.name == "tis" { &["tis_cap", "loss.tis_mask"] } else { &["data"] };
        let unread = given.keys().find(|key| !read.contains(key));
        ensure!(unread.is_none(), "`{}` trains nothing, and of the settings reads only {read:?}", study.name);
        match study.name {
            "tis" => tis::analyse(&config, seeds),
            _ if given.contains("data") => {
                best_of_n::analyse(vec![Pool { scores: numbers(&config.data, ["proxy", "gold"])?, name: config.data }])
            }
            _ => best_of_n::analyse(seeds.iter().flat_map(|seed| best_of_n::synthetic(*seed)).collect()),
        }
    })?;
    if options.dry_run || options.list {
        return output::fields(options.json, &json!({"study": study.name, "runs": 0, "out": out}));
    }
    let _lock = preflight(|| run_folder::lock(out))?;
    publish(&analysis, options.json, out)?;
    say!("report: {}", report::write_exact(study, analysis, out)?.display());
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
