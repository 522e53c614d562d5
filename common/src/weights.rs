//! One version of the weights as bytes, and its trip over the wire: chunked, checksummed, and sent as a
//! lossless delta wherever that is smaller.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use bytes::Bytes;
use prost::encoding::{decode_varint, encode_varint};
use stagger_proto::wire::WeightChunk;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::Version;
use crate::messages::{Invalid, require};

const CHUNK_BYTES: usize = 1 << 20;

/// Weights that become bytes only if somebody needs them as bytes.
pub trait Deferred: Any + Send + Sync + UnwindSafe + RefUnwindSafe {
    /// Called at most once, on any thread. It may wait for a copy that is under way.
    fn bytes(&self) -> Bytes;

    /// See [`Snapshot::keep`].
    fn keep(&self);

    /// See [`Snapshot::give_up`].
    fn give_up(&self);
}

/// Its bytes and its checksum are each made by the thread that first asks for them.
pub struct Snapshot {
    version: Version,
    source: Option<Box<dyn Deferred>>,
    bytes: OnceLock<Bytes>,
    checksum: OnceLock<u64>,
    /// By the checksum of their base.
    deltas: Mutex<HashMap<u64, Deltas>>,
}

/// For each chunk that a server has asked for, its delta, if that is the smaller.
type Deltas = Arc<[OnceLock<Option<Bytes>>]>;

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "version {}", self.version)
    }
}

impl Snapshot {
    pub fn new(version: Version, bytes: impl Into<Bytes>) -> Self {
        Self {
            version,
            source: None,
            bytes: OnceLock::from(bytes.into()),
            checksum: OnceLock::new(),
            deltas: Mutex::default(),
        }
    }

    pub fn deferred(version: Version, source: impl Deferred) -> Self {
        Self {
            version,
            source: Some(Box::new(source)),
            bytes: OnceLock::new(),
            checksum: OnceLock::new(),
            deltas: Mutex::default(),
        }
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

    pub fn checksum(&self) -> u64 {
        *self.checksum.get_or_init(|| xxh3_64(self.bytes()))
    }

    /// The chunks that give these weights to a server that holds `base`. Each is encoded as it is first taken, and
    /// serves all the servers that hold the same.
    pub fn chunks(self: Arc<Self>, epoch: u64, base: Option<Arc<Self>>) -> impl Iterator<Item = WeightChunk> {
        let base = base.map(|base| {
            let blank = || (0..self.bytes().len().div_ceil(CHUNK_BYTES)).map(|_| OnceLock::new()).collect();
            let checksum = base.checksum();
            (self.deltas().entry(checksum).or_insert_with(blank).clone(), base)
        });
        self.chunks_with(epoch, move |range, plain| {
            let (deltas, base) = base.as_ref()?;
            let known = &deltas[range.start / CHUNK_BYTES];
            known.get_or_init(|| encode_delta(base.bytes().get(range)?, plain).map(Bytes::from)).clone()
        })
    }

    /// As [`Self::chunks`], on a server that passes on what it has received: the same deltas, if they have this base.
    #[doc(hidden)]
    pub fn relayed_chunks(self: Arc<Self>, epoch: u64, base: Option<u64>) -> impl Iterator<Item = WeightChunk> {
        let deltas = base.and_then(|checksum| self.deltas().get(&checksum).cloned());
        self.chunks_with(epoch, move |range, _| deltas.as_ref()?.get(range.start / CHUNK_BYTES)?.get()?.clone())
    }

    fn deltas(&self) -> MutexGuard<'_, HashMap<u64, Deltas>> {
        self.deltas.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn chunks_with(
        self: Arc<Self>,
        epoch: u64,
        delta_of: impl Fn(Range<usize>, &[u8]) -> Option<Bytes>,
    ) -> impl Iterator<Item = WeightChunk> {
        (0..self.bytes().len()).step_by(CHUNK_BYTES).map(move |offset| {
            let range = offset..self.bytes().len().min(offset + CHUNK_BYTES);
            let plain = self.shared_bytes().slice(range.clone());
            let delta = delta_of(range, &plain);
            WeightChunk {
                epoch,
                version: self.version.0,
                checksum: self.checksum(),
                total_bytes: self.bytes().len() as u64,
                offset: offset as u64,
                length: plain.len() as u64,
                delta: delta.is_some(),
                data: delta.unwrap_or(plain),
            }
        })
    }
}

/// Memory that a [`Download`] can fill.
pub trait Buffer: AsRef<[u8]> + AsMut<[u8]> + Send + 'static {}

impl<T: AsRef<[u8]> + AsMut<[u8]> + Send + 'static> Buffer for T {}

/// Collects chunks beside the weights in use, which a cut or corrupt transfer therefore never touches.
pub struct Download<B = Vec<u8>> {
    epoch: u64,
    base: Option<Arc<Snapshot>>,
    /// The version and checksum that the first chunk announced.
    label: Option<(u64, u64)>,
    buffer: B,
    received: usize,
    /// Takes each chunk while that is in the cache, and while the next is on its way.
    hasher: Xxh3Default,
    /// Those that came, if they are to be passed on.
    deltas: Option<Vec<OnceLock<Option<Bytes>>>>,
}

impl Download {
    pub fn new(epoch: u64, total_bytes: usize, base: Option<Arc<Snapshot>>) -> Self {
        Self::into_buffer(epoch, vec![0; total_bytes], base)
    }
}

impl<B: Buffer> Download<B> {
    /// `buffer` has the length of the weights. The snapshot will own it.
    pub fn into_buffer(epoch: u64, buffer: B, base: Option<Arc<Snapshot>>) -> Self {
        Self { epoch, base, label: None, buffer, received: 0, hasher: Xxh3Default::new(), deltas: None }
    }

