//! Text to token ids and back, with the model's own chat template and stop ids.

mod declared;
mod endings;
mod quoting;

use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use declared::Declared;
use quoting::Quoting;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use stagger_common::Trajectory;
use stagger_common::config::JsonObject;
use stagger_common::image::is_image;
use tokenizers::OffsetType;

use crate::chat::{REPLY_TAG, harmony};
use crate::template::{ChatTemplate, Rendered};
use crate::vision::{Vision, marker};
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
    pub(crate) quoting: Quoting,
    pub(crate) speaks_harmony: bool,
    stop_ids: Vec<u32>,
    pad_id: Option<u32>,
    context: usize,
    /// Or why it has none.
    vision: Result<Vision>,
}

/// Ids, and the bytes of each if those were asked for.
#[derive(Default)]
struct Encoding {
    ids: Vec<u32>,
    offsets: Vec<(usize, usize)>,
}

/// No less than the model holds. A family's default and a RoPE scaling are worked out only with its architecture.
fn most_context(model: &Value) -> usize {
    let stretch = ["rope_scaling", "rope_parameters"].iter().find_map(|key| model[key]["factor"].as_f64());
    (model["max_position_embeddings"].as_f64().unwrap_or(262_144.0) * stretch.unwrap_or(1.0).max(1.0)) as usize
}

impl Tokenizer {
    pub fn new(files: &impl ModelFolder) -> Result<Self> {
        let declared = Declared::read(files)?;
        let special = declared.named();
        let Declared { tokenizer: inner, config } = declared;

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

        let template = ChatTemplate::load(files, &special)?;
        let is_control = |text: &str| {
            inner.token_to_id(text).is_some_and(|id| stop_ids.contains(&id))
                || template.as_ref().is_some_and(|template| template.mentions(text))
                || config["chat_control_tokens"].as_array().is_some_and(|listed| listed.contains(&text.into()))
        };
        let mut tokenizer = Self {
            quoting: Quoting::new(&inner, is_control)?,
            speaks_harmony: harmony::MARKERS.iter().all(|marker| inner.token_to_id(marker).is_some()),
            pad_id: model["pad_token_id"].as_u64().map(|id| id as u32),
            context: most_context(&model),
            vision: Vision::of(files, &inner),
            template,
            inner,
            special,
            stop_ids,
        };
        tokenizer.stop_ids.extend(tokenizer.ends_of_turn());
        Ok(tokenizer)
    }

    /// What to set in an export's `tokenizer_config.json`, so that other programs give a text the ids that we do.
    pub fn portable_config(files: &impl ModelFolder) -> Result<Value> {
        Ok(Declared::read(files)?.portable_config())
    }

    /// How the two differ in the first `count` ids, if any of them does not stand for the same token in both.
    pub fn first_difference(&self, other: &Self, count: u32) -> Option<String> {
        let id = (0..count).find(|id| self.inner.id_to_token(*id) != other.inner.id_to_token(*id))?;
        Some(format!("id {id} is {} to one, and {} to the other", self.name_of(id), other.name_of(id)))
    }

    /// A token, for a message to the user.
    pub fn name_of(&self, id: u32) -> String {
        self.inner.id_to_token(id).map_or("no token".into(), |token| format!("{token:?}"))
    }

    /// Gives the chat template more variables.
    pub fn with_variables(mut self, JsonObject(more): &JsonObject) -> Self {
        self.special.extend(more.clone());
        self
    }

    pub fn sees(&self) -> bool {
        self.vision.is_ok()
    }

    /// For a model that has a processor, and whose tower may still be of no use.
    pub fn seeing_if(self, tower: Result<()>) -> Self {
        Self { vision: self.vision.and_then(|vision| tower.map(|()| vision)), ..self }
    }

    pub fn vision(&self) -> Result<&Vision> {
        self.vision.as_ref().map_err(|cause| anyhow!("this model cannot be shown an image: {cause:#}"))
    }

