//! Chooses the files of one subset and split of a data set, by their paths.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use super::formats::{FORMATS, format_of};

pub(super) const TRAIN: &str = "train";
const SPLITS: [&str; 8] = [TRAIN, "test", "validation", "valid", "val", "dev", "eval", "evaluation"];
/// Shards that are called so say nothing about their split.
const PLAIN_SHARDS: [&str; 4] = ["data", "dataset", "part", "shard"];
/// What the `datasets` library saves beside the rows, or passes over.
const METADATA: [&str; 5] =
    ["config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"];

const NO_DATA: &str = "it has no Parquet, Arrow, JSONL, JSON, CSV or TSV file";

/// Either may be empty, for the usual one.
#[derive(Clone, Copy, Default)]
pub(super) struct Choice<'a> {
    pub subset: &'a str,
    pub split: &'a str,
}

impl<'a> Choice<'a> {
    /// Takes `PLACE[:subset[:split]]` apart.
    pub fn split_off(source: &'a str) -> (&'a str, Self) {
        let mut parts = source.splitn(3, ':');
        let [place, subset, split] = [(); 3].map(|()| parts.next().unwrap_or_default());
        (place, Self { subset, split })
    }

    pub fn split(self) -> &'a str {
        if self.split.is_empty() { TRAIN } else { self.split }
    }

    /// A file's subset, and any split. Shards are called `SPLIT-00000-of-00001`, and other files have the split as a word.
    fn label(self, path: &str) -> (&str, Option<&str>) {
        let (folder, file) = path.rsplit_once('/').unwrap_or(("", path));
        let named = path.rsplit(|c: char| "/-_. =".contains(c) || c.is_ascii_digit()).find_map(split_named);
        let is_split = |name: &&str| {
            *name == self.split
                || name.split('_').any(|word| split_named(word).is_some())
                || (named.is_none() && !PLAIN_SHARDS.contains(name))
        };
        let split = file.split('-').next().filter(|_| file.contains("-of-")).filter(is_split).or(named);
        let is_subset =
            |name: &&str| !["", "data"].contains(name) && Some(*name) != split && split_named(name).is_none();
        (folder.split('/').find(is_subset).unwrap_or("default"), split)
    }
}

/// The split that a word such as `Testing` or `test1` names.
fn split_named(word: &str) -> Option<&'static str> {
    let word = word.trim_end_matches(char::is_numeric).to_lowercase();
    SPLITS.into_iter().find(|split| *split == word.trim_end_matches("ing"))
}

pub(super) fn is_data(path: &str) -> bool {
    format_of(path).is_some() && !METADATA.contains(&path.rsplit('/').next().unwrap_or_default())
}

/// The split that a file's path names.
pub(super) fn split_of<'a>(path: &'a str, choice: Choice) -> Option<&'a str> {
    choice.label(path).1
}

/// Whether somebody who made this choice might expect the file to be read.
pub(super) fn may_be_meant(path: &str, choice: Choice) -> bool {
    let (subset, split) = choice.label(path);
    is_data(path)
        && (choice.subset.is_empty() || subset == choice.subset)
        && split.map_or(choice.split() == TRAIN, |split| split == choice.split())
}

/// A repository may hold the same rows in two formats.
fn in_best_format(paths: &[String]) -> Result<Vec<&str>> {
    let is_packed_copy = |path: &str| {
        path.rsplit_once('.').is_some_and(|(bare, _)| is_data(bare) && paths.iter().any(|own| own == bare))
    };
    let usable = || paths.iter().map(String::as_str).filter(|path| is_data(path) && !is_packed_copy(path));
    let of = |format| Vec::from_iter(usable().filter(|path| format_of(path) == Some(format)));
    FORMATS.into_iter().map(of).find(|paths| !paths.is_empty()).context(NO_DATA)
}

/// For a repository, whose folders are its subsets.
pub(super) fn choose(paths: &[String], choice: Choice) -> Result<Vec<String>> {
    let mut paths = in_best_format(paths)?;
    let subsets: BTreeSet<&str> = paths.iter().map(|path| choice.label(path).0).collect();
    let subset = match choice.subset {
        "" if subsets.len() == 1 => subsets.first().expect("there is one"),
        "" => "default",
        subset => subset,
    };
    ensure!(subsets.contains(subset), "its subsets are {subsets:?}; name one, as in owner/name:subset");
    paths.retain(|path| choice.label(path).0 == subset);
    of_split(paths, choice)
}

/// A folder's own folders are read together, unless one is named. If it holds just one split, that is the one meant.
pub(super) fn choose_in_folder(paths: &[String], choice: Choice) -> Result<Vec<String>> {
    if !choice.subset.is_empty() {
        return choose(paths, choice);
    }
    let paths: Vec<&str> = paths.iter().map(String::as_str).filter(|path| is_data(path)).collect();
    let splits: BTreeSet<_> = paths.iter().map(|path| choice.label(path).1).collect();
    let choice = match splits.first().context(NO_DATA)? {
        Some(split) if splits.len() == 1 && choice.split.is_empty() => Choice { split, ..choice },
        _ => choice,
    };
    Ok(in_best_format(&of_split(paths, choice)?)?.into_iter().map(str::to_owned).collect())
}

fn of_split(mut paths: Vec<&str>, choice: Choice) -> Result<Vec<String>> {
    // Beside a file that is named for training, one that names no split may well be a test.
    let unnamed = if paths.iter().any(|path| choice.label(path).1 == Some(TRAIN)) { "other" } else { TRAIN };
    let splits: BTreeSet<&str> = paths.iter().map(|path| choice.label(path).1.unwrap_or(unnamed)).collect();
    ensure!(splits.contains(choice.split()), "its splits are {splits:?}; name one, as in NAME:{}:split", choice.subset);
    paths.retain(|path| choice.label(path).1.unwrap_or(unnamed) == choice.split());
    paths.sort_unstable();
    Ok(paths.into_iter().map(str::to_owned).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_usual_repository_layouts_give_the_right_files() {
        let choose = |paths: &str, subset, split| {
            let paths: Vec<String> = paths.split(' ').map(String::from).collect();
            let chosen = super::choose(&paths, super::Choice { subset, split });
            chosen.map(|paths| paths.join(" ")).unwrap_or_else(|error| error.to_string())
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
        let saved = "dataset_dict.json test/data-00000-of-00001.arrow train/data-00000-of-00001.arrow train/state.json";
        assert_eq!(choose(saved, "", ""), "train/data-00000-of-00001.arrow");
    }
}
