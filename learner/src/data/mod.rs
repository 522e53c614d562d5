//! A run's prompts as token ids, and which of them fills each slot.

mod jsonl;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use stagger_common::config::{Chat, OverLong};
use stagger_common::random::Stream;
use stagger_common::{Config, Task};
use stagger_model::{Architecture, Prompt, Tokenizer};

pub const ADDITION: &str = "addition";
/// Of the 10,000 sums. The built-in model was never trained on these.
const ADDITION_HELD_OUT: usize = 500;

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub line: usize,
    pub prompt: Vec<u32>,
    pub answer: String,
}

/// A row before it is tokenized.
struct Raw {
    line: usize,
    prompt: Prompt,
    /// Text that is meant to be asked, rather than continued.
    is_question: bool,
    answer: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Data {
    pub train: Vec<Row>,
    /// Empty unless the run evaluates.
    pub held_out: Vec<Row>,
    /// Rows left out for their length.
    pub skipped: usize,
}

/// What a command does with a row's answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answers {
    Unused,
    Scored,
    /// A written-out completion then wins over a bare final answer.
    Imitated,
}

/// Reads rows for one model.
pub struct Reader<'a> {
    pub config: &'a Config,
    pub tokenizer: &'a Tokenizer,
    pub architecture: &'a Architecture,
    pub answers: Answers,
}

impl Data {
    /// Differs whenever a prompt, an answer or their order does.
    pub fn fingerprint(&self) -> u64 {
        let mut hash = xxhash_rust::xxh3::Xxh3::new();
        for row in self.train.iter().chain(&self.held_out) {
            let lengths = [row.prompt.len() as u32, row.answer.len() as u32];
            lengths.iter().chain(&row.prompt).for_each(|number| hash.update(&number.to_le_bytes()));
            hash.update(row.answer.as_bytes());
        }
        hash.digest()
    }

    /// The row of a task. First attempts walk through the data in a fresh order on each pass.
    pub fn row(&self, task: Task, seed: u64) -> &Row {
        match task {
            Task::Eval { index, .. } => &self.held_out[index as usize],
            Task::Train { slot, attempt } => {
                let order = Stream::new(seed).named("prompts").branch(attempt.into());
                &self.train[order.walk(slot.0, self.train.len() as u64) as usize]
            }
        }
    }
}

impl Reader<'_> {
    /// The training rows and the held-out rows, all with answers.
    pub fn for_training(&self) -> Result<Data> {
        let Config { data, eval, .. } = self.config;
        let (rows, mut skipped) = self.read(data)?;
        let wanted = if eval.every > 0 { eval.prompts } else { 0 };
        let (train, mut held_out) = match data.as_str() {
            ADDITION => hold_out(rows, ADDITION_HELD_OUT),
            _ if wanted == 0 || !eval.data.is_empty() => (rows, Vec::new()),
            _ if rows.len() == 1 => {
                bail!("{data} has one row, so none can be held out; set `eval.data`, or `eval.every=0`")
            }
            _ => {
                let count = wanted.min(rows.len().div_ceil(10));
                hold_out(rows, count)
            }
        };
        if wanted > 0 && !eval.data.is_empty() {
            let (rows, more) = self.read(&eval.data)?;
            (held_out, skipped) = (rows, skipped + more);
        }
        held_out.truncate(wanted);
        Ok(Data { train, held_out, skipped })
    }

    /// The rows of `addition` or of a file, in order, and how many were skipped.
    pub fn read(&self, name: &str) -> Result<(Vec<Row>, usize)> {
        let Config { prompts, max_new_tokens, .. } = self.config;
        let &Architecture { context, vocabulary, .. } = self.architecture;
        ensure!(
            *max_new_tokens < context,
            "`max_new_tokens` is {max_new_tokens}, and the model holds only {context} tokens with its prompt"
        );
        let (limit, remedy) = match context - max_new_tokens {
            room if room < prompts.max_tokens => {
                (room, "lower `max_new_tokens` to leave it room in the model's context")
            }
            _ => (prompts.max_tokens, "raise `prompts.max_tokens`"),
        };
        let raw = if name == ADDITION { self.addition() } else { jsonl::read(Path::new(name), self.answers)? };
        let (total, mut rows) = (raw.len(), Vec::new());
        ensure!(total > 0, "{name} has 0 rows; give a JSON object on each line");
        for Raw { line, prompt, is_question, answer } in raw {
            let place = || format!("{name}, line {line}");
            ensure!(
                answer.is_some() || self.answers == Answers::Unused,
                "{}: the row has no answer; add an `answer`",
                place()
            );
            let prompt = self.tokenizer.encode(&self.dress(prompt, is_question)).with_context(place)?;
            let fits = prompt.iter().all(|id| i64::from(*id) < vocabulary);
            ensure!(fits, "{}: the tokenizer gives ids beyond the model's {vocabulary}; use the model's own", place());
            if prompt.len() <= limit {
                rows.push(Row { line, prompt, answer: answer.unwrap_or_default() });
            } else if prompts.over_long == OverLong::Error {
                let (place, len) = (place(), prompt.len());
                bail!(
                    "{place}: the prompt has {len} tokens, and the limit is {limit}; {remedy}, or set `prompts.over_long=skip`"
                );
            }
        }
        ensure!(!rows.is_empty(), "all {total} rows of {name} are longer than {limit} tokens; {remedy}");
        let skipped = total - rows.len();
        Ok((rows, skipped))
    }

    fn asks(&self, is_question: bool) -> bool {
        match self.config.prompts.chat {
            Chat::Auto => is_question && self.tokenizer.has_chat_template(),
            Chat::Always => true,
            Chat::Never => false,
        }
    }

    fn dress(&self, prompt: Prompt, is_question: bool) -> Prompt {
        match prompt {
            Prompt::Text(text) if self.asks(is_question) => {
                Prompt::Chat(vec![json!({"role": "user", "content": text})])
            }
            prompt => prompt,
        }
    }

    fn addition(&self) -> Vec<Raw> {
        let sum = |index: usize| {
            let (a, b) = (index / 100, index % 100);
            let text = if self.asks(true) { format!("What is {a}+{b}?") } else { format!("{a}+{b}=") };
            Raw { line: index + 1, prompt: Prompt::Text(text), is_question: true, answer: Some((a + b).to_string()) }
        };
        (0..10_000).map(sum).collect()
    }
}

/// Splits off `count` rows, chosen the same way whatever the run's seed.
fn hold_out(rows: Vec<Row>, count: usize) -> (Vec<Row>, Vec<Row>) {
    let (len, mut rows) = (rows.len() as u64, rows.into_iter().map(Some).collect::<Vec<_>>());
    let order = Stream::new(0).named("held out");
    let held_out = (0..count as u64).filter_map(|index| rows[order.walk(index, len) as usize].take()).collect();
    (rows.into_iter().flatten().collect(), held_out)
}