    /// With the id that transformers has for each token of an image.
    pub fn plain_ids(&self, ids: &[u32]) -> Vec<u32> {
        let of_images = self.vision.as_ref().map_or(0, |vision| vision.token);
        ids.iter().map(|id| if is_image(*id) { of_images } else { *id }).collect()
    }

    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// What TRL pads a batch with: the tokenizer's padding token, or else its stop token.
    pub fn padding_id(&self) -> Option<u32> {
        ["pad_token", "eos_token"].into_iter().find_map(|name| self.id_of(self.special.get(name)?.as_str()?))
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
            Prompt::Chat(messages) => self.encode_rendered(&self.render(messages, variables, true)?.text)?,
            Prompt::Text(text) => self.encode_text(text)?,
        };
        ensure!(!ids.is_empty(), "the prompt is empty");
        Ok(ids)
    }

    /// With what the tokenizer puts before a text, once. What it puts after one would end the text before its answer.
    fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        self.refuse_huge(text)?;
        let has_bos = self.special.get("bos_token").and_then(Value::as_str).is_some_and(|bos| text.starts_with(bos));
        let encoding = self.inner.encode_fast(text, !has_bos).map_err(|_| self.no_token_in(text))?;
        let last = encoding.get_special_tokens_mask().iter().rposition(|is_put| *is_put == 0);
        Ok(encoding.get_ids()[..last.map_or(encoding.len(), |last| last + 1)].to_vec())
    }

    /// A finished text or conversation. Text ends with the stop token, as in TRL.
    pub(crate) fn encode_finished(&self, whole: &Prompt, variables: &Variables) -> Result<Vec<u32>> {
        let ids = match whole {
            Prompt::Chat(messages) => self.encode_rendered(&self.render(messages, variables, false)?.text)?,
            Prompt::Text(_) => self.stopped(self.encode(whole)?)?,
        };
        ensure!(!ids.is_empty(), "the text is empty");
        Ok(ids)
    }

    /// The same as a scorer reads it. Padding at the end is left out, as transformers leaves it out.
    pub fn encode_to_score(&self, whole: &Prompt, variables: &Variables) -> Result<Vec<u32>> {
        let mut ids = self.encode_finished(whole, variables)?;
        ids.truncate(1 + ids.iter().rposition(|id| Some(*id) != self.pad_id).context("the text is empty")?);
        Ok(ids)
    }

    /// An answer as the model should write it, with the stop token.
    pub fn encode_answer(&self, text: &str) -> Result<Vec<u32>> {
        self.stopped(self.encode_rendered(text)?)
    }

    /// With the stop token at their end, unless it is there already.
    pub(crate) fn stopped(&self, mut ids: Vec<u32>) -> Result<Vec<u32>> {
        let stop = self.stop_ids.first().context("the model names no stop token; set `eos_token_id` in its config")?;
        ids.extend(Some(stop).filter(|stop| ids.last() != Some(stop)));
        Ok(ids)
    }

    /// As [`Self::encode_answer`], for an answer that goes on from `prompt`. Tokenized alone, it would get the space that
    /// a SentencePiece model puts before every text.
    pub(crate) fn encode_answer_after(&self, prompt: &str, answer: &str) -> Result<Vec<u32>> {
        // Where a token would span the prompt's end, the model will still be given the prompt's own ids.
        self.stopped(self.encode_after(prompt, answer)?)
    }

    /// The ids of a rendered text and, for each range of its bytes, the range of tokens that touch it.
    pub(crate) fn encode_spans(
        &self,
        text: &str,
        spans: impl Iterator<Item = Range<usize>>,
    ) -> Result<(Vec<u32>, Vec<Range<usize>>)> {
        let Encoding { ids, offsets } = self.encoding(text, OffsetType::Byte)?;
        let tokens = |span: Range<usize>| {
            let first = offsets.partition_point(|(_, end)| *end <= span.start);
            // A header such as Phi-3's swallows the white space that the turn opens with.
            let is_header =
                offsets.get(first).is_some_and(|(start, _)| *start < span.start) && self.is_special(ids[first]);
            let is_header = is_header && !self.stop_ids.contains(&ids[first]);
            first + usize::from(is_header)..offsets.partition_point(|(start, _)| *start < span.end)
        };
        let spans = spans.map(tokens).collect();
        Ok((ids, spans))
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
        Ok(self.encoding(text, OffsetType::None)?.ids)
    }

    /// The ids that `text` has in the middle of a longer one, where it follows `before`.
    pub(crate) fn encode_after(&self, before: &str, text: &str) -> Result<Vec<u32>> {
        for before in [before, "\n"] {
            if let (Ok(start), Ok(whole)) =
                (self.encode_rendered(before), self.encode_rendered(&format!("{before}{text}")))
                && let Some(rest) = whole.strip_prefix(&start[..])
            {
                return Ok(rest.to_vec());
            }
        }
        self.encode_rendered(text)
    }

    pub(crate) fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.inner.id_to_token(id).is_some_and(|token| self.inner.get_added_vocabulary().is_special_token(&token))
    }

    /// The bytes of each id. llguidance knows the vocabularies that have tokens for parts of a character.
    pub(crate) fn spellings(&self) -> Result<Vec<Vec<u8>>> {
        let as_listed = |id| self.inner.id_to_token(id).unwrap_or_default().replace('▁', " ").into_bytes();
        let of_bytes = llguidance::token_bytes_from_tokenizer_json(&serde_json::to_value(&self.inner)?);
        Ok(of_bytes.unwrap_or_else(|_| (0..self.inner.get_vocab_size(true) as u32).map(as_listed).collect()))
    }

    fn is_added(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id)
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
        let ids = &ids[..ids.len() - usize::from(stopped)];
        self.in_tags(ids).unwrap_or_else(|| self.inner.decode(ids, true).unwrap_or_default())
    }

    /// Of a turn in Harmony.
    pub(crate) fn in_tags(&self, ids: &[u32]) -> Option<String> {
        self.speaks_harmony.then(|| harmony::in_tags(&self.show(ids))).flatten()
    }

    /// The text with its special tokens, as the model sees it.
    pub fn show(&self, ids: &[u32]) -> String {
        let show = |run: &[u32]| match is_image(run[0]) {
            true => marker::TAG.into(),
            false => self.inner.decode(run, false).unwrap_or_default(),
        };
        ids.chunk_by(|a, b| is_image(*a) == is_image(*b)).map(show).collect()
    }

    fn encoding(&self, text: &str, offsets: OffsetType) -> Result<Encoding> {
        self.refuse_huge(text)?;
        let (mut whole, mut done) = (Encoding::default(), 0);
        // An image stands between two special tokens, so the texts around it get the ids that they would get together.
        for marker in marker::all_in(text).take_while(|_| self.sees()).map(Some).chain([None]) {
            let piece = &text[done..marker.as_ref().map_or(text.len(), |own| own.start)];
            let own = self.quoting.encode(&self.inner, piece, offsets).map_err(|_| self.no_token_in(piece))?;
            whole.ids.extend(own.get_ids());
            whole.offsets.extend(own.get_offsets().iter().map(|(start, end)| (done + start, done + end)));
            let Some(marker) = marker else { break };
            ensure!(whole.ids.len() + marker.tokens <= self.context, TooLong(self.context));
            done = marker.start + marker.text.len();
            whole.ids.resize(whole.ids.len() + marker.tokens, marker.id);
            whole.offsets.resize(whole.ids.len(), (marker.start, done));
        }
        Ok(whole)
    }

    fn refuse_huge(&self, text: &str) -> Result<()> {
        let lengths = std::iter::successors(Some(LONG_BYTES), |len| Some(2 * len)).take_while(|len| *len < text.len());
        for start in lengths.map(|len| &text[..text.floor_char_boundary(len)]) {
            let count =
                self.quoting.encode(&self.inner, start, OffsetType::None).map_err(|_| self.no_token_in(start))?.len();
            // The cut may split a few tokens that the whole text would have joined.
            ensure!(count <= self.context + 256, TooLong(self.context));
        }
        Ok(())
    }

    fn no_token_in(&self, text: &str) -> anyhow::Error {
        let unknown =
            text.chars().find(|c| self.quoting.encode(&self.inner, &c.to_string(), OffsetType::None).is_err());
        anyhow!("the model has no token for {:?}; choose another with `--model`", unknown.unwrap_or_default())
    }

    pub(crate) fn render(&self, messages: &[Value], of_row: &Variables, generation_prompt: bool) -> Result<Rendered> {
        let template = self.template.as_ref();
        let template = template.context("the model has no chat template; give text prompts, or use a chat model")?;
        let mut variables = self.special.clone();
        variables.extend(of_row.clone());
        let adapted = |message| if self.speaks_harmony { harmony::for_template(message) } else { message };
        let messages = messages.iter().map(|message| self.with_reply_quoted(message)).map(adapted).collect();
        let render = |messages| template.render(messages, variables, generation_prompt);
        if let Ok(vision) = &self.vision { vision.render(messages, render) } else { render(messages) }
    }

    /// Templates have many names for a tool's role, and some data gives its replies as the user's, between tags.
    fn with_reply_quoted(&self, message: &Value) -> Value {
        let is_tagged = message["content"].as_str().is_some_and(|text| text.trim_start().starts_with(REPLY_TAG));
        match message["role"].as_str() {
            Some("user") if is_tagged => self.quoting.special.quote(message),
            Some("system" | "developer" | "user" | "assistant") => message.clone(),
            _ => self.quoting.controls.quote(message),
        }
    }
}
