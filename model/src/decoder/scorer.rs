//! A reward model: a sequence classifier with one output, which reads text through its own tokenizer.

use anyhow::{Result, ensure};
use serde_json::json;
use stagger_common::config::Kernels;
use stagger_common::{Config, Trajectory, pulse};
use stagger_task::{ModelFolder, Prompt, RewardModel, Rewards, Tokenizer, Variables};

use crate::{Compute, Decoder, Output, Packed, SharedPrompt, Source};

/// No more texts join a pass once it has this many tokens.
const PASS_TOKENS: usize = 1024;

/// The rewards of `config`, with any reward model among them on `compute`.
pub fn load_rewards<Id>(config: &Config, compute: Compute) -> Result<Rewards<Id>> {
    Rewards::new(config, &config.reward.terms, |model| Ok(Box::new(Scorer::load(model, compute, config.kernels)?)))
}

pub struct Scorer {
    decoder: Decoder,
    tokenizer: Tokenizer,
    offset: f64,
}

impl Scorer {
    /// The field of config.json that is subtracted from the classifier's output.
    pub const OFFSET: &str = "score_offset";

    /// Checks all that can be checked without loading the weights.
    pub fn find(model: &str) -> Result<Source> {
        let source = Source::open(model)?;
        ensure!(source.architecture.scorer, "`{model}` is no reward model; make one with `launch reward-model`");
        Ok(source)
    }

    fn load(model: &str, compute: Compute, kernels: Kernels) -> Result<Self> {
        let mut source = Self::find(model)?;
        // A config may leave it to its family's default.
        source.files.amend_text_model(json!({"pad_token_id": source.architecture.padding}))?;
        Ok(Self {
            decoder: Decoder::load(&source, compute, kernels)?,
            tokenizer: Tokenizer::new(&source.files)?,
            offset: source.files.json("config.json")?[Self::OFFSET].as_f64().unwrap_or_default(),
        })
    }
}

impl RewardModel for Scorer {
    fn score(&self, wholes: &[Prompt], variables: &Variables) -> Vec<Result<f64>> {
        let encode = |whole| {
            let ids = self.tokenizer.encode_to_score(whole, variables)?;
            let context = self.decoder.architecture.context;
            ensure!(ids.len() <= context, "the text has {} tokens, and the model holds {context}", ids.len());
            Ok(ids)
        };
        let encoded: Vec<Result<Vec<u32>>> = wholes.iter().map(encode).collect();
        let mut scores = self.decoder.scores(encoded.iter().flatten().map(Vec::as_slice)).into_iter();
        encoded
            .into_iter()
            .map(|ids| ids.map(|_| scores.next().expect("each text has a score") - self.offset))
            .collect()
    }
}

impl Decoder {
    /// A scorer's output at the end of each text.
    fn scores<'a>(&self, texts: impl Iterator<Item = &'a [u32]>) -> Vec<f64> {
        let mut texts = texts.peekable();
        let mut scores = Vec::new();
        while texts.peek().is_some() {
            pulse::beat();
            let mut tokens = 0;
            let pass =
                std::iter::from_fn(|| texts.next_if(|_| tokens < PASS_TOKENS).inspect(|ids| tokens += ids.len()));
            let nothing_more = Trajectory::default();
            let pass: Vec<_> =
                pass.map(|prompt| SharedPrompt { prompt, images: &[], trajectories: vec![&nothing_more] }).collect();
            let values = self.measure(&Packed::of(&pass, self.compute().device), Output::Values);
            scores.extend(Vec::<f64>::try_from(values).expect("values are a vector"));
        }
        scores
    }
}
