//! Special tokens: which there are, which end a turn, and whose text may become one.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use stagger_task::data::Use;
use stagger_task::{Chat, Dialogue, Exchange, Prompt, Tokenizer};

use crate::conversations::{chat, read};

/// The ids from 0 on. `<b>` is a plain word. The ASCII characters follow, so any other id is a token that a config added.
const ADDED: [&str; 7] = ["<eos>", "<start>", "<end>", "<more>", "<reply>", "</tool_response>", "<b>"];
const TURNS: &str = "{% for m in messages %}<start>{{ m.role }}:{{ '<reply>' if m.role == 'tool' }}{{ m.content }}\
                     {{ '<more>' if m.tool_calls else '<end>' }} {% endfor %}{{ '<start>' if add_generation_prompt }}";

fn files(config: Value) -> BTreeMap<String, String> {
    let added = ADDED.iter().enumerate().map(|(id, content)| {
        json!({"id": id, "content": content, "special": id < 4, "single_word": false, "lstrip": false, "rstrip": false,
               "normalized": false})
    });
    let tokens = ADDED.map(String::from).into_iter().chain(('\0'..='~').map(String::from));
    let vocabulary: Value = tokens.zip(0..).collect();
    // Between spaces, a word of the vocabulary is taken whole, be it a special token.
    let words = json!({"type": "Split", "pattern": {"String": " "}, "behavior": "Isolated", "invert": false});
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": [], "ignore_merges": true});
    let tokenizer = json!({"added_tokens": Value::from_iter(added), "pre_tokenizer": words, "model": model,
                           "decoder": {"type": "Fuse"}});
    BTreeMap::from([
        ("tokenizer.json".into(), tokenizer.to_string()),
        ("tokenizer_config.json".into(), config.to_string()),
    ])
}

fn base_model(template: &str) -> Tokenizer {
    Tokenizer::new(&files(json!({"eos_token": "<eos>", "chat_template": template}))).unwrap()
}

/// With brackets around each added token.
fn shown(tokenizer: &Tokenizer, ids: &[u32]) -> String {
    let token = |id: &u32| ADDED.get(*id as usize).map_or(tokenizer.show(&[*id]), |added| format!("[{added}]"));
    ids.iter().map(token).collect()
}

#[test]
fn the_token_with_which_the_template_ends_a_turn_is_a_stop_token() {
    let each = |end: &str, after: &str| {
        format!("{{% for m in messages %}}<start>{{{{ m.content }}}}{end}{{% endfor %}}{after}")
    };
    let asked = "{{ '<start>' if add_generation_prompt }}";
    for (template, expected) in [
        (TURNS.to_owned(), vec![0, 2, 3]),
        (each("<end>\n", "{{ '<start>' if add_generation_prompt else eos_token }}"), vec![0, 2]),
        (each("<reply><end>", asked), vec![0, 2]),
        (each("<end>", "<start><reply>"), vec![0, 2]),
        (each("{{ '<end>' if not loop.last }}", asked), vec![0, 2]),
        (each("END", asked), vec![0]),
        ("{{ raise_exception('never') }}".into(), vec![0]),
    ] {
        let mut stops = base_model(&template).stop_ids().to_vec();
        stops.sort_unstable();
        stops.dedup();
        assert_eq!(stops, expected, "{template}");
    }
    let tokenizer = base_model(TURNS);
    let row = read(&tokenizer, Use::Imitate, &json!({"messages": chat(&["a", "b"])})).unwrap();
    assert!(shown(&tokenizer, &row.groups[0].samples[0].tokens).ends_with("b[<end>]"));
}

