//! How a conversation, on any thread, asks the engine for one turn.

use std::sync::mpsc::Sender;
use std::sync::{Arc, Weak};

use stagger_common::{Task, Version};
use stagger_model::Drawn;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::{Nucleus, Request};

/// While one of these lives, the engine keeps the cache rows of its last turn, for as long as it has room.
#[derive(Clone, Default)]
pub struct CacheKey(Arc<()>);

impl CacheKey {
    pub fn watch(&self) -> Weak<()> {
        Arc::downgrade(&self.0)
    }
}

/// What a request for one sample has besides its prompt, when it is a turn.
#[derive(Clone, Default)]
pub struct Turn {
    /// The tokens between the prompt and those to be sampled. They take the decode path, however often they are computed,
    /// so no bit depends on whether they were still in the cache. A turn that has some shares its prompt with others.
    pub history: Vec<u32>,
    /// Of a [`CacheKey`].
    pub key: Weak<()>,
    pub max_tokens: usize,
    pub nucleus: Option<Nucleus>,
    /// How many of the likeliest tokens to report beside each one.
    pub alternatives: usize,
    /// Earlier tasks go first, so that a step's episodes end before those of later steps.
    pub task: Option<Task>,
}

#[derive(Clone, Debug)]
pub struct Token {
    pub drawn: Drawn,
    pub version: Version,
    /// Each with its log-probability.
    pub alternatives: Vec<(u32, f32)>,
    /// In a mixture of experts, those of the token before it. A turn's first token has those of all before it.
    pub experts: Vec<u8>,
}

pub struct TurnRequest {
    pub request: Request,
    pub turn: Turn,
    pub tokens: UnboundedSender<Token>,
}

#[derive(Clone)]
pub struct Sampler(pub Sender<TurnRequest>);

impl Sampler {
    /// The tokens come as they are drawn, through a stop token or the limit. Dropping the receiver ends the turn.
    pub fn start(&self, request: Request, turn: Turn) -> UnboundedReceiver<Token> {
        let (tokens, receiver) = unbounded_channel();
        // If the engine has gone, the receiver says so by giving nothing.
        let _ = self.0.send(TurnRequest { request, turn, tokens });
        receiver
    }
}
