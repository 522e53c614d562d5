//! The files that a `data` setting names: single ones, folders, globs and data sets on the Hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use glob::Pattern;
use regex::Regex;
use serde::de::IgnoredAny;
use stagger_common::config::DataSource;
use stagger_common::files::{read_json, read_text};
use stagger_common::terminal::warn;

use super::card::{self, Card};
use super::formats::{format_of, without_format};
use super::splits::{self, Choice};
use crate::hub::{Repository, files_under};

/// As in `train-00001-of-00004.parquet`.
static SHARD: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(.*[-_./]|)([0-9]{1,6})([-_]of[-_])([0-9]{1,6})([^0-9].*|)$").expect("a valid pattern")
});

pub(super) fn of(source: &str) -> Result<Vec<PathBuf>> {
    let files = named(source)?;
    for shard in
        files.iter().filter(|file| file.file_name().is_some_and(|name| SHARD.is_match(&name.to_string_lossy())))
    {
        let is_empty = shard.metadata().is_ok_and(|stored| stored.is_file() && stored.len() == 0);
        ensure!(!is_empty, "the shard {} is empty, as a failed copy leaves it; fetch it again", shard.display());
    }
    Ok(files)
}

fn named(source: &str) -> Result<Vec<PathBuf>> {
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
        None => by_names(folder, all, choice)?,
    };
    check_shards(&chosen, |_| true).context("a shard is missing; fetch it, or name the others with a glob")?;
    Ok(chosen.iter().map(|path| folder.join(path)).collect())
}

fn by_names(folder: &Path, mut all: Vec<String>, choice: Choice) -> Result<Vec<String>> {
    all.retain(|path| splits::is_data(path));
    // Beside files of another format, a lone JSON object only describes them.
    if all.iter().any(|path| format_of(path) != Some("json")) {
        let is_one_object = |path: &str| read_json::<BTreeMap<String, IgnoredAny>>(&folder.join(path)).is_ok();
        all.retain(|path| format_of(path) != Some("json") || !is_one_object(path));
    }
    let chosen = splits::choose_in_folder(&all, choice)?;
    let stems: BTreeSet<&str> = chosen.iter().map(|path| without_format(path)).collect();
    for unread in all.iter().filter(|path| splits::may_be_meant(path, choice) && !stems.contains(without_format(path)))
    {
        ensure!(
            splits::split_of(unread, choice) != splits::split_of(&chosen[0], choice),
            "{} and {unread} differ in format; name the files that you mean with a glob",
            chosen[0]
        );
        warn(format!("{unread} in {} names no split, so it is the split `other`, and is not read", folder.display()));
    }
    Ok(chosen)
}

fn matching(pattern: &str) -> Result<Vec<PathBuf>> {
    let found = glob::glob(pattern).with_context(|| format!("there is no file {pattern}, and it is no glob"))?;
    let mut paths = found.collect::<Result<Vec<_>, _>>()?;
    paths.retain(|path| !path.is_dir() && !is_hidden(&path.file_name().unwrap_or_default().to_string_lossy()));
    ensure!(!paths.is_empty(), "no file matches {pattern}");
    // A glob may pick some shards on purpose, and then it would not match the others.
    let glob = Pattern::new(Path::new(pattern).file_name().and_then(|name| name.to_str()).unwrap_or("*"))?;
    let is_meant = |path: &str| glob.matches(path.rsplit('/').next().unwrap_or(path));
    check_shards(&Vec::from_iter(paths.iter().map(|path| path.to_string_lossy().into_owned())), is_meant)
        .context("a shard is missing; fetch it, or narrow the glob to the others")?;
    Ok(paths)
}

fn on_the_hub(repository: Repository, choice: Choice) -> Result<Vec<PathBuf>> {
    let listing = repository.list_data()?;
    let (all, readme) = (&listing.paths, [card::FILE.to_owned()]);
    let has_readme = all.contains(&readme[0]);
    let card = has_readme.then(|| Card::parse(&read_text(&repository.data(&readme, &listing)?.join(card::FILE))?));
    let card = card.transpose()?.flatten();
    let chosen = card.map_or_else(|| splits::choose(all, choice), |card| card.choose(all, choice))?;
    let are_named = chosen.len() == 1 || chosen.iter().all(|path| splits::split_of(path, choice).is_some());
    ensure!(
        listing.is_whole || has_readme || are_named,
        "the cache has no README to say which files are for training; load it once with the Hub, or give the files"
    );
    check_shards(&chosen, |_| true).context("a shard is missing")?;
    let folder = repository.data(&chosen, &listing)?;
    Ok(chosen.iter().map(|path| folder.join(path)).collect())
}

/// Of a numbered set, each shard that `is_meant` must be there.
fn check_shards(paths: &[String], is_meant: impl Fn(&str) -> bool) -> Result<()> {
    let mut sets = BTreeMap::<_, BTreeMap<usize, _>>::new();
    for found in paths.iter().filter_map(|path| SHARD.captures(path)) {
        let (_, [name, index, of, count, rest]) = found.extract();
        let (number, ending) = (index.parse()?, format!("{of}{count}{rest}"));
        sets.entry((name, count.parse::<usize>()?)).or_default().insert(number, (index.len(), ending));
    }
    for ((name, count), present) in sets {
        // They count from 0, or from 1.
        let first = usize::from(!present.contains_key(&0));
        let (width, ending) = present.values().next().expect("a set has a file");
        let mut absent = (first..first + count).filter(|number| !present.contains_key(number));
        let is_lacking = absent.any(|number| is_meant(&format!("{name}{number:0width$}{ending}")));
        ensure!(!is_lacking, "only {} of the {count} files {name}* are there", present.len());
    }
    Ok(())
}
