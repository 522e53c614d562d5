//! Continuous batching: groups join as lanes come free, sequences leave as they end, and weights may change
//! between any two steps. The scheduler decides what runs, and this computes it.
//!
//! With graphs, a decode step is queued before the tokens of the one before it are read, so the device never waits for the
//! host. A sequence whose token then turns out to be its last has had one step too many, whose result is dropped.

mod limits;
mod pool;
mod rows;
mod scheduler;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
pub use limits::Limits;
use pool::{RowCount, RowPool};
use scheduler::{Group, Place, Scheduler, Sequence, Starting};
use stagger_common::messages::Effort;
use stagger_common::{Snapshot, Version};
use stagger_model::{
    Arriving, Carried, Decoder, Draw, Drawing, Feed, Graphs, KvCache, Peak, Prefill, REFEED_TOKENS, upload,
};
use tch::{Kind, Tensor};

use crate::sampler::{Pending, Request, Sampler, Token};

/// Tables have room for this many tokens from the start, if a sequence may reach that, since growing them ends graphs.
const TABLE_LENGTH: usize = 8192;

pub struct Engine {
    decoder: Decoder,
    limits: Limits,
    cache: KvCache,
    graphs: Option<Graphs>,
    queued: Option<Queued>,
    peak: Option<Peak>,
    scheduler: Scheduler,
    version: Version,
    effort: Effort,
    sampler: Arc<dyn Sampler>,
    /// What other threads have asked of that.
    asked: Receiver<Group>,
}

/// Reaches an engine from any thread.
struct Handle(Sender<Group>);

impl Sampler for Handle {
    fn sample(&self, request: Request) -> Pending {
        let (group, replies) = Group::new(request);
        // If the engine has gone, so has the group, and the replies say so.
        let _ = self.0.send(group);
        replies
    }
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
    /// Those of each of so many `lanes`. A dense model has none.
    fn by_lane(experts: Option<Self>, lanes: usize) -> Vec<Vec<u8>> {
        let Some(Self { all, lengths }) = experts else { return vec![Vec::new(); lanes] };
        let mut all = all.wait::<u8>().into_iter();
        lengths.into_iter().map(|length| all.by_ref().take(length).collect()).collect()
    }
}

fn cache_size(decoder: &Decoder, limits: &Limits) -> RowCount {
    let recent = decoder.cache_shape().recent_rows(limits.cache_rows, limits.lanes, limits.longest_sample);
    RowCount { rows: limits.cache_rows, recent }
}

impl Engine {
    pub fn new(mut decoder: Decoder, limits: Limits) -> Self {
        decoder.prepack();
        let (sender, asked) = mpsc::channel();
        let size = cache_size(&decoder, &limits);
        Self {
            sampler: Arc::new(Handle(sender)),
            asked,
            cache: decoder.new_cache(size.rows, size.recent),
            graphs: Graphs::new(&decoder).filter(|_| limits.graphs),
            queued: None,
            peak: Peak::of(decoder.compute()),
            scheduler: Scheduler::new(&limits, RowPool::new(size, decoder.cache_shape())),
            decoder,
            limits,
            version: Version(0),
            effort: Effort::default(),
        }
    }

    /// After a step has failed, drops every request that it had taken. Fails if the device itself no longer computes.
    pub fn start_afresh(&mut self) -> Result<()> {
        self.queued = None;
        let pool = RowPool::new(cache_size(&self.decoder, &self.limits), self.decoder.cache_shape());
        self.scheduler = Scheduler::new(&self.limits, pool);
        Tensor::f_ones([1], (Kind::Float, self.decoder.compute().device))?.f_double_value(&[0])?;
        Ok(())
    }

    /// A request waits, in order, until it has lanes and its prompt has cache rows. Somebody must keep calling [`Self::step`].
    pub fn sampler(&self) -> Arc<dyn Sampler> {
        self.sampler.clone()
    }

