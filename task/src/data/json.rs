//! The rows of a JSON file, whatever its name says: an object a line, an array of them, or one after the other.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use regex::{Captures, Regex};
use serde::de::IgnoredAny;
use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::formats::INFINITY;
use super::table::{Numbered, numbered};

pub(super) fn rows(text: String, name: &str) -> Result<Numbered> {
    // Each file that was joined on may have brought a byte-order mark.
    let text = as_strict_json(text)?.replace("\n\u{feff}", "\n");
    if text.trim_start().starts_with('[') {
        let mut rows = Vec::new();
        for array in Deserializer::from_str(&text).into_iter::<Vec<&RawValue>>() {
            rows.extend(array.context(name.to_owned())?.into_iter().map(|row| row.get().to_owned()));
        }
        return Ok(numbered(rows));
    }
    ensure!(
        !is_by_column(&text),
        "{name} holds a table column by column; save it with `to_json(orient='records', lines=True)`"
    );
    let values: Result<Vec<&RawValue>, _> = Deserializer::from_str(&text).into_iter().collect();
    let is_indented = text.lines().next().is_some_and(|line| line.trim() == "{");
    let rows = match values {
        Ok(values) => with_lines(&text, values),
        Err(error) if is_indented => return Err(error).context(name.to_owned()),
        // The row's reader names what is wrong with its line.
        Err(_) => (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).collect(),
    };
    Ok(("line", rows.into_iter().map(|(line, row)| (line, row.to_owned())).collect()))
}

/// Each of the `values`, which are slices of `text`, with the line that it begins on.
fn with_lines<'a>(text: &str, values: Vec<&'a RawValue>) -> Vec<(usize, &'a str)> {
    let (mut line, mut counted) = (1, 0);
    let placed = |value: &'a RawValue| {
        let start = value.get().as_ptr().addr() - text.as_ptr().addr();
        let passed = &text[std::mem::replace(&mut counted, start)..start];
        line += passed.matches('\n').count() + passed.matches('\r').count() - passed.matches("\r\n").count();
        (line, value.get())
    };
    values.into_iter().map(placed).collect()
}

/// As pandas writes a table unless it is told otherwise: `{"prompt": {"0": ..., "1": ...}}`.
fn is_by_column(text: &str) -> bool {
    serde_json::from_str::<BTreeMap<String, BTreeMap<u64, IgnoredAny>>>(text)
        .is_ok_and(|columns| columns.values().any(|cells| !cells.is_empty()))
}

/// Python writes `NaN` for a missing number, and `Infinity`, which JSON lacks.
fn as_strict_json(text: String) -> Result<String> {
    if !text.contains("NaN") && !text.contains("Infinity") {
        return Ok(text);
    }
    let strict = |found: &Captures| match &found[0] {
        "NaN" => "null".to_owned(),
        "Infinity" => INFINITY.to_owned(),
        string => string.to_owned(),
    };
    Ok(Regex::new(r#""(?:[^"\\\n]|\\.)*"|NaN|Infinity"#)?.replace_all(&text, strict).into_owned())
}
