//! `launch rollout`: one rollout server, which needs nothing but its learner's address and token.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use stagger_common::Config;
use stagger_common::config::{Rule, SETTINGS};
use stagger_common::records::Role;
use stagger_model::{Compute, ModelFiles, Source, runtime};
use stagger_rollout::Host;

use super::World;
use crate::console::failure::{preflight, with_memory_advice};
use crate::console::settings::Settings;
use crate::sizing::tuning;
use crate::train::{access, prometheus};

#[derive(clap::Args)]
pub struct Arguments {
    /// Learner 0, as host:port; it may start later
    #[arg(long, value_name = "ADDR")]
    connect: String,
    /// A copy of the learner's token file [default: ~/.config/stagger/token]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// This server's number in the records; it also picks the GPU, counting round those in sight [default: RANK, or 0]
    #[arg(long, value_name = "N")]
    rank: Option<u16>,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(Arguments { connect, token_file, rank, settings }: &Arguments) -> Result<()> {
    let (world, config, host, access) = preflight(|| {
        let port = connect
            .rsplit_once(':')
            .filter(|(host, _)| !host.contains('/'))
            .and_then(|(_, port)| port.parse::<u16>().ok());
        ensure!(port.is_some(), "`--connect` is {connect:?}, and must be host:port");
        let (mut world, given) = (World::detect()?, settings.overrides()?);
        if let Some(rank) = rank {
            (world.rank, world.local_rank) = (usize::from(*rank), usize::from(*rank));
        }
        let own = Vec::from_iter(SETTINGS.iter().filter(|own| own.has(Rule::OnHost)).map(|own| own.key.as_str()));
        if let Some(key) = given.keys().find(|key| !own.contains(key)) {
            bail!("`{key}` comes from the learner; a rollout server sets only {}", own.join(", "));
        }
        let config = given.resolve()?;
        prometheus::check(&config.prometheus, &config.tls)?;
        let host = Host {
            rank: world.rank as u32,
            device: world.compute(&config)?.device,
            model: given.contains("model").then(|| Source::open(&config.model)).transpose()?,
            python: given.contains("rewards.python").then(|| config.rewards.python.clone()),
        };
        let access = access::access(&config.tls, &access::token_file(token_file.as_deref())?)?;
        Ok((world, config, host, access))
    })?;
    crate::console::output::log_to(std::io::stderr);
    prometheus::serve(&config.prometheus, &config.tls, "rollout", world.rank, world.local_rank, None)?;
    runtime::start(world.threads(&config), false);
    let mut tune = |config: &Config, files: &ModelFiles, compute: Compute| {
        tuning::tune_own(config, files, compute, Role::Rollout, world.sharing(compute.device))?
            .adopt(config, compute.device)
    };
    let patience = Duration::from_secs_f64(config.learner.timeout_s);
    runtime::guard(|| stagger_rollout::serve(connect, &access, &host, patience, &mut tune))
        .map_err(|error| with_memory_advice(error, None))
}
