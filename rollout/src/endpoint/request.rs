//! Reads a request in OpenAI's form. A field is honoured, or is known to change nothing, or is refused.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use stagger_common::image::is_image;
use stagger_common::{Image, Placed};
use stagger_task::Tokenizer;
use stagger_task::data::checked_message;
use stagger_task::vision::parts::Gallery;
use stagger_task::{Demanded, Dialogue, Variables};

use super::{Refusal, translate};
use crate::answer::Reading;
use crate::sampling::Nucleus;

const MAX_ANSWERS: usize = 128;
const MAX_ALTERNATIVES: usize = 20;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
/// The fields that are honoured: by all routes, by a chat, and by a completion.
const OF_ALL: &str = "n stop stop_token_ids max_tokens max_completion_tokens max_output_tokens stream stream_options logprobs \
                      temperature top_p top_k seed response_format return_token_ids";
const OF_CHAT: &str =
    "messages tools tool_choice parallel_tool_calls top_logprobs chat_template_kwargs reasoning_effort";
const OF_COMPLETION: &str = "prompt";
/// Those that are about a client's account, or about how a host caches and queues.
const BESIDE_THE_POINT: &str = "model user metadata store service_tier safety_identifier prompt_cache_key \
                                prompt_cache_retention prompt_cache_options verbosity request_id priority cache_salt";

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Chat,
    Responses,
    Completion,
    /// vLLM's, with ids in and ids out.
    Tokens,
}

#[derive(Clone, PartialEq)]
pub enum Input {
    Chat(Dialogue),
    Text(String),
    Ids(Vec<u32>),
}

/// What the model is asked for.
pub struct Ask {
    pub input: Input,
    pub answers: usize,
    pub max_tokens: Option<usize>,
    /// Besides the model's own.
    pub stop_ids: Vec<u32>,
    pub temperature: Option<f64>,
    pub nucleus: Option<Nucleus>,
    pub seed: Option<u64>,
    pub alternatives: usize,
    pub reading: Reading,
}

impl Ask {
    /// For one answer, sampled as the settings say.
    pub fn new(input: Input, reading: Reading) -> Self {
        let (max_tokens, temperature, nucleus, seed) = (None, None, None, None);
        Self {
            input,
            answers: 1,
            max_tokens,
            stop_ids: Vec::new(),
            temperature,
            nucleus,
            seed,
            alternatives: 0,
            reading,
        }
    }
}

impl Input {
    pub fn images(&self) -> &[Image] {
        if let Self::Chat(dialogue) = self { &dialogue.images } else { &[] }
    }
}

pub fn check_prompt(ids: &[u32], images: &[Image], vocabulary: usize) -> anyhow::Result<()> {
    anyhow::ensure!(!ids.is_empty(), "the prompt is empty");
    let is_known = |id: &u32| (*id as usize) < vocabulary || is_image(*id);
    anyhow::ensure!(
        ids.iter().all(is_known) && Placed::all(ids, images).is_ok(),
        "the model has only {vocabulary} token ids"
    );
    Ok(())
}

/// How the answer is to be given.
#[derive(Clone, Copy)]
pub struct Form {
    pub route: Route,
    pub calls_once: bool,
    pub streams: bool,
    pub streams_usage: bool,
    pub has_logprobs: bool,
    pub has_token_ids: bool,
}

struct Fields(Map<String, Value>);

impl Fields {
    /// A field that is null is absent.
    fn get<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Result<Option<T>, Refusal> {
        let given = self.0.get(name).filter(|value| !value.is_null());
        given
            .map(T::deserialize)
            .transpose()
            .map_err(|error| Refusal::of_field(name, format!("cannot be read: {error}")))
    }

    fn within(&self, name: &str, low: f64, high: f64) -> Result<Option<f64>, Refusal> {
        match self.get::<f64>(name)? {
            Some(value) if !(low..=high).contains(&value) => {
                Err(Refusal::of_field(name, format!("is {value}, and must be from {low} to {high}")))
            }
            value => Ok(value),
        }
    }

    fn count(&self, name: &str, low: usize, high: usize) -> Result<Option<usize>, Refusal> {
        self.within(name, low as f64, high as f64)?;
        self.get(name)
    }

