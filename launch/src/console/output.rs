//! Results on standard output: a table for people, or JSON for programs.

use std::io::{IsTerminal, Write};

use anyhow::Result;
use serde_json::Value;
use stagger_common::activity;
use stagger_common::terminal::harmless;

pub fn line(text: impl std::fmt::Display) -> Result<()> {
    if std::io::stdout().is_terminal() {
        activity::heard();
    }
    Ok(writeln!(std::io::stdout(), "{}", harmless(&text.to_string()))?)
}

/// An object, as JSON or as a line for each field that has a value.
pub fn fields(json: bool, object: &Value) -> Result<()> {
    if json {
        return line(object);
    }
    let known = object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    columns(&known.map(|(name, value)| vec![name.replace('_', " "), cell(value)]).collect::<Vec<_>>())
}

/// Objects with the same fields, as a row each, without the columns that are empty throughout.
pub fn table(rows: &[Value]) -> Result<()> {
    let objects = || rows.iter().filter_map(Value::as_object);
    let is_used = |name: &&String| rows.iter().any(|row| !row[name].is_null() && row[name] != "");
    let names: Vec<String> = objects().take(1).flat_map(|row| row.keys()).filter(is_used).cloned().collect();
    let cells = rows.iter().map(|row| names.iter().map(|name| cell(&row[name])).collect());
    columns(&[names.clone()].into_iter().chain(cells).collect::<Vec<_>>())
}

fn cell(value: &Value) -> String {
    match (value, value.as_f64().filter(|_| value.is_f64())) {
        (Value::Null, _) => "-".into(),
        (Value::String(text), _) => printable(text),
        (_, Some(number)) if number.abs() >= 1000.0 => format!("{number:.0}"),
        (_, Some(number)) if number.abs() >= 100.0 => format!("{number:.1}"),
        (_, Some(number)) if number != 0.0 && number.abs() < 0.01 => format!("{number:.2e}"),
        (_, Some(number)) => format!("{number:.3}"),
        _ => value.to_string(),
    }
}

/// Text that a terminal shows on one line, and does not obey.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

fn columns(rows: &[Vec<String>]) -> Result<()> {
    let width = |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    rows.iter().try_for_each(|row| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell}{}  ", " ".repeat(width - cell.chars().count())));
        line(cells.collect::<String>().trim_end())
    })
}

pub fn log_to(writer: impl for<'a> tracing_subscriber::fmt::MakeWriter<'a> + Send + Sync + 'static) {
    tracing_subscriber::fmt().with_ansi(false).with_writer(writer).init();
}
