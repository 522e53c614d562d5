//! Conversations under the small templates in tests/fixtures/templates. Each stands for a kind of real one.

use serde_json::{Value, json};
use stagger_common::Config;
use stagger_common::config::Unseen;
use stagger_task::data::{Reader, Row, Use};
use stagger_task::{Prompt, Tokenizer};

use crate::{FIXTURES, ROOT, model_files};

pub fn tokenizer(template: &str) -> Tokenizer {
    with_template(&std::fs::read_to_string(format!("{ROOT}/tests/fixtures/templates/{template}.jinja")).unwrap())
}

fn with_template(source: &str) -> Tokenizer {
    let mut files = model_files(&format!("{FIXTURES}/qwen2"));
    files.insert("chat_template.jinja".into(), source.into());
    Tokenizer::new(&files).unwrap()
}

pub fn read(tokenizer: &Tokenizer, usage: Use, row: &Value) -> Result<Row, String> {
    read_with(&Config::default(), tokenizer, usage, row)
}

/// The refusal of a row that the model cannot be shown whole. It is only a warning for one who allows that.
fn unseen(template: &str, usage: Use, row: &Value) -> String {
    let (tokenizer, mut config) = (tokenizer(template), Config::default());
    config.prompts.unseen = Unseen::Drop;
    let warning = read_with(&config, &tokenizer, usage, row).unwrap().warning.unwrap();
    let refusal = read(&tokenizer, usage, row).unwrap_err();
    assert!(refusal.contains(warning) && refusal.contains("prompts.unseen=drop"), "{refusal}");
    refusal
}

fn read_with(config: &Config, tokenizer: &Tokenizer, usage: Use, row: &Value) -> Result<Row, String> {
    let file = tempfile::NamedTempFile::with_suffix(".jsonl").unwrap();
    std::fs::write(&file, row.to_string()).unwrap();
    let reader = Reader { config, tokenizer, context: 9999, vocabulary: 9999, usage };
    reader
        .read(&file.path().to_str().unwrap().parse().unwrap())
        .map(|(mut rows, _)| rows.remove(0))
        .map_err(|error| format!("{error:#}"))
}

/// Each trajectory's text, with «marks» around what is trained.
fn learned(template: &str, row: Value) -> Vec<String> {
    learned_with(&tokenizer(template), row)
}

fn learned_with(tokenizer: &Tokenizer, row: Value) -> Vec<String> {
    let groups = read(tokenizer, Use::Imitate, &row).unwrap().groups;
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
pub fn chat(contents: &[&str]) -> Value {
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
    assert!(unseen("plain", Use::Imitate, &json!({"messages": messages})).contains("reasoning"));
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
        assert!(unseen("marked", usage, &row).contains("`tools`"));
        let text = plain.show(groups.first().map_or(&prompt, |group| &group.prompt));
        assert!(text.contains("tide") && text.contains("Be brief.") && warning.is_none(), "{usage:?}: {text}");
    }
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
    let tokenizer = with_template(template);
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
    assert!(unseen("plain", Use::Imitate, &json!({"messages": messages})).contains("reasoning"));

    messages[1]["reasoning_content"].take();
    messages[1]["tool_calls"] = json!([{"function": {"name": "tide", "arguments": "{\"n\": 2}"}}]);
    assert!(
        read(&tokenizer("marked"), Use::Imitate, &json!({"messages": messages})).unwrap_err().contains("`tool_calls`")
    );

    let row = json!({"messages": chat(&["a", "<think></think>b"])});
    assert_eq!(learned("opening", row), ["U\na<end>\nA\n<think>«</think>b<end>»"]);
}

