//! The older versions in a checkpoint. Each learner that held a part of one has written that part as a file.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use stagger_model::Holder;

use crate::Trainable;

pub fn file(version: u64, rank: usize) -> String {
    if rank == 0 { format!("served-{version}.bin") } else { format!("served-{version}-{rank}.bin") }
}

/// What this rank holds of a version that so many `savers` wrote. Like the checkpoint's own weights, it may lack the
/// model's last tensor, which then stays as the model has it.
pub fn read(folder: &Path, version: u64, savers: usize, policy: &mut Trainable) -> Result<Vec<u8>> {
    let mut bytes = policy.publisher.publish(Default::default()).bytes().to_vec();
    let (weights, kind) = (&policy.decoder.weights.trained, policy.publisher.kind());
    for index in 0..savers {
        let name = file(version, index);
        let file = File::open(folder.join(&name)).context(name)?;
        let (stored, mut in_file, mut in_bytes) = (file.metadata()?.len() as usize, 0, 0);
        let theirs = weights.ranges_of(Holder { index, count: savers }, kind);
        for (own, theirs) in weights.ranges_of(weights.holder(), kind).into_iter().zip(theirs) {
            let start = own.start.max(theirs.start);
            let end = own.end.min(theirs.end).min(theirs.start + stored.saturating_sub(in_file));
            if start < end {
                let target = &mut bytes[in_bytes + start - own.start..][..end - start];
                file.read_exact_at(target, (in_file + start - theirs.start) as u64)?;
            }
            in_file += theirs.len();
            in_bytes += own.len();
        }
    }
    Ok(bytes)
}
