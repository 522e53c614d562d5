//! Finds the assistant's turns in a conversation, as its chat template writes it.
//!
//! The ids are those of the whole text. A turn is what the template adds after the generation prompt, through its stop
//! token, so that the model learns just what it will be asked to write. Usually the conversation is one trajectory. A turn
//! needs one of its own only if the later text no longer holds it, as when a template drops old reasoning.

mod unseen;

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use stagger_common::TrajectoryGroup;

use crate::chat::END_OF_THINKING;
use crate::template::Rendered;
use crate::{Tokenizer, Variables};

/// Stands for some text while a template renders. It starts with [`crate::template::RESERVED`].
const STAND_IN: &str = "\u{fdd0}stand-in";
/// The fields with which OpenAI, slime and others keep a turn out of the loss, by a 0.
const WEIGHTS: [&str; 3] = ["weight", "loss_mask", "step_loss_mask"];
/// Those of Axolotl, ms-swift and torchtune, each with the value that does so.
const SWITCHES: [(&str, bool); 5] =
    [("train", false), ("training", false), ("trainable", false), ("loss", false), ("masked", true)];

pub(crate) struct Conversation<'a> {
    pub tokenizer: &'a Tokenizer,
    pub messages: &'a [Value],
    pub variables: &'a Variables,
}

pub(crate) struct Encoded {
    /// Each with one trajectory, in the order of their last turns.
    pub groups: Vec<TrajectoryGroup>,
    /// What the template leaves out of those turns, or of all that they follow.
    pub unseen: Option<&'static str>,
}

/// A turn of the assistant's, written as the last of its conversation.
struct Turn {
    /// Its place among the messages.
    index: usize,
    whole: Rendered,
    /// Its bytes within `whole`.
    span: Range<usize>,
    /// The template wrote no stop token, so one must be added.
    lacks_stop: bool,
}

impl Conversation<'_> {
    /// Trains on the assistant's turns from message `first` on.
    pub fn encode(&self, first: usize) -> Result<Encoded> {
        let mut turns = Vec::new();
        for index in (first.max(1)..self.messages.len()).filter(|index| self.messages[*index]["role"] == "assistant") {
            if is_learned(&self.messages[index]).with_context(|| format!("message {}", index + 1))?
                && self.is_asked(index)
            {
                turns.push(self.turn(index)?);
            }
        }
        let last = turns.last().context("the row has no turn of the assistant's to learn from")?;
        let unseen =
            self.unseen_before(last.index).or_else(|| turns.iter().find_map(|turn| self.unseen_in_turn(turn.index)));
        let mut groups = Vec::new();
        while let Some(last) = turns.pop() {
            let mut spans = Vec::new();
            turns.retain(|turn| turn.find_in(&last.whole.text).map(|span| spans.push(span)).is_none());
            spans.push(last.span.clone());
            groups.insert(0, self.tokenize(&last, &spans)?);
        }
        Ok(Encoded { groups, unseen })
    }

    /// Some templates cannot ask for a turn before the user has spoken. A greeting is then only context.
    fn is_asked(&self, index: usize) -> bool {
        let before = &self.messages[..index];
        let has_user = |messages: &[Value]| messages.iter().any(|message| message["role"] == "user");
        has_user(before) || !has_user(self.messages) || self.render(before, true).is_ok()
    }

    fn render(&self, messages: &[Value], generation_prompt: bool) -> Result<Rendered> {
        self.tokenizer.render(messages, self.variables, generation_prompt)
    }

    /// The messages before `index`, and then this one.
    fn render_with(&self, index: usize, last: Value) -> Result<Rendered> {
        self.render(&[&self.messages[..index], &[last]].concat(), false)
    }

    fn turn(&self, index: usize) -> Result<Turn> {
        let (before, message) = (&self.messages[..index], &self.messages[index]);
        let prompt = self.render(before, true)?.text;
        let history = common_prefix(&prompt, &self.render(before, false)?.text);
        let mut whole = self.render_keeping_reasoning(index)?;
        let stops = |text: &str| self.tokenizer.stop_tokens_in(text).len();
        ensure!(
            before[index - 1]["role"] != "assistant" || !(1..=stops(&prompt)).contains(&stops(&whole.text)),
            "the model's chat template joins messages {index} and {} into one turn; make them one message",
            index + 1
        );
        let start = match start_of_turn(&prompt, history, &whole.text) {
            Some(start) => start,
            // Some templates move the system message once a turn is answered. The model will be given `prompt`.
            None => {
                let other = self.render_with(index, json!({"role": "assistant", "content": STAND_IN}))?.text;
                let mut opening = &whole.text[..common_prefix(&other, &whole.text)];
                if !prompt.ends_with(char::is_whitespace) {
                    opening = opening.trim_end();
                }
                whole = Rendered { text: format!("{prompt}{}", &whole.text[opening.len()..]), marked: Vec::new() };
                prompt.len()
            }
        };
        let stop = self.end_of_turn(message, &whole.text, start);
        let span = start..stop.unwrap_or(whole.text.trim_end().len().max(start));
        ensure!(
            self.writes_calls(index),
            "the model's chat template does not write the `tool_calls` of message {}, so they cannot be learned; \
             use a model whose template has tools, or write the calls into `content`",
            index + 1
        );
        Ok(Turn { index, whole, span, lacks_stop: stop.is_none() })
    }

    /// DeepSeek-R1's template cuts the reasoning out of every turn, the last included, since it was written for
    /// inference alone. It finds none if the closing tag is hidden from it.
    fn render_keeping_reasoning(&self, index: usize) -> Result<Rendered> {
        let mut message = self.messages[index].clone();
        let plain = self.render_with(index, message.clone())?;
        let content = message["content"].as_str().unwrap_or_default();
        if !content.contains(END_OF_THINKING) || self.tokenizer.speaks_harmony {
            return Ok(plain);
        }
        let closings = |rendered: &Rendered| rendered.text.matches(END_OF_THINKING).count();
        if closings(&plain) > closings(&self.render(&self.messages[..index], false)?) {
            return Ok(plain);
        }
        message["content"] = content.replace(END_OF_THINKING, STAND_IN).into();
        let hidden = self.render_with(index, message)?.text;
        Ok(Rendered { text: hidden.replace(STAND_IN, END_OF_THINKING), marked: Vec::new() })
    }

    /// The end of the first stop token after `start`, not counting any that the message itself quotes.
    fn end_of_turn(&self, message: &Value, text: &str, start: usize) -> Option<usize> {
        let quoted = self.tokenizer.stop_tokens_in(&message.to_string()).len();
        let stops = self.tokenizer.stop_tokens_in(&text[start..]);
        stops.get(quoted).or(stops.last()).map(|stop| start + stop.end)
    }

    fn tokenize(&self, last: &Turn, spans: &[Range<usize>]) -> Result<TrajectoryGroup> {
        let Rendered { text, marked } = &last.whole;
        // A template that marks the assistant's text has its way, as in TRL, but the stop token is always learned.
        let as_marked = |span: &Range<usize>| {
            let mut own = marked.iter().filter(|mark| mark.start < span.end && span.start < mark.end);
            let first = own.next().unwrap_or(span);
            first.start..own.next_back().unwrap_or(first).end.max(span.end)
        };
        let text = if last.lacks_stop { &text[..last.span.end] } else { text };
        let (mut ids, mut trained) = self.tokenizer.encode_spans(text, spans.iter().map(as_marked))?;
        if last.lacks_stop {
            let start = trained.pop().context("a trajectory has a turn")?.start;
            ids.extend(self.tokenizer.encode_answer("")?);
            trained.push(start..ids.len());
        }
        ensure!(trained[0].start > 0, "the chat template writes nothing before the assistant's first turn");
        Ok(TrajectoryGroup::to_imitate(ids, &trained))
    }
}

