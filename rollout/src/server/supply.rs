//! Gets one rank's share of the weights, straight from the learners that hold it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use stagger_common::weights::Transfer;
use stagger_common::{Snapshot, Version, pulse};
use stagger_model::{Architecture, Wanted, Weights};
use stagger_proto::{Access, Client, connect_later, wire};
use tokio::runtime::Runtime;

use super::fetcher::Fetcher;

/// A link that stays silent for this long is given up, and dialled again.
pub const SILENCE: Duration = Duration::from_secs(30);

/// Dropping it ends whatever it has running.
pub fn runtime() -> Result<Runtime> {
    Ok(tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?)
}

/// Where the weights of one start of a run are.
#[derive(Clone, Serialize, Deserialize)]
pub struct Learners {
    epoch: u64,
    /// Learner 0's and, if the weights are sharded, the others'.
    addresses: Vec<String>,
    /// What those others take.
    token: String,
}

impl Learners {
    /// Of the `run` that learner 0, at `address`, has described.
    pub fn of(address: &str, run: &wire::Run) -> Self {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let whole = |own: &String| if own.starts_with(':') { format!("{host}{own}") } else { own.clone() };
        let addresses = [address.to_owned()].into_iter().chain(run.holders.iter().map(whole)).collect();
        Self { epoch: run.epoch, addresses, token: run.holders_token.clone() }
    }
}

#[derive(Clone)]
pub struct Supply {
    /// One for each learner, of which some may hold nothing that this rank needs.
    pub fetchers: Vec<Fetcher>,
    order: Arc<[(usize, usize)]>,
}

impl Supply {
    /// Under LoRA it first fills in the base of the `weights`.
    pub fn start(runtime: &Runtime, learners: &Learners, access: &Access, weights: &Weights) -> Result<Self> {
        let Wanted { selections, order } = weights.wanted(learners.addresses.len());
        let (mut fetchers, others) = (Vec::new(), access.with_secret(&learners.token)?);
        for (address, selection) in learners.addresses.iter().zip(selections) {
            let access = if fetchers.is_empty() { access } else { &others };
            let client = runtime.block_on(async { connect_later(address, access, SILENCE) })?;
            fetchers.push(Fetcher::new(address, client, learners.epoch, selection));
        }
        if weights.frozen.is_some() {
            fetch_base(runtime, fetchers[0].learner.clone(), learners.epoch, weights)
                .context("cannot fetch the base model")?;
        }
        Ok(Self { fetchers, order: order.into() })
    }

    /// What fetches the `model`'s vision tower, if that is ever needed.
    pub fn tower(
        &self,
        runtime: &Runtime,
        epoch: u64,
        model: &Architecture,
    ) -> impl FnMut() -> Result<Vec<u8>> + use<> {
        let (mut learner, runtime) = (self.fetchers[0].learner.clone(), runtime.handle().clone());
        let total = 4 * model.tower_parameters() as usize;
        move || {
            let request = wire::WeightsRequest { epoch, tower: true, ..Default::default() };
            let mut chunks = runtime.block_on(learner.weights(request))?.into_inner();
            let (mut transfer, mut values) = (Transfer::new(epoch, total), Vec::with_capacity(total));
            while let Some(chunk) = runtime.block_on(chunks.message())? {
                pulse::beat();
                values.extend_from_slice(&transfer.take(chunk)?);
            }
            Ok(values)
        }
    }

    /// As [`Fetcher::fetch`]. Several learners must be asked for one `version` by its number.
    pub async fn fetch(self, version: Option<Version>, latest: Version) -> Result<Option<Arc<Snapshot>>> {
        let parts = try_join_all(self.fetchers.into_iter().map(|fetcher| fetcher.fetch(version, latest))).await?;
        let Some(parts) = parts.into_iter().collect::<Option<Vec<_>>>() else { return Ok(None) };
        let mut left = Vec::from_iter(parts.iter().map(|part| part.shared_bytes().clone()));
        let pieces = self.order.iter().map(|(learner, len)| left[*learner].split_to(*len)).collect();
        Ok(Some(Arc::new(Snapshot::joined(parts[0].version(), pieces))))
    }
}

/// It goes to the device as it comes, so the host never holds it.
fn fetch_base(runtime: &Runtime, mut learner: Client, epoch: u64, weights: &Weights) -> Result<()> {
    let selection = weights.wanted_of_base();
    let request = wire::WeightsRequest { epoch, frozen: true, regions: selection.to_wire(), ..Default::default() };
    let mut chunks = runtime.block_on(learner.weights(request))?.into_inner();
    let mut transfer = Transfer::new(epoch, selection.len());
    weights.set_base(|| {
        pulse::beat();
        Ok(transfer.take(runtime.block_on(chunks.message())?.context("it stopped before its end")?)?)
    })
}
