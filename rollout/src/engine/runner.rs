//! The engine's tensors: the decoder, its cache and its graphs.
//!
//! On a server of several ranks only rank 0 has an engine. It tells the others each [call](Call) that it makes here, and
//! they make the same. Calls that need no other rank wait for the next that does, so a decode step takes one message.

use std::any::Any;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use stagger_common::{Image, Placed, Snapshot};
use stagger_model::{Carried, Chunk, Decoder, Draw, Drawing, Feed, Graphs, KvCache, Ranks, TableStart};
use tch::{Cuda, Device, Tensor};

use super::rows::RowCount;

/// Rank 0's hold on the other ranks of its server.
pub struct Team {
    /// It comes first, so that they are ended before they can miss this rank.
    _processes: Box<dyn Any + Send>,
    pub(crate) ranks: Ranks,
    unsent: Vec<Call>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    Pass(Pass),
    /// Start to get your share of this version.
    Fetch(u64),
    /// Say how far that is.
    Poll,
    /// Take it on.
    Swap,
}

/// The methods of [`Runner`] by the same names, with their arguments.
#[derive(Serialize, Deserialize)]
pub(crate) enum Pass {
    ReserveTables { count: usize, length: usize },
    SetTables(Vec<OwnedStart>),
    SetRecentRows(Vec<(u32, u32)>),
    Extend(Vec<OwnedChunk>),
    Refeed(Vec<OwnedChunk>),
    Feed(Vec<Feed>),
    Queue { feeds: Vec<Feed>, draws: Vec<Draw>, carried: Vec<Carried> },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct OwnedStart {
    table: usize,
    rows: Vec<u32>,
    prompt: usize,
    images: Vec<Outline>,
}

/// Only the first rank has the tower, so the others need no more of an image than this.
#[derive(Serialize, Deserialize)]
struct Outline {
    start: usize,
    rows: u32,
    columns: u32,
}

impl Outline {
    fn of(Placed { start, image }: &Placed) -> Self {
        Self { start: *start, rows: image.rows, columns: image.columns }
    }

    fn placed(&self) -> Placed {
        Placed { start: self.start, image: Image { rows: self.rows, columns: self.columns, ..Image::default() } }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct OwnedChunk {
    table: usize,
    position: usize,
    tokens: Vec<u32>,
    rows: Vec<u32>,
}

impl OwnedChunk {
    fn all(chunks: &[Chunk]) -> Vec<Self> {
        let own = |&Chunk { table, position, tokens, rows }: &Chunk| Self {
            table,
            position,
            tokens: tokens.into(),
            rows: rows.into(),
        };
        chunks.iter().map(own).collect()
    }

    fn lent(all: &[Self]) -> Vec<Chunk<'_>> {
        all.iter()
            .map(|Self { table, position, tokens, rows }| Chunk { table: *table, position: *position, tokens, rows })
            .collect()
    }
}

impl Team {
    /// Dropping `processes` must end the other ranks.
    pub fn new(ranks: Ranks, processes: impl Any + Send) -> Self {
        Self { _processes: Box::new(processes), ranks, unsent: Vec::new() }
    }

    /// With all the calls that have been waiting.
    pub(crate) fn tell(&mut self, call: Call) -> Result<()> {
        self.unsent.push(call);
        self.ranks.broadcast(serde_json::to_vec(&std::mem::take(&mut self.unsent))?).map(drop)
    }
}

/// The same on every rank.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Buffers {
    pub cache: RowCount,
    pub has_graphs: bool,
}

pub(crate) struct Runner {
    pub team: Option<Team>,
    pub graphs: Option<Graphs>,
    pub cache: KvCache,
    pub decoder: Decoder,
}

/// A queued step's collectives would wait for ever for ranks that had been ended.
impl Drop for Runner {
    fn drop(&mut self) {
        if let (Some(_), Device::Cuda(gpu), false) =
            (&self.team, self.decoder.weights.trained.compute().device, std::thread::panicking())
        {
            Cuda::synchronize(gpu as i64);
        }
    }
}

impl Runner {
    pub fn new(decoder: Decoder, Buffers { cache, has_graphs }: Buffers, team: Option<Team>) -> Self {
        let graphs = Graphs::new(&decoder).filter(|_| has_graphs);
        Self { team, graphs, cache: decoder.new_cache(cache.rows, cache.recent), decoder }
    }

