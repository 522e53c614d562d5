//! Finds a final answer and compares it exactly. A false "right" is the worse error, since training seeks it out.

use std::sync::LazyLock;

use num_rational::BigRational;
use regex::Regex;

/// Longer numbers are compared as text, which bounds the time taken.
const MAX_DIGITS: usize = 200;

/// A minus that is no subtraction, digits with any thousands separators, decimals, and a denominator.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let unsigned = r"(?:[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)(?:\.[0-9]+)?|\B\.[0-9]+";
    Regex::new(&format!(r"(?<minus>\B[-−]\$?)?(?<top>{unsigned})(?:/(?<bottom>{unsigned}))?")).expect("a valid pattern")
});
static FRACTION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"([0-9]+ *)?\\[dt]?frac\{([0-9.]+)\}\{([0-9.]+)\}").expect("a valid pattern"));
static DECORATION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\\left|\\right|\\[!,;$%]|[\s$%]|^\s*\*+|\**\.?\**\s*$").expect("a valid pattern"));
static HEADING: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^\**(?:\p{L}|[0-9]+[.)] )").expect("a valid pattern"));

pub fn is_right(completion: &str, answer: &str) -> bool {
    let expected = tidy(boxed(answer).or(marked(answer)).unwrap_or(answer));
    let value = number(&expected);
    let given = match (boxed(completion), marked(completion)) {
        (Some(boxed), _) => boxed.to_owned(),
        (None, marked) if value.is_none() => marked.unwrap_or(completion).to_owned(),
        // In prose the last number is the answer. After a marker it is the only one, whatever words surround it.
        (None, marked) => {
            let text = slashed(marked.unwrap_or(completion));
            let numbers: Vec<&str> = NUMBER.find_iter(&text).map(|found| found.as_str()).collect();
            match numbers[..] {
                [only] => only.to_owned(),
                [.., last] if marked.is_none() => last.to_owned(),
                _ => return false,
            }
        }
    };
    let given = tidy(&given);
    if value.is_some() { number(&given) == value } else { !given.is_empty() && given == expected }
}

/// The contents of the last `\boxed{}`.
fn boxed(text: &str) -> Option<&str> {
    let (_, rest) = text.rsplit_once("\\boxed{")?;
    let mut depth = 1;
    let end = rest.find(|c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0
    })?;
    Some(&rest[..end])
}

/// The line after the last `####`, unless that is a Markdown heading with more text under it.
fn marked(text: &str) -> Option<&str> {
    let mut lines = text.rsplit_once("####")?.1.trim().lines();
    lines.next().filter(|line| lines.next().is_none() || !HEADING.is_match(line))
}

/// Writes LaTeX fractions with a slash. A mixed number becomes one fraction, or else no number at all.
fn slashed(text: &str) -> String {
    let rewrite = |parts: &regex::Captures| {
        let Some(whole) = parts.get(1) else { return format!("{}/{}", &parts[2], &parts[3]) };
        match [whole.as_str().trim(), &parts[2], &parts[3]].map(|digits| digits.parse::<u32>().map(u64::from)) {
            [Ok(whole), Ok(top), Ok(bottom)] => format!("{}/{bottom}", whole * bottom + top),
            _ => "?".into(),
        }
    };
    FRACTION.replace_all(text, rewrite).into_owned()
}

fn tidy(text: &str) -> String {
    slashed(&DECORATION.replace_all(&text.replace("{,}", ","), ""))
}

/// The value of a text that is one number and nothing else.
fn number(text: &str) -> Option<BigRational> {
    let parts = NUMBER.captures(text).filter(|parts| parts[0].len() == text.len() && text.len() <= MAX_DIGITS)?;
    let decimal = |digits: &str| {
        let places = digits.split_once('.').map_or(0, |(_, decimals)| decimals.len());
        format!("{}/1{}", digits.replace([',', '.'], ""), "0".repeat(places)).parse::<BigRational>().ok()
    };
    let bottom = decimal(parts.name("bottom").map_or("1", |bottom| bottom.as_str()))?;
    let value = (bottom != BigRational::default()).then_some(decimal(&parts["top"])?).map(|top| top / bottom)?;
    Some(if parts.name("minus").is_some() { -value } else { value })
}

#[cfg(test)]
mod tests {
    use super::is_right;

    #[test]
    fn right_answers_pass_however_they_are_marked() {
        for (completion, answer) in [
            ("#### 1,250", "1250"),
            ("so \\boxed{1250.0} it is, from 3 parts", "Add 1000 and 250.\n#### 1,250"),
            ("Final answer: **1250**. I hope that this helps!", "1250"),
            ("37+48=85", "85"),
            ("90-5", "5"),
            ("#### Step 2: add\nSo there are 7.", "7"),
            ("\\boxed{1\\frac{1}{2}}", "1.5"),
            ("It falls to -$3.50.", "-3.5"),
            ("#### 18 dollars\nNext question 2", "18"),
            ("$\\boxed{-\\dfrac{1}{2}}$", "-.5"),
            ("\\boxed{\\left(3, \\pi\\right)}", "(3,\\pi)"),
        ] {
            assert!(is_right(completion, answer), "{completion}");
        }
    }

    #[test]
    fn near_misses_fail() {
        for (completion, answer) in [
            ("12500", "1250"),
            ("-1250", "1250"),
            ("7", "3 and 7"),
            ("#### 3 or 7", "7"),
            ("1/10000000", "1/20000000"),
            ("\\boxed{1,2,3}", "2"),
            ("\\boxed{9^{9^{9^9}}}", "9"),
            ("1/0", "1"),
            ("#### Step 2: add\nSo there are 7.", "2"),
            ("\\boxed{2*3}", "23"),
            ("\\boxed{1\\frac{1}{2}}", "11/2"),
            ("", ""),
        ] {
            assert!(!is_right(completion, answer), "{completion}");
        }
    }
}
