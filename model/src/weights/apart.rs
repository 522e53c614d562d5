//! The matrices that a model holds apart from its buckets, in the form that its [storage](Storage) says. Values still come
//! and go in the order of the whole layout, so nothing else needs to know.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use super::storage::{Keeping, Storage};
use crate::architecture::spec::{LayerSpec, Layout, Named, Projection, Stack, numbers};
use crate::files::names::{EMBEDDING, HEAD};
use crate::layers::Matrix;
use crate::ops::{Cpu, Ops, Portable, Products, Quantized};
use crate::{Architecture, Buckets, Compute, lasting_zeros};

/// Each matrix starts at a multiple of so many words, as a GPU's kernels like it.
const ALIGNMENT: i64 = 64;

/// A clone has the same memory.
#[derive(Clone)]
pub(crate) struct Apart {
    /// Of all tensors, these included.
    pub layout: Arc<Layout>,
    pub storage: Storage,
    matrices: Vec<(Matrix, [i64; 3])>,
    /// For each of their tensors: which it is part of, and its first row there, counted through all experts.
    places: Arc<HashMap<String, (usize, i64)>>,
}

/// Tensors that lie end to end, and are held in one way.
pub(crate) struct Stretch<'a> {
    pub bucket: usize,
    /// The numbers before them in the whole bucket.
    pub start: i64,
    pub tensors: &'a [Named],
    /// To be filled with them.
    pub flat: Tensor,
}

impl Stretch<'_> {
    pub fn named(&self) -> impl Iterator<Item = (&str, Tensor)> {
        let mut end = 0;
        self.tensors.iter().map(move |(name, shape)| {
            let len = shape.iter().product::<i64>();
            end += len;
            (name.as_str(), self.flat.narrow(0, end - len, len).view(&shape[..]))
        })
    }
}

/// A product's weight.
struct Planned {
    keeping: Keeping,
    /// `[matrices, out, in]`.
    shape: [i64; 3],
    /// Each one's name, and its number of rows.
    tensors: Vec<(String, i64)>,
}

impl Planned {
    fn all(model: &Architecture, storage: Storage) -> Vec<Self> {
        let keeping = storage.blocks;
        let of_projection = |projection: &Projection| {
            let tensors = projection.parts.iter().map(|(module, rows)| (format!("{module}.weight"), *rows)).collect();
            Self { keeping, shape: [1, projection.shape()[0], projection.inputs], tensors }
        };
        let of_stack = |Stack { tensors, shape, .. }: &Stack| {
            let rows = shape[0] * shape[1] / tensors.len() as i64;
            Self { keeping, shape: *shape, tensors: tensors.iter().map(|(name, _)| (name.clone(), rows)).collect() }
        };
        let mut all = Vec::from_iter(model.stacks().map(of_stack));
        all.extend(model.specs().flat_map(LayerSpec::wide_projections).map(of_projection));
        if !model.scorer {
            let rows = model.own_tokens().end - model.own_tokens().start;
            all.push(Self {
                keeping: storage.head,
                shape: [1, rows, model.hidden],
                tensors: vec![(HEAD.into(), rows)],
            });
        }
        all.retain(|planned| planned.keeping != Keeping::Plain);
        all
    }

    fn made_in(&self, memory: &Tensor, kind: Kind) -> Matrix {
        let ([count, outputs, inputs], memory) =
            (self.shape, memory.narrow(0, 0, self.keeping.words(self.shape, kind)));
        match self.keeping {
            Keeping::Quantized(format) => {
                Matrix::Quantized(Quantized::new(format.for_shape(self.shape), self.shape, &memory))
            }
            _ => {
                let one = |memory: &Tensor| Products::best().weight_in(memory, [outputs, inputs], kind);
                Matrix::Panels(memory.chunk(count, 0).iter().map(one).collect())
            }
        }
    }
}

impl Storage {
    /// What a model takes in this form, if all else has this `kind`.
    pub fn bytes(self, model: &Architecture, kind: Kind) -> f64 {
        let (value, mut bytes) = (kind.elt_size_in_bytes() as i64, 0);
        for Planned { keeping, shape, tensors } in Planned::all(model, self) {
            // A tied output layer is a copy of the embedding, which is still looked up by row.
            let replaced = if model.tied && tensors[0].0 == HEAD { 0 } else { shape.iter().product() };
            bytes += 4 * keeping.words(shape, kind) - value * replaced;
        }
        (bytes + value * model.parameters() as i64) as f64
    }

