//! Passes the weights that a server has fetched on to other servers, so that learner 0 need not send them to each.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use stagger_common::Version;
use stagger_proto::{Access, Client, OnlyWeights, PROTOCOL, RELAY_HEADERS, Replies, wire};
use tokio::sync::watch;
use tonic::{Request, Status};
use tracing::{info, warn};

use super::fetcher::Holding;

/// How long a caller waits for this server to start on the version that it wants.
const GRACE: Duration = Duration::from_millis(250);

/// Only a server that has all of each version relays, and only to its like.
#[derive(Clone)]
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
        let service = OnlyWeights(move |request| self.clone().weights(request));
        tokio::spawn(stagger_proto::serve(listener, service, access.clone(), patience));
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

    async fn weights(mut self, request: wire::WeightsRequest) -> Result<Replies<wire::WeightChunk>, Status> {
        let wire::WeightsRequest { epoch, version, base_version, frozen, .. } = request;
        let held = |holding: &Holding| holding.snapshot.as_ref().map(|snapshot| snapshot.version().0);
        let is_under_way = self.holding.wait_for(|holding| holding.is_fetching || held(holding) >= version);
        drop(tokio::time::timeout(GRACE, is_under_way).await);
        let settled = self.holding.wait_for(|holding| !holding.is_fetching || held(holding) >= version).await;
        let snapshot = settled.ok().filter(|holding| held(holding) == version).and_then(|own| own.snapshot.clone());
        let snapshot = snapshot.filter(|_| epoch == self.epoch && !frozen);
        let chunks = snapshot
            .ok_or(Status::not_found("that version is not here"))?
            .relayed_chunks(epoch, base_version.map(Version));
        Ok(Box::pin(tokio_stream::iter(chunks.map(Ok))))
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
