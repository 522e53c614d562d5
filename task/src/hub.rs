//! Downloads from the Hugging Face Hub, into the cache that Python shares.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClientSync, HFError};

/// The owner and the name, if `text` has the form of a Hub id.
pub fn id(text: &str) -> Option<(&str, &str)> {
    text.split_once('/').filter(|(owner, name)| owner.starts_with(char::is_alphanumeric) && !name.contains('/'))
}

fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| matches!(&*value.to_lowercase(), "1" | "true"))
}

fn refusal(error: HFError) -> anyhow::Error {
    anyhow!(
        "it is not on this machine, and the Hub did not give it ({error}); check the name, HF_TOKEN and the network"
    )
}

/// The folder with a model's files that match `patterns`.
pub fn model(owner: &str, name: &str, patterns: &[&str]) -> Result<PathBuf> {
    let (repository, patterns) = (HFClientSync::new()?.model(owner, name), patterns.iter().map(|p| p.to_string()));
    let request = repository.snapshot_download().allow_patterns(patterns.collect());
    request.local_files_only(is_offline()).send().map_err(refusal)
}

/// The path of every file in a data set or, when offline, of those in the cache.
pub fn data_files(owner: &str, name: &str) -> Result<Vec<String>> {
    let repository = HFClientSync::new()?.dataset(owner, name);
    if is_offline() {
        let folder = repository.snapshot_download().local_files_only(true).send().map_err(refusal)?;
        let paths = walkdir::WalkDir::new(&folder).into_iter().flatten();
        return Ok(paths.filter_map(|entry| Some(entry.path().strip_prefix(&folder).ok()?.to_str()?.into())).collect());
    }
    let entries = repository.list_tree().recursive(true).send().map_err(refusal)?.into_iter();
    Ok(entries
        .filter_map(|entry| if let RepoTreeEntry::File { path, .. } = entry { Some(path) } else { None })
        .collect())
}

pub fn data_file(owner: &str, name: &str, path: &str) -> Result<PathBuf> {
    let repository = HFClientSync::new()?.dataset(owner, name);
    repository.download_file().filename(path).local_files_only(is_offline()).send().map_err(refusal)
}
