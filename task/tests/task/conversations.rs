//! Conversations under the small templates in tests/fixtures/templates. Each stands for a kind of real one.

use serde_json::{Value, json};
use stagger_common::Config;
use stagger_task::data::{Reader, Row, Use};
use stagger_task::{Prompt, Tokenizer};

use crate::{FIXTURES, ROOT, model_files};

pub fn tokenizer(template: &str) -> Tokenizer {
    let mut files = model_files(&format!("{FIXTURES}/qwen2"));
    let source = std::fs::read(format!("{ROOT}/tests/fixtures/templates/{template}.jinja")).unwrap();
    files.insert("chat_template.jinja".into(), source);
    Tokenizer::new(&files).unwrap()
}

fn read(tokenizer: &Tokenizer, usage: Use, row: &Value) -> Result<Row, String> {
    let file = tempfile::NamedTempFile::with_suffix(".jsonl").unwrap();
    std::fs::write(&file, row.to_string()).unwrap();
    let reader = Reader { config: &Config::default(), tokenizer, context: 9999, vocabulary: 9999, usage };
    reader
        .read(&file.path().to_str().unwrap().parse().unwrap())
        .map(|(mut rows, _)| rows.remove(0))
        .map_err(|error| format!("{error:#}"))
}

/// Each trajectory's text, with «marks» around what is trained.
fn learned(template: &str, row: Value) -> Vec<String> {
    let tokenizer = tokenizer(template);
    let groups = read(&tokenizer, Use::Imitate, &row).unwrap().groups;
    let text = |group: &stagger_common::TrajectoryGroup| {
        let (trajectory, mut text, mut end) = (&group.samples[0], tokenizer.show(&group.prompt), 0);
        for span in trajectory.trained_spans() {
            let observed = tokenizer.show(&trajectory.tokens[end..span.start]);
            end = span.end;
            text += &format!("{observed}«{}»", tokenizer.show(&trajectory.tokens[span]));
        }
        text.replace("<start>", "").replace("assistant", "A").replace("user", "U")
    };
    groups.iter().map(text).collect()
}

/// The user's and the assistant's turns, in turn.
fn chat(contents: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    roles.zip(contents).map(|(role, content)| json!({"role": role, "content": content})).collect()
}

fn from_python() -> Value {
    serde_json::from_slice(&std::fs::read(format!("{FIXTURES}/chats.json")).unwrap()).unwrap()
}

#[test]
fn values_are_written_as_transformers_writes_them() {
    let (expected, tokenizer) = (from_python(), tokenizer("values"));
    let row = json!({"prompt": chat(&["a"]), "chat_template_kwargs": {"values": expected["values"]}});
    assert_eq!(tokenizer.show(&read(&tokenizer, Use::Complete, &row).unwrap().prompt), expected["written"]);
}

#[test]
fn a_conversation_is_one_trajectory_with_the_ids_that_trl_gives_it() {
    let expected = &from_python()["ten_turns"];
    let groups = read(&tokenizer("marked"), Use::Imitate, &json!({"messages": expected["messages"]})).unwrap().groups;
    assert_eq!(json!(Vec::from_iter(groups.iter().flat_map(|group| group.whole_texts()))), json!([expected["ids"]]));

    let row = json!({"messages": chat(&["a", "b", "c", "d <end> e", "thanks"])});
    assert_eq!(learned("plain", row.clone()), ["U\na<end>\nA\n«b<end>»\nU\nc<end>\nA\n«d <end> e<end>»"]);
    assert_eq!(learned("marked", row), ["U\na<end>\nA\n«b<end>\n»U\nc<end>\nA\n«d <end> e<end>\n»"]);
}

#[test]
fn the_turns_of_a_prompt_are_only_context() {
    let row = json!({"prompt": chat(&["a", "b", "c"]), "completion": "d"});
    assert_eq!(learned("plain", row), ["U\na<end>\nA\nb<end>\nU\nc<end>\nA\n«d<end>»"]);
}

