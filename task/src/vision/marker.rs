//! An image within a text. Messages then stay text, and all that reads, joins or compares them needs to know no more.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;
use stagger_common::{Image, image};

/// What people and rewards see in an image's place, and how verl's data marks one.
pub const TAG: &str = "<image>";
/// Stands on both sides of a marker. Unicode keeps it out of all text.
pub(crate) const EDGE: char = '\u{fdd2}';

static MARKER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!("{EDGE}([0-9a-f]{{16}})x([0-9]{{1,9}}){EDGE}")).expect("the pattern is valid")
});

pub fn of(image: &Image) -> String {
    format!("{EDGE}{:016x}x{}{EDGE}", image.key, image.rows * image.columns)
}

pub(crate) struct Marker<'a> {
    pub text: &'a str,
    /// Where that starts in the whole.
    pub start: usize,
    /// The id of its tokens, and how many there are.
    pub id: u32,
    pub tokens: usize,
}

pub(crate) fn all_in(text: &str) -> impl Iterator<Item = Marker<'_>> {
    MARKER.captures_iter(text).filter_map(|found| {
        let (whole, key) = (found.get(0)?, u64::from_str_radix(&found[1], 16).ok()?);
        Some(Marker {
            text: whole.as_str(),
            start: whole.start(),
            id: image::id_of(key),
            tokens: found[2].parse().ok()?,
        })
    })
}

/// The texts before, between and after the markers.
pub(crate) fn around(text: &str) -> impl Iterator<Item = &str> {
    MARKER.split(text)
}

pub fn as_tags(text: &str) -> Cow<'_, str> {
    MARKER.replace_all(text, TAG)
}
