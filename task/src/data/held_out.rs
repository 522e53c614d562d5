//! Which rows are held out, and what becomes of training rows that repeat them.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Result, ensure};
use serde_json::Value;
use stagger_common::config::Eval;
use stagger_common::random::Seed;
use stagger_common::terminal::warn;
use xxhash_rust::xxh3::xxh3_64;

use super::layout::{Asked, Columns, content};
use super::{Lesson, Row, builtin};
use crate::Prompt;

/// Each task holds out the same rows, alone or in a mix, and they come out in turn.
pub(super) fn split_built_in(mut rows: Vec<Row>) -> (Vec<Row>, Vec<Row>) {
    let (mut train, mut held_out) = (Vec::new(), Vec::new());
    while let Some(task) = rows.first().map(|row| (row.line - 1) / builtin::ROWS) {
        let own: Vec<Row> = rows.extract_if(.., |row| (row.line - 1) / builtin::ROWS == task).collect();
        let (kept, held) = hold_out(own, builtin::HELD_OUT);
        train.extend(kept);
        held_out.extend(held.into_iter().enumerate());
    }
    held_out.sort_by_key(|(turn, _)| *turn);
    (train, held_out.into_iter().map(|(_, row)| row).collect())
}

/// As [`split_files`], but a prompt's rows stay together, as the several pairs of one prompt must.
pub(super) fn split_prompts(rows: Vec<Row>, wanted: usize, has_shares: bool) -> (Vec<Row>, Vec<Row>) {
    let mut seen = HashSet::new();
    let firsts = Vec::from_iter(rows.iter().filter(|row| seen.insert(row.asked)));
    if [1, rows.len()].contains(&firsts.len()) {
        return split_files(rows, wanted, has_shares);
    }
    let chosen = split_files(firsts.into_iter().cloned().collect(), wanted, has_shares).1;
    let mut asked = HashSet::<u64>::from_iter(chosen.iter().map(|row| row.asked));
    let (held, train): (Vec<Row>, Vec<Row>) = rows.into_iter().partition(|row| asked.contains(&row.asked));
    let repeats = held.into_iter().filter(|row| !asked.remove(&row.asked));
    let room = wanted.saturating_sub(chosen.len());
    (train, chosen.into_iter().chain(repeats.take(room)).collect())
}

/// Holds out a tenth of the rows, or `wanted` if that is fewer. The sources get equal parts of that if they have shares, or if
/// one would otherwise get nothing.
pub(super) fn split_files(rows: Vec<Row>, wanted: usize, has_shares: bool) -> (Vec<Row>, Vec<Row>) {
    let (len, count) = (rows.len(), wanted.min(rows.len().div_ceil(10)));
    let parts: HashSet<usize> = rows.iter().map(|row| row.part).collect();
    let drawn: HashSet<usize> = (0..count).map(|index| rows[held_out_row(index, len)].part).collect();
    if drawn == parts && !has_shares {
        return hold_out(rows, count);
    }
    let (mut train, mut held_out) = (Vec::new(), Vec::new());
    for own in rows.chunk_by(|a, b| a.part == b.part) {
        let count = (wanted / parts.len()).clamp(1, own.len().div_ceil(10)).min(own.len() - 1);
        let (kept, held) = hold_out(own.to_vec(), count);
        train.extend(kept);
        held_out.extend(held);
    }
    (train, held_out)
}

fn held_out_row(index: usize, len: usize) -> usize {
    Seed::new(0).named("held out").walk(index as u64, len as u64) as usize
}

/// Splits off `count` rows, chosen the same way whatever the run's seed.
fn hold_out(rows: Vec<Row>, count: usize) -> (Vec<Row>, Vec<Row>) {
    let (len, mut rows) = (rows.len(), rows.into_iter().map(Some).collect::<Vec<_>>());
    let held_out = (0..count).filter_map(|index| rows[held_out_row(index, len)].take()).collect();
    (rows.into_iter().flatten().collect(), held_out)
}

/// The prompts that are held out.
#[derive(Default)]
pub(super) struct Unseen {
    asked: HashSet<u64>,
    questions: HashSet<u64>,
}

