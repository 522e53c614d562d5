//! What a model is trained on, in RL, in SFT and as a reward model: tokens that follow a prompt.

use std::collections::BTreeMap;
use std::ops::{Deref, Range};

use bytes::Bytes;
use serde_json::Value;
pub use stagger_proto::wire::{Logged, ToolUse, Transcript};

use crate::image::{self, Image};
use crate::messages::{Invalid, require};

/// The longest text of a trajectory's error.
pub const MAX_ERROR_BYTES: usize = 1000;

/// The tokens after a prompt. Each is *trained* (the model wrote it, or should) or *observed* (a tool or a user did).
///
/// A completion is one trained span, a conversation is several, and a ranked text has none. An episode is one trajectory
/// however often its history was rewritten, so it has one reward and counts once.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trajectory {
    /// It was checked when the trajectory was made, and can only be read since.
    content: Content,
    /// A limit on its length came before the model was done.
    pub truncated: bool,
    /// The weighted sum of the scores. Without one, a sample is not trained on.
    pub reward: Option<f64>,
    /// One for each term of the reward.
    pub scores: Vec<Option<f64>>,
    pub logged: Vec<Logged>,
    /// Why a term or the episode failed, if one did.
    pub error: Option<String>,
    /// Present if tools, an environment or an agent took part. Until it is in a [`TrajectoryGroup`], such a trajectory
    /// follows no prompt: each of its parts starts with its own, as observed tokens.
    pub episode: Option<Transcript>,
    /// Those that its episode was shown, until it is in a group.
    pub images: Vec<Image>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Content {
    /// The stop token is included.
    pub tokens: Vec<u32>,
    /// In order, and with trained tokens between them.
    pub observed: Vec<Range<usize>>,
    /// Where a history was rewritten. Each starts a new *part*, which follows the prompt and sees no part before it.
    pub restarts: Vec<usize>,
    /// For each trained token, if it was sampled: the log-probability that it was drawn with, and the version that drew it.
    pub logprobs: Vec<f32>,
    pub versions: Vec<u64>,
    /// The sum over those of the entropy of the sampled distribution.
    pub entropy: f32,
    /// In a mixture of experts: for each token, and each of the prompt's, a byte for each expert that the sampler took it
    /// through, layer by layer. The last token of a part went through none, and has zeros.
    pub experts: Bytes,
    pub prompt_experts: Bytes,
}

impl Deref for Trajectory {
    type Target = Content;

    fn deref(&self) -> &Content {
        &self.content
    }
}

impl Trajectory {
    pub fn new(content: Content) -> Result<Self, Invalid> {
        let Content { tokens, observed, restarts, logprobs, versions, entropy, experts, .. } = &content;
        let bounds = observed.iter().flat_map(|span| [span.start, span.end]);
        require!(
            bounds.clone().is_sorted_by(|a, b| a < b) && bounds.max().unwrap_or(0) <= tokens.len(),
            "each observed span must lie between trained tokens, in order"
        );
        require!(restarts.is_empty() || content.parts().all(|part| !part.is_empty()), "a part has no tokens");
        let counts = [logprobs.len(), versions.len()];
        require!(
            counts == [0; 2] || counts == [content.trained_len(); 2],
            "{} tokens come with {} log-probabilities and {} versions",
            content.trained_len(),
            logprobs.len(),
            versions.len()
        );
        // Rounding may put a certain token slightly above 0.
        let plausible = |logprob: &f32| logprob.is_finite() && *logprob < 1e-3;
        require!(logprobs.iter().all(plausible), "a log-probability is positive or not finite");
        require!(entropy.is_finite(), "an entropy is not finite");
        let is_whole = experts.len() == content.experts_per_token() * tokens.len();
        require!(is_whole, "a sample lists more experts for some tokens than for others");
        Ok(Self { content, ..Self::default() })
    }

    /// Tokens that were given, and not sampled. All of them are trained on.
    pub fn of_tokens(tokens: Vec<u32>) -> Self {
        Self { content: Content { tokens, ..Content::default() }, ..Self::default() }
    }

