//! One process of a run, as the launcher starts it.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use stagger_common::files::{read_text, write_atomically};
use stagger_common::records::{CONFIG_FILE, Role};
use stagger_common::{Config, pulse};
use stagger_coordinator::Ending;
use stagger_learner::checkpoint::Checkpoint;
use stagger_model::{Compute, Meeting, Mesh, Rendezvous, Source, runtime};
use stagger_proto::Access;
use tch::Device;

use super::learner::{Head, Learner, Servers, Tuner};
use super::{access, prometheus};
use crate::console::failure::Failure;
use crate::console::signals;
use crate::job::Job;
use crate::job::placement::{self, Seat};
use crate::sampling::team;
use crate::sizing::tuning::{self, Tuning};

const ADDRESS_FILE: &str = "address";

#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    pub seat: Seat,
    pub tuning: Tuning,
    pub nccl: bool,
    pub out: PathBuf,
    /// Only this user can read it. It holds the learner's address, the learners' rendezvous and any token of the run's own.
    pub private: PathBuf,
    /// A Hub model's folder in the cache, so that no worker goes to the network.
    pub model: String,
    pub checkpoint: Option<PathBuf>,
    pub listen: Option<SocketAddr>,
    pub token_file: PathBuf,
}

pub fn run(assignment: &str) -> Result<()> {
    let assignment: Assignment = serde_json::from_str(assignment)?;
    let Assignment { seat, out, private, .. } = &assignment;
    placement::pin(&seat.cores)?;
    signals::stay_tethered(Some(private.clone()))?;
    crate::console::output::log_to(std::io::stderr);
    tracing::info!("{seat}, process {}", std::process::id());
    let config = Config::from_file(&out.join(CONFIG_FILE))?;
    let access = access::access(&config.tls, &assignment.token_file)?;
    if seat.role == Role::Learner {
        return learn(&assignment, config, access);
    }
    prometheus::serve(&config.prometheus, &config.tls, "rollout", seat.rank, config.learners + seat.rank, Some(out))?;
    runtime::start(seat.threads, config.deterministic);
    while !private.join(ADDRESS_FILE).exists() {
        pulse::beat();
        std::thread::sleep(Duration::from_millis(20));
    }
    let (address, patience) =
        (read_text(&private.join(ADDRESS_FILE))?, Duration::from_secs_f64(config.learner.timeout_s));
    let host = stagger_rollout::Host { rank: seat.rank as u32, model: None, python: None, awaits_resume: false };
    tracing::info!("{}", tuning::describe(Role::Rollout, &assignment.tuning));
    let door = Some((config.tls.clone(), assignment.token_file.clone()));
    let mut tune = |config: &Config, _: &_| team::start(config, &seat.devices(), assignment.tuning, door.clone());
    stagger_rollout::serve(&address, &access, &host, patience, &mut tune)
}

fn learn(assignment: &Assignment, config: Config, access: Access) -> Result<()> {
    let Assignment { seat, nccl, out, private, model, checkpoint, listen, .. } = assignment;
    let interrupted = signals::stop_request()?;
    if seat.rank == 0 {
        super::progress::tell_supervisor(private);
    }
    // NCCL must know of a deterministic run as it joins.
    runtime::start(seat.threads, config.deterministic);
    let collective = match config.learners {
        1 => Mesh::alone(),
        size => {
            let (meeting, device) =
                (Meeting::File(private.join("store")), if *nccl { seat.device() } else { Device::Cpu });
            let timeout = Duration::from_secs_f64(config.learner.timeout_s);
            Mesh::join(Rendezvous { meeting, rank: seat.rank, size, device, timeout })?
        }
    };
    let compute = Compute { device: seat.device(), ..Compute::choose(config.device, config.precision)? };
    let source = Source::open(model)?;
    let job = Job::new(config, source, compute)?;
    let checkpoint = checkpoint.as_deref().map(Checkpoint::open).transpose()?;
    let listen = Box::new(|| {
        let listener = access::listen(listen.unwrap_or(([127, 0, 0, 1], 0).into()), &job.config.tls)?;
        write_atomically(&private.join(ADDRESS_FILE), listener.local_addr()?.to_string())?;
        Ok((listener, access))
    });
    let data = (seat.rank == 0).then(|| job.training_data()).transpose()?;
    let learner = Learner {
        job: &job,
        local_rank: seat.rank,
        host: Ipv4Addr::LOCALHOST.into(),
        threads: seat.threads,
        tuner: Tuner::Given(assignment.tuning),
        out,
        checkpoint: checkpoint.as_ref(),
        interrupted: &interrupted,
    };
    let ending = learner.run(collective, data.map(|data| Head { data, servers: Servers::Remote(listen) }))?;
    if seat.rank == 0 && ending == Ending::Interrupted {
        bail!(Failure::Interrupted("the checkpoint is saved".into()));
    }
    Ok(())
}
