//! Tells a column of pictures, sounds or videos from one that only has such a name, as a container's `image` does.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

const NAMES: &str = "image|img|picture|photo|screenshot|audio|video";
/// These may well hold text.
const LOOSE_NAMES: &str = "figure|diagram|speech";
const EXTENSIONS: &str = "png|jpe?g|gif|webp|bmp|tiff?|svg|avif|heic|wav|mp3|flac|ogg|opus|m4a|mp4|mov|avi|mkv|webm";

struct Signs {
    exact_name: Regex,
    near_name: Regex,
    /// A list with something in it, or an address.
    reference: Regex,
    /// A file's name, or its bytes in hex or base 64, or its samples.
    contents: Regex,
    /// How `datasets` and data URLs store them, under any name.
    stored_form: Regex,
}

static SIGNS: LazyLock<Signs> = LazyLock::new(|| {
    let pattern = |source: &str| Regex::new(&format!("(?i-u){source}")).expect("the pattern is valid");
    Signs {
        exact_name: pattern(&format!("^({NAMES})([_ ]?(url|uri|link))?s?$")),
        near_name: pattern(&format!("(^|[_ .-])({NAMES}|{LOOSE_NAMES})s?($|[_ .0-9-])|^file_name$")),
        reference: pattern(r#"^\[[\s\[]*(["{0-9])|^"https?://"#),
        contents: pattern(&format!(r#"\.({EXTENSIONS})\b|[a-z0-9+/]{{80}}|"(bytes|array)":\s*["\[]"#)),
        stored_form: pattern(&format!(
            r#"^[\[\s]*("data:(image|audio|video)/|\{{\s*"(bytes|array)":|\{{\s*"path":\s*(null|"(?u:[^"])*\.({EXTENSIONS})"))"#
        )),
    }
});

/// `json` is the value of the column or the field `name`.
pub(super) fn holds_media(name: &str, json: &str) -> bool {
    let Signs { exact_name, near_name, reference, contents, stored_form } = &*SIGNS;
    let name = name.trim();
    (exact_name.is_match(name) && reference.is_match(json))
        || ((near_name.is_match(name) || stored_form.is_match(json)) && contents.is_match(json))
}

/// For a field of a message.
pub(super) fn is_media(name: &str, value: &Value) -> bool {
    SIGNS.near_name.is_match(name) && holds_media(name, &value.to_string())
}
