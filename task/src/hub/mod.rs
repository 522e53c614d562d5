//! Downloads from the Hugging Face Hub, into the cache that Python shares.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClientSync, HFError};
use stagger_common::{pulse, terminal};

/// Set once the Hub has failed to answer and the cache has stood in, so that later calls do not wait for it again.
static IS_UNREACHABLE: AtomicBool = AtomicBool::new(false);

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
        let repository = HFClientSync::new()?.model(self.owner, self.name);
        self.fetch(|is_local| {
            let request = repository.snapshot_download().maybe_revision(self.revision);
            let request = request.allow_patterns(patterns.iter().map(|pattern| pattern.to_string()).collect());
            request.local_files_only(is_local).send()
        })
    }

    /// The path of every file in a data set or, without the Hub, of those in the cache.
    pub(crate) fn data_files(self) -> Result<Vec<String>> {
        let repository = HFClientSync::new()?.dataset(self.owner, self.name);
        self.fetch(|is_local| {
            if is_local {
                let request = repository.snapshot_download().maybe_revision(self.revision);
                return Ok(files_under(&request.local_files_only(true).send()?));
            }
            let entries = repository.list_tree().maybe_revision(self.revision).recursive(true).send()?;
            let path = |entry| if let RepoTreeEntry::File { path, .. } = entry { Some(path) } else { None };
            Ok(entries.into_iter().filter_map(path).collect())
        })
    }

    pub(crate) fn data_file(self, path: &str) -> Result<PathBuf> {
        let repository = HFClientSync::new()?.dataset(self.owner, self.name);
        self.fetch(|is_local| {
            repository.download_file().filename(path).maybe_revision(self.revision).local_files_only(is_local).send()
        })
    }

    /// Makes a `request` of the Hub or, if it is told so, of the cache alone.
    fn fetch<T>(self, request: impl Fn(bool) -> Result<T, HFError>) -> Result<T> {
        if is_cache_only()
            && let cached = request(true)
            && (is_offline() || cached.is_ok())
        {
            return cached.map_err(refusal);
        }
        loop {
            match request(false) {
                Err(HFError::CacheLockTimeout { .. }) => {
                    pulse::beat();
                    terminal::warn(format!("another process is downloading {}; waiting for it", self.id()));
                }
                Err(error) if is_outage(&error) => {
                    let cached = request(true).map_err(|_| refusal(error))?;
                    IS_UNREACHABLE.store(true, Ordering::Relaxed);
                    terminal::warn(format!("the Hub does not answer, so {} comes from the cache", self.id()));
                    return Ok(cached);
                }
                answer => return answer.map_err(refusal),
            }
        }
    }
}

fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| matches!(&*value.to_lowercase(), "1" | "true"))
}

pub(crate) fn is_cache_only() -> bool {
    is_offline() || IS_UNREACHABLE.load(Ordering::Relaxed)
}

fn is_outage(error: &HFError) -> bool {
    match error {
        HFError::Http { context } => context.status.is_server_error(),
        error => matches!(error, HFError::Request { .. } | HFError::RateLimited { .. }),
    }
}

fn refusal(error: HFError) -> anyhow::Error {
    anyhow!(
        "it is not on this machine, and the Hub did not give it ({error}); check the name, HF_TOKEN and the network"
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
