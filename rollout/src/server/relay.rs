//! Passes the weights that a server has fetched on to other servers, so that learner 0 need not send them to each.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, ToSocketAddrs, UdpSocket};
use std::pin::Pin;
use std::time::Duration;

use anyhow::{Context, Result};
use stagger_common::Version;
use stagger_proto::wire::{self, learner_server::Learner};
use stagger_proto::{Access, Client, PROTOCOL, RELAY_HEADERS};
use tokio::sync::watch;
use tokio_stream::Stream;
use tonic::{Request, Response, Status, Streaming};
use tracing::{info, warn};

use super::fetcher::Holding;

/// How long a caller waits for this server to start on the version that it wants.
const GRACE: Duration = Duration::from_millis(250);

type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Of the learner's calls, it answers only `Weights`.
pub struct Relay {
    pub epoch: u64,
    pub holding: watch::Receiver<Holding>,
}

impl Relay {
    /// Starts to serve, and tells the learner at `address`. Returns the server that relays to this one, if there is one.
    pub async fn start(
        self,
        address: &str,
        mut learner: Client,
        access: &Access,
        patience: Duration,
    ) -> Result<Option<Client>> {
        let listener = TcpListener::bind((own_address_towards(address)?, 0))?;
        let [offer, answer] = RELAY_HEADERS;
        let own = listener.local_addr()?.to_string();
        tokio::spawn(stagger_proto::serve(listener, self, access.clone(), patience));
        let mut request = Request::new(wire::DescribeRequest { protocol: PROTOCOL });
        request.metadata_mut().insert(offer, own.parse()?);
        let response = learner.describe(request).await?;
        let upstream = response.metadata().get(answer).map(|text| text.to_str()).transpose()?;
        info!("relaying weights on {own}, from {}", upstream.unwrap_or("the learner"));
        let Some(upstream) = upstream else { return Ok(None) };
        let reached = stagger_proto::connect(upstream, access, patience).await;
        Ok(reached
            .inspect_err(|cause| warn!("cannot reach {upstream}, so weights come from the learner: {cause}"))
            .ok())
    }
}

/// Connecting a UDP socket sends nothing, and only chooses the route.
fn own_address_towards(learner: &str) -> Result<IpAddr> {
    let route = |learner: std::net::SocketAddr| -> std::io::Result<IpAddr> {
        let any: IpAddr = if learner.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(learner)?;
        Ok(socket.local_addr()?.ip())
    };
    learner.to_socket_addrs()?.find_map(|learner| route(learner).ok()).context("there is no route to the learner")
}

fn only_weights<T>() -> Result<T, Status> {
    Err(Status::unimplemented("this is a rollout server, which only relays weights"))
}

#[tonic::async_trait]
impl Learner for Relay {
    type WorkStream = Replies<wire::Order>;
    type WeightsStream = Replies<wire::WeightChunk>;

    async fn weights(&self, request: Request<wire::WeightsRequest>) -> Result<Response<Self::WeightsStream>, Status> {
        let wire::WeightsRequest { epoch, version, base_version, frozen } = request.into_inner();
        let held = |holding: &Holding| holding.snapshot.as_ref().map(|snapshot| snapshot.version().0);
        let mut holding = self.holding.clone();
        let is_under_way = holding.wait_for(|holding| holding.is_fetching || held(holding) >= version);
        drop(tokio::time::timeout(GRACE, is_under_way).await);
        let settled = holding.wait_for(|holding| !holding.is_fetching || held(holding) >= version).await;
        let snapshot = settled.ok().filter(|holding| held(holding) == version).and_then(|own| own.snapshot.clone());
        let snapshot = snapshot.filter(|_| epoch == self.epoch && !frozen);
        let chunks = snapshot
            .ok_or(Status::not_found("that version is not here"))?
            .relayed_chunks(epoch, base_version.map(Version));
        Ok(Response::new(Box::pin(tokio_stream::iter(chunks.map(Ok)))))
    }

    async fn describe(&self, _: Request<wire::DescribeRequest>) -> Result<Response<wire::Run>, Status> {
        only_weights()
    }

    async fn get_status(&self, _: Request<wire::StatusRequest>) -> Result<Response<wire::RunStatus>, Status> {
        only_weights()
    }

    async fn work(&self, _: Request<Streaming<wire::Report>>) -> Result<Response<Self::WorkStream>, Status> {
        only_weights()
    }
}
