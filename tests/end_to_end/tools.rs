//! Episodes with tools and environments, on the built-in model that calls a calculator.

use nix::sys::signal::Signal::SIGKILL;
use serde_json::Value;

use crate::harness::{Place, column, is_alive, mean, signal, until};

pub const SMALL: &str = "--data calculator --prompts-per-step 4 --set learner.logged_samples=32 --set eval.every=0";

/// The body of a function `calculator`, which may go on to the right answer.
pub fn tool(body: &str) -> String {
    format!(
        "import math, os, random, time\n\
         def calculator(expression: str) -> int:\n    'Sums.'\n    {body}\n    \
         return sum(math.prod(map(int, term.split('*'))) for term in expression.split('+'))\n"
    )
}

pub fn replies(place: &Place, run: &str) -> Vec<String> {
    let samples = place.rows(&format!("{run}/samples.jsonl"));
    let messages = samples.iter().flat_map(|sample| sample["messages"].as_array().into_iter().flatten());
    messages
        .filter(|message| message["role"] == "tool")
        .map(|reply| reply["content"].as_str().unwrap().into())
        .collect()
}

pub fn total(rows: &[Value], name: &str) -> f64 {
    column(rows, name).iter().sum()
}

#[test]
fn the_built_in_task_is_learned_with_its_tool_and_not_without() {
    let place = Place::new();
    place.run("--rollouts 2 --learners 2 --data calculator --staleness 1 --steps 50 --out with").ok();
    place.run("--single-node --threads 1 --data calculator --tools= --steps 50 --out without").ok();
    let (with, without) = (place.metrics("with"), place.metrics("without"));
    assert!(mean(&column(&with[45..], "reward")) > mean(&column(&with[..3], "reward")) + 0.3);
    assert!(mean(&column(&without[45..], "reward")) < 0.05);
    assert!(column(&with[45..], "turns")[0] > 1.7 && column(&with[45..], "tool_calls")[0] > 0.7);
    assert!(column(&with, "lag_max").iter().all(|lag| *lag <= 1.0) && total(&with, "restarts") == 0.0);
    place.run("report with").ok();
    assert!(place.text("with/report.html").contains("assistant: calls calculator("));

    let eval = "eval --data calculator --model with/model --base tiny-calculator --rows 40 --samples 2 --json";
    let task = &place.run(&format!("{eval} --completions all.jsonl")).json()["tasks"][0];
    assert!(task["greedy"]["mean"].as_f64().unwrap() > 0.7 && task["kl"]["mean"].as_f64().unwrap() > 0.1, "{task}");
    let other = place.run("eval --data calculator --off-task addition --rows 20 --temperature 0 --json").json();
    assert!(other["tasks"][1]["greedy"]["mean"] == 0.0, "the model that can add is another: {other}");
    assert_eq!(place.rows("all.jsonl")[0]["messages"][1]["role"], "tool");
}

#[test]
fn a_deterministic_run_gives_the_same_bytes_whatever_its_tools_delays_its_cache_and_its_processes() {
    let place = Place::with_python();
    place.write("tool.py", tool("time.sleep(random.random() * float(os.environ.get('DELAY', 0)))"));
    let common = format!(
        "{SMALL} --tools python:tool.py:calculator --deterministic --staleness 2 --steps 30 --checkpoint-every 5 \
         --set eval.every=10 --set eval.prompts=8 --set prompts.max_tokens=20 --set episodes.max_tokens=100"
    );
    place.run(&format!("{common} --set rollout.prefix_cache=false --out calm")).ok();
    // This cache holds three episodes or so, and the others are computed again.
    let wild = format!("{common} --rollouts 3 --set rollout.cache_gb=0.00013 --out wild");
    let mut run = place.start_with(&wild, &[("DELAY", "0.1")]);
    run.reach("wild", 4);
    signal(place.workers("wild", "rollout")[0], SIGKILL);
    run.reach("wild", 17);
    drop(run);
    until("the workers to end", || (!place.workers("wild", "").into_iter().any(is_alive)).then_some(()));
    assert!(place.run("--resume --rollouts 2 --out wild").ok().stderr.contains("resuming after step"));

    for file in ["model/model.safetensors", "samples.jsonl"] {
        assert!(place.read(&format!("calm/{file}")) == place.read(&format!("wild/{file}")), "{file} differs");
    }
    assert_eq!(column(&place.metrics("wild"), "lag_max"), Vec::from_iter((0..30).map(|step| f64::from(step).min(2.0))));
    assert!(total(&place.metrics("wild"), "tool_calls") > 5.0);
}

