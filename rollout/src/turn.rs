//! One turn of the model's, from its tokens to a message: stop strings, tool calls, and text as it comes.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use stagger_common::random::Stream;
use stagger_task::{Chat, Said, before_possible};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use crate::sampler::Token;

/// How a turn's tokens are read.
#[derive(Clone, Default)]
pub struct Reading {
    pub stop: Vec<String>,
    /// The schemas of those that it may call.
    pub tools: Vec<Value>,
    /// Only its first call counts.
    pub calls_once: bool,
    pub starts_in_thought: bool,
    /// Gets each token, with the content that it makes certain.
    pub listener: Option<UnboundedSender<(Token, String)>>,
}

pub struct Answer {
    /// All that was sampled, through the stop token or the stop string.
    pub tokens: Vec<Token>,
    pub said: Said,
    /// The limit on its length ended it.
    pub is_cut: bool,
    /// For the ids of its tool calls, which some templates show to the model.
    ids: Stream,
}

impl Reading {
    pub async fn read(
        &self,
        chat: &Chat,
        mut drawn: UnboundedReceiver<Token>,
        max_tokens: usize,
        stream: Stream,
    ) -> Result<Answer> {
        let (mut tokens, mut shown, mut text, mut sent) = (Vec::new(), Vec::new(), String::new(), 0);
        let (mut decode, mut has_stopped) = (chat.tokenizer.piecewise(), false);
        let follows_text = self.listener.is_some() || !self.stop.is_empty();
        while !has_stopped && tokens.len() < max_tokens {
            let Some(token) = drawn.recv().await else { break };
            let id = token.drawn.token;
            has_stopped = chat.tokenizer.stop_ids().contains(&id);
            if !has_stopped && chat.is_text(id, !self.tools.is_empty()) {
                shown.push(id);
                text.extend(follows_text.then(|| decode(id)));
                has_stopped = self.first_stop(&text).is_some();
            }
            if let Some(listener) = &self.listener {
                let sure = self.sure_content(chat, &text).max(sent);
                let _ = listener.send((token.clone(), text[std::mem::replace(&mut sent, sure)..sure].to_owned()));
            }
            tokens.push(token);
        }
        ensure!(has_stopped || tokens.len() == max_tokens, "the engine has stopped");
        let mut text = chat.tokenizer.show(&shown);
        text.truncate(self.first_stop(&text).unwrap_or(text.len()));
        let mut said = if self.tools.is_empty() {
            Said { content: text, calls: Vec::new(), malformed: None }
        } else {
            chat.format.parse(&text, &self.tools, self.starts_in_thought)
        };
        said.calls.truncate(if self.calls_once { 1 } else { usize::MAX });
        Ok(Answer { tokens, said, is_cut: !has_stopped, ids: stream.named("calls") })
    }

    fn first_stop(&self, text: &str) -> Option<usize> {
        self.stop.iter().filter_map(|stop| text.find(stop)).min()
    }

    /// The bytes of an unfinished `text` that can turn out to be neither a stop string nor a tool call.
    fn sure_content(&self, chat: &Chat, text: &str) -> usize {
        let end = self.stop.iter().map(|stop| before_possible(text, stop)).min().unwrap_or(text.len());
        if self.tools.is_empty() { end } else { chat.format.sure_content(&text[..end]) }
    }
}

impl Answer {
    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.drawn.token).collect()
    }

    /// Nine letters and digits, which Mistral's template insists on.
    pub fn call_id(&self, index: usize) -> String {
        format!("{:09x}", self.ids.bits(index as u64) >> 28)
    }

    /// As a template takes it.
    pub fn message(&self) -> Value {
        let mut message = json!({"role": "assistant", "content": self.said.content});
        if !self.said.calls.is_empty() {
            let calls = self.said.calls.iter().enumerate().map(|(index, call)| call.in_message(&self.call_id(index)));
            message["tool_calls"] = calls.collect();
        }
        message
    }
}
