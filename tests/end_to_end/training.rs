use std::collections::BTreeSet;

use crate::harness::{Place, column, is_alive, mean};

#[test]
fn four_servers_and_two_learners_learn_within_the_bound_and_leave_a_whole_run_folder() {
    let place = Place::new();
    let summary = place.run("--rollouts 4 --learners 2 --steps 300 --out run --json --set eval.every=150").json();
    let metrics = place.metrics("run");
    assert_eq!(column(&metrics, "step"), (1..=300).map(f64::from).collect::<Vec<_>>());
    let rewards = column(&metrics, "reward");
    assert!(mean(&rewards[280..]) > mean(&rewards[..5]) + 0.15, "{summary}");
    let bounds = column(&metrics, "staleness");
    assert!(column(&metrics, "lag_max").iter().zip(&bounds).all(|(lag, bound)| lag <= bound && *bound <= 16.0));
    assert!(summary["lag_max"].as_u64() > Some(0) && !place.text("run/logs/warnings.log").contains("step"));
    for name in
        ["time_s", "completion_tokens", "length", "entropy", "grad_norm", "logprob_gap_max", "is_ess", "sync_bytes"]
    {
        assert!(mean(&column(&metrics, name)) > 0.0, "{name}");
    }
    for name in ["learner_idle", "rollout_idle"] {
        assert!(column(&metrics, name).iter().all(|share| (0.0..=1.0).contains(share)), "{name}");
    }
    assert!(metrics[0]["kl"].is_null());
    let evaluations = place.rows("run/eval.jsonl");
    assert_eq!(column(&evaluations, "step"), [0.0, 150.0, 300.0]);
    assert!(column(&evaluations, "reward")[2] > column(&evaluations, "reward")[0] + 0.05);
    for sample in place.rows("run/samples.jsonl") {
        let sum: u32 = sample["prompt"].as_str().unwrap().split(['+', '=']).filter_map(|n| n.parse::<u32>().ok()).sum();
        assert_eq!(sample["reward"] == 1.0, sample["completion"].as_str() == Some(&sum.to_string()), "{sample}");
    }
    assert_eq!(
        (place.workers("run", "rollout").len(), place.workers("run", "").into_iter().collect::<BTreeSet<_>>().len()),
        (4, 6)
    );
    assert!(!place.workers("run", "").into_iter().any(is_alive));
    assert!(place.text("run/logs/learner-1.log").contains("loaded"));

    // The export is the trained model, and the config repeats the run.
    let again = place
        .run("--config run/config.toml --model run/model --rollouts 1 --learners 1 --steps 5 --out again --json")
        .json();
    assert!(mean(&column(&place.metrics("again"), "reward")) > mean(&rewards[..5]) + 0.1, "{again}");
    place.refuses("--out run", "already holds a run");
}

#[test]
fn one_process_learns_too_in_both_precisions() {
    for precision in ["fp32", "bf16"] {
        let place = Place::new();
        place.run(&format!("--single-node --threads 1 --steps 300 --precision {precision} --out run")).ok();
        let rewards = column(&place.metrics("run"), "reward");
        assert!(mean(&rewards[280..]) > mean(&rewards[..5]) + 0.15, "{precision}");
        assert_eq!(place.workers("run", "rollout"), place.workers("run", "learner"));
    }
}

#[test]
fn a_synchronous_run_has_no_mismatch_and_a_small_file_wraps_around() {
    let place = Place::new();
    place.write(
        "ten.jsonl",
        (0..10).map(|n| format!("{{\"question\": \"{n} and {n}?\", \"answer\": {}}}\n", 2 * n)).collect::<String>(),
    );
    let common =
        "--model FIXTURES/pytorch/llama --data ten.jsonl --prompts-per-step 4 --steps 12 --rollouts 2 --kl-beta 0.1";
    place.run(&format!("{common} --staleness 0 --temperature 0.6 --out sync")).ok();
    let metrics = place.metrics("sync");
    assert_eq!(column(&metrics, "lag_max"), [0.0; 12]);
    assert!(column(&metrics, "logprob_gap_max").iter().all(|gap| *gap < 1e-4));
    assert_eq!(metrics[0]["kl"], 0.0);
    for (out, flags) in [
        ("wait", "--staleness 2"),
        ("drop", "--staleness 2 --late drop"),
        ("free", "--staleness inf --set rollout.run_ahead=2"),
    ] {
        place.run(&format!("{common} {flags} --out {out}")).ok();
        let lags = column(&place.metrics(out), "lag_max");
        assert!(lags.len() == 12 && (out == "free" || lags.iter().all(|lag| *lag <= 2.0)), "{flags}");
    }
}

#[test]
fn a_run_with_nothing_to_learn_from_ends_and_says_why() {
    let ended =
        Place::new().run("--single-node --threads 1 --steps 12 --max-new-tokens 1 --set loss.mask_truncated=true").ok();
    let causes = ["every sample was masked", "`exact` is always the same", "100% reached `max_new_tokens`"];
    assert!(causes.iter().all(|cause| ended.stderr.contains(cause)), "{}", ended.stderr);
}

#[test]
fn tls_carries_a_run_and_a_server_refuses_a_learner_that_it_cannot_trust() {
    let place = Place::new();
    let [ours, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    place.write("cert.pem", ours.cert.pem());
    place.write("key.pem", ours.signing_key.serialize_pem());
    place.write("other.pem", other.cert.pem());
    let tls = "--steps 3 --set tls.certificate=cert.pem --set tls.key=key.pem";
    assert_eq!(place.run(&format!("{tls} --json")).json()["steps"], 3);
    let ended = place.run(&format!("{tls} --set tls.authority=other.pem --set rollout.max_restarts=0"));
    assert!(ended.code == Some(1) && ended.stderr.contains("certificate"), "{}", ended.stderr);
    place.refuses(&format!("{tls} --set tls.certificate=other.pem"), "matching certificate and key");
}

#[cfg(target_os = "linux")]
#[test]
fn a_default_run_listens_only_on_loopback_and_keeps_its_token_private() {
    use std::os::unix::fs::PermissionsExt;

    let place = Place::new();
    let mut run = place.start("--learners 2 --steps 100000 --out run");
    run.reach("run", 1);
    let pids = [place.workers("run", ""), vec![run.pid()]].concat();
    let descriptors = pids.iter().flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap());
    let open: Vec<_> = descriptors.filter_map(|entry| entry.ok()?.path().read_link().ok()).collect();
    let tables =
        ["tcp", "tcp6"].map(|table| std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default()).concat();
    let sockets = tables.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let listening =
        sockets.filter(|fields| fields[3] == "0A" && open.contains(&format!("socket:[{}]", fields[9]).into()));
    let hosts: Vec<_> = listening.map(|fields| fields[1].split(':').next().unwrap()).collect();
    assert!(hosts.len() >= 3 && hosts.iter().all(|host| *host == "0100007F"), "{hosts:?}");

    let command = std::fs::read_to_string(format!("/proc/{}/cmdline", pids[0])).unwrap();
    let assignment: serde_json::Value = serde_json::from_str(command.split('\0').nth(2).unwrap()).unwrap();
    let private = std::path::Path::new(assignment["private"].as_str().unwrap());
    assert_eq!(private.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    let token = std::fs::read_to_string(private.join("token")).unwrap();
    let public =
        ["config.toml", "logs/learner-0.log", "logs/rollout-0.log"].map(|name| place.text(&format!("run/{name}")));
    assert!(token.len() == 64 && !(public.concat() + &command).contains(&token));
}
