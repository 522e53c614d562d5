//! Keeps the keys in a reward's URL out of what people pass around.
//!
//! A stored config has a mark in each key's place. The whole `reward` setting lies beside it, in a file that only its
//! owner can read.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};

use super::{Config, Judge};
use crate::files::{read_json, write_atomically};
use crate::records::CONFIG_FILE;

pub const FILE: &str = "reward-keys.json";
pub const MARK: &str = "[hidden]";
/// How the names of parameters that are keys end.
const NAMES: &str =
    "key token secret pass password passwd pwd auth authorization sig signature code credential session";

/// By its name, or by a long stretch of letters and digits that no person made up.
fn is_key(name: &str, value: &str) -> bool {
    let is_random =
        |part: &str| part.len() >= 16 && part.contains(char::is_numeric) && part.contains(char::is_alphabetic);
    (!value.is_empty() && NAMES.split(' ').any(|end| name.to_lowercase().ends_with(end)))
        || value.split(|c: char| !c.is_alphanumeric()).any(is_random)
}

/// Where the URLs in `text` have a user and a password, or a key as a parameter's value.
fn places(text: &str) -> Vec<Range<usize>> {
    let mut places: Vec<Range<usize>> = Vec::new();
    for (at, separator) in text.match_indices("://") {
        let start = at + separator.len();
        if places.last().is_some_and(|last| start <= last.end) {
            continue;
        }
        let url = text[start..].split(|c: char| c.is_whitespace() || "\"`".contains(c)).next().unwrap_or_default();
        let authority = url.split(['/', '?', '#']).next().unwrap_or_default();
        places.extend(authority.rfind('@').map(|end| start..start + end));
        let Some((before, query)) = url.split_once('?') else { continue };
        let mut next = start + before.len() + 1;
        for parameter in query.split('&') {
            let (name, value) = parameter.split_once('=').unwrap_or(("", parameter));
            next += parameter.len() + 1;
            if is_key(name, value) {
                places.push(next - 1 - value.len()..next - 1);
            }
        }
    }
    places
}

pub fn found_in(text: &str) -> impl Iterator<Item = &str> {
    places(text).into_iter().map(|place| &text[place])
}

pub fn hidden(text: &str) -> String {
    let (mut shown, mut done) = (String::new(), 0);
    for place in places(text) {
        if place.start >= done {
            shown.extend([&text[done..place.start], MARK]);
            done = place.end;
        }
    }
    shown + &text[done..]
}

/// The `reward` settings that have keys, by the id of their run. A run's own folder has one, with an empty id.
#[derive(Default)]
pub struct Keys(BTreeMap<String, String>);

impl Keys {
    /// Somebody who may read the folder and not its keys can still draw its report.
    pub fn of(folder: &Path) -> Self {
        Self(read_json(&folder.join(FILE)).unwrap_or_default())
    }

    /// The config's text, with its keys taken out and kept here.
    pub fn take(&mut self, id: &str, config: &Config) -> String {
        self.hide(id, &config.reward.to_string());
        config.without_keys().to_toml()
    }

    /// The same, for a `reward` alone.
    pub fn hide(&mut self, id: &str, reward: &str) -> String {
        let shown = hidden(reward);
        if shown != reward {
            self.0.insert(id.into(), reward.into());
        }
        shown
    }

    /// The whole of a stored `reward`, unless that was edited since.
    pub fn whole(&self, id: &str, reward: &str) -> Option<String> {
        self.0.get(id).filter(|whole| hidden(whole) == reward).cloned()
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let (path, partial) = (folder.join(FILE), folder.join(FILE).with_extension("partial"));
        let write = || -> Result<()> {
            let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
            file.write_all(&serde_json::to_vec(&self.0)?)?;
            file.sync_all()?;
            Ok(std::fs::rename(&partial, &path)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

impl Config {
    /// For showing to people.
    pub fn without_keys(&self) -> Self {
        let mut shown = self.clone();
        for term in &mut shown.reward.terms {
            if let Judge::Http(url) = &mut term.judge {
                *url = hidden(url);
            }
        }
        shown
    }

    /// Writes a run's `config.toml`.
    pub fn store_in(&self, folder: &Path) -> Result<()> {
        let mut keys = Keys::default();
        let text = keys.take("", self);
        keys.save(folder)?;
        crate::migrate::before_new_config(folder, self)?;
        write_atomically(&folder.join(CONFIG_FILE), text)
    }
}
