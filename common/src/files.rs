//! Reading and writing whole files, with errors that name the file.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Reads UTF-8, or whatever a byte-order mark names.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    decode_text(&bytes, path)
}

/// As [`read_text`], for the contents of `path`.
pub fn decode_text(bytes: &[u8], path: &Path) -> Result<String> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    let line = || text.split('\u{fffd}').next().unwrap_or_default().split('\n').count();
    ensure!(!malformed, "{}, line {}: this is not UTF-8; save the file as UTF-8", path.display(), line());
    Ok(text.into_owned())
}

/// Replaces `path` in one step, so that a reader sees the old contents or the new, never a part.
pub fn write_atomically(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let partial = path.with_extension("partial");
    let write = || {
        let mut file = File::create(&partial)?;
        file.write_all(contents.as_ref())?;
        file.sync_all()?;
        std::fs::rename(&partial, path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).with_context(|| path.display().to_string())
}

pub fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    write_atomically(path, serde_json::to_string_pretty(value)? + "\n")
}
