//! Text to token ids and back, with the model's own chat template and stop ids.

use anyhow::{Context, Result, anyhow, ensure};
use minijinja::{Environment, ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::ModelFiles;

const TEMPLATE: &str = "chat";

/// What a model is asked to continue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Prompt {
    /// Given as it is.
    Text(String),
    /// Objects with a `role` and a `content`, for the chat template.
    Chat(Vec<Value>),
}

impl Prompt {
    /// The whole text or conversation, once `answer` has followed.
    pub fn answered(&self, answer: &str) -> Self {
        match self {
            Self::Text(text) => Self::Text(format!("{text}{answer}")),
            Self::Chat(messages) => {
                Self::Chat([messages, &[json!({"role": "assistant", "content": answer})][..]].concat())
            }
        }
    }
}

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<Environment<'static>>,
    /// `bos_token` and its like, and any other variables for the template.
    special: Map<String, Value>,
    stop_ids: Vec<u32>,
    pad_id: Option<u32>,
}

impl Tokenizer {
    pub fn new(files: &ModelFiles) -> Result<Self> {
        let mut inner = tokenizers::Tokenizer::from_bytes(files.required("tokenizer.json")?)
            .map_err(|error| anyhow!("tokenizer.json: {error}"))?;
        // A saved tokenizer may remember the padding and truncation of its last use.
        inner.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;

        let config = files.json("tokenizer_config.json")?;
        let mut special = Map::new();
        for stored in [&files.json("special_tokens_map.json")?, &config] {
            for (name, token) in stored.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token")) {
                if let Some(text) = token.as_str().or(token["content"].as_str()) {
                    special.insert(name.clone(), text.into());
                }
            }
        }

        let eos = special.get("eos_token").and_then(|token| inner.token_to_id(token.as_str()?));
        let mut stop_ids: Vec<u32> = eos.into_iter().collect();
        for name in ["generation_config.json", "config.json"] {
            let ids = &files.json(name)?["eos_token_id"];
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            stop_ids.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }

        let stored =
            config.get("chat_template").cloned().unwrap_or(files.json("chat_template.json")?["chat_template"].take());
        let template = match (files.get("chat_template.jinja"), &stored) {
            (Some(file), _) => Some(std::str::from_utf8(file)?),
            (None, Value::Array(named)) => {
                named.iter().find(|t| t["name"] == "default").and_then(|t| t["template"].as_str())
            }
            (None, single) => single.as_str(),
        };
        let template = template.map(compile).transpose().context("the chat template")?;
        let pad_id = files.json("config.json")?["pad_token_id"].as_u64().map(|id| id as u32);
        Ok(Self { inner, template, special, stop_ids, pad_id })
    }

    /// Gives the chat template more variables, as a JSON object.
    pub fn with_variables(mut self, json: &str) -> Result<Self> {
        self.special.extend(serde_json::from_str::<Map<_, _>>(json)?);
        Ok(self)
    }

    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// Every id that ends a completion. The first is the tokenizer's own.
    pub fn stop_ids(&self) -> &[u32] {
        &self.stop_ids
    }

    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let ids = match prompt {
            // The template writes the special tokens itself.
            Prompt::Chat(messages) => self.ids(&self.render(messages, true)?, false)?,
            Prompt::Text(text) => {
                let bos = self.special.get("bos_token").and_then(Value::as_str);
                self.ids(text, !bos.is_some_and(|bos| text.starts_with(bos)))?
            }
        };
        ensure!(!ids.is_empty(), "the prompt is empty");
        Ok(ids)
    }

    /// A finished text or conversation as a scorer reads it: text ends with the stop token, as in TRL, and padding
    /// at the end is left out, as transformers leaves it out.
    pub fn encode_finished(&self, whole: &Prompt) -> Result<Vec<u32>> {
        let mut ids = match whole {
            Prompt::Chat(messages) => self.ids(&self.render(messages, false)?, false)?,
            Prompt::Text(_) => [self.encode(whole)?, self.encode_answer("")?].concat(),
        };
        ids.truncate(1 + ids.iter().rposition(|id| Some(*id) != self.pad_id).context("the text is empty")?);
        Ok(ids)
    }

    /// An answer as the model should write it, with the stop token.
    pub fn encode_answer(&self, text: &str) -> Result<Vec<u32>> {
        let stop = self.stop_ids.first().context("the model names no stop token; set `eos_token_id` in its config")?;
        Ok(self.ids(text, false)?.into_iter().chain([*stop]).collect())
    }

    /// The text of a completion, without its stop token. Ids that the tokenizer lacks give no text.
    pub fn decode(&self, ids: &[u32]) -> String {
        let stopped = ids.last().is_some_and(|id| self.stop_ids.contains(id));
        self.inner.decode(&ids[..ids.len() - usize::from(stopped)], true).unwrap_or_default()
    }

    /// The text with its special tokens, as the model sees it.
    pub fn show(&self, ids: &[u32]) -> String {
        self.inner.decode(ids, false).unwrap_or_default()
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(text, add_special_tokens).map_err(|_| {
            let unknown = text.chars().find(|c| self.inner.encode_fast(c.to_string(), false).is_err());
            anyhow!("the model has no token for {:?}; choose another with `--model`", unknown.unwrap_or_default())
        })?;
        Ok(encoding.get_ids().to_vec())
    }

    fn render(&self, messages: &[Value], to_continue: bool) -> Result<String> {
        let environment = self.template.as_ref();
        let environment =
            environment.context("the model has no chat template; give text prompts, or use a chat model")?;
        let mut variables = self.special.clone();
        variables.extend([("messages".into(), messages.into()), ("add_generation_prompt".into(), to_continue.into())]);
        for name in ["tools", "documents"] {
            variables.entry(name).or_insert(Value::Null);
        }
        environment.get_template(TEMPLATE)?.render(variables).context("the chat template refused these messages")
    }
}

/// Sets Jinja up as transformers does.
fn compile(template: &str) -> Result<Environment<'static>> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| -> Result<(), _> {
        Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    // A prompt must not change at midnight, or no resume could. This is the date that Llama 3 falls back on.
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, jiff::civil::date(2024, 7, 26).at(0, 0, 0, 0))
            .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string()))
    });
    // Transformers' own `generation` block only marks text, and renders it unchanged.
    let template = regex::Regex::new(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")?.replace_all(template, "${1}with$2");
    environment.add_template_owned(TEMPLATE, template.into_owned())?;
    Ok(environment)
}
