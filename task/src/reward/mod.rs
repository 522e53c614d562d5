//! Gives completions their rewards. Rules and reward models run at once, on the caller's thread. Python and HTTP
//! rewards run in pools, while generation goes on.

mod failures;
mod forfeits;
mod http;
mod math;
mod pool;
mod python;
mod score;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
pub use failures::Failures;
use pool::{Call, Pool};
pub use score::Score;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use stagger_common::config::{Judge, Term};
use stagger_common::{Config, Logged, Trajectory};

use crate::data::template_variables;
use crate::vision::marker;
use crate::{Prompt, Tokenizer, Variables};

/// A model that scores text. The crate that runs models implements it.
pub trait RewardModel: Send {
    /// The score of each finished text or conversation, or why it cannot be read.
    fn score(&self, wholes: &[Prompt], variables: &Variables) -> Vec<Result<f64>>;
}

/// The completions of one row.
pub struct Case {
    /// As in a lease. It may be empty if no reward reads it.
    pub row: String,
    pub answer: String,
    pub texts: Vec<String>,
    /// Each sample's, after its prompt.
    pub ids: Vec<Vec<u32>>,
    pub samples: Vec<Trajectory>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Row<'a> {
    pub prompt: Prompt,
    #[serde(borrow)]
    pub columns: BTreeMap<String, &'a RawValue>,
}

impl<'a> Row<'a> {
    pub fn parse(json: &'a str) -> Result<Self> {
        serde_json::from_str(json).context("the row cannot be read")
    }

    /// A column as text, whatever the case of its name.
    pub fn text(&self, column: &str) -> Option<String> {
        let json = self.columns.iter().find(|(name, _)| name.eq_ignore_ascii_case(column))?.1.get();
        Some(serde_json::from_str(json).unwrap_or_else(|_| json.to_owned()))
    }
}

/// Every message of an episode.
fn conversation_of(sample: &Trajectory) -> Option<Vec<Value>> {
    let lists = sample.episode.as_ref().map(|episode| [&episode.prompt, &episode.messages])?;
    Some(lists.into_iter().flat_map(|json| serde_json::from_str::<Vec<Value>>(json).unwrap_or_default()).collect())
}

impl Case {
    /// Samples of a model's, with the texts that its `tokenizer` gives them.
    pub fn of_samples(row: String, answer: String, samples: Vec<Trajectory>, tokenizer: &Tokenizer) -> Self {
        let row = if tokenizer.sees() { marker::as_tags(&row).into_owned() } else { row };
        let texts = samples.iter().map(|sample| tokenizer.answer_of(sample)).collect();
        let ids = samples.iter().map(|sample| tokenizer.plain_ids(sample.after_opening())).collect();
        Self { row, answer, texts, ids, samples }
    }

    fn row(&self) -> Result<Row<'_>> {
        Row::parse(&self.row)
    }

    fn source(&self) -> Option<String> {
        self.row().ok()?.text("data_source")
    }
}

/// One term's scores for some samples of a case.
struct Verdict {
    ticket: u64,
    term: usize,
    samples: Range<usize>,
    scores: Result<Vec<Score>>,
}

enum Backend {
    Rule(fn(&str, &str) -> bool),
    Model(Box<dyn RewardModel>),
    Pool(Pool),
}

struct Pending<Id> {
    id: Id,
    samples: Vec<Trajectory>,
    /// For each, whether a term with a weight has failed.
    is_lost: Vec<bool>,
    /// For each term, and each sample. They are added in the order of the terms, whichever came first.
    logged: BTreeMap<(usize, usize), Vec<Logged>>,
    awaited: usize,
    /// The episodes that need no scoring, each with its place in the case.
    settled: Vec<(usize, Trajectory)>,
}

pub struct Rewards<Id> {
    terms: Vec<(Term, Backend)>,
    pending: BTreeMap<u64, Pending<Id>>,
    tickets: u64,
    has_agent: bool,
    is_unrewarded: bool,
    python_files: Vec<PathBuf>,
    attributes: Option<Vec<String>>,
    verdicts: (Sender<Verdict>, Receiver<Verdict>),
}