    /// The same, but all between the `trained` ranges is observed. They are in order, and within `tokens`.
    pub fn with_trained_spans(tokens: Vec<u32>, trained: impl IntoIterator<Item = Range<usize>>) -> Self {
        let observed = gaps(trained.into_iter().filter(|span| !span.is_empty()), tokens.len()).collect();
        Self::new(Content { observed, tokens, ..Content::default() }).expect("the spans are in order")
    }

    pub fn set_error(&mut self, mut error: String) {
        error.truncate(error.floor_char_boundary(MAX_ERROR_BYTES));
        self.error = Some(error);
    }

    /// Why it has no reward, if a failure took that. A term that only watches may fail and leave a sample its reward.
    pub fn loss_of_reward(&self) -> Option<&str> {
        self.error.as_deref().filter(|_| self.reward.is_none())
    }

    /// By name. Of two with one name, the later.
    pub fn logged_values(&self) -> BTreeMap<String, Value> {
        self.logged.iter().map(|own| (own.name.clone(), serde_json::from_str(&own.json).unwrap_or_default())).collect()
    }

    pub fn into_content(self) -> Content {
        self.content
    }

    /// Takes the first `count` tokens off each part. All of them must be observed.
    fn cut_opening(&mut self, count: usize) {
        let Content { tokens, observed, experts, .. } = &self.content;
        let width = self.experts_per_token();
        let mut shorter = Content::default();
        let mut own_experts = Vec::new();
        for part in self.parts().filter(|part| !part.is_empty()) {
            let start = part.start + count;
            own_experts.extend(&experts[start * width..part.end * width]);
            let own = observed.iter().filter(|span| part.contains(&span.start));
            shorter.push_part(
                &tokens[start..part.end],
                own.map(|span| span.start.saturating_sub(start)..span.end - start),
            );
        }
        self.content = Content {
            tokens: shorter.tokens,
            observed: shorter.observed,
            restarts: shorter.restarts,
            experts: own_experts.into(),
            prompt_experts: experts.slice(..count * width),
            ..std::mem::take(&mut self.content)
        };
    }
}

impl Content {
    /// The ranges of `tokens` that are trained on, in order. None is empty.
    pub fn trained_spans(&self) -> impl Iterator<Item = Range<usize>> {
        gaps(self.observed.iter().cloned(), self.tokens.len())
    }

    pub fn trained_len(&self) -> usize {
        self.trained_spans().map(|span| span.len()).sum()
    }

    /// The bytes that `experts` has for each token, which is 0 where none were recorded.
    pub fn experts_per_token(&self) -> usize {
        self.experts.len() / self.tokens.len().max(1)
    }

    /// The ranges of `tokens` that each follow the prompt directly. There is one, unless a history was rewritten.
    pub fn parts(&self) -> impl Iterator<Item = Range<usize>> {
        let restarts = || self.restarts.iter().copied();
        [0].into_iter().chain(restarts()).zip(restarts().chain([self.tokens.len()])).map(|(start, end)| start..end)
    }

    /// Adds a part, whose `observed` spans count from its own start.
    pub fn push_part(&mut self, tokens: &[u32], observed: impl IntoIterator<Item = Range<usize>>) {
        let offset = self.tokens.len();
        self.restarts.extend((offset > 0).then_some(offset));
        self.tokens.extend(tokens);
        let spans = observed.into_iter().filter(|span| !span.is_empty());
        self.observed.extend(spans.map(|span| offset + span.start..offset + span.end));
    }

    /// The observed tokens with which each part begins.
    pub fn openings(&self) -> impl Iterator<Item = &[u32]> {
        self.parts().filter(|part| !part.is_empty()).map(|part| {
            let opening = self.observed.iter().find(|span| span.start == part.start);
            &self.tokens[part.start..opening.map_or(part.start, |span| span.end)]
        })
    }

    /// Its tokens after the first of those, which an episode's rewards and records take for its prompt.
    pub fn after_opening(&self) -> &[u32] {
        &self.tokens[self.openings().next().unwrap_or_default().len()..]
    }
}

