//! Reads rows from any supported file, each as the text of a JSON object, so that no value is retyped on the way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parquet::file::reader::SerializedFileReader;
use parquet::record::{Field, Row};
use rayon::prelude::*;
use regex::{Captures, Regex};
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use stagger_common::config::Prompts;
use stagger_common::files::read_text;
use stagger_common::sheet::{Sheet, with_point};

use super::{builtin, hub, layout};

pub(super) const EXTENSIONS: [&str; 6] = ["jsonl", "ndjson", "json", "parquet", "csv", "tsv"];

pub struct Table {
    name: String,
    /// What the numbers count.
    unit: &'static str,
    pub rows: Vec<(usize, String)>,
}

impl Table {
    /// Opens built-in sets, a file, or a data set on the Hub. `asked` words the built-in sets as questions.
    pub fn open(name: &str, settings: &Prompts, asked: bool) -> Result<Self> {
        let numbered = |rows: Vec<String>| ("row", (1..).zip(rows).collect());
        let (unit, rows) = match builtin::rows(name, asked) {
            Some(rows) => numbered(rows),
            None if Path::new(name).is_dir() => bail!("{name} is a folder; give one file in it"),
            None if Path::new(name).exists() => read(Path::new(name), settings)?,
            None => {
                let files = hub::files(name)?.into_iter().map(|file| read(&file, settings));
                numbered(
                    files
                        .collect::<Result<Vec<_>>>()?
                        .into_iter()
                        .flat_map(|(_, rows)| rows)
                        .map(|row| row.1)
                        .collect(),
                )
            }
        };
        ensure!(!rows.is_empty(), "{name} has 0 rows; give a file with data in it");
        Ok(Self { name: name.into(), unit, rows })
    }

    /// Gives each row every column, as null where it lacks one. A broken row is left for its reader to name.
    pub fn fill_columns(&mut self) {
        let names = |row: &str| serde_json::from_str::<BTreeMap<String, IgnoredAny>>(row).unwrap_or_default();
        let all: BTreeSet<String> = self.rows.par_iter().flat_map_iter(|(_, row)| names(row).into_keys()).collect();
        self.rows.par_iter_mut().for_each(|(_, row)| {
            let own = names(row);
            // A null would hide the same column in another letter case, and pass for an empty completion.
            let is_settled = |name: &str| {
                own.keys().map(String::as_str).chain(["completion"]).any(|own| own.eq_ignore_ascii_case(name))
            };
            for name in all.iter().filter(|name| !own.is_empty() && !is_settled(name)) {
                row.insert_str(row.trim_end().len() - 1, &format!(",{}:null", Value::from(&**name)));
            }
        });
    }

    /// Names a row, for a message.
    pub fn place(&self, number: usize) -> String {
        format!("{}, {} {number}", self.name, self.unit)
    }
}

pub(super) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn read(path: &Path, settings: &Prompts) -> Result<(&'static str, Vec<(usize, String)>)> {
    let name = path.display().to_string();
    let text = match &*extension(path) {
        "parquet" => {
            // The library panics on some damaged files.
            let rows = std::panic::catch_unwind(|| from_parquet(path)).unwrap_or(Err(anyhow!("it is damaged")));
            return Ok(("row", rows.with_context(|| format!("cannot read {name} as Parquet"))?));
        }
        "csv" | "tsv" => return Ok(("row", from_sheet(&read_text(path)?, &name, settings)?)),
        _ => without_nan(read_text(path)?)?,
    };
    if text.trim_start().starts_with('[') && extension(path) != "jsonl" {
        let rows: Vec<&RawValue> = serde_json::from_str(&text).context(name)?;
        return Ok(("row", (1..).zip(rows.into_iter().map(|row| row.get().to_owned())).collect()));
    }
    let lines = (1..).zip(text.lines()).filter(|(_, text)| !text.trim().is_empty());
    Ok(("line", lines.map(|(line, text)| (line, text.to_owned())).collect()))
}

/// Python writes a missing number as a bare `NaN`, which JSON lacks.
fn without_nan(text: String) -> Result<String> {
    let keep_strings = |found: &Captures| if &found[0] == "NaN" { "null" } else { &found[0] }.to_owned();
    let tokens = Regex::new(r#""(?:[^"\\\n]|\\.)*"|NaN"#)?;
    Ok(if text.contains("NaN") { tokens.replace_all(&text, keep_strings).into_owned() } else { text })
}

fn from_parquet(path: &Path) -> Result<Vec<(usize, String)>> {
    fn object(row: &Row) -> Value {
        row.get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect()
    }
    fn value(field: &Field) -> Value {
        match field {
            Field::Group(row) => object(row),
            Field::ListInternal(list) => list.elements().iter().map(value).collect(),
            // Widening would turn 0.1 into 0.10000000149.
            Field::Float(number) => number.to_string().parse::<f64>().ok().into(),
            Field::Decimal(_) => field.to_string().trim_end_matches('.').into(),
            field => field.to_json_value(),
        }
    }
    let rows = SerializedFileReader::new(File::open(path)?)?.into_iter();
    (1..).zip(rows).map(|(number, row)| Ok((number, object(&row?).to_string()))).collect()
}

/// Every cell stays text, and an empty one is null.
fn from_sheet(text: &str, name: &str, settings: &Prompts) -> Result<Vec<(usize, String)>> {
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let sheet = Sheet::parse(text, name, |column| layout::is_known(column, settings))?;
    let sheet =
        sheet.ok_or_else(|| anyhow!("{name} has no header with a `prompt` or a `question`; see `prompts.column`"))?;
    for (index, column) in sheet.header.iter().enumerate().filter(|(_, column)| !column.is_empty()) {
        let twice = sheet.header[..index].iter().any(|earlier| earlier.eq_ignore_ascii_case(column));
        ensure!(!twice, "{}: the header has this column twice", sheet.place(sheet.header_line, index));
    }
    let decimal = Regex::new(r"^[-+]?(?:[0-9]*|[0-9]{1,3}(?:\.[0-9]{3})+),[0-9]+(?:[eE][-+]?[0-9]+| ?%)?$")?;
    let mut rows = Vec::new();
    for (line, cells) in &sheet.rows {
        let mut row: Map<_, _> =
            sheet.header.iter().filter(|name| !name.is_empty()).map(|name| (name.clone(), Value::Null)).collect();
        for (index, cell) in cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
            // pandas writes its index in a first column with no name.
            let column = sheet.header.get(index).filter(|column| !column.is_empty() || index == 0);
            let column = column.ok_or_else(|| sheet.stray(*line, index, cell))?;
            let cell =
                match sheet.separator == b';' && layout::is_answer(column, settings) && decimal.is_match(cell.trim()) {
                    true if cell.contains('.') => with_point(&cell.trim().replace('.', ""), true)?,
                    true => with_point(cell.trim(), false).with_context(|| sheet.place(*line, index))?,
                    false => cell.replace("\r\n", "\n"),
                };
            row.insert(column.clone(), cell.into());
        }
        rows.push((*line, Value::from(row).to_string()));
    }
    Ok(rows)
}
