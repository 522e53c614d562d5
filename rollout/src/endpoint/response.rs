//! Writes an answer in OpenAI's form, whole or as chunks.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use serde_json::{Value, json};
use stagger_task::Tokenizer;

use super::request::Form;
use crate::answer::Answer;
use crate::sampler::Token;

pub struct Writer<'a> {
    form: Form,
    tokenizer: &'a Tokenizer,
    /// The fields that every chunk repeats.
    head: Value,
    /// The bytes of content that chunks have carried, once one has gone.
    sent: Option<usize>,
}

impl<'a> Writer<'a> {
    pub fn new(form: Form, tokenizer: &'a Tokenizer, model: &str) -> Self {
        static ANSWERS: AtomicU64 = AtomicU64::new(0);
        let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let (prefix, object) = match form {
            Form { is_chat: false, .. } => ("cmpl", "text_completion"),
            Form { streams: true, .. } => ("chatcmpl", "chat.completion.chunk"),
            _ => ("chatcmpl", "chat.completion"),
        };
        let id = format!("{prefix}-{created:x}-{}", ANSWERS.fetch_add(1, Ordering::Relaxed));
        Self {
            form,
            tokenizer,
            head: json!({"id": id, "object": object, "created": created, "model": model}),
            sent: None,
        }
    }

    pub fn whole(&mut self, prompt: &[u32], answer: &Answer) -> Value {
        let mut choice = self.choice(&answer.reply.tokens, &answer.said.content);
        self.add_ending(&mut choice, answer);
        let mut body = self.with_prompt(choice, prompt);
        body["usage"] = usage(prompt, answer);
        body
    }

    pub fn chunk(&mut self, token: Token, text: &str) -> Value {
        let choice = self.choice(&[token], text);
        self.body(vec![choice])
    }

    /// What was held back, the tool calls and the reason for the end; then the usage, if it was asked for.
    pub fn last_chunks(&mut self, prompt: &[u32], answer: &Answer) -> Vec<Value> {
        let rest = answer.said.content.get(self.sent.unwrap_or(0)..).unwrap_or_default();
        let mut choice = self.choice(&[], rest);
        self.add_ending(&mut choice, answer);
        let mut bill = self.body(Vec::new());
        bill["usage"] = usage(prompt, answer);
        [self.with_prompt(choice, prompt)].into_iter().chain(self.form.streams_usage.then_some(bill)).collect()
    }

    fn body(&self, choices: Vec<Value>) -> Value {
        let mut body = self.head.clone();
        body["choices"] = choices.into();
        body
    }

    /// vLLM gives the prompt's ids beside a chat's choices, and within a completion's.
    fn with_prompt(&self, choice: Value, prompt: &[u32]) -> Value {
        let mut body = self.body(vec![choice]);
        if self.form.has_token_ids {
            let place = if self.form.is_chat { &mut body } else { &mut body["choices"][0] };
            place["prompt_token_ids"] = prompt.into();
        }
        body
    }

    fn message_field(&self) -> &'static str {
        if self.form.streams { "delta" } else { "message" }
    }

    fn choice(&mut self, tokens: &[Token], text: &str) -> Value {
        let logprobs = self.form.has_logprobs.then(|| self.logprobs(tokens));
        let mut choice = json!({"index": 0, "logprobs": logprobs, "finish_reason": null});
        match self.sent {
            _ if !self.form.is_chat => choice["text"] = text.into(),
            None => choice[self.message_field()] = json!({"role": "assistant", "content": text}),
            Some(_) => choice[self.message_field()] = json!({"content": text}),
        }
        if self.form.has_token_ids {
            choice["token_ids"] = tokens.iter().map(|token| token.drawn.token).collect();
        }
        self.sent = Some(self.sent.unwrap_or(0) + text.len());
        choice
    }

    fn add_ending(&self, choice: &mut Value, answer: &Answer) {
        let calls = &answer.said.calls;
        let reason = if calls.is_empty() { "stop" } else { "tool_calls" };
        choice["finish_reason"] = if answer.is_cut() { "length" } else { reason }.into();
        if calls.is_empty() {
            return;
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
    }

    fn logprobs(&self, tokens: &[Token]) -> Value {
        let text = |id: u32| self.tokenizer.show(&[id]);
        if !self.form.is_chat {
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
            let bytes =
                Some(text(id)).filter(|text| !text.contains(char::REPLACEMENT_CHARACTER)).map(String::into_bytes);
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

fn usage(prompt: &[u32], answer: &Answer) -> Value {
    let (prompt, completion) = (prompt.len(), answer.reply.tokens.len());
    json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion})
}