#[test]
fn what_a_tool_gets_wrong_comes_back_as_text_even_if_it_exits() {
    let place = Place::with_python();
    let run = |name: &str, body: &str, flags: &str| {
        place.write(&format!("{name}.py"), tool(body));
        let run =
            place.run(&format!("{SMALL} --steps 2 --tools python:{name}.py:calculator {flags} --out {name}")).ok();
        place.write(&format!("{name}.log"), run.stderr);
        (replies(&place, name), place.metrics(name))
    };
    for (name, body, flags, reply) in [
        ("raises", "raise ValueError('no')", "", "{'error': 'no'}"),
        ("finds_none", "next(iter([]))", "", "{'error': 'StopIteration'}"),
        ("exits", "raise SystemExit(2)", "", "{'error': 'SystemExit: 2'}"),
        ("hangs", "time.sleep(999)", "--set episodes.tool_timeout_s=0.2", "{'error': 'no answer within 0.2 s'}"),
    ] {
        let (replies, metrics) = run(name, body, flags);
        let count = replies.iter().filter(|text| *text == reply).count() as f64;
        assert!(count > 5.0 && total(&metrics, "tool_errors") == replies.len() as f64, "{replies:?}");
        assert_eq!(total(&metrics, "unscored_samples"), 0.0);
        assert_eq!(place.text(&format!("{name}.log")).matches("the tool `calculator` failed in").count(), 1);
    }
    assert!(place.text("raises.log").contains("most often with: ValueError: no ("));

    let (replies, _) = run("lists", "return [{'url': 'u', 'text': 't'}]", "--max-turns 1");
    assert!(replies.contains(&"[{'url': 'u', 'text': 't'}]".into()), "{replies:?}");
    let (replies, metrics) = run("talks", "return 'é' * 999", "--max-turns 1 --set episodes.max_tool_chars=3");
    assert!(replies.len() > 5 && replies.iter().any(|text| text == "ééé\n[the rest is cut]"), "{replies:?}");
    let limits = &metrics[0]["limits_reached"];
    assert!(limits["max_turns"].as_u64() > Some(0) && limits["episodes.max_tool_chars"].is_u64(), "{limits}");
    assert!(metrics[0]["turns"] == 1.0 && metrics[0]["truncated_share"].as_f64() > Some(0.0));

    // Only the calls that end the process read an error, and no other suffers for them.
    let (replies, metrics) = run("dies", "if expression[-1] in '012': os._exit(3)", "--staleness 0");
    let calls = place.text("dies/samples.jsonl");
    let fatal = ["0", "1", "2"].map(|digit| calls.matches(&format!("{digit}\"}}}}}}]")).count()).iter().sum::<usize>();
    let told = replies.iter().filter(|text| *text == "{'error': 'its process ended with status 3'}").count();
    assert!(told == fatal && (1..replies.len()).contains(&told), "{fatal} {replies:?}");
    assert_eq!(total(&metrics, "unscored_samples"), 0.0);
    assert!(!place.text("dies.log").contains("the tool `calculator` failed"));
}

#[test]
fn a_slow_episode_holds_no_lane_and_keeps_its_lease() {
    let place = Place::with_python();
    // The first call returns only once the calls of later steps have come, and the lease would have expired.
    let body = "calls.append(1)\n    if len(calls) == 1:\n        time.sleep(7)\n        open('seen', 'w').write(str(len(calls)))";
    place.write("tool.py", tool(body) + "calls = []\n");
    let flags = "--set rollout.lanes=8 --set rollout.lease_timeout_s=3 --set episodes.python_workers=1";
    place.run(&format!("{SMALL} --tools python:tool.py:calculator --staleness 3 --steps 4 {flags} --out run")).ok();
    let calls = 32.0 * total(&place.metrics("run"), "tool_calls");
    let seen: f64 = place.text("seen").parse().unwrap();
    assert!(seen > 0.7 * calls && seen <= calls, "{seen} of {calls}");
}

