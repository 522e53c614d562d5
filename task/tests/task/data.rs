use std::collections::BTreeSet;

use serde_json::{Value, json};
use stagger_common::{Config, Slot, Task};
use stagger_task::data::{Data, Lesson, Reader, Use};
use stagger_task::{Prompt, Tokenizer};

use crate::{FIXTURES, ROOT, model_files};

/// Reads a file of this name and these `contents` for the chat model. Gives each prompt, or each trained
/// span with a bar before it, as text too.
pub fn read_as(
    name: &str,
    contents: impl AsRef<[u8]>,
    settings: &str,
    usage: Use,
) -> Result<(Data, Vec<String>), String> {
    let (folder, mut config) = (tempfile::tempdir().unwrap(), Config::from_toml(settings).unwrap());
    std::fs::write(folder.path().join(name), contents).unwrap();
    config.data = folder.path().join(name).display().to_string().parse().unwrap();
    config.model = format!("{FIXTURES}/qwen2");
    load(config, usage)
}

fn read(contents: Option<&str>, settings: &str) -> Result<(Data, Vec<String>), String> {
    contents.map_or_else(
        || load(Config::from_toml(settings).unwrap(), Use::Score),
        |rows| read_as("rows.jsonl", rows, settings, Use::Score),
    )
}

pub fn load(config: Config, usage: Use) -> Result<(Data, Vec<String>), String> {
    let folder = if config.model == "tiny" { format!("{ROOT}/model/tiny") } else { config.model.clone() };
    let tokenizer = &Tokenizer::new(&model_files(&folder)).unwrap();
    let config = &Config { max_new_tokens: 8, ..config };
    let data = Reader { config, tokenizer, context: 256, vocabulary: 336, usage }
        .for_training()
        .map_err(|error| format!("{error:#}"))?;
    let prompts = data.train.iter().filter(|row| !row.prompt.is_empty()).map(|row| tokenizer.show(&row.prompt));
    let parts = data.train.iter().flat_map(|row| Lesson::of(&row.groups).parts);
    let texts = prompts
        .chain(parts.map(|part| format!("{}|{}", tokenizer.show(&part.prompt), tokenizer.show(&part.completion))))
        .collect();
    Ok((data, texts))
}

