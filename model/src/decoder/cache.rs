//! The KV cache: one pool of rows, and for each sequence a table of its rows. Its user decides which rows hold what.

use std::iter::repeat_n;

use tch::{Kind, Tensor};

use super::Decoder;
use crate::ops::Lanes;
use crate::packing::indices;

pub struct KvCache {
    /// One for each block, `[rows, keys and values]`. The last row is spare, for the lanes that only pad a batch.
    pub(super) pools: Vec<Tensor>,
    /// `[tables, width]` of int32. The first is spare too, so the user's table `i` is row `i + 1`.
    pub(super) tables: Tensor,
    pub(super) spare_row: i64,
}

impl Decoder {
    pub fn new_cache(&self, rows: usize) -> KvCache {
        let (compute, shape) = (self.compute(), [rows as i64 + 1, 2 * self.architecture.attention_widths().1]);
        KvCache {
            pools: (0..self.architecture.layers).map(|_| Tensor::empty(shape, compute.options())).collect(),
            tables: Tensor::zeros([1, 1], (Kind::Int, compute.device)),
            spare_row: rows as i64,
        }
    }

    /// Begins each of these reserved tables with the rows of a sequence's first tokens. Each decode step adds its own.
    pub fn set_tables(&self, cache: &mut KvCache, tables: &[(usize, &[u32])]) {
        let ((count, width), device) = (cache.tables.size2().expect("tables are a matrix"), cache.tables.device());
        let fits = |(table, rows): &(usize, &[u32])| *table + 1 < count as usize && rows.len() <= width as usize;
        assert!(tables.iter().all(fits), "a table was not reserved");
        let entries = Lanes {
            tables: cache.tables.shallow_clone(),
            lane_tables: indices(tables.iter().flat_map(|(table, rows)| repeat_n(table + 1, rows.len())), device),
            positions: indices(tables.iter().flat_map(|(_, rows)| 0..rows.len()), device),
            longest: width,
        };
        let rows = tables.iter().flat_map(|(_, rows)| *rows).map(|row| *row as usize);
        self.ops.extend_tables(&entries, &indices(rows, device));
    }
}

impl KvCache {
    /// Makes room for the tables below `count`, each of up to `length` rows. If that moves the tables, graphs must be
    /// captured again, so it pays to ask early.
    pub fn reserve_tables(&mut self, count: usize, length: usize) {
        let (had, width) = self.tables.size2().expect("tables are a matrix");
        let shape = [had.max(count as i64 + 1), width.max(length.next_power_of_two() as i64)];
        if shape != [had, width] {
            let tables = Tensor::zeros(shape, (Kind::Int, self.tables.device()));
            tables.narrow(0, 0, had).narrow(1, 0, width).copy_(&self.tables);
            self.tables = tables;
        }
    }
}