#[test]
fn a_call_is_learned_alike_in_each_form_that_it_is_stored_in() {
    let function = json!({"name": "tide", "arguments": {"n": 2}});
    let as_text = json!({"name": "tide", "arguments": "{\"n\":2}"});
    let call = json!({"type": "function", "function": function});
    let schema = json!({"name": "tide", "parameters": {}});
    let row = |field: &str, calls: Value, role: &str, tools: Value| {
        let mut row = tools;
        let turn = json!({"role": "assistant", "content": null, field: calls});
        let last = json!({"role": "assistant", "content": "b", "tool_calls": []});
        row["messages"] = json!([chat(&["a"])[0], turn, {"role": role, "content": {"m": 3}}, last]);
        row
    };
    let expected = "system\n{\"type\": \"function\", \"function\": {\"name\": \"tide\", \"parameters\": {}}}\n<end>\n\
                    U\na<end>\nA\n«<call>tide {\"n\": 2}</call><end>»\ntool\n{\"m\": 3}<end>\nA\n«b<end>»";
    let tools = json!({"tools": [json!({"type": "function", "function": schema}).to_string()]});
    for calls in [
        json!([call]),
        json!([call]).to_string().into(),
        json!([call.to_string()]),
        call.clone(),
        json!([{"function": as_text}]),
        json!([{"function": {"name": "tide", "parameters": {"n": 2}}}]),
    ] {
        assert_eq!(learned("plain", row("tool_calls", calls.clone(), "tool", tools.clone())), [expected], "{calls}");
    }
    assert_eq!(learned("plain", row("function_call", as_text, "function", json!({"functions": [schema]}))), [expected]);
    for calls in [json!("tide(2)"), json!([{"arguments": {}}]), json!([{"name": "tide", "arguments": "{n"}])] {
        let refusal =
            read(&tokenizer("plain"), Use::Imitate, &row("tool_calls", calls, "tool", json!({}))).unwrap_err();
        assert!(refusal.contains("message 2") && refusal.contains("`tool_calls`"), "{refusal}");
    }
    let row = json!({"messages": [chat(&["a"])[0], {"role": "assistant", "content": "", "toolCalls": [call]}]});
    assert!(unseen("plain", Use::Imitate, &row).contains("calls"));
}

#[test]
fn reasoning_goes_into_the_field_that_the_template_reads() {
    for field in ["reasoning_content", "reasoning", "thinking"] {
        let mut messages = chat(&["a", "b"]);
        messages[1][field] = "so".into();
        assert_eq!(learned("forgetful", json!({"messages": messages})), ["U\na<end>\nA\n«<think>so</think>b<end>»"]);
        let pair = json!({"chosen": messages, "rejected": chat(&["a", "c"])});
        assert!(unseen("plain", Use::Rank, &pair).contains("reasoning"));
    }
}

#[test]
fn a_prompt_is_refused_if_the_template_drops_a_message_or_a_call() {
    let mut prompt = chat(&["a", "b", "c"]);
    prompt[1]["tool_calls"] = json!([{"function": {"name": "tide"}}]);
    let row = json!({"prompt": prompt, "answer": "1", "chosen": "d", "rejected": "e"});
    for usage in [Use::Score, Use::Imitate, Use::Rank] {
        assert!(unseen("marked", usage, &row).contains("`tool_calls`"));
    }
    let forgets =
        with_template("{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content }}<end>{% endfor %}");
    for (role, word) in [("tool", "`tool`"), ("system", "`system`"), ("human", "`role`")] {
        let row = json!({"prompt": [{"role": role, "content": "a"}, chat(&["a"])[0]]});
        assert!(read(&forgets, Use::Complete, &row).unwrap_err().contains(word));
    }
}

#[test]
fn a_turn_that_is_marked_out_or_cannot_be_asked_for_is_only_context() {
    let expected = ["U\na<end>\nA\nb<end>\nU\nc<end>\nA\n«d<end>»"];
    let marked = |field: &str, value: Value| {
        let mut messages = chat(&["a", "b", "c", "d"]);
        messages[1][field] = value;
        json!({"messages": messages})
    };
    for (field, off) in
        [("weight", json!(0.0)), ("loss_mask", json!(false)), ("train", json!(false)), ("masked", json!(true))]
    {
        assert_eq!(learned("plain", marked(field, off)), expected, "{field}");
    }
    assert!(learned("plain", marked("loss", json!(0.37)))[0].contains("«b<end>»"));
    assert!(read(&tokenizer("plain"), Use::Imitate, &marked("weight", json!(0.5))).unwrap_err().contains("`weight`"));

    let strict = with_template(
        "{{ raise_exception('no user') if 'user' not in messages | map(attribute='role') }}\
         {% for m in messages %}{{ m.content }}<end>{% endfor %}",
    );
    let mut messages = chat(&["a", "b", "c", "d"]);
    messages[0]["role"] = "system".into();
    assert_eq!(learned_with(&strict, json!({"messages": messages})), ["a<end>b<end>c<end>«d<end>»"]);
}

