//! What a spreadsheet makes of a number, and of a formula that fails.

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use regex::Regex;

pub fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

/// Whether the cell is one number, in any country's spelling, with any currency or percent sign.
pub fn is_number(cell: &str) -> bool {
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        let digits = r"(\d{1,3}([.,'’\p{Zs}]\d{3})+|\d+)([.,]\d+)?|[.,]\d+";
        pattern(&format!(r"^[-+−]?([€$£]\s?)?({digits})([eE][-+]?\d+)?(\s?[€$£%])?$"))
    });
    NUMBER.is_match(cell.trim())
}

/// Refuses what Excel, LibreOffice or Google Sheets saves for a formula that failed, in their commonest languages.
pub fn refuse_error_value(cell: &str) -> Result<()> {
    static ERROR: LazyLock<Regex> = LazyLock::new(|| {
        let english = "DIV/0|VALUE|REF|NAME|NUM|NULL|SPILL|CALC|FIELD|BLOCKED|CONNECT|BUSY|UNKNOWN|ERROR";
        let others =
            "WERT|BEZUG|ZAHL|ÜBERLAUF|VALEUR|NOM|NOMBRE|NUL|VALORE?|RIF|NOME|NÚM|DEEL/0|WAARDE|VERW|NAAM|GETAL";
        let russian = "ДЕЛ/0|ЗНАЧ|ССЫЛКА|ИМЯ|ЧИСЛО";
        pattern(&format!(r"^(#[¡¿]?({english}|{others}|{russian})[!?]|#(N/[ABD]|NV|Н/Д|GETTING_DATA)|Err:\d{{3}})$"))
    });
    ensure!(!ERROR.is_match(cell.trim()), "`{cell}` is a spreadsheet's error value; mend the cell, and save it again");
    Ok(())
}

/// Whether the one `mark` in a number could stand between thousands, as in `1,250` or `1.250`.
pub fn could_mark_thousands(number: &str, mark: char) -> bool {
    let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    number.trim_start_matches(['-', '+']).split_once(mark).is_some_and(|(head, tail)| {
        (1..=3).contains(&head.len()) && !head.starts_with('0') && tail.len() == 3 && is_digits(head) && is_digits(tail)
    })
}

/// Refuses such a number.
pub fn refuse_ambiguous(number: &str, mark: char) -> Result<()> {
    let name = if mark == ',' { "comma" } else { "point" };
    ensure!(
        !could_mark_thousands(number, mark),
        "the {name} in `{number}` could mark thousands or decimals; write the number without it, or with a fourth decimal"
    );
    Ok(())
}
