//! An episode as it grows: its ids, its messages and its counts. It decides what each turn is given, and does no I/O.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;
use serde_json::{Value, json};
use stagger_common::{Content, Image, Logged, Trajectory, Transcript};
use stagger_task::vision::marker::as_tags;
use stagger_task::{Chat, Dialogue, Exchange, Prompt, Score, TooLong};

use super::Stage;
use super::part::Part;
use crate::answer::Answer;
use crate::endpoint::{Input, check_prompt};
use crate::sampler::CacheKey;

/// Why the model gets no further turn.
#[derive(Debug, thiserror::Error)]
#[error("the episode has reached its limit of {limit} {unit} (`{setting}`)")]
pub struct Limit {
    pub setting: &'static str,
    limit: usize,
    unit: &'static str,
}

/// What a turn will be given. Nothing is recorded until it has been sampled.
pub struct Next {
    pub ids: Vec<u32>,
    /// The spans of those that earlier turns drew.
    pub sampled: Vec<Range<usize>>,
    pub cache: CacheKey,
    /// For each answer.
    pub max_tokens: usize,
    pub text: String,
    /// For the record. A client that sends ids or a plain text has none, so what it added stands as the user's.
    messages: Vec<Value>,
    /// The part that it extends, unless it starts one.
    part: Option<usize>,
    /// Its new observed tokens, as they count against `episodes.max_tokens`.
    cost: usize,
    /// What ends it if it does not stop, unless that is its caller's own limit.
    bound: Option<&'static str>,
}

/// A turn's prompt, and the newest part that it extends, if any.
struct Placed {
    part: Option<usize>,
    ids: Vec<u32>,
    text: String,
    messages: Vec<Value>,
}

#[derive(Clone, Default)]
pub struct Record {
    parts: Vec<Part>,
    /// The tokens since the first prompt.
    spent: usize,
    prompt: Vec<Value>,
    /// Each message since then, once.
    messages: Vec<Value>,
    /// All that it was shown.
    pub images: Vec<Image>,
    pub counts: Transcript,
    logged: Vec<Logged>,
    /// Why it was lost, or forfeit.
    failure: Option<String>,
    /// Why the rest of its group cannot be trained on either.
    pub voids_group: Option<String>,
    /// If the client left the last turn's stream: what it had asked, and the record before that turn.
    left: Option<(Input, Box<Record>)>,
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

    pub fn is_all_forced(&self) -> bool {
        self.has_turns() && self.parts.iter().all(Part::is_all_forced)
    }

    /// How many turns have been sampled.
    pub fn draws(&self) -> u64 {
        u64::from(self.counts.turns) + self.retries as u64
    }

    /// Before a turn is added whose client has hung up.
    pub fn expect_retry(&mut self, input: &Input) {
        self.left = Some((input.clone(), Box::new(self.clone())));
    }

    /// A client that left a stream and asks the same again has no use for the first answer, up to `most` times.
    pub fn take_back_if_retried(&mut self, input: &Input, most: usize) {
        if let Some((_, before)) = self.left.take().filter(|(asked, _)| asked == input && self.retries < most) {
            *self = Self { retries: self.retries + 1, ..*before };
            // Their rows hold the answer that is taken back.
            self.parts.iter_mut().for_each(|part| part.cache = CacheKey::default());
        }
    }

    /// For so many `answers`, of which the caller wants at most `wanted` tokens each. The error may be a [`Limit`].
    pub fn next(&self, stage: &Stage, input: &Input, answers: usize, wanted: usize) -> Result<Next> {
        let &Stage { ref config, ref chat, context, vocabulary, .. } = stage;
        let limit = |setting, limit, unit| anyhow::Error::from(Limit { setting, limit, unit });
        if self.counts.turns as usize >= config.max_turns {
            return Err(limit("max_turns", config.max_turns, "turns"));
        }
        let placed = match input {
            Input::Chat(dialogue) => self.place_messages(chat, dialogue),
            Input::Text(text) => {
                chat.tokenizer.encode(&Prompt::Text(text.clone())).map(|ids| self.place_ids(chat, ids))
            }
            Input::Ids(ids) => Ok(self.place_ids(chat, ids.clone())),
        };
        let Placed { part, ids, text, messages } =
            placed.map_err(|error| if error.is::<TooLong>() { limit(CONTEXT, context, "tokens") } else { error })?;
        check_prompt(&ids, input.images(), vocabulary)?;
        if !self.has_turns() && ids.len() > config.prompts.max_tokens {
            return Err(limit("prompts.max_tokens", config.prompts.max_tokens, "tokens in its first prompt"));
        }
        // What a new part shares with an earlier one is computed once, and so counts once.
        let shared = |part: &Part| part.ids.iter().zip(&ids).take_while(|(a, b)| a == b).count();
        let cost = self.parts.iter().map(shared).max().map_or(0, |shared| ids.len() - shared);
        let rooms = [
            (config.max_new_tokens, "max_new_tokens", config.max_new_tokens),
            (
                config.longest_sample().saturating_sub(self.spent + cost) / answers,
                "episodes.max_tokens",
                config.longest_sample(),
            ),
            (context.saturating_sub(ids.len()), CONTEXT, context),
        ];
        let (room, setting, size) = rooms.into_iter().min_by_key(|(room, ..)| *room).expect("there are three");
        if room == 0 {
            return Err(limit(setting, size, "tokens"));
        }
        let earlier = part.map(|part| &self.parts[part]);
        let (cache, sampled) = earlier.map(|part| (part.cache.clone(), part.turns.clone())).unwrap_or_default();
        let bound = (room <= wanted).then_some(setting);
        Ok(Next { ids, sampled, cache, max_tokens: room.min(wanted), text, messages, part, cost, bound })
    }

