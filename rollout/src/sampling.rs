//! How a request's tokens are drawn, and when it ends. Training, `eval`, `generate` and `serve` all start from
//! [`Sampling::new`], and the engine asks only this file what a setting means.

use std::sync::Arc;

use stagger_common::Config;
use stagger_model::{Draw, download, upload};
use stagger_task::{CallFormat, Chat, Grammar};
use tch::{Kind, Tensor};

/// Decoding a piece of a text may spoil its first character, or drop its first space.
const MARGIN: usize = 5;
/// Far enough below any logit to have no mass at any temperature, yet finite, so that entropies are.
const EXCLUDED: f64 = -1e9;

#[derive(Clone, Default)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f64,
    pub max_tokens: usize,
    /// Never for training, whose ratios need the whole distribution.
    pub nucleus: Option<Nucleus>,
    /// How many of the likeliest tokens to report beside each one.
    pub alternatives: usize,
    pub stop_ids: Vec<u32>,
    /// The run's, which are looked for in all that was drawn.
    pub stop_strings: Vec<String>,
    /// A client's, which are looked for only in the text that it is shown. Which tokens those are depends on `has_tools`.
    pub shown_stops: Vec<String>,
    pub has_tools: bool,
    /// What an earlier request drew of the same answer, in which one of those may begin.
    pub drawn_before: Vec<u32>,
    /// Reads the ids, to find those.
    pub chat: Option<Arc<Chat>>,
    /// What the answer must be.
    pub grammar: Option<Grammar>,
}

/// Why a sample ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    /// At a stop token or a stop string.
    Stop,
    Length,
}

impl Sampling {
    pub fn new(config: &Config, chat: &Arc<Chat>) -> Self {
        Self {
            temperature: config.temperature,
            max_tokens: config.max_new_tokens,
            stop_ids: chat.tokenizer.stop_ids().to_vec(),
            stop_strings: config.stop.0.clone(),
            chat: Some(chat.clone()),
            ..Self::default()
        }
    }

    /// Asked after each token, with all the `ids` that the request has drawn.
    pub(crate) fn finish(&self, ids: &[u32]) -> Option<Finish> {
        if ids.last().is_some_and(|id| self.stop_ids.contains(id)) || self.ends_with_stop_string(ids) {
            return Some(Finish::Stop);
        }
        (ids.len() == self.max_tokens).then_some(Finish::Length)
    }

    fn ends_with_stop_string(&self, ids: &[u32]) -> bool {
        let Some(chat) = &self.chat else { return false };
        let ends_with = |stops: &[String], is_read: &dyn Fn(u32) -> bool| {
            // Only the end of the text need be read, and a token has at least one byte.
            let Some(longest) = stops.iter().map(String::len).max() else { return false };
            let backwards = self.drawn_before.iter().chain(ids).rev();
            let mut tail = Vec::from_iter(backwards.copied().filter(|id| is_read(*id)).take(longest + MARGIN));
            tail.reverse();
            let text = chat.tokenizer.show(&tail);
            stops.iter().any(|stop| text.contains(stop))
        };
        // Harmony's headers are plain words that no client is shown.
        let is_shown = || {
            let text = chat.read(&[&self.drawn_before, ids].concat(), self.has_tools);
            self.shown_stops.iter().any(|stop| text.contains(stop))
        };
        ends_with(&self.stop_strings, &|_| true)
            || (ends_with(&self.shown_stops, &|id| chat.is_text(id, self.has_tools))
                && (chat.format != CallFormat::Harmony || is_shown()))
    }

    /// Whether there is more to do than to draw, which a step that is one graph cannot.
    pub(crate) fn needs_logits(&self) -> bool {
        self.nucleus.is_some() || self.alternatives > 0 || self.grammar.is_some()
    }

