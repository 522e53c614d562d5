//! Text to token ids and back, with the model's own chat template and stop ids.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use stagger_common::Trajectory;
use stagger_common::config::TemplateVariables;
use tokenizers::AddedToken;

use crate::template::{ChatTemplate, Rendered};
use crate::{ModelFolder, Variables};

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

/// Tokenizing takes about a hundred times a text's size in memory, so the start of a longer one is tried first.
const LONG_BYTES: usize = 1 << 18;

/// A text has more than this many tokens, which is all that the model holds.
#[derive(Debug, thiserror::Error)]
#[error("the text has over {0} tokens, which is all that the model holds")]
pub struct TooLong(pub usize);

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<ChatTemplate>,
    /// `bos_token` and its like, and any other variables for the template.
    special: Variables,
    stop_ids: Vec<u32>,
    pad_id: Option<u32>,
    context: usize,
}

/// No less than the model holds. A family's default and a RoPE scaling are worked out only with its architecture.
fn most_context(model: &Value) -> usize {
    let stretch = ["rope_scaling", "rope_parameters"].iter().find_map(|key| model[key]["factor"].as_f64());
    (model["max_position_embeddings"].as_f64().unwrap_or(262_144.0) * stretch.unwrap_or(1.0).max(1.0)) as usize
}

impl Tokenizer {
    pub fn new(files: &impl ModelFolder) -> Result<Self> {
        let mut inner = tokenizers::Tokenizer::from_bytes(files.required("tokenizer.json")?)
            .map_err(|error| anyhow!("tokenizer.json: {error}"))?;
        // A saved tokenizer may remember the padding and truncation of its last use.
        inner.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;

        let config = files.json("tokenizer_config.json")?;
        add_listed_tokens(&mut inner, &config)?;
        let mut special = Variables::new();
        for stored in [&files.json("special_tokens_map.json")?, &config] {
            for (name, token) in stored.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token")) {
                if let Some(text) = token.as_str().or(token["content"].as_str()) {
                    special.insert(name.clone(), text.into());
                }
            }
        }

        let eos = special.get("eos_token").and_then(|token| inner.token_to_id(token.as_str()?));
        let mut stop_ids: Vec<u32> = eos.into_iter().collect();
        let mut model = files.json("config.json")?;
        // A checkpoint with several towers keeps some keys with its text model.
        for (key, value) in model["text_config"].clone().as_object().into_iter().flatten() {
            if model[key].is_null() {
                model[key] = value.clone();
            }
        }
        for config in [&files.json("generation_config.json")?, &model] {
            let ids = &config["eos_token_id"];
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            stop_ids.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }

        Ok(Self {
            template: ChatTemplate::load(files)?,
            pad_id: model["pad_token_id"].as_u64().map(|id| id as u32),
            context: most_context(&model),
            inner,
            special,
            stop_ids,
        })
    }

    /// Gives the chat template more variables.
    pub fn with_variables(mut self, TemplateVariables(more): &TemplateVariables) -> Self {
        self.special.extend(more.clone());
        self
    }

    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    pub(crate) fn reads_tools(&self) -> bool {
        self.template.as_ref().is_some_and(ChatTemplate::reads_tools)
    }

    /// Every id that ends a completion. The first is the tokenizer's own.
    pub fn stop_ids(&self) -> &[u32] {
        &self.stop_ids
    }

    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        self.encode_with(prompt, &Variables::new())
    }

    /// With one row's own variables for the template.
    pub fn encode_with(&self, prompt: &Prompt, variables: &Variables) -> Result<Vec<u32>> {
        let ids = match prompt {
            // The template writes the special tokens itself.
            Prompt::Chat(messages) => self.ids(&self.render(messages, variables, true)?.text, false)?,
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
    pub fn encode_finished(&self, whole: &Prompt, variables: &Variables) -> Result<Vec<u32>> {
        let mut ids = match whole {
            Prompt::Chat(messages) => self.ids(&self.render(messages, variables, false)?.text, false)?,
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

    /// As [`Self::encode_answer`], for an answer that goes on from `prompt`. Tokenized alone, it would get the space that
    /// a SentencePiece model puts before every text.
    pub(crate) fn encode_answer_after(&self, prompt: &str, answer: &str) -> Result<Vec<u32>> {
        // Where a token would span the prompt's end, the model will still be given the prompt's own ids.
        Ok([self.encode_after(prompt, answer)?, self.encode_answer("")?].concat())
    }

    /// The ids of a rendered text and, for each range of its bytes, the range of tokens that touch it.
    pub(crate) fn encode_spans(
        &self,
        text: &str,
        spans: impl Iterator<Item = Range<usize>>,
    ) -> Result<(Vec<u32>, Vec<Range<usize>>)> {
        self.refuse_huge(text)?;
        let encoding = self.inner.encode(text, false).map_err(|_| self.no_token_in(text))?;
        let offsets = encoding.get_offsets();
        let tokens = |span: Range<usize>| {
            offsets.partition_point(|(_, end)| *end <= span.start)
                ..offsets.partition_point(|(start, _)| *start < span.end)
        };
        Ok((encoding.get_ids().to_vec(), spans.map(tokens).collect()))
    }

    /// The bytes of each stop token in `text`, in order.
    pub(crate) fn stop_tokens_in(&self, text: &str) -> Vec<Range<usize>> {
        let mut found = Vec::new();
        for stop in self.stop_ids.iter().filter_map(|id| self.inner.id_to_token(*id)) {
            found.extend(text.match_indices(&stop).map(|(start, _)| start..start + stop.len()));
        }
        found.sort_unstable_by_key(|bytes| bytes.end);
        found.dedup_by_key(|bytes| bytes.end);
        found
    }

    /// The ids of a text that a template wrote, with its special tokens.
    pub fn encode_rendered(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, false)
    }

    /// The ids that `text` has in the middle of a longer one, where it follows `before`.
    pub(crate) fn encode_after(&self, before: &str, text: &str) -> Result<Vec<u32>> {
        for before in [before, "\n"] {
            if let (Ok(start), Ok(whole)) = (self.ids(before, false), self.ids(&format!("{before}{text}"), false))
                && let Some(rest) = whole.strip_prefix(&start[..])
            {
                return Ok(rest.to_vec());
            }
        }
        self.ids(text, false)
    }

    pub(crate) fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.inner.id_to_token(id).is_some_and(|token| self.inner.get_added_vocabulary().is_special_token(&token))
    }

    /// Takes ids one at a time, and gives the text that each completes. A character may take several.
    pub fn piecewise(&self) -> impl FnMut(u32) -> String + Send + '_ {
        let mut stream = self.inner.decode_stream(false);
        move |id| stream.step(id).ok().flatten().unwrap_or_default()
    }

    /// What rewards take for a sample's answer: its text or, in an episode, that of the model's last turn.
    pub fn answer_of(&self, sample: &Trajectory) -> String {
        sample.episode.as_ref().map_or_else(|| self.decode(&sample.tokens), |episode| episode.answer.clone())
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
        self.refuse_huge(text)?;
        let encoding = self.inner.encode_fast(text, add_special_tokens).map_err(|_| self.no_token_in(text))?;
        Ok(encoding.get_ids().to_vec())
    }

    fn refuse_huge(&self, text: &str) -> Result<()> {
        let lengths = std::iter::successors(Some(LONG_BYTES), |len| Some(2 * len)).take_while(|len| *len < text.len());
        for start in lengths.map(|len| &text[..text.floor_char_boundary(len)]) {
            let count = self.inner.encode_fast(start, false).map_err(|_| self.no_token_in(start))?.len();
            // The cut may split a few tokens that the whole text would have joined.
            ensure!(count <= self.context + 256, TooLong(self.context));
        }
        Ok(())
    }

    fn no_token_in(&self, text: &str) -> anyhow::Error {
        let unknown = text.chars().find(|c| self.inner.encode_fast(c.to_string(), false).is_err());
        anyhow!("the model has no token for {:?}; choose another with `--model`", unknown.unwrap_or_default())
    }

    pub(crate) fn render(&self, messages: &[Value], of_row: &Variables, generation_prompt: bool) -> Result<Rendered> {
        let template = self.template.as_ref();
        let template = template.context("the model has no chat template; give text prompts, or use a chat model")?;
        let (mut messages, mut variables) = (messages.to_vec(), self.special.clone());
        variables.extend(of_row.clone());
        // In a table every message has every field, and templates ask whether a message has `tool_calls`.
        for message in messages.iter_mut().filter_map(Value::as_object_mut) {
            message.retain(|name, value| name == "content" || !value.is_null());
        }
        template.render(messages, variables, generation_prompt)
    }
}

/// As in transformers, the tokens that only `tokenizer_config.json` lists join the others, in the order of their ids.
fn add_listed_tokens(tokenizer: &mut tokenizers::Tokenizer, config: &Value) -> Result<()> {
    let mut listed = Vec::from_iter(config["added_tokens_decoder"].as_object().into_iter().flatten());
    listed.sort_by_key(|(id, _)| id.parse::<u32>().ok());
    let present = tokenizer.get_added_vocabulary().get_vocab();
    let missing = listed.into_iter().filter_map(|(_, token)| {
        let content = token["content"].as_str().filter(|content| !present.contains_key(*content))?;
        let (is, special) = (|flag: &str| token[flag] == true, token["special"] == true);
        let added = AddedToken::from(content, special).single_word(is("single_word"));
        Some(
            added
                .lstrip(is("lstrip"))
                .rstrip(is("rstrip"))
                .normalized(token["normalized"].as_bool().unwrap_or(!special)),
        )
    });
    let missing: Vec<AddedToken> = missing.collect();
    if !missing.is_empty() {
        tokenizer.add_tokens(missing).map_err(|error| anyhow!("tokenizer_config.json: {error}"))?;
    }
    Ok(())
}
