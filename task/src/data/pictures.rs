//! Puts a row's images into its messages, as markers, wherever TRL or verl would show them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::layout::{PROMPTS, message};
use super::media::holds_media;
use super::messages::from_text;
use crate::vision::marker::TAG;
use crate::vision::parts::{Gallery, is_image};

const COLUMNS: [&str; 2] = ["images", "image"];
/// Beside one of those, these only say where its image came from. Alone, they name it.
const ORIGINS: [&str; 2] = ["image_path", "file_name"];
/// These may hold whole conversations too.
const ANSWERS: [&str; 5] = ["chosen", "rejected", "ranking", "completion", "response"];

/// The row without its column of images, if it has any image. `prompt_column` is the one that the settings name.
pub(super) fn with_markers(row: &str, prompt_column: &str, gallery: &mut Gallery) -> Result<Option<String>> {
    // A broken row is left for its reader to name.
    let Ok(mut columns) = serde_json::from_str::<BTreeMap<String, Box<RawValue>>>(row) else { return Ok(None) };
    let is_among = |name: &str, names: &[&str]| names.iter().any(|own| own.eq_ignore_ascii_case(name.trim()));
    // A file's name need not tell that it is an image.
    let is_file =
        |json: &RawValue| serde_json::from_str::<String>(json.get()).is_ok_and(|name| gallery.find(&name).is_some());
    let mut take = |is_meant: &dyn Fn(&str, &RawValue) -> bool| {
        Vec::from_iter(columns.extract_if(.., |name, json| is_meant(name, json)))
    };
    let own = take(&|name, json| is_among(name, &COLUMNS) && (holds_media(name, json.get()) || is_file(json)));
    let origins = take(&|name, json| is_among(name, &ORIGINS) && holds_media(name, json.get()));
    let mut markers = Vec::new();
    for (name, json) in if own.is_empty() { origins } else { own } {
        let images = match from_text(&serde_json::from_str(json.get())?) {
            Value::Array(several) if !several.first().is_some_and(Value::is_number) => several,
            one => vec![one],
        };
        let own = images.iter().filter(|image| !image.is_null()).map(|image| gallery.add(image));
        let own = own.collect::<Result<Vec<_>>>().with_context(|| format!("`{name}`"))?;
        ensure!(
            markers.is_empty() || markers == own,
            "`{name}` and another column hold different images; keep one of the two"
        );
        markers = own;
    }

    let prompts = if prompt_column.is_empty() { &PROMPTS[..] } else { &[prompt_column] };
    let mut is_changed = false;
    for (name, json) in columns.iter_mut().filter(|(name, _)| is_among(name, prompts) || is_among(name, &ANSWERS)) {
        let stored: Value = serde_json::from_str(json.get()).unwrap_or_default();
        let given = Some(from_text(&stored)).filter(|own| own[0]["role"].is_string()).unwrap_or(stored);
        let mut marked = match &given {
            Value::String(text) if is_among(name, prompts) && !markers.is_empty() => json!([message("user", text)]),
            other => other.clone(),
        };
        let lists = match marked.as_array_mut() {
            Some(ranking) if ranking.first().is_some_and(Value::is_array) => ranking.iter_mut().collect(),
            _ => vec![&mut marked],
        };
        for messages in lists.into_iter().filter_map(Value::as_array_mut) {
            // An answer that only goes on from the prompt holds none of the column's images.
            let asks =
                messages.first().is_some_and(|first| first["role"].as_str().is_some_and(|role| role != "assistant"));
            let own = if asks || is_among(name, prompts) { &markers[..] } else { &[] };
            place(messages, own, gallery).with_context(|| format!("`{name}`"))?;
        }
        if marked != given {
            (*json, is_changed) = (to_raw_value(&marked)?, true);
        }
    }
    Ok(is_changed.then(|| serde_json::to_string(&columns)).transpose()?)
}

/// Each part with no image of its own takes the next of the `markers` or, if there are no such parts, each `<image>` does.
/// With neither, they all go before the user's first words.
fn place(messages: &mut [Value], markers: &[String], gallery: &mut Gallery) -> Result<()> {
    let has_parts = messages.iter().filter_map(|message| message["content"].as_array()).flatten().any(is_image);
    let mut places = 0;
    let mut next = || {
        places += 1;
        markers.get(places - 1).cloned().unwrap_or_default()
    };
    for message in messages.iter_mut() {
        gallery.take_from(message, || Ok(next()))?;
        if !has_parts && !markers.is_empty() && message["role"] != "assistant" {
            for text in texts_of(message) {
                let mut pieces = text.split(TAG);
                let first = pieces.next().unwrap_or_default().to_owned();
                *text = pieces.fold(first, |whole, piece| whole + &next() + piece);
            }
        }
    }
    if places == 0 && !markers.is_empty() {
        let text = messages.iter().filter_map(|message| message["content"].as_array()).flatten();
        // Some sets have each image both in the column and in its part.
        let shown = Vec::from_iter(text.filter_map(|part| part["text"].as_str().map(str::to_owned)));
        let unshown = String::from_iter(markers.iter().filter(|own| !shown.contains(own)).map(String::as_str));
        let user = messages.iter_mut().find(|message| message["role"] == "user");
        let first = user.and_then(|message| texts_of(message).into_iter().next());
        first.context("the row has images, and no message of the user's to show them in")?.insert_str(0, &unshown);
        return Ok(());
    }
    ensure!(places == markers.len(), "it has places for {places} images, and the row has {}", markers.len());
    Ok(())
}

fn texts_of(message: &mut Value) -> Vec<&mut String> {
    let values = match message.get_mut("content") {
        Some(Value::Array(parts)) => parts.iter_mut().filter_map(|part| part.get_mut("text")).collect(),
        content => Vec::from_iter(content),
    };
    values.into_iter().filter_map(|value| if let Value::String(text) = value { Some(text) } else { None }).collect()
}
