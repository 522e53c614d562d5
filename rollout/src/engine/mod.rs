//! Continuous batching: groups join as lanes come free, sequences leave as they end, and weights may change
//! between any two steps. A step reads a chunk of prompts, if any wait, and decodes a token. The scheduler decides what
//! runs, and this computes it.
//!
//! With graphs, a decode step is queued before the tokens of the one before it are read, so the device never waits for the
//! host. A sequence whose token then turns out to be its last has had one step too many, whose result is dropped.

mod drawing;
mod limits;
mod pool;
mod prefixes;
mod rows;
pub mod runner;
mod scheduler;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use drawing::Experts;
pub use limits::Limits;
use rows::{RowCount, Rows};
use runner::{Buffers, Runner, Team};
use scheduler::{Group, Place, Reading, Scheduler, Sequence};
use stagger_common::messages::Effort;
use stagger_common::{Snapshot, Version};
use stagger_model::{Carried, Chunk, Decoder, Drawing, Feed, Graphs, Peak, TableStart, upload};
use tch::{Kind, Tensor};

use crate::sampler::{Pending, Request, Sampler, Token};

/// Tables have room for this many tokens from the start, if a sequence may reach that, since growing them ends graphs.
const TABLE_LENGTH: usize = 8192;

pub struct Engine {
    pub(crate) runner: Runner,
    limits: Limits,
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

fn cache_size(decoder: &Decoder, limits: &Limits) -> RowCount {
    let recent = decoder.cache_shape().recent_rows(limits.cache_rows, limits.lanes, limits.longest_sample);
    RowCount { rows: limits.cache_rows, recent }
}

fn empty_scheduler(decoder: &Decoder, limits: &Limits) -> Scheduler {
    Scheduler::new(limits, Rows::new(cache_size(decoder, limits), decoder.cache_shape().recency, limits.prefix_rows))
}

impl Engine {
    pub fn new(decoder: Decoder, limits: Limits) -> Self {
        Self::leading(decoder, limits, None)
    }

    pub(crate) fn buffers(decoder: &Decoder, limits: &Limits) -> Buffers {
        Buffers { cache: cache_size(decoder, limits), has_graphs: limits.graphs }
    }

    /// Any `team` has the other shares of the decoder, and the same [buffers](Self::buffers).
    pub(crate) fn leading(decoder: Decoder, limits: Limits, team: Option<Team>) -> Self {
        let (sender, asked) = mpsc::channel();
        let buffers = Self::buffers(&decoder, &limits);
        Self {
            sampler: Arc::new(Handle(sender)),
            asked,
            queued: None,
            peak: Peak::of(decoder.compute()),
            scheduler: empty_scheduler(&decoder, &limits),
            runner: Runner::new(decoder, buffers, team),
            limits,
            version: Version(0),
            effort: Effort::default(),
        }
    }