    fn refuse_unsupported(&self, is_chat: bool) -> Result<(), Refusal> {
        let harmless = json!({
            "best_of": [1], "presence_penalty": [0], "frequency_penalty": [0], "repetition_penalty": [1],
            "min_p": [0], "min_tokens": [0], "logit_bias": [{}], "echo": [false], "suffix": [""], "functions": [[]],
            "ignore_eos": [false], "continue_final_message": [false], "add_generation_prompt": [true],
            "include_stop_str_in_output": [false], "include": [[]], "truncation": ["disabled"], "background": [false],
            "tool_choice": ["auto", "none"], "extra_body": [{}],
            "function_call": ["none"], "modalities": [["text"]], "use_beam_search": [false], "length_penalty": [1],
            "skip_special_tokens": [true], "spaces_between_special_tokens": [true], "add_special_tokens": [!is_chat],
            "bad_words": [[]], "documents": [[]], "return_tokens_as_token_ids": [false], "include_reasoning": [true],
        });
        let known = [OF_ALL, if is_chat { OF_CHAT } else { OF_COMPLETION }, BESIDE_THE_POINT];
        let is_known = |name: &str| known.iter().flat_map(|names| names.split(' ')).any(|own| own == name);
        for (name, given) in self.0.iter().filter(|(name, given)| !given.is_null() && !is_known(name)) {
            let is_same = |value: &Value| value == given || (value.is_number() && value.as_f64() == given.as_f64());
            let problem = match harmless[name].as_array() {
                Some(values) if values.iter().any(is_same) => continue,
                Some(values) => format!("is supported only as {}", values[0]),
                None => "is not supported on this route".into(),
            };
            return Err(Refusal::of_field(name, format!("{problem}; leave it out")));
        }
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one text, or a list of texts")]
enum Stop {
    One(String),
    Several(Vec<String>),
}

pub fn read(body: &[u8], route: Route, tokenizer: &Tokenizer) -> Result<(Ask, Form), Refusal> {
    let fields = serde_json::from_slice(body)
        .map_err(|error| Refusal::invalid(format!("the body is no JSON object: {error}")))?;
    let fields = Fields(match route {
        Route::Responses => translate::of_response(fields)?,
        Route::Tokens => translate::of_tokens(fields)?,
        Route::Chat | Route::Completion => fields,
    });
    let is_chat = matches!(route, Route::Chat | Route::Responses);
    fields.refuse_unsupported(is_chat)?;
    let input = if is_chat { Input::Chat(dialogue(&fields, tokenizer)?) } else { prompt(&fields)? };
    let mut stop = match fields.get("stop")? {
        None => Vec::new(),
        Some(Stop::One(text)) => vec![text],
        Some(Stop::Several(texts)) => texts,
    };
    stop.retain(|text| !text.is_empty());
    if stop.len() > MAX_STOPS {
        return Err(Refusal::of_field("stop", format!("has {} texts, and the limit is {MAX_STOPS}", stop.len())));
    }
    if stop.iter().any(|text| text.len() > MAX_STOP_BYTES) {
        return Err(Refusal::of_field(
            "stop",
            format!("has a text of over {MAX_STOP_BYTES} bytes, which is the limit"),
        ));
    }
    let (tools, demanded) = demands(&fields, &input)?;
    // At 0, the likeliest token must still be kept.
    let top_p = fields.within("top_p", 0.0, 1.0)?.filter(|top_p| *top_p < 1.0).map(|top_p| top_p.max(1e-9));
    let top_k = fields.get::<i64>("top_k")?.filter(|top_k| *top_k > 0).map(|top_k| top_k as usize);
    let alternatives = fields.count(if is_chat { "top_logprobs" } else { "logprobs" }, 0, MAX_ALTERNATIVES)?;
    let length = |name| fields.count(name, 1, u32::MAX as usize);
    let ask = Ask {
        input,
        answers: fields.count("n", 1, MAX_ANSWERS)?.unwrap_or(1),
        max_tokens: length("max_output_tokens")?.or(length("max_completion_tokens")?).or(length("max_tokens")?),
        stop_ids: fields.get("stop_token_ids")?.unwrap_or_default(),
        temperature: fields.within("temperature", 0.0, 100.0)?,
        nucleus: Nucleus::of(top_k, top_p),
        seed: fields.get::<i64>("seed")?.map(|seed| seed as u64),
        alternatives: alternatives.unwrap_or(0),
        reading: Reading {
            stop,
            tools,
            calls_once: fields.get("parallel_tool_calls")? == Some(false)
                || fields.get::<Value>("tool_choice")?.is_some_and(|choice| choice.is_object()),
            is_raw: !is_chat,
            demanded,
            ..Reading::default()
        },
    };
    let form = Form {
        route,
        calls_once: ask.reading.calls_once,
        streams: fields.get("stream")? == Some(true),
        streams_usage: fields.get::<Value>("stream_options")?.is_some_and(|options| options["include_usage"] == true),
        has_logprobs: if is_chat { fields.get("logprobs")? == Some(true) } else { alternatives.is_some() },
        has_token_ids: fields.get("return_token_ids")? == Some(true),
    };
    if ask.alternatives > 0 && !form.has_logprobs {
        return Err(Refusal::of_field("top_logprobs", "needs `logprobs` to be true"));
    }
    Ok((ask, form))
}

/// The tools that the model may call, and what its answer must be.
fn demands(fields: &Fields, input: &Input) -> Result<(Vec<Value>, Demanded), Refusal> {
    let format = fields.get::<Value>("response_format")?.unwrap_or(json!({"type": "text"}));
    let json = match (format["type"].as_str(), &format["json_schema"]["schema"]) {
        (Some("text"), _) => None,
        (Some("json_object"), _) => Some(json!({"type": "object"})),
        (Some("json_schema"), schema @ Value::Object(_)) => Some(schema.clone()),
        _ => {
            let problem = "must have the `type` text, json_object, or json_schema with a `schema`";
            return Err(Refusal::of_field("response_format", problem));
        }
    };
    let of_text = Demanded { json, is_strict: format["json_schema"]["strict"] == true, calls: Vec::new() };
    let mut tools = if let Input::Chat(dialogue) = input { dialogue.tools.clone() } else { Vec::new() };
    let choice = fields.get::<Value>("tool_choice")?.unwrap_or("auto".into());
    match (choice.as_str(), &choice["function"]["name"]) {
        (Some("none"), _) => return Ok((Vec::new(), of_text)),
        (Some("auto"), _) if of_text.json.is_none() => return Ok((tools, of_text)),
        // An answer that must be JSON may still be a call instead.
        (Some("auto"), _) => return Ok((tools.clone(), Demanded { calls: tools, ..of_text })),
        (Some("required"), _) => {}
        (None, name @ Value::String(_)) => tools.retain(|tool| tool["function"]["name"] == *name),
        _ => return Err(Refusal::of_field("tool_choice", "must be auto, none, required, or a function with its name")),
    }
    if tools.is_empty() {
        return Err(Refusal::of_field("tool_choice", "asks for a tool that `tools` does not list"));
    }
    Ok((tools.clone(), Demanded { calls: tools, ..Demanded::default() }))
}

fn prompt(fields: &Fields) -> Result<Input, Refusal> {
    let given = fields.get::<Value>("prompt")?.unwrap_or_default();
    // Some clients wrap a single prompt in a list.
    let one = match given.as_array().map(Vec::as_slice) {
        Some([only]) if !only.is_number() => only,
        _ => &given,
    };
    let input =
        one.as_str().map(|text| Input::Text(text.into())).or_else(|| Vec::deserialize(one).ok().map(Input::Ids));
    input.ok_or_else(|| Refusal::of_field("prompt", "must be one text, or one list of token ids"))
}

fn dialogue(fields: &Fields, tokenizer: &Tokenizer) -> Result<Dialogue, Refusal> {
    let messages = fields.get::<Vec<Map<String, Value>>>("messages")?.filter(|messages| !messages.is_empty());
    let messages = messages.ok_or_else(|| Refusal::of_field("messages", "must list at least one message"))?;
    let mut gallery = Gallery::new(tokenizer);
    let checked = |(index, given)| {
        message(given, &mut gallery)
            .map_err(|problem| Refusal::of_field(&format!("messages[{index}]"), format!("cannot be read: {problem:#}")))
    };
    let tools: Vec<Value> = fields.get("tools")?.unwrap_or_default();
    if tools.iter().any(|tool| !tool["function"]["name"].is_string()) {
        return Err(Refusal::of_field("tools", "must each have a `function` with a `name`"));
    }
    let mut variables: Variables = fields.get("chat_template_kwargs")?.unwrap_or_default();
    variables.extend(fields.get::<Value>("reasoning_effort")?.map(|effort| ("reasoning_effort".into(), effort)));
    Ok(Dialogue {
        messages: messages.into_iter().enumerate().map(checked).collect::<Result<_, _>>()?,
        tools,
        variables,
        images: gallery.into_images().map_err(|problem| Refusal::of_field("messages", problem.to_string()))?,
        observed: None,
    })
}

/// As templates take it: its content is text, and its calls' arguments are objects.
fn message(mut given: Map<String, Value>, gallery: &mut Gallery) -> anyhow::Result<Value> {
    given.retain(|_, value| !value.is_null() && *value != json!([]));
    given.entry("content").or_insert("".into());
    // As newer releases of vLLM call it.
    if let Some(thought @ Value::String(_)) = given.get("reasoning").cloned() {
        given.entry("reasoning_content").or_insert(thought);
    }
    let mut message = given.into();
    gallery.take_from(&mut message, || anyhow::bail!("an image has no data URL"))?;
    let mut message = checked_message(message)?;
    if message["role"] == "developer" {
        message["role"] = "system".into();
    }
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        if let Some(text) = arguments.as_str() {
            *arguments = serde_json::from_str(text)?;
        }
    }
    Ok(message)
}
