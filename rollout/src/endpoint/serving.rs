//! The chat endpoint over a model that is not being trained. Each request stands alone, and is sampled as it asks.

use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::http::StatusCode;
use stagger_common::Config;
use stagger_common::random::Seed;
use stagger_model::Architecture;
use stagger_task::{Chat, Prompt, Tokenizer, TooLong};
use subtle::ConstantTimeEq;
use tokio::task::block_in_place;

use super::long_rope::Switching;
use super::{Answered, Ask, Backend, Input, Refusal, check_prompt};
use crate::answer::Reading;
use crate::engine::Engine;
use crate::sampler::{Request, Sampler};
use crate::sampling::Sampling;

/// Clients that cannot send a temperature of 0 send a tiny one, by which logits cannot be divided.
const GREEDY_BELOW: f64 = 1e-5;

pub struct Serving {
    model: String,
    /// For whatever a request does not say.
    sampling: Sampling,
    chat: Arc<Chat>,
    key: String,
    sampler: Arc<dyn Sampler>,
    /// The most tokens in a prompt and its answer.
    longest: usize,
    vocabulary: usize,
}

impl Serving {
    pub fn new(config: &Config, tokenizer: Tokenizer, model: &Architecture, engine: &Engine, key: &str) -> Self {
        let chat = Arc::new(Chat::new(tokenizer.with_variables(&config.prompts.variables)));
        Self {
            model: config.model.clone(),
            sampling: Sampling::new(config, &chat),
            chat,
            key: key.to_owned(),
            sampler: match model.short_context() {
                Some(short_context) => Arc::new(Switching { engine: engine.sampler(), short_context }),
                None => engine.sampler(),
            },
            longest: model.context.min(engine.limits().cache_rows),
            vocabulary: model.vocabulary as usize,
        }
    }

    /// The engine's owner must keep calling `step`.
    pub fn into_router(self) -> Router {
        super::allow_many_connections();
        super::router(Arc::new(self))
    }

    /// The ids, and whether the answer starts inside a block of thinking.
    fn encode(&self, input: &Input) -> Result<(Vec<u32>, bool)> {
        let tokenizer = &self.chat.tokenizer;
        let (ids, starts_in_thought) = match input {
            Input::Ids(ids) => (ids.clone(), false),
            Input::Text(text) => (tokenizer.encode(&Prompt::Text(text.clone()))?, false),
            Input::Chat(dialogue) => {
                let text = self.chat.render(dialogue)?;
                (tokenizer.encode_rendered(&text)?, Chat::starts_in_thought(&text))
            }
        };
        check_prompt(&ids, input.images(), self.vocabulary)?;
        Ok((ids, starts_in_thought))
    }
}

impl Backend for Serving {
    type Caller = ();

    const FINISHES_STREAMS: bool = false;

    fn chat(&self) -> &Chat {
        &self.chat
    }

    fn model(&self) -> &str {
        &self.model
    }

    fn caller(&self, key: &str) -> Option<()> {
        bool::from(key.as_bytes().ct_eq(self.key.as_bytes())).then_some(())
    }

    fn longest(&self) -> Option<usize> {
        Some(self.longest)
    }

    async fn answer(&self, (): (), ask: Ask) -> Result<Answered, Refusal> {
        let refuse = |error: anyhow::Error| {
            if error.is::<TooLong>() { Refusal::too_long(error) } else { Refusal::invalid(format!("{error:#}")) }
        };
        let fail = |cause: String| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, "server_error", cause);
        let (prompt, starts_in_thought) = block_in_place(|| self.encode(&ask.input)).map_err(refuse)?;
        let longest = self.longest;
        let max_tokens = ask.max_tokens.unwrap_or(self.sampling.max_tokens).min(longest.saturating_sub(prompt.len()));
        if max_tokens == 0 {
            let length = prompt.len();
            return Err(Refusal::too_long(format!(
                "the prompt has {length} tokens, and {longest} fit with the answer"
            )));
        }
        let seed = Seed::new(ask.seed.map_or_else(getrandom::u64, Ok).map_err(|cause| fail(cause.to_string()))?);
        let temperature = ask.temperature.unwrap_or(self.sampling.temperature);
        let reading = Reading { starts_in_thought, ..ask.reading };
        let sampling = Sampling {
            temperature: if temperature < GREEDY_BELOW { 0.0 } else { temperature },
            max_tokens,
            nucleus: ask.nucleus.or(self.sampling.nucleus),
            alternatives: ask.alternatives,
            stop_ids: [&self.sampling.stop_ids[..], &ask.stop_ids].concat(),
            grammar: block_in_place(|| reading.grammar(&self.chat)).map_err(refuse)?,
            ..self.sampling.clone()
        };
        let request = Request { images: ask.input.images().into(), ..Request::new(prompt.clone(), 1, sampling, seed) };
        let answers = reading.answers(&self.chat, &*self.sampler, request, ask.answers).await;
        Ok(Answered {
            prompt: self.chat.tokenizer.plain_ids(&prompt),
            answers: answers.map_err(|_| fail("the model could not be computed; see the server's output".into()))?,
        })
    }
}
