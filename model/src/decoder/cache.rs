//! The KV cache: one pool of rows, and for each sequence a table of its rows. Its user decides which rows hold what.
//!
//! Some layers need only a sequence's last tokens: a sliding window its keys, and linear attention the state after the
//! very last. Those have a smaller pool of *recent* rows, and its user says which of them stands in for each row.

use std::collections::HashMap;
use std::iter::repeat_n;

use stagger_common::Placed;
use tch::{Kind, Tensor};

use super::Decoder;
use crate::architecture::spec::{KeySource, KindSpec, LayerSpec};
use crate::layers::Store;
use crate::ops::packing::indices;
use crate::ops::{DeltaStates, Lanes};
use crate::{Architecture, Arriving, upload};

/// A window's recent rows have room for a chunk of at least so many tokens.
pub const CHUNK_IN_WINDOW: usize = 256;
const MOST_ENTERED: usize = 1 << 20;

/// What a model keeps in its cache.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheShape {
    pub row_bytes: usize,
    pub recent_row_bytes: usize,
    pub recency: Recency,
}

/// Which of a sequence's tokens need a recent row.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Recency {
    #[default]
    None,
    /// So many of its last, and all those of a pass, which writes them before the first of them reads.
    Window(usize),
    /// Its very last. A pass may put the next state in the same row.
    State,
}

impl Recency {
    /// How many, between two passes.
    pub fn tokens(self) -> usize {
        match self {
            Self::None => 0,
            Self::Window(tokens) => tokens,
            Self::State => 1,
        }
    }
}

/// How a table begins.
#[derive(Clone, Copy, Debug)]
pub struct TableStart<'a> {
    pub table: usize,
    /// Those of the tokens that are in the cache already.
    pub rows: &'a [u32],
    /// The length of its whole prompt.
    pub prompt: usize,
    pub images: &'a [Placed],
}

impl CacheShape {
    pub fn new(model: &Architecture, value_bytes: usize) -> Self {
        let mut shape = Self { row_bytes: model.experts_per_token(), ..Self::default() };
        for layer in model.specs() {
            if let Some(spec) = layer.attention() {
                let bytes = spec.cached_width() as usize * value_bytes;
                let Some(window) = spec.heads.window else {
                    shape.row_bytes += bytes;
                    continue;
                };
                shape.recent_row_bytes += bytes;
                shape.recency = Recency::Window(window as usize);
            } else if let Some(delta) = layer.linear_attention().map(|spec| spec.shape) {
                let numbers =
                    delta.value_heads * ((delta.taps - 1) * delta.head_width() + delta.key_size * delta.value_size);
                shape.recent_row_bytes += 4 * numbers as usize;
                shape.recency = Recency::State;
            }
        }
        shape
    }

    /// The recent rows to go with so many `rows`, for `lanes` sequences that may each take `new_tokens`. There are twice as
    /// many as those need, for the places that later sequences may go on from.
    pub fn recent_rows(self, rows: usize, lanes: usize, new_tokens: usize) -> usize {
        rows.min(match self.recency {
            Recency::None => 0,
            Recency::Window(window) => lanes.min(rows.div_ceil(new_tokens.max(1))) * (2 * window + CHUNK_IN_WINDOW),
            // A state is as large however short its sequence, so each lane must have one.
            Recency::State => 2 * lanes,
        })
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
    /// Of the tables that have any, and whether they move the positions after them.
    images: HashMap<usize, Vec<Placed>>,
    pub(super) has_axes: bool,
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
        let mut lent = HashMap::<usize, Tensor>::new();
        let store = |layer: &LayerSpec| match &layer.kind {
            KindSpec::Attention(spec) => {
                let last = if spec.heads.window.is_some() { recent_spare } else { spare_row };
                let pool = match spec.keys {
                    KeySource::Borrowed(lender) => lent[&lender].shallow_clone(),
                    _ => Tensor::empty([last + 1, spec.cached_width()], compute.options()),
                };
                lent.extend(spec.lends_as.map(|block| (block, pool.shallow_clone())));
                if spec.heads.window.is_some() { Store::Window(pool) } else { Store::Everything(pool) }
            }
            KindSpec::LinearAttention(spec) => {
                Store::States(DeltaStates::empty(spec.shape, recent_spare + 1, compute.device))
            }
            KindSpec::Experts(spec) => {
                choices_used += spec.active;
                Store::Choices(choices.narrow(1, choices_used - spec.active, spec.active))
            }
            KindSpec::Mlp(_) | KindSpec::BlockInput(_) => Store::Nothing,
        };
        let tables = || Tensor::zeros([1, 1], (Kind::Int, compute.device));
        let stand_ins = || (0..rows).map(|row| row.min(recent_rows) as u32).collect();
        let recent = || Recent { tables: tables(), stand_ins: stand_ins(), spare_row: recent_rows as u32 };
        KvCache {
            stores: self.architecture.specs().map(store).collect(),
            tables: tables(),
            spare_row,
            recent: (self.cache_shape().recency != Recency::None).then(recent),
            is_long: Tensor::zeros([1], (Kind::Bool, compute.device)),
            choices,
            images: HashMap::new(),
            has_axes: self.architecture.rope_sections().is_some(),
        }
    }

