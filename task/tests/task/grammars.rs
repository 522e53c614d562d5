//! Answers that a grammar holds to a schema, drawn by a model that knows nothing.

use serde_json::{Value, json};
use stagger_common::random::Seed;
use stagger_task::{Chat, Demanded};

use crate::turns::calling;

pub fn tools() -> Vec<Value> {
    let properties = json!({
        "n": {"type": "integer", "minimum": 3, "maximum": 70},
        "unit": {"type": "string", "enum": ["m", "km"]},
        "to": {"$ref": "#/$defs/pair"},
    });
    let pair = json!({"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2});
    let walk = json!({"properties": properties, "required": ["n", "unit"], "$defs": {"pair": pair}});
    let functions =
        [json!({"name": "walk", "parameters": walk}), json!({"name": "walk_back", "parameters": {"properties": {}}})];
    functions.map(|function| json!({"type": "function", "function": function})).into()
}

/// Each token is any of those that are allowed. No other is accepted.
pub fn any_answer(chat: &Chat, demanded: &Demanded, calls_once: bool, seed: u64) -> String {
    let mut grammar = chat.grammar(demanded, calls_once, false).unwrap().unwrap();
    let mut ids = Vec::new();
    loop {
        let allowed = grammar.allowed();
        let bits = Seed::new(seed).bits(ids.len() as u64) as usize;
        let (token, other) = (allowed[bits % allowed.len()], (bits >> 32) as u32 % 400);
        assert!(allowed.contains(&other) || !grammar.accepts(other));
        assert!(grammar.accepts(token) && !grammar.is_stuck() && ids.len() < 5000);
        if chat.tokenizer.stop_ids().contains(&token) {
            return chat.tokenizer.show(&ids);
        }
        ids.push(token);
    }
}

#[test]
fn a_forced_call_is_read_back_in_every_format_with_arguments_that_fit_its_schema() {
    let demanded = Demanded { calls: tools(), ..Demanded::default() };
    for style in ["", "parameters", "bare", "mistral", "listed"] {
        let (chat, mut walks) = (calling(style), 0);
        for seed in 0..20 {
            let text = any_answer(&chat, &demanded, seed % 2 == 0, seed);
            let said = chat.format.parse(&text, &tools(), false);
            assert!(said.calls.len() == 1 || (said.calls.len() > 1 && seed % 2 == 1), "{text:?} is {said:?}");
            for call in said.calls {
                let Value::Object(given) = &call.arguments else { panic!("{text:?}") };
                let to = given.get("to").map(|to| serde_json::from_value::<[bool; 2]>(to.clone()));
                let is_walk = call.name == "walk"
                    && given["n"].as_u64().is_some_and(|n| (3..=70).contains(&n))
                    && (given["unit"] == "m" || given["unit"] == "km")
                    && to.is_none_or(|to| to.is_ok());
                assert!(is_walk || (call.name == "walk_back" && given.is_empty()), "{text:?}");
                walks += usize::from(is_walk);
            }
        }
        assert!(walks > 3, "{style}");
    }
}

#[test]
fn a_grammar_takes_what_a_model_would_write_and_lets_it_stop_only_at_the_end() {
    let say = json!({"name": "say", "parameters": {"properties": {"text": {"type": "string"}}}});
    let demanded =
        Demanded { json: Some(json!({"type": "integer"})), is_strict: true, calls: vec![json!({"function": say})] };
    for (style, starts_in_thought, text) in [
        ("", false, "<tool_call>\n{\"name\": \"say\", \"arguments\": {\"text\": \"é </tool_call>\"}}\n</tool_call>"),
        (
            "parameters",
            false,
            "<tool_call>\n<function=say>\n<parameter=text>\na\n\"b\n</parameter>\n</function>\n</tool_call>",
        ),
        ("", true, "Is it <b>?\n</think>\n\n7"),
    ] {
        let chat = calling(style);
        let mut grammar = chat.grammar(&demanded, false, starts_in_thought).unwrap().unwrap();
        let stop = chat.tokenizer.stop_ids()[0];
        for id in chat.tokenizer.encode_rendered(text).unwrap() {
            assert!(!grammar.accepts(stop) && grammar.accepts(id), "{} of {text:?}", chat.tokenizer.name_of(id));
        }
        assert!(grammar.accepts(stop), "{text:?}");
    }
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_by_its_keyword_only_if_it_is_strict() {
    let json = Some(json!({"type": "array", "uniqueItems": true}));
    let grammar =
        |is_strict| calling("").grammar(&Demanded { json: json.clone(), is_strict, calls: Vec::new() }, false, false);
    let error = format!("{:#}", grammar(true).err().unwrap());
    assert!(error.contains("uniqueItems") && !error.contains('\n') && grammar(false).is_ok(), "{error}");
}

#[test]
fn a_tool_whose_schema_is_no_json_schema_is_held_to_as_much_of_it_as_is() {
    let properties = json!({
        "list": {"type": "array", "items": {"type": "any"}},
        "code": {"type": "string", "pattern": "^(?!x).*$"},
        "n": {"type": "integer", "maximum": 5},
    });
    let parameters = json!({"properties": properties, "required": ["list", "code", "n", "unlisted"]});
    let demanded =
        Demanded { calls: vec![json!({"function": {"name": "odd", "parameters": parameters}})], ..Demanded::default() };
    let chat = calling("");
    let takes = |arguments: &str| {
        let text = format!("<tool_call>\n{{\"name\": \"odd\", \"arguments\": {arguments}}}\n</tool_call>");
        let mut grammar = chat.grammar(&demanded, false, false).unwrap().unwrap();
        chat.tokenizer.encode_answer(&text).unwrap().into_iter().all(|id| grammar.accepts(id))
    };
    assert!(takes(r#"{"list": [1, "a"], "code": "y", "n": 5}"#));
    assert!(!takes(r#"{"list": 1, "code": "y", "n": 5}"#) && !takes(r#"{"list": [], "code": "y", "n": 6}"#));
}
