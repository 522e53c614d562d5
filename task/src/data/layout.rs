//! Finds the prompt, the answer or the ranking in a row, in the layouts that TRL and verl use.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use stagger_common::config::Prompts;

use super::formats::INFINITY;
use super::media::holds_media;
use super::messages::{checked_message, from_text, schemas};
use crate::{Prompt, Variables};

const MAX_ROW_BYTES: usize = 16 << 20;
/// The first of these that a row has is used, in any letter case.
pub(super) const PROMPTS: [&str; 4] = ["prompt", "messages", "question", "problem"];
const ANSWERS: [&str; 4] = ["reward_model.ground_truth", "answer", "ground_truth", "solution"];

/// Whether a cell could be in a header.
pub(super) fn is_known(column: &str, settings: &Prompts) -> bool {
    let own = ["text", "chosen", "completion", &settings.column];
    !column.is_empty() && PROMPTS.iter().chain(&own).any(|name| name.eq_ignore_ascii_case(column))
}

pub(super) fn is_answer(column: &str, settings: &Prompts) -> bool {
    ANSWERS.iter().chain([&&*settings.answer_column]).any(|name| name.eq_ignore_ascii_case(column))
}

/// One row's columns, each as it was written.
pub struct Columns<'a> {
    pub written: &'a str,
    values: BTreeMap<String, &'a RawValue>,
    settings: &'a Prompts,
}

/// What a row asks.
pub struct Asked {
    pub prompt: Prompt,
    /// It is meant to be answered, and not continued.
    pub is_question: bool,
    /// The assistant's last turn in a whole conversation, which the model must not be shown.
    pub reply: Option<Value>,
}

impl<'a> Columns<'a> {
    pub fn new(row: &'a str, settings: &'a Prompts) -> Result<Self> {
        ensure!(row.len() <= MAX_ROW_BYTES, "the row has {} bytes, and the limit is {MAX_ROW_BYTES}", row.len());
        let values: BTreeMap<String, &RawValue> = serde_json::from_str(row).map_err(|error| {
            anyhow!(
                "{}; each row must be one JSON object",
                error.to_string().replace(" at line 1 column", " at column")
            )
        })?;
        for (name, value) in values.iter().filter(|(_, value)| value.get().starts_with(['[', '{'])) {
            let too_deep =
                serde_json::from_str::<Value>(value.get()).is_err_and(|e| e.to_string().contains("recursion"));
            ensure!(!too_deep, "`{name}` is nested deeper than the limit of 127 levels");
        }
        Ok(Self { written: row, values, settings })
    }