#[test]
fn an_environment_shapes_the_prompt_and_rewards_see_it_and_the_whole_conversation() {
    let place = Place::with_python();
    place.write(
        "desk.py",
        r#"
import threading
class Desk:
    def __init__(self): self.thread = threading.get_ident()
    def reset(self, a, **row):
        self.uses = 0
        return f"What is {a}*111+11?"
    def calculator(self, expression: str) -> str:
        "Sums."
        assert self.thread == threading.get_ident()
        self.uses += 1
        return "123456"
    async def get_reward(self): return 10 * self.uses
    @property
    def used(self): return self.uses
    def _hidden(self, untyped): pass
def heard(prompts, completions, environments, **_):
    for prompt, turns, desk in zip(prompts, completions, environments):
        assert prompt[0]["content"].startswith("What is") and turns[0]["role"] == "assistant"
        assert desk.used == sum(turn["content"] == "123456" and turn["role"] == "tool" for turn in turns)
    return [len(turns) for turns in completions]
"#,
    );
    place.write("rows.jsonl", (100..140).map(|a| format!("{{\"a\": {a}}}\n")).collect::<String>());
    let common = "--model tiny-calculator --data rows.jsonl --env python:desk.py:Desk --steps 2 --prompts-per-step 4 \
                  --set learner.logged_samples=32 --set eval.every=2";
    for (run, reward, weight) in [("alone", "", 0.0), ("both", "--reward python:desk.py:heard", 1.0)] {
        let stderr = place.run(&format!("{common} {reward} --out {run}")).ok().stderr;
        assert!(!stderr.contains("repeat") && !stderr.contains("failed"), "{stderr}");
        for sample in place.rows(&format!("{run}/samples.jsonl")) {
            let messages = sample["messages"].as_array().unwrap();
            let uses = messages.iter().filter(|turn| turn["role"] == "tool" && turn["content"] == "123456").count();
            assert_eq!(sample["reward"], 10.0 * uses as f64 + weight * messages.len() as f64, "{sample}");
            assert!(sample["prompt"].as_str().unwrap().ends_with("*111+11?<eos><assistant>"));
        }
        assert!(replies(&place, run).len() > 5);
    }
}

#[test]
fn an_environment_whose_method_hangs_still_gives_its_reward() {
    let place = Place::with_python();
    let class = "import time\nclass Slow:\n    def reset(self): pass\n    def get_reward(self): return 1\n    \
                 def calculator(self, expression: str): time.sleep(999)\n";
    place.write("slow.py", class);
    place.run(&format!("{SMALL} --env python:slow.py:Slow --steps 1 --set episodes.tool_timeout_s=0.2 --out run")).ok();
    let step = &place.metrics("run")[0];
    assert!(step["unscored_samples"] == 0 && step["tool_errors"].as_u64() > Some(3), "{step}");
}

#[test]
fn a_program_that_cannot_work_is_refused_before_the_run() {
    let place = Place::with_python();
    place.write("bad.py", "def untyped(x): pass\ndef calculator(): pass\nclass Empty: pass\n");
    for (flags, expected) in [
        ("--tools bad.py", "must be python:FILE:FUNCTION"),
        ("--tools python:bad.py:missing", "has no function `missing`"),
        ("--tools python:bad.py:untyped", "`x` of `untyped` needs a type annotation"),
        ("--tools python:bad.py:calculator --tools calculator", "two tools are called `calculator`"),
        ("--env python:bad.py:Empty", "needs a method `reset`"),
        ("--agent python:bad.py:untyped", "must take three arguments"),
        ("--agent python:bad.py:untyped --tools calculator", "calls its own tools"),
        ("--model tiny", "has no chat template"),
    ] {
        place.refuses(&format!("--data calculator {flags}"), expected);
    }
}

#[test]
fn a_stop_string_ends_each_turn_of_an_episode_and_stays_in_its_text() {
    let place = Place::new();
    place.write("sums.jsonl", "{\"question\": \"What is 655*320+10?\", \"answer\": 209610}\n");
    let generate = "generate --model tiny-calculator --tools calculator --data sums.jsonl --temperature 0 --json";
    let messages = |flags: &str| {
        place.run(&format!("{generate} --max-new-tokens 24 {flags}")).lines().remove(0)["messages"].take()
    };
    let first_turn = messages("--stop * --max-turns 1")[0]["content"].take();
    assert!(first_turn.as_str().unwrap().ends_with("655*"), "{first_turn}");
    // The tool's reply has these digits too, and only the model's own end a turn.
    let whole = messages("--stop 96");
    assert_eq!([&whole[1]["content"], &whole[2]["content"]], ["209610", "2096"], "{whole}");
}
