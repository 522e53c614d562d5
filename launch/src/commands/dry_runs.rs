//! `launch dry-runs`, for the differential tests: many dry runs in one process, since loading libtorch takes nearly all
//! the time of one.

use anyhow::{Result, bail};
use clap::Parser;
use serde_json::json;
use stagger_common::config::Algo;

use crate::cli::{Cli, Command};
use crate::console::failure::Failure;
use crate::console::output;
use crate::train;

/// Each line of standard input is a JSON list of arguments. Each gets a line: the dry run's own, or why it was refused.
pub fn run() -> Result<()> {
    for line in std::io::stdin().lines() {
        let given: Vec<String> = serde_json::from_str(&line?)?;
        let whole = ["launch".into()].into_iter().chain(given).chain(["--dry-run".into(), "--json".into()]);
        let Cli { command, train } = Cli::try_parse_from(whole)?;
        let ended = match command {
            None => train::run(&train, None),
            Some(Command::Sft(arguments)) => train::run(&arguments, Some(Algo::Sft)),
            Some(Command::Dpo(arguments)) => train::run(&arguments, Some(Algo::Dpo)),
            Some(Command::RewardModel(arguments)) => train::run(&arguments, Some(Algo::RewardModel)),
            Some(_) => bail!("only the commands that train have such a dry run"),
        };
        match ended {
            Err(error) if error.is::<Failure>() => output::line(json!({"refusal": format!("{error:#}")}))?,
            ended => ended?,
        }
    }
    Ok(())
}
