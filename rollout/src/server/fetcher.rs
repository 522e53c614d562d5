//! Gets some bytes of each version from one learner, or large ones from the server that relays to this one.

use std::sync::Arc;

use anyhow::{Context, Result};
use stagger_common::weights::{Download, Selection};
use stagger_common::{Snapshot, Version, pulse};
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
    address: String,
    pub learner: Client,
    pub upstream: Option<Client>,
    pub relays: bool,
    epoch: u64,
    selection: Arc<Selection>,
    pub holding: watch::Sender<Holding>,
}

/// With the bytes that it came as.
type Fetched = Option<(Snapshot, usize)>;

impl Fetcher {
    pub fn new(address: &str, learner: Client, epoch: u64, selection: Selection) -> Self {
        let (address, selection) = (address.into(), Arc::new(selection));
        Self { address, learner, upstream: None, relays: false, epoch, selection, holding: Default::default() }
    }

    /// This `version` or else the newest, which is at least `latest`. Nothing, if the learner no longer keeps it.
    pub async fn fetch(self, version: Option<Version>, latest: Version) -> Result<Option<Arc<Snapshot>>> {
        if self.selection.is_empty() {
            return Ok(Some(Arc::new(Snapshot::new(version.unwrap_or(latest), Vec::new()))));
        }
        let mut base = None;
        let mut last_bytes = 0;
        self.holding.send_modify(|holding| {
            holding.is_fetching = true;
            // Unless others may ask for it meanwhile, its memory takes the next version.
            base = if self.relays { holding.snapshot.clone() } else { holding.snapshot.take() };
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
                    let again = self.download(&self.learner, version, None).await;
                    again.with_context(|| format!("cannot get weights from the learner at {}", self.address))?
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
            tower: false,
            regions: self.selection.to_wire(),
        };
        let mut chunks = match from.clone().weights(request).await {
            Err(status) if status.code() == Code::NotFound => return Ok(None),
            response => response?.into_inner(),
        };
        let (mut download, mut bytes) = (Download::new(self.epoch, self.selection.len(), base), 0);
        if self.relays {
            download.keep_deltas();
        }
        while let Some(chunk) = chunks.message().await? {
            pulse::beat();
            bytes += chunk.data.len();
            download.add(chunk)?;
        }
        Ok(Some((download.finish()?, bytes)))
    }
}
