use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{Place, are_close, column, is_alive, mean, mock, signal, until};

const FUNCTIONS: &str = r#"
import os, re, time

def trl(prompts, completions, completion_ids, level, **kwargs):
    print("noise")
    assert level == [{"n": 12345678901234567890}] * len(prompts) and all(completion_ids)
    return [None if text.startswith("1") else float(len(text)) for text in completions]

async def chat(completions, answer):
    return [completion[0]["role"] == "assistant" for completion in completions]

def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": int(ground_truth) - extra_info["index"] + len(solution_str) % 2, "other": "x"}

def picky(data_source, solution_str, ground_truth):
    return {"sums": 1.0}[data_source]

def spread(completion_ids, **kwargs):
    return [1 / (len(completion_ids) - 1) / len(ids) for ids in completion_ids]

def tokens(completions, completion_ids, hint):
    return [len(completion_ids[0]) + (hint[0] or 0)]

def typed(solution_str, ground_truth):
    return ground_truth == [1, 2]

def half(completions, answer):
    return [None if int(each) % 2 else 1.0 for each in answer]

def broken(completions):
    raise ValueError("no such key")

def moody(solution_str):
    open(f"pid-{os.getpid()}", "w").close()
    if int(solution_str or 0) % 4 == 0:
        re.match("(a+)+$", "a" * 99 + "b")
    if solution_str == "7":
        os._exit(3)
    return float("nan") if solution_str == "9" else 0.5
"#;

fn place() -> Place {
    let place = Place::with_python();
    place.write("r.py", FUNCTIONS);
    place.write(
        "twenty.jsonl",
        (0..20).map(|n| format!("{}\n", json!({"completion": n.to_string(), "answer": 2}))).collect::<String>(),
    );
    place
}

fn scorers(place: &Place) -> Vec<i32> {
    let names = std::fs::read_dir(place.path("")).unwrap().map(|entry| entry.unwrap().file_name());
    names.filter_map(|name| name.to_str()?.strip_prefix("pid-")?.parse().ok()).collect()
}

