//! Which part of a text is its final answer.

use super::compare::has_unit;
use super::units;

/// How many markers of each kind are tried, from the end.
const MARKERS: usize = 8;

/// A reference may be a bare answer, or a worked solution that marks one.
pub fn in_solution(text: &str) -> String {
    let marked = [boxed(text), hashed(text).next().map(|(at, line)| (at, line.to_owned()))].into_iter().flatten().max();
    marked.map_or_else(|| text.to_owned(), |(_, answer)| answer)
}

/// The last marked answer or, if none is marked, the last formula in the prose.
pub fn in_completion(text: &str, expected: &str) -> Option<String> {
    let after = |marker: &regex::Regex| marker.find_iter(text).last().map(|found| (found.end(), &text[found.end()..]));
    let tagged = after(pattern!("<answer>")).and_then(|(at, rest)| Some((at, rest.split_once("</answer>")?.0)));
    let declared: Vec<_> = pattern!(r"(?i)final answer\**\s*(?:is\b:?|:|\n)").find_iter(text).collect();
    let declared = declared.iter().rev().take(MARKERS).map(|found| (found.end(), sentence(&text[found.end()..])));
    let has_answer = |said: &str| !formulas(said, expected).is_empty();
    let stated = hashed(text).chain(tagged).chain(declared);
    let stated = stated.filter(|(at, said)| !said.trim().is_empty() && !text[*at..].contains("\\boxed"));
    // Later talk about the answer does not take it back.
    match (stated.max_by_key(|(at, said)| (is_words(expected) || has_answer(said), *at)), boxed(text)) {
        (Some((_, said)), boxed) if boxed.is_none() || has_answer(said) => only(said, expected),
        (_, Some((_, boxed))) => Some(boxed),
        _ => match after(pattern!(r"(?im)\banswer\**\s*(?:is\b:?|:)|^A:")) {
            Some((_, rest)) if is_words(expected) || has_answer(sentence(rest)) => only(sentence(rest), expected),
            _ if is_words(expected) => Some(text.to_owned()),
            _ => formulas(text, expected).pop(),
        },
    }
}

/// Where the last box starts, and what it holds. Boxes that follow each other directly are one list.
fn boxed(text: &str) -> Option<(usize, String)> {
    let opening = pattern!(r"\\(?:boxed|fbox)\s*\{").find_iter(text).collect::<Vec<_>>();
    let (mut contents, mut start) = (Vec::new(), text.len());
    for found in opening.iter().rev() {
        let (rest, mut depth) = (&text[found.end()..start], 1);
        let end = rest.find(|c| {
            depth += i32::from(c == '{') - i32::from(c == '}');
            depth == 0
        });
        let joins = |end: &usize| pattern!(r"^\}[\s$]*(?:,|,?\s*(?:and|or))[\s$]*$").is_match(&rest[*end..]);
        let Some(end) = end.filter(|end| contents.is_empty() || joins(end)) else { break };
        contents.push(&rest[..end]);
        start = found.start();
    }
    (!contents.is_empty()).then(|| (start, contents.join(", ")))
}

/// From the end, the line after each `####`, unless that is a Markdown heading with more text under it.
fn hashed(text: &str) -> impl Iterator<Item = (usize, &str)> {
    text.rmatch_indices("####").take(MARKERS).filter_map(|(at, marker)| {
        let at = at + marker.len();
        let mut lines = text[at..].trim().lines();
        let is_heading = |line: &str| pattern!(r"^\**(?:\p{L}|[0-9]+[.)] )").is_match(line);
        lines.next().filter(|line| lines.next().is_none() || !is_heading(line)).map(|line| (at, line))
    })
}

/// Up to the end of the first sentence or line that says anything.
fn sentence(text: &str) -> &str {
    let start = text.find(char::is_alphanumeric).unwrap_or(text.len());
    &text[..pattern!(r"[.!?][*$]*\s|\n").find_at(text, start).map_or(text.len(), |end| end.start())]
}

fn is_words(answer: &str) -> bool {
    pattern!(r"^[\s$]*(?:\\text\w*\{)?[\p{L}\s'.()-]+\}?[\s$]*$").is_match(answer)
}

