//! What the images in a pass change: their tokens' embeddings, the positions from there on, and who sees whom.

use std::ops::Range;

use anyhow::{Context, Result};
use stagger_common::Placed;
use tch::{Kind, Tensor};

use super::Decoder;
use crate::layers::{Seen, WholeImage};
use crate::ops::packing::indices;

/// Rows of a pass that follow each other in one sequence.
pub(super) struct Stretch<'a> {
    pub rows: Range<usize>,
    /// Of the first.
    pub position: usize,
    /// As a [`WholeImage`] has it.
    pub sequence: usize,
    /// All that the sequence has.
    pub images: &'a [Placed],
}

/// The three axes of mRoPE at a `position`. An image's tokens stand on its rows and columns, so it moves the text after it
/// on by only its longer side.
pub(super) fn axes(position: usize, images: &[Placed]) -> [usize; 3] {
    let mut saved = 0;
    for own in images.iter().take_while(|own| own.start <= position) {
        let (rows, columns) = (own.image.rows as usize, own.image.columns as usize);
        let (first, index) = (own.start - saved, position - own.start);
        if index < rows * columns {
            return [first, first + index / columns, first + index % columns];
        }
        saved += rows * columns - rows.max(columns);
    }
    [position - saved; 3]
}

impl Decoder {
    /// `[rows, 3]`, if the model has such positions and they differ from the plain ones.
    pub(super) fn axes_of(&self, stretches: &[Stretch]) -> Option<Tensor> {
        self.architecture.rope_sections().filter(|_| stretches.iter().any(|own| !own.images.is_empty()))?;
        let of_stretch =
            |own: &Stretch| Vec::from_iter((0..own.rows.len()).map(|at| axes(own.position + at, own.images)));
        Some(indices(stretches.iter().flat_map(of_stretch).flatten(), self.compute().device).view([-1, 3]))
    }

    /// Nothing, unless some of these rows are an image's.
    pub(super) fn look(&self, stretches: &[Stretch]) -> Result<Option<Seen>> {
        let (mut rows, mut features, mut wholes) = (Vec::new(), Vec::new(), Vec::new());
        for (stretch, placed) in stretches.iter().flat_map(|own| own.images.iter().map(move |image| (own, image))) {
            let (all, end) = (placed.positions(), stretch.position + stretch.rows.len());
            let here = all.start.max(stretch.position)..all.end.min(end);
            if here.is_empty() {
                continue;
            }
            let first_row = stretch.rows.start + here.start - stretch.position;
            rows.extend(first_row..first_row + here.len());
            features.push(self.features(placed)?.narrow(0, (here.start - all.start) as i64, here.len() as i64));
            if self.architecture.sees_images_whole() {
                assert!(here == all, "a pass takes such an image whole");
                wholes.push(WholeImage { first_row, positions: all, sequence: stretch.sequence });
            }
        }
        let features = (!rows.is_empty()).then(|| Tensor::cat(&features, 0).to_kind(Kind::Float));
        Ok(features.map(|own| {
            let features = if let Some(ranks) = &self.ranks { ranks.sum(own) } else { own };
            Seen { rows: indices(rows, features.device()), features, wholes }
        }))
    }

    /// Of a server's ranks, only the first has the tower. The others have zeros.
    fn features(&self, placed: &Placed) -> Result<Tensor> {
        let compute = self.compute();
        if self.ranks.as_ref().is_some_and(|ranks| ranks.share().rank > 0) {
            return Ok(Tensor::zeros([placed.positions().len() as i64, self.architecture.hidden], compute.options()));
        }
        let sight = self.weights.sight.as_ref();
        let sight = sight.context(
            "a prompt has an image, and the policy, its critic and its teacher must all have a vision tower",
        )?;
        sight.features(&placed.image, compute.device)
    }
}
