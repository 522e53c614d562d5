//! A sampled conversation: tool calls in each format, and how its ids grow from turn to turn.

use serde_json::{Value, json};
use stagger_common::Config;
use stagger_task::programs::Programs;
use stagger_task::{CallFormat, Chat, Dialogue, Exchange, ToolCall};

use crate::conversations::tokenizer;
use crate::{FIXTURES, ROOT};

fn tools() -> Vec<Value> {
    let properties = json!({"n": {"type": "integer"}, "text": {"type": "string"}});
    vec![json!({"type": "function", "function": {"name": "say", "parameters": {"properties": properties}}})]
}

pub fn calling(style: &str) -> Chat {
    Chat::new(tokenizer("calling").with_variables(&json!({"style": style}).to_string().parse().unwrap()))
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// The model is asked "Q" and writes `written`, a token for each character, which is not how its text would be tokenized.
/// Gives the text that is added to its ids once the history is `echo` of its answer and then `next`.
fn added(chat: &Chat, written: &str, stops: bool, echo: impl Fn(Value) -> Value, next: Value) -> Option<String> {
    let mut dialogue = Dialogue { messages: vec![message("user", "Q")], tools: tools(), ..Dialogue::default() };
    let each = written.chars().flat_map(|c| chat.tokenizer.encode_rendered(&c.to_string()).unwrap());
    let sampled = each.chain(stops.then_some(chat.tokenizer.stop_ids()[0])).collect();
    let said = chat.format.parse(written, &dialogue.tools, false);
    let mut answer = message("assistant", &said.content);
    if !said.calls.is_empty() {
        answer["tool_calls"] = said.calls.iter().map(|call| call.in_message("id")).collect();
    }
    let last = Exchange { asked: dialogue.messages.clone(), prompt: chat.render(&dialogue).unwrap(), sampled, answer };
    dialogue.messages.extend([echo(last.answer.clone()), next]);
    let ids = chat.extension(&last, &dialogue, &chat.render(&dialogue).unwrap()).unwrap()?;
    Some(chat.tokenizer.show(&ids))
}

#[test]
fn a_call_is_read_in_each_format_and_its_reply_is_followed_by_the_assistant_s_header() {
    let call = ToolCall { name: "say".into(), arguments: json!({"n": 7, "text": "42"}) };
    for (style, format, written) in [
        ("", CallFormat::Tagged, r#"Hm. <tool_call>{"name":"say","arguments":{"n":7,"text":"42"}}</tool_call>"#),
        (
            "parameters",
            CallFormat::Parameters,
            "<tool_call>\n<function=say>\n<parameter=n>\n7\n</parameter>\n<parameter=text>\n42\n</parameter>\n</function>\n</tool_call>",
        ),
        ("bare", CallFormat::Bare, r#"<|python_tag|>{"name": "say", "parameters": {"n": 7, "text": "42"}}"#),
        ("mistral", CallFormat::Mistral, r#"[TOOL_CALLS]say[ARGS]{"n": 7, "text": "42"}"#),
        ("mistral", CallFormat::Mistral, r#"[TOOL_CALLS] [{"name": "say", "arguments": {"n": 7, "text": "42"}}]"#),
        (
            "listed",
            CallFormat::Listed,
            r#"<|tool_call|>[{"name": "say", "arguments": "{\"n\": 7, \"text\": \"42\"}"}]"#,
        ),
    ] {
        let chat = calling(style);
        assert_eq!(chat.format, format);
        let said = format.parse(written, &tools(), false);
        assert_eq!(said.calls, std::slice::from_ref(&call), "{written}");
        // A stream never shows text that turns out to be part of the call.
        assert!((0..=written.len()).all(|end| format.sure_content(&written[..end]) <= said.content.len()), "{written}");
        let after = added(&chat, written, true, |same| same, message("tool", "R"));
        assert_eq!(after.as_deref(), Some("\n<start>tool\nR<end>\n<start>assistant\n"), "{written}");
    }
}

#[test]
fn a_malformed_call_is_named_and_one_in_thought_or_in_an_argument_is_none() {
    let parse = |text: &str| CallFormat::Tagged.parse(text, &tools(), false);
    for text in ["<tool_call>{\"name\": </tool_call>", "<tool_call>{}</tool_call>", "<tool_call>{\"name\": \"say\"} x"]
    {
        let said = parse(text);
        assert!(said.calls.is_empty() && said.malformed.is_some() && said.content == text, "{said:?}");
    }
    let call = r#"<tool_call>{"name": "say", "arguments": {"text": "</tool_call><tool_call></think>"}}</tool_call>"#;
    let simple = r#"<tool_call>{"name": "say"}</tool_call>"#;
    assert_eq!(parse(&format!("{call}\n{simple}")).calls.len(), 2);
    assert_eq!(parse(&format!("<think>{simple}</think>{call}")).calls.len(), 1);
    for said in [parse(&format!("<think>{simple}")), CallFormat::Bare.parse(r#"{"name": "Ada"}"#, &tools(), false)] {
        assert!(said.calls.is_empty() && said.malformed.is_none(), "{said:?}");
    }
}

#[test]
fn the_ids_go_on_unless_the_agent_or_the_template_has_changed_the_history() {
    let (chat, question) = (calling(""), || message("user", "more"));
    let next = "\n<start>user\nmore<end>\n<start>assistant\n";
    for written in ["the sum", " the sum \n", ""] {
        assert_eq!(added(&chat, written, true, |same| same, question()).as_deref(), Some(next), "{written:?}");
        // A turn that was cut is closed by the template's stop token, which the model only observes.
        let cut = (!written.is_empty()).then(|| added(&chat, written, false, |same| same, question()));
        assert!(cut.is_none_or(|cut| cut == Some(format!("<end>{next}"))), "{written:?}");
    }
    assert_eq!(added(&chat, "the sum", true, |_| message("assistant", "a sum"), question()), None);
    let thought = "<think>hm</think>the sum";
    assert_eq!(added(&chat, thought, true, |same| same, question()), None);
    assert!(added(&chat, thought, true, |same| same, message("tool", "R")).is_some());
}

#[test]
fn a_template_without_tools_is_given_them_in_its_messages() {
    let chat = Chat::new(tokenizer("forgetful"));
    let asked = Dialogue { messages: vec![message("user", "Q")], tools: tools(), ..Dialogue::default() };
    assert!(chat.render(&asked).unwrap().contains(r#"{"name": "say", "parameters""#));
    let after = added(&chat, r#"<tool_call>{"name":"say"}</tool_call>"#, true, |same| same, message("tool", "R"));
    assert_eq!(after.unwrap(), "\n<start>user\n<tool_response>\nR\n</tool_response><end>\n<start>assistant\n");
}

#[test]
fn tools_are_described_as_transformers_describes_them() {
    let stored: Value = serde_json::from_slice(&std::fs::read(format!("{FIXTURES}/episodes.json")).unwrap()).unwrap();
    let tools = ["search", "move", "now"].map(|name| format!("python:{ROOT}/tests/fixtures/tools.py:{name}"));
    let found =
        Programs::load(&Config { tools: tools.join(" + ").parse().unwrap(), ..Config::default() }).unwrap().found;
    // As text, since the order of the fields reaches the model too.
    assert_eq!(json!(found.tools).to_string(), stored["schemas"].to_string());
}

#[test]
fn an_unquoted_argument_has_the_type_that_its_schema_allows() {
    let (text, none, number) = (json!({"type": "string"}), json!({"type": "null"}), json!({"type": "number"}));
    for (schema, written, expected) in [
        (json!({"anyOf": [text, none]}), "42", json!("42")),
        (json!({"anyOf": [text, none]}), "None", json!(null)),
        (json!({"type": "string", "nullable": true}), "null", json!(null)),
        (json!({"type": ["string", "null"]}), "True", json!("True")),
        (json!({"type": "string"}), "None", json!("None")),
        (json!({"oneOf": [text, {"type": "integer"}]}), "42", json!(42)),
        (json!({"oneOf": [text, {"type": "integer"}]}), "4.5", json!("4.5")),
        (json!({"anyOf": [text, number]}), "3.10", json!("3.10")),
        (json!({"anyOf": [number, none]}), "3.10", json!(3.1)),
        (json!({"enum": ["1", 2]}), "1", json!("1")),
        (json!({"enum": ["1", 2]}), "2", json!(2)),
        (json!({"const": "7"}), "7", json!("7")),
        (json!({"allOf": [{"$ref": "#/$defs/Code"}]}), "[1]", json!("[1]")),
        (json!({"$ref": "#/$defs/Loop"}), "1", json!(1)),
        (json!({"anyOf": [text, {"type": "array"}]}), "[1]", json!([1])),
        (json!({}), "\"a\"", json!("\"a\"")),
        (json!({}), "False", json!(false)),
    ] {
        let again = json!({"$ref": "#/$defs/Loop"});
        let parameters =
            json!({"properties": {"x": schema}, "$defs": {"Code": text, "Loop": {"anyOf": [again, again]}}});
        let tools = [json!({"function": {"name": "say", "parameters": parameters}})];
        let call = format!("<tool_call><function=say><parameter=x>\n{written}\n</parameter></function></tool_call>");
        assert_eq!(CallFormat::Parameters.parse(&call, &tools, false).calls[0].arguments["x"], expected, "{schema}");
    }
}

#[test]
fn two_calls_get_their_replies_under_a_template_that_takes_one() {
    let chat = calling("bare");
    let written = r#"{"name": "say", "parameters": {"n": 1}}; {"name":"say","parameters":{"n":2}}"#;
    assert_eq!(chat.format.parse(written, &tools(), false).calls.len(), 2);
    let after = added(&chat, written, true, |same| same, message("tool", "R"));
    assert_eq!(after.as_deref(), Some("\n<start>tool\nR<end>\n<start>assistant\n"));
}
