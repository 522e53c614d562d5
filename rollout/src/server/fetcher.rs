//! Gets versions of the weights for a server: from learner 0, or large ones from the server that relays to it.

use std::sync::Arc;

use anyhow::Result;
use stagger_common::weights::{Buffer, Download};
use stagger_common::{Snapshot, Version, pulse};
use stagger_model::HostBuffers;
use stagger_proto::{Client, wire};
use tokio::sync::watch;
use tonic::Code;
use tracing::warn;

/// A transfer is large if it is more than one part in so many of the weights. A smaller one takes a server longer to
/// apply than to receive, so going through another would only delay it.
const LARGE: usize = 32;

/// What a server has, for its next fetch and for those that it relays to.
#[derive(Default)]
pub struct Holding {
    /// The weights fetched last, against which the next may be a delta, and the bytes that they came as.
    pub snapshot: Option<Arc<Snapshot>>,
    sent_bytes: usize,
    pub is_fetching: bool,
}

#[derive(Clone)]
pub struct Fetcher {
    pub learner: Client,
    pub upstream: Option<Client>,
    pub relays: bool,
    pub epoch: u64,
    pub buffers: HostBuffers,
    pub holding: watch::Sender<Holding>,
}

/// With the bytes that it came as.
type Fetched = Option<(Snapshot, usize)>;

impl Fetcher {
    /// This `version` or else the newest, which is at least `latest`. Nothing, if the learner no longer keeps it.
    pub async fn fetch(self, version: Option<Version>, latest: Version) -> Result<Option<Arc<Snapshot>>> {
        let mut base = None;
        let mut last_bytes = 0;
        self.holding.send_modify(|holding| {
            holding.is_fetching = true;
            base = holding.snapshot.clone();
            last_bytes = holding.sent_bytes;
        });
        let is_large = base.as_ref().is_none_or(|base| last_bytes > base.bytes().len() / LARGE);
        let mut fetched = None;
        if let Some(upstream) = self.upstream.as_ref().filter(|_| is_large) {
            let relayed = self.download(upstream, version.or(Some(latest)), base.clone()).await;
            fetched =
                relayed.inspect_err(|cause| warn!("a relay failed, so the learner is asked: {cause:#}")).ok().flatten();
        }
        if fetched.is_none() {
            fetched = match self.download(&self.learner, version, base).await {
                Err(cause) => {
                    warn!("a weight transfer failed, and will be repeated in full: {cause:#}");
                    self.download(&self.learner, version, None).await?
                }
                Ok(fetched) => fetched,
            };
        }
        let (snapshot, sent_bytes) = fetched.map(|(snapshot, bytes)| (Arc::new(snapshot), bytes)).unzip();
        let sent_bytes = sent_bytes.unwrap_or_default();
        self.holding.send_replace(Holding { snapshot: snapshot.clone(), sent_bytes, is_fetching: false });
        Ok(snapshot)
    }

    async fn download(&self, from: &Client, version: Option<Version>, base: Option<Arc<Snapshot>>) -> Result<Fetched> {
        let request = wire::WeightsRequest {
            epoch: self.epoch,
            version: version.map(|version| version.0),
            base_version: base.as_ref().map(|base| base.version().0),
            frozen: false,
        };
        let mut download = Download::into_buffer(self.epoch, self.buffers.take(), base);
        if self.relays {
            download.keep_deltas();
        }
        receive(from.clone(), request, download).await
    }
}

pub async fn receive(
    mut from: Client,
    request: wire::WeightsRequest,
    mut download: Download<impl Buffer>,
) -> Result<Fetched> {
    let mut chunks = match from.weights(request).await {
        Err(status) if status.code() == Code::NotFound => return Ok(None),
        response => response?.into_inner(),
    };
    let mut bytes = 0;
    while let Some(chunk) = chunks.message().await? {
        pulse::beat();
        bytes += chunk.data.len();
        download.add(chunk)?;
    }
    Ok(Some((download.finish()?, bytes)))
}
