//! The variables and the token file that huggingface_hub reads, read as it reads them.

use std::path::PathBuf;
use std::time::Duration;

use regex::{Captures, Regex};

const DEFAULT_TIMEOUT_S: u64 = 10;

/// An empty one counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// By the first of these variables that is set.
pub(super) fn is_on(names: &[&str]) -> bool {
    let value = names.iter().find_map(|name| variable(name));
    value.is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"))
}

pub(super) fn endpoint() -> String {
    variable("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').to_owned()
}

pub(super) fn timeout(name: &str) -> Duration {
    let seconds = variable(name).and_then(|value| value.trim().parse().ok()).filter(|seconds| *seconds > 0);
    Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_S))
}

fn home() -> String {
    let caches = || variable("XDG_CACHE_HOME").unwrap_or("~/.cache".into());
    variable("HF_HOME").unwrap_or_else(|| format!("{}/huggingface", caches()))
}

pub(super) fn cache() -> PathBuf {
    let given = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
    expanded(&given.unwrap_or_else(|| format!("{}/hub", home())))
}

pub(super) fn token() -> Option<String> {
    let clean = |token: String| Some(token.trim().to_owned()).filter(|token| !token.is_empty());
    let file = expanded(&variable("HF_TOKEN_PATH").unwrap_or_else(|| format!("{}/token", home())));
    let given = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).and_then(clean);
    let token = given.or_else(|| clean(std::fs::read_to_string(file).ok()?));
    token.filter(|_| !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]))
}

/// With the values of `~` and `$NAME`, which no shell has put in if the path comes from a Dockerfile or a `.env`.
fn expanded(path: &str) -> PathBuf {
    let names = Regex::new(r"\$(\w+)|\$\{(\w+)\}").expect("a valid pattern");
    let path = names.replace_all(path, |found: &Captures| {
        let (written, [name]) = found.extract();
        variable(name).unwrap_or(written.into())
    });
    match (std::path::Path::new(&*path).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into_owned().into(),
    }
}
