//! Chooses the files of one subset and split of a data set on the Hub, by their paths.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::table::{EXTENSIONS, extension};
use crate::hub;

const SPLITS: [&str; 8] = ["train", "test", "validation", "valid", "val", "dev", "eval", "evaluation"];

/// Downloads `owner/name[:subset[:split]]`. The subset may be empty, and the split is `train` unless given.
pub fn files(name: &str) -> Result<Vec<PathBuf>> {
    let mut parts = name.splitn(3, ':');
    let [id, subset, split] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let Some((owner, set)) = hub::id(id).filter(|_| !is_data(id)) else {
        bail!("there is no file {name}; give `addition`, a file of prompts, or a Hub id such as owner/name");
    };
    let download = || {
        let paths = choose(&hub::data_files(owner, set)?, subset, if split.is_empty() { "train" } else { split })?;
        paths.iter().map(|path| hub::data_file(owner, set, path)).collect::<Result<_>>()
    };
    download().with_context(|| format!("cannot load the data set `{name}`"))
}

fn is_data(path: &str) -> bool {
    EXTENSIONS.contains(&&*extension(Path::new(path)))
}

/// The split that a word such as `Testing` or `test1` names.
fn split_named(word: &str) -> Option<&'static str> {
    let word = word.trim_end_matches(char::is_numeric).to_lowercase();
    SPLITS.into_iter().find(|split| *split == word.trim_end_matches("ing"))
}

/// A file's subset, and any split. Shards are called `SPLIT-00000-of-00001`, and other files have the split as a word.
fn label(path: &str) -> (&str, Option<&str>) {
    let (folder, file) = path.rsplit_once('/').unwrap_or(("", path));
    let named = || path.rsplit(['/', '-', '_', '.', ' ']).find_map(split_named);
    let split = if file.contains("-of-") { file.split('-').next() } else { named() };
    let is_subset = |name: &&str| !["", "data"].contains(name) && Some(*name) != split && split_named(name).is_none();
    (folder.split('/').find(is_subset).unwrap_or("default"), split)
}

fn choose(paths: &[String], subset: &str, split: &str) -> Result<Vec<String>> {
    let mut paths: Vec<&str> = paths.iter().map(String::as_str).filter(|path| is_data(path)).collect();
    // A repository may hold the same rows in two formats, and its own metadata as JSON.
    let best = ["parquet"].iter().chain(&EXTENSIONS).find(|kind| paths.iter().any(|path| path.ends_with(*kind)));
    let best = best.context("it has no JSONL, JSON, Parquet, CSV or TSV file")?;
    paths.retain(|path| path.ends_with(best));
    let subsets: BTreeSet<&str> = paths.iter().map(|path| label(path).0).collect();
    let subset = match subset {
        "" if subsets.len() == 1 => subsets.first().expect("there is one"),
        "" => "default",
        subset => subset,
    };
    ensure!(subsets.contains(subset), "its subsets are {subsets:?}; name one, as in owner/name:subset");
    paths.retain(|path| label(path).0 == subset);
    // Beside a file that is named for training, one that names no split may well be a test.
    let unnamed = if paths.iter().any(|path| label(path).1 == Some("train")) { "other" } else { "train" };
    let splits: BTreeSet<&str> = paths.iter().map(|path| label(path).1.unwrap_or(unnamed)).collect();
    ensure!(splits.contains(split), "its splits are {splits:?}; name one, as in owner/name:{subset}:split");
    paths.sort_unstable();
    Ok(paths.into_iter().filter(|path| label(path).1.unwrap_or(unnamed) == split).map(str::to_owned).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_usual_repository_layouts_give_the_right_files() {
        let choose = |paths: &str, subset, split| {
            let paths: Vec<String> = paths.split(' ').map(String::from).collect();
            super::choose(&paths, subset, split).map(|paths| paths.join(" ")).unwrap_or_else(|error| error.to_string())
        };
        let two = "README.md main/train-00000-of-00001.parquet main/test-00000-of-00001.parquet hard/train-00000-of-00001.parquet";
        assert_eq!(choose(two, "main", "test"), "main/test-00000-of-00001.parquet");
        assert!(choose(two, "", "train").contains(r#"subsets are {"hard", "main"}"#));
        assert!(choose(two, "hard", "test").contains(r#"splits are {"train"}"#));
        let shards = "data/train_sft-00001-of-00002.parquet info.json data/train_sft-00000-of-00002.parquet";
        assert!(choose(shards, "", "train_sft").starts_with("data/train_sft-00000-of-00002.parquet data/"));
        assert_eq!(choose("sums_test.jsonl latest.jsonl", "", "train"), "latest.jsonl");
        assert_eq!(choose("en/train/0.csv en/test/0.csv", "", "test"), "en/test/0.csv");
        assert_eq!(choose("Training.csv Testing.csv test1.csv eval.csv holdout.csv", "", "train"), "Training.csv");
        assert_eq!(choose("sums.csv Test/0.csv eval.csv", "", "train"), "sums.csv");
    }
}
