//! The Python that tools and environments get, and what becomes of episodes when their worker dies.

use std::collections::BTreeSet;

use nix::sys::signal::Signal::SIGKILL;
use serde_json::{Value, json};

use crate::harness::{Place, is_alive, signal, until};
use crate::tools::{SMALL, replies, tool, total};

const ONE_STEP: &str = "--single-node --threads 1 --staleness 0 --steps 1 --set eval.every=0 --out run";

fn count(sample: &Value, role: &str) -> usize {
    sample["messages"].as_array().unwrap().iter().filter(|message| message["role"] == role).count()
}

#[test]
fn tools_and_environments_may_use_alarms_and_connections_of_the_main_thread() {
    let place = Place::with_python();
    let code = r#"
import asyncio, signal, sqlite3, time
database = sqlite3.connect(":memory:")
def ring(*_): raise TimeoutError("rang")
def rings():
    try:
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.005)
        time.sleep(999)
    except Exception as error:
        return str(error)
def calculator(expression: str) -> str:
    return f"{rings()} {database.execute('select 7').fetchone()[0]} {asyncio.run(asyncio.sleep(0, 8))}"
class Desk:
    def __init__(self): self.own = sqlite3.connect(":memory:")
    def reset(self): self.uses = 0
    def get_reward(self):
        self.uses += 1
        return (rings() == "rang") + self.own.execute("select 2").fetchone()[0] * self.uses
"#;
    place.write("own.py", code);
    place
        .run(&format!("{SMALL} {ONE_STEP} --max-turns 1 --tools python:own.py:calculator --env python:own.py:Desk"))
        .ok();
    let replies = replies(&place, "run");
    assert!(
        replies.len() > 5 && replies.iter().all(|text| text == "rang 7 8" || text.contains("malformed")),
        "{replies:?}"
    );
    assert!(place.rows("run/samples.jsonl").iter().all(|sample| sample["reward"] == 3.0));
}

#[test]
fn calls_that_compute_take_turns_and_only_their_own_time_counts() {
    let place = Place::with_python();
    // Together they compute for longer than the limit.
    let body = "end = time.thread_time() + 0.06\n    while time.thread_time() < end: pass";
    place.write("tool.py", tool(body));
    let flags = "--max-turns 1 --set episodes.python_workers=1 --set episodes.tool_timeout_s=1 --prompts-per-step 10";
    place.run(&format!("--data calculator {ONE_STEP} --tools python:tool.py:calculator {flags}")).ok();
    let counts = &place.metrics("run")[0]["tools"]["calculator"];
    assert!(counts["calls"].as_u64() > Some(20), "{counts}");
    assert!(!counts["commonest_error"].to_string().contains("no answer"), "{counts}");
}

#[test]
fn the_episodes_of_a_killed_worker_are_played_again_and_it_leaves_no_process() {
    let place = Place::with_python();
    let code = r#"
import os, subprocess, time
class Desk:
    def reset(self): self.uses = 0
    def calculator(self, expression: str) -> int:
        self.uses += 1
        if not os.path.exists("pids"):
            child = subprocess.Popen(["sleep", "999"], start_new_session=True)
            open("pids", "w").write(f"{os.getppid()} {os.getpid()} {child.pid}\n")
            time.sleep(999)
        return 1
    def get_reward(self): return self.uses
"#;
    place.write("desk.py", code);
    let run = place.start(&format!("{SMALL} {ONE_STEP} --env python:desk.py:Desk --set episodes.python_workers=1"));
    let text = until("a call", || std::fs::read_to_string(place.path("pids")).ok().filter(|text| text.ends_with('\n')));
    let pids = Vec::from_iter(text.split_whitespace().map(|pid| pid.parse::<i32>().unwrap()));
    signal(pids[0], SIGKILL);
    run.wait().ok();
    until("the worker to end", || (!pids.iter().copied().any(is_alive)).then_some(()));
    assert_eq!(total(&place.metrics("run"), "unscored_samples"), 0.0);
    for sample in place.rows("run/samples.jsonl") {
        let answered = sample["messages"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|turn| turn["role"] == "tool" && turn["content"] == "1");
        assert_eq!(sample["reward"], answered.count() as f64, "{sample}");
    }
}

