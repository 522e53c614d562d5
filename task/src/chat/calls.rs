//! Tool calls, as each family of models writes them.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::END_OF_THINKING;
use super::typed::typed;

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub name: String,
    /// An object.
    pub arguments: Value,
}

/// What the model said in one turn.
#[derive(Debug, PartialEq)]
pub struct Said {
    /// All before the first call. If any call is malformed, it is the whole text, and there are no calls.
    pub content: String,
    pub calls: Vec<ToolCall>,
    /// The JSON of each one's arguments, with every digit. A `Value` rounds a whole number beyond 64 bits.
    pub written: Vec<String>,
    /// What is wrong with it.
    pub malformed: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallFormat {
    /// `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`: Qwen2.5, Qwen3 and SmolLM3.
    Tagged,
    /// `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`: Qwen3-Coder and Qwen3.5.
    Parameters,
    /// The whole turn is `{"name": ..., "parameters": {...}}`: Llama 3.
    Bare,
    /// `[TOOL_CALLS]`, and then a JSON list, or `NAME[ARGS]{...}`.
    Mistral,
    /// `<|tool_call|>` and a JSON list: Granite and Phi-4.
    Listed,
    /// A message to `functions.NAME`, which is [read](super::harmony) as the first form: gpt-oss.
    Harmony,
}

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";
const PYTHON_TAG: &str = "<|python_tag|>";
/// The markers of all formats. They may be special tokens, which decoding would leave out.
pub(crate) const MARKERS: [&str; 8] =
    [OPEN, CLOSE, PYTHON_TAG, "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|tool_call|>", "<|/tool_call|>"];

impl CallFormat {
    /// From what a template writes when it is given tools and a call.
    pub(super) fn of(rendered: &str, called: &str) -> Option<Self> {
        let bare = format!(r#"{{"name": "{called}", "parameters""#);
        let marked = [Self::Tagged, Self::Mistral, Self::Listed].map(|format| (format.opening(), format));
        let mut signs = [("to=functions.", Self::Harmony), ("<function=", Self::Parameters)]
            .into_iter()
            .chain(marked)
            .chain([(&*bare, Self::Bare)]);
        signs.find(|(sign, _)| rendered.contains(sign)).map(|(_, format)| format)
    }

    fn opening(self) -> &'static str {
        match self {
            Self::Tagged | Self::Parameters | Self::Harmony => OPEN,
            Self::Bare => "{",
            Self::Mistral => "[TOOL_CALLS]",
            Self::Listed => "<|tool_call|>",
        }
    }

    /// How many bytes of an unfinished turn are content, whatever follows.
    pub fn sure_content(self, text: &str) -> usize {
        match self {
            Self::Bare if text.trim_start().starts_with(['{', '<']) => 0,
            Self::Bare if !text.trim_start().is_empty() => text.len(),
            _ => text[..before_possible(text, self.opening())].trim_end().len(),
        }
    }

    /// `tools` are the schemas. A call that the model only considers in its thinking is none.
    pub fn parse(self, text: &str, tools: &[Value], starts_in_thought: bool) -> Said {
        let plain = |malformed| Said { content: text.to_owned(), calls: Vec::new(), written: Vec::new(), malformed };
        let spoken = match text.find(END_OF_THINKING) {
            _ if !starts_in_thought && !text.trim_start().starts_with("<think>") => 0,
            Some(at) => at + END_OF_THINKING.len(),
            None => return plain(None),
        };
        let start = match self {
            Self::Bare => is_bare_call(text).then_some(0),
            _ => text[spoken..].find(self.opening()).map(|at| spoken + at),
        };
        let Some(start) = start else { return plain(None) };
        match self.calls(&text[start..], tools) {
            Ok(all) => {
                let (calls, written) = all.into_iter().unzip();
                Said { content: text[..start].trim_end().to_owned(), calls, written, malformed: None }
            }
            Err(cause) => plain(Some(format!("the tool call is malformed: {cause}"))),
        }
    }

    /// `text` starts with the first.
    fn calls(self, mut text: &str, tools: &[Value]) -> Result<Vec<(ToolCall, String)>> {
        let mut calls = Vec::new();
        while let Some(at) = text.find(self.opening()) {
            text = &text[at + if self == Self::Bare { 0 } else { self.opening().len() }..];
            match self {
                Self::Parameters => calls.push(take_parameters(&mut text, tools)?),
                Self::Mistral if !text.trim_start().starts_with('[') => {
                    let (head, rest) = text.split_once("[ARGS]").context("it has no [ARGS]")?;
                    text = rest;
                    let name = head.split("[CALL_ID]").next().unwrap_or_default().trim();
                    calls.push(call_of(&format!(
                        r#"{{"name": {}, "arguments": {}}}"#,
                        json!(name),
                        take_json(&mut text)?
                    ))?);
                }
                _ => {
                    let json = take_json(&mut text)?;
                    for call in serde_json::from_str(json.get()).unwrap_or_else(|_| vec![json]) {
                        calls.push(call_of(call.get())?);
                    }
                }
            }
            let rest = text.trim_start();
            ensure!(self.opening() != OPEN || rest.is_empty() || rest.starts_with(CLOSE), "it must end with {CLOSE}");
        }
        ensure!(!calls.is_empty(), "its list is empty");
        Ok(calls)
    }

