//! Writes answers as the `choices` of a chat, of a completion, or of vLLM's route for token ids.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use stagger_task::Tokenizer;

use super::request::{Form, Route};
use super::{Answered, Writer, stamp};
use crate::answer::{Answer, Piece};
use crate::sampler::Token;
use crate::thinking::Parted;

pub struct Choices<'a> {
    form: Form,
    tokenizer: &'a Tokenizer,
    /// The fields that every chunk repeats.
    head: Value,
    /// For each choice of which a chunk has gone.
    sent: BTreeMap<usize, Sent>,
}

/// The bytes that chunks have carried.
#[derive(Clone, Copy, Default)]
struct Sent {
    thought: usize,
    said: usize,
}

impl Writer for Choices<'_> {
    fn whole(&mut self, answered: &Answered) -> Value {
        let answers = answered.answers.iter().enumerate();
        let choices = answers.map(|(index, answer)| self.ending(index, &answer.reply.tokens, answer)).collect();
        let mut body = self.with_prompt(choices, &answered.prompt);
        body["usage"] = usage(answered);
        body
    }

    fn events_of(&mut self, Piece { choice, token, thought, said }: Piece) -> Vec<Value> {
        let choice = self.choice(choice, &[token], Parted { thought: &thought, said: &said });
        vec![self.body(vec![choice])]
    }

    /// Then the usage, if it was asked for.
    fn last_events(&mut self, answered: &Answered) -> Vec<Value> {
        let mut events = Vec::new();
        for (index, answer) in answered.answers.iter().enumerate() {
            let choice = self.ending(index, &[], answer);
            events.push(self.with_prompt(vec![choice], &answered.prompt));
        }
        let mut bill = self.body(Vec::new());
        bill["usage"] = usage(answered);
        events.into_iter().chain(self.form.streams_usage.then_some(bill)).collect()
    }
}

impl<'a> Choices<'a> {
    pub fn new(form: Form, tokenizer: &'a Tokenizer, model: &str) -> Self {
        let (prefix, object) = match form.route {
            Route::Chat if form.streams => ("chatcmpl-", "chat.completion.chunk"),
            Route::Chat => ("chatcmpl-", "chat.completion"),
            _ => ("cmpl-", "text_completion"),
        };
        let (id, created) = stamp(prefix);
        let head = match form.route {
            Route::Tokens => json!({"request_id": id, "model": model}),
            _ => json!({"id": id, "object": object, "created": created, "model": model}),
        };
        Self { form, tokenizer, head, sent: BTreeMap::new() }
    }

    fn body(&self, choices: Vec<Value>) -> Value {
        let mut body = self.head.clone();
        body["choices"] = choices.into();
        body
    }

    /// vLLM gives the prompt's ids within a completion's choices, and beside any others.
    fn with_prompt(&self, mut choices: Vec<Value>, prompt: &[u32]) -> Value {
        let is_within = self.form.route == Route::Completion;
        for choice in choices.iter_mut().filter(|_| self.form.has_token_ids && is_within) {
            choice["prompt_token_ids"] = prompt.into();
        }
        let mut body = self.body(choices);
        if self.form.has_token_ids && !is_within {
            body["prompt_token_ids"] = prompt.into();
        }
        body
    }

    fn message_field(&self) -> &'static str {
        if self.form.streams { "delta" } else { "message" }
    }

    fn choice(&mut self, index: usize, tokens: &[Token], Parted { thought, said }: Parted) -> Value {
        let logprobs = self.form.has_logprobs.then(|| self.logprobs(tokens));
        let mut choice = json!({"index": index, "logprobs": logprobs, "finish_reason": null});
        match self.form.route {
            Route::Completion => choice["text"] = said.into(),
            Route::Chat => {
                let message = &mut choice[self.message_field()];
                if !self.sent.contains_key(&index) {
                    message["role"] = "assistant".into();
                }
                message["content"] = said.into();
                if !thought.is_empty() {
                    message["reasoning_content"] = thought.into();
                }
            }
            _ => {}
        }
        if self.form.has_token_ids || self.form.route == Route::Tokens {
            choice["token_ids"] = tokens.iter().map(|token| token.drawn.token).collect();
        }
        let sent = self.sent.entry(index).or_default();
        sent.thought += thought.len();
        sent.said += said.len();
        choice
    }

    /// With these `tokens`, and all of the answer's text that has not been sent.
    fn ending(&mut self, index: usize, tokens: &[Token], answer: &Answer) -> Value {
        let (whole, sent) = (answer.parted(), self.sent.get(&index).copied().unwrap_or_default());
        let thought = whole.thought.get(sent.thought..).unwrap_or_default();
        let said = whole.said.get(sent.said..).unwrap_or_default();
        let mut choice = self.choice(index, tokens, Parted { thought, said });
        let calls = &answer.said.calls;
        let reason = if calls.is_empty() { "stop" } else { "tool_calls" };
        choice["finish_reason"] = if answer.is_cut() { "length" } else { reason }.into();
        if calls.is_empty() {
            return choice;
        }
        let message = &mut choice[self.message_field()];
        if message["content"] == "" {
            message["content"] = Value::Null;
        }
        let entries = calls.iter().enumerate().map(|(index, call)| {
            let mut entry = call.in_message(&answer.call_id(index));
            entry["function"]["arguments"] = answer.said.written[index].as_str().into();
            if self.form.streams {
                entry["index"] = index.into();
            }
            entry
        });
        message["tool_calls"] = entries.collect();
        choice
    }

    fn logprobs(&self, tokens: &[Token]) -> Value {
        let is_by_id = self.form.route == Route::Tokens;
        let text = |id: u32| if is_by_id { format!("token_id:{id}") } else { self.tokenizer.show(&[id]) };
        if self.form.route == Route::Completion {
            let top =
                |token: &Token| Value::from_iter(token.alternatives.iter().map(|(id, logprob)| (text(*id), *logprob)));
            return json!({
                "tokens": Value::from_iter(tokens.iter().map(|token| text(token.drawn.token))),
                "token_logprobs": Value::from_iter(tokens.iter().map(|token| token.drawn.logprob)),
                "top_logprobs": Value::from_iter(tokens.iter().map(top)),
            });
        }
        let entry = |&(id, logprob): &(u32, f32)| {
            // A token that is part of a character has no bytes that its text could tell.
            let bytes = Some(text(id))
                .filter(|text| !is_by_id && !text.contains(char::REPLACEMENT_CHARACTER))
                .map(String::into_bytes);
            json!({"token": text(id), "logprob": logprob, "bytes": bytes})
        };
        let content = tokens.iter().map(|token| {
            let mut own = entry(&(token.drawn.token, token.drawn.logprob));
            own["top_logprobs"] = token.alternatives.iter().map(entry).collect();
            own
        });
        json!({"content": Value::from_iter(content)})
    }
}

fn usage(answered: &Answered) -> Value {
    let (prompt, completion) = (answered.prompt.len(), answered.sampled_tokens());
    json!({
        "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": answered.answers[0].reply.cached},
    })
}