#[test]
fn an_episode_that_ends_its_environment_s_process_ranks_last() {
    let place = Place::with_python();
    let class = "import os\nclass Desk:\n    def reset(self): pass\n    def get_reward(self): return -2\n    \
                 def calculator(self, expression: str): os._exit(3)\n";
    place.write("desk.py", class);
    let flags = "--data calculator --prompts-per-step 1 --set learner.logged_samples=8 --max-turns 1";
    place.run(&format!("{flags} {ONE_STEP} --env python:desk.py:Desk")).ok();
    let samples = place.rows("run/samples.jsonl");
    let has_called = |sample: &Value| sample["messages"][0]["tool_calls"].is_array() && count(sample, "tool") == 0;
    assert!(samples.iter().any(has_called) && !samples.iter().all(has_called), "{samples:?}");
    for sample in &samples {
        assert_eq!(sample["reward"], if has_called(sample) { -3.0 } else { -2.0 }, "{sample}");
    }
}

#[test]
fn retired_workers_do_not_pile_up() {
    let place = Place::with_python();
    // Every call retires its worker, and one episode keeps each worker alive until all have begun.
    let code = r#"
import os, time
held = []
class Desk:
    def reset(self): print(os.getpid(), file=open("pids", "a"), flush=True)
    def calculator(self, expression: str): time.sleep(999)
    def get_reward(self):
        held.append(self)
        while held[0] is self and len(open("pids").readlines()) < 64: time.sleep(0.05)
        return 0
"#;
    place.write("desk.py", code);
    let flags = "--data calculator --single-node --threads 1 --staleness 7 --steps 8 --prompts-per-step 1 --max-turns 1 \
                 --set episodes.in_flight=32 --set episodes.python_workers=1 --set episodes.tool_timeout_s=0.05";
    place.run(&format!("{flags} --env python:desk.py:Desk --set eval.every=0 --out run")).ok();
    assert_eq!(BTreeSet::from_iter(place.text("pids").lines()).len(), 2);
}

#[test]
fn each_row_picks_its_environment_and_rewards_get_just_the_attributes_that_they_name() {
    let place = Place::with_python();
    let code = r#"
import collections, dataclasses
@dataclasses.dataclass
class Move:
    to: tuple
class Maze:
    def reset(self, **row):
        self.columns, self.seen, self.walls = sorted(row), {(0, 1): [Move((2, 3))], 4: {5}}, 'x' * 99_999
        self.visits = collections.defaultdict(lambda: 0, {1: 2})
        self.rules = {"key": lambda x: x}
        return "What is 1?"
    def walk(self): pass
    @property
    def costly(self): open("asked", "w").close()
class Quiz(Maze):
    def answer(self): pass
def judge(completions, environment, **others):
    for name, own in zip(environment, others["environments"]):
        assert isinstance(own, Quiz) == (name == "quiz") and own.columns == ["seed"]
        assert own.seen == {(0, 1): [Move((2, 3))], 4: {5}} and own.visits == {1: 2}
        for lacking in ["WALLS".lower(), "rules"]:
            try:
                getattr(own, lacking, None)
                raise AssertionError
            except LookupError:
                pass
    return [float(name == "quiz") for name in environment]
"#;
    place.write("own.py", code);
    let rows = |names: [&str; 2]| names.map(|name| json!({"environment": name, "seed": 1}).to_string()).join("\n");
    place.write("rows.jsonl", rows(["Maze", "quiz"]));
    let eval = "eval --model tiny-calculator --data rows.jsonl --temperature 0 --reward python:own.py:judge \
                --env python:own.py:Maze --env quiz=python:own.py:Quiz";
    place.run(&format!("{eval} --completions all.jsonl")).ok();
    let scored = place.rows("all.jsonl");
    assert_eq!([&scored[0]["reward"], &scored[1]["reward"]], [0.0, 1.0], "{scored:?}");
    assert!(!place.path("asked").exists());
    place.write("rows.jsonl", rows(["Maze", "Quiz"]));
    place.refuses(eval, r#"line 2: the row's `environment` is "Quiz", and there are ["Maze", "quiz"]"#);
    place.refuses(&format!("{eval} --env python:other.py:Maze"), "two environments are called `Maze`");
}
