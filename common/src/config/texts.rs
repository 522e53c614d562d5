//! The settings that are written as JSON: `stop`, `prompts.variables` and `episodes.verifiers`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde_json::{Map, Value, json};

/// One text, or a JSON list of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StopStrings(pub Vec<String>);

impl FromStr for StopStrings {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut all: Vec<String> = serde_json::from_str(text).unwrap_or_else(|_| vec![text.into()]);
        all.retain(|text| !text.is_empty());
        Ok(Self(all))
    }
}

impl fmt::Display for StopStrings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.0.is_empty() { Ok(()) } else { json!(self.0).fmt(f) }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JsonObject(pub Map<String, Value>);

impl FromStr for JsonObject {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let variables = serde_json::from_str(if text.is_empty() { "{}" } else { text }).ok();
        variables.map(Self).context(r#"it must be a JSON object, such as {"enable_thinking": false}"#)
    }
}

impl fmt::Display for JsonObject {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        json!(self.0).fmt(f)
    }
}
