//! `launch rollout`: one rollout server, which needs nothing but its learner's address and token.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use stagger_common::Config;
use stagger_common::config::{Rule, SETTINGS};
use stagger_common::records::Role;
use stagger_model::{ModelFiles, Source, runtime};
use stagger_rollout::Host;

use super::World;
use crate::console::failure::{preflight, with_memory_advice};
use crate::console::settings::Settings;
use crate::job::placement;
use crate::sampling::team;
use crate::sizing::{ranks, tuning};
use crate::train::{access, prometheus};

#[derive(clap::Args)]
pub struct Arguments {
    /// Learner 0, as host:port; it may start later
    #[arg(long, value_name = "ADDR")]
    connect: String,
    /// A copy of the learner's token file [default: ~/.config/stagger/token]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// This server's number in the records; it also picks the GPUs, counting round those in sight [default: RANK, or 0]
    #[arg(long, value_name = "N")]
    rank: Option<u16>,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(Arguments { connect, token_file, rank, settings }: &Arguments) -> Result<()> {
    let (world, own, host, access, token_file) = preflight(|| {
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
            model: given.contains("model").then(|| Source::open(&config.model)).transpose()?,
            python: given.contains("rewards.python").then(|| config.rewards.python.clone()),
            awaits_resume: world.is_in_pod,
        };
        let token_file = access::token_file(token_file.as_deref())?;
        let access = access::access(&config.tls, &token_file)?;
        world.compute(&config).map(|_| (world, config, host, access, token_file))
    })?;
    crate::console::output::log_to(std::io::stderr);
    prometheus::serve(&own.prometheus, &own.tls, "rollout", world.rank, world.local_rank, None)?;
    runtime::start(world.threads(&own), false);
    let mut tune = |config: &Config, files: &ModelFiles| {
        let compute = world.compute(&own)?.with(config.precision);
        let asked = if own.gpus_per_rollout > 0 && !config.deterministic {
            own.gpus_per_rollout
        } else {
            config.gpus_per_rollout
        };
        let config = Config { gpus_per_rollout: asked, ..config.clone() };
        let config = ranks::settled(&config, config.demand(), &files.architecture()?, compute.device, world.own_gpus());
        ranks::check_precision(&config, compute.device)?;
        let ranks = config.gpus_per_rollout;
        if own.threads == 0 && !config.deterministic {
            runtime::start((world.threads(&own) / ranks).max(1), false);
        }
        let devices = placement::devices(compute.device, world.local_rank * ranks, ranks);
        let units = vec![(Role::Rollout, devices.clone()); world.sharing(compute.device, ranks)];
        let tuning = tuning::tune(&config, config.demand(), files, compute, &units)?[0];
        team::start(&config, &devices, tuning, Some((own.tls.clone(), token_file.clone())))
    };
    let patience = Duration::from_secs_f64(own.learner.timeout_s);
    runtime::guard(|| stagger_rollout::serve(connect, &access, &host, patience, &mut tune))
        .map_err(|error| with_memory_advice(error, None))
}