    /// The JSON of a column, or of a field within one.
    fn get(&self, path: &str) -> Option<&'a str> {
        fn find<'a>(values: &BTreeMap<String, &'a RawValue>, path: &str) -> Option<&'a str> {
            let loosely =
                || values.iter().find(|(key, _)| key.trim().eq_ignore_ascii_case(path)).map(|(_, value)| value);
            let within = || {
                let (column, field) = path.split_once('.')?;
                find(&serde_json::from_str(find(values, column)?).ok()?, field)
            };
            values.get(path).or_else(loosely).map(|value| value.get()).or_else(within)
        }
        find(&self.values, path).filter(|json| *json != "null")
    }

    /// The column that a setting names, which must be there, or else the first of the usual ones.
    fn first(&self, chosen: &'a str, usual: &[&'a str]) -> Result<Option<(&'a str, &'a str)>> {
        if chosen.is_empty() {
            return Ok(usual.iter().find_map(|name| Some((*name, self.get(name)?))));
        }
        let json =
            self.get(chosen).with_context(|| format!("the row has no `{chosen}` among {:?}", self.values.keys()))?;
        Ok(Some((chosen, json)))
    }

    /// Anything but text keeps the characters that it was written with.
    pub fn text(&self, column: &str) -> Result<Option<String>> {
        let text = |json: &str| match json {
            _ if json.starts_with('"') => serde_json::from_str(json),
            _ if json.trim_start_matches('-') == INFINITY => Ok(json.replace(INFINITY, "Infinity")),
            _ => Ok(json.to_owned()),
        };
        self.get(column).map(text).transpose().with_context(|| format!("`{column}`"))
    }

    /// A column that holds text or messages.
    pub fn turns(&self, column: &str) -> Result<Option<Prompt>> {
        self.get(column).map(|json| self.turns_of(column, json)).transpose()
    }

    /// A table may keep messages as JSON text. A completion that looks so may be what a model wrote, and stays text.
    fn turns_of(&self, name: &str, json: &str) -> Result<Prompt> {
        let found = turns(name, json)?;
        let Prompt::Text(text) = &found else { return Ok(found) };
        if ["completion", "response"].contains(&name) || !text.starts_with('[') {
            return Ok(found);
        }
        ensure!(
            !text.starts_with("[{'role': '") && !text.starts_with("[{'content': "),
            "`{name}` holds messages as Python prints them; save them with `json.dumps`, or as JSONL or Parquet"
        );
        let is_messages = serde_json::from_str::<Value>(text).is_ok_and(|list| list[0]["role"].is_string());
        if is_messages { turns(name, text) } else { Ok(found) }
    }

    pub fn prompt(&self) -> Result<Option<Asked>> {
        self.prompt_among(&PROMPTS)
    }

    /// Some supervised sets repeat the first turn of `messages` as a `prompt`, which has no answer of its own.
    pub fn prompt_to_imitate(&self) -> Result<Option<Asked>> {
        let is_whole = self.get("messages").is_some() && self.completion()?.is_none();
        self.prompt_among(if is_whole { &["messages"] } else { &PROMPTS })
    }

    fn prompt_among(&self, usual: &[&'a str]) -> Result<Option<Asked>> {
        let Some((name, json)) = self.first(&self.settings.column, usual)? else { return Ok(None) };
        let (mut prompt, mut reply) = (self.turns_of(name, json)?, None);
        match &mut prompt {
            Prompt::Text(text) => ensure!(!text.trim().is_empty(), "`{name}` is empty"),
            Prompt::Chat(messages) => {
                if let Some(last) = messages.pop_if(|message| message["role"] == "assistant") {
                    ensure!(
                        name != "prompt" && !messages.is_empty(),
                        "`{name}` ends with the assistant; end it with the user"
                    );
                    reply = Some(last);
                }
            }
        }
        Ok(Some(Asked { prompt, is_question: name != "prompt", reply }))
    }

    /// What the row gives the template of `prompt`.
    pub fn variables(&self, prompt: &Prompt) -> Result<Variables> {
        if let Prompt::Chat(_) = prompt { template_variables(&self.values) } else { Ok(Variables::new()) }
    }

    /// The name of a column of pictures, sounds or videos.
    pub fn media(&self) -> Option<&str> {
        self.values.iter().find(|(name, json)| holds_media(name, json.get())).map(|(name, _)| name.as_str())
    }

    pub fn no_prompt(&self) -> anyhow::Error {
        anyhow!(
            "the row has no prompt among {:?}; call it one of {PROMPTS:?}, or set `prompts.column`",
            self.values.keys()
        )
    }

    /// What a completion is scored against.
    pub fn answer(&self) -> Result<Option<String>> {
        self.first(&self.settings.answer_column, &ANSWERS)?.map_or(Ok(None), |(name, _)| self.text(name))
    }

    pub fn answer_json(&self) -> Result<&'a str> {
        Ok(self.first(&self.settings.answer_column, &ANSWERS)?.map_or("null", |(_, json)| json))
    }

    /// For answers that come with no prompt: whether the row seems to have one under another name.
    pub fn hides_prompt(&self, answers: &[Prompt]) -> bool {
        let holds = |answer: &Prompt, prompt: &str| match answer {
            Prompt::Text(text) => text.contains(prompt),
            Prompt::Chat(turns) => turns.iter().any(|turn| content(turn).contains(prompt)),
        };
        let mut likely =
            ["instruction", "input", "query", "context"].into_iter().filter_map(|name| self.text(name).ok()?);
        matches!(&answers[0], Prompt::Chat(turns) if turns[0]["role"] == "assistant" && turns.iter().all(|turn| turn["role"] != "user"))
            || likely.any(|prompt| !answers.iter().all(|answer| holds(answer, prompt.trim())))
    }

    /// What a model should learn to write. A written-out completion wins over a bare final answer.
    pub fn completion(&self) -> Result<Option<Prompt>> {
        let found = self.first(&self.settings.answer_column, &["completion", "response", "solution", "answer"])?;
        found.map(|(name, json)| turns(name, json)).transpose()
    }

    /// What is to be scored. An empty cell is an empty completion.
    pub fn stored_completion(&self) -> Result<Prompt> {
        let present = self.values.keys().any(|name| name.trim().eq_ignore_ascii_case("completion"));
        let found =
            self.turns("completion")?.or(self.turns("response")?).or(present.then(|| Prompt::Text(String::new())));
        found.with_context(|| format!("the row has no `completion` among {:?}", self.values.keys()))
    }

    /// Each answer from the best down.
    pub fn ranking(&self) -> Result<Vec<Prompt>> {
        if let Some(json) = self.get("ranking") {
            let answers: Vec<&RawValue> = serde_json::from_str(json).context("`ranking` must be a list, best first")?;
            ensure!(answers.len() >= 2, "`ranking` needs at least 2 answers");
            return answers.iter().map(|answer| turns("ranking", answer.get())).collect();
        }
        let missing = |name| {
            format!(
                "the row has no `{name}` among {:?}; give `chosen` and `rejected`, or a `ranking`",
                self.values.keys()
            )
        };
        ["chosen", "rejected"].into_iter().map(|name| self.turns(name)?.with_context(|| missing(name))).collect()
    }
}

