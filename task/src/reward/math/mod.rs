//! The `math` reward: finds a final answer and compares it exactly. A false "right" is the worse error, since
//! training seeks it out.

/// A pattern that is compiled once.
macro_rules! pattern {
    ($($text:expr),+ $(,)?) => {{
        static PATTERN: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new(concat!($($text),+)).expect("a valid pattern"));
        &*PATTERN
    }};
}

mod compare;
mod find;
mod inequality;
mod parse;
#[cfg(test)]
mod tests;
mod units;
mod value;

pub fn is_right(completion: &str, answer: &str) -> bool {
    let expected = find::in_solution(&narrow(answer));
    find::in_completion(&narrow(completion), &expected).is_some_and(|given| compare::same(&expected, &given))
}

/// With the full-width digits of East Asian text, and their sign and point, in ASCII.
fn narrow(text: &str) -> String {
    text.chars().map(|c| if ('－'..='９').contains(&c) { char::from((c as u32 - 0xfee0) as u8) } else { c }).collect()
}
