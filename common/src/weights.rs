//! One version of the weights as bytes, and its trip over the wire: chunked, checksummed, and sent as a
//! lossless delta wherever that is smaller.
//!
//! Each chunk stands alone, so all cores encode and decode them, and the first leaves before the last has been read.

use std::any::Any;
use std::collections::HashMap;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use bytes::Bytes;
use prost::encoding::{decode_varint, encode_varint};
use rayon::prelude::*;
use stagger_proto::wire::WeightChunk;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Version;
use crate::messages::{Invalid, require};

const CHUNK_BYTES: usize = 1 << 20;
/// So many chunks are decoded side by side.
const CHUNKS_AT_ONCE: usize = 32;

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
    /// By the version of their base.
    encodings: Mutex<HashMap<Option<Version>, Encoding>>,
}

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

    fn shared_bytes(&self) -> &Bytes {
        self.bytes.get_or_init(|| self.source.as_ref().expect("a snapshot has bytes or a source").bytes())
    }

    /// The chunks that give these weights to a server that holds `base`. They are encoded once for all the servers that
    /// hold the same, by every core, and in the order in which they are sent.
    pub fn chunks(self: Arc<Self>, epoch: u64, base: Option<Arc<Self>>) -> impl Iterator<Item = WeightChunk> {
        let (count, mut is_new) = (self.bytes().len().div_ceil(CHUNK_BYTES), false);
        let blank = || {
            is_new = true;
            (0..count).map(|_| OnceLock::new()).collect()
        };
        let encoding = self.encodings().entry(base.as_ref().map(|base| base.version)).or_insert_with(blank).clone();
        let own = self.clone();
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
            self.chunk(epoch, index, encoded(index))
        })
    }

    /// As [`Self::chunks`], on a server that passes on what it has received: the same deltas, if they have this base.
    pub fn relayed_chunks(self: Arc<Self>, epoch: u64, base: Option<Version>) -> impl Iterator<Item = WeightChunk> {
        let received = self.encodings().get(&base).cloned();
        (0..self.bytes().len().div_ceil(CHUNK_BYTES)).map(move |index| {
            let known = received.as_ref().and_then(|all| all.get(index)?.get().cloned());
            self.chunk(epoch, index, known.unwrap_or_else(|| self.encode(index, None)))
        })
    }

    fn encodings(&self) -> MutexGuard<'_, HashMap<Option<Version>, Encoding>> {
        self.encodings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn plain(&self, index: usize) -> Bytes {
        self.shared_bytes().slice(index * CHUNK_BYTES..self.bytes().len().min((index + 1) * CHUNK_BYTES))
    }

    /// The checksum is taken while the chunk is in the cache.
    fn encode(&self, index: usize, base: Option<&Self>) -> Encoded {
        let (plain, offset) = (self.plain(index), index * CHUNK_BYTES);
        let delta = base.and_then(|base| encode_delta(base.bytes().get(offset..offset + plain.len())?, &plain));
        Encoded { checksum: xxh3_64_with_seed(&plain, offset as u64), delta: delta.map(Bytes::from) }
    }

    fn chunk(&self, epoch: u64, index: usize, Encoded { checksum, delta }: Encoded) -> WeightChunk {
        let plain = self.plain(index);
        WeightChunk {
            epoch,
            version: self.version.0,
            checksum,
            total_bytes: self.bytes().len() as u64,
            offset: (index * CHUNK_BYTES) as u64,
            length: plain.len() as u64,
            delta: delta.is_some(),
            data: delta.unwrap_or(plain),
        }
    }
}

/// Memory that a [`Download`] can fill.
pub trait Buffer: AsRef<[u8]> + AsMut<[u8]> + Send + 'static {}

impl<T: AsRef<[u8]> + AsMut<[u8]> + Send + 'static> Buffer for T {}

/// Collects chunks beside the weights in use, which a cut or corrupt transfer therefore never touches.
pub struct Download<B = Vec<u8>> {
    epoch: u64,
    base: Option<Arc<Snapshot>>,
    /// The one that the first chunk announced.
    version: Option<u64>,
    buffer: B,
    received: usize,
    /// The last chunks, which are not in the buffer yet.
    waiting: Vec<WeightChunk>,
    /// Those that came, if they are to be passed on.
    kept: Option<Vec<OnceLock<Encoded>>>,
}

impl Download {
    pub fn new(epoch: u64, total_bytes: usize, base: Option<Arc<Snapshot>>) -> Self {
        Self::into_buffer(epoch, vec![0; total_bytes], base)
    }
}

impl<B: Buffer> Download<B> {
    /// `buffer` has the length of the weights. The snapshot will own it.
    pub fn into_buffer(epoch: u64, buffer: B, base: Option<Arc<Snapshot>>) -> Self {
        Self { epoch, base, version: None, buffer, received: 0, waiting: Vec::new(), kept: None }
    }

