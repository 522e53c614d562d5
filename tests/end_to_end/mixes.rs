//! Several sources of data, the curriculum, and stop strings.

use serde_json::json;

use crate::harness::{Place, column};

fn sums(range: std::ops::Range<usize>, answer: impl Fn(usize) -> usize) -> String {
    range.map(|n| format!("{}\n", json!({"prompt": format!("{n}+19="), "answer": answer(n)}))).collect()
}

#[test]
fn each_source_has_its_share_its_reward_and_its_held_out_score() {
    let place = Place::with_python();
    place.write("large.jsonl", sums(10..90, |n| n + 19));
    place.write("small.jsonl", sums(90..100, |_| 7777));
    place.write("a/test.jsonl", sums(0..5, |n| n + 19));
    place.write("b/test.jsonl", sums(5..10, |n| n + 19));
    place.write("five.py", "def five(completions, **_): return [5] * len(completions)");
    place.write("run.toml", "reward = 'exact for large + python:five.py:five for small'");
    let common = "--single-node --data large.jsonl --data 0.75*small.jsonl --prompts-per-step 8 --set eval.every=100";
    place.run(&format!("{common} --config run.toml --passes 0.5 --set learner.logged_samples=64 --out run")).ok();
    // 72 and 9 rows are left to train on, and half of 81 takes six steps of eight.
    let (samples, metrics) = (place.rows("run/samples.jsonl"), place.metrics("run"));
    assert_eq!((metrics.len(), samples.iter().filter(|sample| sample["answer"] == "7777").count()), (6, 36 * 8));
    for row in metrics.iter().chain(&place.rows("run/eval.jsonl")) {
        let by_source = &row["rewards_by_source"];
        assert!(by_source["small"] == 5.0 && by_source["large"].as_f64().unwrap() <= 1.0, "{row}");
    }
    place.refuses("--resume --data large.jsonl --data 0.5*small.jsonl --out run", "`data` was");
    place.refuses("--data 0.5*large.jsonl --data 0.7*small.jsonl", "add up to 1.200");

    place.write("sets.toml", "eval = {data = 'a/test.jsonl + b/test.jsonl + subtraction', prompts = 3}");
    place.run("--single-node --data large.jsonl --config sets.toml --steps 1 --out sets").ok();
    let evaluation = &place.rows("sets/eval.jsonl")[0];
    let names = Vec::from_iter(evaluation["rewards_by_source"].as_object().unwrap().keys());
    assert!(evaluation["prompts"] == 9 && names == ["a/test", "b/test", "subtraction"], "{evaluation}");
}

#[test]
fn prompts_that_teach_nothing_rest_and_a_resume_or_more_servers_change_no_bit() {
    let place = Place::with_python();
    // Only the rows with an odd answer ever get unequal rewards.
    place.write("rows.jsonl", sums(10..34, |n| n % 2));
    place.write("odd.py", "def odd(completions, answer, **_): return [int(a) * i for i, a in enumerate(answer)]");
    let common = "--deterministic --threads 1 --data rows.jsonl --reward python:odd.py:odd --prompts-per-step 4 \
                  --set curriculum.rest_passes=2";
    place.run(&format!("{common} --rollouts 2 --steps 24 --out whole")).ok();
    place.run(&format!("{common} --single-node --steps 9 --out cut")).ok();
    place.run("--resume --steps 24 --out cut").ok();
    for file in ["samples.jsonl", "model/model.safetensors"] {
        assert!(place.read(&format!("whole/{file}")) == place.read(&format!("cut/{file}")), "{file}");
    }
    // Two passes are twelve steps. The step after a prompt's own was sampled before its rewards were known.
    let samples = place.rows("whole/samples.jsonl");
    let flat = Vec::from_iter(samples.iter().filter(|sample| sample["answer"] == "0"));
    let mut returns = 0;
    for (first, later) in flat.iter().flat_map(|first| flat.iter().map(move |later| (first, later))) {
        let gap = later["step"].as_i64().unwrap() - first["step"].as_i64().unwrap();
        assert!(first["prompt"] != later["prompt"] || !(2..=13).contains(&gap), "{first} {later}");
        returns += usize::from(first["prompt"] == later["prompt"] && gap > 13);
    }
    assert!(returns > 0 && column(&place.metrics("whole"), "resting_prompts")[11] == 12.0);
}

#[test]
fn a_stop_string_ends_a_completion_with_the_token_that_completes_it() {
    let place = Place::new();
    place.write("rows.jsonl", sums(70..99, |n| n + 19));
    let texts = |flags: &str| {
        let lines = place.run(&format!("generate --data rows.jsonl --temperature 0 --json {flags}")).lines();
        Vec::from_iter(lines.iter().map(|line| line["text"].as_str().unwrap().to_owned()))
    };
    let cut = |text: &String| {
        let end = ["10", "9"].iter().filter_map(|stop| Some(text.find(stop)? + stop.len())).min();
        text[..end.unwrap_or(text.len())].to_owned()
    };
    let (whole, stopped) = (texts(""), texts("--stop 10 --stop 9"));
    assert!(stopped != whole && stopped == Vec::from_iter(whole.iter().map(cut)), "{whole:?} {stopped:?}");

    place.run("--stop 1 --steps 2 --set learner.logged_samples=256 --out run").ok();
    let samples = place.rows("run/samples.jsonl");
    let ends_there = |text: &str| text.find('1').is_none_or(|at| at + 1 == text.len());
    assert!(samples.iter().all(|sample| ends_there(sample["completion"].as_str().unwrap())));
    assert_eq!(column(&place.metrics("run"), "truncated_share"), [0.0; 2]);
}
