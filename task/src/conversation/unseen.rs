//! What a chat template leaves out of a conversation. Each part is tagged, and its tag is looked for in the text. To
//! look for the part's own words would not tell, since another part may have them too.

use serde_json::Value;

use super::Conversation;
use crate::template::REASONING_FIELDS;

const TOOLS: &str = "the model's chat template does not show the row's `tools`";
const CALLS: &str = "the model's chat template does not write a message's `tool_calls`";
const OTHER_CALLS: &str = "the model's chat template does not write a turn's calls, which are not under `tool_calls`";
const REPLY: &str = "the model's chat template does not write a message of the role `tool`";
const SYSTEM: &str = "the model's chat template does not write a message of the role `system`";
const MESSAGE: &str = "the model's chat template does not write one of the messages, or does not know its `role`";
const REASONING: &str = "the model's chat template does not write a turn's reasoning";
const CONTENT: &str = "the model's chat template does not write a turn's `content`, as some do not beside a tool call";

/// A text in a list of messages, as a JSON pointer, and what to say if it is not written.
type Part = (String, &'static str);

impl Conversation<'_> {
    /// What the model does not see of the tools and the first `count` messages, when it is asked for the next. Old
    /// reasoning, and old words beside a call, are a template's to drop.
    pub fn unseen_before(&self, count: usize) -> Option<&'static str> {
        let messages = &self.messages[..count];
        let mut parts = Vec::new();
        for (index, message) in messages.iter().enumerate() {
            let loss = match message["role"].as_str() {
                Some("tool") => REPLY,
                Some("system") => SYSTEM,
                _ => MESSAGE,
            };
            let calls = self.calls(index);
            parts.extend(if calls.is_empty() { Vec::from_iter(self.part(index, "content", loss)) } else { calls });
        }
        // Most prompts are one question, which every template writes.
        let is_plain = matches!(messages, [only] if only["role"] == "user");
        let unseen = if is_plain { None } else { self.first_unwritten(count, &parts, true) };
        let hides_own = |index: usize| self.hides_fields(index, |name| ["tools", "functions"].contains(&name));
        unseen.or_else(|| (self.hides_tools(messages) || (0..count).any(hides_own)).then_some(TOOLS))
    }

    /// What is not written of message `index`, when it is the last.
    pub fn unseen_in_turn(&self, index: usize) -> Option<&'static str> {
        let reasons = Vec::from_iter(REASONING_FIELDS.iter().filter_map(|name| self.part(index, name, REASONING)));
        let is_lost = |reason| self.first_unwritten(index + 1, std::slice::from_ref(reason), false).is_some();
        if !reasons.is_empty() && reasons.iter().all(is_lost) {
            return Some(REASONING);
        }
        let mut parts = self.calls(index);
        if parts.is_empty() && self.hides_fields(index, |name| name.ends_with("call") || name.ends_with("calls")) {
            return Some(OTHER_CALLS);
        }
        parts.extend(self.part(index, "content", CONTENT));
        self.first_unwritten(index + 1, &parts, false)
    }

    pub(super) fn writes_calls(&self, index: usize) -> bool {
        self.first_unwritten(index + 1, &self.calls(index), false).is_none()
    }

    fn part(&self, index: usize, field: &str, loss: &'static str) -> Option<Part> {
        let has_text = self.messages[index][field].as_str().is_some_and(|text| !text.trim().is_empty());
        has_text.then(|| (format!("/{index}/{field}"), loss))
    }

    /// The name of each.
    fn calls(&self, index: usize) -> Vec<Part> {
        let calls = self.messages[index]["tool_calls"].as_array().into_iter().flatten();
        let name = |(at, call): (usize, &Value)| {
            let within = if call["function"].is_object() { "/function" } else { "" };
            (format!("/{index}/tool_calls/{at}{within}/name"), CALLS)
        };
        calls.enumerate().map(name).collect()
    }

    /// A template that raises is left to say so when the real text is rendered.
    fn first_unwritten(&self, count: usize, parts: &[Part], generation_prompt: bool) -> Option<&'static str> {
        parts.first()?;
        let tag = |number: usize| format!("Qz{number}zQ");
        let mut tagged = Value::from(&self.messages[..count]);
        for (number, (place, _)) in parts.iter().enumerate() {
            if let Some(Value::String(text)) = tagged.pointer_mut(place) {
                text.push_str(&tag(number));
            }
        }
        let text = self.render(tagged.as_array()?, generation_prompt).ok()?.text;
        parts.iter().enumerate().find(|(number, _)| !text.contains(&tag(*number))).map(|(_, (_, loss))| *loss)
    }

    fn hides_tools(&self, messages: &[Value]) -> bool {
        let mut others = self.variables.clone();
        let text = |variables| self.tokenizer.render(messages, variables, true).map(|rendered| rendered.text).ok();
        others.remove("tools").is_some() && text(self.variables).is_some_and(|with| Some(with) == text(&others))
    }

    /// A message's fields such as `toolCalls` or `functions`, which only some templates know, by their names in lower case.
    fn hides_fields(&self, index: usize, is_meant: impl Fn(&str) -> bool) -> bool {
        let Some(mut bare) = self.messages[index].as_object().cloned() else { return false };
        let holds_something = |name: &str, value: &Value| {
            let name = name.to_lowercase();
            let is_empty = matches!(value.to_string().as_str(), "null" | "[]" | "{}" | "\"\"");
            is_meant(&name) && !is_empty && !value.is_number() && !value.is_boolean()
        };
        let count = bare.len();
        bare.retain(|name, value| !holds_something(name, value));
        let text = |message: Value| self.render_with(index, message).map(|rendered| rendered.text).ok();
        bare.len() < count && text(bare.into()) == text(self.messages[index].clone())
    }
}