#[test]
fn a_text_that_ends_with_the_stop_token_gets_no_second() {
    assert_eq!(learned("plain", json!({"text": "ab<end>"})), ["a«b<end>»"]);
    assert_eq!(learned("plain", json!({"prompt": "a", "completion": "b<end>"})), ["a«b<end>»"]);
}

#[test]
fn pictures_sounds_and_videos_are_refused_and_columns_that_only_have_such_a_name_are_not() {
    let row =
        |name: &str, value: Value| json!({"question": "a", "answer": "1", "chosen": "b", "rejected": "c", name: value});
    let plain = tokenizer("plain");
    for (name, value) in [
        ("images", json!([{"bytes": null, "path": "a.png"}])),
        ("Image", json!("https://example.com/7")),
        ("image_1", json!("cats/7.JPG")),
        ("chart", json!({"bytes": "89504e47"})),
        ("clip", json!({"array": [0.1, 0.2], "sampling_rate": 8000})),
        ("videos", json!(["a"])),
        ("image_url", json!("https://example.com/photo-7?w=400")),
        ("figure", json!({"path": "7.svg", "bytes": null})),
        ("scan", json!("data:image/png;base64,".to_owned() + &"iVBO".repeat(30))),
    ] {
        for usage in [Use::Score, Use::Imitate, Use::Rank] {
            assert!(unseen("plain", usage, &row(name, value.clone())).contains(&format!("`{name}`")));
        }
    }
    for (name, value) in [
        ("images", json!([])),
        ("image", json!(null)),
        ("image", json!("python:3.11-slim")),
        ("video_id", json!("dQw4")),
        ("source", json!("scan-7.png")),
        ("file", json!({"path": "a.py"})),
        ("files", json!([{"path": "README.md", "content": "![logo](logo.png)"}])),
        ("tools", json!(["hammer", "saw"])),
    ] {
        assert_eq!(read(&plain, Use::Score, &row(name, value)).unwrap().warning, None);
    }
    for message in [
        json!({"role": "user", "content": [{"type": "image", "text": ""}, {"type": "text", "text": "a"}]}),
        json!({"role": "user", "content": "a", "images": ["a.png"]}),
    ] {
        for prompt in [json!([message]), json!([message]).to_string().into()] {
            assert!(read(&plain, Use::Complete, &json!({"prompt": prompt})).unwrap_err().contains("only text"));
        }
    }
}

#[test]
fn a_header_that_the_template_respells_is_not_learned_and_a_pair_may_open_with_a_greeting() {
    let respelling = with_template(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{{ ' ' if not loop.last }}{% endfor %}\
         {{ 'assistant:' if add_generation_prompt }}",
    );
    assert_eq!(learned_with(&respelling, json!({"messages": chat(&["a", "b"])})), ["U:a<end>A:«b<end>»"]);

    let greeted = |answer| chat(&["", "hello", "a", answer]).as_array().unwrap()[1..].to_vec();
    let pair =
        read(&tokenizer("plain"), Use::Rank, &json!({"chosen": greeted("b"), "rejected": greeted("c")})).unwrap();
    assert_eq!(pair.groups[0].samples.len(), 2);
}

#[test]
fn two_turns_that_the_template_joins_are_refused() {
    let joining = with_template(
        "{% for m in messages %}{{ m.content }}{{ '<end>' if loop.last or loop.nextitem.role != m.role }}{% endfor %}",
    );
    let mut messages = chat(&["a", "b", "c"]);
    messages[2]["role"] = "assistant".into();
    let row = json!({"messages": messages});
    assert!(read(&joining, Use::Imitate, &row).unwrap_err().contains("joins messages 2 and 3"));
    assert_eq!(learned("plain", row), ["U\na<end>\nA\n«b<end>»\nA\n«c<end>»"]);
}
