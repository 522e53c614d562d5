//! Says a request to the Responses API as one for a chat, and one for token ids as one for a completion. Fields that
//! have no other name there are left for the reader to honour or refuse.

use serde_json::{Map, Value, json};
use stagger_task::vision::parts::is_image;

use super::Refusal;

type Fields = Map<String, Value>;

fn take(fields: &mut Fields, name: &str) -> Option<Value> {
    fields.remove(name).filter(|value| !value.is_null())
}

pub fn of_tokens(mut fields: Fields) -> Result<Fields, Refusal> {
    let ids =
        take(&mut fields, "token_ids").filter(|ids| ids.as_array().is_some_and(|ids| ids.iter().all(Value::is_u64)));
    fields.insert("prompt".into(), ids.ok_or_else(|| Refusal::of_field("token_ids", "must be a list of token ids"))?);
    match take(&mut fields, "sampling_params") {
        Some(Value::Object(params)) => fields.extend(params),
        Some(_) => return Err(Refusal::of_field("sampling_params", "must be an object")),
        None => {}
    }
    // No text is given back, and no experts.
    for name in ["skip_special_tokens", "detokenize", "routed_experts_prompt_start"] {
        fields.remove(name);
    }
    // Trainers ask for 1 to get the drawn token's own. Finding the likeliest too would cost a GPU its graphs.
    if fields.get("logprobs").is_some_and(|count| count == 1) {
        fields["logprobs"] = 0.into();
    }
    Ok(fields)
}

pub fn of_response(mut fields: Fields) -> Result<Fields, Refusal> {
    for name in ["previous_response_id", "conversation"] {
        if take(&mut fields, name).is_some() {
            return Err(Refusal::of_field(
                name,
                "is not supported, since no response is stored; send the whole `input`",
            ));
        }
    }
    if let Some(name) = ["n", "logprobs", "messages"].into_iter().find(|name| fields.contains_key(*name)) {
        return Err(Refusal::of_field(name, "is not supported on this route; leave it out"));
    }
    let mut messages =
        Vec::from_iter(take(&mut fields, "instructions").map(|text| json!({"role": "system", "content": text})));
    match take(&mut fields, "input") {
        Some(Value::String(text)) => messages.push(json!({"role": "user", "content": text})),
        Some(Value::Array(items)) => {
            for (index, item) in items.iter().enumerate() {
                add_item(&mut messages, item)
                    .map_err(|problem| Refusal::of_field(&format!("input[{index}]"), problem))?;
            }
        }
        _ => return Err(Refusal::of_field("input", "must be a text, or a list of items")),
    }
    fields.insert("messages".into(), messages.into());

    if let Some(Value::Array(tools)) = fields.get_mut("tools") {
        tools.iter_mut().for_each(|tool| nest(tool, "function"));
    }
    fields.get_mut("tool_choice").into_iter().for_each(|choice| nest(choice, "function"));
    let mut format = take(&mut fields, "text").and_then(|text| text.get("format").cloned()).unwrap_or_default();
    nest(&mut format, "json_schema");
    fields.insert("response_format".into(), format);
    let effort = take(&mut fields, "reasoning").and_then(|reasoning| reasoning.get("effort").cloned());
    fields.insert("reasoning_effort".into(), effort.unwrap_or_default());
    // Reasoning always comes in plain text.
    if let Some(Value::Array(included)) = fields.get_mut("include") {
        included.retain(|name| name != "reasoning.encrypted_content");
    }
    Ok(fields)
}

/// A chat has the fields of a thing of this type one level down, under the type's name.
fn nest(value: &mut Value, kind: &str) {
    if let Some(fields) = value.as_object_mut().filter(|fields| fields.get("type").is_some_and(|own| own == kind)) {
        fields.shift_remove("type");
        *value = json!({"type": kind, kind: value});
    }
}

/// The items of one turn of the model's make one message.
fn add_item(messages: &mut Vec<Value>, item: &Value) -> Result<(), String> {
    let kind = item["type"].as_str().unwrap_or("message");
    if kind == "function_call_output" {
        let calls = messages.iter().flat_map(|message| message["tool_calls"].as_array()).flatten();
        let name = calls.rev().find(|call| call["id"] == item["call_id"]).map(|call| call["function"]["name"].clone());
        messages.push(json!({"role": "tool", "name": name, "tool_call_id": item["call_id"], "content": content_of(&item["output"])?}));
        return Ok(());
    } else if kind == "message" && item["role"] != "assistant" {
        messages.push(json!({"role": item["role"], "content": content_of(&item["content"])?}));
        return Ok(());
    }
    let goes_on = |last: &Value| match kind {
        "function_call" => last["role"] == "assistant",
        _ => {
            kind == "message"
                && last["role"] == "assistant"
                && last["content"].is_null()
                && last["tool_calls"] == json!([])
        }
    };
    let mut turn = messages.pop_if(|last| goes_on(last)).unwrap_or(json!({"role": "assistant", "tool_calls": []}));
    match kind {
        "message" => turn["content"] = text_of(&item["content"])?.into(),
        "reasoning" => {
            turn["reasoning_content"] = Some(text_of(&item["content"])?).filter(|text| !text.is_empty()).into()
        }
        "function_call" => {
            let function = json!({"name": item["name"], "arguments": item["arguments"]});
            let calls = turn["tool_calls"].as_array_mut().expect("a turn starts with a list");
            calls.push(json!({"id": item["call_id"], "type": "function", "function": function}));
        }
        _ => return Err(format!("is of the type `{kind}`, which is not supported")),
    }
    messages.push(turn);
    Ok(())
}

/// Parts among which there is an image are read as a chat's are.
fn content_of(content: &Value) -> Result<Value, String> {
    let has_image = content.as_array().is_some_and(|parts| parts.iter().any(is_image));
    if has_image { Ok(content.clone()) } else { text_of(content).map(Into::into) }
}

/// A text, or a list of parts that each hold one.
fn text_of(content: &Value) -> Result<String, String> {
    let of_part = |part: &Value| match part["text"].as_str().or(part["refusal"].as_str()) {
        Some(text) => Ok(text.to_owned()),
        None => Err(format!("has a part of the type {}, which is not text", part["type"])),
    };
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => parts.iter().map(of_part).collect(),
        _ => Err("must hold a text, or a list of parts".into()),
    }
}
