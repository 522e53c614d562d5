//! A run's rows as token ids, and which of them fills each slot.

mod answers;
mod arrow;
mod builtin;
mod card;
mod files;
mod formats;
mod held_out;
mod json;
mod layout;
mod lesson;
mod media;
mod messages;
mod mix;
mod padding;
mod parquet;
mod pictures;
mod reader;
mod splits;
mod spreadsheet;
mod supervised;
mod table;
mod typed;
mod unseen;

use std::sync::Arc;

use anyhow::{Context, Result};
pub(crate) use layout::template_variables;
pub use lesson::Lesson;
pub use messages::checked_message;
pub(crate) use messages::from_text;
pub use mix::Mix;
use prost::Message;
pub use reader::{Reader, Use};
use stagger_common::config::{Prompts, Sources};
use stagger_common::{Image, Task, TrajectoryGroup, Version};
use table::Table;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    pub line: usize,
    /// Which of the setting's sources it came from, and its `data_source` or else that source's name.
    pub part: usize,
    pub source: Arc<str>,
    /// For sampling and scoring.
    pub prompt: Vec<u32>,
    /// Those in its prompt, or in its supervised texts.
    pub images: Vec<Image>,
    pub answer: String,
    /// A hash of what it asks, by which a held-out prompt is found among the training rows.
    pub asked: u64,
    /// The same without any system message.
    pub question: u64,
    /// A lease's `row`, if a reward reads it.
    pub context: String,
    /// For supervised training: a conversation's trajectories, or one group of ranked texts.
    pub groups: Vec<TrajectoryGroup>,
    /// What the row holds that the model will never see.
    pub warning: Option<&'static str>,
}

impl Row {
    /// The tokens of its prompt, or of its longest supervised text.
    pub fn longest(&self) -> usize {
        self.groups
            .iter()
            .flat_map(TrajectoryGroup::whole_texts)
            .map(|ids| ids.len())
            .fold(self.prompt.len(), usize::max)
    }
}

/// How far a branch has moved the order of its rows against its steps, so that it goes on where its parent stopped.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Shift {
    pub train: i64,
    pub pretraining: i64,
}

#[derive(Clone, Debug, Default)]
pub struct Data {
    pub train: Vec<Row>,
    /// Empty unless the run evaluates.
    pub held_out: Vec<Row>,
    pub pretraining: Vec<Row>,
    /// Rows left out for their length.
    pub skipped: usize,
    pub mix: Mix,
    pub shift: Shift,
}

impl Data {
    /// Differs whenever a row or their order does.
    pub fn fingerprint(&self) -> u64 {
        let mut hash = xxhash_rust::xxh3::Xxh3::new();
        for row in self.train.iter().chain(&self.held_out).chain(&self.pretraining) {
            let lengths = [row.prompt.len() as u32, row.answer.len() as u32];
            lengths.iter().chain(&row.prompt).for_each(|number| hash.update(&number.to_le_bytes()));
            let supervised = Lesson::of(&row.groups).encode_to_vec();
            hash.update(&[row.answer.as_bytes(), row.context.as_bytes(), &supervised].concat());
        }
        hash.digest()
    }

    pub fn row(&self, task: Task, seed: u64) -> &Row {
        match task {
            Task::Eval { index, .. } => &self.held_out[index as usize],
            Task::Train { slot, attempt } => &self.train[self.pick(slot.0, attempt, seed)],
        }
    }

    /// The index of the training row at this position. Each `draw` gives another.
    pub fn pick(&self, position: u64, draw: u32, seed: u64) -> usize {
        self.mix.pick(self.train.len(), position.saturating_add_signed(self.shift.train), draw, seed)
    }

    /// The groups of the `count` training rows that the step after `version` learns from.
    pub fn supervised_batch(&self, version: Version, count: usize, seed: u64) -> Vec<TrajectoryGroup> {
        batch_of(&self.train, &self.mix, self.shift.train, version, count, seed)
    }

    /// As [`Self::supervised_batch`], from the pretraining rows, if there are any.
    pub fn pretraining_batch(&self, version: Version, count: usize, seed: u64) -> Vec<TrajectoryGroup> {
        batch_of(&self.pretraining, &Mix::default(), self.shift.pretraining, version, count, seed)
    }
}

/// Two columns of numbers, from a file in any supported format.
pub fn numbers(data: &Sources, columns: [&str; 2]) -> Result<Vec<[f64; 2]>> {
    let settings = Prompts { column: columns[0].into(), answer_column: columns[1].into(), ..Prompts::default() };
    let table = Table::open(data, &settings, false, &columns)?;
    let number = |text: &str, column: &str| -> Result<f64> {
        let cell = layout::Columns::new(text, &settings)?
            .text(column)?
            .with_context(|| format!("the row has no `{column}`"))?;
        let number = cell.trim().parse().ok().filter(|number: &f64| number.is_finite());
        number.with_context(|| format!("`{column}` is {cell:?}, and must be a finite number"))
    };
    let row = |(line, text): &(usize, String)| {
        number(text, columns[0])
            .and_then(|first| Ok([first, number(text, columns[1])?]))
            .with_context(|| table.place(*line))
    };
    table.rows.iter().map(row).collect()
}

fn batch_of(rows: &[Row], mix: &Mix, shift: i64, version: Version, count: usize, seed: u64) -> Vec<TrajectoryGroup> {
    let positions = (0..count as u64).filter(|_| !rows.is_empty()).map(|index| version.0 * count as u64 + index);
    let positions = positions.map(|position| position.saturating_add_signed(shift));
    positions.flat_map(|position| rows[mix.pick(rows.len(), position, 0, seed)].groups.clone()).collect()
}