    /// The snapshot will keep the deltas that made it, for [`Snapshot::relayed_chunks`].
    pub fn keep_deltas(&mut self) {
        self.kept = Some(Vec::new());
    }

    pub fn add(&mut self, chunk: WeightChunk) -> Result<(), Invalid> {
        let (start, total) = (self.received, self.buffer.as_ref().len());
        require!(chunk.epoch == self.epoch, "weights come from another start of the learner");
        require!(
            *self.version.get_or_insert(chunk.version) == chunk.version,
            "one transfer mixes two versions of the weights"
        );
        require!(chunk.total_bytes == total as u64, "weights have {} bytes; the model has {total}", chunk.total_bytes);
        require!(
            chunk.offset == start as u64 && chunk.length <= (total - start) as u64,
            "a chunk of {} bytes at offset {} does not follow offset {start} of {total}",
            chunk.length,
            chunk.offset
        );
        self.received += chunk.length as usize;
        if let Some(kept) = &mut self.kept {
            let delta = chunk.delta.then(|| Bytes::copy_from_slice(&chunk.data));
            kept.push(Encoded { checksum: chunk.checksum, delta }.into());
        }
        // Whole chunks come no faster than one core copies them, and are still in its cache.
        let can_wait = chunk.delta && self.waiting.len() + 1 < CHUNKS_AT_ONCE;
        self.waiting.push(chunk);
        if can_wait { Ok(()) } else { self.decode_waiting() }
    }

    fn decode_waiting(&mut self) -> Result<(), Invalid> {
        let (chunks, base) = (std::mem::take(&mut self.waiting), self.base.as_deref());
        let mut rest = &mut self.buffer.as_mut()[chunks.first().map_or(0, |first| first.offset as usize)..];
        let target = |chunk: &WeightChunk| rest.split_off_mut(..chunk.length as usize).expect("its length was checked");
        let targets = Vec::from_iter(chunks.iter().map(target));
        chunks.par_iter().zip(targets).try_for_each(|(chunk, bytes)| decode(chunk, base, bytes))
    }

    pub fn finish(mut self) -> Result<Snapshot, Invalid> {
        let (received, total) = (self.received, self.buffer.as_ref().len());
        require!(received == total, "the weights stopped after {received} of {total} bytes");
        self.decode_waiting()?;
        let encoding = self.kept.map(|kept| (self.base.map(|base| base.version), kept.into()));
        Ok(Snapshot {
            encodings: Mutex::new(encoding.into_iter().collect()),
            ..Snapshot::new(Version(self.version.unwrap_or_default()), Bytes::from_owner(self.buffer))
        })
    }
}

/// Fills `bytes`, which have the chunk's stated length.
fn decode(chunk: &WeightChunk, base: Option<&Snapshot>, bytes: &mut [u8]) -> Result<(), Invalid> {
    if chunk.delta {
        let base = base.and_then(|base| base.bytes().get(chunk.offset as usize..)?.get(..bytes.len()));
        bytes.copy_from_slice(base.ok_or_else(|| Invalid("a delta has no base".into()))?);
        require!(apply_delta(bytes, &chunk.data).is_some(), "a delta is malformed");
    } else {
        require!(chunk.data.len() == bytes.len(), "a chunk's data differs from its stated length");
        bytes.copy_from_slice(&chunk.data);
    }
    let is_intact = xxh3_64_with_seed(bytes, chunk.offset) == chunk.checksum;
    require!(is_intact, "the checksum of version {} does not match", chunk.version);
    Ok(())
}

/// `None` when too many words changed for a delta to pay.
fn encode_delta(old: &[u8], new: &[u8]) -> Option<Vec<u8>> {
    let (old, (new, odd_byte)) = (old.as_chunks::<2>().0, new.as_chunks::<2>());
    let xor = |(old, new): (&[u8; 2], &[u8; 2])| u16::from_le_bytes(*old) ^ u16::from_le_bytes(*new);
    let changed = old.iter().zip(new).filter(|pair| xor(*pair) != 0).count();
    // A changed word takes two to four bytes of the delta.
    if !odd_byte.is_empty() || changed > new.len() / 3 {
        return None;
    }
    let (mut delta, mut next) = (Vec::with_capacity(3 * changed), 0);
    for (block, (old, new)) in old.chunks(64).zip(new.chunks(64)).enumerate() {
        // Finding the changes as a bit mask avoids a mispredicted branch for each of them.
        let mut changes =
            old.iter().zip(new).enumerate().fold(0, |mask, (i, pair)| mask | u64::from(xor(pair) != 0) << i);
        while changes != 0 {
            let i = changes.trailing_zeros() as usize;
            encode_varint((64 * block + i - next) as u64, &mut delta);
            encode_varint(xor((&old[i], &new[i])).into(), &mut delta);
            next = 64 * block + i + 1;
            changes &= changes - 1;
        }
    }
    Some(delta)
}

