//! Both ends of a channel: the token, TLS, keepalive, flow-control windows and size limits.

use std::net::TcpListener;
use std::time::Duration;

use subtle::ConstantTimeEq;
use tonic::metadata::{AsciiMetadataValue, errors::InvalidMetadataValue};
use tonic::service::{Interceptor, interceptor::InterceptedService};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig};
use tonic::{Request, Status};

use crate::wire::learner_client::LearnerClient;
use crate::wire::learner_server::{Learner, LearnerServer};

/// Holds a group of 256 completions of 64,000 tokens. Weights travel in far smaller chunks.
const MAX_MESSAGE_BYTES: usize = 256 << 20;
/// Holds 64 such completions, where each token comes with the 384 experts of a large mixture.
const MAX_LARGE_REPORT_BYTES: usize = 2000 << 20;
/// Keeps 10 Gb/s flowing at a 20 ms round trip.
const STREAM_WINDOW: u32 = 32 << 20;
/// Larger than a stream's, so that weights never hold up leases on the same connection.
const CONNECTION_WINDOW: u32 = 4 * STREAM_WINDOW;
const FRAME_BYTES: u32 = 1 << 20;
const AUTHORIZATION: &str = "authorization";

pub type Client = LearnerClient<InterceptedService<Channel, Access>>;
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// What an end needs to take part: the run's token and, for TLS, its certificates. As an interceptor it signs a
/// client's calls. It has no `Debug`, to keep it out of logs.
#[derive(Clone)]
pub struct Access {
    token: AsciiMetadataValue,
    server_tls: Option<ServerTlsConfig>,
    client_tls: Option<ClientTlsConfig>,
    largest_report: usize,
}

impl Access {
    pub fn new(secret: &str) -> Result<Self, InvalidMetadataValue> {
        let mut token: AsciiMetadataValue = format!("Bearer {secret}").parse()?;
        token.set_sensitive(true);
        Ok(Self { token, server_tls: None, client_tls: None, largest_report: MAX_MESSAGE_BYTES })
    }

    /// The same certificates, with another token.
    pub fn with_secret(&self, secret: &str) -> Result<Self, InvalidMetadataValue> {
        Ok(Self { token: Self::new(secret)?.token, ..self.clone() })
    }

    /// For a learner whose samples may bring each token's experts, or images.
    pub fn with_large_reports(self, are_large: bool) -> Self {
        Self { largest_report: if are_large { MAX_LARGE_REPORT_BYTES } else { MAX_MESSAGE_BYTES }, ..self }
    }

    /// Adds TLS, from PEM: the learner's certificate and key, and the authority that servers trust to vouch for `name`.
    pub fn with_tls(self, identity: Option<[String; 2]>, authority: &str, name: &str) -> Result<Self, Error> {
        let server_tls =
            identity.map(|[certificate, key]| ServerTlsConfig::new().identity(Identity::from_pem(certificate, key)));
        let client = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority)).domain_name(name);
        // Files that cannot be used are refused now, not at the first call.
        server_tls.clone().into_iter().try_fold(Server::builder(), Server::tls_config)?;
        Endpoint::from_static("https://localhost").tls_config(client.clone())?;
        Ok(Self { server_tls, client_tls: Some(client), ..self })
    }

    fn check(&self, request: Request<()>) -> Result<Request<()>, Status> {
        match request.metadata().get(AUTHORIZATION) {
            Some(given) if given.as_bytes().ct_eq(self.token.as_bytes()).into() => Ok(request),
            _ => Err(Status::unauthenticated("this call needs the run's token, from the learner's token file")),
        }
    }
}

impl Interceptor for Access {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(AUTHORIZATION, self.token.clone());
        Ok(request)
    }
}

/// Dials `host:port`. Calls fail once the peer has been silent for about `patience`.
pub async fn connect(address: &str, access: &Access, patience: Duration) -> Result<Client, tonic::transport::Error> {
    Ok(client(endpoint(address, access, patience)?.connect().await?, access))
}

/// As [`connect`], when the first call is made. It needs a runtime at hand.
pub fn connect_later(address: &str, access: &Access, patience: Duration) -> Result<Client, tonic::transport::Error> {
    Ok(client(endpoint(address, access, patience)?.connect_lazy(), access))
}

fn client(channel: Channel, access: &Access) -> Client {
    LearnerClient::with_interceptor(channel, access.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

fn endpoint(address: &str, access: &Access, patience: Duration) -> Result<Endpoint, tonic::transport::Error> {
    let endpoint = match &access.client_tls {
        Some(tls) => Endpoint::from_shared(format!("https://{address}"))?.tls_config(tls.clone())?,
        None => Endpoint::from_shared(format!("http://{address}"))?,
    };
    Ok(endpoint
        .connect_timeout(patience)
        .tcp_nodelay(true)
        .http2_keep_alive_interval(patience / 4)
        .keep_alive_timeout(patience * 3 / 4)
        .keep_alive_while_idle(true)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_BYTES))
}

/// Serves on `listener` until the future is dropped, closing connections that stay silent for about `patience`.
pub async fn serve(
    listener: TcpListener,
    service: impl Learner,
    access: Access,
    patience: Duration,
) -> Result<(), Error> {
    listener.set_nonblocking(true)?;
    // The builder's own `tcp_nodelay` does not apply to a listener that it is handed.
    let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(listener)?).with_nodelay(Some(true));
    // Probes carry no token, and learn only that the learner is up.
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status(crate::wire::learner_server::SERVICE_NAME, tonic_health::ServingStatus::Serving).await;
    let service = LearnerServer::new(service).max_decoding_message_size(access.largest_report);
    (access.server_tls.clone().into_iter().try_fold(Server::builder(), Server::tls_config)?)
        .http2_keepalive_interval(Some(patience / 4))
        .http2_keepalive_timeout(Some(patience * 3 / 4))
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_BYTES)
        .add_service(health)
        .add_service(InterceptedService::new(service, move |request| access.check(request)))
        .serve_with_incoming(incoming)
        .await?;
    Ok(())
}