    /// For a template that cannot write a message's `tool_calls`.
    pub(super) fn write(self, calls: &[ToolCall]) -> String {
        let key = if self == Self::Bare { "parameters" } else { "arguments" };
        let each = calls.iter().map(|call| spaced(&json!({"name": call.name, key: call.arguments})));
        match self {
            Self::Bare => each.collect::<Vec<_>>().join("; "),
            Self::Mistral | Self::Listed => format!("{}[{}]", self.opening(), each.collect::<Vec<_>>().join(", ")),
            _ => each.map(|call| format!("{OPEN}\n{call}\n{CLOSE}")).collect::<Vec<_>>().join("\n"),
        }
    }
}

/// Where `marker` starts in `text`, or may once more text has come.
pub fn before_possible(text: &str, marker: &str) -> usize {
    let mut tails = (text.len().saturating_sub(marker.len())..text.len()).filter(|at| text.is_char_boundary(*at));
    text.find(marker).or_else(|| tails.find(|at| marker.starts_with(&text[*at..]))).unwrap_or(text.len())
}

/// An answer in JSON is no call.
fn is_bare_call(text: &str) -> bool {
    let text = text.trim_start();
    text.starts_with(PYTHON_TAG)
        || (text.starts_with('{') && text.contains(r#""name""#) && text.contains(r#""parameters""#))
}

/// Reads by JSON's own rules, so that an argument may hold any marker.
fn take_json<'a>(text: &mut &'a str) -> Result<&'a RawValue> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let value = values.next().context("it is empty")??;
    *text = &text[values.byte_offset()..];
    Ok(value)
}

fn call_of(json: &str) -> Result<(ToolCall, String)> {
    let fields: HashMap<String, &RawValue> = serde_json::from_str(json).unwrap_or_default();
    let name = fields.get("name").and_then(|name| serde_json::from_str(name.get()).ok()).context("it has no name")?;
    let written = match fields.get("arguments").or(fields.get("parameters")).map(|given| given.get()) {
        None | Some("null") => "{}".into(),
        Some(quoted) if quoted.starts_with('"') => serde_json::from_str(quoted)?,
        Some(given) => given.to_owned(),
    };
    let arguments: Value = serde_json::from_str(&written)?;
    ensure!(arguments.is_object(), "its arguments are no object");
    Ok((ToolCall { name, arguments }, written))
}

fn take_parameters(text: &mut &str, tools: &[Value]) -> Result<(ToolCall, String)> {
    fn opened<'a>(text: &'a str, tag: &str) -> Option<(&'a str, &'a str)> {
        text.trim_start().strip_prefix(tag)?.split_once('>')
    }
    let (name, mut rest) = opened(text, "<function=").context("it has no <function=NAME>")?;
    let schema = tools.iter().map(|tool| &tool["function"]).find(|tool| tool["name"] == name).unwrap_or(&Value::Null);
    let (mut arguments, mut written) = (Map::new(), Vec::new());
    while let Some((key, after)) = opened(rest, "<parameter=") {
        let (value, after) = after.split_once("</parameter>").context("a parameter has no </parameter>")?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        let argument = typed(value, key, &schema["parameters"]);
        let is_as_written = serde_json::from_str::<Value>(value).is_ok_and(|json| json == argument);
        written.push(format!("{}:{}", json!(key), if is_as_written { value.into() } else { argument.to_string() }));
        arguments.insert(key.to_owned(), argument);
        rest = after;
    }
    let Some(rest) = rest.trim_start().strip_prefix("</function>") else { bail!("it has no </function>") };
    *text = rest;
    Ok((ToolCall { name: name.to_owned(), arguments: arguments.into() }, format!("{{{}}}", written.join(","))))
}

/// JSON as Python writes it, which is how models have seen it.
pub(crate) fn spaced(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(spaced).collect::<Vec<_>>().join(", ")),
        Value::Object(fields) => {
            let each = fields.iter().map(|(key, value)| format!("{}: {}", json!(key), spaced(value)));
            format!("{{{}}}", each.collect::<Vec<_>>().join(", "))
        }
        plain => plain.to_string(),
    }
}