#[test]
fn a_trl_function_gets_its_columns_and_none_is_never_a_zero() {
    let place = place();
    place.write("rows.csv.jsonl", r#"{"prompt": "48+49=", "answer": 97, "level": {"n": 12345678901234567890}}"#);
    let flags = "--steps 3 --prompts-per-step 4 --temperature 2 --set learner.logged_samples=32 --out run --json";
    place.run(&format!("--data rows.csv.jsonl --reward 0.5*python:r.py:trl --reward 0*exact {flags}")).json();
    let (samples, metrics) = (place.rows("run/samples.jsonl"), place.metrics("run"));
    for sample in &samples {
        let text = sample["completion"].as_str().unwrap();
        assert_eq!(sample["reward"].as_f64(), (!text.starts_with('1')).then_some(0.5 * text.len() as f64));
    }
    let unscored = samples.iter().filter(|sample| sample["reward"].is_null()).count() as f64;
    assert!(unscored > 0.0 && column(&metrics, "unscored_samples").iter().sum::<f64>() == unscored);
    assert!(metrics.iter().all(|step| step["reward_failures"] == 0 && step["scores"]["exact"].is_number()));
}

#[test]
fn verl_s_parquet_and_function_train_unchanged_and_an_unknown_source_stops_the_start() {
    let (place, common) = (place(), "--model FIXTURES/pytorch/qwen2 --data FIXTURES/pytorch/verl.parquet --steps 2");
    place.run(&format!("{common} --reward python:r.py:verl --reward python:r.py:chat --single-node --out run")).ok();
    assert!(
        place
            .metrics("run")
            .iter()
            .all(|step| step["scores"]["chat"] == 1.0 && (2.1..2.9).contains(&step["reward"].as_f64().unwrap()))
    );
    place.refuses(&format!("{common} --reward python:r.py:picky"), r#"row 6: for the `data_source` "rare""#);
    place.run(&format!("{common} --reward python:r.py:spread --dry-run")).ok();
    place.write("by-source.toml", "reward = 'math for sums'");
    place.refuses(
        &format!("{common} --config by-source.toml"),
        r#"row 6: no reward is for the `data_source` "rare"; there are rewards for {"sums"}"#,
    );
    place.refuses("--reward python:r.py:missing", "has no function `missing`");
    place.refuses("--reward python:r.py:verl --set rewards.python=nowhere", "cannot start `nowhere`");
}

#[test]
fn a_reward_that_always_fails_ends_the_run_with_its_own_words() {
    let place = place();
    for command in ["--rollouts 2", "--single-node", "score --data twenty.jsonl", "eval"] {
        let ended = place.run(&format!("{command} --reward python:r.py:broken"));
        assert!(
            ended.code == Some(1) && ended.stderr.contains("ValueError: no such key"),
            "{command}: {}",
            ended.stderr
        );
    }
}

#[test]
fn calls_that_hang_or_crash_are_counted_and_the_rest_are_scored() {
    let place = place();
    let ended = place.run("score --data twenty.jsonl --reward python:r.py:moody --set rewards.timeout_s=1 --json");
    assert!(ended.stderr.contains("failed for 6 of 20"), "{}", ended.stderr);
    for (n, row) in ended.lines().iter().enumerate() {
        match (n, row["error"].as_str()) {
            (7, error) => assert!(error.unwrap().contains("ended with status 3")),
            (9, error) => assert!(error.is_none() && row["reward"].is_null()),
            (_, Some(error)) => assert!(n % 4 == 0 && error.contains("no answer within 1s") && row["reward"].is_null()),
            (_, None) => assert!(n % 4 > 0 && row["reward"] == 0.5),
        }
    }
    until("the scorers to end", || (!scorers(&place).into_iter().any(is_alive)).then_some(()));
}

#[test]
fn a_killed_launcher_leaves_no_scorer_even_one_that_spins() {
    let place = place();
    place.write("rows.jsonl", r#"{"prompt": "20+20=", "answer": 40}"#);
    let run = place.start("--data rows.jsonl --reward python:r.py:moody --set rewards.timeout_s=1000");
    until("two scorers", || (scorers(&place).len() >= 2).then_some(()));
    signal(run.pid(), Signal::SIGKILL);
    until("the scorers to end", || (!scorers(&place).into_iter().any(is_alive)).then_some(()));
}

#[test]
fn an_http_reward_is_retried_while_busy_never_after_a_400_and_stays_under_its_cap() {
    let state = Arc::new((Mutex::new(HashMap::<u32, u32>::new()), AtomicUsize::new(0), AtomicUsize::new(0)));
    let seen = state.clone();
    let url = mock(move |_, body| {
        let ((tries, now, most), body) = (&*seen, serde_json::from_str::<Value>(body).unwrap());
        assert_eq!((&body["answer"], &body["columns"]["answer"]), (&json!("2"), &json!(2)));
        most.fetch_max(now.fetch_add(1, SeqCst) + 1, SeqCst);
        std::thread::sleep(std::time::Duration::from_millis(20));
        now.fetch_sub(1, SeqCst);
        let number: u32 = body["completion"].as_str().unwrap().parse().unwrap();
        match (number, *tries.lock().unwrap().entry(number).and_modify(|count| *count += 1).or_insert(1)) {
            (5, _) => (400, String::new(), "bad five".into()),
            (_, 1 | 2) => (503, String::new(), String::new()),
            _ => (200, String::new(), json!({"reward": number}).to_string()),
        }
    });
    let rows = place()
        .run(&format!("score --data twenty.jsonl --reward {url} --set rewards.http_concurrency=3 --json"))
        .lines();
    assert!(rows.iter().enumerate().all(|(n, row)| n == 5 || row["reward"] == n as f64), "{rows:?}");
    assert!(rows[5]["reward"].is_null() && rows[5]["error"].as_str().unwrap().contains("bad five"));
    assert!(state.0.lock().unwrap()[&5] == 1 && (2..=3).contains(&state.2.load(SeqCst)));
}

#[test]
fn stored_completions_get_their_ids_every_column_and_the_chosen_answer_as_it_was_written() {
    let place = place();
    let first = json!({"completion": "123", "hint": 10, "fixed": [1, 2], "reward_model": {"ground_truth": "old"}});
    place.write("rows.jsonl", format!("{first}\n{}", json!({"completion": "1", "fixed": "[1, 2]"})));
    let rewards =
        |flags: &str| column(&place.run(&format!("score --data rows.jsonl --json {flags}")).lines(), "reward");
    assert_eq!(rewards("--reward python:r.py:tokens --model tiny"), [14.0, 2.0]);
    assert_eq!(rewards("--reward python:r.py:typed --set prompts.answer_column=fixed"), [1.0, 0.0]);
    assert_eq!(place.run("score --data rows.jsonl --reward python:r.py:tokens").code, Some(1));

    place.write("rows.jsonl", format!("{first}\n{}", json!({"Completion": "12"})));
    assert_eq!(rewards("--reward python:r.py:tokens --model tiny"), [14.0, 3.0]);
    place.write("rows.jsonl", format!("{first}\n{}", json!({"hint": 1})));
    place.refuses("score --data rows.jsonl --reward python:r.py:tokens", "line 2: the row has no `completion`");
}

#[test]
fn an_edited_reward_runs_as_edited_though_its_size_and_time_are_the_same() {
    let (place, time) = (place(), std::time::SystemTime::now());
    place.write("rows.jsonl", json!({"completion": "1"}).to_string());
    for value in [1.0, 5.0] {
        place.write("own.py", format!("\u{feff}def f(solution_str):\r\n    return {value}\r\n"));
        std::fs::File::open(place.path("own.py")).unwrap().set_modified(time).unwrap();
        let scored = place.run("score --data rows.jsonl --json --reward python:own.py:f").lines();
        assert_eq!(column(&scored, "reward"), [value]);
    }
}

#[test]
fn groups_with_no_score_are_counted_though_they_are_replaced() {
    let place = place();
    place.run("--reward python:r.py:half --single-node --staleness 0 --steps 3 --out run").ok();
    let total = |name| column(&place.metrics("run"), name).iter().sum::<f64>();
    assert!(total("replaced_groups") > 0.0 && total("unscored_samples") >= 8.0 * total("replaced_groups"));
    assert!(place.run("eval --reward python:r.py:half --rows 20").ok().stderr.contains("gave no score to"));
}

#[test]
fn what_a_reward_logs_reaches_the_metrics_the_samples_and_tensorboard() {
    let place = place();
    let code = r#"
import sys
def trl(completions, log_metric, log_extra):
    for text in completions:
        if text.endswith("1"):
            log_metric("ones_length", len(text))
    log_extra("backwards", [text[::-1] for text in completions])
    return [0.0] * len(completions)
def verl(solution_str):
    if solution_str.endswith("0"):
        sys.exit("no zeros")
    return {"score": 1, "is_short": len(solution_str) < 3, "gap": float("nan")}
"#;
    place.write("logs.py", code);
    let flags = "--single-node --steps 1 --temperature 3 --set learner.logged_samples=999 --out run";
    place.run(&format!("--reward python:logs.py:trl --reward python:logs.py:verl {flags}")).ok();
    let (mut ones, mut short) = (Vec::new(), Vec::new());
    for sample in place.rows("run/samples.jsonl") {
        let text = sample["completion"].as_str().unwrap();
        assert_eq!(sample["logged"]["backwards"], String::from_iter(text.chars().rev()));
        assert_eq!(sample["logged"]["is_short"].as_bool(), (!text.ends_with('0')).then_some(text.len() < 3));
        ones.extend(text.ends_with('1').then_some(text.len() as f64));
        short.extend((!text.ends_with('0')).then_some(f64::from(text.len() < 3)));
    }
    let step = &place.metrics("run")[0];
    let logged = ["ones_length", "is_short"].map(|name| step["logged"][name].as_f64().unwrap());
    assert!(are_close(&logged, &[mean(&ones), mean(&short)], 1e-9) && step["logged"].as_object().unwrap().len() == 2);
    assert!(step["reward_error"].as_str().unwrap().contains("SystemExit: no zeros"), "{step}");
    let events = std::fs::read_dir(place.path("run/tensorboard")).unwrap().next().unwrap().unwrap().path();
    assert!(String::from_utf8_lossy(&std::fs::read(events).unwrap()).contains("train/logged/is_short"));
}
