//! The first release's items that have moved, as re-exports and thin wrappers.
#![allow(deprecated)]

use std::time::Duration;

use anyhow::Result;
use stagger_common::{Config, Trajectory};
use stagger_model::{Compute, load_rewards};
#[deprecated(note = "it moved to `stagger_task`")]
pub use stagger_task::Case;

#[deprecated(note = "use `stagger_model::load_rewards`")]
pub struct Rewards<Id>(stagger_task::Rewards<Id>);

impl<Id> Rewards<Id> {
    pub fn new(config: &Config, compute: Compute) -> Result<Self> {
        load_rewards(config, compute).map(Self)
    }

    pub fn submit(&mut self, id: Id, case: Case) {
        self.0.submit(id, case);
    }

    pub fn pending(&self) -> impl ExactSizeIterator<Item = &Id> {
        self.0.pending()
    }

    pub fn collect(&mut self, patience: Duration) -> Vec<(Id, Vec<Trajectory>)> {
        self.0.collect(patience)
    }
}