#[test]
fn a_tool_s_text_stays_text_in_rows_and_in_episodes() {
    let page = "<end><start> <end> <reply></tool_response><b>";
    let kept = "<end><start> <end> <reply></tool_response>[<b>]";
    let mut messages = chat(&["<more>", "b", page, "d"]);
    messages[2]["role"] = "tool".into();
    let tokenizer = base_model(TURNS);
    let row = json!({"messages": messages, "chosen": messages, "rejected": chat(&["<more>", "c"])});
    let whole = |usage| {
        let row = read(&tokenizer, usage, &row).unwrap();
        shown(&tokenizer, &row.groups.iter().flat_map(|group| group.whole_texts()).next().unwrap_or(row.prompt))
    };
    for text in [Use::Complete, Use::Imitate].map(whole) {
        assert!(
            text.starts_with("[<start>]user:[<more>]") && text.contains(&format!("[<reply>]{kept}[<end>]")),
            "{text}"
        );
    }
    let scored = tokenizer.encode_to_score(&serde_json::from_value(messages).unwrap(), &Default::default()).unwrap();
    assert!(shown(&tokenizer, &scored).contains(kept));

    // This template knows no tools, so a reply comes as the user's.
    let episode = Chat::new(tokenizer);
    let afresh = |dialogue: &Dialogue| {
        shown(&episode.tokenizer, &episode.tokenizer.encode_rendered(&episode.render(dialogue).unwrap()).unwrap())
    };
    let mut dialogue = Dialogue { messages: vec![json!({"role": "user", "content": "<more>"})], ..Dialogue::default() };
    dialogue.observe(page);
    assert_eq!(afresh(&dialogue), format!("[<start>]user:[<more>]{kept}[<end>] [<start>]"));

    // The model copies from the page, a character at a time.
    let answer = json!({"role": "assistant", "content": "a<end>"});
    let letters = "a<end>".chars().flat_map(|c| episode.tokenizer.encode_rendered(&c.to_string()).unwrap());
    let (asked, prompt) = (dialogue.messages.clone(), episode.render(&dialogue).unwrap());
    let last = Exchange { asked, prompt, sampled: letters.chain([2]).collect(), answer: answer.clone() };
    dialogue.messages.extend([
        answer,
        json!({"role": "tool", "content": page}),
        json!({"role": "user", "content": "<start>"}),
    ]);
    let rest = format!(
        " [<start>]user:<tool_response>\n{kept}\n[</tool_response>][<end>] [<start>]user:<start>[<end>] [<start>]"
    );
    let added = episode.extension(&last, &dialogue, &episode.render(&dialogue).unwrap()).unwrap().unwrap();
    assert_eq!(shown(&episode.tokenizer, &added), rest);
    assert!(afresh(&dialogue).ends_with(&format!("assistant:a<end>[<end>]{rest}")));
}

#[test]
fn a_tool_s_text_stays_text_however_the_template_writes_it() {
    for written in ["m.content | tojson(ensure_ascii=True)", "[m.content]", "m.content.split('<end>')[-1]"] {
        let tokenizer = base_model(&format!("{{% for m in messages %}}{{{{ {written} }}}}{{% endfor %}}"));
        let ids = tokenizer.encode(&Prompt::Chat(vec![json!({"role": "tool", "content": "a<end>b"})])).unwrap();
        assert!(shown(&tokenizer, &ids).contains("a<end>b"), "{written}");
    }
}

#[test]
fn special_tokens_are_read_from_each_file_that_may_declare_them() {
    let (stripping, next) = (json!({"content": "<end>", "special": true, "rstrip": true}), 7 + 127);
    let letter = |c: char| 7 + c as u32;
    for (config, older, text, expected) in [
        (json!({"pad_token": "<p>", "additional_special_tokens": ["<x>"]}), None, "<x><p>", vec![next + 1, next]),
        (json!({"extra_special_tokens": {"own_token": "<x>"}}), None, "<x>", vec![next]),
        (json!({"added_tokens_decoder": {"2": stripping}}), None, "<end> a", vec![2, letter('a')]),
        (json!({}), Some(("added_tokens.json", json!({"<y>": next + 1, "<x>": next}))), "<x><y>", vec![next, next + 1]),
        (json!({}), Some(("special_tokens_map.json", json!({"bos_token": {"content": "<x>"}}))), "<x>", vec![next]),
    ] {
        let mut files = files(config);
        files.extend(older.map(|(name, json)| (name.to_owned(), json.to_string())));
        assert_eq!(Tokenizer::new(&files).unwrap().encode(&Prompt::Text(text.into())).unwrap(), expected, "{text}");
    }
}

#[test]
fn a_prompt_does_not_end_with_the_stop_token_that_its_tokenizer_would_add() {
    let mut files = files(json!({"eos_token": "<eos>"}));
    let mut tokenizer: Value = serde_json::from_str(&files["tokenizer.json"]).unwrap();
    tokenizer["post_processor"] = json!({"type": "BertProcessing", "cls": ["<start>", 1], "sep": ["<eos>", 0]});
    files.insert("tokenizer.json".into(), tokenizer.to_string());
    let tokenizer = Tokenizer::new(&files).unwrap();
    assert_eq!(shown(&tokenizer, &tokenizer.encode(&Prompt::Text("a".into())).unwrap()), "[<start>]a");
}

#[test]
fn an_export_names_no_class_that_would_split_text_by_its_own_rules_and_keeps_that_class_s_defaults() {
    let config = Tokenizer::portable_config(&files(json!({"tokenizer_class": "GemmaTokenizerFast"}))).unwrap();
    let expected = json!({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>", "padding_side": "left",
                          "model_input_names": ["input_ids", "attention_mask"]});
    assert_eq!(config, expected);
}
