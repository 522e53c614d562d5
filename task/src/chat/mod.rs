//! Conversations with a model that is being sampled: what it is shown, what it said, and how its ids grow from turn
//! to turn.

mod calls;
mod grammar;
pub mod harmony;
mod history;
mod typed;

use std::sync::OnceLock;

use anyhow::Result;
pub use calls::{CallFormat, Said, ToolCall, before_possible};
pub(crate) use calls::{MARKERS, spaced};
pub use grammar::{Demanded, Grammar};
pub use history::Exchange;
use serde_json::{Value, json};
use stagger_common::Image;

use crate::data::{from_text, template_variables};
use crate::reward::Row;
use crate::{Prompt, Tokenizer, Variables};

pub(crate) const END_OF_THINKING: &str = "</think>";
pub(crate) const REPLY_TAG: &str = "<tool_response>";
pub(crate) const TAGS: [&str; 4] = ["<think>", END_OF_THINKING, REPLY_TAG, "</tool_response>"];

/// Messages, as templates take them, with the tools and any other variables for the template.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dialogue {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub variables: Variables,
    /// Those whose markers stand in the messages.
    pub images: Vec<Image>,
    /// The message that ends with an environment's text, and the byte at which that starts.
    pub observed: Option<(usize, usize)>,
}

impl Dialogue {
    /// How an episode with tools opens, for a lease's `row`.
    pub fn of_row(row: &str, images: &[Image], tools: &[Value]) -> Result<Self> {
        let Row { prompt, mut columns } = Row::parse(row)?;
        // The episode has its own tools, and a column of that name may mean anything to an environment.
        columns.retain(|name, _| !name.trim().eq_ignore_ascii_case("tools"));
        let mut variables = template_variables(&columns)?;
        variables.remove("tools");
        let messages = match prompt {
            Prompt::Chat(messages) => messages,
            Prompt::Text(text) => vec![json!({"role": "user", "content": text})],
        };
        Ok(Self { messages, tools: tools.to_vec(), variables, images: images.to_vec(), observed: None })
    }

    /// Adds an environment's first observation to the last message. Like a tool's reply, it stays text.
    pub fn observe(&mut self, text: &str) {
        let index = self.messages.len() - 1;
        let own = content(&self.messages[index]);
        self.observed = Some((index, own.len()));
        self.messages[index]["content"] = format!("{own}{text}").into();
    }
}

/// A tokenizer, and what its template does with tools. Whatever the template leaves out is written into the messages.
pub struct Chat {
    pub tokenizer: Tokenizer,
    pub format: CallFormat,
    shows_tools: bool,
    /// The most that it writes in one turn.
    most_calls: usize,
    writes_replies: bool,
    has_system_role: bool,
    markers: Vec<u32>,
    /// Made when the first grammar is, since it sorts the whole vocabulary.
    grammars: OnceLock<Result<llguidance::ParserFactory>>,
}

impl Chat {
    pub fn new(tokenizer: Tokenizer) -> Self {
        let parameters = json!({"type": "object", "properties": {"x": {"type": "integer", "description": "."}}});
        let schema = json!({"name": "shown_tool", "description": ".", "parameters": parameters});
        let variables = Variables::from_iter([("tools".into(), json!([{"type": "function", "function": schema}]))]);
        let render = |messages: &[Value]| tokenizer.render(messages, &variables, true).map(|done| done.text).ok();
        let call = ToolCall { name: "called_tool".into(), arguments: json!({"x": 1}) };
        let (user, id) = (json!({"role": "user", "content": "?"}), "call00000");
        let reply = json!({"role": "tool", "name": call.name, "tool_call_id": id, "content": "tool_s_reply"});
        let called = json!({"role": "assistant", "content": "", "tool_calls": [call.in_message(id)]});
        let asked = render(std::slice::from_ref(&user)).unwrap_or_default();
        let whole = render(&[user.clone(), called, reply]).unwrap_or_default();
        let native = CallFormat::of(&format!("{asked}{whole}"), &call.name).filter(|_| asked.contains("shown_tool"));
        let other = ToolCall { name: "second_tool".into(), ..call.clone() };
        let calls = [call.in_message(id), other.in_message("call00001")];
        let twice = [user.clone(), json!({"role": "assistant", "content": "", "tool_calls": calls})];
        let twice = tokenizer.render(&twice, &variables, false).is_ok_and(|both| both.text.contains(&other.name));
        let system = render(&[json!({"role": "system", "content": "system_s_text"}), user]);
        Self {
            format: native.unwrap_or(CallFormat::Tagged),
            shows_tools: native.is_some(),
            most_calls: match native.is_some() && whole.contains(&call.name) {
                true if twice => usize::MAX,
                writes_one => writes_one.into(),
            },
            writes_replies: native.is_some() && whole.contains("tool_s_reply"),
            has_system_role: system.is_some_and(|text| text.contains("system_s_text")),
            markers: MARKERS
                .iter()
                .chain(harmony::MARKERS.iter().filter(|_| tokenizer.speaks_harmony))
                .filter_map(|marker| tokenizer.id_of(marker))
                .collect(),
            grammars: OnceLock::new(),
            tokenizer,
        }
    }

    /// The text up to the model's next turn.
    pub fn render(&self, dialogue: &Dialogue) -> Result<String> {
        let tools = &dialogue.tools;
        let mut messages = self.writable(&self.quoted(dialogue));
        let mut variables = dialogue.variables.clone();
        if !tools.is_empty() && self.shows_tools {
            let shown = |tool| if self.format == CallFormat::Harmony { harmony::described(tool) } else { tool };
            variables.insert("tools".into(), tools.iter().cloned().map(shown).collect());
        } else if !tools.is_empty() {
            self.describe_tools(tools, &mut messages);
        }
        Ok(self.tokenizer.render(&messages, &variables, true)?.text)
    }

