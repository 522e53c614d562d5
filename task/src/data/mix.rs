//! Several sources in one run: their names, their shares, and which row comes at each place of the endless order.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use stagger_common::config::{DataSource, Sources};
use stagger_common::random::Seed;

use super::Row;

/// What to call each source's rows where they have no `data_source`: its file's name without extensions, with as many of
/// its folders as it takes to tell it from the others.
pub(super) fn names(sources: &[&str]) -> Vec<String> {
    let name = |source: &str, depth: usize| {
        let parts: Vec<&str> = source.trim_end_matches('/').split('/').collect();
        let mut parts = parts[parts.len().saturating_sub(depth)..].to_vec();
        if let Some(file) = parts.last_mut().filter(|_| Path::new(source).is_file()) {
            *file = super::formats::without_format(file);
        }
        parts.join("/")
    };
    let at_depth = |depth: usize| Vec::from_iter(sources.iter().map(|source| name(source, depth)));
    let are_distinct = |names: &Vec<String>| (0..names.len()).all(|at| !names[..at].contains(&names[at]));
    (1..=8).map(at_depth).find(are_distinct).unwrap_or_else(|| sources.iter().map(|&source| source.into()).collect())
}

/// The rows of each source, and its share of all that the sources before it leave. Empty if no share was given.
#[derive(Clone, Debug, Default)]
pub struct Mix(Vec<(Range<usize>, f64)>);

impl Mix {
    /// Sources without a share divide the rest in proportion to their rows. `rows` are in the order of the sources.
    pub(super) fn new(setting: &Sources, rows: &[Row]) -> Result<Self> {
        let sources = &setting.all;
        if !setting.has_shares() {
            return Ok(Self::default());
        }
        let range =
            |part: usize| rows.partition_point(|row| row.part < part)..rows.partition_point(|row| row.part <= part);
        let given: f64 = sources.iter().filter_map(|source| source.share).sum();
        let others: usize =
            (0..sources.len()).filter(|part| sources[*part].share.is_none()).map(|part| range(part).len()).sum();
        ensure!(
            if others > 0 { given < 1.0 - 1e-9 } else { (given - 1.0).abs() < 0.011 },
            "the shares in `data` add up to {given:.3}; give each source one so that they make 1, or leave the rest to some"
        );
        let (mut parts, mut left) = (Vec::new(), 1.0);
        for (part, DataSource { share, place }) in sources.iter().enumerate() {
            ensure!(!range(part).is_empty(), "{place} has no row left to train on");
            let share = share.unwrap_or_else(|| (1.0 - given) * range(part).len() as f64 / others as f64);
            parts.push((range(part), if part + 1 == sources.len() { 1.0 } else { (share / left).min(1.0) }));
            left -= share;
        }
        Ok(Self(parts))
    }

    /// The index of the row at `position`, among `len`. Each source comes as evenly as its share allows, and walks through its
    /// own rows in a fresh order on each pass. Another `draw` gives another row of the same source.
    pub(super) fn pick(&self, len: usize, mut position: u64, draw: u32, seed: u64) -> usize {
        let stream = Seed::new(seed).named("prompts").branch(draw.into());
        for (part, (rows, share)) in self.0.iter().enumerate() {
            let [before, after] = [position, position + 1].map(|count| (count as f64 * share + 0.5) as u64);
            if after > before {
                return rows.start
                    + stream.named("source").branch(part as u64).walk(before, rows.len() as u64) as usize;
            }
            position -= before;
        }
        stream.walk(position, len as u64) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_source_gets_its_share_of_any_stretch_and_repeats_no_row_within_a_pass() {
        let parts = [(0, 30), (1, 7), (2, 10)].into_iter().flat_map(|(part, count)| vec![part; count]);
        let rows = Vec::from_iter(parts.map(|part| Row { part, ..Row::default() }));
        let mix_of = |setting: &str| Mix::new(&setting.parse().unwrap(), &rows);
        let mix = mix_of("a.jsonl + 0.6*b.jsonl + c.jsonl").unwrap();
        let picked = Vec::from_iter((0..1000).map(|position| mix.pick(rows.len(), position, 0, 1)));
        for stretch in picked.windows(20) {
            let count = |part: usize| stretch.iter().filter(|row| rows[**row].part == part).count();
            assert!([6, 12, 2].iter().enumerate().all(|(part, due)| count(part).abs_diff(*due) <= 1), "{stretch:?}");
        }
        let mut first_pass = Vec::from_iter(picked.into_iter().filter(|row| rows[*row].part == 1).take(7));
        first_pass.sort_unstable();
        assert_eq!(first_pass, Vec::from_iter(30..37));
        assert!(mix_of("0.5*a + 0.5*b + c").is_err() && mix_of("0.2*a + 0.2*b + 0.2*c").is_err());
    }
}
