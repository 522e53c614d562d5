//! Lays sequences end to end with no padding, each prompt once however many trajectories follow it, and what the parts
//! of a trajectory share once too.

use std::ops::Range;
use std::sync::OnceLock;

use stagger_common::image::is_image;
use stagger_common::{Image, Placed, Trajectory};
use tch::{Device, Kind, Tensor};

use super::parts::Parts;
use crate::device::upload;

/// A prompt, and those of the trajectories after it that one pass takes.
#[derive(Clone, Debug)]
pub struct SharedPrompt<'a> {
    pub prompt: &'a [u32],
    /// Those in the prompt, and in any of the trajectories.
    pub images: &'a [Image],
    pub trajectories: Vec<&'a Trajectory>,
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
        let upload = |values: Vec<i32>| upload(&Tensor::from_slice(&values), device);
        Self {
            starts: upload(bounds.map(|bound| bound as i32).collect()),
            lengths: upload(ranges.iter().map(|range| range.len() as i32).collect()),
            longest: ranges.iter().map(Range::len).max().unwrap_or(0) as i64,
            ranges,
        }
    }

    /// End to end, from the first row.
    pub fn of_lengths(lengths: impl IntoIterator<Item = usize>, device: Device) -> Self {
        let ranges = lengths.into_iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end));
        Self::new(ranges.collect(), device)
    }

    /// Spans that start every `step` rows, with `lengths` that only the device knows. A CUDA graph can make these.
    pub fn evenly_spaced(step: i64, lengths: Tensor) -> Self {
        let end = (lengths.size()[0] + 1) * step;
        let starts = Tensor::arange_start_step(0, end, step, (Kind::Int, lengths.device()));
        Self { ranges: Vec::new(), starts, lengths, longest: step }
    }
}

/// A choice of rows, in which one may come many times. Its backward pass sums each row's copies.
pub(crate) struct Gather {
    pub rows: Tensor,
    pub on_host: Vec<usize>,
    copies: OnceLock<Copies>,
}

/// For each distinct row of a [`Gather`], the places of its copies.
pub(crate) struct Copies {
    pub rows: Tensor,
    /// `[rows + 1]`: where each one's list starts in `places`, and then the last one's end.
    pub starts: Tensor,
    pub places: Tensor,
}

impl Gather {
    pub fn new(rows: Vec<usize>, device: Device) -> Self {
        Self { rows: indices(rows.iter().copied(), device), on_host: rows, copies: OnceLock::new() }
    }

    pub fn of(&self, x: &Tensor) -> Tensor {
        x.index_select(0, &self.rows)
    }

    pub fn copies(&self) -> &Copies {
        self.copies.get_or_init(|| {
            let rows = &self.on_host;
            let device = self.rows.device();
            let mut places = Vec::from_iter(0..rows.len());
            places.sort_by_key(|place| rows[*place]);
            let is_first = |at: &usize| *at == 0 || rows[places[*at - 1]] != rows[places[*at]];
            let starts: Vec<usize> = (0..places.len()).filter(is_first).collect();
            Copies {
                rows: indices(starts.iter().map(|start| rows[places[*start]]), device),
                starts: indices(starts.into_iter().chain([places.len()]), device),
                places: indices(places, device),
            }
        })
    }
}

/// The input of one pass. It has an output for each trained token. A trajectory with none, such as a text to be scored,
/// has one output, after its end.
pub struct Packed {
    /// `[rows]`.
    pub(crate) tokens: Gather,
    pub(crate) positions: Tensor,
    /// The rows of each prompt and of each part of a trajectory.
    pub(crate) queries: Spans,
    /// For each of those, what it attends to within `key_rows`: its prompt, what it shares with an earlier part, then itself.
    pub(crate) keys: Spans,
    pub(crate) key_rows: Gather,
    /// For each span, the images among its keys.
    pub(crate) images: Vec<Vec<Placed>>,
    /// `[outputs]`: the row that predicts each token, and the token.
    pub(crate) sources: Gather,
    pub(crate) targets: Tensor,
    pub(crate) groups: Vec<GroupSize>,
    /// `[rows, choices]` as bytes: the experts that the sampler took each token through, if all trajectories have them.
    pub(crate) experts: Option<Tensor>,
}

/// The tokens of a group's prompt, those of its longest part, and all its rows.
pub(crate) struct GroupSize {
    pub prompt: usize,
    pub longest: usize,
    pub rows: usize,
}

