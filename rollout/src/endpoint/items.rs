//! Writes an answer as the output items of OpenAI's Responses API: its reasoning, its message, and its calls.

use serde_json::{Value, json};

use super::request::Form;
use super::{Answered, Refusal, Writer, stamp};
use crate::answer::{Answer, Piece};

/// An item that holds a text.
#[derive(Clone, Copy, PartialEq)]
enum Text {
    Reasoning,
    Message,
}

pub struct Items {
    /// The response before it has any output.
    empty: Value,
    /// The items that are done, and the one that is being written with its text so far.
    done: Vec<Value>,
    open: Option<(Text, String)>,
    /// The bytes of each text that have been written.
    thought: usize,
    said: usize,
    events: Vec<Value>,
    numbered: usize,
}

impl Text {
    /// The type of its part, which names its events too.
    fn name(self) -> &'static str {
        if self == Self::Reasoning { "reasoning_text" } else { "output_text" }
    }

    fn part(self, text: &str) -> Value {
        match self {
            Self::Reasoning => json!({"type": self.name(), "text": text}),
            Self::Message => json!({"type": self.name(), "text": text, "annotations": [], "logprobs": []}),
        }
    }

    fn item(self, id: &str, status: &str, content: &[Value]) -> Value {
        match self {
            Self::Reasoning => {
                json!({"type": "reasoning", "id": id, "status": status, "summary": [], "content": content})
            }
            Self::Message => {
                json!({"type": "message", "id": id, "status": status, "role": "assistant", "content": content})
            }
        }
    }
}

impl Writer for Items {
    fn whole(&mut self, answered: &Answered) -> Value {
        self.last_events(answered).pop().expect("the last event has the response")["response"].take()
    }

    fn events_of(&mut self, Piece { thought, said, .. }: Piece) -> Vec<Value> {
        self.write(&thought, &said);
        std::mem::take(&mut self.events)
    }

    fn last_events(&mut self, answered: &Answered) -> Vec<Value> {
        let answer = &answered.answers[0];
        let whole = answer.parted();
        self.write(
            whole.thought.get(self.thought..).unwrap_or_default(),
            whole.said.get(self.said..).unwrap_or_default(),
        );
        // A turn with no calls has a message, even if that is empty.
        if answer.said.calls.is_empty() {
            self.open(Text::Message);
        }
        self.close();
        (0..answer.said.calls.len()).for_each(|index| self.call(answer, index));

        let (input, output) = (answered.prompt.len(), answered.sampled_tokens());
        let status = if answer.is_cut() { "incomplete" } else { "completed" };
        let mut response = self.empty.clone();
        response["status"] = status.into();
        response["incomplete_details"] = answer.is_cut().then(|| json!({"reason": "max_output_tokens"})).into();
        response["output"] = self.done.clone().into();
        response["usage"] = json!({
            "input_tokens": input, "output_tokens": output, "total_tokens": input + output,
            "input_tokens_details": {"cached_tokens": answer.reply.cached, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        });
        self.event(status, json!({"response": response}));
        std::mem::take(&mut self.events)
    }
}

impl Items {
    pub fn new(form: Form, model: &str) -> Self {
        let (id, created) = stamp("resp_");
        let empty = json!({
            "id": id, "object": "response", "created_at": created, "model": model, "status": "in_progress", "output": [],
            "error": null, "incomplete_details": null, "store": false,
            "parallel_tool_calls": !form.calls_once, "tool_choice": "auto", "tools": [],
        });
        let mut items =
            Self { empty, done: Vec::new(), open: None, thought: 0, said: 0, events: Vec::new(), numbered: 0 };
        for kind in ["created", "in_progress"] {
            items.event(kind, json!({"response": items.empty}));
        }
        items
    }

    fn event(&mut self, kind: &str, mut fields: Value) {
        fields["type"] = format!("response.{kind}").into();
        fields["sequence_number"] = self.numbered.into();
        self.numbered += 1;
        self.events.push(fields);
    }

    /// Of the item after those that are done.
    fn item_id(&self) -> String {
        format!("{}-{}", self.empty["id"].as_str().unwrap_or_default(), self.done.len())
    }

    fn item_event(&mut self, kind: &str, mut fields: Value) {
        fields["item_id"] = self.item_id().into();
        fields["output_index"] = self.done.len().into();
        self.event(kind, fields);
    }

    fn write(&mut self, thought: &str, said: &str) {
        self.thought += thought.len();
        self.said += said.len();
        for (kind, delta) in [(Text::Reasoning, thought), (Text::Message, said)] {
            if !delta.is_empty() {
                self.open(kind).push_str(delta);
                self.item_event(
                    &format!("{}.delta", kind.name()),
                    json!({"content_index": 0, "delta": delta, "logprobs": []}),
                );
            }
        }
    }

    /// The text so far of an item of this kind, which is begun unless it is being written.
    fn open(&mut self, kind: Text) -> &mut String {
        if self.open.as_ref().is_none_or(|(open, _)| *open != kind) {
            self.close();
            self.item_event("output_item.added", json!({"item": kind.item(&self.item_id(), "in_progress", &[])}));
            self.item_event("content_part.added", json!({"content_index": 0, "part": kind.part("")}));
        }
        &mut self.open.get_or_insert((kind, String::new())).1
    }

    fn close(&mut self) {
        let Some((kind, text)) = self.open.take() else { return };
        self.item_event(&format!("{}.done", kind.name()), json!({"content_index": 0, "text": text, "logprobs": []}));
        self.item_event("content_part.done", json!({"content_index": 0, "part": kind.part(&text)}));
        self.finish(kind.item(&self.item_id(), "completed", &[kind.part(&text)]));
    }

    fn call(&mut self, answer: &Answer, index: usize) {
        let (id, name, arguments) = (self.item_id(), &answer.said.calls[index].name, &answer.said.written[index]);
        let item = |status: &str, arguments: &str| {
            let call_id = answer.call_id(index);
            json!({"type": "function_call", "id": id, "status": status, "call_id": call_id, "name": name, "arguments": arguments})
        };
        self.item_event("output_item.added", json!({"item": item("in_progress", "")}));
        self.item_event("function_call_arguments.delta", json!({"delta": arguments}));
        self.item_event("function_call_arguments.done", json!({"name": name, "arguments": arguments}));
        self.finish(item("completed", arguments));
    }

    fn finish(&mut self, item: Value) {
        self.item_event("output_item.done", json!({"item": item}));
        self.done.push(item);
    }
}

/// The event for a stream that cannot go on.
pub fn failure(refusal: &Refusal) -> Value {
    let mut event = refusal.body();
    event["type"] = "error".into();
    event["message"] = event["error"]["message"].clone();
    event
}
