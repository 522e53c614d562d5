//! What a model's processor does with an image: how many tokens it makes, and how those stand in a prompt.

use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use hashlink::LruCache;
use serde::Deserialize;
use serde_json::{Value, json};
use stagger_common::Image;
use xxhash_rust::xxh3::xxh3_64;

use super::{marker, pixels};
use crate::ModelFolder;
use crate::template::{BREAK, Rendered};

/// An agent sends all of its images again with each turn.
const REMEMBERED: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    Bilinear,
    Bicubic,
}

/// How pixels are resized, and then become the numbers that a tower takes: `(value - mean) / deviation`.
#[derive(Clone, Debug)]
pub struct Processing {
    pub filter: Filter,
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
}

enum Sizing {
    /// Every image becomes so many tokens on each side.
    Square(u32),
    /// An image keeps about its shape, and within these bounds its number of pixels. A token takes a square of this `side`.
    Free { side: f64, fewest: f64, most: f64 },
}

pub struct Vision {
    sizing: Sizing,
    /// What transformers has for each of an image's tokens.
    pub(crate) token: u32,
    /// The token that the chat template writes for an image, and what the processor puts around the image's own.
    placeholder: String,
    before: String,
    after: String,
    /// The rows and columns of the last files that were found to be whole, by their keys.
    checked: Mutex<LruCache<u64, (u32, u32)>>,
}

/// The settings of the image processor, from where transformers 5 or 4 keeps them.
fn settings(files: &impl ModelFolder) -> Result<Value> {
    let newer = files.json("processor_config.json")?["image_processor"].take();
    let settings = if newer.is_null() { files.json("preprocessor_config.json")? } else { newer };
    ensure!(settings.is_object(), "it has no preprocessor_config.json; save its processor beside it");
    for (key, needed) in [("do_resize", true), ("do_pan_and_scan", false)] {
        ensure!(settings[key] != !needed, "its processor has `{key}` {}, which is not supported", !needed);
    }
    Ok(settings)
}

impl Processing {
    pub fn of(files: &impl ModelFolder) -> Result<Self> {
        let (own, is_gemma) = (settings(files)?, files.json("config.json")?["model_type"] == "gemma3");
        let filter = match own["resample"].as_u64().unwrap_or(if is_gemma { 2 } else { 3 }) {
            2 => Filter::Bilinear,
            3 => Filter::Bicubic,
            other => bail!("its processor's `resample` is {other}, and only bilinear and bicubic are supported"),
        };
        let scale =
            if own["do_rescale"] == false { 1.0 } else { own["rescale_factor"].as_f64().map_or(255.0, f64::recip) };
        let channels = |key: &str, unchanged: f32| -> Result<[f32; 3]> {
            let given = <[f32; 3]>::deserialize(&own[key]).with_context(|| format!("its processor's `{key}`"));
            Ok(if own["do_normalize"] == false { [unchanged; 3] } else { given? }.map(|value| value * scale as f32))
        };
        Ok(Self { filter, mean: channels("image_mean", 0.0)?, deviation: channels("image_std", 1.0)? })
    }
}

impl Vision {
    /// The error says why this model cannot be shown images.
    pub(crate) fn of(files: &impl ModelFolder, tokenizer: &tokenizers::Tokenizer) -> Result<Self> {
        let config = files.json("config.json")?;
        let is_gemma = config["model_type"] == "gemma3";
        ensure!(
            is_gemma || ["qwen3_5", "qwen3_5_moe"].iter().any(|name| config["model_type"] == *name),
            "only Qwen3.5 and Gemma 3 are, where they have their vision towers"
        );
        Processing::of(files)?;
        let id = |key: &str, usual: u32| config[key].as_u64().map_or(usual, |id| id as u32);
        let text = |id: u32| tokenizer.id_to_token(id).with_context(|| format!("its tokenizer lacks the token {id}"));
        let checked = Mutex::new(LruCache::new(REMEMBERED));
        if is_gemma {
            let (opening, closing) = (text(id("boi_token_index", 255_999))?, text(id("eoi_token_index", 256_000))?);
            let (before, after) = (format!("\n\n{opening}"), format!("{closing}\n\n"));
            let (sizing, token) =
                (Sizing::Square(id("mm_tokens_per_image", 256).isqrt()), id("image_token_index", 262_144));
            return Ok(Self { sizing, token, placeholder: opening, before, after, checked });
        }
        let own = settings(files)?;
        let bound =
            |key: &str, edge: &str, usual: f64| own[key].as_f64().or(own["size"][edge].as_f64()).unwrap_or(usual);
        let sizing = Sizing::Free {
            side: own["patch_size"].as_f64().unwrap_or(14.0) * own["merge_size"].as_f64().unwrap_or(2.0),
            fewest: bound("min_pixels", "shortest_edge", 3136.0),
            most: bound("max_pixels", "longest_edge", 1_003_520.0),
        };
        let token = id("image_token_id", 248_056);
        Ok(Self { sizing, token, placeholder: text(token)?, before: String::new(), after: String::new(), checked })
    }

