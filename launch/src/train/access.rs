//! Where a run listens, and who may come in: its token, and TLS.

use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use stagger_common::config::Tls;
use stagger_common::files::read_text;
use stagger_proto::Access;

#[derive(Clone, Default, clap::Args, Serialize, Deserialize)]
pub struct Door {
    /// Where learner 0 takes rollout servers of other hosts, such as 0.0.0.0:50051
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<SocketAddr>,
    /// The secret that they must share, which is made if it is missing [default: ~/.config/stagger/token]
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
}

/// The user's own token of this name.
pub fn usual_file(name: &str) -> Result<PathBuf> {
    let folder =
        std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".config")));
    Ok(folder.context("there is no home folder for the token; set HOME")?.join("stagger").join(name))
}

pub fn new_token() -> Result<String> {
    (0..4).map(|_| Ok(format!("{:016x}", getrandom::u64()?))).collect()
}

/// The file that was named, or the user's own. It is made if it is missing, so that roles may start in any order.
pub fn token_file(named: Option<&Path>) -> Result<PathBuf> {
    let path = std::path::absolute(named.map_or_else(|| usual_file("token"), |named| Ok(named.into()))?)?;
    let make = || -> Result<()> {
        let folder = path.parent().context("it is no file")?;
        std::fs::create_dir_all(folder)?;
        // Only its owner can read such a file.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(new_token()?.as_bytes())?;
        Ok(file
            .persist_noclobber(&path)
            .map(drop)
            .or_else(|lost| if path.exists() { Ok(()) } else { Err(lost.error) })?)
    };
    if !path.exists() {
        make().with_context(|| format!("cannot write the token {}", path.display()))?;
    }
    Ok(path)
}

pub fn token(token_file: &Path) -> Result<String> {
    let token = read_text(token_file)?;
    ensure!(!token.trim().is_empty(), "the token {} is empty; remove it, and one is made", token_file.display());
    Ok(token.trim().to_owned())
}

pub fn access(tls: &Tls, token_file: &Path) -> Result<Access> {
    with_tls(
        tls,
        Access::new(&token(token_file)?)
            .with_context(|| format!("{} must hold one line of plain text", token_file.display()))?,
    )
}

/// A rollout server has no key, and needs only the certificate that it trusts.
pub fn with_tls(tls: &Tls, access: Access) -> Result<Access> {
    let Tls { certificate, key, authority, name } = tls;
    let authority = if authority.is_empty() { certificate } else { authority };
    if authority.is_empty() {
        return Ok(access);
    }
    let read = |path: &String| read_text(path.as_ref());
    let identity = (!key.is_empty()).then(|| anyhow::Ok([read(certificate)?, read(key)?])).transpose()?;
    let access = access.with_tls(identity, &read(authority)?, name).map_err(anyhow::Error::from_boxed);
    access.context("cannot use the `tls` files; give a matching certificate and key, as PEM")
}

pub fn listen(address: SocketAddr, tls: &Tls) -> Result<TcpListener> {
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}; give another `--listen`"))?;
    if !address.ip().is_loopback() && tls.key.is_empty() {
        tracing::warn!("the token and the weights cross the network in the clear; see the `tls` settings");
    }
    tracing::info!("listening on {}", listener.local_addr()?);
    Ok(listener)
}
