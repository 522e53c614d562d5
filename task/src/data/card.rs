//! The `configs:` at the top of a data set's README, which say what files each subset and split has.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use glob::{MatchOptions, Pattern};
use serde::Deserialize;

use super::splits::{self, Choice, TRAIN};

pub(super) const FILE: &str = "README.md";

#[derive(Deserialize)]
pub(super) struct Card {
    #[serde(default)]
    configs: Vec<Subset>,
}

#[derive(Deserialize)]
struct Subset {
    config_name: String,
    #[serde(default)]
    default: bool,
    #[serde(default)]
    data_dir: String,
    data_files: Option<Files>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Files {
    Train(Patterns),
    Listed(Vec<Split>),
    Named(BTreeMap<String, Patterns>),
}

#[derive(Deserialize)]
struct Split {
    split: String,
    path: Patterns,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Patterns {
    One(String),
    Many(Vec<String>),
}

impl Card {
    /// Nothing, if the README lists no subsets.
    pub fn parse(readme: &str) -> Result<Option<Self>> {
        let mut lines = readme.trim_start().lines();
        let has_header = lines.next().is_some_and(|line| line.trim() == "---");
        let header: Vec<&str> = lines.take_while(|line| has_header && line.trim_end() != "---").collect();
        if !header.iter().any(|line| line.starts_with("configs:")) {
            return Ok(None);
        }
        let card: Self = serde_yaml_ng::from_str(&header.join("\n")).context("the `configs` in its README.md")?;
        Ok(Some(card).filter(|card| !card.configs.is_empty()))
    }

    pub fn choose(&self, paths: &[String], choice: Choice) -> Result<Vec<String>> {
        let Subset { data_dir, data_files, .. } = self.subset(choice.subset)?;
        let folder = match data_dir.trim_start_matches("./").trim_matches('/') {
            "" | "." => String::new(),
            folder => format!("{folder}/"),
        };
        let within: Vec<String> = paths.iter().filter_map(|path| path.strip_prefix(&folder)).map(Into::into).collect();
        let chosen = match data_files {
            Some(files) => files.of(choice)?.among(&within)?,
            None => splits::choose_in_folder(&within, Choice { subset: "", split: choice.split() })?,
        };
        Ok(chosen.into_iter().map(|path| format!("{folder}{path}")).collect())
    }

    fn subset(&self, name: &str) -> Result<&Subset> {
        let is_meant = |subset: &&Subset| match name {
            "" => subset.default || subset.config_name == "default" || self.configs.len() == 1,
            name => subset.config_name == name,
        };
        let names: std::collections::BTreeSet<_> = self.configs.iter().map(|subset| &subset.config_name).collect();
        let found = self.configs.iter().find(is_meant);
        found.with_context(|| format!("its subsets are {names:?}; name one, as in owner/name:subset"))
    }
}

impl Files {
    fn of(&self, choice: Choice) -> Result<&Patterns> {
        let splits: BTreeMap<&str, &Patterns> = match self {
            Self::Train(patterns) => [(TRAIN, patterns)].into(),
            Self::Listed(splits) => splits.iter().map(|split| (split.split.as_str(), &split.path)).collect(),
            Self::Named(splits) => splits.iter().map(|(name, patterns)| (name.as_str(), patterns)).collect(),
        };
        let advice = || format!("its splits are {:?}; name one, as in NAME:{}:split", splits.keys(), choice.subset);
        splits.get(choice.split()).copied().with_context(advice)
    }
}

impl Patterns {
    /// In the order of the patterns, and then of the names.
    fn among(&self, paths: &[String]) -> Result<Vec<String>> {
        let patterns = match self {
            Self::One(pattern) => std::slice::from_ref(pattern),
            Self::Many(patterns) => patterns,
        };
        let mut chosen = Vec::new();
        for pattern in patterns {
            // One star stays within a folder. The Hub lets two cross folders anywhere in a name.
            let options = MatchOptions { require_literal_separator: !pattern.contains("**"), ..MatchOptions::new() };
            let relative = pattern.trim_start_matches("./");
            let glob = Pattern::new(relative).or_else(|_| Pattern::new(&relative.replace("**", "*")))?;
            let mut own: Vec<_> =
                paths.iter().filter(|p| splits::is_data(p) && glob.matches_with(p, options)).collect();
            ensure!(!own.is_empty(), "its README.md lists {pattern}, and there is no such data file");
            own.sort_unstable();
            chosen.extend(own.into_iter().cloned());
        }
        Ok(chosen)
    }
}
