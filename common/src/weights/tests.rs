use super::download::CHUNKS_AT_ONCE;
use super::*;
use crate::messages::Invalid;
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
        let chunks: Vec<_> = new.clone().chunks(7, Some(base.clone()), None).collect();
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
                for chunk in new.clone().chunks(7, held.cloned(), None) {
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
    new.clone().chunks(7, Some(base.clone()), None).for_each(|chunk| download.add(chunk).unwrap());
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
        let mut chunks = new.clone().chunks(7, Some(base.clone()), None).collect();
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

/// Columns 6 to 20 of a matrix with rows of 50 bytes, and then all after it.
fn columns_and_rest() -> (Selection, impl Fn(&[u8]) -> Vec<u8>) {
    const ROWS: usize = 20_000;
    let mut selection = Selection::default();
    selection.push(Region { start: 6, length: 14, step: 50, count: ROWS });
    selection.push(Region::of(50 * ROWS..LEN));
    let by_hand = |all: &[u8]| {
        let is_taken = |at: usize| at >= 50 * ROWS || (6..20).contains(&(at % 50));
        (0..LEN).filter(|at| is_taken(*at)).map(|at| all[at]).collect()
    };
    (selection, by_hand)
}

#[test]
fn a_selection_comes_whole_and_then_as_a_delta_in_the_memory_of_its_base() {
    let ((selection, by_hand), old, new) = (columns_and_rest(), snapshot(0, 0.0), snapshot(1, 0.01));
    let fetch = |from: &Arc<Snapshot>, base: Option<Arc<Snapshot>>| {
        let chunks = from.clone().chunks(7, base.as_ref().map(|_| old.clone()), Some(selection.clone()));
        let (has_base, mut download) = (base.is_some(), Download::new(7, selection.len(), base));
        for chunk in chunks {
            assert_eq!(chunk.delta, has_base);
            download.add(chunk).unwrap();
        }
        Arc::new(download.finish().unwrap())
    };
    let first = fetch(&old, None);
    assert!(first.bytes() == by_hand(old.bytes()));
    let address = first.bytes().as_ptr();
    let second = fetch(&new, Some(first));
    assert!(second.bytes() == by_hand(new.bytes()) && second.bytes().as_ptr() == address);
}

#[test]
fn a_selection_that_is_cut_anywhere_still_gives_the_same_bytes() {
    let ((selection, by_hand), whole) = (columns_and_rest(), snapshot(0, 0.0));
    for cut in [0, 3, 6, 10, 20, 57, 999_960, 1_000_000, 1_500_000, LEN] {
        let part = |held: std::ops::Range<usize>| {
            let (mut own, bytes) = (Selection::default(), Bytes::copy_from_slice(&whole.bytes()[held.clone()]));
            own.extend_within(&selection, held, 0);
            own.take(&bytes, 0..own.len())
        };
        assert!([part(0..cut), part(cut..LEN)].concat() == by_hand(whole.bytes()), "cut at {cut}");
    }
}

#[test]
fn regions_that_overlap_or_overflow_are_refused() {
    let region = |start, length, step, count| stagger_proto::wire::Region { start, length, step, count };
    assert!(Selection::from_wire(&[region(0, 4, 8, 2), region(12, 1, 1, 1)]).is_ok());
    for regions in [[region(0, 4, 8, 2), region(11, 1, 1, 1)], [region(0, 9, 8, 2); 2], [region(1, 1, 2, u64::MAX); 2]]
    {
        assert!(Selection::from_wire(&regions).is_err());
    }
}
