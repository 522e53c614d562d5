//! Keeps a small copy of each image that a logged sample was shown, for the report.

use std::path::Path;

use anyhow::Result;
use stagger_common::files::write_atomically;
use stagger_common::records::{IMAGES_FOLDER, SampleRecord};
use stagger_common::{Batch, Image, Placed, Trajectory, TrajectoryGroup};
use stagger_task::vision::pixels::thumbnail;

fn name_of(image: &Image) -> String {
    format!("{:016x}.jpg", image.key)
}

/// Those of a `sample`'s images, in order. One that a rewritten history repeats is listed once.
pub fn names(group: &TrajectoryGroup, sample: &Trajectory) -> Vec<String> {
    let of_ids =
        |ids: &[u32]| Placed::all(ids, &group.images).unwrap_or_default().into_iter().map(|own| name_of(&own.image));
    let mut names = Vec::from_iter(of_ids(&group.prompt));
    for part in sample.parts() {
        let new = Vec::from_iter(
            of_ids(&sample.tokens[part.clone()]).filter(|name| part.start == 0 || !names.contains(name)),
        );
        names.extend(new);
    }
    names
}

pub fn save(run: &Path, samples: &[SampleRecord], batch: &Batch) -> Result<()> {
    let folder = run.join(IMAGES_FOLDER);
    for image in batch.groups.iter().flat_map(|group| &group.images) {
        let name = name_of(image);
        if samples.iter().any(|sample| sample.images.contains(&name)) && !folder.join(&name).exists() {
            std::fs::create_dir_all(&folder)?;
            write_atomically(&folder.join(name), thumbnail(&image.file)?)?;
        }
    }
    Ok(())
}
