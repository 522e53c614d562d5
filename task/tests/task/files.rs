//! Data as other programs save it: compressed, in shards, in folders, and with their own types and numbers.

use std::io::Write;

use serde_json::json;
use stagger_common::Config;
use stagger_task::data::{Data, Use};

use crate::FIXTURES;
use crate::data::{load, read_as};

const PLAIN: &str = "{\"prompt\": \"a, \\\"b\\\"\", \"answer\": 1.5}\n{\"prompt\": \"é\\n2\", \"answer\": \"007\"}\n";

fn answers((data, _): (Data, Vec<String>)) -> String {
    data.train.iter().map(|row| &*row.answer).collect::<Vec<_>>().join(" ")
}

fn open(data: &str, reward: &str) -> Result<(Data, Vec<String>), String> {
    let config = Config { data: data.parse().unwrap(), model: format!("{FIXTURES}/qwen2"), ..Config::default() };
    load(Config { reward: reward.parse().unwrap(), ..config }, Use::Score)
}

/// Each file has one row, whose answer is the file's name. `@` in `data` stands for their folder.
fn among(files: &str, readme: &str, data: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    for name in files.split(' ') {
        std::fs::create_dir_all(folder.path().join(name).parent().unwrap()).unwrap();
        std::fs::write(folder.path().join(name), json!({"prompt": "a", "answer": name}).to_string()).unwrap();
    }
    std::fs::write(folder.path().join("README.md"), readme).unwrap();
    open(&data.replace('@', folder.path().to_str().unwrap()), "exact").map_or_else(|error| error, answers)
}

#[test]
fn compressed_files_read_as_the_clean_one_even_in_several_parts() {
    let gzip = |text: &str| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish()).unwrap()
    };
    let bzip = |text: &str| {
        let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish()).unwrap()
    };
    type Compress<'a> = &'a dyn Fn(&str) -> Vec<u8>;
    let formats: [(&str, Compress); 4] = [
        ("a.jsonl.gz", &gzip),
        ("a.json.bz2", &bzip),
        ("a.jsonl.xz", &|text| liblzma::encode_all(text.as_bytes(), 1).unwrap()),
        ("a.JSONL.ZST", &|text| zstd::encode_all(text.as_bytes(), 1).unwrap()),
    ];
    for (name, compress) in formats {
        let twice = [compress(PLAIN), compress(&format!("\u{feff}{PLAIN}"))].concat();
        assert_eq!(answers(read_as(name, &twice, "", Use::Score).unwrap()), "1.5 007 1.5 007", "{name}");
        assert!(
            read_as(name, &twice[..twice.len() - 9], "", Use::Score).unwrap_err().contains("cannot read"),
            "{name}"
        );
    }
    assert_eq!(answers(read_as("a.csv.gz", gzip("prompt,answer\na,1"), "", Use::Score).unwrap()), "1");
}

#[test]
fn arrow_files_and_text_stored_as_bytes_read_as_the_clean_file() {
    for name in ["binary.parquet", "binary.feather", "saved", "saved/train", "saved/train/*.arrow"] {
        let read = open(&format!("{FIXTURES}/tables/{name}"), "exact").unwrap();
        assert_eq!(read.1, ["a, \"b\"", "é\n2"], "{name}");
        assert_eq!(answers(read), "1.5 007", "{name}");
    }
    assert_eq!(open(&format!("{FIXTURES}/tables/saved::test"), "exact").unwrap().1, ["unseen"]);
}

