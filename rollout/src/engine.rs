//! Continuous batching: groups join as lanes come free, sequences leave as they end, and weights may change
//! between any two steps. The scheduler decides what runs, and this computes it.

use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use stagger_common::messages::Effort;
use stagger_common::random::Stream;
use stagger_common::{Config, Snapshot, Trajectory, Version};
use stagger_model::{Decoder, Draw, Feed, Graphs, KvCache, ModelFiles, Prefill, REFEED_TOKENS, download, upload};
use stagger_task::Tokenizer;
use tch::{Kind, Tensor};

use crate::Limits;
use crate::pool::{Room, RowPool};
use crate::sampler::{Sampler, Token, Turn, TurnRequest};
use crate::scheduler::{Group, Owner, Place, Scheduler, Starting};
use crate::stop_strings::StopStrings;

/// Tables have room for this many tokens from the start, if a sequence may reach that, since growing them ends graphs.
const TABLE_LENGTH: usize = 8192;

#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: Vec<u32>,
    pub samples: usize,
    pub temperature: f64,
    /// Trajectory `i` draws its tokens from branch `i`.
    pub stream: Stream,
}

pub struct Engine<Id> {
    decoder: Decoder,
    stop_ids: Vec<u32>,
    stop_strings: Option<StopStrings>,
    limits: Limits,
    cache: KvCache,
    graphs: Option<Graphs>,
    scheduler: Scheduler<Id>,
    version: Version,
    effort: Effort,
    sampler: Sampler,
    turns: Receiver<TurnRequest>,
}

impl<Id> Engine<Id> {
    pub fn new(mut decoder: Decoder, stop_ids: &[u32], limits: Limits) -> Self {
        decoder.prepack();
        let ((sender, turns), shape) = (mpsc::channel(), decoder.cache_shape());
        let size = Room {
            rows: limits.cache_rows,
            recent: shape.recent_rows(limits.cache_rows, limits.lanes, limits.max_new_tokens),
        };
        Self {
            sampler: Sampler(sender),
            turns,
            cache: decoder.new_cache_with(size.rows, size.recent),
            graphs: Graphs::new(&decoder).filter(|_| limits.replay.is_some() && limits.nucleus.is_none()),
            scheduler: Scheduler::new(&limits, RowPool::new(size, shape)),
            decoder,
            stop_ids: stop_ids.to_vec(),
            stop_strings: None,
            limits,
            version: Version(0),
            effort: Effort::default(),
        }
    }

    /// Completions then also end at the run's stop strings. A conversation's turns bring their own.
    #[doc(hidden)]
    pub fn stopping_at(mut self, config: &Config, files: &ModelFiles) -> Result<Self> {
        let texts = config.stop_strings();
        if !texts.is_empty() {
            self.stop_strings = Some(StopStrings { texts, tokenizer: Tokenizer::new(files)? });
        }
        Ok(self)
    }

    /// The request waits, in order, until it has lanes and its prompt has cache rows.
    pub fn submit(&mut self, id: Id, request: Request) {
        self.scheduler.submit(Owner::Caller(id), request);
    }

    pub(crate) fn cache_rows(&self) -> usize {
        self.limits.cache_rows
    }

    pub(crate) fn sampler(&self) -> Sampler {
        self.sampler.clone()
    }

