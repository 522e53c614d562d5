//! The files that a `data` setting names: single ones, folders, globs and data sets on the Hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use stagger_common::config::DataSource;
use stagger_common::files::read_text;
use stagger_common::terminal::warn;

use super::card::{self, Card};
use super::formats::format_of;
use super::splits::{self, Choice};
use crate::hub::{self, Repository, files_under};

pub(super) fn of(source: &str) -> Result<Vec<PathBuf>> {
    let (place, choice) =
        if Path::new(source).exists() { (source, Choice::default()) } else { Choice::split_off(source) };
    if Path::new(place).is_dir() {
        in_folder(Path::new(place), choice).with_context(|| format!("cannot read the folder {place}"))
    } else if Path::new(source).exists() {
        Ok(vec![source.into()])
    } else if DataSource::is_glob(source) {
        matching(source)
    } else if let Some(repository) = Repository::parse(place).filter(|_| format_of(place).is_none()) {
        on_the_hub(repository, choice).with_context(|| format!("cannot load the data set `{source}`"))
    } else {
        bail!("there is no file {source}; give `addition`, a file of prompts, or a Hub id such as owner/name")
    }
}

/// Spark's `_SUCCESS` and checksums, and what editors and file managers leave.
fn is_hidden(path: &str) -> bool {
    path.split('/').any(|name| name.starts_with(['.', '_']))
}

fn in_folder(folder: &Path, choice: Choice) -> Result<Vec<PathBuf>> {
    let all: Vec<String> = files_under(folder).into_iter().filter(|path| !is_hidden(path)).collect();
    let card = folder.join(card::FILE);
    let chosen = match card.exists().then(|| Card::parse(&read_text(&card)?)).transpose()?.flatten() {
        Some(card) => card.choose(&all, choice)?,
        None => {
            let chosen = splits::choose_in_folder(&all, choice)?;
            let unread: Vec<&String> =
                all.iter().filter(|path| splits::may_be_meant(path, choice) && !chosen.contains(path)).collect();
            if let Some(first) = unread.first() {
                let (count, folder) = (unread.len(), folder.display());
                warn(format!("{count} data files in {folder} are not read, such as {first}; a glob can name them"));
            }
            chosen
        }
    };
    check_shards(&chosen).context("a shard is missing; fetch it, or name the others with a glob")?;
    Ok(chosen.iter().map(|path| folder.join(path)).collect())
}

fn matching(pattern: &str) -> Result<Vec<PathBuf>> {
    let found = glob::glob(pattern).with_context(|| format!("there is no file {pattern}, and it is no glob"))?;
    let mut paths = found.collect::<Result<Vec<_>, _>>()?;
    paths.retain(|path| !path.is_dir() && !is_hidden(&path.file_name().unwrap_or_default().to_string_lossy()));
    ensure!(!paths.is_empty(), "no file matches {pattern}");
    if let Err(gap) = check_shards(&Vec::from_iter(paths.iter().map(|path| path.to_string_lossy().into_owned()))) {
        warn(format!("a shard is missing: {gap}"));
    }
    Ok(paths)
}

fn on_the_hub(repository: Repository, choice: Choice) -> Result<Vec<PathBuf>> {
    let all = repository.data_files()?;
    let has_card = all.iter().any(|path| path == card::FILE);
    if !has_card && hub::is_cache_only() {
        warn(format!("the cache has no README of {}, so its splits are told by the files' names", repository.id()));
    }
    let card = has_card.then(|| Card::parse(&read_text(&repository.data_file(card::FILE)?)?)).transpose()?.flatten();
    let chosen = card.map_or_else(|| splits::choose(&all, choice), |card| card.choose(&all, choice))?;
    check_shards(&chosen).context("a shard is missing")?;
    chosen.iter().map(|path| repository.data_file(path)).collect()
}

/// Files named as in `train-00001-of-00004` must all be there.
fn check_shards(paths: &[String]) -> Result<()> {
    let (numbered, mut sets) = (Regex::new(r"^(.*[-_.])([0-9]+)-of-([0-9]{1,9})")?, BTreeMap::<_, BTreeSet<_>>::new());
    for found in paths.iter().filter_map(|path| numbered.captures(path)) {
        let (_, [name, index, count]) = found.extract();
        sets.entry((name, count.parse::<usize>()?)).or_default().insert(index);
    }
    for ((name, count), present) in sets {
        ensure!(present.len() >= count, "only {} of the {count} files {name}* are there", present.len());
    }
    Ok(())
}
