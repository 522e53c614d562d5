//! Whether two answers say the same: as text, or as lists, equations and tuples of exact values.

use std::collections::BTreeSet;

use super::find::is_operation;
use super::inequality::interval;
use super::parse::{Fuel, Parsed, parse};
use super::units;
use super::value::Value;

/// Longer answers are only compared as text.
const MAX_BYTES: usize = 500;

pub fn same(expected: &str, given: &str) -> bool {
    let [ours, theirs] = [expected, given].map(|text| pattern!(r"\\pmod\s*\{?([0-9]+)").captures(text));
    if ours.zip(theirs).is_some_and(|(ours, theirs)| ours[1] != theirs[1]) {
        return false;
    }
    let (currencies, expected, given) = ([expected, given].map(units::currency), tidy(expected), tidy(given));
    let given = if given.len() > MAX_BYTES && expected != given { end_of_chain(given) } else { given };
    if expected.len().max(given.len()) > MAX_BYTES {
        return expected == given;
    }
    let is_measured = |text: &str| quantity(text).1.is_some_and(|unit| units::is_measure(&unit));
    match currencies {
        [Some(ours), Some(theirs)] if ours != theirs => return false,
        [Some(_), None] if is_measured(&given) => return false,
        [None, Some(_)] if is_measured(&expected) => return false,
        _ => {}
    }
    agree(&expected, &given, &Fuel::default())
}

/// What a long working of the form `a = b = c` comes to. A list of equations stays whole.
fn end_of_chain(text: String) -> String {
    match &split(&text, &["="])[..] {
        [_, .., value] if members(&text).len() == 1 => value.trim().to_owned(),
        _ => text.clone(),
    }
}

/// One spelling for what LaTeX and prose can write in several ways.
fn tidy(text: &str) -> String {
    let mut text = text.to_owned();
    for (spelling, plain) in [
        (pattern!(r"([0-9])(?:\{,\}|,\\! *|\\,)([0-9]{3})"), "$1$2"),
        (pattern!(r"\\\\"), ";"),
        (pattern!(r"\\(?:left|right|displaystyle|[Bb]igg?)\b|\\[!$()\[\]]|[$€£¥]"), ""),
        (pattern!(r"\\[,;: ]|\\q?quad|~|\s+"), " "),
        (pattern!(r"^[\s*:]+|[\s*.]+$"), ""),
        (pattern!(r"\\(?:text\w*|mbox|mathrm|mathbf)\s*\{([^{}]*)\}"), " $1"),
        (pattern!(r"\\[dtc]frac"), r"\frac"),
        (pattern!(r"\\cdot\b|\\cdot([0-9])|\\times|[×·]"), "*$1"),
        (pattern!(r"\\div|÷"), "/"),
        (pattern!(r"[−–]"), "-"),
        (pattern!(r"\\approx|\\equiv|≈|\\in\b"), "="),
        (pattern!(r"\\([lgn]e)q(?:slant)?"), r"\$1"),
        (pattern!(r"\\([lg]e)([0-9])"), r"\$1 $2"),
        (pattern!(r"\\lt\b"), "<"),
        (pattern!(r"\\gt\b"), ">"),
        (pattern!(r"<=|≤"), r"\le "),
        (pattern!(r">=|≥"), r"\ge "),
        (pattern!(r"([^0-9])!=|≠"), r"$1\ne "),
        (pattern!(r"\\pi|\bpi\b"), "π"),
        (pattern!(r"\\infty|(?i:\binf(?:inity)?\b)"), "∞"),
        (pattern!(r"\\emptyset|\\varnothing|^\\\{\s*\\\}$"), "∅"),
        (pattern!(r"\\mathbb\s*\{?R\}?|ℝ"), "(-∞,∞)"),
        (pattern!(r"\{([^{}]+)\\over\b([^{}]+)\}|^([^{}]+)\\over\b([^{}]+)$"), r"\frac{$1$3}{$2$4}"),
        (pattern!(r"\\[dt]binom"), r"\binom"),
        (pattern!(r"½"), r"\frac12"),
        (pattern!(r"¼"), r"\frac14"),
        (pattern!(r"¾"), r"\frac34"),
        (pattern!(r"⅓"), r"\frac13"),
        (pattern!(r"⅔"), r"\frac23"),
        (pattern!(r"∪"), r"\cup "),
        (pattern!(r"\*\*"), "^"),
        (pattern!(r"√"), r"\sqrt"),
        (pattern!(r"²"), "^2"),
        (pattern!(r"³"), "^3"),
        (pattern!(r"\\?%|\s(?:percent|pct)\b"), "%"),
        (pattern!(r"\^\s*\{?\\circ\}?|°|\\degree"), " degrees "),
        (pattern!(r"\s*\\pmod\s*\{?[0-9]+\}?"), ""),
        // Both of two inequalities must hold, so they are no list.
        (pattern!(r"((?:[<>]|\\[lg]e\b)[^,]*?),?\s+and\s"), "$1 ∧ "),
        (pattern!(r",?\s+(?:and|or)\s"), ", "),
        (pattern!(r"[(\[]\s*\\begin\{array\}\{[lcr]+\}(.*?);?\s*\\end\{array\}\s*[)\]]"), "($1)"),
        (pattern!(r"\\begin\{[pb]matrix\}(.*?);?\s*\\end\{[pb]matrix\}"), "($1)"),
    ] {
        text = spelling.replace_all(&text, plain).into_owned();
    }
    // Between brackets, a comma may part the items of a tuple.
    if !text.contains(['(', '[']) {
        let grouped = pattern!(r"(?:^|[^0-9.])[1-9][0-9]{0,2}(?:(?:,[0-9]{3})+|(?: [0-9]{3})+)(?-u:\b)");
        let join = |found: &regex::Captures| pattern!("([0-9])[, ]").replace_all(&found[0], "$1").into_owned();
        text = grouped.replace_all(&text, join).into_owned();
    }
    text.trim().to_owned()
}

