//! Serves HTTP for `launch serve` and for Prometheus. Beyond loopback that takes TLS, or the key would travel in the clear.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::serve::{Listener, ListenerExt};
use stagger_common::config::Tls;
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};
use tokio_rustls::server::TlsStream;

/// A panic on a thread of this name ends only its request.
pub const THREAD_NAME: &str = "http";
/// A client is dropped when it has taken this long to shake hands, or has read nothing for so long.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Socket {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    pub address: SocketAddr,
}

/// Nothing, unless the settings have a key.
fn acceptor(Tls { certificate, key, .. }: &Tls) -> Result<Option<TlsAcceptor>> {
    let read = || -> Result<_> {
        let chain = CertificateDer::pem_file_iter(certificate)?.collect::<Result<_, _>>()?;
        let builder = ServerConfig::builder_with_provider(crypto::aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
        Ok(Arc::new(builder.with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?).into())
    };
    (!key.is_empty())
        .then(read)
        .transpose()
        .context("cannot use the `tls` files; give a matching certificate and key, as PEM")
}

/// `setting` is what gave the address.
pub fn check(address: SocketAddr, tls: &Tls, setting: &str) -> Result<()> {
    ensure!(
        address.ip().to_canonical().is_loopback() || !tls.key.is_empty(),
        "`{setting}` reaches beyond loopback, which needs TLS; set `tls.certificate` and `tls.key`, or use 127.0.0.1"
    );
    Ok(())
}

impl Socket {
    pub fn bind(address: SocketAddr, tls: &Tls, setting: &str) -> Result<Self> {
        check(address, tls, setting)?;
        let tls = acceptor(tls)?;
        let listener =
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address}; change `{setting}`"))?;
        listener.set_nonblocking(true)?;
        Ok(Self { address: listener.local_addr()?, listener, tls })
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }

    /// Serves until the runtime is dropped.
    pub fn serve(self, router: Router, threads: usize) -> Result<Runtime> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(threads).thread_name(THREAD_NAME).enable_all().build()?;
        let plain = runtime.block_on(async { tokio::net::TcpListener::from_std(self.listener) })?.tap_io(prepare);
        match self.tls {
            None => runtime.spawn(axum::serve(plain, router).into_future()),
            Some(tls) => {
                runtime.spawn(axum::serve(Secure { plain, tls, shaking: JoinSet::new() }, router).into_future())
            }
        };
        Ok(runtime)
    }
}

fn prepare(stream: &mut TcpStream) {
    let _ = stream.set_nodelay(true);
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&*stream).set_tcp_user_timeout(Some(PATIENCE));
}

/// Shakes hands with many clients at once, so that a silent one holds up no other.
struct Secure<L> {
    plain: L,
    tls: TlsAcceptor,
    shaking: JoinSet<Option<(TlsStream<TcpStream>, SocketAddr)>>,
}

impl<L: Listener<Io = TcpStream, Addr = SocketAddr>> Listener for Secure<L> {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        loop {
            tokio::select! {
                (stream, peer) = self.plain.accept() => {
                    let shake = tokio::time::timeout(PATIENCE, self.tls.accept(stream));
                    self.shaking.spawn(async move { Some((shake.await.ok()?.ok()?, peer)) });
                }
                Some(shaken) = self.shaking.join_next() => {
                    if let Ok(Some(client)) = shaken {
                        return client;
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<Self::Addr> {
        self.plain.local_addr()
    }
}
