//! Finds the images in messages, in each form that data sets, clients and tools give them, and leaves markers.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};
use stagger_common::{Image, image};

use super::marker;
use super::pixels::MAX_FILE_BYTES;
use crate::Tokenizer;

/// The types of a part that is an image.
const TYPES: [&str; 3] = ["image", "image_url", "input_image"];
/// The fields of a part, or of an object within one, that may hold the image or say where it is. The first wins.
const FIELDS: [&str; 6] = ["bytes", "image", "image_url", "url", "base64", "path"];

/// A row must fit in one message to a rollout server.
const MAX_BYTES_TOGETHER: usize = 96 << 20;

/// The files that a table's rows have named so far, so that each is read and kept once.
#[derive(Default)]
pub(crate) struct Files(Mutex<HashMap<PathBuf, Image>>);

/// Collects the images of one row, request or reply.
pub struct Gallery<'a> {
    tokenizer: &'a Tokenizer,
    /// Only a row may name a file, which is looked for in its table's folder first.
    files: Option<(&'a Path, &'a Files)>,
    images: Vec<Image>,
}

impl<'a> Gallery<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, files: None, images: Vec::new() }
    }

    pub(crate) fn with_files(self, folder: &'a Path, files: &'a Files) -> Self {
        Self { files: Some((folder, files)), ..self }
    }

    pub fn into_images(self) -> Result<Vec<Image>> {
        let bytes: usize = self.images.iter().map(|image| image.file.len()).sum();
        ensure!(
            bytes <= MAX_BYTES_TOGETHER,
            "the images have {bytes} bytes together, and the limit is {MAX_BYTES_TOGETHER}"
        );
        image::check_told_apart(&self.images)?;
        Ok(self.images)
    }

    /// Returns the marker of the image that a `value` holds or names.
    pub fn add(&mut self, value: &Value) -> Result<String> {
        let image = self.open(value)?;
        let marker = marker::of(&image);
        image::join(&mut self.images, [image]);
        Ok(marker)
    }

    /// Turns each part of a `message` that is an image into text with its marker. One that holds no image of its own gets
    /// what `next` gives.
    pub fn take_from(&mut self, message: &mut Value, mut next: impl FnMut() -> Result<String>) -> Result<()> {
        let is_model_s = message["role"] == "assistant";
        let parts = message.get_mut("content").and_then(Value::as_array_mut).into_iter().flatten();
        for part in parts.filter(|part| is_image(part)) {
            ensure!(!is_model_s, "a turn of the assistant's holds an image, and the model writes only text");
            let marker = if inner(part).is_some() { self.add(part)? } else { next()? };
            *part = json!({"type": "text", "text": marker});
        }
        Ok(())
    }

    fn open(&self, value: &Value) -> Result<Image> {
        let vision = self.tokenizer.vision()?;
        let text = match value {
            Value::String(text) => text.trim(),
            Value::Object(_) => return self.open(inner(value).context("an image has neither `bytes` nor a `path`")?),
            _ => return vision.open(Vec::<u8>::deserialize(value).context("an image must be bytes or a path")?.into()),
        };
        let decoded = |base64: &str| BASE64_STANDARD.decode(base64.split_ascii_whitespace().collect::<String>());
        if let Some(url) = text.strip_prefix("data:") {
            let (_, base64) = url.split_once(";base64,").context("an image's data URL must be in Base64")?;
            return vision.open(decoded(base64).context("an image's data URL is broken")?.into());
        }
        let path = text.strip_prefix("file://").unwrap_or(text);
        ensure!(!path.contains("://"), "an image is a URL, and none is ever fetched; give its bytes, or a data URL");
        // A long name with no dot or dash is a file's bytes, even if those turn out to be no image.
        match (decoded(text), self.files) {
            (Ok(file), _) if file.len() > 255 || ::image::guess_format(&file).is_ok() => vision.open(file.into()),
            (_, Some((folder, files))) => match self.find(path) {
                Some(found) => self.read(found, files),
                None => bail!("there is no image {}", folder.join(path).display()),
            },
            (_, None) => bail!("an image must be a data URL, such as `data:image/png;base64,...`"),
        }
    }

    /// The file of this name, if there is one.
    pub(crate) fn find(&self, name: &str) -> Option<PathBuf> {
        [self.files?.0.join(name), name.into()].into_iter().find(|path| path.is_file())
    }

    fn read(&self, path: PathBuf, Files(files): &Files) -> Result<Image> {
        let files = || files.lock().expect("nothing panics under this lock");
        if let Some(image) = files().get(&path) {
            return Ok(image.clone());
        }
        let open = || {
            let mut file = Vec::new();
            File::open(&path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut file)?;
            file.shrink_to_fit();
            self.tokenizer.vision()?.open(file.into())
        };
        let image = open().with_context(|| path.display().to_string())?;
        Ok(files().entry(path).or_insert(image).clone())
    }
}

/// Qwen's own examples leave the type out.
pub fn is_image(part: &Value) -> bool {
    TYPES.iter().any(|kind| part["type"] == *kind || (part["type"].is_null() && !part[kind].is_null()))
}

/// A table gives each part the fields of all the others, as nulls.
fn inner(value: &Value) -> Option<&Value> {
    let is_given = |own: &&Value| !own.is_null() && *own != "" && (!own.is_object() || inner(own).is_some());
    FIELDS.iter().map(|field| &value[field]).find(is_given)
}