    fn tell_later(&mut self, pass: impl FnOnce() -> Pass) {
        if let Some(team) = &mut self.team {
            team.unsent.push(Call::Pass(pass()));
        }
    }

    fn tell(&mut self, pass: impl FnOnce() -> Pass) -> Result<()> {
        self.team.as_mut().map_or(Ok(()), |team| team.tell(Call::Pass(pass())))
    }

    pub fn reserve_tables(&mut self, count: usize, length: usize) {
        self.tell_later(|| Pass::ReserveTables { count, length });
        self.cache.reserve_tables(count, length);
    }

    pub fn set_tables(&mut self, starts: &[TableStart]) {
        let own = |&TableStart { table, rows, prompt, images }: &TableStart| OwnedStart {
            table,
            rows: rows.into(),
            prompt,
            images: images.iter().map(Outline::of).collect(),
        };
        if !starts.is_empty() {
            self.tell_later(|| Pass::SetTables(starts.iter().map(own).collect()));
            self.decoder.set_tables(&mut self.cache, starts);
        }
    }

    /// Each row, with the recent row that stands in for it.
    pub fn set_recent_rows(&mut self, pairs: Vec<(u32, u32)>) {
        pairs.iter().for_each(|(row, recent)| self.cache.set_recent_row(*row, *recent));
        self.tell_later(|| Pass::SetRecentRows(pairs));
    }

    pub fn extend(&mut self, chunks: &[Chunk]) -> Result<Tensor> {
        self.tell(|| Pass::Extend(OwnedChunk::all(chunks)))?;
        self.decoder.extend(&mut self.cache, chunks)
    }

    pub fn refeed(&mut self, chunks: &[Chunk]) -> Result<()> {
        self.tell(|| Pass::Refeed(OwnedChunk::all(chunks)))?;
        self.decoder.refeed(&mut self.cache, chunks);
        Ok(())
    }

    pub fn feed(&mut self, feeds: &[Feed]) -> Result<Tensor> {
        self.tell(|| Pass::Feed(feeds.into()))?;
        Ok(self.decoder.feed(&mut self.cache, feeds))
    }

    pub fn queue(&mut self, feeds: &[Feed], draws: &[Draw], carried: &[Carried]) -> Result<Drawing> {
        self.tell(|| Pass::Queue { feeds: feeds.into(), draws: draws.into(), carried: carried.into() })?;
        let graphs = self.graphs.as_mut().expect("only graphs are queued");
        graphs.start(&self.decoder, &self.cache, feeds, draws, carried)
    }

    /// Every other rank must have fetched its own share of the same version.
    pub fn swap(&mut self, own: &Snapshot) -> Result<()> {
        self.team.as_mut().map_or(Ok(()), |team| team.tell(Call::Swap))?;
        self.decoder.weights.set(own)
    }

    /// On a rank other than the first, which alone needs the results.
    pub fn repeat(&mut self, pass: Pass) -> Result<()> {
        match pass {
            Pass::ReserveTables { count, length } => self.reserve_tables(count, length),
            Pass::SetTables(all) => {
                let images =
                    Vec::from_iter(all.iter().map(|own| Vec::from_iter(own.images.iter().map(Outline::placed))));
                let starts = all.iter().zip(&images);
                let starts = starts.map(|(own, images)| TableStart {
                    table: own.table,
                    rows: &own.rows,
                    prompt: own.prompt,
                    images,
                });
                self.set_tables(&Vec::from_iter(starts));
            }
            Pass::SetRecentRows(pairs) => self.set_recent_rows(pairs),
            Pass::Extend(chunks) => drop(self.extend(&OwnedChunk::lent(&chunks))?),
            Pass::Refeed(chunks) => self.refeed(&OwnedChunk::lent(&chunks))?,
            Pass::Feed(feeds) => drop(self.feed(&feeds)?),
            Pass::Queue { feeds, draws, carried } => drop(self.queue(&feeds, &draws, &carried)?),
        }
        Ok(())
    }
}
