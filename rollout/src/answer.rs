//! One turn of the model's, from its tokens to a message: stop strings, tool calls, and text as it comes.

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use stagger_common::random::Seed;
use stagger_task::{CallFormat, Chat, Demanded, Grammar, Said, before_possible};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::sampler::{Reply, Request, Sampler, Token};
use crate::sampling::Finish;
use crate::thinking::Parted;

/// How a turn's tokens are read.
#[derive(Clone, Default)]
pub struct Reading {
    /// A client's own, which are cut from the text. The run's stay in it, as they do in a completion.
    pub stop: Vec<String>,
    /// The schemas of those that it may call.
    pub tools: Vec<Value>,
    /// Only its first call counts.
    pub calls_once: bool,
    pub starts_in_thought: bool,
    /// Its thinking stays in its text.
    pub is_raw: bool,
    /// What a grammar holds it to.
    pub demanded: Demanded,
    /// Gets each token as it is drawn.
    pub listener: Option<UnboundedSender<Piece>>,
}

/// A token of one of a request's answers, with the text that it makes certain.
pub struct Piece {
    pub choice: usize,
    pub token: Token,
    pub thought: String,
    pub said: String,
}

pub struct Answer {
    pub reply: Reply,
    pub said: Said,
    /// How its thinking is set apart, if it is: whether it starts within a thought.
    parting: Option<bool>,
    /// For the ids of its tool calls, which some templates show to the model.
    call_ids: Seed,
}

impl Reading {
    /// Its first use with a model takes a second.
    pub fn grammar(&self, chat: &Chat) -> Result<Option<Grammar>> {
        chat.grammar(&self.demanded, self.calls_once, self.starts_in_thought)
    }

    /// Samples so many answers to a `request` for one. They share their prompt through the prefix cache.
    pub async fn answers(
        &self,
        chat: &Chat,
        sampler: &dyn Sampler,
        request: Request,
        count: usize,
    ) -> Result<Vec<Answer>> {
        let other = |choice: usize| {
            let seed = request.seed.named("choice").branch(choice as u64);
            Request { seed, cache: Default::default(), ..request.clone() }
        };
        let others = Vec::from_iter((1..count).map(other));
        let all = [request].into_iter().chain(others).enumerate();
        try_join_all(all.map(|(choice, request)| self.answer(chat, sampler, request, choice))).await
    }

    async fn answer(&self, chat: &Chat, sampler: &dyn Sampler, mut request: Request, choice: usize) -> Result<Answer> {
        let parting = (!self.is_raw).then_some(self.starts_in_thought);
        let call_ids = request.seed.named("calls");
        let (sender, mut tokens) = unbounded_channel();
        request.sampling.shown_stops.clone_from(&self.stop);
        request.sampling.has_tools = !self.tools.is_empty();
        request.listener = self.listener.is_some().then_some(sender);
        let replies = sampler.sample(request);
        if let Some(listener) = &self.listener {
            let mut read = chat.reader(!self.tools.is_empty());
            let mut text = String::new();
            let (mut sure, mut sent_thought, mut sent_said) = (0, 0, 0);
            while let Some(token) = tokens.recv().await {
                read(token.drawn.token, &mut text);
                sure = self.sure_content(chat, &text).max(sure);
                let whole = Parted { thought: "", said: &text[..sure] };
                let Parted { thought, said } =
                    parting.map_or(whole, |in_thought| Parted::so_far(whole.said, in_thought));
                let piece =
                    Piece { choice, token, thought: thought[sent_thought..].into(), said: said[sent_said..].into() };
                (sent_thought, sent_said) = (thought.len(), said.len());
                let _ = listener.send(piece);
            }
        }
        let reply = replies.await.context("the engine has stopped")?.remove(0);
        let mut text = chat.read(&reply.ids(), !self.tools.is_empty());
        text.truncate(self.first_stop(&text).unwrap_or(text.len()));
        let mut said = if self.tools.is_empty() {
            Said { content: text, calls: Vec::new(), written: Vec::new(), malformed: None }
        } else {
            chat.format.parse(&text, &self.tools, self.starts_in_thought)
        };
        said.calls.truncate(if self.calls_once { 1 } else { usize::MAX });
        Ok(Answer { reply, said, parting, call_ids })
    }

    fn first_stop(&self, text: &str) -> Option<usize> {
        self.stop.iter().filter_map(|stop| text.find(stop)).min()
    }

    /// The bytes of an unfinished `text` that can turn out to be neither a stop string nor a tool call.
    fn sure_content(&self, chat: &Chat, text: &str) -> usize {
        let end = self.stop.iter().map(|stop| before_possible(text, stop)).min().unwrap_or(text.len());
        // In Harmony the text of a call, asked for or not, grows before its end.
        let may_call = !self.tools.is_empty() || chat.format == CallFormat::Harmony;
        if may_call { chat.format.sure_content(&text[..end]) } else { end }
    }
}

impl Answer {
    /// Whether the limit on its length ended it.
    pub fn is_cut(&self) -> bool {
        self.reply.finish == Finish::Length
    }

    /// Nine letters and digits, which Mistral's template insists on.
    pub fn call_id(&self, index: usize) -> String {
        format!("{:09x}", self.call_ids.bits(index as u64) >> 28)
    }

    /// Its content.
    pub fn parted(&self) -> Parted<'_> {
        let whole = Parted { thought: "", said: &self.said.content };
        self.parting.map_or(whole, |starts_in_thought| Parted::of(whole.said, starts_in_thought))
    }

    /// As a client or a reward is given it.
    pub fn parted_message(&self) -> Value {
        let (Parted { thought, said }, mut message) = (self.parted(), self.message());
        message["content"] = said.into();
        if !thought.is_empty() {
            message["reasoning_content"] = thought.into();
        }
        message
    }

    /// As a template takes it, with its thinking as it was written.
    pub fn message(&self) -> Value {
        let mut message = json!({"role": "assistant", "content": self.said.content});
        if !self.said.calls.is_empty() {
            let calls = self.said.calls.iter().enumerate().map(|(index, call)| call.in_message(&self.call_id(index)));
            message["tool_calls"] = calls.collect();
        }
        message
    }
}
