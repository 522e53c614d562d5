//! The rows under a header that hold no data: a repeated header, units, totals, and the end of a code fence.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use csv::StringRecord;
use regex::Regex;

use super::{Sheet, is_number, pattern};
use crate::terminal::warn;

/// A cell that says only that its row sums up the others. A `sum` or a `mean` may as well be a prompt or a run's name.
static LABEL: LazyLock<Regex> = LazyLock::new(|| {
    let total =
        "(grand |sub-? ?)?totals?|totale|totaal|total général|gesamt(summe|ergebnis)?|итого|всего|合计|总计|合計|합계";
    let (sum, mean) = ("sum|summe|somme|suma|ergebnis|overall|all|σ", "average|avg|mean|mittelwert|moyenne|promedio");
    pattern(&format!(r"(?i)^((?<total>{total})|{sum}|(?<mean>{mean}))( \(.*\))? ?[:：]?$"))
});

/// What a row of units has over a column of any kind: a dash, a type, or words in brackets.
static NOTE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?i)^([-–—]*|[(\[][^\d()\[\]]{1,24}[)\]]|units?:?|einheit|text|str(ing)?|number|int(eger)?|float)$")
});

impl Sheet {
    /// Leaves out a row that is surely no data, and refuses one that only seems so.
    pub(super) fn drop_extra_rows(&mut self, is_known: impl Fn(&str) -> bool) -> Result<()> {
        let is_fenced = self.header_line > 1;
        self.rows.pop_if(|(_, cells)| is_fenced && cells.iter().eq(["```"]));
        self.drop_repeated_headers()?;
        self.drop_totals()?;
        self.refuse_units(is_known)
    }

    /// Files that were joined with `cat` bring a header each.
    fn drop_repeated_headers(&mut self) -> Result<()> {
        fn names<'a>(cells: impl Iterator<Item = &'a str>) -> Vec<String> {
            let bare =
                |cell: &str| cell.trim_matches(|c: char| c.is_whitespace() || "\u{feff}\"".contains(c)).to_lowercase();
            cells.map(bare).collect()
        }
        let header = names(self.header.iter().map(String::as_str));
        for (line, cells) in &self.rows {
            let own = names(cells.iter());
            ensure!(
                own == header || header.len() == 1 || !header.iter().all(|name| own.contains(name)),
                "{}: a second header has other columns, or another order; give the files that were joined one by one",
                self.place(*line, 0)
            );
        }
        self.rows.retain(|(_, cells)| names(cells.iter()) != header);
        Ok(())
    }

    fn drop_totals(&mut self) -> Result<()> {
        // The rows of data so far, and those since the last subtotal.
        let (mut all, mut stretch) = (Sums::default(), Sums::default());
        let mut dropped = BTreeSet::new();
        for (at, (line, cells)) in self.rows.iter().enumerate() {
            let figures: Vec<_> = cells.iter().map(|cell| Figure::of(cell, self.separator)).collect();
            let words: Vec<_> =
                cells.iter().map(str::trim).filter(|cell| !cell.is_empty() && !is_number(cell)).collect();
            let label = words.first().filter(|_| words.len() == 1).and_then(|word| LABEL.captures(word));
            let rows_below = self.rows.len() - 1 - at;
            let sums_up = match label {
                Some(label) if label.name("mean").is_some() => rows_below < 3 && all.give(&figures, Sums::mean),
                Some(_) => all.give(&figures, Sums::sum) || stretch.give(&figures, Sums::sum),
                // With no label, a few small numbers could add up by chance.
                None => {
                    let has_gap = cells.get(0).is_some_and(|cell| cell.trim().is_empty());
                    words.is_empty() && rows_below == 0 && (has_gap || at >= 5) && all.give(&figures, Sums::sum)
                }
            };
            if sums_up {
                dropped.insert(*line);
                stretch = Sums::default();
            } else {
                all.add(&figures);
                stretch.add(&figures);
            }
        }
        self.rows.retain(|(line, _)| !dropped.contains(line));
        if let Some(first) = dropped.first() {
            let more = if dropped.len() > 1 { format!(", as are {} more", dropped.len() - 1) } else { String::new() };
            warn(format!("{}, row {first} sums up the rows above it, and is left out{more}", self.file));
        }
        match &self.rows[..] {
            [_, .., (line, cells)] if is_called_total(cells) => {
                bail!("{}, row {line} looks like a totals row; delete it, or move it up if it is data", self.file)
            }
            _ => Ok(()),
        }
    }

    fn refuse_units(&self, is_known: impl Fn(&str) -> bool) -> Result<()> {
        let [(line, first), below @ ..] = &self.rows[..] else { return Ok(()) };
        let is_note = |cell: &str| NOTE.is_match(cell.trim()) || is_known(cell.trim());
        let column = |index: usize| {
            below.iter().filter_map(move |(_, cells)| cells.get(index)).filter(|cell| !cell.trim().is_empty())
        };
        let has_numbers = |index: usize| column(index).next().is_some() && column(index).all(is_number);
        // Over numbers any word is a unit, but only a column of text shows that the row is not like the others.
        let has_text = (0..first.len()).any(|index| !column(index).all(is_number));
        let is_unit = |index: usize, cell: &str| {
            let is_word = cell.len() <= 16 && !cell.trim().trim_start_matches(['-', '(']).starts_with(char::is_numeric);
            let is_free = has_text && !self.header.get(index).is_some_and(|name| is_known(name));
            has_numbers(index) && !is_number(cell) && (is_note(cell) || (is_word && is_free))
        };
        let filled: Vec<_> = first.iter().enumerate().filter(|(_, cell)| !cell.trim().is_empty()).collect();
        let are_units = filled.iter().all(|&(index, cell)| is_note(cell) || is_unit(index, cell))
            && (filled.len() > 1 || filled.iter().any(|&(index, cell)| is_unit(index, cell)))
            && below.first().is_some_and(|(_, second)| !second.iter().all(is_note));
        ensure!(
            !are_units,
            "{}, row {line} looks like a row of units, or more of the header; delete it, or move it down if it is data",
            self.file
        );
        Ok(())
    }
}

