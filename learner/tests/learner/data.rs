use std::collections::BTreeSet;

use stagger_common::{Config, Slot, Task};
use stagger_learner::data::{Data, Reader};
use stagger_model::{Source, Tokenizer};

use crate::FIXTURES;

/// Reads `contents` as a file for the chat model, or `addition` for the tiny one. Gives the prompts as text too.
fn read(contents: Option<&str>, settings: &str) -> Result<(Data, Vec<String>), String> {
    let (file, mut config) = (tempfile::NamedTempFile::new().unwrap(), Config::from_toml(settings).unwrap());
    config.max_new_tokens = 8;
    if let Some(contents) = contents {
        std::fs::write(file.path(), contents).unwrap();
        (config.data, config.model) = (file.path().display().to_string(), format!("{FIXTURES}/qwen2"));
    }
    let source = Source::open(&config.model).unwrap();
    let tokenizer = Tokenizer::new(&source.files).unwrap();
    let reader = Reader {
        config: &config,
        tokenizer: &tokenizer,
        architecture: &source.architecture,
        answers: stagger_learner::data::Answers::Scored,
    };
    let data = reader.for_training().map_err(|error| format!("{error:#}"))?;
    let prompts = data.train.iter().map(|row| tokenizer.show(&row.prompt)).collect();
    Ok((data, prompts))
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
