//! A run of an episode's tokens in which each turn saw all those before it.

use std::ops::Range;

use stagger_common::Content;
use stagger_task::Exchange;

use crate::sampler::{CacheKey, Reply, Token, note_draws, with_last_token};

#[derive(Clone)]
pub struct Part {
    pub ids: Vec<u32>,
    /// Where the model's turns lie among those, and all their tokens.
    pub turns: Vec<Range<usize>>,
    sampled: Vec<Token>,
    /// In a mixture of experts, those of all but the last of the ids.
    experts: Vec<u8>,
    pub last: Exchange,
    pub cache: CacheKey,
}

impl Part {
    /// After the `earlier` turns of this part, if it has any. The model was given the `prompt`, which starts with those.
    pub fn with_turn(earlier: Option<Self>, prompt: &[u32], reply: &Reply, last: Exchange, cache: CacheKey) -> Self {
        let (mut turns, mut sampled, mut experts) =
            earlier.map(|own| (own.turns, own.sampled, own.experts)).unwrap_or_default();
        turns.push(prompt.len()..prompt.len() + reply.tokens.len());
        sampled.extend_from_slice(&reply.tokens);
        // Earlier turns keep the experts that they were sampled through, even if they have been computed again since.
        experts.extend(reply.experts.iter().skip(experts.len()));
        Self { ids: [prompt, &reply.ids()].concat(), turns, sampled, experts, last, cache }
    }

    pub fn is_all_forced(&self) -> bool {
        self.sampled.iter().all(|token| token.is_forced)
    }

    /// Adds it to a trajectory's `content` and `experts`, through its last trained token. A token that a grammar forced
    /// counts as observed.
    pub fn add_to(self, content: &mut Content, experts: &mut Vec<u8>) {
        let own = self.turns.into_iter().flatten().zip(self.sampled).filter(|(_, token)| !token.is_forced);
        let (places, trained): (Vec<usize>, Vec<Token>) = own.unzip();
        let Some(end) = places.last().map(|last| last + 1) else { return };
        let after = [0].into_iter().chain(places.iter().map(|place| place + 1));
        content.push_part(&self.ids[..end], after.zip(&places).map(|(start, end)| start..*end));
        note_draws(content, &trained);
        let all = with_last_token(self.experts, self.ids.len());
        experts.extend(&all[..all.len() / self.ids.len() * end]);
    }
}
