//! Downloads from the Hugging Face Hub, into the cache that Python shares.

mod cache;
mod client;
mod environment;
mod meter;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow, ensure};
use glob::Pattern;
use rayon::prelude::*;
use stagger_common::activity::Activity;
use stagger_common::files::read_json;
use stagger_common::{pulse, terminal};

use self::cache::Cache;
use self::client::{Client, Remote, is_outage};
use self::meter::Meter;

/// How many files are fetched at a time.
const STREAMS: usize = 8;

/// Set once the Hub has failed to answer and the cache has stood in, so that later calls do not wait for it again.
static IS_UNREACHABLE: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model,
    DataSet,
}

impl Kind {
    fn plural(self) -> &'static str {
        match self {
            Self::Model => "models",
            Self::DataSet => "datasets",
        }
    }

    fn is_offline(self) -> bool {
        let switches = ["HF_DATASETS_OFFLINE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"];
        environment::is_on(if self == Self::DataSet { &switches } else { &switches[1..] })
    }
}

/// The paths of a data set's files.
pub(crate) struct Listing {
    pub paths: Vec<String>,
    /// If not, they are only those that another program left in the cache.
    pub is_whole: bool,
}

#[derive(Clone, Copy)]
pub struct Repository<'a> {
    owner: &'a str,
    name: &'a str,
    /// A branch, a tag or a commit.
    pub revision: Option<&'a str>,
}

impl<'a> Repository<'a> {
    /// If `text` has the form `owner/name` or `owner/name@revision`.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (id, revision) = text.split_once('@').map_or((text, None), |(id, revision)| (id, Some(revision)));
        let (owner, name) = id.split_once('/')?;
        (owner.starts_with(char::is_alphanumeric) && !name.contains('/')).then_some(Self { owner, name, revision })
    }

    /// Without the revision.
    pub fn id(self) -> String {
        format!("{}/{}", self.owner, self.name)
    }

    /// The folder with a model's files that match `patterns`. It is named after its commit.
    pub fn model(self, patterns: &[&str]) -> Result<PathBuf> {
        let patterns = patterns.iter().map(|pattern| Pattern::new(pattern)).collect::<Result<Vec<_>, _>>()?;
        let is_wanted = |path: &String| patterns.iter().any(|pattern| pattern.matches(path));
        let wanted = |client: &Client| Ok(client.list()?.into_iter().filter(is_wanted).collect());
        self.fetch(Kind::Model, wanted, |snapshot| files_under(snapshot).iter().any(is_wanted))
    }

    pub(crate) fn list_data(self) -> Result<Listing> {
        let cache = Cache::of(self, Kind::DataSet);
        let cached = || {
            let snapshot = cache.snapshot()?;
            let kept: Option<Vec<String>> = read_json(&cache.listing_of(&snapshot)).ok();
            Some(Listing { is_whole: kept.is_some(), paths: kept.unwrap_or_else(|| files_under(&snapshot)) })
        };
        let asked = || Ok(Listing { paths: Client::new(self, Kind::DataSet)?.list()?, is_whole: true });
        self.ask(Kind::DataSet, asked, cached)
    }

    /// The folder with these `paths` of a data set. Its `listing` is kept, so that the same files are chosen offline.
    pub(crate) fn data(self, paths: &[String], listing: &Listing) -> Result<PathBuf> {
        let has_all = |snapshot: &Path| paths.iter().all(|path| snapshot.join(path).exists());
        let snapshot = self.fetch(Kind::DataSet, |_| Ok(paths.to_vec()), has_all)?;
        let kept = Cache::of(self, Kind::DataSet).listing_of(&snapshot);
        if listing.is_whole && !kept.exists() {
            // A cache that can only be read serves all the same.
            let _ = cache::replace(&kept, |new| std::fs::write(new, serde_json::json!(listing.paths).to_string()));
        }
        Ok(snapshot)
    }

    /// The folder with the `wanted` files. Without the Hub it is the cached one, if that `suffices`.
    fn fetch(
        self,
        kind: Kind,
        wanted: impl Fn(&Client) -> Result<Vec<String>>,
        suffices: impl Fn(&Path) -> bool,
    ) -> Result<PathBuf> {
        let (cache, client) = (Cache::of(self, kind), Client::new(self, kind)?);
        let streams = rayon::ThreadPoolBuilder::new().num_threads(STREAMS).build()?;
        let described = || {
            let paths = wanted(&client)?;
            streams.install(|| paths.par_iter().map(|path| client.describe(path).context(path.clone())).collect())
        };
        let nothing_to_fetch = || cache.snapshot().filter(|snapshot| suffices(snapshot)).map(|_| Vec::new());
        let remotes: Vec<Remote> = self.ask(kind, described, nothing_to_fetch)?;
        let Some(Remote { commit, .. }) = remotes.first() else {
            return cache.snapshot().context("it has none of the files that are needed");
        };
        ensure!(remotes.iter().all(|remote| remote.commit == *commit), "it got a new commit just now; try again");
        let meters = Vec::from_iter(remotes.iter().map(|_| Meter::default()));
        let _downloading = meter::downloading(self.id(), &remotes, meters.clone());
        let store = |(remote, meter): (&Remote, &Meter)| {
            cache.store(remote, &client, meter).context(remote.path.clone())?;
            meter.set(remote.size.unwrap_or_default());
            Ok(())
        };
        streams.install(|| remotes.par_iter().zip(&meters).try_for_each(store)).map_err(refusal)?;
        // Only now, or a later run without the Hub would take some of the files for all.
        cache.link(commit, &remotes)
    }

    /// What the Hub gives or, offline or if it fails, what is `cached`.
    fn ask<T>(self, kind: Kind, asked: impl Fn() -> Result<T>, cached: impl Fn() -> Option<T>) -> Result<T> {
        if kind.is_offline() {
            return cached().context(
                "it is not on this machine, and HF_HUB_OFFLINE, TRANSFORMERS_OFFLINE or HF_DATASETS_OFFLINE keeps the Hub out",
            );
        }
        if let Some(found) = IS_UNREACHABLE.load(Ordering::Relaxed).then(&cached).flatten() {
            return Ok(found);
        }
        let _asking = Activity::begin(format!("asking the Hub about {}", self.id()));
        asked().or_else(|error| {
            let Some(found) = cached() else { return Err(refusal(error)) };
            IS_UNREACHABLE.fetch_or(is_outage(&error), Ordering::Relaxed);
            terminal::warn(format!("the Hub fails ({}), so {} comes from the cache", error.root_cause(), self.id()));
            Ok(found)
        })
    }

    fn revision_or_main(self) -> &'a str {
        self.revision.unwrap_or("main")
    }

    fn note_waiting(self) {
        pulse::beat();
        terminal::warn(format!("another process is downloading {}; waiting for it", self.id()));
    }
}

fn refusal(error: anyhow::Error) -> anyhow::Error {
    anyhow!(
        "it is not on this machine, and the Hub did not give it ({error:#}); check the name, HF_TOKEN and the network"
    )
}

/// Their paths within `folder`.
pub(crate) fn files_under(folder: &Path) -> Vec<String> {
    let entries = walkdir::WalkDir::new(folder).follow_links(true).into_iter();
    // What cannot be read is listed too, so that it is refused and not passed over.
    let paths = entries.filter_map(|entry| match entry {
        Ok(entry) => (!entry.file_type().is_dir()).then(|| entry.into_path()),
        Err(error) => error.path().map(Path::to_owned),
    });
    paths.filter_map(|path| Some(path.strip_prefix(folder).ok()?.to_string_lossy().into_owned())).collect()
}
