//! The built-in tasks, in the tiny model's alphabet. Join their names with `+` for a mix.

use serde_json::json;

const ADDITION: &str = "addition";
const NAMES: [&str; 3] = [ADDITION, "subtraction", "reversal"];
pub(super) const ROWS: usize = 10_000;
/// Of each task's rows. The built-in model was never trained on these.
pub(super) const HELD_OUT: usize = 500;

pub fn is_built_in(name: &str) -> bool {
    name.split('+').all(|task| NAMES.contains(&task.trim()))
}

pub(super) fn rows(name: &str, asked: bool) -> Option<Vec<String>> {
    let row = |task: &str, index: usize| {
        let (a, b) = (index as i64 / 100, index as i64 % 100);
        let (terse, question, answer) = match task {
            ADDITION => (format!("{a}+{b}="), format!("What is {a}+{b}?"), (a + b).to_string()),
            "subtraction" => (format!("{a}-{b}="), format!("What is {a}-{b}?"), (a - b).to_string()),
            _ => (
                format!("~{index:04}="),
                format!("Write {index:04} backwards."),
                format!("{index:04}").chars().rev().collect(),
            ),
        };
        json!({"question": if asked { question } else { terse }, "answer": answer, "data_source": task}).to_string()
    };
    is_built_in(name)
        .then(|| name.split('+').flat_map(|task| (0..ROWS).map(move |index| row(task.trim(), index))).collect())
}