    /// The file of a model's, and the changes to it, by which its processor keeps at most so many `pixels` of an image.
    /// Nothing, unless that processor has such a bound.
    pub fn with_most_pixels(files: &impl ModelFolder, pixels: usize) -> Option<(&'static str, Value)> {
        let mut own = settings(files).ok()?;
        let fewest = own["min_pixels"].as_u64().or(own["size"]["shortest_edge"].as_u64())?.min(pixels as u64);
        own["size"] = json!({"shortest_edge": fewest, "longest_edge": pixels});
        (own["min_pixels"], own["max_pixels"]) = (Value::Null, Value::Null);
        let is_newer = files.json("processor_config.json").ok()?["image_processor"].is_object();
        Some(if is_newer {
            ("processor_config.json", json!({"image_processor": own}))
        } else {
            ("preprocessor_config.json", own)
        })
    }

    /// The whole `file` is decoded here, so that a broken one is found where it comes in.
    pub fn open(&self, file: Bytes) -> Result<Image> {
        let (key, checked) = (xxh3_64(&file), || self.checked.lock().expect("nothing panics under this lock"));
        let known = checked().get(&key).copied();
        let (rows, columns) = known.map_or_else(|| self.grid(pixels::decode(&file)?.dimensions()), Ok)?;
        checked().insert(key, (rows, columns));
        Ok(Image { key, rows, columns, file })
    }

    /// The rows and the columns of tokens.
    fn grid(&self, (width, height): (u32, u32)) -> Result<(u32, u32)> {
        let (side, fewest, most) = match self.sizing {
            Sizing::Square(tokens) => return Ok((tokens, tokens)),
            Sizing::Free { side, fewest, most } => (side, fewest, most),
        };
        let is_too_thin = f64::from(width.max(height)) > 200.0 * f64::from(width.min(height));
        ensure!(!is_too_thin, "the image has {width} by {height} pixels, and no side may be over 200 times the other");
        let (sides, pixels) = ([height, width].map(f64::from), f64::from(height) * f64::from(width));
        let nearest = sides.map(|length| (length / side).round_ties_even());
        let [rows, columns] = match nearest[0] * nearest[1] * side * side {
            kept if kept > most => sides.map(|length| (length / (pixels / most).sqrt() / side).floor().max(1.0)),
            kept if kept < fewest.max(1.0) => {
                sides.map(|length| (length * (fewest / pixels).sqrt() / side).ceil().max(1.0))
            }
            _ => nearest,
        };
        Ok((rows as u32, columns as u32))
    }

    /// Has `render` write `messages` that may hold markers. The template gets each image as a part of its message, as under
    /// transformers, and the markers then take the places of what it wrote for those.
    pub(crate) fn render(
        &self,
        mut messages: Vec<Value>,
        render: impl FnOnce(Vec<Value>) -> Result<Rendered>,
    ) -> Result<Rendered> {
        let contents = messages.iter().filter_map(|message| message["content"].as_str());
        let markers = Vec::from_iter(contents.flat_map(marker::all_in).map(|own| own.text.to_owned()));
        if markers.is_empty() {
            return render(messages);
        }
        messages.iter_mut().for_each(|message| self.divide(message));
        let Rendered { text, mut marked } = render(messages)?;
        let places = Vec::from_iter(text.match_indices(&self.placeholder).map(|(start, _)| start));
        ensure!(
            places.len() == markers.len(),
            "the model's chat template writes {} of the {} images in these messages",
            places.len(),
            markers.len()
        );
        let mut text = text;
        for (start, marker) in places.into_iter().zip(markers).rev() {
            let whole = format!("{}{marker}{}", self.before, self.after);
            text.replace_range(start..start + self.placeholder.len(), &whole);
            for bound in marked.iter_mut().flat_map(|own| [&mut own.start, &mut own.end]).filter(|own| **own > start) {
                *bound = *bound + whole.len() - self.placeholder.len();
            }
        }
        Ok(Rendered { text, marked })
    }

    /// Makes parts of a content with markers. Text that spells the placeholder stays text.
    fn divide(&self, message: &mut Value) {
        let Some(content) = message["content"].as_str() else { return };
        let (first, rest) = self.placeholder.split_at(self.placeholder.ceil_char_boundary(1));
        let content = content.replace(&self.placeholder, &format!("{first}{BREAK}{rest}"));
        let parts =
            marker::around(&content).flat_map(|text| [json!({"type": "image"}), json!({"type": "text", "text": text})]);
        let parts = Vec::from_iter(parts.skip(1).filter(|part| part["text"] != ""));
        message["content"] =
            if marker::all_in(&content).next().is_some() { parts.into() } else { content.clone().into() };
    }
}
