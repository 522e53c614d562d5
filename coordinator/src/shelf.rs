//! With sharded weights, where each learner but the first keeps its slices of the versions that servers may ask for.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use stagger_common::{Config, Snapshot, Version};
use stagger_proto::{Access, OnlyWeights};
use tokio::runtime::Runtime;
use tracing::error;

use crate::transfers::{self, Versions};

#[derive(Default)]
pub struct Shelf {
    versions: Mutex<BTreeMap<Version, Arc<Snapshot>>>,
    sent_bytes: AtomicU64,
}

impl Shelf {
    /// Serves on threads of its own, until the runtime that is returned is dropped.
    pub fn serve(
        self: Arc<Self>,
        config: &Config,
        epoch: u64,
        listener: TcpListener,
        access: Access,
    ) -> Result<Runtime> {
        let patience = Duration::from_secs_f64(config.rollout.lease_timeout_s);
        let service = OnlyWeights(move |request| transfers::of_version(self.clone(), epoch, request));
        let runtime = crate::service::runtime(config)?;
        runtime.spawn(async move {
            if let Err(cause) = stagger_proto::serve(listener, service, access, patience).await {
                error!("the gRPC service failed: {cause}");
            }
        });
        Ok(runtime)
    }

    pub fn add(&self, snapshot: Arc<Snapshot>) {
        snapshot.keep();
        self.lock().insert(snapshot.version(), snapshot);
    }

    /// Keeps the `latest` version, the one before it as the base of deltas, and the `needed` older ones. Returns those.
    pub fn keep(&self, latest: Version, needed: &[Version]) -> Vec<Arc<Snapshot>> {
        let mut versions = self.lock();
        versions.retain(|version, _| version.0 + 1 >= latest.0 || needed.contains(version));
        needed.iter().filter_map(|version| versions.get(version).cloned()).collect()
    }

    /// Since the last call.
    pub fn take_sent_bytes(&self) -> u64 {
        self.sent_bytes.swap(0, Ordering::Relaxed)
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<Version, Arc<Snapshot>>> {
        self.versions.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Versions for Shelf {
    fn find(&self, version: Option<Version>) -> Option<Arc<Snapshot>> {
        self.lock().get(&version?).cloned()
    }

    fn count_sent(&self, bytes: usize) {
        self.sent_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
    }
}
