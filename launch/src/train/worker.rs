//! One process of a run, as the launcher starts it.

use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use stagger_common::config::Tls;
use stagger_common::files::{read_text, write_atomically};
use stagger_common::records::{CONFIG_FILE, Role};
use stagger_common::{Config, pulse};
use stagger_learner::checkpoint::Checkpoint;
use stagger_learner::{Ending, Leader, Service};
use stagger_model::{Collective, Compute, Rendezvous, Source, Tokenizer, runtime};
use stagger_proto::Access;
use tch::Device;

use super::placement::{self, Seat};
use super::roles;
use crate::failure::Failure;
use crate::job::Job;
use crate::signals;

pub const TOKEN_FILE: &str = "token";
const ADDRESS_FILE: &str = "address";

#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    pub seat: Seat,
    pub nccl: bool,
    pub out: PathBuf,
    /// Only this user can read it. It holds the token, the learner's address and the learners' rendezvous.
    pub private: PathBuf,
    /// A Hub model's folder in the cache, so that no worker goes to the network.
    pub model: String,
    pub checkpoint: Option<PathBuf>,
}

pub fn run(assignment: &str) -> Result<()> {
    let assignment: Assignment = serde_json::from_str(assignment)?;
    let Assignment { seat, out, private, .. } = &assignment;
    placement::pin(&seat.cores)?;
    signals::stay_tethered(Some(private.clone()))?;
    tracing_subscriber::fmt().with_ansi(false).with_writer(std::io::stderr).init();
    tracing::info!("{seat}, process {}", std::process::id());
    let config = Config::from_file(&out.join(CONFIG_FILE))?;
    let access = access(&config, &read_text(&private.join(TOKEN_FILE))?)?;
    runtime::start(seat.threads, config.deterministic);
    if seat.role == Role::Learner {
        return learn(&assignment, config, access);
    }
    while !private.join(ADDRESS_FILE).exists() {
        pulse::beat();
        std::thread::sleep(Duration::from_millis(20));
    }
    let (address, patience) =
        (read_text(&private.join(ADDRESS_FILE))?, Duration::from_secs_f64(config.learner.timeout_s));
    stagger_rollout::serve(&address, &access, seat.rank as u32, seat.device(), patience)
}

pub fn access(config: &Config, token: &str) -> Result<Access> {
    let (access, Tls { certificate, key, authority, name }) = (Access::new(token)?, &config.tls);
    if certificate.is_empty() {
        return Ok(access);
    }
    let authority = if authority.is_empty() { certificate } else { authority };
    let [certificate, key, authority] = [certificate, key, authority].map(|path| read_text(path.as_ref()));
    let access = access.with_tls([&certificate?, &key?, &authority?], name).map_err(anyhow::Error::from_boxed);
    access.context("cannot use the `tls` files; give a matching certificate and key, as PEM")
}

fn learn(assignment: &Assignment, config: Config, access: Access) -> Result<()> {
    let Assignment { seat, nccl, out, private, model, checkpoint } = assignment;
    let interrupted = signals::stop_request()?;
    let collective = match config.learners {
        1 => Collective::alone(),
        size => {
            let device = if *nccl { seat.device() } else { Device::Cpu };
            let timeout = Duration::from_secs_f64(config.learner.timeout_s);
            Collective::join(&Rendezvous { file: private.join("store"), rank: seat.rank, size, device, timeout })?
        }
    };
    let compute = Compute { device: seat.device(), ..Compute::choose(config.device, config.precision)? };
    let job = Job::new(config, Source::open(model)?, compute)?;
    let checkpoint = checkpoint.as_deref().map(Checkpoint::open).transpose()?;
    let mut trainer = roles::trainer(&job, collective, checkpoint.as_ref())?;
    if seat.rank > 0 {
        return trainer.run(out, None).map(drop);
    }

    let data = job.training_data()?;
    let ending = if job.config.algo.is_supervised() {
        roles::teach(&job, &mut trainer, &data, out, &interrupted)?
    } else {
        let coordinator = roles::coordinator(&job, data, &trainer, checkpoint.as_ref())?;
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?;
        let _service = Service::start(coordinator.clone(), &job.source.files, trainer.frozen(), listener, access)?;
        write_atomically(&private.join(ADDRESS_FILE), address.to_string())?;
        tracing::info!("listening on {address}");
        let leader = Leader::new(coordinator, Tokenizer::new(&job.source.files)?, out, &interrupted, None);
        roles::lead(&job, &mut trainer, leader, out)?
    };
    if ending == Ending::Interrupted {
        bail!(Failure::Interrupted("the checkpoint is saved".into()));
    }
    Ok(())
}
