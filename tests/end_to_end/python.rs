//! The `stagger` package, and the real client of Weights & Biases.

use nix::sys::signal::Signal;

use crate::harness::{Place, column, signal};

#[test]
fn the_package_trains_sweeps_and_evaluates_with_rows_and_functions_of_its_own() {
    let script = r#"
import os, stagger
rows = [{"prompt": f"{n}+19=", "answer": str(n + 19), "bonus": n % 2} for n in range(10, 50)]
scale = 3
def right(completions, answer, **_):
    return [scale * (text == own) for text, own in zip(completions, answer)]

small = dict(single_node=True, threads=1, prompts_per_step=4, steps=3)
run = stagger.train(
    data={"first": rows[:20], "second": (0.75, rows[20:])}, reward=[right, (0.5, lambda completions, bonus: bonus)],
    learner={"epochs": 2}, out="a b", **small,
)
assert [row["step"] for row in run.metrics] == [1, 2, 3] and os.path.exists(f"{run.model}/model.safetensors")
last = run.metrics[-1]
assert set(last["rewards_by_source"]) == {"first", "second"}, last
assert abs(last["reward"] - last["scores"]["right"] - 0.5 * last["scores"]["reward"]) < 1e-9, last
assert stagger.train(from_=run, steps=4, lr=1e-5, out="branch").metrics[0]["lr"] == 1e-5
stagger.train(data=rows, reward=right, out="own", **small)
right.note = "This changes its pickle, and not its source."
assert stagger.train(data=rows, reward=right, out="own", resume=True, **small | {"steps": 4}).summary["steps"] == 4
try:
    stagger.train(data=rows, reward=lambda completions: [1] * len(completions), out="own", resume=True, **small)
    raise AssertionError
except stagger.StaggerError as error:
    assert error.code == 2

lambdas = [lambda completions: [1] * len(completions), (0.25, lambda completions: [4] * len(completions))]
result = stagger.evaluate(model=run.model, data=rows, reward=lambdas, samples=2)
assert result["tasks"][0]["rows"] == 40 and result["tasks"][0]["greedy"]["mean"] == 2, result
swept = stagger.sweep(grid={"staleness": [0, 1]}, data=rows, reward=right, out="sweep", **small)
assert [(row["staleness"], row["status"]) for row in swept] == [(0, "done"), (1, "done")], swept
scale = 4
again = stagger.sweep(grid={"staleness": [0, 1]}, data=rows, reward=right, out="sweep", resume=True, **small)
assert again == swept == stagger.sweep(out="sweep", resume=True)

try:
    stagger.train(data=rows, learning_rate=1, out="refused")
except stagger.StaggerError as error:
    assert error.code == 2 and "did you mean `lr`" in str(error) and not os.path.exists("refused")
else:
    raise AssertionError
"#;
    let place = Place::with_clients();
    place.python(script, &[]);
    std::fs::remove_dir_all(place.path("a b")).unwrap();
    place.run("--resume --steps 5 --out branch").ok();
}

#[test]
fn an_interrupt_of_the_package_saves_a_checkpoint() {
    let script = r#"
import os, signal, stagger, threading, time
def interrupt():
    while not os.path.exists("run/metrics.jsonl"):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=interrupt, daemon=True).start()
try:
    stagger.train(steps=100000, checkpoint_every=0, out="run")
except KeyboardInterrupt:
    assert len(os.listdir("run/checkpoints")) == 1
else:
    raise AssertionError
"#;
    Place::with_clients().python(script, &[]);
}

#[test]
fn offline_wandb_holds_each_step_once_after_a_kill_and_a_resume() {
    let place = Place::with_clients().with("WANDB_MODE", "offline").with("WANDB_ERROR_REPORTING", "false");
    let home = place.path("home").to_str().unwrap().to_owned();
    let place = place.with("HOME", home);
    let flags = "--wandb tests --single-node --threads 1 --prompts-per-step 4 --checkpoint-every 7 --set eval.every=50";
    let mut run = place.start(&format!("{flags} --set eval.prompts=4 --steps 1000000 --out run"));
    crate::harness::until("the client", || place.path("run/wandb/latest-run").exists().then_some(()));
    run.reach("run", place.metrics("run").len() + 60);
    signal(run.pid(), Signal::SIGKILL);
    run.wait();
    let mut run = place.start("--resume --out run");
    run.reach("run", place.metrics("run").len() + 30);
    signal(run.pid(), Signal::SIGINT);
    let stderr = run.wait().stderr;
    assert!(!stderr.contains("Weights & Biases"), "{stderr}");
    place.python(include_str!("wandb_test.py"), &[]);
}

/// As online, where each run keeps the first figures that it gets for a step.
const ONLINE_WANDB: &str = r#"
import json, os, types
Settings = Table = dict
class Run:
    offline, url, tags, summary = False, "", (), {}
    def __init__(self, id):
        self.path = f"cloud-{id}.jsonl"
        self.resumed = os.path.exists(self.path)
        self.step = len(open(self.path).readlines()) + 1 if self.resumed else 0
    def log(self, row, step, commit):
        if step >= self.step:
            with open(self.path, "a") as file:
                print(json.dumps({"time_s": row["train/time_s"]}), file=file)
    define_metric = finish = lambda *_, **__: None
init = lambda id, **_: Run(id)
"#;

#[test]
fn online_wandb_gets_the_new_figures_of_steps_that_are_trained_again() {
    let place = Place::with_python().with("PYTHONPATH", "modules");
    place.write("modules/wandb.py", ONLINE_WANDB);
    let sent = |arguments: &str| {
        place.run(&format!("{arguments} --out run")).ok();
        let id = place.text("run/wandb/id");
        assert_eq!(
            column(&place.rows(&format!("cloud-{id}.jsonl")), "time_s"),
            column(&place.metrics("run"), "time_s")
        );
        id
    };
    let first = sent("--wandb tests --single-node --threads 1 --prompts-per-step 2 --steps 2");
    assert_eq!(sent("--resume --steps 4"), first);
    std::fs::remove_dir_all(place.path("run/checkpoints/step-00000004")).unwrap();
    assert_ne!(sent("--resume --steps 5"), first);
}
