//! What is kept, and who is blamed, when a learner is in the middle of a long step.

use nix::sys::signal::Signal::{SIGABRT, SIGKILL, SIGSTOP, SIGTERM};

use crate::harness::{Place, column, is_alive, signal, until};

/// With HOLD set, its call of that number waits until the file `held` is removed.
const SLOW_LOSS: &str = r#"
import os, time
calls = 0
def loss(logprobs):
    global calls
    calls += 1
    if calls == int(os.environ.get("HOLD", 0)):
        open("held", "w").close()
        while os.path.exists("held"):
            time.sleep(0.01)
    return -logprobs
"#;
const SMALL: &str =
    "--threads 1 --prompts-per-step 4 --steps 6 --set loss.function=python:slow.py:loss --set rewards.timeout_s=999";

#[test]
fn a_stop_saves_the_last_whole_step_without_waiting_for_the_one_under_way() {
    let place = Place::with_clients();
    place.write("slow.py", SLOW_LOSS);
    let common = format!("{SMALL} --deterministic --learners 2");
    let whole = place.start(&format!("{common} --out whole"));
    let run = place.start_with(&format!("{common} --out cut"), &[("HOLD", "4")]);
    until("the long step", || place.path("held").exists().then_some(()));
    signal(run.pid(), SIGTERM);
    until("the checkpoint", || place.path("cut/checkpoints/step-00000003").exists().then_some(()));
    signal(run.pid(), SIGKILL);
    run.wait();
    until("the workers to end", || (!place.workers("cut", "").into_iter().any(is_alive)).then_some(()));

    assert!(place.run("--resume --out cut").ok().stderr.contains("resuming after step 3"));
    whole.wait().ok();
    assert!(place.read("cut/model/model.safetensors") == place.read("whole/model/model.safetensors"));
}

#[test]
fn a_stop_between_two_updates_of_a_step_saves_at_once_too() {
    let place = Place::with_clients();
    place.write("slow.py", SLOW_LOSS);
    let flags = format!("{SMALL} --single-node --set learner.epochs=2 --out run");
    let run = place.start_with(&flags, &[("HOLD", "6")]);
    until("the long step", || place.path("held").exists().then_some(()));
    signal(run.pid(), SIGTERM);
    until("the checkpoint", || place.path("run/checkpoints/step-00000002").exists().then_some(()));
    std::fs::remove_file(place.path("held")).unwrap();
    let ended = run.wait();
    assert!(ended.code == Some(130) && ended.stderr.contains("saved up to step 2;"), "{}", ended.stderr);
    assert_eq!(column(&place.metrics("run"), "step"), [1.0, 2.0]);
    assert!(place.text("run/checkpoints/step-00000002/state.json").contains("\"updates\":5"));
}

/// NCCL's watchdog writes this line in the rank that waits, and then aborts it.
#[test]
fn the_learner_that_stalled_is_named_and_not_the_one_that_gave_up_waiting() {
    use std::io::Write;

    let place = Place::new();
    let mut run = place.start("--learners 2 --steps 100000 --set learner.max_restarts=0 --out run");
    run.reach("run", 2);
    let learners = place.workers("run", "learner");
    signal(learners[1], SIGSTOP);
    let mut log = std::fs::File::options().append(true).open(place.path("run/logs/learner-0.log")).unwrap();
    writeln!(log, "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)").unwrap();
    signal(learners[0], SIGABRT);
    let stderr = run.wait().stderr;
    assert!(stderr.contains("error: learner 1 stalled") && stderr.contains("learner 0 gave up waiting"), "{stderr}");
}
