//! Finds the assistant's turns in a conversation, as its chat template writes it.
//!
//! The ids are those of the whole text. A turn is what the template adds after the generation prompt, through its stop
//! token, so that the model learns just what it will be asked to write. Usually the conversation is one trajectory. A turn
//! needs one of its own only if the later text no longer holds it, as when a template drops old reasoning.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use stagger_common::TrajectoryGroup;

use crate::template::Rendered;
use crate::{Tokenizer, Variables};

const END_OF_THINKING: &str = "</think>";
/// Stands for some text while a template renders. Unicode keeps U+FDD1 out of all text.
const STAND_IN: &str = "\u{fdd1}";

pub(crate) struct Conversation<'a> {
    pub tokenizer: &'a Tokenizer,
    pub messages: &'a [Value],
    pub variables: &'a Variables,
}

pub(crate) struct Encoded {
    /// Each with one trajectory, in the order of their last turns.
    pub groups: Vec<TrajectoryGroup>,
    /// The template writes some turn's reasoning nowhere at all.
    pub loses_reasoning: bool,
}

/// A turn of the assistant's, written as the last of its conversation.
struct Turn<'a> {
    message: &'a Value,
    /// What the model is given when it is to write this turn.
    prompt: String,
    /// How many bytes of that are the earlier messages. The rest is the generation prompt.
    history: usize,
    whole: Rendered,
    /// Its bytes within `whole`.
    span: Range<usize>,
    /// The template wrote no stop token, so one must be added.
    lacks_stop: bool,
}

impl Conversation<'_> {
    /// Trains on the assistant's turns from message `first` on.
    pub fn encode(&self, first: usize) -> Result<Encoded> {
        let own = (first.max(1)..self.messages.len()).filter(|index| self.messages[*index]["role"] == "assistant");
        let mut turns = own.map(|index| self.turn(index)).collect::<Result<Vec<_>>>()?;
        ensure!(!turns.is_empty(), "the row has no turn of the assistant's to learn from");
        let loses_reasoning = turns.iter().any(|turn| !has_reasoning(turn.text(), turn.message));
        let mut groups = Vec::new();
        while let Some(last) = turns.pop() {
            let mut spans = Vec::new();
            turns.retain(|turn| self.find_again(turn, &last.whole.text).map(|span| spans.push(span)).is_none());
            spans.push(last.span.clone());
            groups.insert(0, self.tokenize(&last, &spans)?);
        }
        Ok(Encoded { groups, loses_reasoning })
    }

    fn render(&self, messages: &[Value], generation_prompt: bool) -> Result<Rendered> {
        self.tokenizer.render(messages, self.variables, generation_prompt)
    }

    /// The messages before `index`, and then this one.
    fn render_with(&self, index: usize, last: Value) -> Result<Rendered> {
        self.render(&[&self.messages[..index], &[last]].concat(), false)
    }

    fn turn(&self, index: usize) -> Result<Turn<'_>> {
        let (before, message) = (&self.messages[..index], &self.messages[index]);
        let prompt = self.render(before, true)?.text;
        let history = common_prefix(&prompt, &self.render(before, false)?.text);
        let mut whole = self.render_keeping_reasoning(index)?;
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
        let turn = Turn { message, prompt, history, whole, span, lacks_stop: stop.is_none() };
        ensure!(
            tool_names(message).all(|name| turn.text().contains(name)),
            "the model's chat template does not write the `tool_calls` of message {}, so they cannot be learned; \
             use a model whose template has tools, or write the calls into `content`",
            index + 1
        );
        Ok(turn)
    }

    /// DeepSeek-R1's template cuts the reasoning out of every turn, the last included, since it was written for
    /// inference alone. It finds none if the closing tag is hidden from it.
    fn render_keeping_reasoning(&self, index: usize) -> Result<Rendered> {
        let mut message = self.messages[index].clone();
        let plain = self.render_with(index, message.clone())?;
        let content = message["content"].as_str().unwrap_or_default();
        if !content.contains(END_OF_THINKING) {
            return Ok(plain);
        }
        message["content"] = content.replace(END_OF_THINKING, STAND_IN).into();
        let hidden = self.render_with(index, message)?.text;
        let from = common_prefix(&plain.text, &hidden);
        let times = |text: &str| reasoning(&self.messages[index]).map_or(0, |thought| text.matches(thought).count());
        if plain.text[from..].contains(END_OF_THINKING) || times(&plain.text) >= times(&hidden) {
            return Ok(plain);
        }
        Ok(Rendered { text: hidden.replace(STAND_IN, END_OF_THINKING), marked: Vec::new() })
    }

    /// The end of the first stop token after `start`, not counting any that the message itself quotes.
    fn end_of_turn(&self, message: &Value, text: &str, start: usize) -> Option<usize> {
        let quoted = self.tokenizer.ends_of_stop_tokens(&message.to_string()).len();
        let ends = self.tokenizer.ends_of_stop_tokens(&text[start..]);
        ends.get(quoted).or(ends.last()).map(|end| start + end)
    }

    /// Where an earlier turn stands in a later `text`, if that has its context and all that it said.
    fn find_again(&self, turn: &Turn, text: &str) -> Option<Range<usize>> {
        let start = start_of_turn(&turn.prompt, turn.history, text).filter(|_| !turn.lacks_stop)?;
        let span = start..self.end_of_turn(turn.message, text, start)?;
        let said = reasoning(turn.message).into_iter().chain(tool_names(turn.message)).chain([answer(turn.message)]);
        let mut written = said.filter(|part| turn.text().contains(part));
        written.all(|part| text[span.clone()].contains(part)).then_some(span)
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

impl Turn<'_> {
    fn text(&self) -> &str {
        &self.whole.text[self.span.clone()]
    }
}

/// Where the turn after `prompt` starts in `text`, unless that has another history. A generation prompt may open more
/// than the turn does, such as a `<think>` that this turn lacks. The turn then starts where the two part.
fn start_of_turn(prompt: &str, history: usize, text: &str) -> Option<usize> {
    let shared = common_prefix(prompt, text);
    let opening = prompt.get(history..shared)?;
    // `<think>` and `<tool_call>` part at their third letter, but the whole tag is the turn's.
    let open_tag = opening.rfind('<').filter(|at| shared < prompt.len() && !opening[*at..].contains('>'));
    Some(open_tag.map_or(shared, |at| history + at))
}

/// In bytes.
fn common_prefix(first: &str, second: &str) -> usize {
    first.chars().zip(second.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()
}

/// From a field of its own, or from the start of the content.
fn reasoning(message: &Value) -> Option<&str> {
    let field = ["reasoning_content", "reasoning", "thinking"].into_iter().find_map(|name| message[name].as_str());
    let inline = || message["content"].as_str()?.split_once(END_OF_THINKING)?.0.rsplit("<think>").next();
    field.or_else(inline).map(str::trim).filter(|thought| !thought.is_empty())
}

fn has_reasoning(text: &str, message: &Value) -> bool {
    reasoning(message).is_none_or(|thought| text.contains(thought))
}

/// The content after any reasoning.
fn answer(message: &Value) -> &str {
    message["content"].as_str().and_then(|content| content.rsplit(END_OF_THINKING).next()).unwrap_or_default().trim()
}

fn tool_names(message: &Value) -> impl Iterator<Item = &str> {
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    calls.filter_map(|call| call["function"]["name"].as_str().or(call["name"].as_str()))
}
