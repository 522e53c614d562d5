//! The rows of a CSV or TSV file, each as the text of a JSON object. Every cell stays text, and an empty one is null.

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value};
use stagger_common::config::Prompts;
use stagger_common::sheet::{Sheet, refuse_error_value};

use super::answers::Answers;
use super::layout;

/// Columns that are read, and that [`layout::is_known`] does not name.
const ALSO_READ: [&str; 5] = ["rejected", "response", "data_source", "ground_truth", "chat_template_kwargs"];

/// The columns called one of `numbers` hold nothing else.
pub(super) fn rows(text: &str, name: &str, settings: &Prompts, numbers: &[&str]) -> Result<Vec<(usize, String)>> {
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let sheet = Sheet::parse(text, name, |column| layout::is_known(column, settings))?;
    let mut sheet =
        sheet.ok_or_else(|| anyhow!("{name} has no header with a `prompt` or a `question`; see `prompts.column`"))?;
    // A person heads a column `Data Source`.
    for column in sheet.header.iter_mut().filter(|column| column.contains(' ')) {
        let joined = column.to_lowercase().replace(' ', "_");
        if ALSO_READ.contains(&&*joined) && !column.eq_ignore_ascii_case(&settings.answer_column) {
            *column = joined;
        }
    }
    for (index, column) in sheet.header.iter().enumerate().filter(|(_, column)| !column.is_empty()) {
        let twice = sheet.header[..index].iter().any(|earlier| earlier.eq_ignore_ascii_case(column));
        ensure!(!twice, "{}: the header has this column twice", sheet.place(sheet.header_line, index));
    }
    let is_among = |column: &str, names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(column));
    let answers = |(index, column): (usize, &String)| {
        let cells = sheet.rows.iter().filter_map(|(_, cells)| cells.get(index));
        let are_numbers = is_among(column, numbers);
        let are_answers = !column.is_empty() && layout::is_answer(column, settings);
        (are_numbers || are_answers).then(|| Answers::new(cells, sheet.separator, are_numbers))
    };
    let answers: Vec<Option<Answers>> = sheet.header.iter().enumerate().map(answers).collect();
    let read = |index: usize, cell: &str| {
        let column = &sheet.header[index];
        if answers[index].is_some() || layout::is_known(column, settings) || is_among(column, &ALSO_READ) {
            refuse_error_value(cell)?;
        }
        let cell = if is_among(column, &["data_source"]) { cell.trim() } else { cell }.replace("\r\n", "\n");
        answers[index].as_ref().map_or(Ok(cell.clone()), |answers| answers.read(&cell))
    };
    let mut rows = Vec::new();
    for (line, cells) in &sheet.rows {
        let mut row: Map<_, _> =
            sheet.header.iter().filter(|name| !name.is_empty()).map(|name| (name.clone(), Value::Null)).collect();
        for (index, cell) in cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
            // pandas writes its index in a first column with no name.
            let column = sheet.header.get(index).filter(|column| !column.is_empty() || index == 0);
            let column = column.ok_or_else(|| sheet.stray(*line, index, cell))?;
            row.insert(column.clone(), read(index, cell).with_context(|| sheet.place(*line, index))?.into());
        }
        rows.push((*line, Value::from(row).to_string()));
    }
    Ok(rows)
}
