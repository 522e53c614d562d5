//! With sharded weights, every learner serves its own slices. Here the learners agree on where, and with which token.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use stagger_common::Config;
use stagger_learner::Trainer;
use stagger_proto::Access;
use tokio::runtime::Runtime;

use super::access;

/// What learner 0 tells the others.
#[derive(Serialize, Deserialize)]
pub struct Terms {
    /// Differs for each start of the learners, since a resumed run uses version numbers again.
    pub epoch: u64,
    /// It passes between the learners as the weights themselves do, and so it is not the run's, and gives only weights.
    pub token: String,
    /// Where learner 0 listens, and its address among the learners.
    listens: IpAddr,
    host: IpAddr,
}

/// Learner 0's part. Returns the others' addresses too, if they have slices.
pub fn invite(trainer: &mut Trainer, listens: IpAddr, host: IpAddr) -> Result<(Terms, Vec<String>)> {
    let epoch = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64;
    let terms = Terms { epoch, token: access::new_token()?, listens, host };
    if !trainer.is_sharded() {
        return Ok((terms, Vec::new()));
    }
    trainer.mesh.broadcast(serde_json::to_vec(&terms)?)?;
    let written = |address: SocketAddr| {
        if address.ip().is_unspecified() { format!(":{}", address.port()) } else { address.to_string() }
    };
    Ok((terms, gather(trainer, None)?.into_iter().map(written).collect()))
}

/// Another learner's part, whose address among the learners is `host`. It serves until the runtime is dropped.
pub fn accept(trainer: &mut Trainer, config: &Config, host: IpAddr) -> Result<Option<Runtime>> {
    if !trainer.is_sharded() {
        return Ok(None);
    }
    let terms: Terms = serde_json::from_slice(&trainer.mesh.broadcast(Vec::new())?)?;
    // Beside learner 0, it is reached by whatever name a server knows that one by.
    let is_beside = host == terms.host;
    let listener =
        TcpListener::bind((if is_beside { terms.listens } else { host }, 0)).context("cannot listen for servers")?;
    let address = listener.local_addr()?;
    tracing::info!("serving its slices of the weights on {address}");
    let access = access::with_tls(&config.tls, Access::new(&terms.token)?)?;
    let runtime = trainer.shelf.clone().serve(config, terms.epoch, listener, access)?;
    gather(trainer, Some(if is_beside { (Ipv6Addr::UNSPECIFIED, address.port()).into() } else { address }))?;
    Ok(Some(runtime))
}

/// Each rank's but the first's, on every rank.
fn gather(trainer: &mut Trainer, own: Option<SocketAddr>) -> Result<Vec<SocketAddr>> {
    let mut numbers = [0.0; 9];
    if let Some(own) = own {
        let ip = match own.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        numbers
            .iter_mut()
            .zip(ip.segments().into_iter().chain([own.port()]))
            .for_each(|(number, own)| *number = own.into());
    }
    let (size, mesh) = (trainer.mesh.size(), &mut trainer.mesh);
    let of_rank = |rank: usize| {
        let [segments @ .., port] =
            mesh.sum(if rank == mesh.rank() { numbers } else { [0.0; 9] })?.map(|own| own as u16);
        Ok((Ipv6Addr::from(segments).to_canonical(), port).into())
    };
    (1..size).map(of_rank).collect()
}
