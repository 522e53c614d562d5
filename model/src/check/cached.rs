//! The cases for attention over the cache.

use std::ops::Range;

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use super::Bench;
use crate::ops::{Extensions, Heads, Lanes, Ops};

const POOL_ROWS: i64 = 701;

impl Bench {
    /// For so many sequences, and one spare. Their rows lie scattered over a pool.
    fn scattered_tables(&self, count: i64, longest: i64) -> Tensor {
        let cells = self.indices((0..(count + 1) * (longest + 3)).map(|cell| cell * 37 % POOL_ROWS));
        cells.to_kind(Kind::Int).view([count + 1, -1])
    }

    /// A lane for each token of these extensions.
    pub(super) fn lanes_of(&self, tables: &Tensor, Extensions { all, .. }: &Extensions) -> Lanes {
        Lanes {
            tables: tables.shallow_clone(),
            lane_tables: self.indices(all.iter().flat_map(|own| own.lanes.clone().map(|_| own.table as i64))),
            positions: self.indices(all.iter().flat_map(|own| own.position as i64..own.end() as i64)),
            longest: all.iter().map(|own| own.end() as i64).max().unwrap_or(1),
        }
    }

    /// One token for each sequence of these lengths. Those with at least 300 share their first 270, as a group its prompt.
    pub fn attend_over(&self, ops: &dyn Ops, heads: Heads, lengths: &[i64]) -> Vec<Tensor> {
        let count = lengths.len() as i64;
        let longest = lengths.iter().copied().max().unwrap_or(1);
        let lanes = Lanes {
            tables: self.scattered_tables(count, longest),
            lane_tables: self.indices((1..=count).rev()),
            positions: self.indices(lengths.iter().map(|length| length - 1)),
            longest,
        };
        for (table, _) in (1..=count).rev().zip(lengths).filter(|(_, length)| **length >= 300) {
            lanes.tables.get(table).narrow(0, 0, 270).copy_(&lanes.tables.get(0).narrow(0, 0, 270));
        }
        ops.extend_tables(&lanes, &self.indices(0..count));
        let qkv = self.qkv(0, count) * 2.0;
        let output = ops.attend_cached(&qkv, heads, self.sinks().as_ref(), &self.kv(1, POOL_ROWS), &lanes);
        output.unbind(0).into_iter().chain([lanes.tables]).collect()
    }

    pub(super) fn decode_attention(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let longest = if self.compute.device.is_cuda() { 8300 } else { 310 };
        self.attend_over(ops, self.heads(), &[301, 300, 1, longest, 256, 65][..self.rows.min(6) as usize])
    }

    /// The tokens at these positions, each range of another sequence.
    pub(super) fn extend_over(&self, ops: &dyn Ops, heads: Heads, positions: &[Range<usize>]) -> Vec<Tensor> {
        let new = Extensions::new((1..).zip(positions.iter().cloned()));
        let longest = positions.iter().map(|own| own.end as i64).max().unwrap_or(1);
        let lanes = self.lanes_of(&self.scattered_tables(positions.len() as i64, longest), &new);
        let qkv = self.qkv(0, lanes.positions.size()[0]) * 2.0;
        let output = ops.attend_extended(&qkv, heads, self.sinks().as_ref(), &self.kv(1, POOL_ROWS), &lanes, &new);
        output.split_with_sizes(Vec::from_iter(positions.iter().map(|own| own.len() as i64)), 0)
    }

    pub(super) fn extended_attention(&self, ops: &dyn Ops) -> Vec<Tensor> {
        let long = if self.compute.device.is_cuda() { 2900..3600 } else { 59..83 };
        self.extend_over(ops, self.heads(), &[0..3, long, 70..71])
    }

    /// A token of an extension has the same bits wherever that was cut, and whatever else is in its pass.
    pub fn invariance_to_cuts(&self, ops: &dyn Ops) -> Result<()> {
        let length = if self.compute.device.is_cuda() { 900 } else { 150 };
        let (tables, qkv, pool) = (self.scattered_tables(1, length), self.qkv(0, length), self.kv(1, POOL_ROWS));
        for window in [None, Some(37)] {
            let attend = |cuts: &[usize]| {
                let new = Extensions::new(cuts.windows(2).map(|ends| (1, ends[0]..ends[1])));
                let heads = Heads { window, ..self.heads() };
                ops.attend_extended(&qkv, heads, self.sinks().as_ref(), &pool, &self.lanes_of(&tables, &new), &new)
            };
            let same = attend(&[0, 1, 45, 110, 111, length as usize]).equal(&attend(&[0, length as usize]));
            ensure!(same, "attention gives other bits where a prompt is cut in other places");
        }
        self.linear_invariance_to_cuts(ops)
    }
}
