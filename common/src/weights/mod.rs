//! One version of the weights as bytes, and its trip over the wire: chunked, checksummed, and sent as a
//! lossless delta wherever that is smaller.
//!
//! Each chunk stands alone, so all cores encode and decode them, and the first leaves before the last has been read.

mod delta;
mod download;
mod selection;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use bytes::Bytes;
pub use download::{Download, Transfer};
pub use selection::{Region, Selection};
use stagger_proto::wire::WeightChunk;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Version;

pub const CHUNK_BYTES: usize = 1 << 20;

/// Weights that become bytes only if somebody needs them as bytes.
pub trait Deferred: Any + Send + Sync + UnwindSafe + RefUnwindSafe {
    /// Called at most once, on any thread. It may wait for a copy that is under way.
    fn bytes(&self) -> Bytes;

    /// See [`Snapshot::keep`].
    fn keep(&self);

    /// See [`Snapshot::give_up`].
    fn give_up(&self);
}

/// Its bytes are made by the thread that first asks for them.
pub struct Snapshot {
    version: Version,
    source: Option<Box<dyn Deferred>>,
    bytes: OnceLock<Bytes>,
    encodings: Mutex<Encodings>,
}

/// By the version of their base, and the bytes that they give if those are not all.
type Encodings = HashMap<(Option<Version>, Option<Selection>), Encoding>;

/// Each chunk, once some thread has encoded it.
type Encoding = Arc<[OnceLock<Encoded>]>;

#[derive(Clone)]
struct Encoded {
    checksum: u64,
    /// If that is the smaller.
    delta: Option<Bytes>,
}

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "version {}", self.version)
    }
}

impl Snapshot {
    pub fn new(version: Version, bytes: impl Into<Bytes>) -> Self {
        Self { version, source: None, bytes: OnceLock::from(bytes.into()), encodings: Mutex::default() }
    }

    pub fn deferred(version: Version, source: impl Deferred) -> Self {
        Self { version, source: Some(Box::new(source)), bytes: OnceLock::new(), encodings: Mutex::default() }
    }

    /// From these `pieces`, end to end. They are not copied.
    pub fn joined(version: Version, pieces: Vec<Bytes>) -> Self {
        Self::deferred(version, Joined(pieces))
    }

    /// Its bytes, as they lie.
    pub fn pieces(&self) -> Vec<Bytes> {
        self.source().map_or_else(|| vec![self.shared_bytes().clone()], |Joined(pieces)| pieces.clone())
    }

    /// What it was deferred to, if that has this type.
    pub fn source<T: Deferred>(&self) -> Option<&T> {
        (self.source.as_deref()? as &dyn Any).downcast_ref()
    }

    /// If this is a view of a learner's tensors, starts copying them, so that it outlives their next change.
    pub fn keep(&self) {
        self.source.iter().for_each(|source| source.keep());
    }

    /// If it is still such a view, reading it now panics instead of giving a later version's weights.
    pub fn give_up(&self) {
        self.source.iter().for_each(|source| source.give_up());
    }

    pub fn version(&self) -> Version {
        self.version
    }

    pub fn bytes(&self) -> &[u8] {
        self.shared_bytes()
    }

    pub fn shared_bytes(&self) -> &Bytes {
        self.bytes.get_or_init(|| self.source.as_ref().expect("a snapshot has bytes or a source").bytes())
    }

