//! The list of commands. Each owns its arguments.

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::commands::{compare, doctor, eval, export, generate, plan, report, score, serve, simulate};
use crate::console::hints;
use crate::{cluster, help, study, sweep, train};

/// Post-trains a language model with reinforcement learning, under a staleness bound
#[derive(Parser)]
#[command(name = "launch", version, args_conflicts_with_subcommands = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub train: train::Arguments,
}

impl Cli {
    pub fn from_arguments() -> Self {
        let matches = help::arranged(Self::command()).try_get_matches();
        let parsed = matches.and_then(|matches| Self::from_arg_matches(&matches));
        parsed.unwrap_or_else(|error| hints::corrected(error, &Self::command()).exit())
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Train once for each row of a CSV or each point of a grid, and report
    Sweep(sweep::Arguments),
    /// Run a ready-made experiment, and report what it shows
    Study(study::Arguments),
    /// Draw the report of a run or a sweep again
    Report(report::Arguments),
    /// Predict throughput and lag for each staleness bound
    Simulate(simulate::Arguments),
    /// Predict the memory that each role needs
    Plan(plan::Arguments),
    /// Fine-tune a model on answers, conversations or plain text
    Sft(train::Arguments),
    /// Train a model towards its preferred answers, by direct preference optimization
    Dpo(train::Arguments),
    /// Train a reward model on preferred and rejected answers, or on rankings
    RewardModel(train::Arguments),
    /// Measure a model on tasks, with intervals, and against a base
    Eval(eval::Arguments),
    /// Write a run's kept checkpoint as a model that transformers loads
    Export(export::Arguments),
    /// Measure how many weights changed between two models, and by how much
    Compare(compare::Arguments),
    /// Score the completions in a file with a reward
    Score(score::Arguments),
    /// Complete each prompt of a file
    Generate(generate::Arguments),
    /// Answer OpenAI's clients with a model, as agents are answered in training
    Serve(serve::Arguments),
    /// Be one learner of a run on several hosts, under torchrun or Slurm
    Learner(train::Arguments),
    /// Be one rollout server, for a learner on any host
    Rollout(cluster::rollout::Arguments),
    /// Write or submit a Slurm batch script for a run
    Slurm(cluster::slurm::Arguments),
    /// Write Kubernetes manifests for a run
    Kubernetes(cluster::kubernetes::Arguments),
    /// List every setting, with its default
    Settings,
    /// Print a script that completes commands and flags in your shell
    Completions { shell: clap_complete::Shell },
    /// Check libtorch, the devices and the kernels, and run a collective between processes
    Doctor(doctor::Arguments),
    #[command(hide = true)]
    DryRuns,
    #[command(hide = true)]
    Probe { request: String },
    #[command(hide = true)]
    Worker { assignment: String },
    #[command(hide = true)]
    Rank { post: String },
}