#[test]
fn a_turn_has_its_own_trajectory_only_if_later_text_drops_its_reasoning() {
    let mut messages = chat(&["a", "b", "c", "d", "e", "f"]);
    messages[3]["reasoning_content"] = "so".into();
    assert_eq!(
        learned("forgetful", json!({"messages": messages})),
        [
            "U\na<end>\nA\nb<end>\nU\nc<end>\nA\n«<think>so</think>d<end>»",
            "U\na<end>\nA\n«b<end>»\nU\nc<end>\nA\nd<end>\nU\ne<end>\nA\n«<think></think>f<end>»"
        ]
    );
    let row = read(&tokenizer("plain"), Use::Imitate, &json!({"messages": messages})).unwrap();
    assert!(row.warning.unwrap().contains("reasoning"));
}

#[test]
fn reasoning_is_opened_once_and_learned_even_where_the_template_cuts_it_out() {
    let row = json!({"messages": chat(&["a", "<think>so</think>b", "c", "<think>so</think>d"])});
    assert_eq!(
        learned("opening", row),
        ["U\na<end>\nA\n<think>«so</think>b<end>»", "U\na<end>\nA\nb<end>\nU\nc<end>\nA\n<think>«so</think>d<end>»"]
    );
    assert_eq!(learned("opening", json!({"messages": chat(&["a", "<table>"])})), ["U\na<end>\nA\n«<table><end>»"]);
}

#[test]
fn a_turn_follows_the_prompt_that_the_model_will_be_given_and_ends_with_a_stop_token() {
    let mut messages = chat(&["a", "b", "c", "d"]);
    assert_eq!(learned("wandering", json!({"messages": messages})), ["[a]« b<end>»[c]« d<end>»"]);
    assert_eq!(
        learned("endless", json!({"messages": messages})),
        ["U: a\nA:« b<end>»", "U: a\nA: b\nU: c\nA:« d<end>»"]
    );
    messages.as_array_mut().unwrap().insert(0, json!({"role": "system", "content": "Mind."}));
    assert_eq!(
        learned("wandering", json!({"messages": messages})),
        ["[Mind. a]« b<end>»", "[a] b<end>[Mind. c]« d<end>»"]
    );
}

#[test]
fn tool_calls_are_learned_as_the_template_writes_them_or_refused() {
    let call = json!({"type": "function", "function": {"name": "tide", "arguments": {"port": "<Avon>", "n": 2}}});
    // As a table stores them: every message has every field, and the tools are text.
    let row = json!({"tools": r#"[{"name":"tide"}]"#, "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}], "tool_calls": null},
        {"role": "assistant", "content": null, "tool_calls": [call]},
        {"role": "tool", "content": "low", "tool_calls": null},
        {"role": "assistant", "content": "Low.", "tool_calls": null},
    ]});
    let expected = "system\n{\"name\": \"tide\"}\n<end>\nU\na<end>\nA\n\
                    «<call>tide {\"port\": \"<Avon>\", \"n\": 2}</call><end>»\ntool\nlow<end>\nA\n«Low.<end>»";
    assert_eq!(learned("plain", row.clone()), [expected]);
    assert!(read(&tokenizer("marked"), Use::Imitate, &row).unwrap_err().contains("`tool_calls` of message 2"));
}

