//! The receiving end of a transfer.

use std::sync::{Arc, Mutex};

use bytes::{Bytes, BytesMut};
use rayon::prelude::*;
use stagger_proto::wire::WeightChunk;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Encoded, Snapshot, delta};
use crate::Version;
use crate::messages::{Invalid, require};

/// So many chunks are decoded side by side.
pub(super) const CHUNKS_AT_ONCE: usize = 32;

/// Checks that chunks belong together, and follow each other.
pub struct Transfer {
    epoch: u64,
    total: usize,
    /// The one that the first chunk announced.
    version: Option<u64>,
    received: usize,
}

impl Transfer {
    pub fn new(epoch: u64, total: usize) -> Self {
        Self { epoch, total, version: None, received: 0 }
    }

    fn count(&mut self, chunk: &WeightChunk) -> Result<(), Invalid> {
        let Self { total, received: start, .. } = *self;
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
        Ok(())
    }

    /// The bytes of the next chunk, for somebody who uses them as they come, and so has no base.
    pub fn take(&mut self, chunk: WeightChunk) -> Result<Bytes, Invalid> {
        self.count(&chunk)?;
        require!(!chunk.delta, "a delta has no base");
        check(&chunk, &chunk.data).map(|()| chunk.data)
    }
}

/// Collects chunks on the host, apart from the weights in use, which a cut or corrupt transfer therefore never touches.
pub struct Download {
    transfer: Transfer,
    /// The version that the buffer held at the start.
    base: Option<Version>,
    buffer: BytesMut,
    /// The last chunks, which are not in the buffer yet.
    waiting: Vec<WeightChunk>,
    /// Those that came, if they are to be passed on.
    kept: Option<Vec<Encoded>>,
}

impl Download {
    /// The new version takes the place of its `base`, unless somebody else still holds that.
    pub fn new(epoch: u64, total_bytes: usize, base: Option<Arc<Snapshot>>) -> Self {
        let version = base.as_ref().map(|base| base.version);
        let bytes = base.map(|base| base.shared_bytes().clone());
        let buffer = bytes.map_or_else(|| BytesMut::zeroed(total_bytes), BytesMut::from);
        Self { transfer: Transfer::new(epoch, buffer.len()), base: version, buffer, waiting: Vec::new(), kept: None }
    }

    /// The snapshot will keep the deltas that made it, for [`Snapshot::relayed_chunks`].
    pub fn keep_deltas(&mut self) {
        self.kept = Some(Vec::new());
    }

    pub fn add(&mut self, chunk: WeightChunk) -> Result<(), Invalid> {
        self.transfer.count(&chunk)?;
        require!(!chunk.delta || self.base.is_some(), "a delta has no base");
        if let Some(kept) = &mut self.kept {
            let delta = chunk.delta.then(|| Bytes::copy_from_slice(&chunk.data));
            kept.push(Encoded { checksum: chunk.checksum, delta });
        }
        // Whole chunks come no faster than one core copies them, and are still in its cache.
        let can_wait = chunk.delta && self.waiting.len() + 1 < CHUNKS_AT_ONCE;
        self.waiting.push(chunk);
        if can_wait { Ok(()) } else { self.decode_waiting() }
    }

    fn decode_waiting(&mut self) -> Result<(), Invalid> {
        let chunks = std::mem::take(&mut self.waiting);
        let mut rest = &mut self.buffer[chunks.first().map_or(0, |first| first.offset as usize)..];
        let target = |chunk: &WeightChunk| rest.split_off_mut(..chunk.length as usize).expect("its length was checked");
        let targets = Vec::from_iter(chunks.iter().map(target));
        chunks.par_iter().zip(targets).try_for_each(|(chunk, bytes)| decode(chunk, bytes))
    }

    pub fn finish(mut self) -> Result<Snapshot, Invalid> {
        let Transfer { received, total, version, .. } = self.transfer;
        require!(received == total, "the weights stopped after {received} of {total} bytes");
        self.decode_waiting()?;
        let encoding = self.kept.map(|kept| ((self.base, None), kept.into_iter().map(Into::into).collect()));
        Ok(Snapshot {
            encodings: Mutex::new(encoding.into_iter().collect()),
            ..Snapshot::new(Version(version.unwrap_or_default()), self.buffer)
        })
    }
}

/// Changes `bytes`, which have the chunk's stated length, from the base's to the chunk's.
fn decode(chunk: &WeightChunk, bytes: &mut [u8]) -> Result<(), Invalid> {
    if chunk.delta {
        require!(delta::apply(bytes, &chunk.data).is_some(), "a delta is malformed");
        return check(chunk, bytes);
    }
    check(chunk, &chunk.data).map(|()| bytes.copy_from_slice(&chunk.data))
}

fn check(chunk: &WeightChunk, bytes: &[u8]) -> Result<(), Invalid> {
    require!(bytes.len() as u64 == chunk.length, "a chunk's data differs from its stated length");
    let is_intact = xxh3_64_with_seed(bytes, chunk.offset) == chunk.checksum;
    require!(is_intact, "the checksum of version {} does not match", chunk.version);
    Ok(())
}