impl<Id> Rewards<Id> {
    /// Fails if a model or a Python function cannot be loaded.
    pub fn new(
        config: &Config,
        terms: &[Term],
        load_model: impl Fn(&str) -> Result<Box<dyn RewardModel>>,
    ) -> Result<Self> {
        let verdicts = mpsc::channel();
        let mut python_files = Vec::new();
        let mut attributes: Option<Vec<String>> = None;
        let mut backend = |judge: &Judge| -> Result<Backend> {
            Ok(match judge {
                Judge::Exact => Backend::Rule(|text, answer| text.trim() == answer.trim()),
                Judge::Math => Backend::Rule(math::is_right),
                Judge::Model(model) => Backend::Model(load_model(model)?),
                Judge::Python(function) => {
                    let (pool, loaded) = python::pool(config, function, &verdicts.0)?;
                    python_files.extend(loaded.files);
                    loaded.attributes.into_iter().for_each(|names| attributes.get_or_insert_default().extend(names));
                    Backend::Pool(pool)
                }
                Judge::Http(url) => Backend::Pool(http::pool(&config.rewards, url, &verdicts.0)?),
            })
        };
        let load = |term: Term| {
            let backend = backend(&term.judge).with_context(|| format!("cannot load the reward `{}`", term.name))?;
            Ok((term, backend))
        };
        let terms = terms.iter().cloned().map(load).collect::<Result<_>>()?;
        Ok(Self {
            terms,
            pending: BTreeMap::new(),
            tickets: 0,
            has_agent: config.has_agent(),
            is_unrewarded: config.is_unrewarded(),
            python_files,
            attributes,
            verdicts,
        })
    }

    /// The files of the Python rewards, and the neighbours that they imported.
    pub fn python_files(&self) -> &[PathBuf] {
        &self.python_files
    }

    /// The names by which the rewards may read an environment, unless none of them can be given one.
    pub fn attributes(&self) -> Option<&[String]> {
        self.attributes.as_deref()
    }

    /// Takes the episodes out of `case` that were lost or forfeit, and those whose agent has given their reward.
    fn take_settled(&self, case: &mut Case) -> Vec<(usize, Trajectory)> {
        // The terms score an agent's last answer however it ended, unless the rest of its group is on another scale.
        let has_own = case.samples.iter().flat_map(|sample| &sample.episode).any(|own| own.own_reward.is_some());
        let can_score = |(term, _): &(Term, Backend)| !term.judge.is_rule() || !case.answer.trim().is_empty();
        let scores_forfeits = self.has_agent && !has_own && self.terms.iter().all(can_score);
        let mut settled = Vec::new();
        for at in (0..case.samples.len()).rev() {
            let Some(episode) = &case.samples[at].episode else { continue };
            let given = episode.own_reward.filter(|_| self.has_agent);
            let is_forfeit = episode.is_forfeit && (!scores_forfeits || case.samples[at].error.is_some());
            if given.is_some() || episode.is_lost || is_forfeit {
                let reward = given.filter(|_| !episode.is_lost);
                case.texts.remove(at);
                let mut sample = case.samples.remove(at);
                sample.reward = reward;
                settled.insert(0, (at, sample));
            }
        }
        settled
    }

    pub fn submit(&mut self, id: Id, mut case: Case) {
        let settled = self.take_settled(&mut case);
        let ticket = self.tickets;
        let count = case.samples.len();
        let case = Arc::new(case);
        let mut awaited = 0;
        for (term, (Term { source, .. }, backend)) in self.terms.iter().enumerate() {
            if count == 0 || (source.is_some() && *source != case.source()) {
                continue;
            }
            let give = |samples, scores| drop(self.verdicts.0.send(Verdict { ticket, term, samples, scores }));
            awaited += count;
            match backend {
                Backend::Rule(_) if self.has_agent && case.answer.trim().is_empty() => {
                    give(0..count, Err(anyhow!("the agent returned no reward, and the row has no answer")));
                }
                Backend::Rule(is_right) => {
                    give(
                        0..count,
                        Ok(case.texts.iter().map(|text| Some(is_right(text, &case.answer).into()).into()).collect()),
                    );
                }
                Backend::Model(scorer) => match case.row() {
                    Ok(Row { prompt, columns }) => {
                        let mut variables = template_variables(&columns).unwrap_or_default();
                        variables.retain(|name, value| name != "tools" || value.is_array());
                        let whole = |(sample, text): (&Trajectory, &String)| {
                            conversation_of(sample).map_or_else(|| prompt.answered(text), Prompt::Chat)
                        };
                        let wholes: Vec<_> = case.samples.iter().zip(&case.texts).map(whole).collect();
                        let scores = scorer.score(&wholes, &variables).into_iter().enumerate();
                        scores.for_each(|(at, score)| give(at..at + 1, score.map(|score| vec![Some(score).into()])));
                    }
                    Err(error) => give(0..count, Err(error)),
                },
                Backend::Pool(pool) => pool.submit(Call { ticket, term, case: case.clone(), samples: 0..count }),
            }
        }
        let mut samples = case.samples.clone();
        samples.iter_mut().for_each(|sample| sample.scores = vec![None; self.terms.len()]);
        let (is_lost, logged) = (vec![false; count], BTreeMap::new());
        self.pending.insert(ticket, Pending { id, samples, is_lost, logged, awaited, settled });
        self.tickets += 1;
    }