impl Unseen {
    pub fn add<'a>(&mut self, rows: impl IntoIterator<Item = &'a Row>) {
        for row in rows {
            self.asked.insert(row.asked);
            self.questions.insert(row.question);
        }
    }

    /// A system message on one side alone makes no difference. Two that differ may each hold a task.
    fn has(&self, row: &Row) -> bool {
        self.asked.contains(&row.asked) || self.asked.contains(&row.question) || self.questions.contains(&row.asked)
    }
}

/// Takes out of `train` the rows that ask what a held-out row asks. If that is most of them, something else was meant.
pub(super) fn stop_leaks(train: &mut Vec<Row>, held_out: &Unseen, setting: &str, eval: &Eval) -> Result<()> {
    let (total, repeats) = (train.len(), train.iter().filter(|row| held_out.has(row)).count());
    let are_most = 2 * repeats > total;
    if repeats == 0 || (eval.allow_overlap && (are_most || !eval.data.is_empty())) {
        return Ok(());
    }
    ensure!(
        !are_most,
        "{repeats} of the {total} rows of `{setting}` repeat a held-out prompt; give `eval.data` other prompts, \
         or set `eval.allow_overlap=true` to evaluate on what is trained on"
    );
    train.retain(|row| !held_out.has(row));
    warn(format!("{repeats} rows of `{setting}` repeat a held-out prompt, and are left out"));
    Ok(())
}

/// A hash of what a row asks, the same in any format, under any column's name and with any white space. The second is
/// without any system message.
pub(super) fn asked(row: &Row, columns: &Columns, has_own_prompts: bool) -> (u64, u64) {
    let hash = |texts: Vec<String>| {
        xxh3_64(Vec::from_iter(texts.iter().flat_map(|text| text.split_whitespace())).join(" ").as_bytes())
    };
    // Ranked conversations may hold their prompt themselves.
    let within_answers = || match columns.ranking().ok()?.swap_remove(0) {
        prompt @ Prompt::Chat(_) => Some(Asked { prompt, is_question: true, reply: None }),
        Prompt::Text(_) => None,
    };
    let is_ranked = row.groups.iter().any(|group| group.samples.len() > 1);
    let whole = match columns.prompt().map(|own| own.or_else(|| is_ranked.then(within_answers)?)) {
        // An environment or an agent writes its prompt from any of the columns.
        _ if has_own_prompts && row.groups.is_empty() => hash(cells(columns)),
        Ok(Some(Asked { prompt: Prompt::Text(text), .. })) => hash(vec![text]),
        Ok(Some(Asked { prompt: Prompt::Chat(turns), .. })) => {
            let given = || turns.iter().filter(|turn| turn["role"] != "assistant" || row.groups.is_empty());
            let question = given().filter(|turn| turn["role"] != "system" && turn["role"] != "developer");
            return (hash(given().map(content).collect()), hash(question.map(content).collect()));
        }
        _ => given_ids(row),
    };
    (whole, whole)
}

/// The names and the values of a row's columns, but for those that only say where it came from.
fn cells(columns: &Columns) -> Vec<String> {
    let all: BTreeMap<String, Value> = serde_json::from_str(columns.written).unwrap_or_default();
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let told =
        all.iter().filter(|(name, value)| !value.is_null() && !["", "data_source", "split"].contains(&name.as_str()));
    let cells: Vec<String> = told.map(|(name, value)| format!("{name}={}", text(value))).collect();
    if cells.is_empty() { vec![columns.written.into()] } else { cells }
}

/// For a row with no column for its prompt. Plain text has no prompt at all, so there it is the whole.
fn given_ids(row: &Row) -> u64 {
    let mut ids = Vec::new();
    for part in Lesson::of(&row.groups).parts {
        ids.extend(&part.prompt);
        ids.extend(part.completion.iter().filter(|_| part.prompt.len() == 1));
    }
    xxh3_64(&Vec::from_iter(ids.into_iter().flat_map(u32::to_le_bytes)))
}
