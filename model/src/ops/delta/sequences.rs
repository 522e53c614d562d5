//! A pass as linear attention sees it: which token follows which. It is worked out once for all layers.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::OnceLock;

use tch::{Device, Tensor};

use crate::Packed;
use crate::ops::Extension;
use crate::ops::packing::{Gather, indices};

pub struct Sequences {
    /// In the order of their rows. Each comes after the one that it follows.
    pub all: Vec<Sequence>,
    /// For each row, those of its last `taps` tokens, itself last. One past the last row stands for a token before a
    /// sequence's first.
    pub earlier: Gather,
    taps: usize,
    chunks: OnceLock<Chunks>,
}

pub struct Sequence {
    pub rows: Range<usize>,
    /// The one whose last state it starts from. One that follows none is a *prompt*.
    pub follows: Option<usize>,
    /// Its chunks are cut as if so many tokens came before it.
    offset: usize,
}

/// The sequences in chunks, as `kernels/delta_chunks.py` describes the tables.
pub struct Chunks {
    pub starts: Tensor,
    /// The prompts, then those that follow a prompt, and so on.
    pub generations: Vec<Generation>,
    length: usize,
}

/// Its sequences, linked for each direction. Going forward, each prompt is linked to its own place.
pub struct Generation {
    pub forward: Tensor,
    pub backward: Tensor,
}

impl Sequences {
    pub fn new(packed: &Packed, taps: usize) -> Self {
        let seen_by = |keys: &Range<usize>| &packed.key_rows.on_host[keys.clone()];
        let spans = || packed.queries.ranges.iter().zip(packed.keys.ranges.iter().map(seen_by));
        let fork = |rows: &Range<usize>, seen: &[usize]| seen[..seen.len() - rows.len()].last().map(|row| row + 1);
        // A state is at hand only after a sequence, so a span is cut wherever another forks from it.
        let forks = BTreeSet::from_iter(spans().filter_map(|(rows, seen)| fork(rows, seen)));

        let (mut all, mut earlier, mut ending_at) = (Vec::new(), Vec::new(), HashMap::new());
        let before_first = packed.rows();
        for (rows, seen) in spans() {
            for at in seen.len() - rows.len()..seen.len() {
                earlier.extend((0..taps).rev().map(|back| at.checked_sub(back).map_or(before_first, |at| seen[at])));
            }
            let mut follows = fork(rows, seen).map(|end| ending_at[&end]);
            let mut start = rows.start;
            for &end in forks.range(rows.start + 1..rows.end).chain([&rows.end]) {
                ending_at.insert(end, all.len());
                all.push(Sequence { rows: start..end, follows, offset: 0 });
                (start, follows) = (end, Some(all.len() - 1));
            }
        }
        Self { all, earlier: Gather::new(earlier, packed.positions.device()), taps, chunks: OnceLock::new() }
    }

    /// Each extension is a prompt. After their rows come, for each in turn, the `taps - 1` tokens before it. Those make one
    /// more prompt, whose results mean nothing.
    pub fn of_extensions(extensions: &[Extension], taps: usize, device: Device) -> Self {
        let lanes = extensions.last().map_or(0, |last| last.lanes.end);
        let pasts = lanes..lanes + extensions.len() * (taps - 1);
        let (mut all, mut earlier) = (Vec::new(), Vec::new());
        for (Extension { lanes, position, .. }, past) in extensions.iter().zip(pasts.clone().step_by(taps - 1)) {
            let seen = Vec::from_iter((past..past + taps - 1).chain(lanes.clone()));
            earlier.extend(seen.windows(taps).flatten());
            all.push(Sequence { rows: lanes.clone(), follows: None, offset: *position });
        }
        earlier.resize(pasts.end * taps, pasts.end);
        all.push(Sequence { rows: pasts, follows: None, offset: 0 });
        Self { all, earlier: Gather::new(earlier, device), taps, chunks: OnceLock::new() }
    }

    /// `[rows, taps]`.
    pub fn earlier_rows(&self) -> Tensor {
        self.earlier.rows.view([-1, self.taps as i64])
    }

    pub fn chunks(&self, length: usize) -> &Chunks {
        let chunks = self.chunks.get_or_init(|| self.cut(length));
        assert_eq!(chunks.length, length, "all layers of a pass take chunks of one length");
        chunks
    }

    fn cut(&self, length: usize) -> Chunks {
        let device = self.earlier.rows.device();
        let (mut starts, mut chunks_of) = (Vec::new(), Vec::new());
        let mut followers = vec![Vec::new(); self.all.len()];
        // Each sequence of a generation, with the place that it is linked to going forward.
        let mut generation = Vec::new();
        for (index, Sequence { rows, follows, offset }) in self.all.iter().enumerate() {
            let first = starts.len();
            starts.push(rows.start);
            starts.extend((rows.start + length - offset % length..rows.end).step_by(length));
            chunks_of.push(first..starts.len());
            match follows {
                Some(followed) => followers[*followed].push(index),
                None => generation.push((index, generation.len())),
            }
        }
        starts.extend(self.all.last().map(|last| last.rows.end));

        let mut generations = Vec::new();
        while !generation.is_empty() {
            let (mut forward, mut backward, mut next) = (Vec::new(), Vec::new(), Vec::new());
            for (place, (index, link)) in generation.into_iter().enumerate() {
                let Range { start, end } = chunks_of[index];
                forward.extend([start, end, link, link + 1]);
                backward.extend([start, end, next.len(), next.len() + followers[index].len()]);
                next.extend(followers[index].iter().map(|follower| (*follower, place)));
            }
            let [forward, backward] = [forward, backward].map(|cells| indices(cells, device).view([-1, 4]));
            generations.push(Generation { forward, backward });
            generation = next;
        }
        Chunks { starts: indices(starts, device), generations, length }
    }
}