fn agree(expected: &str, given: &str, fuel: &Fuel) -> bool {
    let (expected, given) = (expected.trim(), given.trim());
    if given.is_empty() || fuel.burn(50 + expected.len() + given.len()).is_none() {
        return false;
    } else if as_text(expected) == as_text(given) {
        return true;
    } else if expected.chars().all(|c| c.is_ascii_alphabetic()) && !given.contains('=') {
        return false;
    }
    let (ours, mut theirs) = (members(expected), members(given));
    if ours.len().max(theirs.len()) > 1 {
        // Only inequalities in one unknown make up a union.
        let unknowns =
            |items: &[String]| BTreeSet::from_iter(items.iter().filter_map(|item| Some(interval(item)?.0))).len();
        if unknowns(&ours) != unknowns(&theirs) && unknowns(&ours).max(unknowns(&theirs)) > 1 {
            return false;
        }
        let mut take =
            |item: &String| theirs.iter().position(|other| agree(item, other, fuel)).map(|at| theirs.remove(at));
        return ours.iter().all(|item| take(item).is_some()) && theirs.is_empty();
    }
    match (&split(expected, &["="])[..], &split(given, &["="])[..]) {
        ([a, b], [c, d]) => {
            let difference = |left, right| parse(&format!("({left})-({right})"), fuel).map(|parsed| parsed.value);
            return difference(a, b)
                .zip(difference(c, d))
                .is_some_and(|(ours, theirs)| same_equation(&ours, &theirs, fuel));
        }
        ([name, value], _) if pattern!(r"^\s*(?:\S|\p{Latin}\(\p{Latin}\))\s*$").is_match(name) => {
            return agree(value, given, fuel);
        }
        ([_], [_, .., value]) => return agree(expected, value, fuel),
        _ => {}
    }
    if expected.contains('∧') || given.contains('∧') {
        let both = |text: &str| text.contains('∧').then(|| text.replace('∧', ","));
        return both(expected).zip(both(given)).is_some_and(|(ours, theirs)| agree(&ours, &theirs, fuel));
    }
    match (interval(expected), interval(given)) {
        (Some((x, ours)), Some((y, theirs))) => return x == y && agree(&ours, &theirs, fuel),
        (Some((_, ours)), None) => return agree(&ours, given, fuel),
        (None, Some((_, theirs))) => return agree(expected, &theirs, fuel),
        (None, None) => {}
    }
    match (tuple(expected), tuple(given)) {
        (Some((a, ours)), Some((b, theirs))) => {
            a == b && ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(x, y)| agree(x, y, fuel))
        }
        _ => same_quantity(expected, given, fuel).unwrap_or(false),
    }
}

/// Each is one side less the other. A multiple of a line or a curve is the same one, but `2x = 10` is not yet `x = 5`.
fn same_equation(ours: &Value, theirs: &Value, fuel: &Fuel) -> bool {
    let factor = ours.factor_over(theirs).filter(|_| ours.unknowns() > 1);
    let mut factors = [1.into(), (-1).into()].into_iter().chain(factor);
    factors.any(|factor: Value| equal(Some(ours), Some(&theirs.times(&factor)), fuel))
}

/// Spaces matter only between digits, and letter case only in a formula.
fn as_text(answer: &str) -> String {
    let packed = pattern!(r"([0-9]) +([0-9])").replace_all(answer, "$1~$2").replace(' ', "");
    match pattern!(r"^\(?(\p{L}+)\)?$").captures(&packed) {
        Some(word) if word[1].len() > 1 => word[1].to_lowercase(),
        Some(letter) => letter[1].to_owned(),
        None => packed,
    }
}