    /// Only the opening is the user's own. An agent may pass a web page on as the user's message, and the model may copy
    /// from one, so from its first turn on no text becomes a special token.
    fn quoted(&self, Dialogue { messages, observed, .. }: &Dialogue) -> Vec<Value> {
        let quoting = &self.tokenizer.quoting;
        let mut quoted = messages.clone();
        if let Some((index, start)) = *observed {
            let (own, observation) = content(&messages[index]).split_at(start);
            quoted[index]["content"] = format!("{own}{}", quoting.controls.quote_text(observation)).into();
        }
        for message in quoted.iter_mut().skip_while(|message| message["role"] != "assistant") {
            *message = quoting.special.quote(message);
        }
        quoted
    }

    /// Puts the calls and the replies that the template would drop or refuse into plain messages.
    fn writable(&self, messages: &[Value]) -> Vec<Value> {
        let mut written: Vec<Value> = Vec::new();
        for (index, message) in messages.iter().enumerate() {
            let calls = ToolCall::all_in(message);
            // Harmony names a reply by its call, so it has no form for one to a call that could not be written.
            let is_unasked = self.format == CallFormat::Harmony
                && written.last().is_none_or(|last| last["role"] != "tool" && ToolCall::all_in(last).is_empty());
            if calls.len() > self.most_calls {
                let content = format!("{}\n{}", content(message), self.format.write(&calls));
                written.push(json!({"role": "assistant", "content": content.trim_start()}));
            } else if message["role"] == "tool" && (!self.writes_replies || is_unasked) {
                let reply = self.tokenizer.quoting.controls.quote_text(content(message));
                let mut text = format!("{REPLY_TAG}\n{reply}\n</tool_response>");
                // Some templates insist that the roles take turns.
                if let Some(earlier) = written.pop_if(|_| messages[index - 1]["role"] == "tool") {
                    text = format!("{}\n{text}", content(&earlier));
                }
                written.push(json!({"role": "user", "content": text}));
            } else {
                written.push(message.clone());
            }
        }
        written
    }

    fn describe_tools(&self, tools: &[Value], messages: &mut Vec<Value>) {
        let example = ToolCall { name: "NAME".into(), arguments: json!({"ARGUMENT": "VALUE"}) };
        let list = tools.iter().map(spaced).collect::<Vec<_>>().join("\n");
        let text = format!("You have these tools:\n{list}\n\nTo call one, write:\n{}", self.format.write(&[example]));
        match messages.first_mut() {
            Some(first) if first["role"] == "system" => {
                first["content"] = format!("{}\n\n{text}", content(first)).into()
            }
            Some(first) if !self.has_system_role => first["content"] = format!("{text}\n\n{}", content(first)).into(),
            _ => messages.insert(0, json!({"role": "system", "content": text})),
        }
    }

    /// Takes a turn's tokens one at a time, and gives all that it is sure to read as so far.
    pub fn reader(&self, has_tools: bool) -> impl FnMut(u32, &mut String) + Send + '_ {
        let (mut decode, mut turn) = (self.tokenizer.piecewise(), String::new());
        let mut marked = self.tokenizer.speaks_harmony.then(|| (self.tokenizer.piecewise(), String::new()));
        move |id, text| {
            if self.tokenizer.stop_ids().contains(&id) {
                return;
            }
            let piece = if self.is_text(id, has_tools) { decode(id) } else { String::new() };
            let Some((decode, marked)) = &mut marked else { return *text += &piece };
            (turn, *marked) = (std::mem::take(&mut turn) + &piece, std::mem::take(marked) + &decode(id));
            if !harmony::may_open(marked) {
                *text = harmony::in_tags(marked).unwrap_or_else(|| turn.clone());
            }
        }
    }

    /// The text of a whole turn, as [`CallFormat::parse`] takes it.
    pub fn read(&self, ids: &[u32], has_tools: bool) -> String {
        let mut shown = Vec::from_iter(ids.iter().copied().filter(|id| !self.tokenizer.stop_ids().contains(id)));
        self.tokenizer.in_tags(&shown).unwrap_or_else(|| {
            shown.retain(|id| self.is_text(*id, has_tools));
            self.tokenizer.show(&shown)
        })
    }

    /// Whether a sampled token belongs in a turn's text. Of the special tokens, only a tool call's markers do.
    pub fn is_text(&self, id: u32, has_tools: bool) -> bool {
        !self.tokenizer.is_special(id) || (has_tools && self.markers.contains(&id))
    }
}

impl ToolCall {
    /// As an entry of a message's `tool_calls`.
    pub fn in_message(&self, id: &str) -> Value {
        json!({"id": id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}})
    }

    pub fn all_in(message: &Value) -> Vec<Self> {
        let calls = message["tool_calls"].as_array().into_iter().flatten();
        let call = |call: &Value| Self {
            name: call["name"].as_str().unwrap_or_default().to_owned(),
            arguments: from_text(&call["arguments"]),
        };
        calls.map(|entry| call(entry.get("function").unwrap_or(entry))).collect()
    }
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// The text before any block of thinking that a generation prompt opens, or opens and closes at once.
fn before_thinking(prompt: &str) -> &str {
    let open = prompt.trim_end();
    let open = open.strip_suffix(END_OF_THINKING).map_or(open, str::trim_end);
    open.strip_suffix("<think>").unwrap_or(prompt)
}
