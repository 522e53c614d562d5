//! Reads experiments from a CSV, as a person or a spreadsheet saves it.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use stagger_common::config::{Overrides, Setting};
use stagger_common::files::read_text;
use stagger_common::sheet::{Sheet, with_point};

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
            match columns.get(index).unwrap_or(&Column::Unnamed) {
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
    let mut text = cell.to_owned();
    if !setting.default.is_str() {
        let digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
        text = with_point(cell, separator == b';')?;
        // A column with empty cells often comes back as decimals. With three zeros they could be thousands.
        if let Some(whole) = text.strip_suffix(".0").or(text.strip_suffix(".00")).filter(|whole| digits(whole)) {
            text = whole.to_owned();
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
            "sep=\t\r\tid\tname\tphase\tlr\ttis\tsteps\tsingle-node\t\r\t a \tx, y\t1\t3,00E-04\tseq-tis\t20\tTrue\r\tb\t\t1",
        ] {
            assert_eq!(meaning(saved), clean);
        }
    }

    #[test]
    fn a_bad_file_is_named_by_row_column_and_cause() {
        for (text, expected) in [
            ("id,lr\r\na,1e-3\r\n\r\nb,fast\r\n", "row 4, column `lr`: `lr` cannot be \"fast\""),
            ("title\nid,stalenes\n", "row 2, column `stalenes`: unknown setting `stalenes`; did you mean `staleness`?"),
            ("id,steps\na,\"1,000\"", "could mark thousands or decimals"),
            ("id;steps\na;1.000", "row 2, column `steps`: `steps` cannot be 1.0"),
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