    pub fn cache_shape(&self) -> CacheShape {
        CacheShape::new(&self.architecture, self.compute().kind.elt_size_in_bytes())
    }

    /// Whether a sequence with a prompt of this length takes LongRoPE's long factors, and so shares no row with one that
    /// does not.
    pub fn is_long(&self, prompt: usize) -> bool {
        self.rotary.is_long(prompt, 0) == Some(true)
    }

    /// Begins each of these reserved tables. Each pass adds the rows of its own tokens.
    pub fn set_tables(&self, cache: &mut KvCache, starts: &[TableStart]) {
        let (count, width) = cache.tables.size2().expect("tables are a matrix");
        let device = cache.tables.device();
        let fits = |start: &TableStart| start.table + 1 < count as usize && start.rows.len() <= width as usize;
        assert!(starts.iter().all(fits), "a table was not reserved");
        for TableStart { table, images, .. } in starts {
            cache.images.remove(table);
            cache.images.extend((!images.is_empty()).then(|| (*table, images.to_vec())));
        }
        if self.architecture.short_context().is_some() && !starts.is_empty() {
            let is_long = Vec::from_iter(starts.iter().map(|start| self.is_long(start.prompt)));
            let own = indices(starts.iter().map(|start| start.table + 1), device);
            let _ = cache.is_long.index_copy_(0, &own, &upload(&Tensor::from_slice(&is_long), device));
        }
        // Each row that is entered takes three indices on the device.
        let at_once = (MOST_ENTERED / starts.iter().map(|start| start.rows.len()).fold(1, usize::max)).max(1);
        starts.chunks(at_once).for_each(|some| self.enter_rows(cache, some));
    }

    fn enter_rows(&self, cache: &KvCache, starts: &[TableStart]) {
        let (device, width) = (cache.tables.device(), cache.tables.size()[1]);
        let rows = || starts.iter().flat_map(|start| start.rows).map(|row| *row as usize);
        if rows().next().is_none() {
            return;
        }
        let entries = Lanes {
            tables: cache.tables.shallow_clone(),
            lane_tables: indices(starts.iter().flat_map(|start| repeat_n(start.table + 1, start.rows.len())), device),
            positions: indices(starts.iter().flat_map(|start| 0..start.rows.len()), device),
            longest: width,
        };
        self.ops.extend_tables(&entries, &indices(rows(), device));
        if let Some(Recent { tables, stand_ins, .. }) = &cache.recent {
            let entries = Lanes { tables: tables.shallow_clone(), ..entries };
            self.ops.extend_tables(&entries, &indices(rows().map(|row| stand_ins[row] as usize), device));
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

    pub(super) fn images_of(&self, table: usize) -> &[Placed] {
        self.images.get(&table).map_or(&[], Vec::as_slice)
    }

    pub fn set_recent_row(&mut self, row: u32, recent_row: u32) {
        if let Some(Recent { stand_ins, spare_row, .. }) = &mut self.recent {
            assert!(recent_row < *spare_row, "a recent row is outside the cache");
            stand_ins[row as usize] = recent_row;
        }
    }

    /// For each of these rows, the experts that its token went through, layer by layer, as bytes.
    pub fn experts_of(&self, rows: impl IntoIterator<Item = u32>) -> Arriving {
        let rows = indices(rows.into_iter().map(|row| row as usize), self.choices.device());
        Arriving::start(&self.choices.index_select(0, &rows))
    }
}