    fn place_messages(&self, chat: &Chat, dialogue: &Dialogue) -> Result<Placed> {
        let (text, messages) = (chat.render(dialogue)?, dialogue.messages.clone());
        for (index, part) in self.parts.iter().enumerate().rev() {
            if let Some(added) = chat.extension(&part.last, dialogue, &text)? {
                return Ok(Placed { part: Some(index), ids: [&part.ids[..], &added].concat(), text, messages });
            }
        }
        Ok(Placed { part: None, ids: chat.tokenizer.encode_rendered(&text)?, text, messages })
    }

    fn place_ids(&self, chat: &Chat, ids: Vec<u32>) -> Placed {
        let part = self.parts.iter().rposition(|part| ids.len() > part.ids.len() && ids.starts_with(&part.ids));
        let (mut messages, mut known) = (Vec::new(), 0);
        if let Some(Part { ids, last, .. }) = part.map(|part| &self.parts[part]) {
            (messages, known) = ([&last.asked[..], std::slice::from_ref(&last.answer)].concat(), ids.len());
        }
        messages.push(json!({"role": "user", "content": chat.tokenizer.show(&ids[known..])}));
        Placed { part, text: chat.tokenizer.show(&ids), ids, messages }
    }

    /// The first of the `answers` goes on with the turn's part, and each other starts one. `echo` gives one as it is
    /// expected to come back in the next turn's messages.
    pub fn add(&mut self, next: Next, answers: &[Answer], echo: fn(&Answer) -> Value) {
        let asked = &next.messages;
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
        self.spent += next.cost;
        self.counts.turns += 1;
        self.counts.answer.clone_from(&answers[0].said.content);
        if next.part.is_none() {
            // A history that was rewritten is seldom taken up again, and its rows would crowd out those that will be.
            // They stay in the prefix cache.
            self.parts.iter_mut().for_each(|part| part.cache = CacheKey::default());
        }
        let mut earlier = next.part.map(|index| self.parts.remove(index));
        let mut cache = Some(next.cache);
        for (choice, answer) in answers.iter().enumerate() {
            self.messages.push(answer.parted_message());
            let last = Exchange {
                asked: asked.clone(),
                prompt: next.text.clone(),
                sampled: answer.reply.ids(),
                answer: echo(answer),
            };
            let part =
                Part::with_turn(earlier.take(), &next.ids, &answer.reply, last, cache.take().unwrap_or_default());
            self.parts.insert(next.part.filter(|_| choice == 0).unwrap_or(self.parts.len()), part);
            self.spent += answer.reply.tokens.len();
            let is_malformed = answer.said.malformed.is_some() && !answer.is_cut();
            self.counts.tool_calls += answer.said.calls.len() as u32 + u32::from(is_malformed);
            self.counts.tool_errors += u32::from(is_malformed);
        }
        let reached = next.bound.filter(|_| answers.iter().all(Answer::is_cut));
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
        self.parts.into_iter().for_each(|part| part.add_to(&mut content, &mut experts));
        let mut sample = Trajectory::new(Content { experts: experts.into(), ..content })?;
        sample.truncated = self.is_cut;
        sample.logged = self.logged;
        sample.images = self.images;
        self.failure.into_iter().for_each(|failure| sample.set_error(failure));
        sample.episode = Some(Transcript {
            limits: self.limits.into_iter().map(str::to_owned).collect(),
            prompt: as_tags(&json!(self.prompt).to_string()).into(),
            messages: as_tags(&json!(self.messages).to_string()).into(),
            ..self.counts
        });
        Ok(sample)
    }
}