/// Whether the row has that word, some numbers, and nothing else.
fn is_called_total(cells: &StringRecord) -> bool {
    let (numbers, words): (Vec<_>, Vec<_>) =
        cells.iter().map(str::trim).filter(|cell| !cell.is_empty()).partition(|cell| is_number(cell));
    let is_total = |word: &str| LABEL.captures(word).is_some_and(|label| label.name("total").is_some());
    !numbers.is_empty() && matches!(words[..], [word] if is_total(word))
}

/// A number as a cell shows it.
struct Figure {
    value: f64,
    /// How far it may have been rounded.
    rounding: f64,
}

impl Figure {
    fn of(cell: &str, separator: u8) -> Option<Self> {
        let cell = Some(cell).filter(|cell| is_number(cell))?.replace('−', "-");
        let has_decimal_comma = separator == b';' && cell.contains(',');
        let cell = if has_decimal_comma { cell.replace('.', "").replace(',', ".") } else { cell };
        let bare: String = cell.chars().filter(|c| c.is_ascii_alphanumeric() || "-.".contains(*c)).collect();
        let decimals = bare.split_once('.').map_or(0, |(_, decimals)| decimals.len());
        let value: f64 = bare.parse().ok()?;
        Some(Self { value, rounding: 0.5 * 0.1f64.powi(decimals as i32) + value.abs() * 1e-12 })
    }
}

/// The sum of each column's numbers, and their count.
#[derive(Default)]
struct Sums(Vec<(f64, usize)>);

impl Sums {
    fn add(&mut self, row: &[Option<Figure>]) {
        self.0.resize(self.0.len().max(row.len()), (0.0, 0));
        for ((sum, count), figure) in self.0.iter_mut().zip(row) {
            if let Some(figure) = figure {
                *sum += figure.value;
                *count += 1;
            }
        }
    }

    fn sum(sum: f64, _count: usize) -> f64 {
        sum
    }

    fn mean(sum: f64, count: usize) -> f64 {
        sum / count as f64
    }

    /// Whether each of the row's numbers is that `summary` of two or more above it. Zeros alone show nothing.
    fn give(&self, row: &[Option<Figure>], summary: fn(f64, usize) -> f64) -> bool {
        let fits = |(index, figure): (usize, &Option<Figure>)| match (figure, self.0.get(index)) {
            (None, _) => true,
            (Some(figure), Some(&(sum, count @ 2..))) => (summary(sum, count) - figure.value).abs() <= figure.rounding,
            _ => false,
        };
        // A first column that numbers the rows may have been filled down into this one.
        let first = row.first().and_then(Option::as_ref).zip(self.0.first());
        let counts_on = first.is_some_and(|(figure, &(sum, count))| {
            figure.value == (count + 1) as f64 && sum == (count * (count + 1) / 2) as f64
        });
        let mut others = row
            .iter()
            .enumerate()
            .skip(usize::from(counts_on && row.iter().flatten().count() > 1 && row.iter().any(Option::is_none)));
        others.clone().any(|(_, figure)| figure.as_ref().is_some_and(|figure| figure.value != 0.0)) && others.all(fits)
    }
}
