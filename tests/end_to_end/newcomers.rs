//! What a new user meets first: progress, hints, and Python with nothing installed for it.

use std::process::Command;
use std::sync::Mutex;
use std::sync::mpsc;

use serde_json::json;

use crate::harness::{FIXTURES, Place, mock, until};

const SMALL: &str = "--single-node --threads 1 --prompts-per-step 2 --steps 1 --set eval.every=0";

/// Its `python3` has no packages at all.
fn with_bare_python() -> Place {
    let place = Place::new();
    let home = place.path("bare");
    assert!(Command::new("python3").args(["-m", "venv", "--without-pip"]).arg(&home).status().unwrap().success());
    place.with("PATH", format!("{}/bin", home.display()))
}

#[test]
fn a_slow_download_step_sweep_or_build_says_what_it_is_doing() {
    let (release, held) = mpsc::channel::<()>();
    let held = Mutex::new(held);
    let hub = mock(move |request, _| {
        if request.contains("/tree/") {
            return (200, String::new(), json!([{"type": "file", "path": "train.jsonl"}]).to_string());
        } else if request.starts_with("GET") {
            let _ = held.lock().unwrap().recv();
        }
        let row = format!("{}{}", json!({"prompt": "1+1=", "answer": 2}), " ".repeat(300_000));
        (200, format!("etag: \"{0:040}\"\r\nx-repo-commit: {0:040}\r\n", 7), row)
    });
    let place = Place::with_python().with("HF_ENDPOINT", hub).with("HF_HOME", "cache");
    let waits = "import os, time\ndef slow(completions):\n    \
        while os.path.exists(os.environ['RUN']) and not os.path.exists('go'):\n        time.sleep(0.05)\n    return [1] * len(completions)";
    place.write("waits.py", waits);
    let flags = format!("{SMALL} --reward python:waits.py:slow --json");
    let download = place.start("--data us/sums --dry-run --json");
    let step = place.start_with(&format!("{flags} --out run"), &[("RUN", "run")]);
    let sweep =
        place.start_with(&format!("sweep {flags} --seeds 1 --out sweep"), &[("RUN", "sweep/runs/seed-1/workers.json")]);
    let build = Command::new(format!("{FIXTURES}/../../scripts/support/with-progress"))
        .args(["building", "sh", "-c", r"printf 'one of two\r' >&2; sleep 7; echo result; exit 3"])
        .output()
        .unwrap();
    assert_eq!((build.status.code(), &build.stdout[..]), (Some(3), &b"result\n"[..]));
    assert!(String::from_utf8_lossy(&build.stderr).starts_with("... building: one of two ("), "{build:?}");
    for (command, line) in [
        (&download, "... downloading us/sums: 0.0 of 0.3 MB"),
        (&step, "sampling: 0 of 2 groups are done"),
        (&sweep, "... seed-1: working on step 1/1"),
    ] {
        until(line, || command.stream("stderr").contains(line).then_some(()));
    }
    drop(release);
    place.write("go", "");
    [download, step, sweep].into_iter().for_each(|command| drop(command.wait().json()));
}

#[test]
fn the_package_and_a_loss_work_from_a_checkout_with_nothing_installed() {
    let target = std::path::Path::new(env!("CARGO_BIN_EXE_launch")).ancestors().nth(2).unwrap();
    let place = with_bare_python()
        .with("PYTHONPATH", format!("{FIXTURES}/../../python:mine"))
        .with("CARGO_TARGET_DIR", target.to_str().unwrap());
    place.write("mine/weights.py", "SCALE = 2");
    place.write("own.py", "import torch, weights\ndef loss(logprobs): return -weights.SCALE * torch.exp(logprobs)");
    let script = "import stagger
run = stagger.train(loss='python:own:loss', single_node=True, prompts_per_step=2, steps=1, eval={'every': 0})
assert run.metrics[0]['grad_norm'] > 0
assert stagger.evaluate(model=run, base=run, rows=2, samples=2)['tasks'][0]['kl']['mean'] == 0";
    place.python(script, &[]);
}

#[test]
fn a_module_is_imported_by_each_worker_and_a_missing_one_names_the_interpreter() {
    let place = with_bare_python();
    place.write("pack/numbers.py", "SCORE = 3");
    place.write(
        "pack/rewards.py",
        "from .numbers import SCORE\ndef score(completions): return [SCORE] * len(completions)",
    );
    place.write("pack/tools.py", "import absent");
    place.run("--reward python:pack.rewards:score --threads 1 --prompts-per-step 2 --steps 1 --set eval.every=0 --out run").ok();
    assert_eq!(place.metrics("run")[0]["reward"], 3.0);
    place.run("--resume --steps 2 --single-node --out run").ok();
    place.write("pack/numbers.py", "SCORE = 40");
    place.refuses("--resume --steps 3 --out run", "numbers.py has changed since the run began");
    let advice = format!("; install it for {}, or set `rewards.python`", place.path("bare/bin/python3").display());
    for flags in ["--reward python:absent:score", "--data calculator --tools python:pack.tools:add"] {
        place.refuses(flags, "No module named 'absent'");
        place.refuses(flags, &advice);
    }
}

#[test]
fn a_run_s_folder_stands_for_its_model() {
    let place = Place::new();
    place.run(&format!("{SMALL} --out first")).ok();
    place.write("sums.jsonl", json!({"prompt": "12+30=", "answer": 42}).to_string());
    for command in ["generate --data sums.jsonl --json --model", "compare --json tiny"] {
        assert_eq!(place.run(&format!("{command} first")).json(), place.run(&format!("{command} first/model")).json());
    }
    assert!(place.run("plan --model first --json").json()["roles"].is_array());
    place.run(&format!("{SMALL} --model first --teacher first --lora-rank 2 --out second")).ok();
    assert!(place.text("second/adapter/adapter_config.json").contains("first/model"));
    std::fs::remove_dir_all(place.path("first/model")).unwrap();
    place.refuses("eval --model first", "this run has not finished");
}

#[test]
fn a_hint_for_an_unknown_name_is_right_or_absent() {
    let place = Place::new();
    for (arguments, expected) in [
        ("--top-p 0.9", &["`--top-p` is a flag only of `launch eval`"][..]),
        ("--eval-every 5", &["did you mean `--set eval.every=VALUE`?"]),
        ("--clip-high=0.3", &["did you mean `--set loss.clip_high=VALUE`?"]),
        ("--stalenes 1", &["did you mean `--staleness`?"]),
        ("--learning-rate 1", &["did you mean `--lr`?"]),
        ("lr=1", &["did you mean `--lr`?"]),
        ("eval --sample 2", &["did you mean `--samples`?"]),
        ("swep", &["did you mean `sweep`?"]),
        ("train", &["`launch` trains when it is given no command"]),
        ("--min-new-tokens 3", &[]),
        ("--name first", &[]),
        ("report --eval-every 5", &[]),
        ("export run --out model --precision fp8", &[]),
        ("start", &[]),
    ] {
        let ended = place.run(arguments);
        let tips = Vec::from_iter(ended.stderr.lines().filter_map(|line| line.trim().strip_prefix("tip: ")));
        assert_eq!((ended.code, &tips[..]), (Some(2), expected), "{arguments}");
    }
}
