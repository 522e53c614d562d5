//! `launch sweep`: many runs from a grid or a file, all checked before the first one starts.

mod check;
mod pool;
mod rows;
mod sheet;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
pub use check::check;
use check::{carry_over, take_up};
pub use rows::{Row, expand};
use serde_json::{Value, json};
pub use sheet::parse;
use stagger_common::config::{Overrides, keys};
use stagger_common::files::write_json;
use stagger_lab::report;
use stagger_lab::sweep::{Experiment, MANIFEST_FILE, SUMMARY_FILE, Status, Sweep};

use crate::console::failure::{Failure, preflight};
use crate::console::output;
use crate::console::settings::Settings;
use crate::train::run_folder;

#[derive(clap::Args)]
pub struct Arguments {
    /// A CSV with one experiment a row: id, name, phase, then settings by name
    file: Option<PathBuf>,
    /// A setting and its values, such as staleness=0,1,4; several grids multiply
    #[arg(long, value_name = "KEY=A,B")]
    grid: Vec<String>,
    /// The command of each run
    #[arg(long, value_parser = ["train", "sft", "dpo", "reward-model"], default_value = "train")]
    command: String,
    /// End when the program at the other end of standard input does.
    #[arg(long, hide = true)]
    tethered: bool,
    #[command(flatten)]
    options: Options,
}

/// What sweeps and studies have in common.
#[derive(Clone, clap::Args)]
pub struct Options {
    /// Run each experiment with each of these seeds
    #[arg(long, value_delimiter = ',')]
    pub seeds: Vec<u32>,
    /// The sweep's folder [default: runs/DATE-TIME]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Run only these experiments
    #[arg(long, value_delimiter = ',')]
    ids: Vec<String>,
    /// Run only the experiments of these phases
    #[arg(long, value_delimiter = ',')]
    phase: Vec<String>,
    /// List the experiments, and run nothing
    #[arg(long)]
    pub list: bool,
    /// Check every experiment, say which would run, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Stop a run after this long, keeping its checkpoint
    #[arg(long, value_name = "SECONDS", value_parser = |text: &str| text.parse().ok().filter(|s: &f64| *s > 0.0).ok_or("give seconds above 0"))]
    timeout: Option<f64>,
    /// Go on with the sweep in --out: run only what is unfinished or changed
    #[arg(long, requires = "out")]
    pub resume: bool,
    /// Runs at a time, each on its own cores and GPUs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    parallel: u16,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub settings: Settings,
}

/// The experiments that a command asks for.
pub struct Request {
    pub rows: Vec<Row>,
    /// Lies under each row's own settings.
    pub base: Overrides,
    pub command: String,
    pub study: Option<String>,
}

pub fn run(Arguments { file, grid, command, tethered, options }: &Arguments) -> Result<()> {
    if *tethered {
        crate::console::signals::stay_tethered(None)?;
    }
    let request = preflight(|| {
        let base = options.settings.for_training()?;
        if file.is_none() && grid.is_empty() && options.seeds.is_empty() {
            ensure!(options.resume, "there is nothing to sweep; give a CSV file, `--grid key=a,b` or `--seeds`");
            ensure!(base == Overrides::default(), "to change a sweep's settings, give its file or its grid again too");
            return Ok(None);
        }
        let rows = file.as_deref().map_or(Ok(vec![Row::default()]), sheet::read)?;
        Ok(Some(Request {
            rows: rows::expand(rows, grid, &options.seeds)?,
            base,
            command: command.clone(),
            study: None,
        }))
    })?;
    execute(request, options, |sweep, folder| {
        let mut rows: Vec<Value> = sweep.rows(folder)?.into_iter().map(Value::from).collect();
        let answer = sweep.answer(&sweep.arms(folder)?)?;
        write_json(&folder.join(SUMMARY_FILE), &answer)?;
        if options.json {
            return output::line(json!(rows));
        }
        rows.iter_mut().filter_map(Value::as_object_mut).for_each(|row| drop(row.shift_remove("error")));
        output::table(&rows)?;
        if !answer.settings.is_empty() {
            output::line("\nHeld-out rewards and speeds, with 95% intervals over the seeds")?;
            output::table(&answer.table())?;
        }
        answer.findings().iter().try_for_each(|finding| output::line(format!("\n{}", output::printable(finding))))
    })
}

