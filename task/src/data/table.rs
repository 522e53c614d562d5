//! Reads rows from any supported file, each as the text of a JSON object, so that no value is retyped on the way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rayon::prelude::*;
use serde::de::IgnoredAny;
use serde_json::Value;
use stagger_common::config::{Prompts, Sources};
use stagger_common::files::decode_text;

use super::formats::{format_of, is_workbook};
use super::{arrow, builtin, files, json, mix, padding, parquet, spreadsheet};

pub struct Table {
    /// Each with its line in a single file, or its place among the rows of several.
    pub rows: Vec<(usize, String)>,
    files: Vec<Origin>,
    /// Each source's name, and where its rows end.
    pub parts: Vec<(Arc<str>, usize)>,
}

struct Origin {
    name: String,
    /// What the numbers count.
    unit: &'static str,
    numbers: Vec<usize>,
}

impl Table {
    /// Opens what a `data` setting names. `asked` words the built-in sets as questions. The columns called one of
    /// `numbers` hold nothing else.
    pub fn open(setting: &Sources, settings: &Prompts, asked: bool, numbers: &[&str]) -> Result<Self> {
        let mut table = Self { rows: Vec::new(), files: Vec::new(), parts: Vec::new() };
        ensure!(!setting.is_empty(), "`data` is empty; give `addition`, a file of prompts, or a Hub id");
        let sources = setting.places();
        if setting.is_built_in() {
            table.add(setting.as_str(), numbered(builtin::rows(&sources, asked)));
            table.parts.extend(sources.into_iter().zip(1..).map(|(task, count)| (task.into(), count * builtin::ROWS)));
            return Ok(table);
        }
        if let Some(task) = setting.all.iter().find(|source| source.is_built_in()) {
            bail!("the built-in `{}` cannot be joined with files", task.place);
        }
        let mut seen = BTreeSet::new();
        for (&source, own_name) in sources.iter().zip(mix::names(&sources)) {
            let before = table.rows.len();
            for file in files::of(source)? {
                ensure!(seen.insert(file.clone()), "{} is given twice; give it once", file.display());
                table.add(&file.display().to_string(), read(&file, settings, numbers)?);
            }
            ensure!(table.rows.len() > before, "{source} has 0 rows; give a file with data in it");
            table.parts.push((own_name.into(), table.rows.len()));
        }
        if table.files.len() > 1 {
            (1..).zip(&mut table.rows).for_each(|(number, row)| row.0 = number);
        }
        Ok(table)
    }

    /// Rows that a program has given.
    pub fn of_rows(name: &str, rows: Vec<String>) -> Result<Self> {
        ensure!(!rows.is_empty(), "{name} has 0 rows");
        let mut table = Self { rows: Vec::new(), files: Vec::new(), parts: vec![(name.into(), rows.len())] };
        table.add(name, numbered(rows));
        Ok(table)
    }

    fn add(&mut self, name: &str, (unit, rows): Numbered) {
        self.files.push(Origin { name: name.into(), unit, numbers: rows.iter().map(|(number, _)| *number).collect() });
        self.rows.extend(rows);
    }

    /// The source that the row at this index came from.
    pub fn part_of(&self, index: usize) -> usize {
        self.parts.partition_point(|(_, end)| *end <= index)
    }

    /// The folder of the file that the row at this index came from.
    pub fn folder_of(&self, mut index: usize) -> &Path {
        let file =
            self.files.iter().find(|file| index.checked_sub(file.numbers.len()).map(|rest| index = rest).is_none());
        file.and_then(|file| Path::new(&file.name).parent()).unwrap_or(Path::new(""))
    }

    /// Gives the rows of the source `name` that `data_source`, where they have none.
    pub fn label(&mut self, name: &str) {
        for index in 0..self.rows.len() {
            let is_named = *self.parts[self.part_of(index)].0 == *name;
            let row = &mut self.rows[index].1;
            let lacks = |own: BTreeMap<String, IgnoredAny>| {
                !own.is_empty() && !own.keys().any(|key| key.eq_ignore_ascii_case("data_source"))
            };
            if is_named && serde_json::from_str(row).is_ok_and(lacks) {
                row.insert_str(row.trim_end().len() - 1, &format!(",\"data_source\":{}", Value::from(name)));
            }
        }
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
        let mut all = self.files.iter().flat_map(|file| file.numbers.iter().map(move |own| (file, *own)));
        let (file, own) = match &self.files[..] {
            [only] => (only, number),
            _ => all.nth(number - 1).expect("each row has a file"),
        };
        format!("{}, {} {own}", file.name, file.unit)
    }
}

/// What the numbers count, and the rows.
pub(super) type Numbered = (&'static str, Vec<(usize, String)>);

pub(super) fn numbered(rows: Vec<String>) -> Numbered {
    ("row", (1..).zip(rows).collect())
}

fn read(path: &Path, settings: &Prompts, numbers: &[&str]) -> Result<Numbered> {
    let name = path.display().to_string();
    let columnar = |kind: &str, read: &dyn Fn() -> Result<Vec<String>>| {
        // The libraries panic on some damaged files.
        let rows = std::panic::catch_unwind(std::panic::AssertUnwindSafe(read));
        rows.unwrap_or(Err(anyhow!("it is damaged")))
            .map(numbered)
            .with_context(|| format!("cannot read {name} as {kind}"))
    };
    match format_of(&name) {
        Some("parquet") => columnar("Parquet", &|| parquet::rows(path)),
        Some("arrow" | "feather") => columnar("Arrow", &|| arrow::rows(path)),
        Some("csv" | "tsv") => Ok(("row", spreadsheet::rows(&text_of(path)?, &name, settings, numbers)?)),
        _ if is_workbook(&name) => bail!("{name} is a workbook; save its sheet as CSV"),
        _ => {
            let (unit, mut rows) = json::rows(text_of(path)?, &name)?;
            padding::drop_from(&mut rows);
            Ok((unit, rows))
        }
    }
}

fn text_of(path: &Path) -> Result<String> {
    let bytes = || -> std::io::Result<Vec<u8>> {
        let (file, mut bytes) = (File::open(path)?, Vec::new());
        let mut reader: Box<dyn Read> = match &*path.extension().unwrap_or_default().to_string_lossy().to_lowercase() {
            "gz" | "gzip" => Box::new(flate2::read::MultiGzDecoder::new(file)),
            "bz2" => Box::new(bzip2::read::MultiBzDecoder::new(file)),
            "xz" => Box::new(liblzma::read::XzDecoder::new_multi_decoder(file)),
            "zst" | "zstd" => Box::new(zstd::Decoder::new(file)?),
            _ => Box::new(file),
        };
        reader.read_to_end(&mut bytes).map(|_| bytes)
    };
    decode_text(&bytes().with_context(|| format!("cannot read {}", path.display()))?, path)
}
