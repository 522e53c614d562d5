//! Turns rows into token ids, for one model and one use.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use stagger_common::config::{Chat, OverLong, Sources, VERIFIERS};
use stagger_common::image::is_image;
use stagger_common::{Config, Placed};

use super::held_out::{Unseen, asked, split_built_in, split_files, split_prompts, stop_leaks};
use super::layout::{Asked, Columns, content, message};
use super::{Data, Mix, Row, Table, mix, pictures};
use crate::programs::Programs;
use crate::tokenizer::TooLong;
use crate::vision::parts::{Files, Gallery};
use crate::{Prompt, Tokenizer};

/// What a command does with a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Use {
    Complete,
    Score,
    Imitate,
    /// For a reward model, and for DPO.
    Rank,
    Prefer,
}

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub config: &'a Config,
    pub tokenizer: &'a Tokenizer,
    /// The most tokens that the model holds, and how many ids it has.
    pub context: usize,
    pub vocabulary: u32,
    pub usage: Use,
}

impl Reader<'_> {
    pub fn for_training(&self) -> Result<Data> {
        let Config { data, eval, pretrain, .. } = self.config;
        ensure!(!eval.data.has_shares() && !pretrain.data.has_shares(), "only the sources in `data` can have shares");
        let (rows, mut skipped) = self.read(data)?;
        let wanted = if eval.every > 0 { eval.prompts } else { 0 };
        let (mut train, mut held_out) = match data {
            _ if data.is_built_in() => split_built_in(rows),
            _ if wanted == 0 || !eval.data.is_empty() => (rows, Vec::new()),
            _ if rows.len() == 1 => {
                bail!("{data} has one row, so none can be held out; set `eval.data`, or `eval.every=0`")
            }
            _ if eval.allow_overlap => split_files(rows, wanted, data.has_shares()),
            _ => split_prompts(rows, wanted, data.has_shares()),
        };
        // All of an evaluation set stays unseen, since `launch eval` may later use more of it than the run does.
        let mut unseen = Unseen::default();
        if wanted > 0 && !eval.data.is_empty() {
            let (sets, left_out) = self.evaluation_sets(&eval.data)?;
            unseen.add(sets.iter().flatten());
            held_out = sets.into_iter().flat_map(|set| set.into_iter().take(wanted)).collect();
            skipped += left_out;
        } else if data.is_built_in() {
            held_out.truncate(wanted);
        }
        unseen.add(&held_out);
        ensure!(
            wanted == 0 || !held_out.is_empty(),
            "no row of {data} can be held out; set `eval.data`, or `eval.every=0`"
        );
        let mut pretraining = Vec::new();
        if !pretrain.data.is_empty() {
            let mut config = self.config.clone();
            (config.prompts.column, config.prompts.answer_column) = Default::default();
            let (rows, left_out) = Reader { config: &config, usage: Use::Imitate, ..*self }.read(&pretrain.data)?;
            skipped += left_out;
            pretraining = if pretrain.data.is_built_in() { split_built_in(rows).0 } else { rows };
        }
        stop_leaks(&mut train, &unseen, "data", eval)?;
        stop_leaks(&mut pretraining, &unseen, "pretrain.data", eval)?;
        Ok(Data { mix: Mix::new(data, &train)?, train, held_out, pretraining, skipped, ..Data::default() })
    }

    /// The rows of each set. Built-in tasks that are joined make one set.
    fn evaluation_sets(&self, setting: &Sources) -> Result<(Vec<Vec<Row>>, usize)> {
        let sets = match setting.is_built_in() {
            true => vec![setting.clone()],
            false => setting.all.iter().map(|source| Sources::of(vec![source.clone()])).collect(),
        };
        let mut all = Vec::new();
        let mut skipped = 0;
        for (set, name) in sets.iter().zip(mix::names(&Vec::from_iter(sets.iter().map(Sources::as_str)))) {
            let (rows, left_out) = self.for_testing(set)?;
            let alone = mix::names(&[set.as_str()]).remove(0);
            let named = |row: Row| if *row.source == alone { Row { source: name.as_str().into(), ..row } } else { row };
            all.push(rows.into_iter().map(named).collect());
            skipped += left_out;
        }
        Ok((all, skipped))
    }

    /// The rows to test a model on: all of a file's, or those that a built-in task holds out.
    pub fn for_testing(&self, name: &Sources) -> Result<(Vec<Row>, usize)> {
        self.read(name).map(|(rows, skipped)| (if name.is_built_in() { split_built_in(rows).1 } else { rows }, skipped))
    }

    /// The rows in order, and how many were skipped for their length.
    pub fn read(&self, name: &Sources) -> Result<(Vec<Row>, usize)> {
        let Config { prompts, max_new_tokens, .. } = self.config;
        let context = self.context;
        let samples = matches!(self.usage, Use::Complete | Use::Score);
        ensure!(
            !samples || *max_new_tokens < context,
            "`max_new_tokens` is {max_new_tokens}, and the model holds only {context} tokens with its prompt"
        );
        let (what, limit, remedy) = match context.saturating_sub(*max_new_tokens) {
            _ if !samples => ("text", context, "shorten it to fit the model's context"),
            room if room < prompts.max_tokens => {
                ("prompt", room, "lower `max_new_tokens` to leave it room in the model's context")
            }
            _ => ("prompt", prompts.max_tokens, "raise `prompts.max_tokens`"),
        };
        let table = self.open(name)?;
        let files = Files::default();
        let gallery = |index| Gallery::new(self.tokenizer).with_files(table.folder_of(index), &files);
        let rows = table.rows.par_iter().enumerate();
        let read: Vec<_> = rows.map(|(index, (line, text))| self.row(*line, text, || gallery(index))).collect();
        let total = read.len();
        let mut rows = Vec::new();
        for (index, (row, (line, _))) in read.into_iter().zip(&table.rows).enumerate() {
            let len = match row {
                Ok(row) if row.longest() <= limit => {
                    let part = table.part_of(index);
                    let source = if row.source.is_empty() { &table.parts[part].0 } else { &row.source }.clone();
                    rows.push(Row { part, source, ..row });
                    continue;
                }
                Ok(row) if !row.images.is_empty() => format!("{} (see `prompts.max_pixels`)", row.longest()),
                Ok(row) => row.longest().to_string(),
                Err(error) => format!("over {}", error.downcast::<TooLong>().with_context(|| table.place(*line))?.0),
            };
            ensure!(
                prompts.over_long == OverLong::Skip,
                "{}: the {what} has {len} tokens, and the limit is {limit}; {remedy}, or set `prompts.over_long=skip`",
                table.place(*line)
            );
        }
        ensure!(!rows.is_empty(), "all {total} rows of {name} are longer than {limit} tokens; {remedy}");
        let skipped = total - rows.len();
        Ok((rows, skipped))
    }

    /// Rows that bring their own `completion`. They need no prompt, and nothing in them is tokenized.
    pub fn read_completed(&self, name: &Sources) -> Result<Vec<(Row, String)>> {
        let table = self.open(name)?;
        let row = |line: usize, text: &str| {
            let columns = Columns::new(text, &self.config.prompts)?;
            let prompt = columns.prompt()?.map_or(Prompt::Text(String::new()), |asked| self.dress(asked));
            let (prompt, completion) = match (prompt, columns.stored_completion()?) {
                (prompt, Prompt::Text(completion)) => (prompt, completion),
                (Prompt::Text(text), Prompt::Chat(turns)) => {
                    (Prompt::Chat(vec![message("user", &text)]), content(&turns[turns.len() - 1]))
                }
                (chat, Prompt::Chat(turns)) => (chat, content(&turns[turns.len() - 1])),
            };
            Ok((self.scored(Row { line, ..Row::default() }, &prompt, &columns, columns.answer()?)?, completion))
        };
        let rows: Vec<Result<_>> = table.rows.par_iter().map(|(line, text)| row(*line, text)).collect();
        rows.into_iter().zip(&table.rows).map(|(row, (line, _))| row.with_context(|| table.place(*line))).collect()
    }

    fn open(&self, name: &Sources) -> Result<Table> {
        let mut table = match name.as_str().strip_prefix(VERIFIERS) {
            Some(id) => {
                ensure!(self.config.env.taskset.as_deref() == Some(id), "the rows of {name} need `--env {name}`");
                Table::of_rows(name.as_str(), Programs::load(self.config)?.tasks()?)?
            }
            None => Table::open(name, &self.config.prompts, self.asks(true), &[])?,
        };
        let reward = &self.config.reward;
        reward.terms.iter().filter_map(|term| term.source.as_ref()).for_each(|source| table.label(source));
        if self.config.has_own_prompts() || reward.functions().next().is_some() {
            table.fill_columns();
        }
        Ok(table)
    }

    /// An agent's row is its own business.
    pub(super) fn shows_images(&self) -> bool {
        self.config.prompts.images && self.tokenizer.sees() && !self.config.has_agent()
    }

    fn row<'g>(&self, line: usize, text: &str, gallery: impl FnOnce() -> Gallery<'g>) -> Result<Row> {
        let (mut marked, mut images) = (None, Vec::new());
        if self.shows_images() {
            let mut gallery = gallery();
            marked = pictures::with_markers(text, &self.config.prompts.column, &mut gallery)?;
            images = gallery.into_images()?;
        }
        let mut columns = Columns::new(marked.as_deref().unwrap_or(text), &self.config.prompts)?;
        // Rewards get the columns as they were stored.
        columns.written = text;
        let media = self.unseen_media(&columns)?;
        let mut row = match self.usage {
            Use::Imitate => self.imitation(&columns)?,
            Use::Rank | Use::Prefer => self.ranking(&columns)?,
            Use::Complete | Use::Score => self.to_sample(&columns)?,
        };
        row.line = line;
        row.warning = row.warning.or(media);
        // A row is known by its images, and not by their names.
        columns.written = marked.as_deref().unwrap_or(text);
        (row.asked, row.question) = asked(&row, &columns, self.config.has_own_prompts());
        for ids in row.groups.iter().flat_map(|group| group.whole_texts()).chain([row.prompt.clone()]) {
            let fits = ids.iter().all(|id| *id < self.vocabulary || is_image(*id));
            ensure!(fits, "the tokenizer gives ids beyond the model's {}; use the model's own", self.vocabulary);
            Placed::all(&ids, &images)?;
        }
        row.groups.iter_mut().for_each(|group| group.images.clone_from(&images));
        Ok(Row { images, ..row })
    }

    fn to_sample(self, columns: &Columns) -> Result<Row> {
        let config = self.config;
        let asked = columns.prompt();
        let asked = match asked {
            // An agent's row is its own business, whatever its columns are called.
            Err(_) if config.has_agent() => None,
            asked => asked?,
        };
        let nothing = || Asked { prompt: Prompt::Text(String::new()), is_question: true, reply: None };
        let asked = asked.or_else(|| config.has_own_prompts().then(nothing)).ok_or_else(|| columns.no_prompt())?;
        let reply = asked.reply.as_ref().map(content);
        let prompt = self.dress(asked);
        let mut row = Row::default();
        if !config.has_own_prompts() {
            let variables = columns.variables(&prompt)?;
            row.prompt = self.tokenizer.encode_with(&prompt, &variables)?;
            row.warning = self.unseen_in_prompt(&prompt, &variables)?;
        }
        if self.usage == Use::Complete && !config.has_episodes() {
            return Ok(row);
        }
        self.scored(row, &prompt, columns, columns.answer()?.or(reply).or(columns.text("completion")?))
    }

    fn asks(&self, is_question: bool) -> bool {
        match self.config.prompts.chat {
            _ if self.config.has_episodes() => true,
            Chat::Auto => is_question && self.tokenizer.has_chat_template(),
            Chat::Always => true,
            Chat::Never => false,
        }
    }

    /// A system message makes any text a conversation.
    pub(super) fn dress(&self, Asked { prompt, is_question, .. }: Asked) -> Prompt {
        let system = &self.config.prompts.system;
        let mut messages = match prompt {
            Prompt::Text(text) if self.asks(is_question) || !system.is_empty() => vec![message("user", &text)],
            Prompt::Chat(messages) => messages,
            text => return text,
        };
        if !system.is_empty() && messages[0]["role"] != "system" {
            messages.insert(0, message("system", system));
        }
        Prompt::Chat(messages)
    }

    /// Adds what rewards and episodes read. Refuses a row that no reward would score, or that lacks what one needs.
    fn scored(&self, row: Row, prompt: &Prompt, columns: &Columns, answer: Option<String>) -> Result<Row> {
        let terms = if self.usage == Use::Complete { &[] } else { &self.config.reward.terms[..] };
        if self.config.env.are_picked() {
            self.config.env.pick(columns.text("environment")?.as_deref())?;
        }
        let source = columns.text("data_source")?;
        let written = columns.answer_json()?;
        let applying = || terms.iter().filter(|term| term.source.is_none() || term.source == source);
        if applying().all(|term| term.weight == 0.0) && terms.iter().any(|term| term.weight != 0.0) {
            let known: BTreeSet<_> = terms.iter().filter_map(|term| term.source.as_ref()).collect();
            bail!(
                "no reward is for the `data_source` {:?}; there are rewards for {known:?}",
                source.unwrap_or_default()
            );
        }
        let own = source.as_deref().unwrap_or_default();
        let mut named = terms.iter().filter_map(|term| term.source.as_deref());
        if let Some(alike) = named.clone().find(|name| name.eq_ignore_ascii_case(own.trim())) {
            ensure!(
                named.any(|name| name == own),
                "the `data_source` is {own:?}, and a reward is for {alike:?}; spell them alike"
            );
        }
        // An agent may give the reward itself.
        if !self.config.has_agent() && applying().any(|term| term.judge.is_rule()) {
            let is_given = answer.as_ref().is_some_and(|answer| !answer.trim().is_empty());
            ensure!(is_given, "the row has no answer; add an `answer`, or set `prompts.answer_column`");
            ensure!(!written.starts_with(['[', '{']), "the answer must be text or a number for `math` and `exact`");
        }
        let context =
            || format!(r#"{{"prompt":{},"columns":{},"truth":{written}}}"#, serde_json::json!(prompt), columns.written);
        let context =
            if self.config.has_episodes() || self.config.reward.reads_row() { context() } else { String::new() };
        Ok(Row { answer: answer.unwrap_or_default(), context, source: source.unwrap_or_default().into(), ..row })
    }
}
