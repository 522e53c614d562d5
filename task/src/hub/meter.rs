//! Counts the bytes of a download, for the lines that say how far it is.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use stagger_common::activity::Activity;

use super::client::Remote;
use super::environment;

/// How many bytes of one file are on this machine.
#[derive(Clone, Default)]
pub(super) struct Meter(Arc<AtomicU64>);

impl Meter {
    pub fn set(&self, bytes: u64) {
        self.0.store(bytes, Ordering::Relaxed);
    }
}

impl ProgressHandler for Meter {
    fn on_progress(&self, event: &ProgressEvent) {
        if let ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) = event {
            self.set(*bytes_completed);
        }
    }
}

/// `meters` has one for each of the `files` of the repository `id`.
pub(super) fn downloading(id: String, files: &[Remote], meters: Vec<Meter>) -> Option<Activity> {
    let total: u64 = files.iter().filter_map(|file| file.size).sum();
    let describe = move || {
        let held: u64 = meters.iter().map(|meter| meter.0.load(Ordering::Relaxed)).sum();
        format!("downloading {id}: {:.1} of {:.1} MB", held as f64 / 1e6, total.max(held) as f64 / 1e6)
    };
    (!environment::is_on(&["HF_HUB_DISABLE_PROGRESS_BARS"])).then(|| Activity::changing(describe))
}
