//! Continuous batching: groups join as lanes come free, sequences leave as they end, and weights may change
//! between any two steps. The scheduler decides what runs, and this computes it.
//!
//! With graphs, a decode step is queued before the tokens of the one before it are read, so the device never waits for the
//! host. A sequence whose token then turns out to be its last has had one step too many, whose result is dropped.

use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use stagger_common::messages::Effort;
use stagger_common::random::Stream;
use stagger_common::{Config, Snapshot, Trajectory, Version};
use stagger_model::{
    Arriving, Carried, Decoder, Draw, Drawing, Feed, Graphs, KvCache, ModelFiles, Peak, Prefill, REFEED_TOKENS,
    download, upload,
};
use stagger_task::Tokenizer;
use tch::{Kind, Tensor};

use crate::Limits;
use crate::pool::{Room, RowPool};
use crate::sampler::{Sampler, Token, Turn, TurnRequest};
use crate::scheduler::{Group, Owner, Place, Scheduler, Sequence, Starting};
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
    queued: Option<Queued>,
    peak: Option<Peak>,
    scheduler: Scheduler<Id>,
    version: Version,
    effort: Effort,
    sampler: Sampler,
    turns: Receiver<TurnRequest>,
}

/// A decode step whose results have not been read.
struct Queued {
    drawing: Drawing,
    experts: Option<Experts>,
    version: Version,
}

/// The experts of the tokens that each lane has computed since its last, and how many bytes those are.
struct Experts {
    all: Arriving,
    lengths: Vec<usize>,
}

impl Experts {
    fn add_to(self, tokens: &mut [Token]) {
        let mut all = self.all.wait::<u8>().into_iter();
        tokens.iter_mut().zip(self.lengths).for_each(|(token, length)| token.experts.extend(all.by_ref().take(length)));
    }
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
            cache: decoder.new_cache(size.rows, size.recent),
            graphs: Graphs::new(&decoder).filter(|_| limits.replay.is_some() && limits.nucleus.is_none()),
            queued: None,
            peak: Peak::of(decoder.compute()),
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
    pub fn stopping_at(mut self, config: &Config, files: &ModelFiles) -> Result<Self> {
        let texts = config.stop.0.clone();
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
        self.sample_now(logits.index_select(0, &prompts), &new)
    }

    fn decode(&mut self) -> Result<()> {
        if self.queued.is_some() && !self.can_run_ahead() {
            return self.take_queued().map_or(Ok(()), |(queued, lanes)| self.deliver(queued, &lanes));
        }
        let places = self.scheduler.grow()?;
        self.place_recent_rows();
        let newest = |&place: &Place| self.feed(place, self.sequence(place).table_and_rows().1.len() - 1);
        let feeds = Vec::from_iter(places.iter().map(newest));
        self.cache.reserve_tables(self.limits.lanes, feeds.iter().map(|feed| feed.position + 1).max().unwrap_or(0));
        self.effort.least_decode_s +=
            self.peak.map_or(0.0, |peak| self.decoder.decode_bytes(&feeds) / peak.bytes_per_s);
        if self.graphs.is_some() && !self.needs_logits(&places) {
            return self.queue(&places, &feeds);
        }
        self.count_step(places.len());
        let logits = self.decoder.feed(&mut self.cache, &feeds);
        self.sample_now(logits, &places)
    }

    /// Whether the next step can be made without the tokens of the queued one. A sequence that is paused must have all its
    /// tokens, and one at its limit must not grow.
    fn can_run_ahead(&mut self) -> bool {
        let places = self.scheduler.running_places();
        let awaits_its_last = |&place: &Place| self.drawn_count(place) == self.limit(place);
        !places.is_empty()
            && !self.needs_logits(&places)
            && !places.iter().any(awaits_its_last)
            && self.scheduler.finds_room_to_grow()
    }

    fn needs_logits(&self, places: &[Place]) -> bool {
        places.iter().filter_map(|place| self.turn(*place)).any(|turn| turn.nucleus.is_some() || turn.alternatives > 0)
    }

    /// Queues a step, and then reads the one before it.
    fn queue(&mut self, places: &[Place], feeds: &[Feed]) -> Result<()> {
        let carried = |(to, &place): (usize, &Place)| Some(Carried { from: self.sequence(place).awaited_lane?, to });
        let carried = Vec::from_iter(places.iter().enumerate().filter_map(carried));
        let draws = self.draws(places);
        let graphs = self.graphs.as_mut().expect("only graphs are queued");
        let drawing = graphs.start(&self.decoder, &self.cache, feeds, &draws, &carried)?;
        let next = Queued { drawing, experts: self.read_experts(places), version: self.version };

        let earlier = self.take_queued();
        self.queued = Some(next);
        for (lane, place) in places.iter().enumerate() {
            self.scheduler.sequence(*place).awaited_lane = Some(lane);
        }
        earlier.map_or(Ok(()), |(queued, lanes)| self.deliver(queued, &lanes))
    }