fn apply_delta(bytes: &mut [u8], mut delta: &[u8]) -> Option<()> {
    let mut words = bytes.as_chunks_mut::<2>().0.iter_mut();
    while !delta.is_empty() {
        let word = words.nth(decode_varint(&mut delta).ok()?.try_into().ok()?)?;
        let xor = u16::try_from(decode_varint(&mut delta).ok()?).ok()?;
        *word = (u16::from_le_bytes(*word) ^ xor).to_le_bytes();
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Seed;

    const LEN: usize = 2 * CHUNK_BYTES + 1234;

    /// Fixed random bytes, of which about `share` are then changed.
    fn snapshot(version: u64, share: f64) -> Arc<Snapshot> {
        let (base, change) = (Seed::new(0), Seed::new(version + 1));
        let byte = |i| (base.bits(i) ^ if change.uniform(i) < share { change.bits(i) } else { 0 }) as u8;
        Arc::new(Snapshot::new(Version(version), (0..LEN as u64).map(byte).collect::<Vec<_>>()))
    }

    fn receive(chunks: Vec<WeightChunk>, base: Option<Arc<Snapshot>>) -> Result<Snapshot, Invalid> {
        let mut download = Download::new(7, LEN, base);
        chunks.into_iter().try_for_each(|chunk| download.add(chunk))?;
        download.finish()
    }

    #[test]
    fn deltas_are_lossless_and_never_larger_than_the_weights() {
        let base = snapshot(0, 0.0);
        for (share, most) in [(0.0, 0), (0.01, LEN / 20), (0.15, LEN * 2 / 3), (1.0, LEN)] {
            let new = snapshot(1, share);
            let chunks: Vec<_> = new.clone().chunks(7, Some(base.clone())).collect();
            assert!(chunks.iter().map(|chunk| chunk.data.len()).sum::<usize>() <= most, "share {share}");
            let received = receive(chunks, Some(base.clone())).unwrap();
            assert!(received.version() == Version(1) && received.bytes() == new.bytes());
        }
    }

    #[test]
    fn servers_that_ask_at_once_all_get_weights_of_many_chunks() {
        const LEN: usize = (CHUNKS_AT_ONCE + 3) * CHUNK_BYTES + 10;
        let old = Vec::from_iter((0..LEN).map(|index| (index / 7) as u8));
        let mut new = old.clone();
        new.iter_mut().step_by(1009).for_each(|byte| *byte ^= 1);
        let [base, new] = [(0, old), (1, new)].map(|(version, bytes)| Arc::new(Snapshot::new(Version(version), bytes)));
        std::thread::scope(|scope| {
            for held in [Some(&base), Some(&base), None] {
                let new = new.clone();
                scope.spawn(move || {
                    let mut download = Download::new(7, LEN, held.cloned());
                    for chunk in new.clone().chunks(7, held.cloned()) {
                        assert_eq!(chunk.delta, held.is_some());
                        download.add(chunk).unwrap();
                    }
                    assert!(download.finish().unwrap().bytes() == new.bytes());
                });
            }
        });
    }

    #[test]
    fn a_relay_passes_deltas_on_only_to_those_who_hold_their_base() {
        let (base, new) = (snapshot(0, 0.0), snapshot(1, 0.01));
        let mut download = Download::new(7, LEN, Some(base.clone()));
        download.keep_deltas();
        new.clone().chunks(7, Some(base.clone())).for_each(|chunk| download.add(chunk).unwrap());
        let relayed = Arc::new(download.finish().unwrap());
        for (held, as_deltas) in [(base, true), (snapshot(2, 0.01), false)] {
            let chunks: Vec<_> = relayed.clone().relayed_chunks(7, Some(held.version())).collect();
            assert!(chunks.iter().all(|chunk| chunk.delta == as_deltas));
            assert!(receive(chunks, Some(held)).unwrap().bytes() == new.bytes());
        }
    }

    #[test]
    fn a_damaged_transfer_is_refused_with_its_cause() {
        let (base, new) = (snapshot(0, 0.0), snapshot(1, 0.01));
        let refusal = |damage: fn(&mut Vec<WeightChunk>), held: &Arc<Snapshot>| {
            let mut chunks = new.clone().chunks(7, Some(base.clone())).collect();
            damage(&mut chunks);
            receive(chunks, Some(held.clone())).unwrap_err().to_string()
        };
        assert!(refusal(|chunks| chunks.truncate(1), &base).contains("stopped after"));
        assert!(refusal(|chunks| chunks.swap(0, 1), &base).contains("does not follow"));
        assert!(refusal(|chunks| chunks[0].length = u64::MAX, &base).contains("does not follow"));
        assert!(refusal(|chunks| chunks[1].epoch = 8, &base).contains("another start"));
        assert!(refusal(|chunks| chunks[1].version = 2, &base).contains("mixes"));
        assert!(refusal(|chunks| chunks[1].data = vec![0xff; 9].into(), &base).contains("malformed"));
        assert!(refusal(|_| (), &snapshot(2, 0.01)).contains("checksum"));
    }
}
