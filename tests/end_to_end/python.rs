//! The `stagger` package, and the real client of Weights & Biases.

use nix::sys::signal::Signal;

use crate::harness::{Place, signal};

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

result = stagger.evaluate(model=run.model, data=rows, reward=lambda completions: [2] * len(completions), samples=2)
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