    /// As the [sampler](Self::sampler) does, and the request claims its lanes at once.
    pub fn submit(&mut self, request: Request) -> Pending {
        let replies = self.sampler.sample(request);
        self.take_requests(Duration::ZERO);
        replies
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The most tokens that the model holds.
    pub fn context(&self) -> usize {
        self.decoder.architecture.context
    }

    fn take_requests(&mut self, patience: Duration) {
        let first = self.is_idle().then(|| self.asked.recv_timeout(patience).ok()).flatten();
        first.into_iter().chain(self.asked.try_iter()).for_each(|group| self.scheduler.submit(group));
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

    /// Starts the sequences that fit or, if there are none, decodes one token. With nothing to do, it waits up to `patience`
    /// for a request.
    pub fn step(&mut self, patience: Duration) -> Result<()> {
        self.take_requests(patience);
        self.scheduler.sweep();
        let start = Instant::now();
        let starting = self.scheduler.start();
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
        self.scheduler.reply_to_ended();
        Ok(())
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

        let mut tables = Vec::new();
        let mut new = Vec::new();
        let mut again = Vec::new();
        let mut longest = 0;
        for &place in sequences {
            let prompt_rows = self.scheduler.prompt_rows(place.group);
            let sequence = &all[place.group].sequences[place.index];
            let (table, rows) = sequence.table_and_rows();
            let expected = (prompt_rows.len() + self.limits.longest_sample).min(TABLE_LENGTH);
            longest = longest.max(expected).max(prompt_rows.len() + rows.len());
            tables.push((table, [prompt_rows, &rows[..sequence.reused]].concat()));
            again.extend((sequence.reused..rows.len()).map(|token| self.feed(place, token)));
            new.extend(sequence.ids.is_empty().then_some(place));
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
        let awaits_its_last = |&place: &Place| self.drawn_count(place) == self.request(place).sampling.max_tokens;
        !places.is_empty()
            && !self.needs_logits(&places)
            && !places.iter().any(awaits_its_last)
            && self.scheduler.finds_room_to_grow()
    }

    fn needs_logits(&self, places: &[Place]) -> bool {
        places.iter().any(|place| self.request(*place).sampling.needs_logits())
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
        let drawn = drawing.wait();
        let experts = Experts::by_lane(experts, drawn.len());
        let token = |lane: usize| Token { drawn: drawn[lane], version, alternatives: Vec::new() };
        lanes.iter().try_for_each(|(place, lane)| self.extend(*place, token(*lane), &experts[*lane]))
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
            let sequence = self.sequence(place);
            let prompt = self.scheduler.prompt_rows(place.group);
            let own = sequence.table_and_rows().1;
            let read = sequence.awaited_lane.map_or(sequence.experts.len() / width, |_| prompt.len() + own.len() - 1);
            prompt.iter().chain(own).skip(read).copied()
        };
        let lengths = places.iter().map(|place| unread(place).count() * width).collect();
        Some(Experts { all: self.cache.experts_of(places.iter().flat_map(unread)), lengths })
    }

    fn request(&self, place: Place) -> &Request {
        &self.scheduler.groups[place.group].request
    }

    fn sequence(&self, place: Place) -> &Sequence {
        &self.scheduler.groups[place.group].sequences[place.index]
    }

    /// How many tokens it has drawn, with any that is still on the device.
    fn drawn_count(&self, place: Place) -> usize {
        let sequence = self.sequence(place);
        sequence.tokens.len() + usize::from(sequence.awaited_lane.is_some())
    }

    /// For the token at this `index` of a running sequence's completion. One that is still on the device is carried there.
    fn feed(&self, place: Place, index: usize) -> Feed {
        let Group { request, sequences, .. } = &self.scheduler.groups[place.group];
        let (table, rows) = sequences[place.index].table_and_rows();
        let token = sequences[place.index].ids.get(index).copied().unwrap_or_default();
        Feed { token, position: request.prompt.len() + index, table, row: rows[index] }
    }

    /// Draws each sequence's next token from its row of `logits`, and waits for that.
    fn sample_now(&mut self, logits: Tensor, places: &[Place]) -> Result<()> {
        let experts = self.read_experts(places);
        let draws = self.draws(places);
        let mut alternatives = Vec::new();
        for of_request in places.chunk_by(|a, b| a.group == b.group) {
            let lanes = alternatives.len()..alternatives.len() + of_request.len();
            let sampling = &self.request(of_request[0]).sampling;
            if sampling.needs_logits() {
                let own = logits.narrow(0, lanes.start as i64, lanes.len() as i64);
                alternatives.extend(sampling.shape(own, &draws[lanes.clone()]));
            }
            alternatives.resize(lanes.end, Vec::new());
        }
        let version = self.version;
        let drawn = self.decoder.sample(&logits, &draws).into_iter().zip(alternatives);
        let tokens = drawn.map(|(drawn, alternatives)| Token { drawn, version, alternatives });
        let mut all = places.iter().zip(tokens).zip(Experts::by_lane(experts, places.len()));
        all.try_for_each(|((place, token), experts)| self.extend(*place, token, &experts))
    }

    fn draws(&self, places: &[Place]) -> Vec<Draw> {
        let draw = |&place: &Place| {
            let request = self.request(place);
            let uniform = request.seed.branch(place.index as u64).uniform(self.drawn_count(place) as u64);
            Draw { temperature: request.sampling.temperature as f32, uniform: uniform as f32 }
        };
        places.iter().map(draw).collect()
    }

    /// Gives a sequence its next token, and the `experts` of those that it has computed since its last.
    fn extend(&mut self, place: Place, token: Token, experts: &[u8]) -> Result<()> {
        ensure!(
            token.drawn.logprob.is_finite(),
            "the weights of version {} give logits that are not finite",
            token.version
        );
        let Group { request, sequences, .. } = &mut self.scheduler.groups[place.group];
        // A listener that has left is no reason to stop.
        let _ = request.listener.as_ref().map(|listener| listener.send(token.clone()));
        let sequence = &mut sequences[place.index];
        sequence.ids.push(token.drawn.token);
        sequence.tokens.push(token);
        sequence.experts.extend(experts);
        if let Some(finish) = request.sampling.finish(&sequence.ids[request.history.len()..]) {
            self.scheduler.end(place, finish);
        }
        Ok(())
    }
}