    /// The snapshot will keep the deltas that made it, for [`Snapshot::relayed_chunks`].
    #[doc(hidden)]
    pub fn keep_deltas(&mut self) {
        self.deltas = Some(Vec::new());
    }

    pub fn add(&mut self, chunk: WeightChunk) -> Result<(), Invalid> {
        let (start, total) = (self.received, self.buffer.as_ref().len());
        let label = (chunk.version, chunk.checksum);
        require!(chunk.epoch == self.epoch, "weights come from another start of the learner");
        require!(*self.label.get_or_insert(label) == label, "one transfer mixes two versions of the weights");
        require!(chunk.total_bytes == total as u64, "weights have {} bytes; the model has {total}", chunk.total_bytes);
        require!(
            chunk.offset == start as u64 && chunk.length <= (total - start) as u64,
            "a chunk of {} bytes at offset {} does not follow offset {start} of {total}",
            chunk.length,
            chunk.offset
        );
        let end = start + chunk.length as usize;
        let bytes = &mut self.buffer.as_mut()[start..end];
        if chunk.delta {
            let base = self.base.as_ref().and_then(|base| base.bytes().get(start..end));
            bytes.copy_from_slice(base.ok_or_else(|| Invalid("a delta has no base".into()))?);
            require!(apply_delta(bytes, &chunk.data).is_some(), "a delta is malformed");
        } else {
            require!(chunk.data.len() as u64 == chunk.length, "a chunk's data differs from its stated length");
            bytes.copy_from_slice(&chunk.data);
        }
        self.hasher.update(bytes);
        self.received = end;
        if let Some(deltas) = &mut self.deltas {
            deltas.push(chunk.delta.then(|| Bytes::copy_from_slice(&chunk.data)).into());
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Snapshot, Invalid> {
        let (received, total) = (self.received, self.buffer.as_ref().len());
        require!(received == total, "the weights stopped after {received} of {total} bytes");
        let (version, checksum) = self.label.unwrap_or_default();
        require!(self.hasher.digest() == checksum, "the checksum of version {version} does not match");
        let deltas = self.base.zip(self.deltas).map(|(base, deltas)| (base.checksum(), deltas.into()));
        Ok(Snapshot {
            checksum: checksum.into(),
            deltas: Mutex::new(deltas.into_iter().collect()),
            ..Snapshot::new(Version(version), Bytes::from_owner(self.buffer))
        })
    }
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
    use crate::random::Stream;

    const LEN: usize = 2 * CHUNK_BYTES + 1234;

    /// Fixed random bytes, of which about `share` are then changed.
    fn snapshot(version: u64, share: f64) -> Arc<Snapshot> {
        let (base, change) = (Stream::new(0), Stream::new(version + 1));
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
    fn a_relay_passes_deltas_on_only_to_those_who_hold_their_base() {
        let (base, new) = (snapshot(0, 0.0), snapshot(1, 0.01));
        let mut download = Download::new(7, LEN, Some(base.clone()));
        download.keep_deltas();
        new.clone().chunks(7, Some(base.clone())).for_each(|chunk| download.add(chunk).unwrap());
        let relayed = Arc::new(download.finish().unwrap());
        for (held, as_deltas) in [(base, true), (snapshot(2, 0.01), false)] {
            let chunks: Vec<_> = relayed.clone().relayed_chunks(7, Some(held.checksum())).collect();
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