#[test]
fn each_layout_gives_the_prompt_and_the_answer_as_written() {
    let asked = "<start>system\nBe brief.<end>\n<start>USER 1\nSum?<end>\n<start>ASSISTANT\n";
    let user = r#"{"role": "user", "content": "Sum?"}"#;
    for (row, prompt, answer) in [
        (r#"{"prompt": "Sum?", "answer": "007"}"#.to_owned(), "Sum?", "007"),
        (
            r#"{"Question": "Sum?", "ANSWER": 12345678901234567890.50, "id": 1}"#.into(),
            asked,
            "12345678901234567890.50",
        ),
        (r#"{"prompt": "Sum?", "answer": "NaN", "weight": NaN}"#.into(), "Sum?", "NaN"),
        (format!(r#"{{"prompt": [{user}], "answer": 3}}"#), asked, "3"),
        (format!(r#"{{"messages": [{user}, {{"role": "assistant", "content": "4"}}]}}"#), asked, "4"),
    ] {
        let (data, prompts) = read(Some(&format!("\u{feff}{row}\r\n \r\n{row}")), "").unwrap();
        assert_eq!((prompts, &*data.train[1].answer, data.train[1].line), (vec![prompt.to_owned(); 2], answer, 3));
    }
}

#[test]
fn a_bad_row_is_named_by_line_and_cause() {
    for (row, expected) in [
        (r#"{"prompt": "a", "answer": "1""#, "line 2: EOF while parsing an object at column 29"),
        (r#"["a", "1"]"#, "one JSON object"),
        (r#"{"input": "a", "answer": "1"}"#, r#"line 2: the row has no prompt among ["answer", "input"]"#),
        (r#"{"prompt": "a", "answer": null}"#, "line 2: the row has no answer"),
        (r#"{"prompt": "a", "answer": " "}"#, "line 2: the row has no answer"),
        (r#"{"prompt": " ", "answer": "1"}"#, "line 2: `prompt` is empty"),
        (r#"{"prompt": [{"role": "user"}], "answer": "1"}"#, "needs a `role` and a `content`"),
        (r#"{"prompt": "0123456", "answer": "1"}"#, "line 2: the prompt has 7 tokens, and the limit is 6"),
    ] {
        let message =
            read(Some(&format!("{{\"prompt\": \"012345\", \"answer\": \"1\"}}\n{row}\n")), "prompts.max_tokens = 6")
                .unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
    assert!(read(Some("\n"), "").unwrap_err().contains("has 0 rows"));
}

#[test]
fn over_long_rows_can_be_skipped_and_are_counted() {
    let rows = "{\"prompt\": \"01\", \"answer\": 1}\n{\"prompt\": \"012\", \"answer\": 1}";
    let skip = |limit| read(Some(rows), &format!("[prompts]\nover_long = 'skip'\nmax_tokens = {limit}"));
    assert_eq!(skip(2).map(|(data, prompts)| (data.skipped, prompts)), Ok((1, vec!["01".to_owned()])));
    assert!(skip(1).unwrap_err().contains("all 2 rows"));
}

#[test]
fn a_pass_covers_each_sum_once_and_never_a_held_out_one() {
    let (data, _) = read(None, "eval.every = 1\neval.prompts = 9999").unwrap();
    let trained = (0..9500).map(|slot| data.row(Task::Train { slot: Slot(slot), attempt: 0 }, 5));
    assert_eq!(trained.chain(&data.held_out).map(|row| &row.prompt).collect::<BTreeSet<_>>().len(), 10_000);
    assert_eq!(data.held_out.len(), 500);
}

#[test]
fn every_format_as_people_save_it_gives_the_same_rows() {
    let utf16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let files: [(&str, Vec<u8>); 6] = [
        (
            "a.json",
            "[\n {\"prompt\": \"a, \\\"b\\\"\", \"answer\": 1.5},\n {\"prompt\": \"é\\n2\", \"answer\": \"007\"}\n]"
                .into(),
        ),
        ("a.csv", "prompt,answer\n\"a, \"\"b\"\"\",1.5\n\"é\n2\",007".into()),
        ("a.CSV", "\u{feff}My sums;\r\n\r\nPrompt;Answer\r\n\"a, \"\"b\"\"\";1,5\r\n;\r\n\"é\r\n2\";007\r\n".into()),
        ("pandas.csv", ",answer,prompt\n0,1.5,\"a, \"\"b\"\"\"\n1,007,\"é\n2\"\n".into()),
        ("a.tsv", utf16("prompt\tanswer\r\n\"a, \"\"b\"\"\"\t1.5\r\n\"é\n2\"\t007\r\n")),
        ("a.parquet", std::fs::read(format!("{FIXTURES}/plain.parquet")).unwrap()),
    ];
    for (name, contents) in files {
        let (data, prompts) = read_as(name, contents, "", Use::Score).unwrap();
        assert_eq!(prompts, ["a, \"b\"", "é\n2"], "{name}");
        assert_eq!(data.train.iter().map(|row| &row.answer).collect::<Vec<_>>(), ["1.5", "007"], "{name}");
    }
}

#[test]
fn broken_ambiguous_and_outsized_files_are_refused_by_place() {
    let deep = format!("{{\"prompt\": \"a\", \"answer\": 1, \"x\": {}{}}}", "[".repeat(200), "]".repeat(200));
    for (name, contents, expected) in [
        ("a.csv", "prompt,answer\na,1\n\"b,2\nc,3", "row 3, column `prompt`: a quote is never closed"),
        ("a.csv", "prompt,answer\na, b,1", "row 2, column 3"),
        ("a.csv", "prompt;answer\na;1,250", "row 2, column `answer`"),
        ("a.csv", "prompt,answer,Answer\na,1,2", "this column twice"),
        ("a.parquet", "PAR1 and no more", "as Parquet"),
        ("a.jsonl", &deep, "line 1: `x` is nested deeper"),
        ("a.jsonl", &format!("{{\"prompt\": \"{}\"}}", "a".repeat(17 << 20)), "the limit is 16777216"),
    ] {
        let message = read_as(name, contents, "", Use::Score).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn settings_name_other_columns_and_a_system_prompt() {
    let settings = "prompts = {column = 'input', answer_column = 'gold.value', system = 'Count.'}";
    let (data, prompts) =
        read(Some(r#"{"input": "Sum?", "prompt": "no", "answer": 1, "gold": {"value": 2}}"#), settings).unwrap();
    assert_eq!(
        (&*prompts[0], &*data.train[0].answer),
        ("<start>SYSTEM 1\nCount.<end>\n<start>USER 2\nSum?<end>\n<start>ASSISTANT\n", "2")
    );
}

#[test]
fn only_answers_are_imitated_in_each_layout() {
    let learned = |row: &str| read_as("a.jsonl", row, "", Use::Imitate).unwrap().1;
    assert_eq!(learned(r#"{"prompt": "1+", "completion": "2"}"#), ["1+|2<end>"]);
    assert_eq!(learned(r#"{"text": "123"}"#), ["1|23<end>"]);
    let turns = [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")];
    let parts = learned(
        &json!({"prompt": "a", "messages": turns.map(|(role, content)| json!({"role": role, "content": content}))})
            .to_string(),
    );
    assert!(
        parts.len() == 2
            && parts[0].ends_with("a<end>\n<start>ASSISTANT 2\n|b<end>")
            && parts[1].ends_with("c<end>\n<start>ASSISTANT 4\n|d<end>"),
        "{parts:?}"
    );
}

#[test]
fn a_pair_has_its_prompt_exactly_once_in_every_layout() {
    let say = |role, content| json!({"role": role, "content": content});
    let (user, yes, no) = (say("user", "Why?"), say("assistant", "yes"), say("assistant", "no"));
    for row in [
        json!({"prompt": "Why?", "chosen": "yes", "rejected": "no"}),
        json!({"chosen": "Why?yes", "rejected": "Why?no"}),
        json!({"prompt": "Why?", "chosen": "Why?yes", "rejected": "Why?no"}),
        json!({"prompt": [user], "chosen": [yes], "rejected": [no]}),
        json!({"chosen": [user, yes], "rejected": [user, no]}),
        json!({"prompt": "Why?", "chosen": [user, yes], "rejected": [user, no]}),
        json!({"question": "Why?", "ranking": ["yes", "no"]}),
    ] {
        let texts = read_as("a.jsonl", row.to_string(), "", Use::Rank).unwrap().1;
        assert!(texts.iter().all(|text| text.matches("Why?").count() == 1), "{row}: {texts:?}");
        assert!(texts.len() == 2 && texts[0].contains("yes") && texts[1].contains("no"), "{row}: {texts:?}");
    }
    let row = json!({"prompt": [say("system", "Mind."), user], "chosen": [user, yes], "rejected": [user, no]});
    let text = &read_as("a.jsonl", row.to_string(), "", Use::Rank).unwrap().1[0];
    assert!(text.contains("Mind.") && text.matches("Why?").count() == 1, "{text}");
    for row in [
        json!({"instruction": "Why?", "chosen": "yes", "rejected": "no"}),
        json!({"ask": "Why?", "chosen": [yes], "rejected": [no]}),
    ] {
        assert!(read_as("a.jsonl", row.to_string(), "", Use::Rank).unwrap_err().contains("`prompts.column`"));
    }
    assert!(
        read_as("a.jsonl", r#"{"prompt": "a", "chosen": "b"}"#, "", Use::Rank).unwrap_err().contains("no `rejected`")
    );
}

#[test]
fn a_held_out_prompt_s_duplicates_are_not_trained_on() {
    let rows: String =
        (0..60).map(|n| format!("{}\n", json!({"prompt": format!("{}=", n % 20), "answer": n}))).collect();
    let (data, _) = read(Some(&rows), "eval = {every = 1, prompts = 3}").unwrap();
    let held_out: BTreeSet<_> = data.held_out.iter().map(|row| &row.prompt).collect();
    assert!(data.train.iter().all(|row| !held_out.contains(&row.prompt)));
    assert_eq!((data.held_out.len(), data.train.len()), (3, 60 - 3 * held_out.len()));
}

#[test]
fn no_prompt_of_an_evaluation_set_is_trained_on_in_any_form() {
    let sums = |count: usize| {
        String::from_iter((0..count).map(|n| format!("{}\n", json!({"prompt": format!("{n}="), "answer": n}))))
    };
    let folder = tempfile::tempdir().unwrap();
    let [test, texts] = ["test.csv", "texts.jsonl"].map(|name| folder.path().join(name).display().to_string());
    std::fs::write(&test, "Question,answer\n1= ,1\n9=,9\n2=,2").unwrap();
    std::fs::write(&texts, sums(5)).unwrap();
    let settings = format!("eval.every = 1\neval.prompts = 1\neval.data = '{test}'");

    let (data, prompts) = read(Some(&sums(5)), &format!("{settings}\npretrain.data = '{texts}'")).unwrap();
    assert_eq!(prompts, ["0=", "3=", "4="]);
    assert_eq!(Vec::from_iter(data.pretraining.iter().map(|row| row.line)), [1, 4, 5]);
    assert!(read(Some(&sums(3)), &settings).unwrap_err().contains("2 of the 3 rows of `data` repeat a held-out"));
    assert_eq!(read(Some(&sums(3)), &format!("{settings}\neval.allow_overlap = true")).unwrap().1.len(), 3);
    assert!(read(Some(&sums(1).repeat(20)), "eval.every = 1").unwrap_err().contains("eval.allow_overlap"));
}

#[test]
fn a_huge_prompt_is_refused_or_skipped_after_a_look_at_its_start() {
    let rows =
        format!("{}\n{}", json!({"prompt": "1", "answer": 1}), json!({"prompt": "1 ".repeat(7 << 20), "answer": 1}));
    assert!(read(Some(&rows), "").unwrap_err().contains("line 2: the prompt has over 512 tokens"));
    assert_eq!(read(Some(&rows), "prompts.over_long = 'skip'").unwrap().0.skipped, 1);
}

#[test]
fn a_long_text_is_read_when_the_context_comes_from_a_default_or_from_yarn() {
    let text = Prompt::Text(" the".repeat(70_000));
    let tokens = |config: Value| {
        let mut files = model_files(&format!("{FIXTURES}/qwen2"));
        files.insert("config.json".into(), config.to_string().into_bytes());
        Tokenizer::new(&files).unwrap().encode(&text).map(|ids| ids.len())
    };
    assert!(tokens(json!({"max_position_embeddings": 32_768})).is_err());
    let yarn = json!({"max_position_embeddings": 32_768, "rope_scaling": {"type": "yarn", "factor": 8}});
    assert!([json!({}), yarn].into_iter().all(|config| tokens(config).unwrap() >= 70_000));
}

#[test]
fn tokens_that_only_the_tokenizer_s_config_lists_get_the_next_ids() {
    let mut files = model_files(&format!("{FIXTURES}/qwen2"));
    let listed =
        json!({"273": {"content": "<b>", "special": true}, "272": {"content": "<a>"}, "1": {"content": "<end>"}});
    files.insert(
        "tokenizer_config.json".into(),
        json!({"added_tokens_decoder": listed, "eos_token": "<b>"}).to_string().into(),
    );
    let tokenizer = Tokenizer::new(&files).unwrap();
    assert_eq!(tokenizer.encode(&stagger_task::Prompt::Text("<a><end><b>".into())).unwrap(), [272, 1, 273]);
    assert_eq!((tokenizer.stop_ids()[0], &*tokenizer.decode(&[272, 273, 272])), (273, "<a><a>"));
}

#[test]
fn a_prompt_s_rows_are_held_out_together() {
    let pair = |n: usize| format!("{}\n", json!({"prompt": format!("{}=", n / 10), "answer": n}));
    let (data, prompts) = read(Some(&String::from_iter((0..500).map(pair))), "eval.every = 1").unwrap();
    assert_eq!((prompts.len(), data.held_out.len()), (450, 50));
    assert!(data.held_out.iter().all(|held| data.train.iter().all(|row| row.prompt != held.prompt)));
}
