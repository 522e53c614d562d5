//! Templates differ in the form in which they take the same message. Each is asked once, and then given its own form.

use serde_json::{Value, json};

pub(crate) const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];

#[derive(Default)]
pub(super) struct Habits {
    /// Where it looks for a turn's reasoning.
    reasoning_field: Option<&'static str>,
    /// It writes arguments that are JSON text as they are. Others would quote them once more, or raise.
    takes_text_arguments: bool,
    /// It takes a call whose content is null. Others would write `None`, or raise.
    takes_null_content: bool,
}

impl Habits {
    /// `written` gives the text of a conversation that ends with this turn of the assistant's, unless that is refused.
    pub fn of(written: impl Fn(Value) -> Option<String>) -> Self {
        let call = |content: Value, arguments: Value| {
            let call =
                json!({"id": "call00000", "type": "function", "function": {"name": "f", "arguments": arguments}});
            written(json!({"role": "assistant", "content": content, "tool_calls": [call]}))
        };
        let text = r#"{"x":1}"#;
        let reads = |field: &&str| {
            written(json!({"role": "assistant", "content": ".", *field: "its_reason"}))
                .is_some_and(|text| text.contains("its_reason"))
        };
        let with_text = [json!(""), Value::Null].map(|content| call(content, text.into()));
        let with_null = [json!({"x": 1}), text.into()].map(|arguments| call(Value::Null, arguments));
        Self {
            reasoning_field: REASONING_FIELDS.into_iter().find(reads),
            takes_text_arguments: with_text.iter().flatten().any(|written| written.contains(text)),
            takes_null_content: with_null.iter().flatten().any(|written| !written.contains("None")),
        }
    }

    pub fn adapt(&self, message: &mut Value) {
        let Some(fields) = message.as_object_mut() else { return };
        // In a table every message has every field, and templates ask whether a message has `tool_calls`.
        fields.retain(|name, value| name == "content" || !value.is_null());
        if message["content"].is_null() && !(self.takes_null_content && message["tool_calls"].is_array()) {
            message["content"] = "".into();
        }
        let has = |field: &&str| message[field].as_str().is_some_and(|text| !text.is_empty());
        if let Some(wanted) = self.reasoning_field.filter(|wanted| !has(wanted))
            && let Some(given) = REASONING_FIELDS.into_iter().find(has)
        {
            message[wanted] = message[given].clone();
        }
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).filter(|_| !self.takes_text_arguments);
        for call in calls.into_iter().flatten() {
            let place = if call["function"].is_object() { "/function/arguments" } else { "/arguments" };
            if let Some(arguments) = call.pointer_mut(place)
                && let Some(Ok(parsed)) = arguments.as_str().map(serde_json::from_str)
            {
                *arguments = parsed;
            }
        }
    }
}
