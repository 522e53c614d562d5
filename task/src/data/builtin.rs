//! The built-in tasks, each in its tiny model's alphabet. Join their names with `+` for a mix.

use serde_json::json;
use stagger_common::config::{ADDITION, CALCULATOR, REPEATED_ADDITION};
use stagger_common::random::Seed;

pub(super) const ROWS: usize = 10_000;
/// Of each task's rows. The built-in model was never trained on these.
pub(super) const HELD_OUT: usize = 500;

pub(super) fn rows(tasks: &[&str], asked: bool) -> Vec<String> {
    let row = |task: &str, index: usize| {
        let (a, b) = (index as i64 / 100, index as i64 % 100);
        let (terse, question, answer) = match task {
            ADDITION => (format!("{a}+{b}="), format!("What is {a}+{b}?"), (a + b).to_string()),
            "subtraction" => (format!("{a}-{b}="), format!("What is {a}-{b}?"), (a - b).to_string()),
            CALCULATOR => {
                // Each result has six digits, and no two rows share both `b` and `c`.
                let a = 320 + Seed::new(0).bits(index as u64) as usize % 680;
                let (b, c) = (320 + index % 680, 10 + index / 680 * 6);
                let sum = format!("{a}*{b}+{c}");
                (format!("{sum}="), format!("What is {sum}?"), (a * b + c).to_string())
            }
            REPEATED_ADDITION => {
                // The working has a line for each of `b`, from 12 to 99, most of them small. No two rows are the same.
                let b = 1_000_000 / (10_000 + (ROWS - index) * 73_333 / ROWS);
                let (a, c) = (2 + index % 8, index / 8 * 38 % 111);
                let question =
                    format!("What is {a}*{b}+{c}? Add {a} to the total {b} times, and write down each step.");
                (format!("{a}*{b}+{c:03}="), question, (a * b + c).to_string())
            }
            _ => (
                format!("~{index:04}="),
                format!("Write {index:04} backwards."),
                format!("{index:04}").chars().rev().collect(),
            ),
        };
        json!({"question": if asked { question } else { terse }, "answer": answer, "data_source": task}).to_string()
    };
    tasks.iter().flat_map(|task| (0..ROWS).map(move |index| row(task, index))).collect()
}
