//! The JSON for a value of a typed table, which is the same from Parquet and from Arrow.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::formats::INFINITY;

/// NaN is a missing number.
pub(super) fn float(number: f64) -> String {
    match number {
        f64::INFINITY => INFINITY.into(),
        f64::NEG_INFINITY => format!("-{INFINITY}"),
        number => Value::from(number).to_string(),
    }
}

/// Widening alone would turn 0.1 into 0.10000000149.
pub(super) fn short_float(number: f32) -> String {
    float(number.to_string().parse().expect("a float reads back"))
}

/// A field whose type is JSON, on one line.
pub(super) fn parsed(json: &str) -> String {
    serde_json::from_str::<Value>(json).unwrap_or_else(|_| json.into()).to_string()
}

/// Some writers store text as plain bytes. Others, such as a picture's, become Base64.
pub(super) fn bytes(bytes: &[u8]) -> String {
    let text = str::from_utf8(bytes).map_or_else(|_| BASE64_STANDARD.encode(bytes), str::to_owned);
    Value::from(text).to_string()
}
