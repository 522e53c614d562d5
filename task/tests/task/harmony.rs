//! The chat format of gpt-oss, with its special tokens.

use serde_json::{Value, json};
use stagger_task::data::Use;
use stagger_task::{CallFormat, Chat, Demanded, Dialogue, Exchange, Tokenizer};

use crate::conversations::read;
use crate::grammars::{any_answer, tools};
use crate::{FIXTURES, ROOT, model_files};

const THOUGHT: &str = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";

fn chat() -> Chat {
    let mut files = model_files(&format!("{FIXTURES}/qwen2"));
    let mut tokenizer: Value = serde_json::from_slice(&files["tokenizer.json"]).unwrap();
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    for (id, name) in (272..).zip(["return", "call", "start", "end", "message", "channel", "constrain"]) {
        let mut token = added[0].clone();
        (token["id"], token["content"]) = (json!(id), json!(format!("<|{name}|>")));
        added.push(token);
    }
    let template = std::fs::read_to_string(format!("{ROOT}/tests/fixtures/templates/channels.jinja")).unwrap();
    for (name, text) in [
        ("tokenizer.json", tokenizer.to_string()),
        ("tokenizer_config.json", json!({"eos_token": "<|return|>"}).to_string()),
        ("generation_config.json", json!({"eos_token_id": [272, 273]}).to_string()),
        ("chat_template.jinja", template),
    ] {
        files.insert(name.into(), text.into());
    }
    Chat::new(Tokenizer::new(&files).unwrap())
}

#[test]
fn a_turn_goes_on_past_its_thinking_and_a_tool_s_reply_extends_the_sampled_ids() {
    let chat = chat();
    assert!(chat.format == CallFormat::Harmony && !chat.tokenizer.stop_ids().contains(&275));
    let call = r#"<|channel|>commentary to=functions.walk <|constrain|>json<|message|>{"n":7,"unit":"m"}<|call|>"#;
    let sampled = chat.tokenizer.encode_rendered(&format!("{THOUGHT}{call}")).unwrap();
    let said = chat.format.parse(&chat.read(&sampled, true), &tools(), false);
    assert_eq!((&*said.calls[0].name, &said.calls[0].arguments), ("walk", &json!({"n": 7, "unit": "m"})));

    let answer = json!({"role": "assistant", "content": said.content, "tool_calls": [said.calls[0].in_message("id")]});
    let asked = vec![json!({"role": "user", "content": "Q"})];
    let mut dialogue = Dialogue { messages: asked.clone(), tools: tools(), ..Dialogue::default() };
    let last = Exchange { asked, prompt: chat.render(&dialogue).unwrap(), sampled, answer: answer.clone() };
    dialogue.messages.extend([answer, json!({"role": "tool", "content": "R<|end|>"})]);
    let added = chat.extension(&last, &dialogue, &chat.render(&dialogue).unwrap()).unwrap().unwrap();
    let reply =
        r#"<|start|>functions.walk to=assistant<|channel|>commentary<|message|>"R<|end|>"<|end|><|start|>assistant"#;
    assert_eq!(chat.tokenizer.show(&added), reply);
    assert_eq!(added.iter().filter(|id| **id == 275).count(), 1);
}

#[test]
fn rewards_read_the_final_channel_after_the_thinking_and_sft_learns_both() {
    let (chat, turn) = (chat(), format!("{THOUGHT}<|channel|>final<|message|>4<|return|>"));
    assert_eq!(chat.read(&chat.tokenizer.encode_rendered(&turn).unwrap(), false), "<think>Hm.</think>4");
    for mut answer in [json!({"content": "4", "reasoning_content": "Hm."}), json!({"content": "<think>Hm.</think>4"})] {
        answer["role"] = "assistant".into();
        let row = read(&chat.tokenizer, Use::Imitate, &json!({"messages": [{"role": "user", "content": "Q"}, answer]}));
        assert_eq!(chat.tokenizer.show(&row.unwrap().groups[0].samples[0].tokens), turn);
    }
}

#[test]
fn the_reply_to_a_call_that_could_not_be_read_comes_as_the_user_s() {
    let turns = [("user", "Q"), ("assistant", "<tool_call>{</tool_call>"), ("tool", "no JSON")];
    let messages = turns.map(|(role, content)| json!({"role": role, "content": content})).into();
    let text = chat().render(&Dialogue { messages, tools: tools(), ..Dialogue::default() }).unwrap();
    assert!(text.contains("<|start|>user<|message|><tool_response>\nno JSON"), "{text}");
}

#[test]
fn a_forced_call_is_read_back() {
    let (chat, demanded) = (chat(), Demanded { calls: tools(), ..Demanded::default() });
    for seed in 0..10 {
        let text = any_answer(&chat, &demanded, true, seed);
        let said =
            chat.format.parse(&chat.read(&chat.tokenizer.encode_rendered(&text).unwrap(), true), &tools(), false);
        assert!(said.calls.len() == 1 && said.calls[0].name.starts_with("walk"), "{text}");
    }
}
