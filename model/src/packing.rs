//! Lays sequences end to end with no padding, each prompt once however many completions follow it.

use std::ops::Range;

use tch::{Device, Tensor};

/// A prompt and completions of it.
#[derive(Clone, Debug)]
pub struct Continuations<'a> {
    pub prompt: &'a [u32],
    pub completions: Vec<&'a [u32]>,
}

/// Ranges of rows, both on the host and on the device.
pub(crate) struct Spans {
    pub ranges: Vec<Range<usize>>,
    /// `[spans + 1]`: each start, then the last end.
    pub starts: Tensor,
    pub lengths: Tensor,
    pub longest: i64,
}

impl Spans {
    pub fn new(ranges: Vec<Range<usize>>, device: Device) -> Self {
        let bounds = ranges.iter().map(|range| range.start).chain(ranges.last().map(|range| range.end));
        let upload = |values: Vec<i32>| Tensor::from_slice(&values).to_device(device);
        Self {
            starts: upload(bounds.map(|bound| bound as i32).collect()),
            lengths: upload(ranges.iter().map(|range| range.len() as i32).collect()),
            longest: ranges.iter().map(Range::len).max().unwrap_or(0) as i64,
            ranges,
        }
    }

    /// Spans that only the device knows, for the portable operations. `longest` may be any upper bound.
    pub fn on_device(starts: &Tensor, lengths: Tensor, longest: i64) -> Self {
        Self { ranges: Vec::new(), starts: starts.shallow_clone(), lengths, longest }
    }
}

/// The input of one pass. A completion's last token predicts nothing, so it has no row.
pub struct Packed {
    /// `[rows]`.
    pub(crate) tokens: Tensor,
    pub(crate) positions: Tensor,
    /// The rows of each prompt and of each completion.
    pub(crate) queries: Spans,
    /// For each of those, what it attends to within `key_rows`: its prompt, then itself.
    pub(crate) keys: Spans,
    pub(crate) key_rows: Tensor,
    /// `[completion tokens]`: the row that predicts each token, and the token.
    pub(crate) sources: Tensor,
    pub(crate) targets: Tensor,
}

impl Packed {
    pub fn new(groups: &[Continuations], device: Device) -> Self {
        let (mut tokens, mut positions, mut key_rows) = (Vec::new(), Vec::new(), Vec::new());
        let (mut queries, mut keys, mut sources, mut targets) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut append = |ids: &[u32], prefix: Range<usize>| {
            let rows = tokens.len()..tokens.len() + ids.len();
            if !ids.is_empty() {
                tokens.extend(ids.iter().map(|&id| id as usize));
                positions.extend(prefix.len()..prefix.len() + ids.len());
                queries.push(rows.clone());
                keys.push(key_rows.len()..key_rows.len() + prefix.len() + ids.len());
                key_rows.extend(prefix.chain(rows.clone()));
            }
            rows
        };
        for group in groups {
            let prompt = append(group.prompt, 0..0);
            for completion in &group.completions {
                let rows = append(&completion[..completion.len() - 1], prompt.clone());
                sources.extend([prompt.end - 1].into_iter().chain(rows));
                targets.extend(completion.iter().map(|&id| id as usize));
            }
        }
        Self {
            tokens: indices(tokens, device),
            positions: indices(positions, device),
            queries: Spans::new(queries, device),
            keys: Spans::new(keys, device),
            key_rows: indices(key_rows, device),
            sources: indices(sources, device),
            targets: indices(targets, device),
        }
    }

    /// A pass that has one output for each text, after its last token.
    pub fn ends<'a>(texts: impl IntoIterator<Item = &'a [u32]>, device: Device) -> Self {
        let texts = texts.into_iter().map(|prompt| Continuations { prompt, completions: vec![&[0]] });
        Self::new(&texts.collect::<Vec<_>>(), device)
    }

    /// How many tokens pass through the blocks.
    pub fn rows(&self) -> usize {
        self.tokens.numel()
    }
}

pub(crate) fn indices(values: impl IntoIterator<Item = usize>, device: Device) -> Tensor {
    Tensor::from_slice(&values.into_iter().map(|value| value as i64).collect::<Vec<_>>()).to_device(device)
}
