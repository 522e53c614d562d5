//! Lost workers and lost launchers. scripts/faults.py runs many more schedules than these.

use nix::sys::signal::Signal::{SIGINT, SIGKILL, SIGSTOP, SIGTERM};

use crate::harness::{Place, column, is_alive, signal, until};

#[test]
fn however_the_launcher_ends_no_worker_outlives_it() {
    for (how, code) in [(SIGINT, Some(130)), (SIGTERM, Some(130)), (SIGKILL, None)] {
        let place = Place::new();
        let mut run = place.start("--rollouts 2 --learners 2 --steps 100000 --checkpoint-every 0 --out run");
        run.reach("run", 3);
        signal(run.pid(), how);
        assert_eq!(run.wait().code, code);
        until("the workers to end", || (!place.workers("run", "").into_iter().any(is_alive)).then_some(()));
        let checkpoint = place.path(&format!("run/checkpoints/step-{:08}", place.metrics("run").len()));
        assert_eq!(checkpoint.exists(), code.is_some(), "{how}");
    }
}

#[test]
fn a_deterministic_run_gives_the_same_bytes_whatever_happens_to_its_processes() {
    let place = Place::new();
    let common = "--deterministic --staleness 3 --learners 2 --steps 150 --prompts-per-step 8 --checkpoint-every 20 \
                  --set eval.every=20 --set eval.prompts=16 --set rollout.lease_timeout_s=5 --set learner.max_restarts=4";
    place.run(&format!("{common} --out calm")).ok();

    let mut run = place.start(&format!("{common} --rollouts 4 --out wild"));
    run.reach("wild", 10);
    let servers = place.workers("wild", "rollout");
    signal(servers[0], SIGKILL);
    signal(servers[1], SIGKILL);
    run.reach("wild", 45);
    signal(place.workers("wild", "learner")[1], SIGKILL);
    until("the learners to be replaced", || (!place.workers("wild", "").contains(&servers[2])).then_some(()));
    run.reach("wild", 90);
    drop(run);
    until("the workers to end", || (!place.workers("wild", "").into_iter().any(is_alive)).then_some(()));
    assert!(place.run("--resume --rollouts 2 --out wild").ok().stderr.contains("resuming after step"));

    for file in ["model/model.safetensors", "samples.jsonl"] {
        assert!(place.read(&format!("calm/{file}")) == place.read(&format!("wild/{file}")), "{file} differs");
    }
    let evaluations =
        |run: &str| ["step", "reward"].map(|name| column(&place.rows(&format!("{run}/eval.jsonl")), name));
    assert_eq!(evaluations("wild"), evaluations("calm"));
    assert_eq!(
        column(&place.metrics("wild"), "lag_max"),
        (0..150).map(|step| f64::from(step).min(3.0)).collect::<Vec<_>>()
    );
}

#[test]
fn a_frozen_server_is_replaced_and_training_goes_on() {
    let place = Place::new();
    let mut run = place.start("--rollouts 2 --steps 1000000 --set rollout.lease_timeout_s=3 --out run");
    run.reach("run", 20);
    let frozen = place.workers("run", "rollout")[1];
    signal(frozen, SIGSTOP);
    until("its replacement", || (!place.workers("run", "rollout").contains(&frozen)).then_some(()));
    run.reach("run", place.metrics("run").len() + 20);
    assert!(
        !is_alive(frozen)
            && place.metrics("run").iter().all(|step| step["lag_max"].as_u64() <= step["staleness"].as_u64())
    );
}

#[test]
fn with_restarts_off_a_loss_ends_the_run_and_is_named() {
    let off = "--set rollout.max_restarts=0 --set learner.max_restarts=0 --set rollout.lease_timeout_s=5";
    for (role, rank, how, expected) in [
        ("rollout", 0, SIGKILL, "rollout 0 was killed"),
        ("learner", 1, SIGKILL, "learner 1 was killed"),
        ("learner", 0, SIGSTOP, "learner 0 was frozen"),
    ] {
        let place = Place::new();
        let mut run = place.start(&format!("--learners 2 --steps 100000 {off} --out run"));
        run.reach("run", 2);
        signal(place.workers("run", role)[rank], how);
        let ended = run.wait();
        let last = ended.stderr.lines().last().unwrap();
        assert!(
            ended.code == Some(1) && last.contains(expected) && last.contains(&format!("logs/{role}-{rank}.log")),
            "{last}"
        );
        assert!(!place.workers("run", "").into_iter().any(is_alive));
    }
}

#[test]
fn a_scheduler_that_signals_every_process_still_gets_a_checkpoint() {
    let place = Place::new();
    let mut run = place.start("--learners 2 --steps 100000 --checkpoint-every 0 --out run");
    run.reach("run", 3);
    [run.pid()].into_iter().chain(place.workers("run", "")).for_each(|pid| signal(pid, SIGTERM));
    let (ended, steps) = (run.wait(), place.metrics("run").len());
    assert!(
        ended.code == Some(130) && ended.stderr.contains(&format!("saved up to step {steps};")),
        "{}",
        ended.stderr
    );
}