    /// The chunks that give these weights, or a `selection` of them, to a server that holds the same of `base`. They are
    /// encoded once for all the servers that ask alike, by every core, and in the order in which they are sent.
    pub fn chunks(
        self: Arc<Self>,
        epoch: u64,
        base: Option<Arc<Self>>,
        selection: Option<Selection>,
    ) -> impl Iterator<Item = WeightChunk> {
        let key = (base.as_ref().map(|base| base.version), selection.clone());
        let (sent, mut is_new) = (Arc::new(Sent::new(self, selection)), false);
        let count = sent.count();
        let blank = || {
            is_new = true;
            (0..count).map(|_| OnceLock::new()).collect()
        };
        let encoding = sent.snapshot.encodings().entry(key).or_insert_with(blank).clone();
        let own = sent.clone();
        let encoded =
            Arc::new(move |index: usize| encoding[index].get_or_init(|| own.encode(index, base.as_deref())).clone());
        let next = Arc::new(AtomicUsize::new(0));
        for _ in (1..count.min(rayon::current_num_threads())).filter(|_| is_new) {
            let (encoded, next) = (encoded.clone(), next.clone());
            let indices = std::iter::repeat_with(move || next.fetch_add(1, Ordering::Relaxed));
            rayon::spawn(move || indices.take_while(|index| *index < count).for_each(|index| drop(encoded(index))));
        }
        (0..count).map(move |index| {
            // If it must encode one itself, the other threads go on after that.
            next.fetch_max(index + 1, Ordering::Relaxed);
            sent.chunk(epoch, index, encoded(index))
        })
    }

    /// As [`Self::chunks`], on a server that passes on what it has received: the same deltas, if they have this base.
    pub fn relayed_chunks(self: Arc<Self>, epoch: u64, base: Option<Version>) -> impl Iterator<Item = WeightChunk> {
        let received = self.encodings().get(&(base, None)).cloned();
        let sent = Sent::new(self, None);
        (0..sent.count()).map(move |index| {
            let known = received.as_ref().and_then(|all| all.get(index)?.get().cloned());
            sent.chunk(epoch, index, known.unwrap_or_else(|| sent.encode(index, None)))
        })
    }

    fn encodings(&self) -> MutexGuard<'_, Encodings> {
        self.encodings.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The bytes of one transfer.
struct Sent {
    snapshot: Arc<Snapshot>,
    selection: Selection,
}

impl Sent {
    fn new(snapshot: Arc<Snapshot>, selection: Option<Selection>) -> Self {
        Self { selection: selection.unwrap_or_else(|| Selection::all(snapshot.bytes().len())), snapshot }
    }

    fn count(&self) -> usize {
        self.selection.len().div_ceil(CHUNK_BYTES)
    }

    fn place(&self, index: usize) -> Range<usize> {
        index * CHUNK_BYTES..self.selection.len().min((index + 1) * CHUNK_BYTES)
    }

    fn plain(&self, of: &Snapshot, index: usize) -> Bytes {
        self.selection.take(of.shared_bytes(), self.place(index))
    }

    /// The checksum is taken while the chunk is in the cache.
    fn encode(&self, index: usize, base: Option<&Snapshot>) -> Encoded {
        let plain = self.plain(&self.snapshot, index);
        let delta = base.and_then(|base| delta::encode(&self.plain(base, index), &plain));
        Encoded { checksum: xxh3_64_with_seed(&plain, self.place(index).start as u64), delta: delta.map(Bytes::from) }
    }

    fn chunk(&self, epoch: u64, index: usize, Encoded { checksum, delta }: Encoded) -> WeightChunk {
        WeightChunk {
            epoch,
            version: self.snapshot.version.0,
            checksum,
            total_bytes: self.selection.len() as u64,
            offset: self.place(index).start as u64,
            length: self.place(index).len() as u64,
            delta: delta.is_some(),
            data: delta.unwrap_or_else(|| self.plain(&self.snapshot, index)),
        }
    }
}

/// Weights that lie in several pieces, end to end.
struct Joined(Vec<Bytes>);

impl Deferred for Joined {
    fn bytes(&self) -> Bytes {
        self.0.concat().into()
    }

    fn keep(&self) {}

    fn give_up(&self) {}
}

/// Of weights that never change, and so are sent as they are read.
pub fn plain_chunk(epoch: u64, total_bytes: usize, offset: usize, data: Bytes) -> WeightChunk {
    let (checksum, length) = (xxh3_64_with_seed(&data, offset as u64), data.len() as u64);
    let (total_bytes, offset) = (total_bytes as u64, offset as u64);
    WeightChunk { epoch, version: 0, checksum, total_bytes, offset, length, delta: false, data }
}
