//! A packed pass as linear attention sees it: which token follows which. It is worked out once for all layers.

use std::ops::Range;
use std::sync::OnceLock;

use tch::Tensor;

use crate::Packed;
use crate::ops::packing::{Gather, indices};

pub struct Sequences {
    /// In the order of their rows. A prompt's completions come right after it.
    pub all: Vec<Sequence>,
    /// For each row, those of its last `taps` tokens, itself last. One past the last row stands for a token before a
    /// sequence's first.
    pub earlier: Gather,
    taps: usize,
    chunks: OnceLock<Chunks>,
}

pub struct Sequence {
    pub rows: Range<usize>,
    /// For a completion, the place of its prompt among the prompts.
    pub follows: Option<usize>,
}

/// The sequences in chunks, as `kernels/delta_chunks.py` describes the tables.
pub struct Chunks {
    pub starts: Tensor,
    pub prompts: Tensor,
    pub completions: Tensor,
    length: usize,
}

impl Sequences {
    pub fn new(packed: &Packed, taps: usize) -> Self {
        let (mut all, mut earlier, mut prompts) = (Vec::new(), Vec::new(), 0);
        let before_first = packed.rows();
        for (rows, keys) in packed.queries.ranges.iter().zip(&packed.keys.ranges) {
            let seen = &packed.key_rows.on_host[keys.clone()];
            for at in seen.len() - rows.len()..seen.len() {
                earlier.extend((0..taps).rev().map(|back| at.checked_sub(back).map_or(before_first, |at| seen[at])));
            }
            let is_prompt = seen.len() == rows.len();
            prompts += usize::from(is_prompt);
            all.push(Sequence { rows: rows.clone(), follows: (!is_prompt).then(|| prompts - 1) });
        }
        Self { all, earlier: Gather::new(earlier, packed.positions.device()), taps, chunks: OnceLock::new() }
    }

    /// `[rows, taps]`.
    pub fn earlier_rows(&self) -> Tensor {
        self.earlier.rows.view([-1, self.taps as i64])
    }

    pub fn chunks(&self, length: usize) -> &Chunks {
        let chunks = self.chunks.get_or_init(|| {
            let (mut starts, mut prompts, mut completions) = (Vec::new(), Vec::<[usize; 4]>::new(), Vec::new());
            for Sequence { rows, follows } in &self.all {
                let first = starts.len();
                starts.extend(rows.clone().step_by(length));
                match *follows {
                    None => prompts.push([first, starts.len(), completions.len(), completions.len()]),
                    Some(prompt) => {
                        completions.push([first, starts.len(), prompt, prompt + 1]);
                        prompts[prompt][3] = completions.len();
                    }
                }
            }
            starts.extend(self.all.last().map(|last| last.rows.end));
            let device = self.earlier.rows.device();
            let table = |rows: Vec<[usize; 4]>| indices(rows.concat(), device).view([rows.len() as i64, 4]);
            Chunks { starts: indices(starts, device), prompts: table(prompts), completions: table(completions), length }
        });
        assert_eq!(chunks.length, length, "all layers of a pass take chunks of one length");
        chunks
    }
}