pub(super) fn content(message: &Value) -> String {
    message["content"].as_str().unwrap_or_default().to_owned()
}

pub(super) fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn turns(name: &str, json: &str) -> Result<Prompt> {
    Ok(match serde_json::from_str(json).with_context(|| format!("`{name}`"))? {
        Value::String(text) => Prompt::Text(text),
        Value::Number(_) => Prompt::Text(json.into()),
        Value::Array(messages) if !messages.is_empty() => {
            let checked =
                |(index, message)| checked_message(message).with_context(|| format!("message {index} in `{name}`"));
            Prompt::Chat((1..).zip(messages).map(checked).collect::<Result<_>>()?)
        }
        _ => bail!("`{name}` must be text, or a list of messages"),
    })
}

/// What a row gives the chat template, as in TRL: its `tools`, and the fields of its `chat_template_kwargs`.
pub(crate) fn template_variables(columns: &BTreeMap<String, &RawValue>) -> Result<Variables> {
    let column = |name: &str| -> Result<Value> {
        let found = columns.iter().find(|(key, _)| key.trim().eq_ignore_ascii_case(name));
        Ok(from_text(&found.map(|(_, json)| serde_json::from_str(json.get())).transpose()?.unwrap_or_default()))
    };
    let mut variables = Variables::new();
    let tools = schemas(&column("tools")?, &column("functions")?)?;
    // Given an empty list, Llama 3's template would still introduce the tools.
    if !tools.is_empty() {
        variables.insert("tools".into(), tools.into());
    }
    match column("chat_template_kwargs")? {
        Value::Null => {}
        Value::Object(fields) => variables.extend(fields.into_iter().filter(|(_, value)| !value.is_null())),
        _ => bail!("`chat_template_kwargs` must be an object, such as {{\"enable_thinking\": false}}"),
    }
    Ok(variables)
}

/// The whole of a prompt and an answer, with the prompt in it once, whether or not the answer repeats it.
pub(super) fn joined(prompt: &Prompt, answer: &Prompt) -> Prompt {
    let (before, turns) = match (prompt, answer) {
        (_, Prompt::Text(text)) => return prompt.answered(text),
        (Prompt::Text(text), Prompt::Chat(turns)) => (&[message("user", text)][..], turns),
        (Prompt::Chat(before), Prompt::Chat(turns)) => (&before[..], turns),
    };
    let last = before.last().map(content).unwrap_or_default();
    let repeats = |turn: &Value| turn["role"] != "assistant" && content(turn).trim() == last.trim();
    match turns.iter().rposition(repeats).filter(|_| turns[0]["role"] != "assistant") {
        Some(at) if at + 1 >= before.len() => answer.clone(),
        at => Prompt::Chat([before, &turns[at.map_or(0, |at| at + 1)..]].concat()),
    }
}
