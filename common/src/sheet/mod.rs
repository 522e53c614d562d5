//! CSV and TSV, as a person or a spreadsheet saves them.

mod cells;
mod extra_rows;

use std::borrow::Cow;

use anyhow::{Result, bail};
use csv::{ReaderBuilder, StringRecord};

pub use self::cells::{could_mark_thousands, is_number, pattern, refuse_ambiguous, refuse_error_value};

pub struct Sheet {
    file: String,
    pub separator: u8,
    pub header_line: usize,
    /// Without white space around them.
    pub header: Vec<String>,
    /// The rows of data under the header, each with the number of its first line.
    pub rows: Vec<(usize, StringRecord)>,
}

impl Sheet {
    /// The header is the first row with a cell that `is_known`, and the separator is the one that finds it first, in
    /// the most cells. Nothing, if there is no such row.
    pub fn parse(text: &str, file: &str, is_known: impl Fn(&str) -> bool) -> Result<Option<Self>> {
        // A header of one column has no separator to show.
        let separators = if file.to_lowercase().contains(".tsv") { *b"\t,;" } else { *b",;\t" };
        let is_name = |cell: &str| is_known(cell.trim().trim_matches('"'));
        let headers = separators.into_iter().filter_map(|separator| {
            let mut headers = records(text, separator).filter(|(.., cells)| cells.iter().any(is_name));
            // A title of one word may look like a header of one column.
            let first = headers.next()?;
            let is_narrow = |cells: &StringRecord| cells.iter().filter(|cell| !cell.trim().is_empty()).count() == 1;
            let wider = is_narrow(&first.2).then(|| headers.find(|(.., cells)| !is_narrow(cells))).flatten();
            let (line, _, cells) = wider.filter(|(line, ..)| *line < first.0 + 5).unwrap_or(first);
            Some((is_narrow(&cells), line, separator, cells))
        });
        let best = headers.min_by_key(|(narrow, line, _, cells)| (*narrow, *line, std::cmp::Reverse(cells.len())));
        let Some((_, header_line, separator, header)) = best else { return Ok(None) };
        let is_spaced = header.len() > 1 && header.iter().skip(1).all(|name| name.starts_with(' '));
        let text = &*if is_spaced { without_padding(text, separator) } else { text.into() };
        let header =
            records(text, separator).find(|(line, ..)| *line == header_line).map_or(header, |(.., cells)| cells);
        let header = header.iter().map(|name| name.trim().to_owned()).collect();
        let mut sheet = Self { file: file.into(), separator, header_line, header, rows: Vec::new() };
        for (line, raw, cells) in records(text, separator).filter(|(line, ..)| *line > header_line) {
            if let Some(index) = badly_quoted(raw, separator) {
                bail!(
                    "{}: a quote is never closed, or text follows it; double a quote within quotes",
                    sheet.place(line, index)
                );
            }
            sheet.rows.push((line, cells));
        }
        sheet.drop_extra_rows(is_known)?;
        Ok(Some(sheet))
    }

    /// Names a cell, for a message.
    pub fn place(&self, line: usize, index: usize) -> String {
        match self.header.get(index).filter(|name| !name.is_empty()) {
            Some(name) => format!("{}, row {line}, column `{name}`", self.file),
            None => format!("{}, row {line}, column {}", self.file, index + 1),
        }
    }

    pub fn stray(&self, line: usize, index: usize, cell: &str) -> anyhow::Error {
        let place = self.place(line, index);
        anyhow::anyhow!("{place}: `{cell}` has no header above it; put quotes around a cell that holds a separator")
    }
}

/// Without the spaces that somebody typed after each separator. Quoted cells stay as they are.
fn without_padding(text: &str, separator: u8) -> Cow<'_, str> {
    let starts = pattern(&format!(r#"(?:({}) *|(^|[\r\n]))("(?:[^"]|"")*")?"#, char::from(separator)));
    starts.replace_all(text, "$1$2$3")
}

/// Each row that has anything in it: the number of its first line, its text, and its cells.
fn records(text: &str, separator: u8) -> impl Iterator<Item = (usize, &str, StringRecord)> {
    let mut reader =
        ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let (mut line, mut counted) = (1, 0);
    let all = std::iter::from_fn(move || {
        let (start, mut cells) = (reader.position().byte() as usize, StringRecord::new());
        reader.read_record(&mut cells).expect("text in memory, in rows of any length, always reads").then_some(())?;
        // A record's position lies before any blank lines above it.
        let end = reader.position().byte() as usize;
        let start = end - text[start..end].trim_start_matches(['\r', '\n']).len();
        let passed = &text[counted..start];
        line += passed.matches(['\r', '\n']).count() - passed.matches("\r\n").count();
        counted = start;
        Some((line, &text[start..end], cells))
    });
    all.filter(|(.., cells)| cells.iter().any(|cell| !cell.trim().is_empty()))
}

/// The first cell that opens a quote and does not end with its close. The csv crate would take in the rows below.
fn badly_quoted(mut raw: &str, separator: u8) -> Option<usize> {
    for index in 0.. {
        let quoted = raw.starts_with('"');
        while let Some(inside) = raw.strip_prefix('"') {
            let Some((_, after)) = inside.split_once('"') else { return Some(index) };
            raw = after;
        }
        let next = raw.split_once(char::from(separator));
        if quoted && !next.map_or(raw, |(rest, _)| rest).trim().is_empty() {
            return Some(index);
        }
        raw = next?.1;
    }
    None
}