#[test]
fn messages_stored_as_json_are_messages_and_tools_have_only_their_own_fields() {
    let asked = "<start>system\nBe brief.<end>\n<start>USER 1\nSum?<end>\n";
    for name in ["json.parquet", "json.feather"] {
        let (data, prompts) = open(&format!("{FIXTURES}/tables/{name}"), "http://unused").unwrap();
        assert!(prompts[0].starts_with(asked), "{name}: {prompts:?}");
        assert!(data.train[0].context.contains(r#""tools":[{"name":"now"},{"name":"tide","port":"Avon"}]"#), "{name}");
    }
    let cell = r#""[{""role"": ""user"", ""content"": ""Sum?""}]""#;
    let (_, prompts) = read_as("a.csv", format!("prompt,answer\n{cell},1\n[1],2"), "", Use::Score).unwrap();
    assert!(prompts[0].starts_with(asked) && prompts[1] == "[1]", "{prompts:?}");
    let printed = "prompt,answer\n\"[{'role': 'user', 'content': 'Sum?'}]\",1";
    assert!(read_as("a.csv", printed, "", Use::Score).unwrap_err().contains("as Python prints them"));
}

#[test]
fn folders_globs_and_joined_sources_give_each_file_once_and_never_the_test_split() {
    for (files, data, expected) in [
        ("b.jsonl a.jsonl _SUCCESS .a.jsonl.crc ._a.jsonl", "@", "a.jsonl b.jsonl"),
        ("day=1/part-0.json day=2/part-0.json", "@", "day=1/part-0.json day=2/part-0.json"),
        ("train.jsonl test.jsonl", "@", "train.jsonl"),
        ("train.jsonl test.jsonl", "@::test", "test.jsonl"),
        ("test.jsonl", "@", "test.jsonl"),
        ("x-train-0-of-1.jsonl x-test-0-of-1.jsonl", "@", "x-train-0-of-1.jsonl"),
        ("train/x-0-of-1.jsonl test/x-0-of-1.jsonl", "@", "train/x-0-of-1.jsonl"),
        ("train.jsonl train.jsonl.gz test.parquet", "@", "train.jsonl"),
        ("2024train.jsonl 2024test.jsonl", "@", "2024train.jsonl"),
        ("a.jsonl stats.json", "@", "a.jsonl"),
        ("x-0-of-3.jsonl x-1-of-3.jsonl", "@/x-[01]-*", "x-0-of-3.jsonl x-1-of-3.jsonl"),
        ("x-1-of-2.jsonl x-2-of-2.jsonl", "@/x-*", "x-1-of-2.jsonl x-2-of-2.jsonl"),
        ("a1.jsonl a2.jsonl b.jsonl", "@/b.jsonl + @/a?.jsonl", "b.jsonl a1.jsonl a2.jsonl"),
    ] {
        assert_eq!(among(files, "", data), expected);
    }
    for (files, data, expected) in [
        ("train-00000-of-00003.jsonl train-00002-of-00003.jsonl", "@", "only 2 of the 3 files train-*"),
        ("x-00-of-03.jsonl x-02-of-03.jsonl", "@/*.jsonl", "a shard is missing"),
        ("x_1_of_3.jsonl x_2_of_3.jsonl", "@/x*", "only 2 of the 3 files"),
        ("a.jsonl b.csv", "@", "a.jsonl and b.csv differ in format"),
        ("a.jsonl", "@/*.csv", "no file matches"),
        ("a.jsonl", "@/a.jsonl + @", "is given twice"),
        ("a.jsonl", "@/a.jsonl + addition", "cannot be joined"),
        ("a.jsonl b.csv", "@/a.jsonl + @/b.csv", "b.csv has no header"),
    ] {
        assert!(among(files, "", data).contains(expected), "{}", among(files, "", data));
    }
}

#[test]
fn a_readme_s_configs_say_which_files_are_for_training() {
    let readme = "---\r\nlicense: mit\r\nconfigs:\r\n- config_name: main\r\n  default: true\r\n  data_files:\r\n  - split: train\r\n    \
                  path: [b.jsonl, 'more/*']\r\n  - split: test\r\n    path: a.jsonl\r\n- config_name: deep\r\n  data_dir: more\r\n  \
                  data_files: '**.jsonl'\r\n- config_name: gone\r\n  data_files: gone.jsonl\r\n---\r\nText.";
    let read = |data| among("a.jsonl b.jsonl more/c.jsonl more/x/d.jsonl", readme, data);
    assert_eq!(
        ["@", "@::test", "@:deep"].map(read),
        ["b.jsonl more/c.jsonl", "a.jsonl", "more/c.jsonl more/x/d.jsonl"]
    );
    assert!(read("@:gone").contains("lists gone.jsonl") && read("@:deep:test").contains(r#"splits are ["train"]"#));
}

#[test]
fn a_header_that_cat_repeated_is_no_row() {
    let read = |text: &str| read_as("a.csv", text, "", Use::Score).map(answers);
    assert_eq!(read("prompt,answer\na,1\n\u{feff}\"Prompt\",answer\nb,2").unwrap(), "1 2");
    assert!(
        read("prompt,answer\na,1\nanswer,prompt\n2,b").unwrap_err().contains("row 3, column `prompt`: a second header")
    );
}

#[test]
fn european_numbers_and_infinities_keep_their_values() {
    let read = |cells: &str| {
        let rows: String = cells.split('|').map(|cell| format!("\na;{cell}")).collect();
        answers(read_as("a.csv", format!("prompt;answer{rows}"), "", Use::Score).unwrap())
    };
    assert_eq!(read("1.250,5|12,5%|1, 2|12 500,75|−2,5|2,50 €|1’000,5"), "1250.5 12.5% 1, 2 12500.75 -2.5 2.50 1000.5");
    assert_eq!([read("2,5|1.200|1,250"), read("2.5|1.200|7 €")], ["2.5 1200 1.250", "2.5 1.200 7"]);
    let row = r#"{"prompt": "Infinity", "answer": -Infinity, "limit": [Infinity]}"#;
    let read = read_as("a.jsonl", row, "", Use::Score).unwrap();
    assert_eq!((read.1[0].clone(), answers(read)), ("Infinity".into(), "-Infinity".into()));
}

#[test]
fn json_is_read_by_its_contents_whatever_its_name() {
    let (a, b) = (json!({"prompt": "a", "answer": 1}), json!({"prompt": "b", "answer": 2}));
    for text in [
        format!("[{a},\n{b}]"),
        format!("[{a}]\n[{b}]"),
        format!("{a:#}\n{b:#}"),
        format!("{a}\r{b}"),
        format!("{a}{b}"),
    ] {
        for name in ["a.jsonl", "a.json"] {
            assert_eq!(read_as(name, &text, "", Use::Score).map(answers).as_deref(), Ok("1 2"), "{text}");
        }
    }
    for (text, expected) in [
        (format!("{a:#}\n{:#}", json!({"prompt": "b"})), "line 5: the row has no answer"),
        (format!("[{a},\n{b}"), "EOF while parsing a list at line 2"),
        (json!({"prompt": {"0": "a"}, "answer": {"0": 1}}).to_string(), "orient='records'"),
    ] {
        let message = read_as("a.jsonl", text, "", Use::Score).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn the_nulls_that_a_table_gave_its_tools_are_dropped_from_json_and_a_writer_s_own_are_not() {
    let contexts = |name: &str, rows: [serde_json::Value; 2]| {
        let rows = rows.map(|row| json!({"prompt": "a", "answer": 1, name: row}).to_string()).join("\n");
        let (data, _) = read_as("a.jsonl", rows, "reward = 'http://unused'", Use::Score).unwrap();
        String::from_iter(data.train.into_iter().map(|row| row.context))
    };
    let tool = |properties| json!([{"name": "tide", "parameters": {"properties": properties}}]);
    let (port, day) = (json!({"type": "string"}), json!({"type": "integer"}));
    assert_eq!(
        contexts("tools", [tool(json!({"port": port, "day": null})), tool(json!({"port": null, "day": day}))]),
        contexts("tools", [tool(json!({"port": port})), tool(json!({"day": day}))])
    );
    let optional = tool(json!({"day": {"type": "integer", "default": null}}));
    assert_eq!(contexts("tools", [optional.clone(), optional]).matches(r#""default":null"#).count(), 2);

    let calls = |user: &serde_json::Value| {
        [json!(null), json!(3)]
            .map(|day| json!([user, {"role": "assistant", "tool_calls": [{"arguments": {"day": day}}]}]))
    };
    assert!(!contexts("turns", calls(&json!({"role": "user", "tool_calls": null}))).contains(r#""day":null"#));
    assert!(contexts("turns", calls(&json!({"role": "user"}))).contains(r#""day":null"#));
}

#[test]
fn a_config_s_line_ends_change_no_prompt_and_two_spellings_of_one_key_are_refused() {
    let config = Config::from_toml("[prompts]\r\nsystem = '''\r\nBe brief.\r\nBe kind.'''\r\n").unwrap();
    assert_eq!(config.prompts.system, "Be brief.\nBe kind.");
    let twice = Config::from_toml("group_size = 4\nGroup-Size = 8").unwrap_err().to_string();
    assert!(twice.contains("`group_size` is given twice"), "{twice}");
}

#[test]
fn an_empty_shard_and_a_source_that_a_reward_spells_otherwise_are_refused() {
    let empty = read_as("train-00000-of-00001.jsonl", "", "", Use::Score).unwrap_err();
    assert!(empty.contains("as a failed copy leaves it"), "{empty}");
    let settings = "reward = 'exact + math for sums'";
    let read =
        |source: &str| read_as("a.csv", format!("prompt,answer,data_source\na,1,{source}"), settings, Use::Score);
    assert!(read("sums").is_ok() && read("words").is_ok() && read("Sums").unwrap_err().contains("spell them alike"));
}