/// The parts of `0..len` that no range covers.
fn gaps(ranges: impl IntoIterator<Item = Range<usize>>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    let before = move |range: Range<usize>| std::mem::replace(&mut start, range.end)..range.start;
    ranges.into_iter().chain(std::iter::once(len..len)).map(before).filter(|gap| !gap.is_empty())
}

/// A prompt with the trajectories that follow it. A pass computes the prompt once for them all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrajectoryGroup {
    pub prompt: Vec<u32>,
    pub samples: Vec<Trajectory>,
    /// Too stale to train on.
    pub masked: bool,
    /// Those in the prompt, and in any of the samples.
    pub images: Vec<Image>,
}

impl TrajectoryGroup {
    /// Samples as a rollout server gives them. Episodes bring their own prompts, and what all of those start with
    /// becomes the group's, so that it is computed once.
    pub fn of_samples(prompt: &[u32], images: &[Image], mut samples: Vec<Trajectory>) -> Self {
        let mut images = images.to_vec();
        image::join(&mut images, samples.iter_mut().flat_map(|sample| std::mem::take(&mut sample.images)));
        if samples.iter().all(|sample| sample.episode.is_none()) {
            return Self { prompt: prompt.to_vec(), samples, images, masked: false };
        }
        let shared = samples
            .iter()
            .flat_map(|sample| sample.openings())
            .reduce(|shared, opening| &shared[..shared.iter().zip(opening).take_while(|(a, b)| a == b).count()]);
        let prompt = shared.unwrap_or_default().to_vec();
        samples
            .iter_mut()
            .filter(|sample| !sample.tokens.is_empty())
            .for_each(|sample| sample.cut_opening(prompt.len()));
        Self { prompt, samples, images, masked: false }
    }

    /// A whole text to imitate. Its prompt is all before the first of the `trained` ranges, which must not start at 0.
    pub fn to_imitate(mut ids: Vec<u32>, trained: &[Range<usize>]) -> Self {
        let start = trained[0].start;
        ids.truncate(trained[trained.len() - 1].end);
        let spans = trained.iter().map(|span| span.start - start..span.end - start);
        let samples = vec![Trajectory::with_trained_spans(ids.split_off(start), spans)];
        Self { prompt: ids, samples, ..Self::default() }
    }

    /// Whole texts to rank, from the best down. What they all start with is their prompt.
    pub fn to_rank(texts: &[Vec<u32>]) -> Self {
        let shared = shared_start(texts);
        let samples = texts.iter().map(|text| Trajectory::with_trained_spans(text[shared..].to_vec(), [])).collect();
        Self { prompt: texts[0][..shared].to_vec(), samples, ..Self::default() }
    }

    /// As [`Self::to_rank`], but all after the prompt is trained on, and that is at least a token of each text. What they
    /// share would cancel in DPO's margin. Nothing, if they share not even their first token.
    pub fn to_prefer(texts: &[Vec<u32>]) -> Option<Self> {
        let shared = texts.iter().map(|text| text.len() - 1).fold(shared_start(texts), usize::min);
        let samples = texts.iter().map(|text| Trajectory::of_tokens(text[shared..].to_vec())).collect();
        (shared > 0).then(|| Self { prompt: texts[0][..shared].to_vec(), samples, ..Self::default() })
    }

    /// The prompt followed by each trajectory.
    pub fn whole_texts(&self) -> impl Iterator<Item = Vec<u32>> {
        self.samples.iter().map(|sample| [&self.prompt[..], &sample.tokens].concat())
    }
}

/// How many tokens all the `texts` start with.
fn shared_start(texts: &[Vec<u32>]) -> usize {
    let is_shared = |at: &usize| texts.iter().all(|text| text.get(*at) == texts[0].get(*at));
    (0..texts[0].len()).take_while(is_shared).count()
}

/// What learner 0 gives all learners for a step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    pub groups: Vec<TrajectoryGroup>,
    /// From a file: groups to learn from, and groups to evaluate the model on after the step.
    pub supervised: Vec<TrajectoryGroup>,
    pub evaluation: Vec<TrajectoryGroup>,
}