    /// After a step has failed, drops every request that it had taken. Fails if the device itself no longer computes.
    pub fn start_afresh(&mut self) -> Result<()> {
        ensure!(self.runner.team.is_none(), "the ranks of this server are out of step");
        self.queued = None;
        self.scheduler = empty_scheduler(&self.runner.decoder, &self.limits);
        Tensor::f_ones([1], (Kind::Float, self.runner.decoder.compute().device))?.f_double_value(&[0])?;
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

    pub fn vocabulary(&self) -> usize {
        self.runner.decoder.architecture.vocabulary as usize
    }

    /// The most tokens that the model holds.
    pub fn context(&self) -> usize {
        self.runner.decoder.architecture.context
    }

    fn take_requests(&mut self, patience: Duration) {
        let first = self.is_idle().then(|| self.asked.recv_timeout(patience).ok()).flatten();
        for mut group in first.into_iter().chain(self.asked.try_iter()) {
            group.is_long = self.runner.decoder.is_long(group.request.prompt.len());
            group.reads_images_whole = self.runner.decoder.architecture.sees_images_whole();
            self.scheduler.submit(group);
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

    /// Running sequences carry on under the new weights. No row of the older ones is ever given to a later sample.
    pub fn swap(&mut self, snapshot: &Snapshot) -> Result<()> {
        let start = Instant::now();
        self.runner.swap(snapshot)?;
        self.scheduler.rows.unlist_all();
        self.version = snapshot.version();
        self.effort.swap_s += start.elapsed().as_secs_f64();
        Ok(())
    }

    /// What was done since the last call.
    pub fn take_effort(&mut self) -> Effort {
        std::mem::take(&mut self.effort)
    }

    /// With nothing to do, it waits up to `patience` for a request.
    pub fn step(&mut self, patience: Duration) -> Result<()> {
        self.take_requests(patience);
        self.scheduler.sweep();
        let start = Instant::now();
        let started = self.scheduler.start()?;
        self.effort.prompt_tokens += started.prompt_tokens as u64;
        self.effort.cached_tokens += started.cached_tokens as u64;
        for place in &started.sequences {
            self.scheduler.groups[place.group].began_with.get_or_insert(self.version);
        }
        self.begin_tables(&started.sequences);
        let readings = self.scheduler.read();
        if !readings.is_empty() {
            self.read(&readings)?;
            self.effort.prefill_s += start.elapsed().as_secs_f64();
        }
        if !self.scheduler.decoding().is_empty() {
            let start = Instant::now();
            self.decode()?;
            // Like reading a prompt, making a graph prepares for steps to come.
            let capturing = self.runner.graphs.as_mut().map(Graphs::take_capture_time).unwrap_or_default();
            self.effort.prefill_s += capturing.as_secs_f64();
            self.effort.decode_s += (start.elapsed() - capturing).as_secs_f64();
        }
        self.scheduler.reply_to_ended();
        Ok(())
    }

    /// With the rows that these sequences have found in the cache, or share with their group.
    fn begin_tables(&mut self, places: &[Place]) {
        let mut starts = Vec::new();
        for place in places {
            let Group { request, sequences, images, .. } = &self.scheduler.groups[place.group];
            let (table, path) = sequences[place.index].table_and_path();
            let expected = (request.prompt.len() + self.limits.longest_sample).min(TABLE_LENGTH);
            self.runner.reserve_tables(self.limits.lanes, expected.max(path.rows.len()));
            starts.push(TableStart { table, rows: &path.rows[..path.computed], prompt: request.prompt.len(), images });
        }
        self.runner.set_tables(&starts);
    }

    /// Computes these chunks. The samples of each prompt that is then whole get their first token.
    fn read(&mut self, readings: &[Reading]) -> Result<()> {
        self.place_recent_rows();
        self.effort.prefill_tokens += readings.iter().map(|own| own.positions.len() as u64).sum::<u64>();
        let (refed, extended): (Vec<_>, Vec<_>) = readings.iter().partition(|reading| reading.is_refed);
        self.with_chunks(&refed, Runner::refeed)?;
        let logits = self.with_chunks(&extended, Runner::extend)?;

        let (mut new, mut prompts) = (Vec::new(), Vec::new());
        for (chunk, reading) in (0i64..).zip(extended.into_iter().chain(refed)) {
            new.extend(self.scheduler.finish_reading(reading));
            prompts.resize(new.len(), chunk);
        }
        let Some(logits) = logits.filter(|_| !new.is_empty()) else { return Ok(()) };
        self.begin_tables(&Vec::from_iter(new.iter().copied().filter(|place| place.index > 0)));
        self.sample_now(logits.index_select(0, &upload(&Tensor::from_slice(&prompts), logits.device())), &new)
    }

    /// Runs a `pass`, if there is anything to read.
    fn with_chunks<T>(
        &mut self,
        readings: &[&Reading],
        pass: fn(&mut Runner, &[Chunk]) -> Result<T>,
    ) -> Result<Option<T>> {
        let groups = &self.scheduler.groups;
        let tokens_of = |Reading { place, positions, .. }: &&Reading| {
            Vec::from_iter(positions.clone().map(|at| groups[place.group].token(place.index, at)))
        };
        let tokens = Vec::from_iter(readings.iter().map(tokens_of));
        let chunks = readings.iter().zip(&tokens).map(|(Reading { place, positions, .. }, tokens)| {
            let (table, path) = groups[place.group].sequences[place.index].table_and_path();
            Chunk { table, position: positions.start, tokens, rows: &path.rows[positions.clone()] }
        });
        (!readings.is_empty()).then(|| pass(&mut self.runner, &Vec::from_iter(chunks))).transpose()
    }

    fn decode(&mut self) -> Result<()> {
        if self.queued.is_some() && !self.can_run_ahead() {
            return self.take_queued().map_or(Ok(()), |(queued, lanes)| self.deliver(queued, &lanes));
        }
        let places = self.scheduler.grow()?;
        if places.is_empty() {
            return Ok(());
        }
        self.place_recent_rows();
        self.scheduler.settle(&places);
        let feeds = Vec::from_iter(places.iter().map(|place| self.feed(*place)));
        self.runner.reserve_tables(self.limits.lanes, feeds.iter().map(|feed| feed.position + 1).max().unwrap_or(0));
        self.effort.least_decode_s +=
            self.peak.map_or(0.0, |peak| self.runner.decoder.decode_bytes(&feeds) / peak.bytes_per_s);
        if self.runner.graphs.is_some() && !self.needs_logits(&places) {
            return self.queue(&places, &feeds);
        }
        self.count_step(places.len());
        let logits = self.runner.feed(&feeds)?;
        self.sample_now(logits, &places)
    }

    /// Whether the next step can be made without the tokens of the queued one. A sequence that is paused must have all its
    /// tokens, and one at its limit must not grow.
    fn can_run_ahead(&mut self) -> bool {
        let places = self.scheduler.decoding();
        let awaits_its_last = |&place: &Place| self.drawn_count(place) == self.request(place).sampling.max_tokens;
        !self.needs_logits(&places) && !places.iter().any(awaits_its_last) && self.scheduler.finds_room_to_grow()
    }

    fn needs_logits(&self, places: &[Place]) -> bool {
        places.iter().any(|place| self.request(*place).sampling.needs_logits())
    }

    /// Queues a step, and then reads the one before it.
    fn queue(&mut self, places: &[Place], feeds: &[Feed]) -> Result<()> {
        let carried = |(to, &place): (usize, &Place)| Some(Carried { from: self.sequence(place).awaited_lane?, to });
        let carried = Vec::from_iter(places.iter().enumerate().filter_map(carried));
        let draws = self.draws(places);
        let drawing = self.runner.queue(feeds, &draws, &carried)?;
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
        let places = self.scheduler.decoding().into_iter();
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
        let token = |lane: usize| Token { drawn: drawn[lane], version, alternatives: Vec::new(), is_forced: false };
        lanes.iter().try_for_each(|(place, lane)| self.append(*place, token(*lane), &experts[*lane]))
    }

    fn count_step(&mut self, tokens: usize) {
        self.effort.decode_steps += 1;
        self.effort.decode_tokens += tokens as u64;
    }

    fn place_recent_rows(&mut self) {
        self.runner.set_recent_rows(std::mem::take(&mut self.scheduler.rows.news));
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

    /// For a decoding sequence's newest row. A token that is still on the device is carried there.
    fn feed(&self, place: Place) -> Feed {
        let (table, path) = self.sequence(place).table_and_path();
        let position = path.computed - 1;
        Feed {
            token: self.scheduler.groups[place.group].token(place.index, position),
            position,
            table,
            row: path.rows[position],
        }
    }
}
