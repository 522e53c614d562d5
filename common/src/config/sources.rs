//! The settings that name data: sources joined by ` + `, each of them `[SHARE*]PLACE`.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Error, Result};

use super::JOINT;

pub const ADDITION: &str = "addition";
/// The name of the built-in tool, and of the built-in task that needs it.
pub const CALCULATOR: &str = "calculator";
/// The built-in task with long answers.
pub const REPEATED_ADDITION: &str = "repeated-addition";
const BUILT_IN: [&str; 5] = [ADDITION, "subtraction", "reversal", CALCULATOR, REPEATED_ADDITION];

#[derive(Clone, Debug, PartialEq)]
pub struct DataSource {
    pub share: Option<f64>,
    /// A built-in task, a file, a glob, or a folder or a Hub id with any `:subset:split`.
    pub place: String,
}

impl DataSource {
    /// `0.3*B` is a share of B, unless it is a glob that matches something.
    fn parse(text: &str) -> Self {
        let parts = text.split_once('*').and_then(|(share, rest)| Some((share.trim().parse::<f64>().ok()?, rest)));
        match parts {
            Some((share, rest)) if share > 0.0 && share <= 1.0 && !Self::is_present(text) => {
                Self { share: Some(share), place: rest.trim_start().into() }
            }
            _ => Self { share: None, place: text.into() },
        }
    }

    pub fn is_built_in(&self) -> bool {
        BUILT_IN.contains(&self.place.as_str())
    }

    /// Whether it is a file or a folder of this machine.
    pub fn is_local(place: &str) -> bool {
        Path::new(place).exists() || place.split(':').next().is_some_and(|folder| Path::new(folder).is_dir())
    }

    /// Whether it is that, or a glob that matches something.
    pub fn is_present(place: &str) -> bool {
        Self::is_local(place) || glob::glob(place).is_ok_and(|mut paths| paths.next().is_some())
    }

    pub fn is_glob(place: &str) -> bool {
        place.contains(['*', '?', '['])
    }
}

#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// As the user wrote it, which is how results name it.
    text: String,
    pub all: Vec<DataSource>,
}

impl Sources {
    pub fn of(all: Vec<DataSource>) -> Self {
        let text = |own: &DataSource| own.share.map(|share| format!("{share}*")).unwrap_or_default() + &own.place;
        Self { text: Vec::from_iter(all.iter().map(text)).join(JOINT), all }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn is_built_in(&self) -> bool {
        !self.is_empty() && self.all.iter().all(DataSource::is_built_in)
    }

    pub fn has_shares(&self) -> bool {
        self.all.iter().any(|source| source.share.is_some())
    }

    pub fn places(&self) -> Vec<&str> {
        self.all.iter().map(|source| source.place.as_str()).collect()
    }

    /// Gives each source that is not built in another place.
    pub fn relocate(&mut self, change: impl Fn(&str) -> Result<String>) -> Result<()> {
        if self.is_built_in() {
            return Ok(());
        }
        let mut all = std::mem::take(&mut self.all);
        for source in all.iter_mut().filter(|source| !source.is_built_in()) {
            source.place = change(&source.place)?;
        }
        *self = Self::of(all);
        Ok(())
    }
}

impl PartialEq for Sources {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl FromStr for Sources {
    type Err = Error;

    /// A path that exists is one source, whatever it has in it. Built-in tasks need no spaces around their `+`.
    fn from_str(text: &str) -> Result<Self> {
        let tasks = Vec::from_iter(text.split('+').map(|task| DataSource::parse(task.trim())));
        if tasks.iter().all(DataSource::is_built_in) {
            return Ok(Self { text: text.into(), all: tasks });
        }
        let mut all = Vec::new();
        let mut rest = Some(text).filter(|text| !text.is_empty());
        while let Some(left) = rest {
            let ends: Vec<usize> = left.match_indices(JOINT).map(|(at, _)| at).chain([left.len()]).collect();
            let exists = |end: &&usize| Path::new(&DataSource::parse(&left[..**end]).place).exists();
            let end = *ends.iter().rfind(exists).unwrap_or(&ends[0]);
            all.push(DataSource::parse(&left[..end]));
            rest = left[end..].strip_prefix(JOINT);
        }
        Ok(Self { text: text.into(), all })
    }
}

impl fmt::Display for Sources {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}
