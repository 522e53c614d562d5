//! One rank's optimizer state as a file of little-endian fp32: for each bucket of the policy and then of any
//! critic, its slice of the master weights, of the first moments and of the second moments.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, ensure};
use stagger_common::pulse;
use stagger_model::{Buckets, Moments, copy_in, copy_out};
use tch::{Device, Kind, Tensor};
use xxhash_rust::xxh3::Xxh3;

use crate::Trainable;

pub fn file(rank: usize) -> String {
    format!("optimizer-{rank}.bin")
}

pub fn tensors(models: &[&mut Trainable]) -> Vec<Tensor> {
    let all = models.iter().flat_map(|model| model.optimizer.weights.iter().zip(&model.optimizer.moments));
    all.flat_map(|(weights, Moments { first, second })| [weights, first, second]).map(Tensor::shallow_clone).collect()
}

/// libtorch copies so few numbers on the calling thread alone. A second team of threads would spin against training's.
fn piece(tensor: &Tensor) -> i64 {
    if tensor.device() == Device::Cpu { 1 << 14 } else { 1 << 25 }
}

/// Returns the file's checksum.
pub fn write(path: &Path, tensors: Vec<Tensor>) -> Result<u64> {
    let mut out = File::create(path)?;
    let mut bytes = Vec::new();
    let mut hash = Xxh3::new();
    for part in tensors.iter().flat_map(|tensor| tensor.split(piece(tensor), 0)) {
        bytes.resize(4 * part.numel(), 0);
        copy_out(&part.to_kind(Kind::Float), &mut bytes);
        out.write_all(&bytes)?;
        hash.update(&bytes);
        pulse::beat();
    }
    out.sync_all()?;
    Ok(hash.digest())
}

/// Fills this rank's slices from the files of `savers` ranks, whose own slices had the lengths `saved`. A branch may have a
/// critic that its parent lacked, or lack its parent's.
pub fn read(folder: &Path, savers: usize, saved: &[usize], models: &[&mut Trainable], rank: usize) -> Result<()> {
    let mut files = Files::open(folder, savers, saved, models[0].optimizer.weights.len())?;
    for (tensor, saved) in tensors(models).iter().zip(saved.iter().flat_map(|len| [4 * len; 3])) {
        files.read(tensor, rank, saved)?;
        files.offset += saved;
    }
    Ok(())
}

/// As [`read`], for the policy's whole master weights alone.
pub fn read_weights(folder: &Path, savers: usize, saved: &[usize], buckets: &Buckets) -> Result<()> {
    let mut files = Files::open(folder, savers, saved, buckets.kept().len())?;
    for (bucket, len) in buckets.kept().iter().zip(saved) {
        files.read(bucket, 0, 4 * len)?;
        files.offset += 3 * 4 * len;
    }
    Ok(())
}

/// Those of all the ranks that saved, and the place in each of the next slice.
struct Files {
    files: Vec<File>,
    offset: usize,
}

impl Files {
    fn open(folder: &Path, savers: usize, saved: &[usize], buckets: usize) -> Result<Self> {
        ensure!(saved.len() >= buckets, "it was saved from another model");
        let files = (0..savers).map(|saver| File::open(folder.join(file(saver)))).collect::<Result<_, _>>()?;
        Ok(Self { files, offset: 0 })
    }

    /// Fills the slice of this `rank`, where each file holds `saved` bytes of the bucket.
    fn read(&self, tensor: &Tensor, rank: usize, saved: usize) -> Result<()> {
        // Byte ranges within the whole bucket. What no file covers is padding.
        let mut bytes = vec![0; 4 * tensor.numel()];
        let own = rank * bytes.len()..(rank + 1) * bytes.len();
        for (saver, file) in self.files.iter().enumerate() {
            let start = own.start.max(saver * saved);
            let end = own.end.min((saver + 1) * saved);
            if start < end {
                let place = self.offset + start - saver * saved;
                file.read_exact_at(&mut bytes[start - own.start..end - own.start], place as u64)?;
            }
        }
        let exact = Tensor::empty(tensor.size(), (Kind::Float, Device::Cpu));
        copy_in(&exact, &bytes);
        tensor.shallow_clone().copy_(&exact);
        pulse::beat();
        Ok(())
    }
}
