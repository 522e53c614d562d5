//! Decides which sequences run, and which cache rows they have. It holds no tensors.
//!
//! A group shares its prompt's rows, and a sequence takes one more row with each token. Nothing is set aside for
//! tokens that may never come. When the rows run out, the youngest sequences are paused: they give their rows up, keep
//! their tokens, and are computed again when there is room. So the oldest always moves on, and every request ends.
//!
//! An episode's turn is a group of one. It leaves its rows behind for the next turn, and those are the first to go.

use std::collections::VecDeque;
use std::sync::Weak;

use anyhow::{Result, ensure};
use tokio::sync::oneshot;

use super::limits::Limits;
use super::pool::{Pool, RowCount, RowPool};
use super::rows::{Kept, PromptId, Rows};
use crate::sampler::{Pending, Reply, Request, Token};
use crate::sampling::Finish;

/// No more sequences start in one step once it has this many tokens, which bounds its memory.
pub const PREFILL_TOKENS: usize = 1024;
/// A paused sequence goes on only if all can then grow by this many tokens, so that it is not paused again at once.
const HEADROOM: usize = 16;

/// A request, with its samples.
pub struct Group {
    pub request: Request,
    replies: oneshot::Sender<Vec<Reply>>,
    /// Absent while none of its sequences is running.
    prompt: Option<PromptId>,
    pub sequences: Vec<Sequence>,
}

pub struct Sequence {
    /// All that follow its prompt: the history, and then those that it has drawn.
    pub ids: Vec<u32>,
    /// Those that it has drawn.
    pub tokens: Vec<Token>,
    /// How many of its rows were still in the cache when it last started.
    pub reused: usize,
    /// The experts of its prompt's tokens and of its own, as far as they have been read from the cache.
    pub experts: Vec<u8>,
    /// Its lane in a decode step whose tokens have not reached the host yet.
    pub awaited_lane: Option<usize>,
    state: State,
}

enum State {
    /// Its table lists the prompt's rows and then `rows`, which are those of the tokens that were fed.
    Running {
        table: u32,
        rows: Vec<u32>,
    },
    Paused,
    Ended(Finish),
}

/// A sequence, until the next call of [`Scheduler::reply_to_ended`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub group: usize,
    pub index: usize,
}

/// Sequences that were just given rows, and the groups whose prompts were.
#[derive(Default)]
pub struct Starting {
    pub groups: Vec<usize>,
    pub sequences: Vec<Place>,
    pub tokens: usize,
}

pub struct Scheduler {
    lanes: usize,
    alone: bool,
    pub rows: Rows,
    /// Each running sequence has one.
    tables: Pool,
    waiting: VecDeque<Group>,
    /// From the oldest to the youngest.
    pub groups: Vec<Group>,
    paused: usize,
    /// How often a sequence has been paused.
    pub pauses: u64,
}

impl Sequence {
    /// Of a running sequence.
    pub fn table_and_rows(&self) -> (usize, &[u32]) {
        let State::Running { table, rows } = &self.state else { panic!("the sequence is not running") };
        (*table as usize, rows)
    }

    fn into_reply(self) -> Option<Reply> {
        let State::Ended(finish) = self.state else { return None };
        Some(Reply { tokens: self.tokens, experts: self.experts, finish })
    }

    fn has_ended(&self) -> bool {
        matches!(self.state, State::Ended(_))
    }

    fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }
}

impl Group {
    pub fn new(request: Request) -> (Self, Pending) {
        let sequence = |_| Sequence {
            ids: request.history.clone(),
            tokens: Vec::new(),
            reused: 0,
            experts: Vec::new(),
            awaited_lane: None,
            state: State::Paused,
        };
        let (replies, pending) = oneshot::channel();
        (Self { sequences: (0..request.samples).map(sequence).collect(), request, replies, prompt: None }, pending)
    }

    /// Without a history, its first token needs the logits of its own prefill.
    fn shares_prompt(&self) -> bool {
        !self.request.history.is_empty()
    }

    /// The free rows that it takes to start one of its sequences.
    fn needs(&self, index: usize, rows: &mut Rows, may_share: bool) -> RowCount {
        let prompt = &self.request.prompt;
        let tokens = &self.sequences[index].ids;
        if let Some(kept) = rows.trim_kept(&self.request.cache, prompt, &tokens[..tokens.len().saturating_sub(1)]) {
            let has = kept.rows.len();
            return rows.pool.for_growth(has, tokens.len() - has);
        }
        let has_prompt =
            self.prompt.is_some() || (may_share && self.shares_prompt() && rows.open_prompt(prompt).is_some());
        rows.pool.for_growth(0, tokens.len()) + rows.pool.for_prompt(if has_prompt { 0 } else { prompt.len() })
    }

