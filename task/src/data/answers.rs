//! A spreadsheet's column of answers. What a cell means depends on the cells around it.

use std::sync::LazyLock;

use anyhow::{Result, bail};
use regex::Regex;
use stagger_common::sheet::{could_mark_thousands, is_number, pattern, refuse_ambiguous};

/// A sign, a whole part that may be grouped in thousands, decimals, and an exponent, a percent sign or a currency.
static EUROPEAN: LazyLock<Regex> = LazyLock::new(|| {
    let whole = r"[0-9]*|[1-9][0-9]{0,2}(?:[.'’\p{Zs}][0-9]{3})+";
    pattern(&format!(r"^([-+−]?)(?:€\s?)?({whole})(,[0-9]+)?(?:([eE][-+]?[0-9]+|\s?%)|\s?[€$£])?$"))
});

/// What spreadsheets and other programs write for a number. Elsewhere than among plain numbers, each is a fair answer.
static LOOKALIKES: LazyLock<[(Regex, &str); 5]> = LazyLock::new(|| {
    let month = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)";
    [
        (
            pattern(r"(?i)^(n/?a|nan|null|<na>|\\N|[-–—])$"),
            "may stand for a missing answer; fill it in, or delete the row",
        ),
        (pattern(r"^-?\d\.\d{4,5}E\+(1[1-9]|[2-9]\d)$"), "has lost digits in a spreadsheet; write them all"),
        (pattern(&format!(r"^(\d\d?-{month}|{month}-\d\d?)$")), "may be a fraction that became a date; write it again"),
        (pattern(r"^#{3,}$"), "is what a spreadsheet shows in too narrow a column; write the number"),
        (pattern(r#"^=["A-Z$]"#), "is a formula; save its value"),
    ]
});

pub(super) struct Answers {
    /// A comma is taken for decimals, as it is where spreadsheets use semicolons.
    is_european: bool,
    /// Some cell has a comma that cannot stand between thousands, or points that must.
    has_decimal_commas: bool,
    /// Some cell has a point that cannot stand between thousands.
    has_decimal_points: bool,
    /// All but a stray few are numbers, or may be meant as numbers.
    is_plain: bool,
}

impl Answers {
    /// With `are_numbers`, no cell can be a list or a pair.
    pub fn new<'a>(cells: impl Iterator<Item = &'a str>, separator: u8, are_numbers: bool) -> Self {
        let cells: Vec<&str> = cells.map(str::trim).filter(|cell| !cell.is_empty()).collect();
        let has_commas = cells.iter().any(|cell| has_decimal_comma(cell));
        let is_european = separator == b';' || (are_numbers && has_commas);
        let numbers = || cells.iter().filter(|cell| is_number(cell));
        let mut answers = Self {
            is_european,
            has_decimal_commas: has_commas || numbers().any(|number| number.matches('.').count() > 1),
            has_decimal_points: numbers().any(|number| has_decimal_point(number)),
            is_plain: false,
        };
        let sure = || cells.iter().filter(|cell| answers.doubt(cell).is_none());
        let (plain, others) =
            (sure().filter(|cell| is_number(cell)).count(), sure().filter(|cell| !is_number(cell)).count());
        // Excel's `Unicode Text` has tabs in every country.
        answers.is_plain = (plain > 0 || (separator == b'\t' && has_commas)) && 20 * others <= plain;
        answers
    }

    /// A number as Python would write it, and anything else as it is.
    pub fn read(&self, cell: &str) -> Result<String> {
        if let Some(doubt) = self.doubt(cell.trim()).filter(|_| self.is_plain) {
            bail!("among plain numbers, `{cell}` {doubt}. If it is meant as it stands, save the rows as JSON lines");
        }
        let cell =
            if self.is_plain && is_number(cell) { cell.chars().map(as_ascii).collect() } else { cell.to_owned() };
        Ok(if self.is_european { self.european(cell.trim())?.unwrap_or(cell) } else { cell })
    }

    fn doubt(&self, cell: &str) -> Option<String> {
        let is_pair = |number: &str| !self.is_european && has_decimal_comma(number);
        // As in a spreadsheet's format for accounts: `$ (7.00)`, and `$ -` for 0.
        let cell = cell.trim_matches(|c: char| c.is_whitespace() || "€$£".contains(c));
        let bracketed = cell.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
        let size = bracketed.or(cell.strip_suffix('-')).filter(|size| !size.starts_with('-'));
        if let Some(size) = size.filter(|size| is_number(size) && !is_pair(size)) {
            return Some(format!("may mean minus {size}; write the negative number as -{size}, or else {size}"));
        }
        if is_pair(cell) && !self.has_decimal_points {
            return Some("may have a decimal comma; write a point, or a space after the comma of a list".into());
        }
        LOOKALIKES.iter().find(|(form, _)| form.is_match(cell)).map(|(_, doubt)| doubt.to_string())
    }

    fn european(&self, cell: &str) -> Result<Option<String>> {
        let Some(parts) = EUROPEAN.captures(cell) else { return Ok(None) };
        let part = |index: usize| parts.get(index).map_or("", |part| part.as_str());
        let (sign, whole, decimals, scale) = (part(1).replace('−', "-"), part(2), part(3), part(4));
        let written = format!("{whole}{decimals}");
        if self.has_decimal_commas == self.has_decimal_points {
            refuse_ambiguous(&written, '.')?;
        }
        if !self.has_decimal_commas {
            refuse_ambiguous(&written, ',')?;
        }
        // With no comma in sight, a point is a decimal one, and a plain space may part two numbers.
        if decimals.is_empty() && (whole.is_empty() || (!self.has_decimal_commas && whole.contains(['.', ' ']))) {
            return Ok(None);
        }
        let digits: String = whole.chars().filter(char::is_ascii_digit).collect();
        Ok(Some(format!("{sign}{digits}{}{scale}", decimals.replace(',', "."))))
    }
}

fn has_decimal_comma(cell: &str) -> bool {
    let Some(parts) = EUROPEAN.captures(cell) else { return false };
    parts.get(3).is_some_and(|decimals| !could_mark_thousands(&format!("{}{}", &parts[2], decimals.as_str()), ','))
}

/// A number whose points all stand between thousands would be a European one.
fn has_decimal_point(number: &str) -> bool {
    number.contains('.') && !EUROPEAN.is_match(number)
}

/// The typographic minus sign, and the digits of a Chinese or Japanese keyboard.
fn as_ascii(c: char) -> char {
    match c {
        '−' => '-',
        '０'..='９' => char::from(b'0' + (u32::from(c) - u32::from('０')) as u8),
        c => c,
    }
}