    /// The cases that are still being scored.
    pub fn pending(&self) -> impl ExactSizeIterator<Item = &Id> {
        self.pending.values().map(|pending| &pending.id)
    }

    /// The cases that are now whole. If some are pending, waits up to `patience` for news of one.
    pub fn collect(&mut self, patience: Duration) -> Vec<(Id, Vec<Trajectory>)> {
        let waits = !patience.is_zero() && self.pending.values().any(|pending| pending.awaited > 0);
        let first = waits.then(|| self.verdicts.1.recv_timeout(patience).ok()).flatten();
        for Verdict { ticket, term, samples, scores } in first.into_iter().chain(self.verdicts.1.try_iter()) {
            let pending = self.pending.get_mut(&ticket).expect("a case waits for all its verdicts");
            pending.awaited -= samples.len();
            for (place, at) in samples.enumerate() {
                let sample = &mut pending.samples[at];
                pending.logged.extend(scores.iter().map(|scores| ((term, at), scores[place].logged.clone())));
                let failure = match scores.as_ref().map(|scores| scores[place].value) {
                    Ok(Some(score)) if score.abs() > f64::from(f32::MAX) => {
                        format!("it gave {score:e}, which is too large")
                    }
                    Ok(score) => {
                        sample.scores[term] = score.filter(|score| !score.is_nan());
                        continue;
                    }
                    Err(error) => format!("{error:#}"),
                };
                let Term { name, weight, .. } = &self.terms[term].0;
                // The error that cost the sample its reward matters more than a watched term's.
                if *weight != 0.0 || !pending.is_lost[at] {
                    sample.set_error(format!("the reward `{name}` failed: {failure}"));
                }
                pending.is_lost[at] |= *weight != 0.0;
            }
        }
        let whole: Vec<_> = self.pending.extract_if(.., |_, pending| pending.awaited == 0).collect();
        let finish = |(_, Pending { id, mut samples, is_lost, logged, settled, .. })| {
            logged.into_iter().for_each(|((_, at), logged)| samples[at].logged.extend(logged));
            samples.iter_mut().zip(is_lost).filter(|(_, is_lost)| !is_lost).for_each(|(sample, _)| self.add_up(sample));
            settled.into_iter().for_each(|(at, sample)| samples.insert(at, sample));
            forfeits::rank_last(&mut samples);
            for episode in samples.iter_mut().filter_map(|sample| sample.episode.as_mut()) {
                episode.environment.clear();
            }
            (id, samples)
        };
        whole.into_iter().map(finish).collect()
    }

    /// As in TRL, a term that gives no score is left out of the sum. With none at all, there is no reward.
    fn add_up(&self, sample: &mut Trajectory) {
        let weights = self.terms.iter().map(|(term, _)| term.weight);
        let weighted = weights.clone().zip(&sample.scores).filter(|(weight, _)| *weight != 0.0);
        let of_environment = sample.episode.as_ref().and_then(|episode| episode.own_reward);
        let terms = weighted.filter_map(|(weight, score)| Some(weight * (*score)?));
        let sum = terms.chain(of_environment).reduce(|a, b| a + b);
        // A sample that has an error and no reward counts as lost, and a watched term loses none.
        if sum.is_none() && weights.clone().any(|weight| weight != 0.0) {
            sample.error = None;
        }
        sample.reward = sum.or(self.is_unrewarded.then_some(0.0));
    }
}