    /// Changes the `logits` `[lanes, vocabulary]` of one request's samples in place, before their tokens are drawn. Returns
    /// each one's alternatives, with their log-probabilities as a drawn token has them.
    pub(crate) fn shape(&self, mut logits: Tensor, draws: &[Draw]) -> Vec<Vec<(u32, f32)>> {
        if let Some(nucleus) = self.nucleus {
            logits.copy_(&nucleus.cut(&logits, draws));
        }
        if self.alternatives == 0 {
            return vec![Vec::new(); draws.len()];
        }
        let count = self.alternatives.min(logits.size()[1] as usize);
        let temperature = if self.temperature > 0.0 { f64::from(self.temperature as f32) } else { 1.0 };
        let all = (logits.to_kind(Kind::Float) / temperature).log_softmax(1, Kind::Float);
        let (logprobs, tokens) = all.topk(count as i64, 1, true, true);
        let ids = download::<i64>(&tokens).into_iter().map(|token| token as u32);
        Vec::from_iter(ids.zip(download::<f32>(&logprobs))).chunks(count).map(<[_]>::to_vec).collect()
    }
}

/// One lane's `logits` `[vocabulary]`, with no mass outside the `allowed` ids.
pub(crate) fn keep_only(logits: &Tensor, allowed: &[u32]) -> Tensor {
    let mut is_refused = vec![true; logits.numel()];
    allowed.iter().for_each(|id| is_refused.get_mut(*id as usize).into_iter().for_each(|own| *own = false));
    logits.masked_fill(&upload(&Tensor::from_slice(&is_refused), logits.device()), EXCLUDED)
}

#[derive(Clone, Copy, Debug)]
pub struct Nucleus {
    pub top_k: usize,
    pub top_p: f64,
}

impl Nucleus {
    /// Nothing, if neither is given.
    pub fn of(top_k: Option<usize>, top_p: Option<f64>) -> Option<Self> {
        let nucleus = Self { top_k: top_k.unwrap_or(usize::MAX), top_p: top_p.unwrap_or(f64::INFINITY) };
        (top_k.is_some() || top_p.is_some()).then_some(nucleus)
    }

    /// Keeps the `top_k` likeliest of `logits` `[lanes, vocabulary]`, then the fewest of those that hold `top_p` of
    /// their mass, as transformers does.
    fn cut(self, logits: &Tensor, draws: &[Draw]) -> Tensor {
        let temperatures: Vec<f32> = draws.iter().map(|draw| draw.temperature.max(1e-6)).collect();
        let (best, tokens) = logits.topk(self.top_k.min(logits.size()[1] as usize) as i64, 1, true, true);
        let temperatures = Tensor::from_slice(&temperatures).to_device(logits.device()).unsqueeze(1);
        let masses = (&best / temperatures).softmax(1, Kind::Float);
        let beyond = (masses.cumsum(1, Kind::Float) - masses).ge(self.top_p.max(f32::MIN_POSITIVE.into()));
        logits.full_like(EXCLUDED).scatter(1, &tokens, &best.masked_fill(&beyond, EXCLUDED))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_s_stop_is_not_found_in_the_spelling_of_a_token_that_it_never_sees() {
        let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/pytorch/qwen2");
        let tokenizer = stagger_task::Tokenizer::new(&stagger_model::Source::open(model).unwrap().files).unwrap();
        let [special, plain] = ["a<bos>", "a<"].map(|text| tokenizer.encode_rendered(text).unwrap());
        let usual = Sampling::new(&Config::default(), &Arc::new(Chat::new(tokenizer)));
        let of_client = Sampling { shown_stops: vec!["<".into()], ..usual.clone() };
        assert_eq!([of_client.finish(&special), of_client.finish(&plain)], [None, Some(Finish::Stop)]);
        assert_eq!(Sampling { stop_strings: vec!["<".into()], ..usual }.finish(&special), Some(Finish::Stop));
    }

    #[test]
    fn top_p_counts_the_mass_that_top_k_leaves() {
        let logits = Tensor::from_slice(&[0.15_f32, 0.5, 0.05, 0.3]).log().unsqueeze(0);
        for (top_k, top_p, temperature, kept) in [
            (3, 1.0, 1.0, [1, 1, 0, 1]),
            (9, 0.6, 1.0, [0, 1, 0, 1]),
            (2, 0.6, 1.0, [0, 1, 0, 0]),
            (9, 0.6, 0.5, [0, 1, 0, 0]),
        ] {
            let cut = Nucleus { top_k, top_p }.cut(&logits, &[Draw { temperature, uniform: 0.0 }]);
            assert_eq!(Vec::<i64>::try_from(cut.eq_tensor(&logits).view(-1)).unwrap(), kept);
        }
    }
}
