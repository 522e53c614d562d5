//! A chunk as the 16-bit words in which it differs from an earlier one.

use prost::encoding::{decode_varint, encode_varint};

/// `None` when too many words changed for a delta to pay.
pub fn encode(old: &[u8], new: &[u8]) -> Option<Vec<u8>> {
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

pub fn apply(bytes: &mut [u8], mut delta: &[u8]) -> Option<()> {
    let mut words = bytes.as_chunks_mut::<2>().0.iter_mut();
    while !delta.is_empty() {
        let word = words.nth(decode_varint(&mut delta).ok()?.try_into().ok()?)?;
        let xor = u16::try_from(decode_varint(&mut delta).ok()?).ok()?;
        *word = (u16::from_le_bytes(*word) ^ xor).to_le_bytes();
    }
    Some(())
}
