//! The KV cache: one pool of rows, and for each sequence a table of its rows. Its user decides which rows hold what.
//!
//! Some layers need only a sequence's last tokens: a sliding window its keys, and linear attention the state after the
//! very last. Those have a smaller pool of *recent* rows, and its user says which of them stands in for each row.

use std::iter::repeat_n;

use tch::{Kind, Tensor};

use super::Decoder;
use crate::architecture::spec::{KindSpec, LayerSpec};
use crate::layers::Store;
use crate::ops::packing::indices;
use crate::ops::{DeltaStates, Lanes};
use crate::{Architecture, Arriving, upload};

/// The most tokens of one sequence that [`Decoder::refeed`] takes at once.
pub const REFEED_TOKENS: usize = 256;

/// What a model keeps in its cache.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheShape {
    pub row_bytes: usize,
    pub recent_row_bytes: usize,
    /// How many of a prompt's last tokens need a recent row, and how many a sequence takes in turn. Both may be 0.
    pub of_prompt: usize,
    pub of_sequence: usize,
}

impl CacheShape {
    pub fn new(model: &Architecture, value_bytes: usize) -> Self {
        let mut shape = Self { row_bytes: model.experts_per_token(), ..Self::default() };
        for layer in model.specs() {
            if let Some(heads) = layer.attention().map(|spec| spec.heads) {
                let bytes = 2 * heads.key_width() as usize * value_bytes;
                let Some(window) = heads.window else {
                    shape.row_bytes += bytes;
                    continue;
                };
                shape.recent_row_bytes += bytes;
                shape.of_prompt = window as usize;
                // A pass writes all its tokens before the first of them reads.
                shape.of_sequence = window as usize + REFEED_TOKENS;
            } else if let Some(delta) = layer.linear_attention().map(|spec| spec.shape) {
                let numbers =
                    delta.value_heads * ((delta.taps - 1) * delta.head_width() + delta.key_size * delta.value_size);
                shape.recent_row_bytes += 4 * numbers as usize;
                (shape.of_prompt, shape.of_sequence) = (1, 1);
            }
        }
        shape
    }

    /// The recent rows to go with so many `rows`, for `lanes` sequences that may each take `new_tokens`.
    pub fn recent_rows(self, rows: usize, lanes: usize, new_tokens: usize) -> usize {
        let of_one = self.of_prompt + self.of_sequence;
        // A state is as large however short its sequence, so each lane must have one.
        let sequences = if self.of_sequence == 1 { lanes } else { lanes.min(rows.div_ceil(new_tokens.max(1))) };
        rows.min(sequences * of_one)
    }

    pub fn bytes(self, rows: usize, lanes: usize, new_tokens: usize) -> usize {
        rows * self.row_bytes + self.recent_rows(rows, lanes, new_tokens) * self.recent_row_bytes
    }
}

pub struct KvCache {
    /// One for each layer of each block.
    pub(super) stores: Vec<Store>,
    /// `[tables, width]` of int32. The first is spare, like the last row of a store, for the lanes that only pad a batch.
    /// So the user's table `i` is row `i + 1`.
    pub(super) tables: Tensor,
    pub(super) spare_row: i64,
    pub(super) recent: Option<Recent>,
    /// `[tables]`: whether each sequence takes LongRoPE's long factors.
    pub(super) is_long: Tensor,
    /// `[rows, choices]` as bytes: the experts that each row's token went through, in all layers.
    choices: Tensor,
}

pub(super) struct Recent {
    /// As the cache's own, with recent rows.
    pub tables: Tensor,
    /// For each row.
    pub stand_ins: Vec<u32>,
    pub spare_row: u32,
}