/// The one answer in a statement. Among several formulas, that is the only one before a reason, or after the last "is".
fn only(statement: &str, expected: &str) -> Option<String> {
    if is_words(expected) {
        return Some(pattern!(r"(?i)^.*\banswer is\b").replace(statement, "").into_owned());
    }
    let predicate = pattern!(r"\b(?:is|are|was|be)\b").split(statement).last()?;
    let claim = pattern!(r"\b(?:because|since)\b").split(statement).next()?;
    [statement, claim, predicate].into_iter().find_map(|text| {
        let mut found = formulas(text, expected);
        found.dedup();
        found.pop().filter(|_| found.is_empty())
    })
}

/// Whether a word changes the number before it. Halves, quarters and dozens are also things that people count.
pub fn is_operation(word: &str) -> bool {
    pattern!(r"^(?i:squared|cubed|factorial|thirds|(?:four|fif|six|seven|eigh|nin|ten|twelf|hundred|thousand)ths),?$")
        .is_match(word)
}

/// The stretches of mathematics between the words of a text. For an expected number, only those with a digit.
fn formulas(text: &str, expected: &str) -> Vec<String> {
    let breaks = pattern!(
        r"(?m)<<[^<>]*>>|<\|\w+\|>|</?[a-z]{3,}>|\*\*|`|\n\s*[-*•] |\A\s*[*•] |[.;:!?](?:\s|$)|[.]\$|\\\]|\\\[",
        r#"|["“”—。，：]|[[\p{L}\p{So}]--[\p{Latin}\p{Greek}°]]"#
    );
    let is_prose = |word: &str| {
        let mathematical = pattern!(r"^(?i:and|or|pi|percent|pct|hundred|thousand|(?:m|b|tr)illion),?$|[0-9\\{}^_$]");
        pattern!(r"\p{L}{2}|^(?:a|A|\(?I(?:['’][md])?)$").is_match(word)
            && !mathematical.is_match(word)
            && !is_operation(word)
    };
    let (mut text, mut found) = (text.replace("\\! ", "\\!"), Vec::new());
    for (words, meaning) in [
        (pattern!(r"(?i)\b(?:negative|minus) +(\$?[0-9])"), "-$1"),
        (pattern!(r"(?i)([0-9]) and a half\b"), "$1 1/2"),
        (pattern!(r"(?i)\b(?:not|(?:less|fewer|more|greater) than) +-?\$?[0-9](?:[.,/]?[0-9])*"), "\n"),
        (breaks, "\n"),
    ] {
        text = words.replace_all(&text, meaning).into_owned();
    }
    if has_unit(expected) {
        // A number in prose keeps its unit, so that a wrong one shows.
        let measure = pattern!(
            r"[0-9] +(?:(?:square|cubic) +)?(\p{L}{2,})(?:[²³]|\$?\^\{?[23]\}?\$?| +(?:squared|cubed)\b)?",
            r"(?:(?:/| +per +)\p{L}+(?:[²³]|\$?\^\{?[23]\}?\$?| +squared\b)?)?"
        );
        let keep = |found: &regex::Captures| match &found[1] {
            word if word != "in" && units::is_unit(word) => format!("{}\n", found[0].replace(' ', "~")),
            _ => found[0].to_owned(),
        };
        text = measure.replace_all(&text, keep).into_owned();
    }
    for line in text.lines() {
        let words: Vec<&str> = line.split_whitespace().collect();
        found.extend(words.split(|word| is_prose(word)).map(|run| trim(&run.join(" "))));
    }
    let has_digit = |text: &str| text.contains(|c: char| c.is_ascii_digit());
    found.retain(|run| !is_operation(run));
    found.retain(|run| if has_digit(expected) { has_digit(run) } else { run.contains(char::is_alphanumeric) });
    found
}

/// Without the conjunctions and the lone brackets that belong to the sentence around it.
fn trim(run: &str) -> String {
    let run = pattern!(r"^(?:[\s,=]|and\b|or\b)+|(?:[\s,]|\s-|\band|\bor)+$").replace_all(run, "");
    let count = |brackets: [char; 2]| run.matches(brackets).count();
    match count(['(', '[']).cmp(&count([')', ']'])) {
        std::cmp::Ordering::Greater => run.strip_prefix('(').unwrap_or(&run),
        std::cmp::Ordering::Less => run.strip_suffix(')').unwrap_or(&run),
        std::cmp::Ordering::Equal => &run,
    }
    .to_owned()
}
