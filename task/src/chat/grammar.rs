//! Holds an answer to a JSON schema, or to calls of tools, through llguidance.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::{CallFormat, Chat};

/// What an answer must be, after any thinking. With both fields it may be either.
#[derive(Clone, Debug, Default)]
pub struct Demanded {
    /// JSON of this schema.
    pub json: Option<Value>,
    /// A keyword of that schema which cannot be enforced is an error. Otherwise it is left out.
    pub is_strict: bool,
    /// Calls of these tools, which are given by their schemas.
    pub calls: Vec<Value>,
}

/// The tokens that may follow those that it has accepted.
#[derive(Clone)]
pub struct Grammar {
    matcher: Matcher,
    stop_ids: Arc<[u32]>,
    vocabulary: usize,
    is_stuck: bool,
}

impl Grammar {
    /// Takes the token, if it may come next.
    pub fn accepts(&mut self, token: u32) -> bool {
        if self.stop_ids.contains(&token) {
            return self.is_whole();
        }
        let may_follow = !self.matcher.is_stopped() && (token as usize) < self.vocabulary;
        may_follow && self.matcher.try_consume_tokens(&[token]).is_ok_and(|taken| taken == 1)
    }

    /// If the model has no token to go on with, it is stuck, and can only stop.
    pub fn allowed(&mut self) -> Vec<u32> {
        let mask = self.matcher.compute_mask_or_eos().map(|mask| mask.to_list());
        let mut allowed = mask.unwrap_or_default();
        allowed.retain(|id| !self.stop_ids.contains(id));
        self.is_stuck = allowed.is_empty() && !self.is_whole();
        if self.is_stuck || self.is_whole() {
            allowed.extend(&*self.stop_ids);
        }
        allowed
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck
    }

    fn is_whole(&mut self) -> bool {
        self.matcher.is_accepting().unwrap_or(false)
    }
}

impl Chat {
    /// Nothing, if nothing is demanded. With `calls_once` an answer has no more than one call.
    pub fn grammar(&self, demanded: &Demanded, calls_once: bool, starts_in_thought: bool) -> Result<Option<Grammar>> {
        if demanded.json.is_none() && demanded.calls.is_empty() {
            return Ok(None);
        }
        let factory = self.grammars.get_or_init(|| self.factory()).as_ref().map_err(|cause| anyhow!("{cause:#}"))?;
        let mut answers = Vec::from_iter(demanded.json.iter().map(|schema| of_schema(schema, !demanded.is_strict)));
        let tools = Vec::from_iter(demanded.calls.iter().map(|tool| Tool::new(&tool["function"], factory)));
        answers.extend((!tools.is_empty()).then(|| self.format.calls_rule(&tools, calls_once)));
        let can_think = self.tokenizer.id_of("<think>").is_some_and(|id| self.is_text(id, false));
        let may_think = if can_think && self.format != CallFormat::Bare { r#"("<think>" thought)?"# } else { "" };
        let thinking = if starts_in_thought { "thought" } else { may_think };
        let mut opening = format!("{thinking} SPACE?");
        if self.format == CallFormat::Harmony {
            opening = r#"("<|channel|>analysis<|message|>" analysis "<|start|>assistant")? "<|channel|>""#.into();
            demanded
                .json
                .iter()
                .for_each(|_| answers[0].insert_str(0, r#""final" " <|constrain|>json"? "<|message|>" "#));
        }
        let lark = format!("start: {opening} ({})\n{RULES}", answers.join(" | "));
        let parser = factory.create_parser(TopLevelGrammar::from_lark(lark));
        // The library goes on to quote the whole grammar.
        let first_line = |cause: anyhow::Error| anyhow!("{}", cause.to_string().lines().next().unwrap_or_default());
        let parser = parser.map_err(first_line).context("an answer cannot be held to this schema")?;
        Ok(Some(Grammar {
            matcher: Matcher::new(Ok(parser)),
            stop_ids: self.tokenizer.stop_ids().into(),
            vocabulary: factory.tok_env().tok_trie().vocab_size(),
            is_stuck: false,
        }))
    }

    /// A grammar is about the text that a client is shown, so a call's markers count by their spelling.
    fn factory(&self) -> Result<ParserFactory> {
        let stop = *self.tokenizer.stop_ids().first().context("the model names no stop token")?;
        let mut spellings = self.tokenizer.spellings()?;
        for (id, bytes) in (0..).zip(&mut spellings) {
            let is_text = self.is_text(id, true) && !self.tokenizer.stop_ids().contains(&id);
            match bytes.first() == Some(&TokTrie::SPECIAL_TOKEN_MARKER) && bytes.len() > 1 {
                true if is_text => drop(bytes.remove(0)),
                false if !is_text => bytes.insert(0, TokTrie::SPECIAL_TOKEN_MARKER),
                _ => {}
            }
        }
        let trie = TokTrie::from(&TokRxInfo::new(spellings.len() as u32, stop), &spellings);
        let mut factory = ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))?;
        factory.quiet();
        Ok(factory)
    }
}

/// White space is short, since a model that is lost may write nothing else.
const RULES: &str = r#"
SPACE: /[ \n]{1,2}/
thought[lazy]: /(?s:.*)<\/think>/
analysis[lazy]: /(?s:.*)<\|end\|>/
text[lazy]: /(?s:.*)<\/parameter>/
"#;

/// A `lenient` schema may have keywords that cannot be enforced, and those are left out.
fn of_schema(schema: &Value, lenient: bool) -> String {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({}) };
    schema["x-guidance"] =
        json!({"whitespace_pattern": r"[\x20\x0A\x09]{1,20}", "lenient": lenient, "coerce_one_of": true});
    format!("%json {schema}")
}