    /// Takes in the turns that conversations have asked for. With nothing to do, it waits up to `patience` for one.
    #[doc(hidden)]
    pub fn take_turns(&mut self, patience: Duration) {
        let first = self.is_idle().then(|| self.turns.recv_timeout(patience).ok()).flatten();
        let asked: Vec<_> = first.into_iter().chain(self.turns.try_iter()).collect();
        // A turn that a stop string ended must have left its rows before the next looks for them.
        self.scheduler.sweep();
        for TurnRequest { request, turn, tokens } in asked {
            self.scheduler.submit(Owner::Conversation(turn, tokens), request);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    /// Lanes that no running or waiting request has claimed, and none while the cache is full.
    pub fn free_lanes(&self) -> usize {
        self.scheduler.free_lanes()
    }

    /// How often a full cache has made a sequence give up its rows, to be computed again later.
    pub fn pauses(&self) -> u64 {
        self.scheduler.pauses
    }

    /// Running sequences carry on under the new weights. No prompt's cache is ever given to a later sample.
    pub fn swap(&mut self, snapshot: &Snapshot) {
        let start = Instant::now();
        self.decoder.weights.trained.set(snapshot);
        self.decoder.prepack();
        self.scheduler.rows.close_prompts();
        self.version = snapshot.version();
        self.effort.swap_s += start.elapsed().as_secs_f64();
    }

    /// What was done since the last call.
    pub fn take_effort(&mut self) -> Effort {
        std::mem::take(&mut self.effort)
    }

    /// Starts the sequences that fit or, if there are none, decodes one token. Returns the groups that ended.
    pub fn step(&mut self) -> Result<Vec<(Id, Vec<Trajectory>)>> {
        let (start, starting) = (Instant::now(), self.scheduler.start());
        if !starting.sequences.is_empty() {
            self.prefill(&starting)?;
            self.effort.prefill_tokens += starting.tokens as u64;
            self.effort.prefill_s += start.elapsed().as_secs_f64();
        } else if !self.is_idle() {
            self.decode()?;
            // Like a prefill, making a graph prepares for steps to come.
            let capturing = self.graphs.as_mut().map(Graphs::take_capture_time).unwrap_or_default();
            self.effort.prefill_s += capturing.as_secs_f64();
            self.effort.decode_s += (start.elapsed() - capturing).as_secs_f64();
        }
        Ok(self.scheduler.take_ended())
    }

    /// New sequences get their first token. Those that were paused get their cache rows back.
    fn prefill(&mut self, Starting { groups, sequences, .. }: &Starting) -> Result<()> {
        self.place_recent_rows();
        let all = &self.scheduler.groups;
        let prompts: Vec<_> = groups
            .iter()
            .map(|group| Prefill { tokens: &all[*group].request.prompt, rows: self.scheduler.prompt_rows(*group) })
            .collect();
        let logits = (!prompts.is_empty()).then(|| self.decoder.prefill_rows(&mut self.cache, &prompts));

        let (mut tables, mut new, mut again, mut longest) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for &place in sequences {
            let (prompt_rows, sequence) =
                (self.scheduler.prompt_rows(place.group), &all[place.group].sequences[place.index]);
            let (table, rows) = sequence.table_and_rows();
            let expected = (prompt_rows.len() + self.limits.max_new_tokens).min(TABLE_LENGTH);
            longest = longest.max(expected).max(prompt_rows.len() + rows.len());
            tables.push((table, [prompt_rows, &rows[..sequence.reused]].concat()));
            again.extend((sequence.reused..rows.len()).map(|token| self.feed(place, token)));
            new.extend(sequence.sample.tokens.is_empty().then_some(place));
        }
        let tables: Vec<_> = tables.iter().map(|(table, rows)| (*table, &rows[..])).collect();
        self.cache.reserve_tables(self.limits.lanes, longest);
        self.decoder.set_tables(&mut self.cache, &tables);
        for feeds in again.chunks(REFEED_TOKENS) {
            stagger_common::pulse::beat();
            self.decoder.refeed(&mut self.cache, feeds);
        }

        let Some(logits) = logits.filter(|_| !new.is_empty()) else { return Ok(()) };
        let prompt_of = |place: &Place| groups.binary_search(&place.group).expect("a new group was prefilled") as i64;
        let prompts = upload(&Tensor::from_slice(&new.iter().map(prompt_of).collect::<Vec<_>>()), logits.device());
        let tokens = self.sample(logits.index_select(0, &prompts), &new, &self.draws(&new));
        self.extend(&new, tokens)
    }

    fn decode(&mut self) -> Result<()> {
        let places = self.scheduler.grow()?;
        self.place_recent_rows();
        let last_token = |&place: &Place| self.feed(place, self.tokens(place).len() - 1);
        let (feeds, draws) = (places.iter().map(last_token).collect::<Vec<_>>(), self.draws(&places));
        self.cache.reserve_tables(self.limits.lanes, feeds.iter().map(|feed| feed.position + 1).max().unwrap_or(0));
        let needs_logits = |turn: &Turn| turn.nucleus.is_some() || turn.alternatives > 0;
        let needs_logits = places.iter().filter_map(|place| self.turn(*place)).any(needs_logits);
        let tokens = match self.graphs.as_mut().filter(|_| !needs_logits) {
            Some(graphs) => {
                let drawn = graphs.step(&self.decoder, &mut self.cache, &feeds, &draws)?;
                drawn
                    .into_iter()
                    .map(|drawn| Token { drawn, version: self.version, alternatives: Vec::new(), experts: Vec::new() })
                    .collect()
            }
            None => {
                let logits = self.decoder.feed(&mut self.cache, &feeds);
                self.sample(logits, &places, &draws)
            }
        };
        self.effort.decode_steps += 1;
        self.effort.decode_tokens += places.len() as u64;
        self.extend(&places, tokens)
    }

    fn place_recent_rows(&mut self) {
        self.scheduler.rows.pool.news.drain(..).for_each(|(row, recent)| self.cache.set_recent_row(row, recent));
    }

    /// Gives each token the experts of the tokens that its sequence has computed since the last.
    fn read_experts(&self, places: &[Place], tokens: &mut [Token]) {
        let width = self.decoder.architecture.experts_per_token();
        if width == 0 {
            return;
        }
        let unread = |place: &Place| {
            let sequence = &self.scheduler.groups[place.group].sequences[place.index];
            let all = self.scheduler.prompt_rows(place.group).iter().chain(sequence.table_and_rows().1);
            all.skip(sequence.experts.len() / width).copied()
        };
        let mut all = self.cache.experts_of(places.iter().flat_map(unread)).into_iter();
        for (place, token) in places.iter().zip(tokens) {
            token.experts = all.by_ref().take(unread(place).count() * width).collect();
        }
    }

    fn turn(&self, place: Place) -> Option<&Turn> {
        self.scheduler.groups[place.group].turn()
    }

    fn tokens(&self, place: Place) -> &[u32] {
        &self.scheduler.groups[place.group].sequences[place.index].sample.tokens
    }

    /// For the token at this `index` of a running sequence's completion.
    fn feed(&self, place: Place, index: usize) -> Feed {
        let Group { request, sequences, .. } = &self.scheduler.groups[place.group];
        let (table, rows) = sequences[place.index].table_and_rows();
        Feed { token: self.tokens(place)[index], position: request.prompt.len() + index, table, row: rows[index] }
    }

    /// `logits` has a row for each of the `places`.
    fn sample(&self, mut logits: Tensor, places: &[Place], draws: &[Draw]) -> Vec<Token> {
        if let Some(nucleus) = self.limits.nucleus {
            logits = nucleus.cut(&logits, draws);
        }
        let mut alternatives = vec![Vec::new(); places.len()];
        for (lane, turn) in places.iter().enumerate().filter_map(|(lane, place)| Some((lane, self.turn(*place)?))) {
            let row = || logits.narrow(0, lane as i64, 1);
            if let Some(nucleus) = turn.nucleus {
                row().copy_(&nucleus.cut(&row(), &draws[lane..=lane]));
            }
            if turn.alternatives > 0 {
                alternatives[lane] = likeliest(&row().squeeze_dim(0), draws[lane].temperature, turn.alternatives);
            }
        }
        let drawn = self.decoder.sample(&logits, draws).into_iter().zip(alternatives);
        drawn
            .map(|(drawn, alternatives)| Token { drawn, version: self.version, alternatives, experts: Vec::new() })
            .collect()
    }

    fn draws(&self, places: &[Place]) -> Vec<Draw> {
        let draw = |&place: &Place| {
            let Group { request, sequences, .. } = &self.scheduler.groups[place.group];
            let sampled = sequences[place.index].sample.logprobs.len();
            let uniform = request.stream.branch(place.index as u64).uniform(sampled as u64);
            Draw { temperature: request.temperature as f32, uniform: uniform as f32 }
        };
        places.iter().map(draw).collect()
    }

    /// Gives each sequence its next token.
    fn extend(&mut self, places: &[Place], mut tokens: Vec<Token>) -> Result<()> {
        self.read_experts(places, &mut tokens);
        for (&place, token) in places.iter().zip(tokens) {
            self.scheduler.sequence(place).experts.extend(&token.experts);
            let (drawn, mut limit) = (token.drawn, self.limits.max_new_tokens);
            ensure!(
                drawn.logprob.is_finite(),
                "the weights of version {} give logits that are not finite",
                self.version
            );
            if let Owner::Conversation(turn, listener) = &self.scheduler.groups[place.group].owner {
                // A listener that has left is noticed before the next step.
                let _ = listener.send(token);
                limit = turn.max_tokens;
            }
            let stop_strings = self.stop_strings.as_ref().filter(|_| self.turn(place).is_none());
            let sample = &mut self.scheduler.sequence(place).sample;
            sample.tokens.push(drawn.token);
            sample.logprobs.push(drawn.logprob);
            sample.versions.push(self.version.0);
            sample.entropy += drawn.entropy;
            let stopped =
                self.stop_ids.contains(&drawn.token) || stop_strings.is_some_and(|all| all.end(&sample.tokens));
            sample.truncated = !stopped && sample.logprobs.len() == limit;
            if stopped || sample.truncated {
                self.scheduler.end(place);
            }
        }
        Ok(())
    }
}

/// The `count` likeliest tokens of `logits` `[vocabulary]`, each with its log-probability as a drawn token has it.
fn likeliest(logits: &Tensor, temperature: f32, count: usize) -> Vec<(u32, f32)> {
    let scaled = logits.to_kind(Kind::Float) / f64::from(if temperature > 0.0 { temperature } else { 1.0 });
    let (logprobs, tokens) = scaled.log_softmax(0, Kind::Float).topk(count.min(logits.numel()) as i64, 0, true, true);
    download::<i64>(&tokens).into_iter().map(|token| token as u32).zip(download::<f32>(&logprobs)).collect()
}