/// Runs what is asked or, with no request, what the folder lists. Then `conclude` prints the results.
pub fn execute(
    request: Option<Request>,
    options: &Options,
    conclude: impl FnOnce(&Sweep, &Path) -> Result<()>,
) -> Result<()> {
    let out = run_folder::choose(options.out.as_deref());
    if let Some(Request { rows, .. }) = request.as_ref().filter(|_| options.list) {
        let chosen = preflight(|| options.select(rows.iter().map(|row| (&row.id, &row.phase))))?;
        let listed = |&index: &usize| {
            let Row { id, name, phase, cells, .. } = &rows[index];
            let settings: Vec<_> = cells.iter().map(|(key, value)| format!("{key}={value}")).collect();
            json!({"id": id, "name": name, "phase": phase, "settings": keys::hidden(&settings.join(" "))})
        };
        return options.print(&chosen.iter().map(listed).collect::<Vec<_>>());
    }
    let (mut sweep, changed, chosen, shares) = preflight(|| {
        let earlier = out.join(MANIFEST_FILE).exists().then(|| Sweep::open(&out)).transpose()?;
        ensure!(
            earlier.is_none() || options.resume,
            "{} already holds a sweep; choose another `--out`, or add `--resume`",
            out.display()
        );
        if earlier.is_none() {
            run_folder::check_unused(&out)?;
        }
        let (sweep, changed) = match request {
            Some(request) => {
                carry_over(check(request, options.parallel.into(), earlier.as_ref())?, earlier.as_ref(), &out)?
            }
            None => {
                let earlier =
                    earlier.with_context(|| format!("{} holds no sweep to resume; check `--out`", out.display()))?;
                (take_up(earlier, &out)?, Vec::new())
            }
        };
        let chosen = options.select(sweep.experiments.iter().map(|experiment| (&experiment.id, &experiment.phase)))?;
        let shares = pool::shares(&sweep, options.parallel.into())?;
        Ok((sweep, changed, chosen, shares))
    })?;
    if options.dry_run || options.list {
        let planned = |&index: &usize| {
            let Experiment { id, name, phase, status, .. } = &sweep.experiments[index];
            json!({"id": id, "name": name, "phase": phase, "status": status, "would_run": *status != Status::Done})
        };
        return options.print(&chosen.iter().map(planned).collect::<Vec<_>>());
    }

    let _lock = preflight(|| run_folder::lock(&out))?;
    for folder in changed {
        let mut names = (1..).map(|count| PathBuf::from(format!("{}~{count}", folder.display())));
        let aside = names.find(|path| !path.exists()).expect("the names are endless");
        say!("{} was run with other settings, and is kept as {}", folder.display(), aside.display());
        std::fs::rename(folder, aside)?;
    }
    sweep.save(&out)?;
    let interrupted = pool::run(&mut sweep, &out, &chosen, shares, options.timeout)?;
    conclude(&sweep, &out)?;
    say!("report: {}", report::write(&out)?.display());
    if interrupted {
        bail!(Failure::resumable(&out));
    }
    let failed = chosen.iter().filter(|index| sweep.experiments[**index].status != Status::Done).count();
    ensure!(
        failed == 0,
        "{failed} of {} runs did not finish; results.csv has their errors, and `--resume` tries them again",
        chosen.len()
    );
    Ok(())
}

impl Options {
    /// For a sweep of its own that prepares for this one, and is done only once.
    pub fn preparing(&self, out: PathBuf) -> Self {
        Self { out: Some(out), resume: true, ids: Vec::new(), phase: Vec::new(), timeout: None, ..self.clone() }
    }

    /// The places of the chosen among experiments given as (id, phase).
    fn select<'a>(&self, experiments: impl Iterator<Item = (&'a String, &'a String)> + Clone) -> Result<Vec<usize>> {
        // An id also names the runs that `--grid` and `--seeds` make of its row.
        let names = |wanted: &String, id: &String| {
            id.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with(rows::JOINT))
        };
        for wanted in &self.ids {
            ensure!(
                experiments.clone().any(|(id, _)| names(wanted, id)),
                "no experiment has the id `{wanted}`; see `--list`"
            );
        }
        for wanted in &self.phase {
            ensure!(
                experiments.clone().any(|(_, phase)| phase.eq_ignore_ascii_case(wanted)),
                "no experiment has the phase `{wanted}`; see `--list`"
            );
        }
        let chosen = experiments.enumerate().filter(|(_, (id, phase))| {
            (self.ids.is_empty() || self.ids.iter().any(|wanted| names(wanted, id)))
                && (self.phase.is_empty() || self.phase.iter().any(|wanted| phase.eq_ignore_ascii_case(wanted)))
        });
        let chosen: Vec<usize> = chosen.map(|(index, _)| index).collect();
        ensure!(!chosen.is_empty(), "no experiment has both one of those ids and one of those phases; see `--list`");
        Ok(chosen)
    }

    fn print(&self, rows: &[Value]) -> Result<()> {
        if self.json { output::line(json!(rows)) } else { output::table(rows) }
    }
}
