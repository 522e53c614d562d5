//! The built-in tool, which needs no Python.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use stagger_common::config::CALCULATOR;

pub fn schema() -> Value {
    let expression = json!({"type": "string", "description": "Such as 738*915+26."});
    let parameters = json!({"type": "object", "properties": {"expression": expression}, "required": ["expression"]});
    let description = "Adds, subtracts and multiplies whole numbers.";
    json!({"type": "function", "function": {"name": CALCULATOR, "description": description, "parameters": parameters}})
}

pub fn call(arguments: &Value) -> Result<String> {
    let expression = arguments["expression"].as_str().context("`expression` must be text")?;
    evaluate(expression).map(|value| value.to_string()).context("cannot work that out")
}

fn evaluate(expression: &str) -> Option<i128> {
    // A minus after a digit subtracts, and any other is a sign.
    let mut sum = String::new();
    for c in expression.chars() {
        if c == '-' && sum.trim_end().ends_with(|last: char| last.is_ascii_digit()) {
            sum.push('+');
        }
        if c != ' ' || !sum.ends_with('-') {
            sum.push(c);
        }
    }
    let product =
        |term: &str| term.split('*').try_fold(1_i128, |all, factor| all.checked_mul(factor.trim().parse().ok()?));
    sum.split('+').try_fold(0_i128, |all, term| all.checked_add(product(term)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_come_first_and_anything_else_is_refused() {
        for (expression, value) in [("738*915+26", 675_296), ("2 - 3 * -4", 14), ("-5-5", -10), ("7", 7)] {
            assert_eq!(evaluate(expression), Some(value), "{expression}");
        }
        for expression in ["", "1+", "1/2", "1 2", "1.5*2", "2**3", &["99999999999"; 5].join("*")] {
            assert_eq!(evaluate(expression), None, "{expression}");
        }
    }
}
