//! Reads experiments from a CSV, as a person or a spreadsheet saves it.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use stagger_common::config::{Overrides, Setting};
use stagger_common::files::read_text;
use stagger_common::sheet::{Sheet, could_mark_thousands, refuse_ambiguous, refuse_error_value};

use super::Row;

#[derive(Clone, Copy)]
enum Column {
    Id,
    Name,
    Phase,
    Remark,
    Setting(&'static Setting),
    Unnamed,
}

pub fn read(path: &Path) -> Result<Vec<Row>> {
    parse(&read_text(path)?, &path.display().to_string(), &str::to_owned)
}

/// `fill` rewrites each setting's cell before it is checked.
pub fn parse(text: &str, file: &str, fill: &dyn Fn(&str) -> String) -> Result<Vec<Row>> {
    let Some(sheet) = Sheet::parse(text, file, |name| name.eq_ignore_ascii_case("id"))? else {
        bail!("{file} has no `id` column; begin it with a header such as id,name,phase,staleness");
    };
    let (Sheet { header_line, header, separator, .. }, place) = (&sheet, |line, index| sheet.place(line, index));
    let mut columns = Vec::new();
    for (index, name) in header.iter().enumerate() {
        let column = column(name).with_context(|| place(*header_line, index))?;
        let twin = |earlier: &Column| match (earlier, column) {
            (Column::Setting(a), Column::Setting(b)) => a.key == b.key,
            (Column::Id, Column::Id) | (Column::Name, Column::Name) | (Column::Phase, Column::Phase) => true,
            _ => false,
        };
        ensure!(!columns.iter().any(twin), "{}: the header has this column twice", place(*header_line, index));
        columns.push(column);
    }

    let id_column = columns.iter().position(|column| matches!(column, Column::Id)).expect("the header was found by it");
    let mut rows = Vec::new();
    for (line, cells) in &sheet.rows {
        if cells.get(id_column).is_some_and(|id| id.trim().starts_with("##")) {
            continue;
        }
        let mut row = Row { origin: format!("{file}, row {line}"), ..Row::default() };
        for (index, cell) in cells.iter().map(str::trim).enumerate().filter(|(_, cell)| !cell.is_empty()) {
            let place = || place(*line, index);
            let column = columns.get(index).unwrap_or(&Column::Unnamed);
            if !matches!(column, Column::Remark) {
                refuse_error_value(cell).with_context(place)?;
            }
            match column {
                Column::Id => row.id = cell.into(),
                Column::Name => row.name = cell.into(),
                Column::Phase => row.phase = cell.into(),
                Column::Remark => {}
                Column::Setting(setting) => {
                    row.cells.push((setting.key.clone(), value(setting, &fill(cell), *separator).with_context(place)?))
                }
                Column::Unnamed => return Err(sheet.stray(*line, index, cell)),
            }
        }
        ensure!(
            !row.id.is_empty(),
            "{}: the id is empty; give one, or begin it with ## for a comment",
            place(*line, id_column)
        );
        rows.push(row);
    }
    ensure!(!rows.is_empty(), "{file} has a header but no experiment under it");
    Ok(rows)
}

fn column(name: &str) -> Result<Column> {
    Ok(match name.to_lowercase().as_str() {
        "" => Column::Unnamed,
        "id" => Column::Id,
        "name" => Column::Name,
        "phase" => Column::Phase,
        "note" | "notes" | "comment" | "comments" | "remark" | "remarks" | "description" => Column::Remark,
        key => Column::Setting(Overrides::setting(&key.replace(' ', "_"))?),
    })
}

/// The cell as a flag would give it, checked by itself.
fn value(setting: &Setting, cell: &str, separator: u8) -> Result<String> {
    let mut text = cell.replace("\r\n", "\n");
    if !setting.default.is_str() {
        // Spreadsheets use semicolons where the comma is taken for decimals, and the point for thousands.
        refuse_ambiguous(cell, if separator == b';' { '.' } else { ',' })?;
        text = cell.replace(',', ".").replace('−', "-");
        // A whole number often comes back as `20.0` or `2E+01`. A large one has lost digits by then.
        let number = text.parse().ok().filter(|number: &f64| number.fract() == 0.0 && number.abs() < 1e6);
        if let Some(whole) = number.filter(|_| setting.default.is_integer() && !could_mark_thousands(&text, '.')) {
            text = whole.to_string();
        }
    }
    let mut alone = Overrides::default();
    alone.set(&setting.key, &text)?;
    alone.resolve()?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meaning(text: &str) -> Vec<(String, String, stagger_common::Config)> {
        let rows = parse(text, "f.csv", &str::to_owned).unwrap().into_iter();
        rows.map(|row| (row.id.clone(), row.name.clone(), row.overrides().unwrap().resolve().unwrap())).collect()
    }

    #[test]
    fn a_spreadsheet_s_file_means_what_a_clean_one_does() {
        let clean = meaning("id,name,phase,lr,tis,steps,single_node\na,\"x, y\",1,0.0003,seq-tis,20,true\nb,,1,,,,\n");
        assert_eq!((clean[0].2.lr, clean[0].2.steps, &clean[1].2), (3e-4, 20, &stagger_common::Config::default()));
        for saved in [
            "Plan, December;;;\r\n;;;\r\nID;Name;Phase;LR;TIS;Steps;Single node;Notes\r\n\r\na;x, y;1;0,0003;Seq-TIS;20,0;TRUE;first\r\n## later;;;oops\r\nb;;1\r\n;;;;\r\n",
            "id, name, phase, lr, tis, steps, single_node\na, \"x, y\", 1, 0.0003, seq-tis, 2E+01, true\nb, , 1",
            "sep=\t\r\tid\tname\tphase\tlr\ttis\tsteps\tsingle-node\t\r\t a \tx, y\t1\t3,00E-04\tseq-tis\t20\tTrue\r\tb\t\t1",
        ] {
            assert_eq!(meaning(saved), clean);
        }
    }

    #[test]
    fn a_totals_row_is_no_experiment_and_one_called_sum_is() {
        let ids = |text: &str| Vec::from_iter(meaning(text).into_iter().map(|(id, ..)| id));
        assert_eq!(ids("id,steps,lr\na,10,0.1\nb,20,0.2\nTotal,30,0.3"), ["a", "b"]);
        assert_eq!(ids("id,steps\nbase,\nmean,10\nid,steps\nsum,20"), ["base", "mean", "sum"]);
    }

    #[test]
    fn a_bad_file_is_named_by_row_column_and_cause() {
        for (text, expected) in [
            ("id,lr\r\na,1e-3\r\n\r\nb,fast\r\n", "row 4, column `lr`: `lr` cannot be \"fast\""),
            ("title\nid,stalenes\n", "row 2, column `stalenes`: unknown setting `stalenes`; did you mean `staleness`?"),
            ("id,steps\na,\"1,000\"", "could mark thousands or decimals"),
            ("id,steps\na,1.000", "row 2, column `steps`: `steps` cannot be 1.0"),
            ("id;learner.timeout_s\na;1.200", "row 2, column `learner.timeout_s`: the point in `1.200` could mark"),
            ("id,prompts.system\na,#NAME?", "row 2, column `prompts.system`: `#NAME?` is a spreadsheet's error"),
            ("id,steps\na,10\nb,20\nTotal,2", "row 4 looks like a totals row"),
            ("id,lr\na,0,5", "row 2, column 3: `5` has no header"),
            ("id,lr,LR\na,1,1", "this column twice"),
            ("id,lr\n,1", "row 2, column `id`: the id is empty"),
            ("id,name,lr\na,\"open,1\nb,x,1\n", "row 2, column `name`: a quote is never closed"),
            ("id,name,lr\n## note,\"5 inch\nb,x,1\nc,\"y\",1\n", "row 2, column `name`: a quote is never closed"),
            ("name,lr\na,1", "no `id` column"),
            ("id,lr\n", "no experiment"),
        ] {
            let message = format!("{:#}", parse(text, "f.csv", &str::to_owned).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }
}
