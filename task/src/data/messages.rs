//! Messages and tools, from each form in which people store them to the one that templates take.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::media::is_media;
use crate::chat::spaced;
use crate::template::REASONING_FIELDS;

const ONLY_TEXT: &str = "which is not text, and the model is shown only text here";

/// Its content is then text, or null beside calls or reasoning. Its `tool_calls`, if any, are a list of named calls.
pub fn checked_message(mut message: Value) -> Result<Value> {
    let role = message["role"].as_str().context("it needs a `role` and a `content`, both text")?;
    if role == "function" {
        message["role"] = "tool".into();
    }
    let fields = message.as_object_mut().expect("it has a role");
    if let Some((name, _)) = fields.iter().find(|(name, value)| *name != "content" && is_media(name, value)) {
        bail!("its `{name}` holds a picture, a sound or a video, {ONLY_TEXT}");
    }
    let mut calls = listed(fields.get("tool_calls")).context("its `tool_calls` must be a list of calls")?;
    let older =
        listed(fields.shift_remove("function_call").as_ref()).context("its `function_call` must be an object")?;
    if calls.is_empty() {
        calls.extend(older.into_iter().map(as_function));
    }
    if calls.is_empty() {
        fields.shift_remove("tool_calls");
    } else {
        message["tool_calls"] = calls.into_iter().map(checked_call).collect::<Result<_>>()?;
    }

    let is_reply = message["role"] == "tool";
    let is_part = |part: &Value| part["type"].is_string() && (part["text"].is_string() || is_media_part(part));
    let says_more = message["tool_calls"].is_array() || REASONING_FIELDS.iter().any(|name| message[name].is_string());
    message["content"] = match &message["content"] {
        Value::String(_) => return Ok(message),
        Value::Null if says_more => return Ok(message),
        Value::Array(parts) if !is_reply || parts.iter().any(is_part) => {
            parts.iter().map(text_of_part).collect::<Result<String>>()?.into()
        }
        result if is_reply && !result.is_null() => spaced(result).into(),
        _ => bail!("it needs a `role` and a `content`, both text"),
    };
    Ok(message)
}

fn is_media_part(part: &Value) -> bool {
    let kind = part["type"].as_str().unwrap_or_default();
    ["image", "audio", "video"].iter().any(|medium| kind.contains(medium))
        || part.as_object().is_some_and(|fields| fields.iter().any(|(name, value)| is_media(name, value)))
}

fn text_of_part(part: &Value) -> Result<&str> {
    ensure!(!is_media_part(part), "its `content` holds an image, a sound or a video, {ONLY_TEXT}");
    let kind = part["type"].as_str().unwrap_or("text");
    let text = part["text"].as_str().filter(|_| ["text", "input_text", "output_text"].contains(&kind));
    text.with_context(|| {
        format!("its `content` has a part of the type `{kind}`, and each must be `text` with a `text`")
    })
}

fn checked_call(mut call: Value) -> Result<Value> {
    let function = if call["function"].is_object() { &mut call["function"] } else { &mut call };
    let name = function["name"].as_str().filter(|name| !name.is_empty());
    let name = name.context("each of its `tool_calls` needs a `name`")?.to_owned();
    let is_blank = |value: &Value| value.is_null() || value.as_str().is_some_and(|text| text.trim().is_empty());
    if is_blank(&function["arguments"]) {
        let mut given = ["parameters", "args", "input"].iter().filter_map(|key| function.get(key));
        function["arguments"] = given.find(|value| !is_blank(value)).cloned().unwrap_or(json!({}));
    }
    ensure!(
        from_text(&function["arguments"]).is_object(),
        "in its `tool_calls`, the `arguments` of `{name}` must be an object, or the JSON text of one"
    );
    Ok(call)
}

/// The schemas in a row's `tools`, or in the older `functions`. A column of such a name that has none is no business
/// of the template's.
pub(super) fn schemas(tools: &Value, functions: &Value) -> Result<Vec<Value>> {
    let is_schema = |function: &Value| function["name"].is_string() && function["parameters"].is_object();
    let is_named = |tool: &Value| tool.get("function").unwrap_or(tool)["name"].is_string();
    let older = listed(Some(functions)).filter(|all| all.iter().all(is_schema)).unwrap_or_default();
    match listed(Some(tools)) {
        Some(all) if !all.is_empty() && (all.iter().all(is_named) || from_text(tools).is_array()) => Ok(all),
        _ if tools.to_string().contains('{') && tools.to_string().contains("name") => {
            bail!("`tools` must be a list of schemas, or the JSON text of one; save it with `json.dumps`")
        }
        _ => Ok(older.into_iter().map(as_function).collect()),
    }
}

/// Objects in a list, or one alone, or none. Tables keep the list or each object as JSON text.
fn listed(value: Option<&Value>) -> Option<Vec<Value>> {
    let all = match value.map(from_text).unwrap_or_default() {
        Value::Null => Vec::new(),
        Value::Array(items) => items.iter().map(from_text).collect(),
        one => vec![one],
    };
    all.iter().all(Value::is_object).then_some(all)
}

/// The value that a table's cell holds as JSON text, if it does.
pub(crate) fn from_text(value: &Value) -> Value {
    match value.as_str() {
        Some(text) if text.trim().is_empty() => Value::Null,
        Some(text) => serde_json::from_str(text).unwrap_or_else(|_| value.clone()),
        None => value.clone(),
    }
}

fn as_function(function: Value) -> Value {
    json!({"type": "function", "function": function})
}
