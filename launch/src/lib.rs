//! The `launch` binary: the command line, placement, and the supervision of a run's processes.
//!
//! This crate is internal to Stagger. Its items may change in any release.
#![deny(clippy::print_stderr, clippy::print_stdout)]

/// A line on standard error.
macro_rules! say {
    ($($text:tt)+) => {
        stagger_common::terminal::say(&format!($($text)+))
    };
}

mod cli;
mod cluster;
mod commands;
mod console;
mod help;
mod http;
mod job;
mod sampling;
mod sizing;
mod study;
mod sweep;
mod train;

use std::process::ExitCode;

use clap::CommandFactory;
use cli::{Cli, Command};
use console::{failure, output};
use stagger_common::activity::{self, Activity};
use stagger_common::config::Algo;

/// The allocator that libtorch uses too, so that snapshots and tensors reuse each other's pages.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

pub fn main() -> ExitCode {
    let Cli { command, train } = Cli::from_arguments();
    // Here NCCL joins only the ranks of one server.
    if matches!(
        command,
        Some(Command::Generate(_) | Command::Eval(_) | Command::Serve(_) | Command::Rollout(_) | Command::Study(_))
    ) {
        job::placement::LOOPBACK
            .into_iter()
            .for_each(|(name, value)| stagger_model::runtime::set_variable(name, value));
    }
    // Python workers find there what their own interpreter lacks.
    if let Some(torch) = stagger_model::runtime::pytorch_folder() {
        stagger_model::runtime::set_variable("STAGGER_PYTORCH", &torch);
    }
    failure::exit_code(|| {
        failure::preflight(stagger_model::runtime::cap_instructions)?;
        let _working = report_progress(command.as_ref());
        run(command, train)
    })
}

/// A server says nothing while it waits for work, and a process that another has started leaves the talking to that one.
fn report_progress(command: Option<&Command>) -> Option<Activity> {
    if matches!(command, Some(Command::DryRuns | Command::Probe { .. } | Command::Rank { .. } | Command::Worker { .. }))
    {
        return None;
    }
    activity::report();
    let waits = matches!(command, Some(Command::Serve(_) | Command::Rollout(_) | Command::Learner(_)));
    (!waits).then(|| Activity::general("working"))
}

fn run(command: Option<Command>, train: train::Arguments) -> anyhow::Result<()> {
    match command {
        None => train::run(&train, None),
        Some(Command::Sweep(args)) => sweep::run(&args),
        Some(Command::Study(args)) => study::run(&args),
        Some(Command::Report(args)) => commands::report::run(&args),
        Some(Command::Simulate(args)) => commands::simulate::run(&args),
        Some(Command::Plan(args)) => commands::plan::run(&args),
        Some(Command::Sft(args)) => train::run(&args, Some(Algo::Sft)),
        Some(Command::Dpo(args)) => train::run(&args, Some(Algo::Dpo)),
        Some(Command::RewardModel(args)) => train::run(&args, Some(Algo::RewardModel)),
        Some(Command::Eval(args)) => commands::eval::run(&args),
        Some(Command::Export(args)) => commands::export::run(&args),
        Some(Command::Compare(args)) => commands::compare::run(&args),
        Some(Command::Score(args)) => commands::score::run(&args),
        Some(Command::Generate(args)) => commands::generate::run(&args),
        Some(Command::Serve(args)) => commands::serve::run(&args),
        Some(Command::Learner(args)) => cluster::learner::run(&args),
        Some(Command::Rollout(args)) => cluster::rollout::run(&args),
        Some(Command::Slurm(args)) => cluster::slurm::run(&args),
        Some(Command::Kubernetes(args)) => cluster::kubernetes::run(&args),
        Some(Command::Settings) => output::line(help::settings()),
        Some(Command::Completions { shell }) => output::line(help::completions(shell, Cli::command())?),
        Some(Command::Doctor(args)) => commands::doctor::run(&args),
        Some(Command::DryRuns) => commands::dry_runs::run(),
        Some(Command::Probe { request }) => sizing::probe::Probe::answer(&request),
        Some(Command::Rank { post }) => sampling::team::follow(&post),
        Some(Command::Worker { assignment }) => train::worker::run(&assignment),
    }
}
