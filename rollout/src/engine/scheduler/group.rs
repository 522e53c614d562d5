//! A request and its samples, while the engine has them.

use std::ops::Range;

use stagger_common::image::is_image;
use stagger_common::{Placed, Version};
use stagger_task::Grammar;
use tokio::sync::oneshot;

use crate::engine::rows::Path;
use crate::sampler::{Pending, Reply, Request, Token};
use crate::sampling::Finish;

/// Where bits must repeat, these mark a token in the prefix cache: one that was sampled, and the last before such a one.
const SAMPLED: u64 = 1 << 32;
const ENDS_PROMPT: u64 = 1 << 33;
/// An image's token is known there by the image's whole key, and not by its short id.
const IMAGE: u64 = 1 << 63;

pub struct Group {
    pub request: Request,
    pub(super) replies: oneshot::Sender<Vec<Reply>>,
    /// It takes LongRoPE's long factors.
    pub is_long: bool,
    pub images: Vec<Placed>,
    /// No pass may take only some of an image's tokens.
    pub reads_images_whole: bool,
    /// The weights that began to read its prompt. Its first tokens count as theirs.
    pub began_with: Option<Version>,
    /// How many of its prompt's tokens were in the cache when it started.
    pub(super) cached: usize,
    /// Lengths after which a recurrent state should be left, since others will go on from there.
    pub(super) forks: Vec<usize>,
    pub sequences: Vec<Sequence>,
}

pub struct Sequence {
    /// Those that it has drawn, and their ids.
    pub tokens: Vec<Token>,
    pub ids: Vec<u32>,
    /// The experts of its prompt's tokens and of its own, as far as they have been read from the cache.
    pub experts: Vec<u8>,
    /// Its lane in a decode step whose tokens have not reached the host yet.
    pub awaited_lane: Option<usize>,
    /// What it may draw next, if the request has a grammar.
    pub grammar: Option<Grammar>,
    pub(super) state: State,
}

pub(super) enum State {
    /// It has no rows, because it has not started or has had to give them up.
    Paused,
    /// The group's first sequence is reading the prompt, and this will share its rows.
    Following {
        table: u32,
    },
    Running {
        table: u32,
        path: Path,
    },
    Ended(Finish),
}

impl Sequence {
    /// Of a running sequence.
    pub fn table_and_path(&self) -> (usize, &Path) {
        let State::Running { table, path } = &self.state else { panic!("the sequence is not running") };
        (*table as usize, path)
    }

    pub(super) fn path(&self) -> Option<&Path> {
        if let State::Running { path, .. } = &self.state { Some(path) } else { None }
    }
}

impl Group {
    pub fn new(request: Request) -> (Self, Pending) {
        let sequence = |_| Sequence {
            tokens: Vec::new(),
            ids: Vec::new(),
            experts: Vec::new(),
            awaited_lane: None,
            grammar: request.sampling.grammar.clone(),
            state: State::Paused,
        };
        let sequences = (0..request.samples).map(sequence).collect();
        let (replies, pending) = oneshot::channel();
        let images = Placed::all(&request.prompt, &request.images).expect("a request has all its images");
        (
            Self {
                request,
                replies,
                images,
                reads_images_whole: false,
                is_long: false,
                began_with: None,
                cached: 0,
                forks: Vec::new(),
                sequences,
            },
            pending,
        )
    }

    /// How many of a sequence's tokens must be in the cache before it decodes. The last that it drew is fed by that step.
    pub(super) fn to_read(&self, index: usize) -> usize {
        self.request.prompt.len() + self.sequences[index].ids.len().saturating_sub(1)
    }

    pub(super) fn is_reading(&self, index: usize) -> bool {
        self.sequences[index].path().is_some_and(|path| path.computed < self.to_read(index))
    }

    /// Of a sequence's tokens from the prompt's first, the one at this position. One that is still on the device is 0.
    pub fn token(&self, index: usize, at: usize) -> u32 {
        let prompt = &self.request.prompt;
        prompt.get(at).or_else(|| self.sequences[index].ids.get(at - prompt.len())).copied().unwrap_or_default()
    }

    /// Whether the token at this position was drawn by the model, now or in an earlier turn.
    pub(super) fn is_sampled(&self, at: usize) -> bool {
        let Request { prompt, sampled, .. } = &self.request;
        at >= prompt.len()
            || sampled.get(sampled.partition_point(|span| span.end <= at)).is_some_and(|span| span.start <= at)
    }

    /// That token as the prefix cache knows it. The two passes round differently, so where bits must be `exact` a row is
    /// found only by those who would have computed it in the same way.
    pub(super) fn key(&self, index: usize, at: usize, exact: bool) -> u64 {
        let token = self.token(index, at);
        if is_image(token) {
            return IMAGE | self.images[self.images.partition_point(|own| own.start <= at) - 1].image.key;
        }
        let token = u64::from(token);
        if exact && self.is_sampled(at) {
            token | SAMPLED
        } else if exact && self.is_sampled(at + 1) {
            token | ENDS_PROMPT
        } else {
            token
        }
    }

    /// The nearest places to `at`, down and up, where a pass may end. They differ only within an image that is read whole.
    pub(super) fn cuts_around(&self, at: usize) -> Range<usize> {
        let mut images = self.images.iter().filter(|_| self.reads_images_whole).map(Placed::positions);
        images.find(|own| own.start < at && at < own.end).unwrap_or(at..at)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.sequences.iter().all(|sequence| matches!(sequence.state, State::Ended(_)))
    }

    /// Once it has ended.
    pub(super) fn reply(self) {
        let reply = |Sequence { tokens, experts, state, .. }| {
            let State::Ended(finish) = state else { return None };
            Some(Reply { tokens, experts, finish, cached: self.cached })
        };
        // Its caller may have just left.
        let _ = self.replies.send(self.sequences.into_iter().filter_map(reply).collect());
    }
}