    /// Whether that many are free and `more` besides, once waiting episodes have given theirs up.
    fn finds_room(&self, index: usize, more: RowCount, rows: &mut Rows, may_share: bool) -> bool {
        loop {
            let needed = self.needs(index, rows, may_share) + more;
            if rows.pool.has(needed) || !rows.evict(&self.request.cache) {
                return rows.pool.has(needed);
            }
        }
    }
}

impl Scheduler {
    pub fn new(limits: &Limits, pool: RowPool) -> Self {
        Self {
            lanes: limits.lanes,
            alone: limits.alone,
            rows: Rows::new(pool),
            tables: Pool::new(limits.lanes),
            waiting: VecDeque::new(),
            groups: Vec::new(),
            paused: 0,
            pauses: 0,
        }
    }

    pub fn submit(&mut self, group: Group) {
        self.waiting.insert(self.waiting.partition_point(|other| other.request.task <= group.request.task), group);
    }

    /// Ends the requests that nobody waits for any more, and frees the rows of episodes that are over.
    pub fn sweep(&mut self) {
        self.waiting.retain(|group| !group.replies.is_closed());
        for group in (0..self.groups.len()).rev() {
            if !self.groups[group].replies.is_closed() {
                continue;
            }
            for index in 0..self.groups[group].sequences.len() {
                self.paused -= usize::from(matches!(self.groups[group].sequences[index].state, State::Paused));
                self.end(Place { group, index }, Finish::Stop);
            }
            self.groups.remove(group);
        }
        self.rows.forget_ended_episodes();
    }

    /// Of a group that is running.
    pub fn prompt_rows(&self, group: usize) -> &[u32] {
        self.rows.of_prompt(self.groups[group].prompt.expect("a running group has its prompt"))
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.groups.is_empty()
    }

    /// Lanes that no request has claimed. There are none while the cache is too full for those that have.
    pub fn free_lanes(&self) -> usize {
        let waiting: usize = self.waiting.iter().map(|group| group.request.samples).sum();
        if self.paused > 0 { 0 } else { self.tables.free().saturating_sub(waiting) }
    }

    pub fn sequence(&mut self, place: Place) -> &mut Sequence {
        &mut self.groups[place.group].sequences[place.index]
    }

    /// Gives rows to the paused sequences that fit or, if none is paused, to the waiting requests that do.
    pub fn start(&mut self) -> Starting {
        let mut starting = Starting::default();
        if self.paused > 0 {
            self.resume(&mut starting);
        } else {
            self.admit(&mut starting);
        }
        starting
    }

    fn resume(&mut self, starting: &mut Starting) {
        for place in self.places(|sequence| matches!(sequence.state, State::Paused)) {
            let headroom = self.for_running(HEADROOM);
            if starting.tokens >= PREFILL_TOKENS
                || !self.groups[place.group].finds_room(place.index, headroom, &mut self.rows, !self.alone)
            {
                return;
            }
            self.paused -= 1;
            self.run(place, starting);
        }
    }

    fn admit(&mut self, starting: &mut Starting) {
        while let Some(next) = self.waiting.front()
            && let samples = next.request.samples
            && samples <= self.tables.free()
            && starting.tokens < PREFILL_TOKENS
            && !(self.alone && self.running() > 0)
            && let first = self.rows.pool.for_growth(0, 1)
            && let own = if next.shares_prompt() {
                RowCount::default()
            } else {
                RowCount { rows: samples, recent: samples * first.recent }
            }
            && let next_step = if self.running() > 0 { self.for_running(1) + own } else { RowCount::default() }
            && next.finds_room(0, next_step, &mut self.rows, !self.alone)
        {
            let group = self.groups.len();
            self.groups.extend(self.waiting.pop_front());
            (0..samples).for_each(|index| self.run(Place { group, index }, starting));
        }
    }

