//! An episode as it grows: its ids, its messages and its counts. It decides what each turn is given, and does no I/O.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;
use serde_json::{Value, json};
use stagger_common::{Config, Content, Logged, Trajectory, Transcript};
use stagger_task::{Chat, Dialogue, Exchange, Score, TooLong};

use crate::answer::Answer;
use crate::sampler::{CacheKey, Token, note_draws, with_last_token};

/// Why the model gets no further turn.
#[derive(Debug, thiserror::Error)]
#[error("the episode has reached its limit of {limit} {unit} (`{setting}`)")]
pub struct Limit {
    pub setting: &'static str,
    limit: usize,
    unit: &'static str,
}

/// A run of tokens in which each turn saw all those before it.
#[derive(Clone)]
struct Part {
    ids: Vec<u32>,
    observed: Vec<Range<usize>>,
    sampled: Vec<Token>,
    /// In a mixture of experts, those of all but the last of the ids.
    experts: Vec<u8>,
    last: Exchange,
    cache: CacheKey,
}

/// What a turn will be given. Nothing is recorded until it has been sampled.
pub struct Next {
    pub ids: Vec<u32>,
    /// How many of them are the first prompt of its part.
    pub opening: usize,
    pub cache: CacheKey,
    pub max_tokens: usize,
    pub text: String,
    /// The part that it extends, unless it starts one.
    part: Option<usize>,
    /// Its new observed tokens, as they count against `episodes.max_tokens`.
    cost: usize,
    /// What ends it if it does not stop, unless that is its caller's own limit.
    bound: Option<&'static str>,
}

#[derive(Clone, Default)]
pub struct Record {
    parts: Vec<Part>,
    /// The tokens since the first prompt.
    spent: usize,
    prompt: Vec<Value>,
    /// Each message since then, once.
    messages: Vec<Value>,
    pub counts: Transcript,
    logged: Vec<Logged>,
    /// Why it was lost, or forfeit.
    failure: Option<String>,
    /// Why the rest of its group cannot be trained on either.
    pub voids_group: Option<String>,
    /// If the client left the last turn's stream: what it had asked, and the record before that turn.
    left: Option<(Dialogue, Box<Record>)>,
    /// The turns that were taken back.
    retries: usize,
    limits: BTreeSet<&'static str>,
    /// It ended before the model was done.
    pub is_cut: bool,
    /// The last turn that was asked for lay beyond a limit.
    pub was_refused: bool,
    /// In a deterministic run, an agent asked for a turn while another was under way.
    pub overlapped: bool,
}

const CONTEXT: &str = "max_position_embeddings";

impl Record {
    pub fn has_turns(&self) -> bool {
        !self.parts.is_empty()
    }

    /// How many answers have been sampled.
    pub fn draws(&self) -> u64 {
        u64::from(self.counts.turns) + self.retries as u64
    }

    /// Before a turn is added whose client has hung up.
    pub fn expect_retry(&mut self, dialogue: &Dialogue) {
        self.left = Some((dialogue.clone(), Box::new(self.clone())));
    }

    /// A client that left a stream and asks the same again has no use for the first answer, up to `most` times.
    pub fn take_back_if_retried(&mut self, dialogue: &Dialogue, most: usize) {
        let is_same = |asked: &Dialogue| asked.messages == dialogue.messages && asked.tools == dialogue.tools;
        if let Some((_, before)) = self.left.take().filter(|(asked, _)| is_same(asked) && self.retries < most) {
            *self = Self { retries: self.retries + 1, ..*before };
            // Their rows hold the answer that is taken back.
            self.parts.iter_mut().for_each(|part| part.cache = CacheKey::default());
        }
    }

    /// `context` is the most tokens that the model holds, and `wanted` the caller's own limit. The error may be a
    /// [`Limit`].
    pub fn next(
        &self,
        config: &Config,
        chat: &Chat,
        context: usize,
        dialogue: &Dialogue,
        wanted: usize,
    ) -> Result<Next> {
        let limit = |setting, limit, unit| anyhow::Error::from(Limit { setting, limit, unit });
        if self.counts.turns as usize >= config.max_turns {
            return Err(limit("max_turns", config.max_turns, "turns"));
        }
        let text = chat.render(dialogue)?;
        let found = self.place(chat, dialogue, &text);
        let (part, ids) =
            found.map_err(|error| if error.is::<TooLong>() { limit(CONTEXT, context, "tokens") } else { error })?;
        anyhow::ensure!(ids.len() > 1, "the chat template writes under two tokens for these messages");
        let (opening, cost) = match (part.map(|part| &self.parts[part]), self.parts.first()) {
            (Some(part), _) => (part.observed[0].end, ids.len() - part.ids.len()),
            // What a new part shares with the first prompt, such as the list of tools, is not counted again.
            (None, Some(first)) => {
                let shared = first.ids[..first.observed[0].end].iter().zip(&ids).take_while(|(a, b)| a == b).count();
                (ids.len(), ids.len() - shared)
            }
            (None, None) if ids.len() > config.prompts.max_tokens => {
                return Err(limit("prompts.max_tokens", config.prompts.max_tokens, "tokens in its first prompt"));
            }
            (None, None) => (ids.len(), 0),
        };
        let rooms = [
            (config.max_new_tokens, "max_new_tokens", config.max_new_tokens),
            (config.longest_sample().saturating_sub(self.spent + cost), "episodes.max_tokens", config.longest_sample()),
            (context.saturating_sub(ids.len()), CONTEXT, context),
        ];
        let (room, setting, size) = rooms.into_iter().min_by_key(|(room, ..)| *room).expect("there are three");
        if room == 0 {
            return Err(limit(setting, size, "tokens"));
        }
        let cache = part.map(|part| self.parts[part].cache.clone()).unwrap_or_default();
        let bound = (room <= wanted).then_some(setting);
        Ok(Next { ids, opening, cache, max_tokens: room.min(wanted), text, part, cost, bound })
    }