/// In Lark, as in JSON.
fn literal(text: &str) -> String {
    json!(text).to_string()
}

struct Tool<'a> {
    name: &'a str,
    /// The schema of an object.
    arguments: Value,
}

impl<'a> Tool<'a> {
    /// It takes no other arguments than those that it lists. Frameworks write schemas that are no JSON Schema, as with the
    /// type `any`, and an argument that has such a one is held only to its type.
    fn new(function: &'a Value, factory: &ParserFactory) -> Self {
        let given = &function["parameters"];
        let mut arguments = Some(given.clone()).filter(Value::is_object).unwrap_or(json!({}));
        arguments["type"] = "object".into();
        if given["properties"].is_object() && given["additionalProperties"].is_null() {
            arguments["additionalProperties"] = false.into();
        }
        let compiles = |schema: &Value| {
            factory.create_parser(TopLevelGrammar::from_lark(format!("start: {}", of_schema(schema, true)))).is_ok()
        };
        if !compiles(&arguments) {
            let usable = |own: &Value| {
                let plainer = [own.clone(), json!({"type": own["type"]})];
                plainer.into_iter().find(|own| compiles(&alone(own, given))).unwrap_or(json!({}))
            };
            let listed = || given["properties"].as_object().into_iter().flatten();
            let properties = Value::from_iter(listed().map(|(key, own)| (key.clone(), usable(own))));
            let required =
                Value::from_iter(listed().map(|(key, _)| key.as_str()).filter(|key| is_required(given, key)));
            arguments = json!({
                "type": "object", "properties": properties, "required": required, "additionalProperties": listed().count() == 0,
                "$defs": definitions(given),
            });
        }
        Self { name: function["name"].as_str().unwrap_or_default(), arguments }
    }
}

fn definitions(schema: &Value) -> Value {
    schema.get("$defs").cloned().unwrap_or(json!({}))
}

/// One argument's `own` schema, with whatever of the `whole` it refers to.
fn alone(own: &Value, whole: &Value) -> Value {
    json!({"allOf": [own], "$defs": definitions(whole)})
}

fn is_required(schema: &Value, key: &str) -> bool {
    schema["required"].as_array().is_some_and(|keys| keys.contains(&key.into()))
}

impl CallFormat {
    /// Calls of these `tools`, as [`Self::parse`] reads them.
    fn calls_rule(self, tools: &[Tool], calls_once: bool) -> String {
        let any = |rule: &dyn Fn(&str, &Value) -> String| {
            format!("({})", Vec::from_iter(tools.iter().map(|tool| rule(tool.name, &tool.arguments))).join(" | "))
        };
        let object = |key: &str| {
            let head = |name: &str| literal(&format!(r#"{{"name": {}, "{key}": "#, json!(name)));
            any(&|name, schema| format!(r#"{} {} "}}""#, head(name), of_schema(schema, true)))
        };
        let several =
            |call: String, between: &str| if calls_once { call } else { format!("{call} ({between} {call})*") };
        let list = || format!(r#"" "? "[" {} "]""#, several(object("arguments"), r#"", ""#));
        let tagged = |call: String| several(format!(r#""<tool_call>\n" {call} "\n</tool_call>""#), r#""\n""#);
        match self {
            Self::Tagged => tagged(object("arguments")),
            Self::Parameters => tagged(any(&parameters_rule)),
            Self::Bare => object("parameters"),
            Self::Harmony => any(&|name, schema| {
                let header = literal(&format!("commentary to=functions.{name}"));
                format!(r#"{header} " "? "<|constrain|>"? "json<|message|>" {}"#, of_schema(schema, true))
            }),
            Self::Listed => format!(r#""<|tool_call|>" {} "<|/tool_call|>"?"#, list()),
            Self::Mistral => {
                let named =
                    any(&|name, schema| format!("{} {}", literal(&format!("{name}[ARGS]")), of_schema(schema, true)));
                format!(r#""[TOOL_CALLS]" ({} | {})"#, list(), several(named, r#""[TOOL_CALLS]""#))
            }
        }
    }
}

/// A text stands as it is between its tags, and any other value as JSON.
fn parameters_rule(name: &str, schema: &Value) -> String {
    let mut rule = literal(&format!("<function={name}>\n"));
    for (key, own) in schema["properties"].as_object().into_iter().flatten() {
        let choices = own["enum"]
            .as_array()
            .and_then(|all| all.iter().map(|own| own.as_str().map(literal)).collect::<Option<Vec<_>>>());
        let may_be_text = |own: &Value| {
            own["type"] == "string" || own["type"].as_array().is_some_and(|types| types.contains(&"string".into()))
        };
        let value = match choices {
            Some(choices) => format!(r#"({}) "\n</parameter>""#, choices.join(" | ")),
            None if own["anyOf"].as_array().into_iter().flatten().chain([own]).any(may_be_text) => "text".into(),
            None => format!(r#"{} "\n</parameter>""#, of_schema(&alone(own, schema), true)),
        };
        let times = if is_required(schema, key) { "" } else { "?" };
        rule += &format!(r#" ({} {value} "\n"){times}"#, literal(&format!("<parameter={key}>\n")));
    }
    rule + r#" "</function>""#
}
