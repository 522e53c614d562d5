//! A model's vision tower, and what it has made of the latest images. The tower is frozen, so that never goes out of date.
//!
//! Nothing is loaded before the first image, and a run on text pays nothing.

mod tower;

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use hashlink::LinkedHashMap;
use stagger_common::Image;
use stagger_task::vision::Processing;
use tch::{Device, Tensor};
use tower::Tower;

use crate::{Architecture, Compute, ModelFiles, Source, upload};

/// Of the host's memory.
const MOST_KEPT_BYTES: usize = 1 << 30;

/// A clone has the same tower, and knows the same images.
#[derive(Clone)]
pub struct Sight(Arc<Mutex<State>>);

struct State {
    load: Box<dyn FnMut() -> Result<Tower> + Send>,
    tower: Option<Tower>,
    /// By each image's key, from the longest unused on.
    kept: LinkedHashMap<u64, Tensor>,
    kept_bytes: usize,
    runs: u64,
}

impl Sight {
    /// Nothing, for a model with no tower. `values` gives what [`Source::read_tower`] does, end to end.
    pub fn new(
        model: &Architecture,
        files: &ModelFiles,
        compute: Compute,
        mut values: impl FnMut() -> Result<Vec<u8>> + Send + 'static,
    ) -> Option<Self> {
        let (spec, processing) = (model.tower.clone()?, Processing::of(files).ok()?);
        let load = Box::new(move || Tower::new(&spec, processing.clone(), compute, &values()?));
        Some(Self(Arc::new(Mutex::new(State {
            load,
            tower: None,
            kept: LinkedHashMap::new(),
            kept_bytes: 0,
            runs: 0,
        }))))
    }

    pub fn of(source: &Source, compute: Compute) -> Option<Self> {
        let own = source.architecture.tower.as_ref().map(|_| source.clone())?;
        Self::new(&source.architecture, &source.files, compute, move || {
            let mut all = Vec::new();
            own.read_tower(&mut |bytes| {
                all.extend(bytes);
                true
            })?;
            Ok(all)
        })
    }

    /// How many images have gone through the tower.
    pub fn runs(&self) -> u64 {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).runs
    }

    /// What stands for the embeddings of an image's tokens, `[tokens, hidden]`.
    pub(crate) fn features(&self, image: &Image, device: Device) -> Result<Tensor> {
        let state = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = state.kept.to_back(&image.key) {
            return Ok(upload(known, device));
        }
        let tower = match &mut state.tower {
            Some(tower) => tower,
            absent => absent.insert((state.load)().context("cannot load the vision tower")?),
        };
        let features = tower.forward(image)?;
        let bytes = |own: &Tensor| own.numel() * own.kind().elt_size_in_bytes();
        state.runs += 1;
        state.kept_bytes += bytes(&features);
        state.kept.insert(image.key, features.to_device(Device::Cpu));
        while state.kept_bytes > MOST_KEPT_BYTES
            && let Some((_, oldest)) = state.kept.pop_front()
        {
            state.kept_bytes -= bytes(&oldest);
        }
        Ok(features)
    }
}