/// At the separators that no bracket encloses.
fn split<'a>(text: &'a str, separators: &[&str]) -> Vec<&'a str> {
    let (mut parts, mut start, mut depth) = (Vec::new(), 0, 0);
    for (at, c) in text.char_indices() {
        depth += i32::from("([{".contains(c)) - i32::from(")]}".contains(c));
        if let Some(separator) = separators.iter().find(|separator| depth == 0 && text[at..].starts_with(**separator)) {
            parts.push(&text[start..at]);
            start = at + separator.len();
        }
    }
    parts.push(&text[start..]);
    parts
}

/// What a list, a set or a union holds, in no order. `±` stands for two members.
fn members(text: &str) -> Vec<String> {
    let inner =
        text.strip_prefix("\\{").and_then(|rest| rest.strip_suffix("\\}")).filter(|inner| !inner.contains("\\}"));
    let signed = |item: &str| match item.replace('±', "\\pm") {
        item if item.contains("\\pm") => vec![item.replace("\\pm", "+"), item.replace("\\pm", "-")],
        item => vec![item],
    };
    split(inner.unwrap_or(text), &[",", "\\cup"]).into_iter().flat_map(signed).collect()
}

/// The shape and the items of a point, an interval or a matrix.
fn tuple(text: &str) -> Option<(String, Vec<&str>)> {
    let inner = text.strip_prefix(['(', '['])?.strip_suffix([')', ']'])?;
    let items = split(inner, &[",", ";", "&"]);
    (items.len() > 1)
        .then(|| (format!("{}{}{}", &text[..1], inner.matches('&').count(), &text[text.len() - 1..]), items))
}

pub fn has_unit(answer: &str) -> bool {
    answer.len() <= MAX_BYTES
        && answer.contains(char::is_alphabetic)
        && quantity(&tidy(answer)).1.is_some_and(|unit| !units::known_in(&unit).is_empty())
}

/// A value, and its unit, its percent sign or its base.
fn quantity(text: &str) -> (String, Option<String>) {
    let text = pattern!(r"(?i)\s(?:(hundred)|(thousand)|(million)|(billion)|(trillion))\b").replace_all(
        text,
        |word: &regex::Captures| {
            format!(
                "*10^{{{}}}",
                word.iter().skip(1).zip([2, 3, 6, 9, 12]).find_map(|(word, power)| word.and(Some(power))).unwrap_or(0)
            )
        },
    );
    // Any other two letters are two variables.
    let unit = pattern!(
        r"^(.*?[0-9}π])(?:\s*(%)|_\{?([0-9]+)\}?|(?:\s+|[-/])(\p{Latin}{3,}|(?i:[kcdm][mgl]|lb|oz|ft|in|yd|mi|hr|sq|[ap]m)|[mghsL])",
        r"|([kcm]?m|[km]?g|m[lL]|lbs?|ft|mph|st|nd|rd|th))(?:\^\{?[23]\}?)?(?:[\s/.-]+\p{Latin}+(?:\^\{?[23]\}?)?)*$"
    );
    match unit.captures(&text).filter(|parts| !parts.get(4).is_some_and(|word| is_operation(word.as_str()))) {
        Some(parts) => (parts[1].to_owned(), Some(text[parts[1].len()..].trim().to_owned())),
        None => (text.into_owned(), None),
    }
}

fn same_quantity(expected: &str, given: &str, fuel: &Fuel) -> Option<bool> {
    let [(expected, our_unit), (given, their_unit)] = [expected, given].map(quantity);
    let (our_unit, their_unit) = (our_unit.as_deref(), their_unit.as_deref());
    let Parsed { value: ours, is_unfinished: may_be_unfinished } = parse(&expected, fuel)?;
    let Parsed { value: theirs, is_unfinished } = parse(&given, fuel)?;
    if (is_unfinished && !may_be_unfinished) || our_unit.zip(their_unit).is_some_and(|(a, b)| !units::agree(a, b)) {
        return Some(false);
    }
    let as_shares = match (our_unit, their_unit) {
        (Some("%"), None) => equal(Some(&ours), Some(&theirs.times(&100.into())), fuel),
        (None, Some("%")) => equal(Some(&ours.times(&100.into())), Some(&theirs), fuel),
        _ => false,
    };
    Some(as_shares || equal(Some(&ours), Some(&theirs), fuel))
}

fn equal(a: Option<&Value>, b: Option<&Value>, fuel: &Fuel) -> bool {
    a.zip(b).is_some_and(|(a, b)| fuel.burn(a.size() * b.size()).is_some() && a.plus(&b.times(&(-1).into())).is_zero())
}