#[test]
fn a_row_s_variables_reach_the_template_for_every_use() {
    let row = json!({"question": "a", "answer": "1", "chosen": "b", "rejected": "c", "tools": [{"name": "tide"}],
                     "chat_template_kwargs": {"terse": true}});
    let plain = tokenizer("plain").with_variables(&r#"{"terse": false}"#.parse().unwrap());
    for usage in [Use::Complete, Use::Score, Use::Imitate, Use::Rank] {
        let Row { prompt, groups, warning, .. } = read(&plain, usage, &row).unwrap();
        let text = plain.show(groups.first().map_or(&prompt, |group| &group.prompt));
        assert!(text.contains("tide") && text.contains("Be brief.") && warning.is_none(), "{usage:?}: {text}");
    }
    assert!(read(&tokenizer("marked"), Use::Score, &row).unwrap().warning.unwrap().contains("`tools`"));
    let row = json!({"question": "a", "chat_template_kwargs": "terse"});
    assert!(read(&plain, Use::Complete, &row).unwrap_err().contains("`chat_template_kwargs` must be an object"));
}

#[test]
fn a_sentencepiece_model_gets_no_space_before_its_answer() {
    let space = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    let stop = json!({"id": 0, "content": "<end>", "special": true, "single_word": false, "lstrip": false,
                      "rstrip": false, "normalized": false});
    let model = json!({"type": "BPE", "vocab": {"<end>": 0, "▁": 1, "a": 2, "b": 3, "[": 4, "]": 5}, "merges": []});
    let template =
        "{% for m in messages %}{{ m.content + '<end>' if loop.index is even else '[' + m.content + ']' }}{% endfor %}";
    let files = [
        ("tokenizer.json", json!({"added_tokens": [stop], "pre_tokenizer": space, "model": model})),
        ("tokenizer_config.json", json!({"eos_token": "<end>", "chat_template": template})),
    ];
    let files = std::collections::BTreeMap::from(files.map(|(name, json)| (name.to_owned(), json.to_string())));
    let tokenizer = Tokenizer::new(&files).unwrap();
    assert_eq!(tokenizer.encode(&Prompt::Text("b".into())).unwrap(), [1, 3]);
    for row in [json!({"prompt": "a", "completion": "b"}), json!({"messages": chat(&["a", "b"])})] {
        assert_eq!(read(&tokenizer, Use::Imitate, &row).unwrap().groups[0].samples[0].tokens, [3, 0], "{row}");
    }
}

#[test]
fn every_turn_follows_its_whole_generation_prompt() {
    let template = "{% for m in messages %}{{ m.role }}:{{ '!' if loop.last and m.role == 'assistant' }}\
                    {{ m.content }}<end>{% endfor %}{{ 'assistant:!' if add_generation_prompt }}";
    let mut files = model_files(&format!("{FIXTURES}/qwen2"));
    files.insert("chat_template.jinja".into(), template.into());
    let tokenizer = Tokenizer::new(&files).unwrap();
    let groups = read(&tokenizer, Use::Imitate, &json!({"messages": chat(&["a", "b", "c", "d"])})).unwrap().groups;
    assert_eq!(
        Vec::from_iter(groups.iter().map(|group| tokenizer.show(&group.prompt))),
        ["user:a<end>assistant:!", "user:a<end>assistant:b<end>user:c<end>assistant:!"]
    );
}

#[test]
fn words_that_stand_in_two_parts_of_a_turn_mislead_nothing() {
    let mut messages = chat(&["a", "I will check the tide.", "c", "d"]);
    messages[1]["unwritten"] = "<end>".into();
    let expected = "U\na<end>\nA\n«I will check the tide.<end>»\nU\nc<end>\nA\n«d<end>»";
    assert_eq!(learned("plain", json!({"messages": messages})), [expected]);

    messages[1]["reasoning_content"] = "the tide".into();
    assert!(learned("forgetful", json!({"messages": messages}))[0].contains("«<think>the tide</think>"));
    let warning = |row| read(&tokenizer("plain"), Use::Imitate, &row).unwrap().warning.unwrap();
    assert!(warning(json!({"messages": messages})).contains("reasoning"));

    messages[1]["reasoning_content"].take();
    messages[1]["tool_calls"] = json!([{"function": {"name": "tide", "arguments": "{\"n\": 2}"}}]);
    assert!(
        read(&tokenizer("marked"), Use::Imitate, &json!({"messages": messages})).unwrap_err().contains("`tool_calls`")
    );
    assert!(warning(json!({"messages": messages})).contains("`arguments` are text"));

    let row = json!({"messages": chat(&["a", "<think></think>b"])});
    assert_eq!(learned("opening", row), ["U\na<end>\nA\n<think>«</think>b<end>»"]);
}
