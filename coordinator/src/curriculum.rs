//! Chooses each slot's prompt, and rests those whose samples all got the same reward, since they teach nothing.
//!
//! A slot's choice goes only by the steps that were trained when it opened. So under a fixed bound, timing changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use stagger_common::{Config, Slot, Task};
use stagger_task::data::Data;

use crate::ledger::{LAST_ATTEMPT, Rules};

/// After so many prompts that are all at rest, a slot takes its own all the same.
const MOST_DRAWS: u32 = 64;

/// A row, and the step in which its rewards were all the same.
pub type Rest = (usize, u64);

pub(crate) struct Curriculum {
    seed: u64,
    batch: u64,
    /// How many steps before its own a slot opens. Where that varies it is 0, and a choice goes by all that is known.
    ahead: u64,
    rest_steps: u64,
    pub rests: BTreeSet<Rest>,
    /// Until their slot is trained.
    chosen: BTreeMap<(Slot, u32), usize>,
}

impl Curriculum {
    pub fn new(config: &Config, rules: &Rules, rows: usize, rests: BTreeSet<Rest>) -> Self {
        let rest_steps = (config.curriculum.rest_passes * rows as f64 / rules.batch as f64).ceil() as u64;
        let (seed, batch, ahead) = (config.seed, rules.batch, rules.ahead().unwrap_or(0));
        Self { seed, batch, ahead, rest_steps, rests, chosen: BTreeMap::new() }
    }

    /// The index of a training task's row.
    pub fn row(&mut self, data: &Data, slot: Slot, attempt: u32) -> usize {
        let known = (slot.0 / self.batch).saturating_sub(self.ahead);
        let recent = (known + 1).saturating_sub(self.rest_steps);
        let is_awake =
            |row: &usize| recent > known || self.rests.range((*row, recent)..=(*row, known)).next().is_none();
        let draw = |index: u32| data.pick(slot.0, attempt + (LAST_ATTEMPT + 1) * index, self.seed);
        let is_alike = |row: &usize| data.train[*row].part == data.train[draw(0)].part;
        let choose = || (0..MOST_DRAWS).map(draw).filter(is_alike).find(is_awake).unwrap_or_else(|| draw(0));
        *self.chosen.entry((slot, attempt)).or_insert_with(choose)
    }

    /// Takes in that `step` trains these tasks, and that the `flat` rows, in them or refused before them, taught nothing.
    pub fn observe(&mut self, step: u64, trained: &[Task], flat: impl Iterator<Item = usize>) {
        for task in trained {
            if let Task::Train { slot, .. } = *task {
                (0..=LAST_ATTEMPT).for_each(|attempt| _ = self.chosen.remove(&(slot, attempt)));
            }
        }
        self.rests.extend(flat.map(|row| (row, step)));
        self.rests.retain(|(_, since)| self.rest_steps > 0 && since + self.rest_steps + self.ahead > step);
    }

    /// How many rows are at rest after `step`, if any can be.
    pub fn resting(&self, step: u64) -> Option<u64> {
        let rows = self.rests.iter().filter(|(_, since)| since + self.rest_steps > step).map(|(row, _)| row);
        (self.rest_steps > 0).then(|| rows.collect::<BTreeSet<_>>().len() as u64)
    }
}