impl Decoder {
    /// With fewer recent rows than rows, each row must be [given one](KvCache::set_recent_row) before it is used.
    pub fn new_cache(&self, rows: usize, recent_rows: usize) -> KvCache {
        let compute = self.compute();
        let spare_row = rows as i64;
        let recent_spare = recent_rows as i64;
        let choices =
            Tensor::empty([spare_row + 1, self.architecture.experts_per_token() as i64], (Kind::Uint8, compute.device));
        let mut choices_used = 0;
        let store = |layer: &LayerSpec| match &layer.kind {
            KindSpec::Attention(spec) => {
                let pool = |last: i64| Tensor::empty([last + 1, 2 * spec.heads.key_width()], compute.options());
                if spec.heads.window.is_some() {
                    Store::Window(pool(recent_spare))
                } else {
                    Store::Everything(pool(spare_row))
                }
            }
            KindSpec::LinearAttention(spec) => {
                Store::States(DeltaStates::empty(spec.shape, recent_spare + 1, compute.device))
            }
            KindSpec::Experts(spec) => {
                choices_used += spec.active;
                Store::Choices(choices.narrow(1, choices_used - spec.active, spec.active))
            }
            KindSpec::Mlp(_) => Store::Nothing,
        };
        let tables = || Tensor::zeros([1, 1], (Kind::Int, compute.device));
        let stand_ins = || (0..rows).map(|row| row.min(recent_rows) as u32).collect();
        let recent = || Recent { tables: tables(), stand_ins: stand_ins(), spare_row: recent_rows as u32 };
        KvCache {
            stores: self.architecture.specs().map(store).collect(),
            tables: tables(),
            spare_row,
            recent: (self.cache_shape().of_sequence > 0).then(recent),
            is_long: Tensor::zeros([1], (Kind::Bool, compute.device)),
            choices,
        }
    }

    pub fn cache_shape(&self) -> CacheShape {
        CacheShape::new(&self.architecture, self.compute().kind.elt_size_in_bytes())
    }

    /// Begins each of these reserved tables with the rows of a sequence's first tokens. Each decode step adds its own.
    pub fn set_tables(&self, cache: &mut KvCache, tables: &[(usize, &[u32])]) {
        let (count, width) = cache.tables.size2().expect("tables are a matrix");
        let device = cache.tables.device();
        let fits = |(table, rows): &(usize, &[u32])| *table + 1 < count as usize && rows.len() <= width as usize;
        assert!(tables.iter().all(fits), "a table was not reserved");
        let entries = Lanes {
            tables: cache.tables.shallow_clone(),
            lane_tables: indices(tables.iter().flat_map(|(table, rows)| repeat_n(table + 1, rows.len())), device),
            positions: indices(tables.iter().flat_map(|(_, rows)| 0..rows.len()), device),
            longest: width,
        };
        let rows = || tables.iter().flat_map(|(_, rows)| *rows).map(|row| *row as usize);
        self.ops.extend_tables(&entries, &indices(rows(), device));
        if let Some(Recent { tables, stand_ins, .. }) = &cache.recent {
            let entries = Lanes { tables: tables.shallow_clone(), ..entries };
            self.ops.extend_tables(&entries, &indices(rows().map(|row| stand_ins[row] as usize), device));
        }
        if let Some(is_long) =
            tables.iter().map(|(_, rows)| self.rotary.is_long(rows.len(), 0)).collect::<Option<Vec<_>>>()
        {
            let own = indices(tables.iter().map(|(table, _)| table + 1), device);
            let _ = cache.is_long.index_copy_(0, &own, &upload(&Tensor::from_slice(&is_long), device));
        }
    }
}

impl KvCache {
    /// Makes room for the tables below `count`, each of up to `length` rows. If that moves the tables, graphs must be
    /// captured again, so it pays to ask early.
    pub fn reserve_tables(&mut self, count: usize, length: usize) {
        let (had, width) = self.tables.size2().expect("tables are a matrix");
        let more = [0, (length.next_power_of_two() as i64 - width).max(0), 0, (count as i64 + 1 - had).max(0)];
        if more != [0; 4] {
            for tables in [&mut self.tables].into_iter().chain(self.recent.as_mut().map(|recent| &mut recent.tables)) {
                *tables = tables.constant_pad_nd(more);
            }
            self.is_long = self.is_long.constant_pad_nd(&more[2..]);
        }
    }

    /// `None` is for a token that no later one will see.
    pub fn set_recent_row(&mut self, row: u32, recent_row: Option<u32>) {
        if let Some(Recent { stand_ins, spare_row, .. }) = &mut self.recent {
            assert!(recent_row.is_none_or(|own| own < *spare_row), "a recent row is outside the cache");
            stand_ins[row as usize] = recent_row.unwrap_or(*spare_row);
        }
    }

    /// For each of these rows, the experts that its token went through, layer by layer, as bytes.
    pub fn experts_of(&self, rows: impl IntoIterator<Item = u32>) -> Arriving {
        let rows = indices(rows.into_iter().map(|row| row as usize), self.choices.device());
        Arriving::start(&self.choices.index_select(0, &rows))
    }
}
