//! A sweep's experiments as the user states them, and their product with grids and seeds.

use anyhow::{Context, Result, ensure};
use stagger_common::config::Overrides;

/// Joins the parts of a generated id.
pub const JOINT: &str = "__";
const MAX_RUNS: usize = 100_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    pub id: String,
    pub name: String,
    pub phase: String,
    /// Each setting's key, and its value as text.
    pub cells: Vec<(String, String)>,
    /// Where it came from, for messages.
    pub origin: String,
}

impl Row {
    pub fn overrides(&self) -> Result<Overrides> {
        let mut overrides = Overrides::default();
        self.cells.iter().try_for_each(|(key, value)| overrides.set(key, value))?;
        Ok(overrides)
    }
}

/// Every row with every value of every grid. Seeds vary slowest, so that a drift in the machine's speed, or an
/// interruption, falls on all settings alike.
pub fn expand(mut rows: Vec<Row>, grids: &[String], seeds: &[u32]) -> Result<Vec<Row>> {
    let seeds =
        (!seeds.is_empty()).then(|| format!("seed={}", seeds.iter().map(u32::to_string).collect::<Vec<_>>().join(",")));
    for grid in grids.iter().chain(&seeds) {
        let (key, values) =
            grid.split_once('=').with_context(|| format!("`--grid {grid}` has no values; write key=a,b"))?;
        let (key, values) = (&Overrides::setting(key)?.key, values.split(',').map(str::trim).collect::<Vec<_>>());
        ensure!(!values.contains(&""), "`--grid {grid}` has an empty value");
        ensure!(
            !rows.iter().flat_map(|row| &row.cells).any(|(own, _)| own == key),
            "`{key}` is varied twice; give it in one place"
        );
        ensure!(rows.len() * values.len() <= MAX_RUNS, "the sweep has more than {MAX_RUNS} runs; vary less at a time");
        let vary = |row: &Row, index: usize| {
            // A path would make too long an id.
            let value = values[index];
            let part = if value.len() > 24 || value.contains('/') {
                format!("{key}-{}", index + 1)
            } else {
                format!("{key}-{value}")
            };
            let id = if row.id.is_empty() { part } else { format!("{}{JOINT}{part}", row.id) };
            let origin =
                if row.origin.is_empty() { format!("{key}={value}") } else { format!("{}, {key}={value}", row.origin) };
            Row {
                id,
                origin,
                cells: [row.cells.clone(), vec![(key.clone(), value.to_owned())]].concat(),
                ..row.clone()
            }
        };
        let mut pairs: Vec<_> = rows.iter().flat_map(|row| (0..values.len()).map(move |index| (row, index))).collect();
        if key == "seed" {
            pairs.sort_by_key(|(_, index)| *index);
        }
        rows = pairs.into_iter().map(|(row, index)| vary(row, index)).collect();
    }
    Ok(rows)
}
