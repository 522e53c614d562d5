//! Which rows are held out, and what becomes of training rows that repeat them.

use std::collections::HashSet;

use stagger_common::random::Seed;
use stagger_common::terminal::warn;

use super::{Lesson, Row, builtin};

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

/// Takes out of `train` the rows that repeat a held-out prompt, if it `may_drop` them and most rows would stay.
/// Either way it says so.
pub(super) fn stop_leaks(train: &mut Vec<Row>, held_out: &[Row], may_drop: bool) {
    if held_out.is_empty() {
        return;
    }
    let (held, trained): (HashSet<_>, Vec<_>) =
        (held_out.iter().map(asked).collect(), train.iter().map(asked).collect());
    let repeats = trained.iter().filter(|prompt| held.contains(*prompt)).count();
    if repeats > 0 && may_drop && 2 * repeats <= train.len() {
        let mut trained = trained.iter();
        train.retain(|_| trained.next().is_some_and(|prompt| !held.contains(prompt)));
        warn(format!("{repeats} training rows repeat a held-out prompt, and are left out"));
    } else if repeats > 0 {
        let trained: HashSet<_> = trained.into_iter().collect();
        let shared: Vec<&Row> = held_out.iter().filter(|row| trained.contains(&asked(row))).collect();
        warn(format!(
            "{} of {} held-out prompts are trained on too, so the held-out score flatters the model (the first is row {})",
            shared.len(),
            held_out.len(),
            shared[0].line
        ));
    }
}

/// A hash of all that the model is given of a row. Plain text has no prompt, so there it is the whole.
fn asked(row: &Row) -> u64 {
    // An environment or an agent writes its prompt from any of the columns.
    if row.prompt.is_empty() && row.groups.is_empty() {
        return xxhash_rust::xxh3::xxh3_64(row.context.as_bytes());
    }
    let mut ids = row.prompt.clone();
    for part in Lesson::of(&row.groups).parts {
        ids.extend(&part.prompt);
        ids.extend(part.completion.iter().filter(|_| part.prompt.len() == 1));
    }
    xxhash_rust::xxh3::xxh3_64(&Vec::from_iter(ids.into_iter().flat_map(u32::to_le_bytes)))
}
