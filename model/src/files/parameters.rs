//! Reads a stored model's parameters one at a time, each as the decoder holds it.

use anyhow::{Context, Result, bail};
use stagger_common::pulse;
use stagger_task::vision::Processing;
use tch::{Kind, Tensor};

use super::encoded::Encoded;
use super::names::own_name;
use super::peft::change::Change;
use super::stored::{StoredTensor, bytes_of, round_without_bias};
use crate::Source;
use crate::architecture::spec::{Named, Orientation};

/// A parameter that has yet to be read.
pub(super) struct Found<'a> {
    name: String,
    start: Start<'a>,
    changes: Vec<Change<'a>>,
    orientation: Orientation,
}

enum Start<'a> {
    Plain(StoredTensor<'a>),
    Encoded(Encoded<'a>),
}

impl Found<'_> {
    /// With `needs_care`, it is ready to be narrowed to bf16.
    fn read(&self, needs_care: bool) -> Tensor {
        pulse::beat();
        let start = match &self.start {
            Start::Plain(stored) => stored.read(),
            Start::Encoded(encoded) => encoded.read(),
        };
        let parameter =
            self.orientation.to_own(self.changes.iter().fold(start, |parameter, change| change.apply(parameter)));
        if needs_care && parameter.kind() == Kind::Float {
            round_without_bias(&self.name, &parameter)
        } else {
            parameter
        }
    }

    /// If the file has just these.
    fn bytes_as(&self, kind: Kind) -> Option<&[u8]> {
        let Start::Plain(stored) = &self.start else { return None };
        stored.bytes_as(kind).filter(|_| self.changes.is_empty() && self.orientation == Orientation::default())
    }
}

impl Source {
    /// Each stored parameter with its name, in the order of the architecture's buckets, read as it is taken. It is for a
    /// model that computes in `working`, and keeps any further digits that it has.
    pub fn parameters(&self, working: Kind) -> Result<impl Iterator<Item = (String, Tensor)>> {
        let needs_care = self.needs_care(working);
        Ok(self.found()?.into_iter().map(move |found| {
            let parameter = found.read(needs_care);
            self.release_pages();
            (found.name, parameter)
        }))
    }

    /// Gives `take` the bytes of each of those in turn, as `kind`, for as long as it says yes. Most are not copied.
    pub fn read_bytes(&self, kind: Kind, take: &mut dyn FnMut(&[u8]) -> bool) -> Result<()> {
        self.read_each(self.found()?, kind, take)
    }

    /// As [`Self::read_bytes`], for the vision tower, in fp32.
    pub fn read_tower(&self, take: &mut dyn FnMut(&[u8]) -> bool) -> Result<()> {
        self.read_each(self.found_of_tower()?, Kind::Float, take)
    }

    /// Says why, unless it has a vision tower that can be run.
    pub fn check_tower(&self) -> Result<()> {
        self.found_of_tower().and(Processing::of(&self.files)).map(drop)
    }

    fn found_of_tower(&self) -> Result<Vec<Found<'_>>> {
        let tower = self.architecture.tower.as_ref().context("it has no vision tower of a kind that is supported")?;
        self.find(tower.tensors().into_iter().map(|(name, shape)| (own_name(&name), shape)).collect())
    }

    fn read_each(&self, all: Vec<Found>, kind: Kind, take: &mut dyn FnMut(&[u8]) -> bool) -> Result<()> {
        let needs_care = self.needs_care(kind);
        for found in all {
            let is_wanted = match found.bytes_as(kind) {
                Some(bytes) => take(bytes),
                None => take(&bytes_of(&found.read(needs_care).to_kind(kind))),
            };
            self.release_pages();
            if !is_wanted {
                break;
            }
        }
        Ok(())
    }

    fn needs_care(&self, working: Kind) -> bool {
        working == Kind::BFloat16 && self.has_fine_changes()
    }

    pub(super) fn found(&self) -> Result<Vec<Found<'_>>> {
        let mut wanted = self.stored_shapes();
        wanted.pop_if(|_| self.lacks_head);
        self.find(wanted)
    }

    fn find(&self, wanted: Vec<Named>) -> Result<Vec<Found<'_>>> {
        let stored = self.by_own_name()?;
        let mut changes = self.changes()?;
        let find = |(name, shape): Named| {
            let changes = changes.remove(&name).unwrap_or_default();
            // The base may lack a tensor that an adapter replaces, or have it in another size.
            let start = if let Some(Change::Replace(whole)) = changes.first() {
                Start::Plain(whole.clone())
            } else if let Some(encoded) = Encoded::find(&stored, &name, &shape, self.fp8_block)? {
                Start::Encoded(encoded)
            } else if let Some(tensor) = stored.get(&name) {
                Start::Plain(StoredTensor::new(&name, tensor, &shape)?)
            } else {
                bail!("the weights lack {name}, which config.json calls for")
            };
            Ok(Found { orientation: self.architecture.orientation(&name), name, start, changes })
        };
        wanted.into_iter().map(find).collect()
    }

    /// Each parameter, with the shape that a checkpoint gives it.
    pub(super) fn stored_shapes(&self) -> Vec<Named> {
        let stored = |(name, shape): Named| (name.clone(), self.architecture.orientation(&name).stored_shape(&shape));
        self.architecture.buckets().into_iter().flatten().map(stored).collect()
    }
}