    /// The most that passes through a plain copy at once, as it is set or widened.
    pub fn largest_copy(self, model: &Architecture) -> f64 {
        let is_copied = |own: &&Planned| !model.tied || own.tensors[0].0 != HEAD;
        let all = Planned::all(model, self);
        all.iter().filter(is_copied).map(|own| own.shape.iter().product::<i64>()).max().unwrap_or(0) as f64
    }
}

impl Apart {
    /// For tensors that are all in their buckets.
    pub fn none(layout: Layout) -> Self {
        Self { layout: Arc::new(layout), storage: Storage::PLAIN, matrices: Vec::new(), places: Arc::default() }
    }

    /// Zeros.
    pub fn new(model: &Architecture, storage: Storage, Compute { device, kind }: Compute) -> Self {
        let (all, mut places) = (Planned::all(model, storage), HashMap::new());
        if all.is_empty() {
            return Self::none(model.buckets());
        }
        let words = |own: &Planned| (own.keeping.words(own.shape, kind) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
        let memory = lasting_zeros(&Vec::from_iter(all.iter().map(words)), (Kind::Float, device));
        for (index, Planned { tensors, .. }) in all.iter().enumerate() {
            let mut first_row = 0;
            for (name, rows) in tensors {
                places.insert(name.clone(), (index, first_row));
                first_row += rows;
            }
        }
        let matrices = all.iter().zip(&memory).map(|(own, memory)| (own.made_in(memory, kind), own.shape)).collect();
        Self { layout: Arc::new(model.buckets()), storage, matrices, places: Arc::new(places) }
    }

    pub fn is_empty(&self) -> bool {
        self.matrices.is_empty()
    }

    /// The tensors that are left for the buckets.
    pub fn rest(&self) -> Layout {
        let is_left = |(name, _): &&Named| !self.places.contains_key(name);
        self.layout.iter().map(|bucket| bucket.iter().filter(is_left).cloned().collect()).collect()
    }

    /// The one that this tensor is part of.
    pub fn matrix(&self, tensor: &str) -> Option<Matrix> {
        self.places.get(tensor).map(|(index, _)| self.matrices[*index].0.clone())
    }

    /// A plain copy of some `rows` of one of their tensors, with every digit that it has. They must be of one expert.
    pub fn rows(&self, tensor: &str, rows: Range<i64>, device: Device) -> Option<Tensor> {
        let &(index, first) = self.places.get(tensor)?;
        let ((matrix, [_, outputs, _]), first) = (&self.matrices[index], first + rows.start);
        let ops: &dyn Ops = if device == Device::Cpu { &Cpu } else { &Portable };
        Some(matrix.rows(ops, first / outputs, 0..*outputs, Kind::Float).narrow(
            0,
            first % outputs,
            rows.end - rows.start,
        ))
    }

    /// Has `write` fill all tensors in order, a stretch at a time. `rest` has those that are not among these.
    pub fn write(&self, rest: &Buckets, mut write: impl FnMut(Stretch) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let matrix_of = |(name, _): &Named| self.places.get(name).map(|(index, _)| &self.matrices[*index]);
        let is_alike =
            |a: &Named, b: &Named| matrix_of(a).map(std::ptr::from_ref) == matrix_of(b).map(std::ptr::from_ref);
        for (bucket, (tensors, plain)) in self.layout.iter().zip(rest.unpadded()).enumerate() {
            let (mut start, mut used) = (0, 0);
            for tensors in tensors.chunk_by(is_alike) {
                let len = numbers(tensors);
                if let Some((matrix, shape)) = matrix_of(&tensors[0]) {
                    let values = Tensor::empty(shape, rest.compute().options());
                    write(Stretch { bucket, start, tensors, flat: values.view(-1) })?;
                    matrix.set(&values);
                } else {
                    write(Stretch { bucket, start, tensors, flat: plain.narrow(0, used, len) })?;
                    used += len;
                }
                start += len;
            }
            rest.keep_own_slice(bucket);
        }
        let is_tied = !self.layout[self.layout.len() - 1].iter().any(|(name, _)| name == HEAD);
        if let Some((head, embedding)) = self.matrix(HEAD).filter(|_| is_tied).zip(rest.stacked(EMBEDDING, EMBEDDING)) {
            head.set(&embedding.unsqueeze(0));
        }
        Ok(())
    }
}
