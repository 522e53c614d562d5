//! The command line. The flags for settings are made from their declarations.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches, Parser, Subcommand};
use stagger_common::config::{Overrides, Setting, Term};

use crate::commands::{compare, doctor, eval, generate, plan, score, simulate};
use crate::{access, cluster, help, study, sweep};

/// Post-trains a language model with reinforcement learning, under a staleness bound
#[derive(Parser)]
#[command(name = "launch", version, args_conflicts_with_subcommands = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub train: RunArgs,
}

impl Cli {
    pub fn from_arguments() -> Self {
        Self::from_arg_matches(&help::command().get_matches()).unwrap_or_else(|error| error.exit())
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Train once for each row of a CSV or each point of a grid, and report
    Sweep(sweep::Arguments),
    /// Run a ready-made experiment, and report what it shows
    Study(study::Arguments),
    /// Draw the report of a run or a sweep again
    Report {
        dir: PathBuf,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
    /// Predict throughput and lag for each staleness bound
    Simulate(simulate::Arguments),
    /// Predict the memory that each role needs
    Plan(plan::Arguments),
    /// Fine-tune a model on answers, conversations or plain text
    Sft(RunArgs),
    /// Train a reward model on preferred and rejected answers, or on rankings
    RewardModel(RunArgs),
    /// Measure a model on tasks, with intervals, and against a base
    Eval(eval::Arguments),
    /// Measure how many weights changed between two models, and by how much
    Compare(compare::Arguments),
    /// Score the completions in a file with a reward
    Score(score::Arguments),
    /// Complete each prompt of a file
    Generate(generate::Arguments),
    /// Be one learner of a run on several hosts, under torchrun or Slurm
    Learner(RunArgs),
    /// Be one rollout server, for a learner on any host
    Rollout(cluster::rollout::Arguments),
    /// Write or submit a Slurm batch script for a run
    Slurm(cluster::slurm::Arguments),
    /// List every setting, with its default
    Settings,
    /// Print a script that completes commands and flags in your shell
    Completions { shell: clap_complete::Shell },
    /// Check libtorch, the devices and the kernels, and run a collective between processes
    Doctor(doctor::Arguments),
    #[command(hide = true)]
    Probe { request: String },
    #[command(hide = true)]
    Worker { assignment: String },
}

#[derive(Args)]
pub struct RunArgs {
    /// The run's folder, which is never overwritten [default: runs/DATE-TIME]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Go on with the run in --out, from its newest whole checkpoint
    #[arg(long, requires = "out")]
    pub resume: bool,
    /// Print the resolved settings, the placement and the first prompt, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    /// End when the sweep at the other end of standard input does.
    #[arg(long, hide = true)]
    pub tethered: bool,
    #[command(flatten)]
    pub door: access::Door,
    #[command(flatten)]
    pub settings: Settings,
}

/// `--config`, `--set`, and a flag for each top-level setting.
#[derive(Clone, Default)]
pub struct Settings {
    file: Option<PathBuf>,
    /// `key=value`, in the order given.
    assignments: Vec<String>,
}

impl Settings {
    pub fn overrides(&self) -> Result<Overrides> {
        let (file, mut flags) = (self.file.as_deref().map(Overrides::from_file).transpose()?, Overrides::default());
        for assignment in &self.assignments {
            let parts = assignment.split_once('=');
            let (key, value) = parts.with_context(|| format!("`--set {assignment}` has no value; write key=value"))?;
            flags.set(key, value)?;
        }
        Ok(file.unwrap_or_default().then(&flags))
    }
}

fn flags() -> impl Iterator<Item = Setting> {
    crate::presets::settings().into_iter().filter(|setting| !setting.key.contains('.'))
}

impl Args for Settings {
    fn augment_args(command: clap::Command) -> clap::Command {
        let flag = |Setting { key, help, default, .. }| {
            let flag = Arg::new(&key).long(key.replace('_', "-")).action(ArgAction::Append);
            match default {
                toml::Value::Boolean(_) => flag.help(help).num_args(0).default_missing_value("true"),
                toml::Value::String(text) if text.is_empty() => flag.help(help).value_name("NAME"),
                toml::Value::String(text) => flag.help(format!("{help} [{text}]")).value_name("NAME"),
                number => flag.help(format!("{help} [{number}]")).value_name("N").allow_negative_numbers(true),
            }
        };
        let file = Arg::new("config").long("config").value_name("FILE").value_parser(clap::value_parser!(PathBuf));
        let set = Arg::new("set").long("set").value_name("KEY=VALUE").action(ArgAction::Append);
        let general = [
            file.help("A TOML file of settings, over which flags win"),
            set.help("Any setting, such as learner.epochs=2"),
        ];
        command.args(general.into_iter().chain(flags().map(flag)).map(|arg| arg.help_heading("Settings")))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Settings {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for id in flags().map(|setting| setting.key).chain(["set".to_owned()]) {
            let (places, values) = (matches.indices_of(&id), matches.get_many::<String>(&id));
            for (place, value) in places.into_iter().flatten().zip(values.into_iter().flatten()) {
                given.push((place, if id == "set" { value.clone() } else { format!("{id}={value}") }));
            }
        }
        if let (Some(place), Some(terms)) = (matches.index_of("reward"), matches.get_many::<String>("reward")) {
            given.retain(|(at, _)| matches.indices_of("reward").into_iter().flatten().all(|own| own != *at));
            given.push((place, format!("reward={}", terms.cloned().collect::<Vec<_>>().join(Term::JOINT))));
        }
        given.sort();
        Ok(Self {
            file: matches.get_one("config").cloned(),
            assignments: given.into_iter().map(|(_, text)| text).collect(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|settings| *self = settings)
    }
}
