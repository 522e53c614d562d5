//! Sampling's passes over the KV cache: one that extends sequences by many given tokens, and a decode step for one each.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::images::{Stretch, axes};
use super::{Decoder, KvCache};
use crate::Share;
use crate::device::{download, upload};
use crate::layers::{Cache, CachedLanes, Context, Hidden, Order, Seen};
use crate::ops::packing::{Spans, indices, looked_up};
use crate::ops::{Extensions, Lanes, Purpose};

/// Tokens that go on with one sequence, and the cache row for each. Its table already lists the rows before them.
#[derive(Clone, Copy, Debug)]
pub struct Chunk<'a> {
    pub table: usize,
    /// Of the first token.
    pub position: usize,
    pub tokens: &'a [u32],
    pub rows: &'a [u32],
}

impl Chunk<'_> {
    fn feeds(self) -> impl Iterator<Item = Feed> {
        assert!(
            !self.tokens.is_empty() && self.tokens.len() == self.rows.len(),
            "a chunk has tokens, and a row for each"
        );
        let feed = move |at: usize| Feed {
            token: self.tokens[at],
            position: self.position + at,
            table: self.table,
            row: self.rows[at],
        };
        (0..self.tokens.len()).map(feed)
    }
}

/// One token going into a decode step. Its table already lists the rows of the tokens before it, unless those are in
/// the same step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Feed {
    pub token: u32,
    pub position: usize,
    pub table: usize,
    /// The cache row that it takes.
    pub row: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Draw {
    /// 0 takes the likeliest token.
    pub temperature: f32,
    pub uniform: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Drawn {
    pub token: u32,
    pub logprob: f32,
    pub entropy: f32,
}

impl Drawn {
    /// From the rows that [`Ops::sample`](crate::ops::Ops::sample) made.
    pub(super) fn all(rows: &[f32]) -> Vec<Self> {
        let drawn = |&[token, logprob, entropy]: &[f32; 3]| Self { token: token as u32, logprob, entropy };
        rows.as_chunks().0.iter().map(drawn).collect()
    }
}

/// All that a pass reads from the host, `[7, lanes]` of int64, so that it goes to the device in one copy.
pub(super) struct Inputs(pub Tensor);

impl Inputs {
    const TOKENS: usize = 0;
    const POSITIONS: usize = 1;
    const TABLES: usize = 2;
    const ROWS: usize = 3;
    const RECENT_ROWS: usize = 4;
    /// The positions by which text turns, which images may set back.
    const TURNS: usize = 5;
    /// Two fp32 numbers in each cell.
    const DRAWS: usize = 6;

    /// Lanes beyond `feeds` are padding, and touch only the cache's spare row and table.
    pub fn new(cache: &KvCache, feeds: &[Feed], draws: &[Draw], lanes: usize) -> Self {
        let (tables, width) = cache.tables.size2().expect("tables are a matrix");
        let spare_row = cache.spare_row;
        let mut cells = vec![0; (Self::DRAWS + 1) * lanes];
        cells[Self::ROWS * lanes..][..lanes].fill(spare_row);
        for (lane, feed) in feeds.iter().enumerate() {
            let (table, position, row) = (feed.table as i64 + 1, feed.position as i64, i64::from(feed.row));
            // A GPU's kernels would not notice.
            assert!(table < tables && position < width && row < spare_row, "{feed:?} is outside the cache");
            cells[Self::TOKENS * lanes + lane] = looked_up(feed.token) as i64;
            cells[Self::POSITIONS * lanes + lane] = position;
            let images = if cache.has_axes { cache.images_of(feed.table) } else { &[] };
            cells[Self::TURNS * lanes + lane] = axes(feed.position, images)[0] as i64;
            cells[Self::TABLES * lanes + lane] = table;
            cells[Self::ROWS * lanes + lane] = row;
        }
        if let Some(recent) = &cache.recent {
            let own =
                feeds.iter().map(|feed| recent.stand_ins[feed.row as usize]).chain(std::iter::repeat(recent.spare_row));
            cells[Self::RECENT_ROWS * lanes..][..lanes].iter_mut().zip(own).for_each(|(cell, row)| *cell = row.into());
        }
        for (cell, draw) in cells[Self::DRAWS * lanes..].iter_mut().zip(draws) {
            *cell = i64::from(draw.temperature.to_bits()) | i64::from(draw.uniform.to_bits()) << 32;
        }
        Self(upload(&Tensor::from_slice(&cells).view([-1, lanes as i64]), cache.tables.device()))
    }

    fn field(&self, field: usize) -> Tensor {
        self.0.get(field as i64)
    }

    pub fn tokens(&self) -> Tensor {
        self.field(Self::TOKENS)
    }

    pub fn draws(&self) -> Tensor {
        self.field(Self::DRAWS).view_dtype(Kind::Float).view([-1, 2])
    }
}

/// The most tokens that one of these attends to.
pub(super) fn longest(feeds: &[Feed]) -> usize {
    feeds.iter().map(|feed| feed.position + 1).max().unwrap_or(1)
}

impl Decoder {
    /// Stores each chunk in its rows. Returns the logits of the token after each.
    pub fn extend(&self, cache: &mut KvCache, chunks: &[Chunk]) -> Result<Tensor> {
        let feeds = Vec::from_iter(chunks.iter().flat_map(|chunk| chunk.feeds()));
        let inputs = Inputs::new(cache, &feeds, &[], feeds.len());
        let lanes = self.enter_lanes(cache, &inputs, longest(&feeds));
        let new =
            Extensions::new(chunks.iter().map(|own| (own.table + 1, own.position..own.position + own.rows.len())));
        let stretches = Vec::from_iter(new.all.iter().map(|own| Stretch {
            rows: own.lanes.clone(),
            position: own.position,
            sequence: own.table,
            images: cache.images_of(own.table - 1),
        }));
        let positions = self.axes_of(&stretches).unwrap_or_else(|| inputs.field(Inputs::TURNS));
        let order = self.cached_order(cache, &lanes.all, &positions, self.look(&stretches)?);
        let stream = self.through_blocks(cache, &inputs, &order, Context::Extended(&lanes, &new));
        Ok(self.logits(&stream, Some(&indices(new.all.iter().map(|own| own.lanes.end - 1), self.compute().device))))
    }

    /// A decode step. Returns the logits of the token after each one fed.
    pub fn feed(&self, cache: &mut KvCache, feeds: &[Feed]) -> Tensor {
        let inputs = Inputs::new(cache, feeds, &[], feeds.len());
        self.logits(&self.step(cache, &inputs, longest(feeds), None), None)
    }

    /// Stores each chunk as decode steps would, so that tokens which were sampled get the very same bits again. It is far
    /// slower than [`Self::extend`].
    pub fn refeed(&self, cache: &mut KvCache, chunks: &[Chunk]) {
        let feeds = Vec::from_iter(chunks.iter().flat_map(|chunk| chunk.feeds()));
        let lengths = chunks.iter().map(|chunk| chunk.rows.len());
        let runs = self.architecture.delta_shape().map(|_| Spans::of_lengths(lengths, self.compute().device));
        self.step(cache, &Inputs::new(cache, &feeds, &[], feeds.len()), longest(&feeds), runs);
    }

    /// Draws a token from each row of `logits`, on their device.
    pub fn sample(&self, logits: &Tensor, draws: &[Draw]) -> Vec<Drawn> {
        let draws: Vec<f32> = draws.iter().flat_map(|draw| [draw.temperature, draw.uniform]).collect();
        let draws = upload(&Tensor::from_slice(&draws).view([-1, 2]), logits.device());
        Drawn::all(&download(&self.ops.sample(logits, &draws)))
    }

    /// Takes everything that varies from `inputs`, and reads nothing back, so that a graph can record it. Without
    /// `runs`, each lane is of another sequence.
    pub(super) fn step(&self, cache: &KvCache, inputs: &Inputs, longest: usize, runs: Option<Spans>) -> Hidden {
        let singles = || Spans::evenly_spaced(1, Tensor::ones(inputs.tokens().size(), (Kind::Int, inputs.0.device())));
        let runs = self.architecture.delta_shape().map(|_| runs.unwrap_or_else(singles));
        let lanes = CachedLanes { runs, ..self.enter_lanes(cache, inputs, longest) };
        let order = self.cached_order(cache, &lanes.all, &inputs.field(Inputs::TURNS), None);
        self.through_blocks(cache, inputs, &order, Context::Cached(&lanes))
    }

    pub(super) fn logits(&self, stream: &Hidden, rows: Option<&Tensor>) -> Tensor {
        let own = self.weights.head.forward(self.ops, &self.finish(stream, rows).output, Purpose::Sampling);
        let own = self.capped(own);
        let Some(ranks) = &self.ranks else { return own };
        // Every rank gets them all, and so draws the same tokens with no word from the others.
        let width = |rank: usize| {
            let tokens = Share { rank, ..ranks.share() }.of(self.architecture.vocabulary);
            tokens.end - tokens.start
        };
        let all = ranks.gather(&own.constant_pad_nd([0, width(0) - own.size()[1]])).unbind(0);
        Tensor::cat(&Vec::from_iter(all.iter().enumerate().map(|(rank, own)| own.narrow(1, 0, width(rank)))), 1)
    }

    /// Adds each lane's row to its table.
    fn enter_lanes(&self, cache: &KvCache, inputs: &Inputs, longest: usize) -> CachedLanes {
        let entered = |tables: &Tensor, rows: usize| {
            let (lane_tables, positions) = (inputs.field(Inputs::TABLES), inputs.field(Inputs::POSITIONS));
            let lanes = Lanes { tables: tables.shallow_clone(), lane_tables, positions, longest: longest as i64 };
            self.ops.extend_tables(&lanes, &inputs.field(rows));
            lanes
        };
        let recent = cache.recent.as_ref().map(|recent| entered(&recent.tables, Inputs::RECENT_ROWS));
        CachedLanes { all: entered(&cache.tables, Inputs::ROWS), recent, runs: None }
    }

    fn cached_order(&self, cache: &KvCache, lanes: &Lanes, positions: &Tensor, seen: Option<Seen>) -> Order {
        let is_long = self.rotary.is_long(0, 0).map(|_| cache.is_long.index_select(0, &lanes.lane_tables));
        Order { angles: self.rotary.angles(positions, is_long.as_ref()), seen, ..Order::default() }
    }

    fn through_blocks(&self, cache: &KvCache, inputs: &Inputs, order: &Order, context: Context) -> Hidden {
        let pass = self.pass(Purpose::Sampling, order, context);
        let (rows, recent_rows) = (&inputs.field(Inputs::ROWS), &inputs.field(Inputs::RECENT_ROWS));
        let mut stream = self.embed(pass, &inputs.tokens());
        for (layer, store) in self.weights.blocks.iter().flatten().zip(&cache.stores) {
            layer.forward(pass, &mut stream, Some(Cache { store, rows, recent_rows }));
        }
        stream
    }
}
