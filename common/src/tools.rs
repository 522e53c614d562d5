//! Counts each tool's calls and errors, and tells a tool that is broken from one that the model sometimes misuses.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{ToolUse, Trajectory};

/// Fewer calls say too little of a tool.
const ENOUGH_CALLS: u64 = 5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ToolCounts {
    pub calls: u64,
    pub errors: u64,
    pub commonest_error: Option<String>,
}

impl ToolCounts {
    pub fn of_samples<'a>(samples: impl Iterator<Item = &'a Trajectory>) -> BTreeMap<String, Self> {
        Self::of_uses(samples.flat_map(|sample| &sample.episode).flat_map(|episode| &episode.tool_uses))
    }

    pub fn of_uses<'a>(uses: impl Iterator<Item = &'a ToolUse>) -> BTreeMap<String, Self> {
        let mut outcomes = BTreeMap::<&String, BTreeMap<&Option<String>, u64>>::new();
        for ToolUse { name, error } in uses {
            *outcomes.entry(name).or_default().entry(error).or_default() += 1;
        }
        let counted = |outcomes: BTreeMap<&Option<String>, u64>| {
            let errors = || outcomes.iter().filter_map(|(error, count)| Some((*count, error.as_ref()?)));
            Self {
                calls: outcomes.values().sum(),
                errors: errors().map(|(count, _)| count).sum(),
                commonest_error: errors().max().map(|(_, error)| error.clone()),
            }
        };
        outcomes.into_iter().map(|(name, outcomes)| (name.clone(), counted(outcomes))).collect()
    }

    /// The commonest error is that of whichever has more.
    pub fn add(&mut self, other: &Self) {
        if other.errors > self.errors {
            self.commonest_error.clone_from(&other.commonest_error);
        }
        self.calls += other.calls;
        self.errors += other.errors;
    }

    /// If nine calls in ten have failed.
    pub fn warning(&self, name: &str) -> Option<String> {
        let Self { calls, errors, commonest_error } = self;
        let error = commonest_error.as_ref().filter(|_| *calls >= ENOUGH_CALLS && 10 * errors >= 9 * calls)?;
        Some(format!("the tool `{name}` failed in {errors} of {calls} calls, most often with: {error}"))
    }
}
