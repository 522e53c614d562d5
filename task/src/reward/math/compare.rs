//! Whether two answers say the same: as text, or as lists, equations and tuples of exact values.

use super::find::is_operation;
use super::parse::{Fuel, Parsed, parse};
use super::value::Value;

/// Longer answers are only compared as text.
const MAX_BYTES: usize = 500;

pub fn same(expected: &str, given: &str) -> bool {
    let [ours, theirs] = [expected, given].map(|text| pattern!(r"\\pmod\s*\{?([0-9]+)").captures(text));
    if ours.zip(theirs).is_some_and(|(ours, theirs)| ours[1] != theirs[1]) {
        return false;
    }
    let (expected, given) = (tidy(expected), tidy(given));
    if expected.len().max(given.len()) > MAX_BYTES {
        return expected == given;
    }
    agree(&expected, &given, &Fuel::default())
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
        (pattern!(r"\\([lgn]e)q"), r"\$1"),
        (pattern!(r"<=|≤"), r"\le "),
        (pattern!(r">=|≥"), r"\ge "),
        (pattern!(r"([^0-9])!=|≠"), r"$1\ne "),
        (pattern!(r"\\pi|\bpi\b"), "π"),
        (pattern!(r"\\infty"), "∞"),
        (pattern!(r"√"), r"\sqrt"),
        (pattern!(r"²"), "^2"),
        (pattern!(r"³"), "^3"),
        (pattern!(r"\\?%|\s(?:percent|pct)\b"), "%"),
        (pattern!(r"\^\s*\{?\\circ\}?|°|\\degree"), " degrees"),
        (pattern!(r"\s*\\pmod\s*\{?[0-9]+\}?"), ""),
        (pattern!(r",?\s+(?:and|or)\s"), ", "),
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
        let mut take =
            |item: &String| theirs.iter().position(|other| agree(item, other, fuel)).map(|at| theirs.remove(at));
        return ours.iter().all(|item| take(item).is_some()) && theirs.is_empty();
    }
    match (&split(expected, &["="])[..], &split(given, &["="])[..]) {
        ([a, b], [c, d]) => {
            let difference = |left, right| parse(&format!("({left})-({right})"), fuel).map(|parsed| parsed.value);
            let ours = difference(a, b);
            return [difference(c, d), difference(d, c)]
                .iter()
                .any(|theirs| equal(ours.as_ref(), theirs.as_ref(), fuel));
        }
        ([name, value], _) if name.trim().chars().count() == 1 => return agree(value, given, fuel),
        ([_], [_, .., value]) => return agree(expected, value, fuel),
        _ => {}
    }
    match (tuple(expected), tuple(given)) {
        (Some((a, ours)), Some((b, theirs))) => {
            a == b && ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(x, y)| agree(x, y, fuel))
        }
        _ => same_quantity(expected, given, fuel).unwrap_or(false),
    }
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

/// A value, and the first word of its unit, its percent sign or its base.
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
        Some(parts) => {
            (parts[1].to_owned(), parts.iter().skip(2).flatten().next().map(|unit| unit.as_str().to_lowercase()))
        }
        None => (text.into_owned(), None),
    }
}

/// Whether one could be short for the other, as `km` is for `kilometres`.
fn same_unit(a: &str, b: &str) -> bool {
    let (short, long) = if a.len() < b.len() { (a, b) } else { (b, a) };
    let mut letters = long.chars();
    let may_be_short = long.len() > 2 && short.chars().next() == long.chars().next();
    short == long || (may_be_short && short.chars().all(|letter| letters.any(|own| own == letter)))
}

fn same_quantity(expected: &str, given: &str, fuel: &Fuel) -> Option<bool> {
    let [(expected, our_unit), (given, their_unit)] = [expected, given].map(quantity);
    let (our_unit, their_unit) = (our_unit.as_deref(), their_unit.as_deref());
    let Parsed { value: ours, is_unfinished: may_be_unfinished } = parse(&expected, fuel)?;
    let Parsed { value: theirs, is_unfinished } = parse(&given, fuel)?;
    if (is_unfinished && !may_be_unfinished) || our_unit.zip(their_unit).is_some_and(|(a, b)| !same_unit(a, b)) {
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
