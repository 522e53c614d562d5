//! Sampling's passes: a prefill that fills the KV cache, and a decode step that reads it.

use tch::{Kind, Tensor};

use super::{Decoder, KvCache};
use crate::device::{download, upload};
use crate::layers::{Cache, CachedLanes, Context, Hidden, Order, Pass};
use crate::ops::packing::{Spans, indices};
use crate::ops::{Lanes, Purpose};
use crate::{Packed, SharedPrompt};

/// A prompt, and the cache row for each of its tokens.
#[derive(Clone, Copy, Debug)]
pub struct Prefill<'a> {
    pub tokens: &'a [u32],
    pub rows: &'a [u32],
}

/// One token going into a decode step. Its table already lists the rows of the tokens before it, unless those are in
/// the same step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Feed {
    pub token: u32,
    pub position: usize,
    pub table: usize,
    /// The cache row that it takes.
    pub row: u32,
}

#[derive(Clone, Copy, Debug)]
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

/// All that a decode step reads from the host, `[6, lanes]` of int64, so that it goes to the device in one copy.
pub(super) struct Inputs(pub Tensor);

impl Inputs {
    const TOKENS: usize = 0;
    const POSITIONS: usize = 1;
    const TABLES: usize = 2;
    const ROWS: usize = 3;
    const RECENT_ROWS: usize = 4;
    /// Two fp32 numbers in each cell.
    const DRAWS: usize = 5;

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
            cells[Self::TOKENS * lanes + lane] = feed.token.into();
            cells[Self::POSITIONS * lanes + lane] = position;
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
    /// Stores each prompt in its rows. Returns the logits of each one's next token.
    pub fn prefill_rows(&self, cache: &mut KvCache, prompts: &[Prefill]) -> Tensor {
        let (device, spare_row) = (self.compute().device, cache.spare_row);
        let fits = |Prefill { tokens, rows }: &Prefill| {
            tokens.len() == rows.len() && rows.iter().all(|row| i64::from(*row) < spare_row)
        };
        assert!(prompts.iter().all(fits), "each token of a prompt needs a row within the cache");
        let groups = prompts.iter().map(|prompt| SharedPrompt { prompt: prompt.tokens, trajectories: vec![] });
        let packed = Packed::of(&groups.collect::<Vec<_>>(), device);
        let all = || prompts.iter().flat_map(|prompt| prompt.rows).map(|row| *row as usize);
        let rows = indices(all(), device);
        let recent_rows =
            cache.recent.as_ref().map(|recent| indices(all().map(|row| recent.stand_ins[row] as usize), device));
        let order = self.order_of(&packed);
        let pass = self.pass(Purpose::Sampling, &order, Context::Packed(&packed));
        let stream =
            self.through_blocks(pass, cache, &packed.tokens.rows, &rows, recent_rows.as_ref().unwrap_or(&rows));
        let last_rows = indices(packed.queries.ranges.iter().map(|rows| rows.end - 1), device);
        self.logits(&stream, Some(&last_rows))
    }

    /// A decode step. Returns the logits of the token after each one fed.
    pub fn feed(&self, cache: &mut KvCache, feeds: &[Feed]) -> Tensor {
        let inputs = Inputs::new(cache, feeds, &[], feeds.len());
        self.logits(&self.step(cache, &inputs, longest(feeds), None), None)
    }

    /// Computes again the cache rows of tokens that were fed before, many of one sequence at once, which must come in
    /// order and together. They take the path that they took then, so that they can get the very same bits.
    pub fn refeed(&self, cache: &mut KvCache, feeds: &[Feed]) {
        let lengths = feeds.chunk_by(|a, b| a.table == b.table).map(<[Feed]>::len);
        let runs = self.architecture.delta_shape().map(|_| Spans::of_lengths(lengths, self.compute().device));
        self.step(cache, &Inputs::new(cache, feeds, &[], feeds.len()), longest(feeds), runs);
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
        let (rows, recent_rows) = (inputs.field(Inputs::ROWS), inputs.field(Inputs::RECENT_ROWS));
        let extended = |tables: &Tensor, rows: &Tensor| {
            let (lane_tables, positions) = (inputs.field(Inputs::TABLES), inputs.field(Inputs::POSITIONS));
            let lanes = Lanes { tables: tables.shallow_clone(), lane_tables, positions, longest: longest as i64 };
            self.ops.extend_tables(&lanes, rows);
            lanes
        };
        let recent = cache.recent.as_ref().map(|recent| extended(&recent.tables, &recent_rows));
        let singles = || Spans::evenly_spaced(1, Tensor::ones(rows.size(), (Kind::Int, rows.device())));
        let runs = self.architecture.delta_shape().map(|_| runs.unwrap_or_else(singles));
        let lanes = CachedLanes { all: extended(&cache.tables, &rows), recent, runs };
        let is_long = self.rotary.is_long(0, 0).map(|_| cache.is_long.index_select(0, &lanes.all.lane_tables));
        let order = Order { angles: self.rotary.angles(&lanes.all.positions, is_long.as_ref()), sequences: None };
        let pass = self.pass(Purpose::Sampling, &order, Context::Cached(&lanes));
        self.through_blocks(pass, cache, &inputs.tokens(), &rows, &recent_rows)
    }

    pub(super) fn logits(&self, stream: &Hidden, rows: Option<&Tensor>) -> Tensor {
        self.weights.head.forward(self.ops, &self.finish(stream, rows).output, Purpose::Sampling)
    }

    /// `rows` and `recent_rows` are where the `tokens` go in the cache.
    fn through_blocks(
        &self,
        pass: Pass,
        cache: &KvCache,
        tokens: &Tensor,
        rows: &Tensor,
        recent_rows: &Tensor,
    ) -> Hidden {
        let mut stream = self.embed(tokens);
        for (layer, store) in self.weights.blocks.iter().flatten().zip(&cache.stores) {
            layer.forward(pass, &mut stream, Some(Cache { store, rows, recent_rows }));
        }
        stream
    }
}
