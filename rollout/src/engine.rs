//! Continuous batching: groups join as lanes come free, sequences leave as they end, and weights may change
//! between any two steps. The scheduler decides what runs, and this computes it.

use std::time::Instant;

use anyhow::{Result, ensure};
use stagger_common::messages::Effort;
use stagger_common::random::Stream;
use stagger_common::{Snapshot, Trajectory, Version};
use stagger_model::{Decoder, Draw, Drawn, Feed, Graphs, KvCache, Prefill, upload};
use tch::Tensor;

use crate::Limits;
use crate::scheduler::{Group, PREFILL_TOKENS, Place, Scheduler, Starting};

/// Tables have room for this many tokens from the start, if a sequence may reach that, since growing them ends graphs.
const TABLE_LENGTH: usize = 8192;
/// The tokens of paused sequences that are computed again in one pass. Each is a lane of a decode step.
const REFEED_TOKENS: usize = PREFILL_TOKENS / 4;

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
    limits: Limits,
    cache: KvCache,
    graphs: Option<Graphs>,
    scheduler: Scheduler<Id>,
    version: Version,
    effort: Effort,
}

impl<Id> Engine<Id> {
    pub fn new(mut decoder: Decoder, stop_ids: &[u32], limits: Limits) -> Self {
        decoder.prepack();
        Self {
            cache: decoder.new_cache(limits.cache_rows),
            graphs: Graphs::new(&decoder).filter(|_| limits.replay.is_some() && limits.nucleus.is_none()),
            scheduler: Scheduler::new(&limits),
            decoder,
            stop_ids: stop_ids.to_vec(),
            limits,
            version: Version(0),
            effort: Effort::default(),
        }
    }

    /// The request waits, in order, until it has lanes and its prompt has cache rows.
    pub fn submit(&mut self, id: Id, request: Request) {
        self.scheduler.submit(id, request);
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
        let all = &self.scheduler.groups;
        let prompts: Vec<_> = groups
            .iter()
            .map(|group| Prefill { tokens: &all[*group].request.prompt, rows: &all[*group].prompt_rows })
            .collect();
        let logits = (!prompts.is_empty()).then(|| self.decoder.prefill_rows(&mut self.cache, &prompts));

        let (mut tables, mut new, mut again, mut longest) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for &place in sequences {
            let Group { prompt_rows, sequences, .. } = &all[place.group];
            let (table, rows) = sequences[place.index].table_and_rows();
            let expected = (prompt_rows.len() + self.limits.max_new_tokens).min(TABLE_LENGTH);
            longest = longest.max(expected).max(prompt_rows.len() + rows.len());
            tables.push((table, &prompt_rows[..]));
            again.extend((0..rows.len()).map(|token| self.feed(place, token)));
            new.extend(sequences[place.index].sample.tokens.is_empty().then_some(place));
        }
        self.cache.reserve_tables(self.limits.lanes, longest);
        self.decoder.set_tables(&mut self.cache, &tables);
        for feeds in again.chunks(REFEED_TOKENS) {
            stagger_common::pulse::beat();
            self.decoder.refeed(&mut self.cache, feeds);
        }

        let Some(logits) = logits.filter(|_| !new.is_empty()) else { return Ok(()) };
        let prompt_of = |place: &Place| groups.binary_search(&place.group).expect("a new group was prefilled") as i64;
        let prompts = upload(&Tensor::from_slice(&new.iter().map(prompt_of).collect::<Vec<_>>()), logits.device());
        let drawn = self.sample(logits.index_select(0, &prompts), &self.draws(&new));
        self.extend(&new, drawn)
    }

    fn decode(&mut self) -> Result<()> {
        let places = self.scheduler.grow()?;
        let last_token = |&place: &Place| self.feed(place, self.tokens(place).len() - 1);
        let (feeds, draws) = (places.iter().map(last_token).collect::<Vec<_>>(), self.draws(&places));
        self.cache.reserve_tables(self.limits.lanes, feeds.iter().map(|feed| feed.position + 1).max().unwrap_or(0));
        let drawn = match &mut self.graphs {
            Some(graphs) => graphs.step(&self.decoder, &mut self.cache, &feeds, &draws)?,
            None => {
                let logits = self.decoder.feed(&mut self.cache, &feeds);
                self.sample(logits, &draws)
            }
        };
        self.effort.decode_steps += 1;
        self.effort.decode_tokens += places.len() as u64;
        self.extend(&places, drawn)
    }

    fn tokens(&self, place: Place) -> &[u32] {
        &self.scheduler.groups[place.group].sequences[place.index].sample.tokens
    }

    /// For the token at this `index` of a running sequence's completion.
    fn feed(&self, place: Place, index: usize) -> Feed {
        let Group { prompt_rows, sequences, .. } = &self.scheduler.groups[place.group];
        let (table, rows) = sequences[place.index].table_and_rows();
        Feed { token: self.tokens(place)[index], position: prompt_rows.len() + index, table, row: rows[index] }
    }

    fn sample(&self, mut logits: Tensor, draws: &[Draw]) -> Vec<Drawn> {
        if let Some(nucleus) = self.limits.nucleus {
            logits = nucleus.cut(&logits, draws);
        }
        self.decoder.sample(&logits, draws)
    }

    fn draws(&self, places: &[Place]) -> Vec<Draw> {
        let draw = |&place: &Place| {
            let request = &self.scheduler.groups[place.group].request;
            let uniform = request.stream.branch(place.index as u64).uniform(self.tokens(place).len() as u64);
            Draw { temperature: request.temperature as f32, uniform: uniform as f32 }
        };
        places.iter().map(draw).collect()
    }

    /// Gives each sequence its next token.
    fn extend(&mut self, places: &[Place], drawn: Vec<Drawn>) -> Result<()> {
        for (&place, drawn) in places.iter().zip(drawn) {
            ensure!(
                drawn.logprob.is_finite(),
                "the weights of version {} give logits that are not finite",
                self.version
            );
            let sample = &mut self.scheduler.sequence(place).sample;
            sample.tokens.push(drawn.token);
            sample.logprobs.push(drawn.logprob);
            sample.versions.push(self.version.0);
            sample.entropy += drawn.entropy;
            let stopped = self.stop_ids.contains(&drawn.token);
            sample.truncated = !stopped && sample.tokens.len() == self.limits.max_new_tokens;
            if stopped || sample.truncated {
                self.scheduler.end(place);
            }
        }
        Ok(())
    }
}
