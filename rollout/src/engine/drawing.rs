//! From a pass's logits to each sequence's next token.

use anyhow::{Result, ensure};
use stagger_model::{Arriving, Draw};
use tch::Tensor;

use super::Engine;
use super::scheduler::{Group, Place};
use crate::sampler::Token;
use crate::sampling::{Finish, keep_only};

/// The experts of the tokens that each lane has computed since its last, and how many bytes those are.
pub struct Experts {
    all: Arriving,
    lengths: Vec<usize>,
}

impl Experts {
    /// Those of each of so many `lanes`. A dense model has none.
    pub fn by_lane(experts: Option<Self>, lanes: usize) -> Vec<Vec<u8>> {
        let Some(Self { all, lengths }) = experts else { return vec![Vec::new(); lanes] };
        let mut all = all.wait::<u8>().into_iter();
        lengths.into_iter().map(|length| all.by_ref().take(length).collect()).collect()
    }
}

impl Engine {
    /// Draws each sequence's next token from its row of `logits`, and waits for that.
    pub(super) fn sample_now(&mut self, logits: Tensor, places: &[Place]) -> Result<()> {
        let experts = self.read_experts(places);
        let mut tokens = self.draw(&logits, places, &self.draws(places));
        self.follow_grammars(&logits, places, &mut tokens);
        let mut all = places.iter().zip(tokens).zip(Experts::by_lane(experts, places.len()));
        all.try_for_each(|((place, token), experts)| self.append(*place, token, &experts))
    }

    fn draw(&self, logits: &Tensor, places: &[Place], draws: &[Draw]) -> Vec<Token> {
        let has_nucleus = places.iter().any(|place| self.request(*place).sampling.nucleus.is_some());
        let logits = if has_nucleus { logits.copy() } else { logits.shallow_clone() };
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
        let drawn = self.runner.decoder.sample(&logits, draws).into_iter().zip(alternatives);
        drawn
            .map(|(drawn, alternatives)| Token { drawn, version: self.version, alternatives, is_forced: false })
            .collect()
    }

    /// A token that its grammar refuses is drawn again, among those that it allows. The two draws together follow the
    /// distribution that a mask gives, and a token that passed at once is a draw from the model's own.
    fn follow_grammars(&mut self, logits: &Tensor, places: &[Place], tokens: &mut [Token]) {
        let (mut lanes, mut masked) = (Vec::new(), Vec::new());
        for (lane, place) in places.iter().enumerate() {
            if let Some(grammar) = &mut self.scheduler.sequence(*place).grammar
                && !grammar.accepts(tokens[lane].drawn.token)
            {
                lanes.push(lane);
                masked.push(keep_only(&logits.get(lane as i64), &grammar.allowed()));
            }
        }
        if lanes.is_empty() {
            return;
        }
        let refused = Vec::from_iter(lanes.iter().map(|lane| places[*lane]));
        let again = |(place, draw): (&Place, Draw)| {
            let seed = self.request(*place).seed.named("grammar").branch(place.index as u64);
            Draw { uniform: seed.uniform(self.drawn_count(*place) as u64) as f32, ..draw }
        };
        let draws = Vec::from_iter(refused.iter().zip(self.draws(&refused)).map(again));
        for (lane, token) in lanes.into_iter().zip(self.draw(&Tensor::stack(&masked, 0), &refused, &draws)) {
            self.scheduler.sequence(places[lane]).grammar.as_mut().map(|grammar| grammar.accepts(token.drawn.token));
            tokens[lane] = Token { is_forced: true, ..token };
        }
    }

    pub(super) fn draws(&self, places: &[Place]) -> Vec<Draw> {
        let draw = |&place: &Place| {
            let request = self.request(place);
            let uniform = request.seed.branch(place.index as u64).uniform(self.drawn_count(place) as u64);
            Draw { temperature: request.sampling.temperature as f32, uniform: uniform as f32 }
        };
        places.iter().map(draw).collect()
    }

    /// Starts to read the experts of the rows that these sequences have computed since the last call.
    pub(super) fn read_experts(&self, places: &[Place]) -> Option<Experts> {
        let width = Some(self.runner.decoder.architecture.experts_per_token()).filter(|width| *width > 0)?;
        let unread = |&place: &Place| {
            let sequence = self.sequence(place);
            let path = sequence.table_and_path().1;
            &path.rows
                [sequence.awaited_lane.map_or(sequence.experts.len() / width, |_| path.computed - 1)..path.computed]
        };
        let lengths = places.iter().map(|place| unread(place).len() * width).collect();
        Some(Experts { all: self.runner.cache.experts_of(places.iter().flat_map(unread).copied()), lengths })
    }

    /// Gives a sequence its next token, and the `experts` of those that it has computed since its last.
    pub(super) fn append(&mut self, place: Place, mut token: Token, experts: &[u8]) -> Result<()> {
        ensure!(
            token.drawn.logprob.is_finite(),
            "the weights of version {} give logits that are not finite",
            token.version
        );
        let Group { request, sequences, began_with, .. } = &mut self.scheduler.groups[place.group];
        token.version = began_with.filter(|_| sequences[place.index].ids.is_empty()).unwrap_or(token.version);
        // A listener that has left is no reason to stop.
        let _ = request.listener.as_ref().map(|listener| listener.send(token.clone()));
        let sequence = &mut sequences[place.index];
        sequence.ids.push(token.drawn.token);
        sequence.tokens.push(token);
        sequence.experts.extend(experts);
        let is_stuck = sequence.grammar.as_ref().is_some_and(|grammar| grammar.is_stuck());
        if let Some(finish) = is_stuck.then_some(Finish::Length).or_else(|| request.sampling.finish(&sequence.ids)) {
            self.scheduler.end(place, finish);
        }
        Ok(())
    }
}
