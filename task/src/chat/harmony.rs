//! Harmony, the format of gpt-oss. A turn is several messages, each on a channel: `analysis` for thinking, `final` for
//! the answer, and `commentary` for a call or for words before one.
//!
//! It is translated as it is read, into the tags that most other families write. Nothing else then knows of channels.

use serde_json::{Value, json};

use super::END_OF_THINKING;
use crate::template::REASONING_FIELDS;

const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
pub(crate) const MARKERS: [&str; 5] = [CHANNEL, MESSAGE, END, "<|start|>", "<|constrain|>"];
/// After the generation prompt, a turn goes on with one of these.
const OPENINGS: [&str; 2] = [CHANNEL, " to="];

/// Whether more text may yet make this a turn in the format.
pub fn may_open(text: &str) -> bool {
    OPENINGS.iter().any(|opening| opening.starts_with(text))
}

/// A turn with its markers, as thinking, content and calls in tags. Nothing, for a text that is no such turn. As the turn
/// grows, all before its first call only grows too.
pub fn in_tags(turn: &str) -> Option<String> {
    OPENINGS.iter().find(|opening| turn.starts_with(*opening))?;
    let (mut text, mut is_thinking) = (String::new(), false);
    for (header, body) in turn.split(END).filter_map(|message| message.split_once(MESSAGE)) {
        let word_after = |mark: &str| header.split_once(mark)?.1.split([' ', '<']).next();
        let recipient = word_after("to=").filter(|name| *name != "user");
        if recipient.is_none() && word_after(CHANNEL) == Some("analysis") {
            // Thinking that comes after the answer has begun has no place.
            if is_thinking || text.is_empty() {
                text += if std::mem::replace(&mut is_thinking, true) { "\n" } else { "<think>" };
                text += body;
            }
            continue;
        }
        if std::mem::take(&mut is_thinking) {
            text += END_OF_THINKING;
        }
        match recipient.map(|name| json!(name.strip_prefix("functions.").unwrap_or(name))) {
            Some(name) => text += &format!("<tool_call>{{\"name\": {name}, \"arguments\": {body}}}</tool_call>"),
            None => text += body,
        }
    }
    Some(text)
}

/// An assistant's message with its thinking where the template looks for it. Beside a call, that takes only one text.
pub fn for_template(mut message: Value) -> Value {
    let Some(fields) = message.as_object_mut().filter(|fields| fields.get("role") == Some(&json!("assistant"))) else {
        return message;
    };
    let content = fields.get("content").and_then(Value::as_str).unwrap_or_default().to_owned();
    let within =
        content.trim_start().strip_prefix("<think>").map(|rest| rest.split_once(END_OF_THINKING).unwrap_or((rest, "")));
    let (thought, mut said) = within.map_or(("", content.as_str()), |(thought, said)| (thought, said.trim_start()));
    let given = Vec::from_iter(REASONING_FIELDS.iter().filter_map(|name| fields.shift_remove(*name)));
    let mut thoughts = Vec::from_iter(given.iter().filter_map(Value::as_str).find(|text| !text.is_empty()));
    thoughts.push(thought);
    if fields.get("tool_calls").and_then(Value::as_array).is_some_and(|calls| !calls.is_empty()) {
        thoughts.push(std::mem::take(&mut said));
    } else {
        fields.shift_remove("tool_calls");
    }
    thoughts.retain(|text| !text.trim().is_empty());
    if !thoughts.is_empty() {
        fields.insert("thinking".into(), thoughts.join("\n").into());
    }
    if fields.get("content").is_some_and(Value::is_string) {
        fields.insert("content".into(), said.into());
    }
    message
}

/// The template fails on a tool with no description, which OpenAI's API allows.
pub fn described(mut tool: Value) -> Value {
    if let Some(function) = tool.get_mut("function").and_then(Value::as_object_mut) {
        function.entry("description").or_insert("".into());
    }
    tool
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn channels_become_thinking_content_and_calls_and_a_stream_never_takes_anything_back() {
        let thinking = "<|channel|>analysis<|message|>2+2<|end|><|start|>assistant";
        let call = r#"<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>"#;
        for (turn, expected) in [
            (format!("{thinking}<|channel|>final<|message|>4"), "<think>2+2</think>4".to_owned()),
            (
                format!(r#"{thinking}<|channel|>commentary to=functions.add <|constrain|>json<|message|>{{"a": 1}}"#),
                format!("<think>2+2</think>{call}"),
            ),
            (r#" to=functions.add<|channel|>commentary json<|message|>{"a": 1}"#.into(), call.into()),
            ("<|channel|>analysis<|message|>cut sho".into(), "<think>cut sho".into()),
        ] {
            assert_eq!(in_tags(&turn), Some(expected.clone()));
            for early in turn.match_indices("<|").filter_map(|(end, _)| in_tags(&turn[..end])) {
                assert!(expected.starts_with(&early), "{early} of {turn}");
            }
        }
        assert_eq!(in_tags("plain words"), None);
    }
}