impl Turn {
    fn text(&self) -> &str {
        &self.whole.text[self.span.clone()]
    }

    /// Where it stands in a `later` text, if that has all that came before it and all that it said. Only an empty block
    /// of reasoning may be missing, which Qwen3's template gives to the last turn alone.
    fn find_in(&self, later: &str) -> Option<Range<usize>> {
        let start = self.span.start;
        let rest = later.strip_prefix(&self.whole.text[..start]).filter(|_| !self.lacks_stop)?;
        let opened = self.text().strip_prefix("<think>");
        let bare = opened.and_then(|text| text.trim_start().strip_prefix(END_OF_THINKING)).map(str::trim_start);
        let found = [self.text()].into_iter().chain(bare).find(|text| rest.starts_with(text))?;
        Some(start..start + found.len())
    }
}

fn is_learned(message: &Value) -> Result<bool> {
    let mut is_learned = SWITCHES.iter().all(|(name, off)| message[name] != *off && message[name] != u8::from(*off));
    for name in WEIGHTS {
        let weight = &message[name];
        match weight.as_f64().or(weight.as_bool().map(f64::from)).or(weight.is_null().then_some(1.0)) {
            Some(0.0) => is_learned = false,
            Some(1.0) => {}
            _ => bail!("its `{name}` is {weight}, and must be 1 to learn the turn or 0 to leave it out"),
        }
    }
    Ok(is_learned)
}

/// Where the turn after `prompt` starts in `text`, unless that has another history. A generation prompt may open more
/// than the turn does, such as a `<think>` that this turn lacks. The turn then starts where the two part.
fn start_of_turn(prompt: &str, history: usize, text: &str) -> Option<usize> {
    let shared = common_prefix(prompt, text);
    let opening = prompt.get(history..shared)?;
    // OLMo 2's puts a line break before the turn's header only once the turn is there.
    let (header, rest) = (prompt[shared..].trim(), &text[shared..]);
    if opening.is_empty() && !header.is_empty() && rest.trim_start().starts_with(header) {
        return None;
    }
    // `<think>` and `<tool_call>` part at their third letter, but the whole tag is the turn's.
    let open_tag = opening.rfind('<').filter(|at| shared < prompt.len() && !opening[*at..].contains('>'));
    Some(open_tag.map_or(shared, |at| history + at))
}

/// In bytes.
fn common_prefix(first: &str, second: &str) -> usize {
    first.chars().zip(second.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()
}