    /// With the sequences that still want its tokens, and the lane of each.
    fn take_queued(&mut self) -> Option<(Queued, Vec<(Place, usize)>)> {
        let places = self.scheduler.running_places().into_iter();
        let lanes =
            places.filter_map(|place| Some((place, self.scheduler.sequence(place).awaited_lane.take()?))).collect();
        self.queued.take().map(|queued| (queued, lanes))
    }

    fn deliver(&mut self, Queued { drawing, experts, version }: Queued, lanes: &[(Place, usize)]) -> Result<()> {
        if lanes.is_empty() {
            return Ok(());
        }
        self.count_step(lanes.len());
        let token = |drawn| Token { drawn, version, alternatives: Vec::new(), experts: Vec::new() };
        let mut tokens = Vec::from_iter(drawing.wait().into_iter().map(token));
        experts.into_iter().for_each(|experts| experts.add_to(&mut tokens));
        lanes.iter().try_for_each(|(place, lane)| self.extend(*place, tokens[*lane].clone()))
    }

    fn count_step(&mut self, tokens: usize) {
        self.effort.decode_steps += 1;
        self.effort.decode_tokens += tokens as u64;
    }

    fn place_recent_rows(&mut self) {
        self.scheduler.rows.pool.news.drain(..).for_each(|(row, recent)| self.cache.set_recent_row(row, recent));
    }

    /// Starts to read the experts of the rows that these sequences have computed since the last call.
    fn read_experts(&self, places: &[Place]) -> Option<Experts> {
        let width = Some(self.decoder.architecture.experts_per_token()).filter(|width| *width > 0)?;
        let unread = |&place: &Place| {
            let (sequence, prompt) = (self.sequence(place), self.scheduler.prompt_rows(place.group));
            let own = sequence.table_and_rows().1;
            let read = sequence.awaited_lane.map_or(sequence.experts.len() / width, |_| prompt.len() + own.len() - 1);
            prompt.iter().chain(own).skip(read).copied()
        };
        let lengths = places.iter().map(|place| unread(place).count() * width).collect();
        Some(Experts { all: self.cache.experts_of(places.iter().flat_map(unread)), lengths })
    }

    fn turn(&self, place: Place) -> Option<&Turn> {
        self.scheduler.groups[place.group].turn()
    }

    fn sequence(&self, place: Place) -> &Sequence {
        &self.scheduler.groups[place.group].sequences[place.index]
    }

    /// How many tokens it has drawn, with any that is still on the device.
    fn drawn_count(&self, place: Place) -> usize {
        let sequence = self.sequence(place);
        sequence.sample.logprobs.len() + usize::from(sequence.awaited_lane.is_some())
    }

    fn limit(&self, place: Place) -> usize {
        self.turn(place).map_or(self.limits.max_new_tokens, |turn| turn.max_tokens)
    }

    /// For the token at this `index` of a running sequence's completion. One that is still on the device is carried there.
    fn feed(&self, place: Place, index: usize) -> Feed {
        let Group { request, sequences, .. } = &self.scheduler.groups[place.group];
        let (table, rows) = sequences[place.index].table_and_rows();
        let token = sequences[place.index].sample.tokens.get(index).copied().unwrap_or_default();
        Feed { token, position: request.prompt.len() + index, table, row: rows[index] }
    }

    /// Draws each sequence's next token from its row of `logits`, and waits for that.
    fn sample_now(&mut self, logits: Tensor, places: &[Place]) -> Result<()> {
        let experts = self.read_experts(places);
        let mut tokens = self.sample(logits, places, &self.draws(places));
        experts.into_iter().for_each(|experts| experts.add_to(&mut tokens));
        places.iter().zip(tokens).try_for_each(|(place, token)| self.extend(*place, token))
    }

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
            let request = &self.scheduler.groups[place.group].request;
            let uniform = request.stream.branch(place.index as u64).uniform(self.drawn_count(place) as u64);
            Draw { temperature: request.temperature as f32, uniform: uniform as f32 }
        };
        places.iter().map(draw).collect()
    }

    /// Gives a sequence its next token.
    fn extend(&mut self, place: Place, token: Token) -> Result<()> {
        let Token { drawn, version, .. } = token;
        ensure!(drawn.logprob.is_finite(), "the weights of version {version} give logits that are not finite");
        self.scheduler.sequence(place).experts.extend(&token.experts);
        if let Owner::Conversation(_, listener) = &self.scheduler.groups[place.group].owner {
            // A listener that has left is noticed before the next step.
            let _ = listener.send(token);
        }
        let limit = self.limit(place);
        let stop_strings = self.stop_strings.as_ref().filter(|_| self.turn(place).is_none());
        let sample = &mut self.scheduler.sequence(place).sample;
        sample.tokens.push(drawn.token);
        sample.logprobs.push(drawn.logprob);
        sample.versions.push(version.0);
        sample.entropy += drawn.entropy;
        let stopped = self.stop_ids.contains(&drawn.token) || stop_strings.is_some_and(|all| all.end(&sample.tokens));
        sample.truncated = !stopped && sample.logprobs.len() == limit;
        if stopped || sample.truncated {
            self.scheduler.end(place);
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
