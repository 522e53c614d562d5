//! Images among token ids.
//!
//! All of an image's tokens have one id, which follows from its file and lies beyond any vocabulary. So whatever compares,
//! cuts or joins ids tells images apart without knowing of them. The images travel beside the ids, in no order.

use std::ops::Range;

pub use stagger_proto::wire::Image;

use crate::messages::{Invalid, require};

const FIRST_ID: u32 = 1 << 31;

pub fn is_image(id: u32) -> bool {
    id >= FIRST_ID
}

/// For the image with this key.
pub fn id_of(key: u64) -> u32 {
    FIRST_ID | key as u32
}

/// An image where it stands in a sequence.
#[derive(Clone, Debug, PartialEq)]
pub struct Placed {
    pub start: usize,
    pub image: Image,
}

impl Placed {
    /// Each that these `ids` hold, in order. It must be among the `images`, and be there whole.
    pub fn all(ids: &[u32], images: &[Image]) -> Result<Vec<Self>, Invalid> {
        let (mut all, mut start) = (Vec::new(), 0);
        while let Some(skipped) = ids[start..].iter().position(|id| is_image(*id)) {
            start += skipped;
            let (id, count) = (ids[start], ids[start..].iter().take_while(|id| **id == ids[start]).count());
            let is_meant = |own: &&Image| id_of(own.key) == id && own.rows as usize * own.columns as usize == count;
            let image = images.iter().find(is_meant).cloned();
            all.push(Self {
                start,
                image: image.ok_or_else(|| Invalid(format!("the id {id} is no token, and no image")))?,
            });
            start += count;
        }
        Ok(all)
    }

    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.image.rows as usize * self.image.columns as usize
    }
}

/// Adds those of `more` that are not among the `images` yet.
pub fn join(images: &mut Vec<Image>, more: impl IntoIterator<Item = Image>) {
    for image in more {
        if images.iter().all(|known| known.key != image.key) {
            images.push(image);
        }
    }
}

/// One pair of images in two billion has the same id, and cannot be in one prompt or group.
pub fn check_told_apart(images: &[Image]) -> Result<(), Invalid> {
    let mut keys = Vec::from_iter(images.iter().map(|own| (id_of(own.key), own.key)));
    keys.sort_unstable();
    let are_confused = keys.windows(2).any(|pair| pair[0].0 == pair[1].0 && pair[0].1 != pair[1].1);
    require!(!are_confused, "two images have the same short hash; save one of them again, at another quality");
    Ok(())
}