    /// The newest part that these messages extend, if any, and all their ids.
    fn place(&self, chat: &Chat, dialogue: &Dialogue, text: &str) -> Result<(Option<usize>, Vec<u32>)> {
        for (index, part) in self.parts.iter().enumerate().rev() {
            if let Some(added) = chat.extension(&part.last, dialogue, text)? {
                return Ok((Some(index), [&part.ids[..], &added].concat()));
            }
        }
        Ok((None, chat.tokenizer.encode_rendered(text)?))
    }

    /// `message` is the answer as rewards will see it.
    pub fn add(&mut self, next: Next, dialogue: &Dialogue, answer: &Answer, message: Value) {
        let asked = &dialogue.messages;
        if self.has_turns() {
            let earlier = &self.parts[next.part.unwrap_or(self.parts.len() - 1)].last;
            let is_same = |(a, b): &(&Value, &Value)| a["role"] == b["role"] && a["content"] == b["content"];
            // A history that was trimmed still has the last answer, and all that is new comes after that.
            let after_answer = asked.iter().rposition(|message| is_same(&(message, &earlier.answer))).map(|at| at + 1);
            let shared = || earlier.asked.iter().zip(asked).take_while(is_same).count();
            let known = if next.part.is_some() {
                (earlier.asked.len() + 1).min(asked.len())
            } else {
                after_answer.unwrap_or_else(shared)
            };
            self.messages.extend_from_slice(&asked[known..]);
        } else {
            self.prompt.clone_from(asked);
        }
        self.messages.push(message);

        let last =
            Exchange { asked: asked.clone(), prompt: next.text, sampled: answer.reply.ids(), answer: answer.message() };
        let ids = [&next.ids[..], &last.sampled].concat();
        let mut part =
            Part { ids, observed: Vec::new(), sampled: Vec::new(), experts: Vec::new(), last, cache: next.cache };
        let mut start = 0;
        if let Some(earlier) = next.part.map(|index| &mut self.parts[index]) {
            start = earlier.ids.len();
            part.observed = std::mem::take(&mut earlier.observed);
            part.experts = std::mem::take(&mut earlier.experts);
            part.sampled = std::mem::take(&mut earlier.sampled);
        }
        part.observed.push(start..next.ids.len());
        // Earlier turns keep the experts that they were sampled through, even if they have been computed again since.
        part.experts.extend(answer.reply.experts.iter().skip(part.experts.len()));
        part.sampled.extend_from_slice(&answer.reply.tokens);
        match next.part {
            Some(index) => self.parts[index] = part,
            None => self.parts.push(part),
        }

        self.spent += next.cost + answer.reply.tokens.len();
        self.counts.turns += 1;
        self.counts.answer.clone_from(&answer.said.content);
        let is_malformed = answer.said.malformed.is_some() && !answer.is_cut();
        self.counts.tool_calls += answer.said.calls.len() as u32 + u32::from(is_malformed);
        self.counts.tool_errors += u32::from(is_malformed);
        let reached = next.bound.filter(|_| answer.is_cut());
        self.is_cut = reached.is_some();
        self.was_refused = false;
        self.limits.extend(reached);
    }

    pub fn reach(&mut self, setting: &'static str) {
        self.limits.insert(setting);
    }

    /// Replies that the model had no turn left to read. Rewards still see them.
    pub fn add_unread(&mut self, dialogue: &Dialogue) {
        let read = self.parts.last().map_or(usize::MAX, |part| part.last.asked.len() + 1);
        self.messages.extend_from_slice(dialogue.messages.get(read..).unwrap_or_default());
    }

    /// What its agent or its environment gave.
    pub fn score(&mut self, Score { value, logged }: Score) {
        self.counts.own_reward = value;
        self.logged = logged;
    }

    /// The episode then ranks last in its group.
    pub fn forfeit(mut self, failure: String) -> Self {
        self.counts.is_forfeit = true;
        Self { failure: Some(failure), ..self }
    }

    /// The episode then gets no reward.
    pub fn lost(mut self, failure: Option<String>) -> Self {
        self.counts.is_lost = true;
        Self { failure, ..self }
    }

    pub fn into_trajectory(self) -> Result<Trajectory> {
        let mut content = Content::default();
        let mut experts = Vec::new();
        for part in self.parts {
            experts.extend(with_last_token(part.experts, part.ids.len()));
            content.push_part(&part.ids, part.observed);
            note_draws(&mut content, &part.sampled);
        }
        let mut sample = Trajectory::new(Content { experts: experts.into(), ..content })?;
        sample.truncated = self.is_cut;
        sample.logged = self.logged;
        self.failure.into_iter().for_each(|failure| sample.set_error(failure));
        sample.episode = Some(Transcript {
            limits: self.limits.into_iter().map(str::to_owned).collect(),
            prompt: json!(self.prompt).to_string(),
            messages: json!(self.messages).to_string(),
            ..self.counts
        });
        Ok(sample)
    }
}
