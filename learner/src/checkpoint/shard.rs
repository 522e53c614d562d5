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

use crate::{AdamW, Trainable};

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
    let buckets = models.iter().flat_map(|model| {
        let AdamW { weights, moments, .. } = &model.optimizer;
        (0..).zip(weights.iter().zip(moments)).map(|(bucket, state)| (&model.decoder.weights.trained, bucket, state))
    });
    for ((trained, bucket, (weights, Moments { first, second })), &saved) in buckets.zip(saved) {
        for tensor in [weights, first, second] {
            files.read(tensor, rank, saved, trained.whole_tensors_within(bucket, savers * saved))?;
            files.offset += 4 * saved;
        }
    }
    Ok(())
}

/// As [`read`], for the policy's whole master weights alone.
pub fn read_weights(folder: &Path, savers: usize, saved: &[usize], buckets: &Buckets) -> Result<()> {
    let mut files = Files::open(folder, savers, saved, buckets.kept().len())?;
    for (bucket, (tensor, &saved)) in buckets.kept().iter().zip(saved).enumerate() {
        files.read(tensor, 0, saved, buckets.whole_tensors_within(bucket, savers * saved))?;
        files.offset += 3 * 4 * saved;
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

    /// Fills the slice of this `rank`, where each file holds `saved` numbers of the bucket. Only the first `held` of the
    /// whole bucket are read. The rest is padding, or a tensor that the checkpoint lacks, which stays as the model has it.
    fn read(&self, tensor: &Tensor, rank: usize, saved: usize, held: usize) -> Result<()> {
        let own = rank * tensor.numel()..held.min((rank + 1) * tensor.numel());
        if own.is_empty() {
            return Ok(());
        }
        let mut bytes = vec![0; 4 * own.len()];
        for (saver, file) in self.files.iter().enumerate() {
            let start = own.start.max(saver * saved);
            let end = own.end.min((saver + 1) * saved);
            if start < end {
                let place = self.offset + 4 * (start - saver * saved);
                file.read_exact_at(&mut bytes[4 * (start - own.start)..4 * (end - own.start)], place as u64)?;
            }
        }
        let exact = Tensor::empty([own.len() as i64], (Kind::Float, Device::Cpu));
        copy_in(&exact, &bytes);
        tensor.narrow(0, 0, own.len() as i64).copy_(&exact);
        pulse::beat();
        Ok(())
    }
}
