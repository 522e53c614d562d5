//! A model's chat template, which must write exactly what it writes under transformers.

mod habits;
mod python;

use std::ops::Range;

use anyhow::{Context, Result};
use habits::Habits;
pub(crate) use habits::REASONING_FIELDS;
use minijinja::{Environment, ErrorKind};
use regex::{Captures, Regex};
use serde_json::{Map, Value, json};

use crate::ModelFolder;

/// Values for a template besides the messages, such as `tools` or `enable_thinking`.
pub type Variables = Map<String, Value>;

const DEFAULT: &str = "default";
/// Some models keep a second template, for conversations that have tools.
const TOOL_USE: &str = "tool_use";
/// Starts each mark that stands in a text only while it is rendered. Unicode keeps U+FDD0 to U+FDEF out of all text.
pub(crate) const RESERVED: &str = "\u{fdd0}";
/// Stands around each `{% generation %}` block until the text is whole.
const MARK: &str = "\u{fdd0}generation";
/// Stands within the text of a token that must stay text, until that is tokenized.
pub(crate) const BREAK: char = '\u{fdd1}';

pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    habits: Habits,
}

pub(crate) struct Rendered {
    pub text: String,
    /// The bytes that the template itself marks as the assistant's, if it marks any.
    pub marked: Vec<Range<usize>>,
}

impl ChatTemplate {
    /// `special` has `bos_token` and its like.
    pub fn load(files: &impl ModelFolder, special: &Variables) -> Result<Option<Self>> {
        let Some(default) = source(files, DEFAULT)? else { return Ok(None) };
        let mut environment = environment();
        python::imitate(&mut environment);
        let generation = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")?;
        let as_filter = |found: &Captures| {
            format!("{}{}{}", &found[1], if found.get(2).is_some() { "endfilter" } else { "filter marked" }, &found[3])
        };
        let with_tools = source(files, TOOL_USE)?.unwrap_or(default.clone());
        for (name, source) in [(DEFAULT, &default), (TOOL_USE, &with_tools)] {
            let source = generation.replace_all(source, as_filter).into_owned();
            environment.add_template_owned(name, source).context("the chat template")?;
        }
        let plain = Self { environment, habits: Habits::default() };
        let written =
            |turn| plain.render_as_given(vec![json!({"role": "user", "content": "?"}), turn], special.clone(), false);
        let habits = Habits::of(|turn| written(turn).map(|rendered| rendered.text).ok());
        Ok(Some(Self { habits, ..plain }))
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.environment.templates().any(|(_, template)| template.source().contains(text))
    }

    /// With `generation_prompt`, the text ends by opening a turn of the assistant's.
    pub fn render(&self, mut messages: Vec<Value>, variables: Variables, generation_prompt: bool) -> Result<Rendered> {
        messages.iter_mut().for_each(|message| self.habits.adapt(message));
        self.render_as_given(messages, variables, generation_prompt)
    }

    fn render_as_given(
        &self,
        messages: Vec<Value>,
        mut variables: Variables,
        generation_prompt: bool,
    ) -> Result<Rendered> {
        variables.insert("messages".into(), messages.into());
        variables.insert("add_generation_prompt".into(), generation_prompt.into());
        for name in ["tools", "documents"] {
            variables.entry(name).or_insert(Value::Null);
        }
        let template = self.environment.get_template(if variables["tools"].is_null() { DEFAULT } else { TOOL_USE })?;
        let written = template.render(variables).context("the chat template refused these messages")?;
        let mut rendered = Rendered { text: String::new(), marked: Vec::new() };
        for (index, part) in written.split(MARK).enumerate() {
            let start = rendered.text.len();
            rendered.text += part;
            rendered.marked.extend((index % 2 == 1).then_some(start..rendered.text.len()));
        }
        Ok(rendered)
    }
}

/// The template of this name, from any of the places where transformers saves one.
fn source(files: &impl ModelFolder, name: &str) -> Result<Option<String>> {
    if files.file("chat_template.jinja").is_some() {
        let own = format!("additional_chat_templates/{name}.jinja");
        let file = files.file(if name == DEFAULT { "chat_template.jinja" } else { &own });
        return Ok(file.map(std::str::from_utf8).transpose()?.map(str::to_owned));
    }
    let stored = match files.json("tokenizer_config.json")?.get("chat_template") {
        Some(stored) => stored.clone(),
        None => files.json("chat_template.json")?["chat_template"].take(),
    };
    let source = match &stored {
        Value::Array(all) => all.iter().find(|one| one["name"] == name).and_then(|one| one["template"].as_str()),
        single => single.as_str().filter(|_| name == DEFAULT),
    };
    Ok(source.map(str::to_owned))
}

/// The options and the functions that transformers gives Jinja.
fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("marked", |text: String| format!("{MARK}{text}{MARK}"));
    environment.add_function("raise_exception", |message: String| -> Result<(), _> {
        Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    // A prompt must not change at midnight, or no resume could. This is the date that Llama 3 falls back on.
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, jiff::civil::date(2024, 7, 26).at(0, 0, 0, 0))
            .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string()))
    });
    environment
}
