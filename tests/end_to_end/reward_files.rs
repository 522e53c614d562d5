//! Python rewards that fork, start pools, live in packages, or only watch.

use serde_json::json;

use crate::harness::{Place, column, is_alive, until};

fn place() -> Place {
    let place = Place::with_python();
    let row = |n: u32| format!("{}\n", json!({"prompt": format!("{n}+1="), "completion": "7", "answer": n}));
    place.write("rows.jsonl", (0..8).map(row).collect::<String>());
    place
}

fn rewards(place: &Place, reward: &str) -> Vec<f64> {
    let command = format!("score --data rows.jsonl --json --set rewards.python_workers=1 --reward python:{reward}");
    column(&place.run(&command).lines(), "reward")
}

const ANSWERS: [f64; 8] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0];

#[test]
fn a_forked_child_answers_nothing_and_no_child_outlives_its_worker() {
    let place = place();
    let source = r#"
import os, subprocess

def f(completions, answer):
    if (child := os.fork()) == 0:
        if answer[0] % 2:
            raise ValueError("in the child")
        return [-1.0]
    os.waitpid(child, 0)
    escaped = subprocess.Popen(["sleep", "600"], start_new_session=True)
    open("children", "a").write(f"{escaped.pid}\n")
    return answer
"#;
    place.write("r.py", source);
    assert_eq!(rewards(&place, "r.py:f"), ANSWERS);
    let children: Vec<i32> = place.text("children").lines().map(|pid| pid.parse().unwrap()).collect();
    until("the children to end", || {
        (!cfg!(target_os = "linux") || !children.iter().any(|pid| is_alive(*pid))).then_some(())
    });
}

#[test]
fn a_reward_in_a_package_has_its_relative_imports_and_its_process_pools() {
    let place = place();
    let source = r#"
import multiprocessing
from .parts import same

def work(truth):
    return same(truth)

pool = None

def f(solution_str, ground_truth):
    global pool
    pool = pool or multiprocessing.get_context("spawn").Pool(1)
    return pool.apply(work, [ground_truth])
"#;
    for (folder, is_package) in [("far/away/graders", true), ("bare", false)] {
        place.write(&format!("{folder}/main.py"), source);
        place.write(&format!("{folder}/parts.py"), "def same(value): return value");
        if is_package {
            place.write(&format!("{folder}/__init__.py"), "from .main import f");
        }
        assert_eq!(rewards(&place, &format!("{folder}/main.py:f")), ANSWERS);
    }
    place.write("heavy/__init__.py", "import what_is_not_installed");
    place.write("heavy/math.py", "def f(solution_str, ground_truth): return ground_truth");
    assert_eq!(rewards(&place, "heavy/math.py:f"), ANSWERS);
}

#[test]
fn verl_s_batch_form_is_scored_and_its_extra_info_has_the_turns() {
    let place = place();
    let source = "def f(data_sources, solution_strs, ground_truths, extra_infos, **_):\n    \
                  return [{'score': truth + info['num_turns'] - 2} for truth, info in zip(ground_truths, extra_infos)]";
    place.write("r.py", source);
    assert_eq!(rewards(&place, "r.py:f"), ANSWERS);
}

#[test]
fn a_watched_term_may_fail_for_ever() {
    let place = place();
    place.write("r.py", "def f(completions): raise RuntimeError('the judge is down')");
    let common = "--data rows.jsonl --reward exact --reward 0*python:r.py:f --set rewards.max_failures=2";
    let ended = place.run(&format!("{common} --single-node --deterministic --steps 3 --out run")).ok();
    assert!(ended.stderr.contains("the judge is down"), "{}", ended.stderr);
    assert_eq!(column(&place.metrics("run"), "unscored_samples"), [0.0; 3]);
    assert_eq!(column(&place.run(&format!("score {common} --json")).lines(), "reward")[6..], [0.0, 1.0]);
}
