//! Keeps a token's text from becoming that token, so that a web page cannot end a turn and speak as the user.
//!
//! Quoted text has a [`BREAK`] inside each such token. Neither a template nor the search for added tokens then finds
//! it. The break is taken out after that search, so the text gets the ids that any other text would.

use anyhow::Result;
use regex::Regex;
use serde_json::Value;
use tokenizers::{AddedToken, Encoding, Model, OffsetType, PreTokenizer, Token};

use crate::chat::{MARKERS, TAGS};
use crate::template::{BREAK, RESERVED};

/// Some tokens, to be found in text.
pub(crate) struct Quoter(Regex);

pub(crate) struct Quoting {
    /// For what a tool wrote: every token that gives a conversation its form.
    pub controls: Quoter,
    /// For text that may rightly hold the tags of thinking, calls and replies: the other special tokens.
    pub special: Quoter,
}

impl Quoting {
    /// Some added tokens are plain words or white space. `is_control` knows of others that are not marked as special.
    pub(super) fn new(tokenizer: &tokenizers::Tokenizer, is_control: impl Fn(&str) -> bool) -> Result<Self> {
        let added = || tokenizer.get_added_vocabulary().get_added_tokens_decoder().values();
        let is_tag = |text: &str| MARKERS.contains(&text) || TAGS.contains(&text);
        let is_special = |token: &AddedToken| token.special || token.content.starts_with("<|");
        let is_word = |text: &str| text.chars().all(|c| c.is_alphanumeric() || c.is_whitespace() || c == '_');
        let is_marker = |text: &str| is_tag(text) || (!is_word(text) && is_control(text));
        let controls = added().filter(|token| is_special(token) || is_marker(&token.content));
        Ok(Self {
            controls: Quoter::of(controls)?,
            special: Quoter::of(added().filter(|token| is_special(token) && !is_tag(&token.content)))?,
        })
    }

    /// The tokenizer's own steps, with two more for the breaks. The offsets are those of `text`.
    pub(super) fn encode(
        &self,
        tokenizer: &tokenizers::Tokenizer,
        text: &str,
        offsets: OffsetType,
    ) -> tokenizers::Result<Encoding> {
        let is_quoted = text.contains(BREAK);
        let mut pieces = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
        if is_quoted {
            pieces.normalize(|piece| {
                piece.filter(|c| c != BREAK);
                Ok(())
            })?;
        }
        if let Some(splitter) = tokenizer.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut pieces)?;
        }
        let model = tokenizer.get_model();
        pieces.tokenize(|word| if is_quoted { self.spell(model, word.get()) } else { model.tokenize(word.get()) })?;
        pieces.into_encoding(None, 0, offsets)
    }

    /// Some vocabularies reach a control token by their own merges. It is then given a character at a time.
    fn spell(&self, model: &impl Model, word: &str) -> tokenizers::Result<Vec<Token>> {
        let mut spelled = Vec::new();
        for token in model.tokenize(word)? {
            let (start, end) = token.offsets;
            if word.get(start..end) != Some(&token.value) || !self.controls.0.is_match(&token.value) {
                spelled.push(token);
                continue;
            }
            for (at, character) in token.value.char_indices() {
                let offsets = (start + at, start + at + character.len_utf8());
                let own = model.tokenize(&character.to_string())?;
                spelled.extend(own.into_iter().map(|token| Token { offsets, ..token }));
            }
        }
        Ok(spelled)
    }
}

impl Quoter {
    fn of<'a>(tokens: impl Iterator<Item = &'a AddedToken>) -> Result<Self> {
        let texts = tokens.map(|token| token.content.as_str()).filter(|text| !text.trim().is_empty());
        Ok(Self(Regex::new(&Vec::from_iter(texts.chain([RESERVED]).map(regex::escape)).join("|"))?))
    }

    pub fn quote_text(&self, text: &str) -> String {
        let mut quoted = String::new();
        let mut done = 0;
        // One token may start within another.
        while let Some(found) = self.0.find_at(text, done) {
            let cut = text.ceil_char_boundary(found.start() + 1);
            quoted.push_str(&text[done..cut]);
            quoted.push(BREAK);
            done = cut;
        }
        quoted + &text[done..]
    }

    /// Every text within `value`, the names of its fields too.
    pub fn quote(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.quote_text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.quote(item)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(name, field)| (self.quote_text(name), self.quote(field))).collect()
            }
            plain => plain.clone(),
        }
    }
}