    /// Gives a sequence a table, and rows for all its tokens but the last, which the next decode step feeds.
    fn run(&mut self, place: Place, starting: &mut Starting) {
        let group = &mut self.groups[place.group];
        let mut rows = Vec::new();
        let shares = group.shares_prompt() && !self.alone;
        if let Some(kept) = self.rows.take_kept(&group.request.cache) {
            group.prompt = Some(kept.prompt);
            rows = kept.rows;
        } else if shares && let Some(open) = self.rows.open_prompt(&group.request.prompt) {
            group.prompt = Some(self.rows.share_prompt(open));
        } else if group.prompt.is_none() {
            group.prompt = Some(self.rows.new_prompt(&group.request.prompt, shares));
            starting.groups.push(place.group);
            starting.tokens += group.request.prompt.len();
        }
        let sequence = &mut group.sequences[place.index];
        sequence.reused = rows.len();
        (rows.len()..sequence.ids.len().saturating_sub(1)).for_each(|_| self.rows.pool.grow(&mut rows));
        starting.tokens += rows.len() - sequence.reused;
        starting.sequences.push(place);
        sequence.state = State::Running { table: self.tables.take(), rows };
    }

    /// Whether all running sequences can take one more row, once waiting episodes have given theirs up.
    pub fn finds_room_to_grow(&mut self) -> bool {
        while !self.rows.pool.has(self.for_running(1)) {
            if !self.rows.evict(&Weak::new()) {
                return false;
            }
        }
        true
    }

    /// Gives each sequence of the next decode step one more row, after pausing as many as it takes.
    pub fn grow(&mut self) -> Result<Vec<Place>> {
        let mut places = self.running_places();
        while !self.finds_room_to_grow() {
            self.stop(places.pop().expect("there are more than none"), State::Paused);
            self.paused += 1;
            self.pauses += 1;
        }
        ensure!(!places.is_empty(), "a request is larger than the whole engine");
        for place in &places {
            if let State::Running { rows, .. } = &mut self.groups[place.group].sequences[place.index].state {
                self.rows.pool.grow(rows);
            }
        }
        Ok(places)
    }

    pub fn end(&mut self, place: Place, finish: Finish) {
        self.stop(place, State::Ended(finish));
    }

    /// Answers each request whose sequences have all ended.
    pub fn reply_to_ended(&mut self) {
        for group in self.groups.extract_if(.., |group| group.sequences.iter().all(Sequence::has_ended)) {
            // Its caller may have just left.
            let _ = group.replies.send(group.sequences.into_iter().filter_map(Sequence::into_reply).collect());
        }
    }

    fn stop(&mut self, place: Place, state: State) {
        let group = &mut self.groups[place.group];
        // Where bits depend on the batch, rows that were kept would differ from rows that were computed again.
        let may_keep = matches!(state, State::Ended(_)) && !self.alone;
        let key = group.request.cache.clone();
        let sequence = &mut group.sequences[place.index];
        sequence.awaited_lane = None;
        if let State::Running { table, rows } = std::mem::replace(&mut sequence.state, state) {
            self.tables.give_back(&[table]);
            match group.prompt.take_if(|_| may_keep && key.strong_count() > 0) {
                Some(prompt) => self.rows.keep(Kept { key, prompt, tokens: sequence.ids[..rows.len()].to_vec(), rows }),
                None => self.rows.pool.give_back(&rows),
            }
        }
        if let Some(prompt) = group.prompt.take_if(|_| !group.sequences.iter().any(Sequence::is_running)) {
            self.rows.release_prompt(prompt);
        }
    }

    /// What the running sequences take if each grows by so many tokens.
    fn for_running(&self, tokens: usize) -> RowCount {
        let running = self.groups.iter().flat_map(|group| &group.sequences).filter(|sequence| sequence.is_running());
        running.fold(RowCount::default(), |room, own| {
            room + self.rows.pool.for_growth(own.table_and_rows().1.len(), tokens)
        })
    }

    fn running(&self) -> usize {
        self.lanes - self.tables.free()
    }

    pub fn running_places(&self) -> Vec<Place> {
        self.places(Sequence::is_running)
    }

    /// From the oldest to the youngest.
    fn places(&self, wanted: impl Fn(&Sequence) -> bool) -> Vec<Place> {
        let mut places = Vec::new();
        for (group, Group { sequences, .. }) in self.groups.iter().enumerate() {
            let indices = (0..sequences.len()).filter(|index| wanted(&sequences[*index]));
            places.extend(indices.map(|index| Place { group, index }));
        }
        places
    }
}

#[cfg(test)]
mod tests;
