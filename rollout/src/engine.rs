//! Continuous batching: groups join as lanes come free, sequences leave as they end, and weights may change
//! between any two steps.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, ensure};
use stagger_common::messages::Effort;
use stagger_common::random::Stream;
use stagger_common::{Config, Sample, Snapshot, Version};
use stagger_model::{Architecture, Compute, Decoder, Draw, Drawn, KvCache, Lane, Replay};
use tch::Tensor;

use crate::Nucleus;
use crate::arena::Arena;

/// No more prompts join a prefill once it has this many tokens, which bounds its memory.
const PREFILL_TOKENS: usize = 1024;

#[derive(Clone, Debug)]
pub struct Limits {
    pub lanes: usize,
    pub cache_rows: usize,
    pub max_new_tokens: usize,
    /// Decode one group at a time, so that its numbers cannot depend on its neighbours.
    pub alone: bool,
    /// The longest prompt, if decode steps should be CUDA graphs wherever they can.
    pub replay: Option<usize>,
    /// Never for training, whose ratios need the whole distribution.
    pub nucleus: Option<Nucleus>,
}

impl Limits {
    /// The cache holds all lanes where `rollout.cache_gb` allows, and always at least one group.
    pub fn new(config: &Config, architecture: &Architecture, compute: Compute) -> Self {
        let (lanes, prompt) = (config.lanes(), config.prompts.max_tokens.min(architecture.context));
        let rows = |groups: usize, lanes: usize| groups * prompt + lanes * config.max_new_tokens;
        let row_bytes = architecture.cached_per_token() * compute.kind.elt_size_in_bytes();
        let affordable = (config.rollout.cache_gb * 1e9 / row_bytes as f64) as usize;
        let one_group = rows(1, config.group_size.max(config.eval.samples));
        let cache_rows = rows(lanes.div_ceil(config.group_size), lanes).min(affordable).max(one_group);
        // Deterministic scatter kernels read from the device, which a graph cannot.
        let replay = (config.rollout.cuda_graphs && !config.deterministic).then_some(prompt);
        Self {
            lanes,
            cache_rows,
            max_new_tokens: config.max_new_tokens,
            alone: config.deterministic,
            replay,
            nucleus: None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: Vec<u32>,
    pub samples: usize,
    pub temperature: f64,
    /// Sample `i` draws its tokens from branch `i`.
    pub stream: Stream,
}

struct Running<Id> {
    id: Id,
    request: Request,
    prompt_rows: Range<usize>,
    samples: Vec<Sample>,
    /// Each unfinished sample's cache rows.
    rows: Vec<Option<Range<usize>>>,
}

pub struct Engine<Id> {
    decoder: Decoder,
    stop_ids: Vec<u32>,
    limits: Limits,
    cache: KvCache,
    replay: Option<Replay>,
    arena: Arena,
    version: Version,
    waiting: VecDeque<(Id, Request)>,
    running: Vec<Running<Id>>,
    effort: Effort,
}

impl<Id> Engine<Id> {
    pub fn new(mut decoder: Decoder, stop_ids: &[u32], limits: Limits) -> Self {
        decoder.weights.prepack();
        Self {
            cache: decoder.new_cache(limits.cache_rows),
            replay: limits
                .replay
                .filter(|_| limits.nucleus.is_none())
                .and_then(|prompt| Replay::new(&decoder, [prompt, limits.max_new_tokens])),
            arena: Arena::new(limits.cache_rows),
            decoder,
            stop_ids: stop_ids.to_vec(),
            limits,
            version: Version(0),
            waiting: VecDeque::new(),
            running: Vec::new(),
            effort: Effort::default(),
        }
    }

    /// The request waits, in order, until it has lanes and cache rows.
    pub fn submit(&mut self, id: Id, request: Request) {
        self.waiting.push_back((id, request));
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Lanes that no running or waiting request has claimed.
    pub fn free_lanes(&self) -> usize {
        let waiting: usize = self.waiting.iter().map(|(_, request)| request.samples).sum();
        self.limits.lanes.saturating_sub(self.unfinished(0).len() + waiting)
    }

    /// Running sequences carry on under the new weights. No prompt's cache is ever given to a later sample.
    pub fn swap(&mut self, snapshot: &Snapshot) {
        let start = Instant::now();
        self.decoder.weights.trained.set_bytes(snapshot.bytes());
        self.decoder.weights.prepack();
        self.version = snapshot.version();
        self.effort.swap_s += start.elapsed().as_secs_f64();
    }

    /// What was done since the last call.
    pub fn take_effort(&mut self) -> Effort {
        std::mem::take(&mut self.effort)
    }

    /// Starts the waiting requests that fit or, if there are none, decodes one token. Returns the groups that ended.
    pub fn step(&mut self) -> Result<Vec<(Id, Vec<Sample>)>> {
        let (start, first_new) = (Instant::now(), self.running.len());
        self.admit();
        if self.running.len() > first_new {
            self.prefill(first_new)?;
            self.effort.prefill_s += start.elapsed().as_secs_f64();
        } else if self.running.is_empty() {
            ensure!(self.waiting.is_empty(), "a request is larger than the whole engine");
        } else {
            self.decode()?;
            self.effort.decode_s += start.elapsed().as_secs_f64();
        }
        let ended = self.running.extract_if(.., |group| group.rows.iter().all(Option::is_none));
        let release = |group: Running<Id>| {
            self.arena.give_back(group.prompt_rows);
            (group.id, group.samples)
        };
        Ok(ended.map(release).collect())
    }

    fn admit(&mut self) {
        let (mut busy, mut tokens) = (self.unfinished(0).len(), 0);
        while let Some((_, request)) = self.waiting.front()
            && busy + request.samples <= self.limits.lanes
            && tokens < PREFILL_TOKENS
            && !(self.limits.alone && busy > 0)
            && let lengths = std::iter::repeat_n(self.limits.max_new_tokens, request.samples)
            && let Some(mut rows) = self.arena.take_all(lengths.chain([request.prompt.len()]))
        {
            let (id, request) = self.waiting.pop_front().expect("it was just seen");
            (busy, tokens) = (busy + request.samples, tokens + request.prompt.len());
            let prompt_rows = rows.pop().expect("the prompt's rows were asked for last");
            let samples = vec![Sample::default(); request.samples];
            self.running.push(Running {
                id,
                request,
                prompt_rows,
                samples,
                rows: rows.into_iter().map(Some).collect(),
            });
        }
    }

    /// The (group, sample) of each unfinished sequence, from group `first` on.
    fn unfinished(&self, first: usize) -> Vec<(usize, usize)> {
        let groups = self.running.iter().enumerate().skip(first);
        let all = groups.flat_map(|(group, running)| (0..running.rows.len()).map(move |sample| (group, sample)));
        all.filter(|&(group, sample)| self.running[group].rows[sample].is_some()).collect()
    }

    fn prefill(&mut self, first: usize) -> Result<()> {
        let new = &self.running[first..];
        let prompts: Vec<_> = new.iter().map(|group| (&group.request.prompt[..], group.prompt_rows.start)).collect();
        self.effort.prefill_tokens += prompts.iter().map(|(prompt, _)| prompt.len() as u64).sum::<u64>();
        let logits = self.decoder.prefill(&mut self.cache, &prompts);
        let sequences = self.unfinished(first);
        let groups: Vec<i64> = sequences.iter().map(|(group, _)| (group - first) as i64).collect();
        let logits = logits.index_select(0, &Tensor::from_slice(&groups).to_device(logits.device()));
        self.extend(&sequences, self.sample(logits, &self.draws(&sequences)))
    }

    fn decode(&mut self) -> Result<()> {
        let sequences = self.unfinished(0);
        let lane = |&(group, sample): &(usize, usize)| {
            let group = &self.running[group];
            let (tokens, start) = (&group.samples[sample].tokens, group.rows[sample].as_ref()?.start);
            Some(Lane { token: *tokens.last()?, prompt: group.prompt_rows.clone(), own: start..start + tokens.len() })
        };
        let lanes: Option<Vec<Lane>> = sequences.iter().map(lane).collect();
        let (lanes, draws) = (lanes.expect("a running sequence has rows and a token"), self.draws(&sequences));
        let drawn = match &mut self.replay {
            Some(replay) => replay.step(&self.decoder, &mut self.cache, &lanes, &draws)?,
            None => {
                let logits = self.decoder.decode(&mut self.cache, &lanes);
                self.sample(logits, &draws)
            }
        };
        self.effort.decode_steps += 1;
        self.effort.decode_tokens += sequences.len() as u64;
        self.extend(&sequences, drawn)
    }

    fn sample(&self, mut logits: Tensor, draws: &[Draw]) -> Vec<Drawn> {
        if let Some(nucleus) = self.limits.nucleus {
            logits = nucleus.cut(&logits, draws);
        }
        self.decoder.sample(&logits, draws)
    }

    fn draws(&self, sequences: &[(usize, usize)]) -> Vec<Draw> {
        let draw = |&(group, sample): &(usize, usize)| {
            let Running { request, samples, .. } = &self.running[group];
            let uniform = request.stream.branch(sample as u64).uniform(samples[sample].tokens.len() as u64);
            Draw { temperature: request.temperature as f32, uniform: uniform as f32 }
        };
        sequences.iter().map(draw).collect()
    }

    /// Gives each sequence its next token.
    fn extend(&mut self, sequences: &[(usize, usize)], drawn: Vec<Drawn>) -> Result<()> {
        for (&(group, index), drawn) in sequences.iter().zip(drawn) {
            ensure!(
                drawn.logprob.is_finite(),
                "the weights of version {} give logits that are not finite",
                self.version
            );
            let Running { samples, rows, .. } = &mut self.running[group];
            let sample = &mut samples[index];
            sample.tokens.push(drawn.token);
            sample.logprobs.push(drawn.logprob);
            sample.versions.push(self.version.0);
            sample.entropy += drawn.entropy;
            let stopped = self.stop_ids.contains(&drawn.token);
            sample.truncated = !stopped && sample.tokens.len() == self.limits.max_new_tokens;
            if let Some(rows) = rows[index].take_if(|_| stopped || sample.truncated) {
                self.arena.give_back(rows);
            }
        }
        Ok(())
    }
}
