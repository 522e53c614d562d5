//! Keeps the keys in a reward's URL out of what people pass around.
//!
//! Any part of a URL but its host may be a key, so a stored config has a mark in the place of the rest. The whole `reward`
//! setting lies beside it, in a file that only its owner can read.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::{Config, Judge};
use crate::files::{read_json, write_atomically};
use crate::records::CONFIG_FILE;

pub const FILE: &str = "reward-keys.json";
pub const MARK: &str = "[hidden]";
/// How the names of parameters that are keys end.
const NAMES: &str =
    "key token secret pass password passwd pwd auth authorization sig signature code credential session cookie";

/// By its name, or by a long stretch of letters and digits that no person made up.
pub fn is_key(name: &str, value: &str) -> bool {
    let is_random =
        |part: &str| part.len() >= 16 && part.contains(char::is_numeric) && part.contains(char::is_alphabetic);
    let is_uuid = value.len() >= 32 && value.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    is_uuid
        || (!value.is_empty() && NAMES.split(' ').any(|end| name.to_lowercase().ends_with(end)))
        || value.split(|c: char| !c.is_alphanumeric()).any(is_random)
}

/// What follows `://` in each URL of `text`.
fn urls(text: &str) -> Vec<Range<usize>> {
    let mut urls: Vec<Range<usize>> = Vec::new();
    for (at, separator) in text.match_indices("://") {
        let start = at + separator.len();
        if urls.last().is_none_or(|last| start > last.end) {
            let length = text[start..].find(|c: char| c.is_whitespace() || "\"`".contains(c));
            urls.push(start..length.map_or(text.len(), |length| start + length));
        }
    }
    urls
}

/// Its user and password, its host, and the rest.
fn parts(url: &str) -> (Option<&str>, &str, &str) {
    let (authority, rest) = url.split_at(url.find(['/', '?', '#']).unwrap_or(url.len()));
    authority.rsplit_once('@').map_or((None, authority, rest), |(user, host)| (Some(user), host, rest))
}

/// The segments of a path and the parameters of a query, each as its name and its value.
fn pieces(rest: &str) -> impl Iterator<Item = (&str, &str)> {
    let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
    let parameters = query.split('&').map(|parameter| parameter.split_once('=').unwrap_or(("", parameter)));
    path.split('/').map(|segment| ("", segment)).chain(parameters)
}

/// What a service may repeat of the URLs in `text`: each one's path and query, and any piece that could be a key.
pub fn found_in(text: &str) -> Vec<&str> {
    let mut found = Vec::new();
    for (user, _, rest) in urls(text).into_iter().map(|url| parts(&text[url])) {
        found.extend(rest.split('?'));
        found.extend(user.into_iter().flat_map(|user| user.split(':')));
        found.extend(
            pieces(rest).filter(|(name, value)| value.len() >= 6 || is_key(name, value)).map(|(_, value)| value),
        );
    }
    found
}

/// With only the host of each URL. Four digits after the mark tell one host's services apart. What looks like a key has no part
/// in them, so a key can be renewed.
pub fn hidden(text: &str) -> String {
    let (mut shown, mut done) = (String::new(), 0);
    for url in urls(text) {
        let (user, host, rest) = parts(&text[url.clone()]);
        if user.is_none() && (rest.len() <= 1 || rest[1..].starts_with(&format!("{MARK}#"))) {
            continue;
        }
        let plain = pieces(rest).flat_map(|(name, value)| [name, if is_key(name, value) { MARK } else { value }]);
        let service = xxh3_64(Vec::from_iter(plain).join(" ").as_bytes()) as u16;
        shown += &format!("{}{host}/{MARK}#{service:04x}", &text[done..url.start]);
        done = url.end;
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
        self.0.get(id).filter(|whole| reward.contains(MARK) && hidden(whole) == hidden(reward)).cloned()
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
