//! The rows of a CSV or TSV file, each as the text of a JSON object. Every cell stays text, and an empty one is null.

use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, ensure};
use regex::Regex;
use serde_json::{Map, Value};
use stagger_common::config::Prompts;
use stagger_common::sheet::{Sheet, with_point};

use super::layout;

pub(super) fn rows(text: &str, name: &str, settings: &Prompts) -> Result<Vec<(usize, String)>> {
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let sheet = Sheet::parse(text, name, |column| layout::is_known(column, settings))?;
    let mut sheet =
        sheet.ok_or_else(|| anyhow!("{name} has no header with a `prompt` or a `question`; see `prompts.column`"))?;
    for (index, column) in sheet.header.iter().enumerate().filter(|(_, column)| !column.is_empty()) {
        let twice = sheet.header[..index].iter().any(|earlier| earlier.eq_ignore_ascii_case(column));
        ensure!(!twice, "{}: the header has this column twice", sheet.place(sheet.header_line, index));
    }
    drop_repeated_headers(&mut sheet)?;
    // Spreadsheets use semicolons where the comma is taken for decimals.
    let is_european = |index: usize| {
        sheet.separator == b';' && sheet.header.get(index).is_some_and(|name| layout::is_answer(name, settings))
    };
    let has_commas = |index: usize| {
        is_european(index) && sheet.rows.iter().filter_map(|(_, cells)| cells.get(index)).any(has_decimal_comma)
    };
    let surely_commas: Vec<bool> = (0..sheet.header.len()).map(has_commas).collect();
    let mut rows = Vec::new();
    for (line, cells) in &sheet.rows {
        let mut row: Map<_, _> =
            sheet.header.iter().filter(|name| !name.is_empty()).map(|name| (name.clone(), Value::Null)).collect();
        for (index, cell) in cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
            // pandas writes its index in a first column with no name.
            let column = sheet.header.get(index).filter(|column| !column.is_empty() || index == 0);
            let column = column.ok_or_else(|| sheet.stray(*line, index, cell))?;
            let number = is_european(index).then(|| european_number(cell, surely_commas[index])).flatten();
            let number = number.transpose().with_context(|| sheet.place(*line, index))?;
            row.insert(column.clone(), number.unwrap_or_else(|| cell.replace("\r\n", "\n")).into());
        }
        rows.push((*line, Value::from(row).to_string()));
    }
    Ok(rows)
}

/// Files that were joined with `cat` bring a header each.
fn drop_repeated_headers(sheet: &mut Sheet) -> Result<()> {
    fn names<'a>(cells: impl Iterator<Item = &'a str>) -> Vec<String> {
        let bare =
            |cell: &str| cell.trim_matches(|c: char| c.is_whitespace() || "\u{feff}\"".contains(c)).to_lowercase();
        cells.map(bare).collect()
    }
    let header = names(sheet.header.iter().map(String::as_str));
    for (line, cells) in sheet.rows.iter().filter(|(_, cells)| cells.len() == header.len()) {
        let own = names(cells.iter());
        ensure!(
            own == header || !header.iter().all(|name| own.contains(name)),
            "{}: a second header has the columns in another order; give the files that were joined one by one",
            sheet.place(*line, 0)
        );
    }
    sheet.rows.retain(|(_, cells)| names(cells.iter()) != header);
    Ok(())
}

/// A sign, a whole part that may be grouped in thousands, decimals, and an exponent, a percent sign or a currency.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let whole = r"[0-9]*|[1-9][0-9]{0,2}(?:[.'’\p{Zs}][0-9]{3})+";
    let pattern = format!(r"^([-+−]?)(?:€\s?)?({whole})(,[0-9]+)?(?:([eE][-+]?[0-9]+|\s?%)|\s?[€$£])?$");
    Regex::new(&pattern).expect("a valid pattern")
});

/// Whether the comma cannot be one between thousands.
fn has_decimal_comma(cell: &str) -> bool {
    let Some(parts) = NUMBER.captures(cell.trim()) else { return false };
    parts.get(3).is_some_and(|decimals| with_point(&format!("{}{}", &parts[2], decimals.as_str()), false).is_ok())
}

/// The number in a cell, as Python would write it. `surely_commas` settles what `1,250` and `1.250` mean.
fn european_number(cell: &str, surely_commas: bool) -> Option<Result<String>> {
    let parts = NUMBER.captures(cell.trim())?;
    let part = |index: usize| parts.get(index).map_or("", |part| part.as_str());
    let (sign, whole, decimals, scale) = (part(1).replace('−', "-"), part(2), part(3), part(4));
    // With no comma in sight, a point may be a decimal one, and a plain space may part two numbers.
    if decimals.is_empty() && (whole.is_empty() || (!surely_commas && whole.contains(['.', ' ']))) {
        return None;
    }
    let digits: String = whole.chars().filter(char::is_ascii_digit).collect();
    Some(with_point(&format!("{digits}{decimals}"), surely_commas).map(|number| format!("{sign}{number}{scale}")))
}
