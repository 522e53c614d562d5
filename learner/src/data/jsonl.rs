//! Reads prompts and answers from JSON Lines.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use serde_json::value::RawValue;
use stagger_common::files::read_text;
use stagger_model::Prompt;

use super::{Answers, Raw};

/// The first of these that a row has is used, in any letter case.
const PROMPT_COLUMNS: [&str; 4] = ["prompt", "messages", "question", "problem"];

pub(super) fn read(path: &Path, answers: Answers) -> Result<Vec<Raw>> {
    ensure!(path.exists(), "there is no file {}; give `addition`, or a JSONL file of prompts", path.display());
    let text = read_text(path)?;
    let lines = (1..).zip(text.lines()).filter(|(_, text)| !text.trim().is_empty());
    lines
        .map(|(line, text)| row(line, text, answers).with_context(|| format!("{}, line {line}", path.display())))
        .collect()
}

fn row(line: usize, text: &str, answers: Answers) -> Result<Raw> {
    let columns: BTreeMap<String, &RawValue> = serde_json::from_str(text).map_err(|error| {
        let cause = error.to_string().replace(" at line 1 column", " at column");
        anyhow!("{cause}; each line must be one JSON object")
    })?;
    let find = |names: &[&'static str]| {
        names.iter().find_map(|name| {
            let loosely =
                || columns.iter().find(|(key, _)| key.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value);
            Some((*name, columns.get(*name).or_else(loosely)?.get())).filter(|(_, json)| *json != "null")
        })
    };
    let Some((name, prompt)) = find(&PROMPT_COLUMNS) else {
        bail!("the row has no prompt among {:?}; name its column one of {PROMPT_COLUMNS:?}", columns.keys());
    };
    let mut answer =
        match find(if answers == Answers::Imitated { &["completion", "answer"] } else { &["answer", "completion"] }) {
            None => None,
            Some((_, json)) if json.starts_with('"') => Some(serde_json::from_str(json)?),
            Some((name, json)) if json.starts_with(['[', '{']) => bail!("`{name}` must be text or a number"),
            // A number keeps the digits that it was written with.
            Some((_, json)) => Some(json.to_owned()),
        };
    let prompt = match serde_json::from_str(prompt)? {
        Value::String(text) if text.trim().is_empty() => bail!("`{name}` is empty"),
        Value::String(text) => Prompt::Text(text),
        Value::Array(mut messages) if !messages.is_empty() => {
            let is_message = |message: &Value| message["role"].is_string() && message["content"].is_string();
            ensure!(
                messages.iter().all(is_message),
                "each message in `{name}` needs a `role` and a `content`, both text"
            );
            // A whole conversation ends with its answer, which the model must not be shown.
            if let Some(reply) = messages.pop_if(|message| message["role"] == "assistant") {
                ensure!(
                    name == "messages" && !messages.is_empty(),
                    "`{name}` ends with the assistant; end it with the user"
                );
                answer =
                    answer.filter(|_| answers != Answers::Imitated).or(reply["content"].as_str().map(str::to_owned));
            }
            Prompt::Chat(messages)
        }
        _ => bail!("`{name}` must be text, or a list of messages"),
    };
    Ok(Raw { line, prompt, is_question: name != "prompt", answer })
}
