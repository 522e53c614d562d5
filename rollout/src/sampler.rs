//! The one way to sample: a request of ids goes in, and a reply of ids and log-probabilities comes out.

use std::ops::Range;
use std::sync::{Arc, Weak};

use stagger_common::random::Seed;
use stagger_common::{Content, Image, Task, Version};
use stagger_model::Drawn;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use crate::sampling::{Finish, Sampling};

pub trait Sampler: Send + Sync {
    fn sample(&self, request: Request) -> Pending;
}

/// Gives a reply for each sample, or an error if the sampler has stopped. Dropping it ends the request.
pub type Pending = oneshot::Receiver<Vec<Reply>>;

#[derive(Clone)]
pub struct Request {
    /// It is computed once for all the samples, as far as it is not in the cache.
    pub prompt: Vec<u32>,
    /// Those in the prompt or, for an episode, in its row.
    pub images: Vec<Image>,
    /// Its spans that earlier turns of an episode drew, in order. None holds its last token.
    pub sampled: Vec<Range<usize>>,
    pub samples: usize,
    pub sampling: Sampling,
    /// Sample `i` draws its tokens from branch `i`.
    pub seed: Seed,
    /// Earlier tasks go first, so that a step's samples end before those of later steps.
    pub task: Option<Task>,
    /// Of a [`CacheKey`].
    pub cache: Weak<()>,
    /// Gets each token as it is drawn.
    pub listener: Option<UnboundedSender<Token>>,
}

impl Request {
    pub fn new(prompt: Vec<u32>, samples: usize, sampling: Sampling, seed: Seed) -> Self {
        Self {
            prompt,
            images: Vec::new(),
            sampled: Vec::new(),
            samples,
            sampling,
            seed,
            task: None,
            cache: Weak::new(),
            listener: None,
        }
    }
}

/// While one of these lives, the engine keeps the cache rows of its last request, for as long as it has room.
#[derive(Clone, Default)]
pub struct CacheKey(Arc<()>);

impl CacheKey {
    pub fn watch(&self) -> Weak<()> {
        Arc::downgrade(&self.0)
    }
}

#[derive(Clone, Debug)]
pub struct Token {
    pub drawn: Drawn,
    pub version: Version,
    /// The likeliest in its place, each with its log-probability.
    pub alternatives: Vec<(u32, f32)>,
    /// A grammar refused the model's own draw, and this is from among those that it allows. It is not trained on.
    pub is_forced: bool,
}

#[derive(Clone, Debug)]
pub struct Reply {
    /// Through the stop token, or the token that completes a stop string.
    pub tokens: Vec<Token>,
    /// In a mixture of experts, those of each id that was fed: the prompt, and all but the last of the tokens.
    pub experts: Vec<u8>,
    pub finish: Finish,
    /// How many of the prompt's tokens were in the cache.
    pub cached: usize,
}

impl Reply {
    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.drawn.token).collect()
    }
}

/// Notes how each of these `tokens` was drawn, as the next trained ones of a trajectory.
pub fn note_draws(content: &mut Content, tokens: &[Token]) {
    for Token { drawn, version, .. } in tokens {
        content.logprobs.push(drawn.logprob);
        content.versions.push(version.0);
        content.entropy += drawn.entropy;
    }
}

/// The `experts` of all but the last of so many `ids`, with zeros for the last, which was never fed.
pub fn with_last_token(mut experts: Vec<u8>, ids: usize) -> Vec<u8> {
    experts.resize(experts.len() / (ids - 1) * ids, 0);
    experts
}
