//! How the first release read rows. A run that it began goes on so, under `legacy.inputs`, since its checkpoints hold a
//! fingerprint of the ids that it found.

use std::sync::LazyLock;

use anyhow::Result;
use regex::Regex;
use serde_json::Value;
use stagger_common::TrajectoryGroup;
use stagger_common::sheet::with_point;
use stagger_proto::wire::{Lesson, lesson::Part};

use crate::{Prompt, Tokenizer};

/// The files that it looked for on the Hub.
pub(crate) const EXTENSIONS: [&str; 6] = [".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv"];

/// A row in the form that fingerprints are taken of: each trained span after all that precedes it, or each ranked text.
pub fn lesson_of(groups: &[TrajectoryGroup]) -> Lesson {
    let mut parts = Vec::new();
    for group in groups {
        for (trajectory, whole) in group.samples.iter().zip(group.whole_texts()) {
            for span in trajectory.trained_spans() {
                let prompt = whole[..group.prompt.len() + span.start].to_vec();
                parts.push(Part { prompt, completion: trajectory.tokens[span].to_vec() });
            }
            if trajectory.trained_len() == 0 {
                parts.push(Part { prompt: whole, completion: Vec::new() });
            }
        }
    }
    Lesson { parts }
}

/// Each turn's raw `content`, tokenized alone, after the prompt that precedes it.
pub(crate) fn imitate_turns(tokenizer: &Tokenizer, messages: &[Value], first: usize) -> Result<Vec<TrajectoryGroup>> {
    let imitate = |index: usize| {
        let content = messages[index]["content"].as_str().unwrap_or_default();
        let prompt = tokenizer.encode(&Prompt::Chat(messages[..index].to_vec()))?;
        Ok(crate::data::completion_of(prompt, tokenizer.encode_answer(content)?))
    };
    (first..messages.len()).filter(|index| messages[*index]["role"] == "assistant").map(imitate).collect()
}

/// An answer with a decimal comma, in a file with semicolons.
pub(crate) fn european_number(cell: &str) -> Option<Result<String>> {
    const DECIMAL: &str = r"^[-+]?(?:[0-9]*|[0-9]{1,3}(?:\.[0-9]{3})+),[0-9]+(?:[eE][-+]?[0-9]+| ?%)?$";
    static PATTERN: LazyLock<Regex> = LazyLock::new(|| Regex::new(DECIMAL).expect("a valid pattern"));
    PATTERN.is_match(cell.trim()).then(|| with_point(&cell.trim().replace('.', ""), cell.contains('.')))
}