impl Packed {
    pub fn of(groups: &[SharedPrompt], device: Device) -> Self {
        let whole = groups
            .iter()
            .map(|own| (own.prompt, own.images, own.trajectories.iter().map(|own| Parts::whole(own)).collect()));
        Self::of_parts(&Vec::from_iter(whole), device)
    }

    /// Each prompt, with its group's images and the parts of each trajectory that follows it.
    pub fn of_parts(groups: &[(&[u32], &[Image], Vec<Parts>)], device: Device) -> Self {
        let mut tokens = Vec::<u32>::new();
        let mut positions = Vec::new();
        let mut key_rows = Vec::new();
        let mut queries = Vec::new();
        let mut keys = Vec::new();
        let mut sources = Vec::new();
        let mut targets = Vec::new();
        let mut placed = Vec::new();
        // Gives the rows of the `prefix`, and then the new ones of the `ids`.
        let mut append = |prefix: &[usize], ids: &[u32], images: &[Image]| {
            let own = tokens.len()..tokens.len() + ids.len();
            let rows = Vec::from_iter(prefix.iter().copied().chain(own.clone()));
            if !ids.is_empty() {
                tokens.extend(ids);
                let whole = || Vec::from_iter(rows.iter().map(|row| tokens[*row]));
                let own_images = if images.is_empty() { Ok(Vec::new()) } else { Placed::all(&whole(), images) };
                placed.push(own_images.expect("a group has all its images"));
                positions.extend(prefix.len()..rows.len());
                queries.push(own);
                keys.push(key_rows.len()..key_rows.len() + rows.len());
                key_rows.extend(&rows);
            }
            rows
        };
        let mut sizes = Vec::new();
        let mut experts = Vec::<u8>::new();
        let trajectories = groups.iter().flat_map(|(.., group)| group).map(|parts| parts.trajectory);
        let choices = trajectories.map(|own| own.experts_per_token()).min().unwrap_or(0);
        for (prompt, images, group) in groups {
            let prompt_rows = append(&[], prompt, images);
            let mut size = GroupSize { prompt: prompt.len(), longest: 0, rows: prompt.len() };
            let first = group.first().map(|parts| parts.trajectory);
            experts.extend(first.iter().flat_map(|first| &first.prompt_experts[..prompt.len() * choices]));
            for Parts { trajectory, all } in group {
                let ids = &trajectory.tokens;
                let mut rows_of_parts = Vec::<Vec<usize>>::new();
                for part in all {
                    let own = part.tokens.start + part.shared..part.fed().end;
                    let earlier = rows_of_parts.get(part.shared_with).unwrap_or(&prompt_rows);
                    let rows = append(&earlier[..prompt.len() + part.shared], &ids[own.clone()], images);
                    experts.extend(&trajectory.experts[own.start * choices..own.end * choices]);
                    size.longest = size.longest.max(part.tokens.len());
                    size.rows += own.len();
                    sources.extend(part.outputs.iter().map(|at| rows[prompt.len() + at - part.tokens.start - 1]));
                    targets.extend(part.outputs.iter().map(|at| ids.get(*at).map_or(0, |id| *id as usize)));
                    rows_of_parts.push(rows);
                }
            }
            sizes.push(size);
        }
        Self {
            groups: sizes,
            experts: (choices > 0).then(|| upload(&Tensor::from_slice(&experts).view([-1, choices as i64]), device)),
            tokens: Gather::new(tokens.into_iter().map(looked_up).collect(), device),
            images: placed,
            positions: indices(positions, device),
            queries: Spans::new(queries, device),
            keys: Spans::new(keys, device),
            key_rows: Gather::new(key_rows, device),
            sources: Gather::new(sources, device),
            targets: indices(targets, device),
        }
    }

    /// How many tokens pass through the blocks.
    pub fn rows(&self) -> usize {
        self.tokens.rows.numel()
    }
}

/// The embedding's row for an id. What is looked up for an image's token is then replaced.
pub(crate) fn looked_up(id: u32) -> usize {
    if is_image(id) { 0 } else { id as usize }
}

pub(crate) fn indices(values: impl IntoIterator<Item = usize>, device: Device) -> Tensor {
    upload(&Tensor::from_slice(&values.into_iter().map(|value| value as i64).collect::<Vec<_>>()), device)
}
