use std::net::TcpListener;

use nix::sys::signal::Signal;

use crate::harness::{FIXTURES, Place, column, signal};

/// Below the ports that the system hands out, any of which another test's process might take in the meantime.
fn free_ports() -> [u16; 2] {
    let mut free = (15_000..20_000).filter(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok());
    [(); 2].map(|()| free.next().unwrap())
}

#[test]
fn roles_start_in_any_order_refuse_another_model_and_stop_and_resume_together() {
    let [master, port] = free_ports();
    let place = Place::new()
        .with("XDG_CONFIG_HOME", "config")
        .with("MASTER_ADDR", "127.0.0.1")
        .with("MASTER_PORT", master.to_string());
    let server = format!("rollout --connect 127.0.0.1:{port} --threads 1");
    let start = |flags: &str| {
        let learner = format!("learner --listen 127.0.0.1:{port} --threads 1 --prompts-per-step 4 --out run {flags}");
        let first = place.start(&format!("{server} --model tiny"));
        let [one, zero] =
            ["1", "0"].map(|rank| place.start_with(&learner, &[("SLURM_PROCID", rank), ("SLURM_NTASKS", "2")]));
        [zero, one, first]
    };
    let [mut zero, one, first] = start("--steps 100000");
    zero.reach("run", 5);
    for (flags, expected) in
        [("--model FIXTURES/pytorch/qwen2", "in its config.json"), ("--token-file other", "needs the run's token")]
    {
        let ended = place.run(&format!("{server} {flags}"));
        assert!(ended.code == Some(1) && ended.stderr.contains(expected), "{}", ended.stderr);
    }
    [&zero, &one].into_iter().for_each(|learner| signal(learner.pid(), Signal::SIGTERM));
    assert_eq!([zero, one, first].map(|role| role.wait().code), [Some(130), Some(0), Some(0)]);

    let (saved, mut again) = (place.metrics("run").len(), start("--resume"));
    again[0].reach("run", saved + 5);
    assert_eq!(
        column(&place.metrics("run"), "step")[..saved + 5],
        (1..=saved + 5).map(|step| step as f64).collect::<Vec<_>>()
    );
    place.refuses(&format!("{server} --lr 1"), "`lr` comes from the learner");
    place.refuses("learner --learners 2", "start them with torchrun or srun");
}

#[test]
fn a_batch_script_places_the_roles_and_keeps_odd_paths_as_text() {
    let place = Place::new();
    let written = place
        .run("slurm --rollouts 7 --learners 2 --gpus-per-node 4 --sbatch=--time=9 --lr 0.5 --out a'$(b)\" --json")
        .json();
    let (script, folder) = (std::fs::read_to_string(written["script"].as_str().unwrap()).unwrap(), "a'$(b)\"");
    for option in ["--ntasks=9", "--nodes=3", "--gpus-per-node=4", "--time=9", "--requeue"] {
        assert!(script.contains(&format!("#SBATCH {option}\n")), "{script}");
    }
    let probe = format!("{}printf %s \"$out\"", script.split_once("\ncd ").unwrap().0.to_owned() + "\n");
    assert_eq!(
        std::process::Command::new("bash").args(["-c", &probe]).output().unwrap().stdout,
        place.path(folder).as_os_str().as_encoded_bytes()
    );
    let stored = stagger_common::Config::from_file(&place.path(folder).join("slurm/settings.toml")).unwrap();
    assert_eq!((stored.lr, stored.device.to_string()), (0.5, "cuda".into()));
    assert!(!script.contains(&place.text(&format!("{folder}/slurm/token"))));
    place.refuses("slurm --data none.jsonl", "there is no file none.jsonl");
}

/// scripts/cluster-check gives them to a real API server, and runs their commands.
#[test]
fn manifests_ask_for_each_pod_s_gpus_and_keep_the_token_and_odd_paths_to_themselves() {
    use std::os::unix::fs::PermissionsExt;
    let (place, folder) = (Place::new(), "runs/a$(RANK)");
    let layout = "--learners 8 --gpus-per-node 4 --rollouts 3 --gpus-per-rollout 2";
    place.run(&format!("kubernetes --image example/stagger:1 {layout} --out {folder}")).ok();
    let file = |name: &str| format!("{folder}/kubernetes/{name}");
    for (name, pods, gpus) in [("learners.yaml", 2, "4"), ("rollouts.yaml", 3, "2")] {
        let text = place.text(&file(name));
        let job: serde_json::Value = serde_yaml_ng::from_str(&text).unwrap();
        let container = &job["spec"]["template"]["spec"]["containers"][0];
        assert!(job["spec"]["completions"] == pods && container["resources"]["limits"]["nvidia.com/gpu"] == gpus);
        assert!(container["command"].to_string().contains("a$$(RANK)/kubernetes/token"), "{container}");
        assert!(!text.contains(place.text(&file("token")).trim()));
    }
    assert_eq!(place.path(&file("secret.yaml")).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    place.refuses("kubernetes --image x --gpus-per-node 1 --gpus-per-rollout 2", "each server takes 2 GPUs");
}

#[test]
fn the_settings_page_is_what_the_code_declares() {
    let page = std::fs::read_to_string(format!("{FIXTURES}/../../docs/settings.md")).unwrap();
    assert!(Place::new().run("settings").ok().stdout == page, "run `launch settings > docs/settings.md`");
}

#[test]
fn every_process_serves_its_metrics_and_events_follow_the_records() {
    let place = Place::new();
    let mut run = place.start("--steps 100000 --out run");
    run.reach("run", 3);
    for (name, expected) in [("learner-0", "stagger_train_reward{"), ("rollout-0", "stagger_sampled_tokens_total{")] {
        use std::io::Write;
        let targets: serde_json::Value =
            serde_json::from_slice(&place.read(&format!("run/prometheus/{name}.json"))).unwrap();
        let mut socket = std::net::TcpStream::connect(targets[0]["targets"][0].as_str().unwrap()).unwrap();
        socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        assert!(std::io::read_to_string(socket).unwrap().contains(expected), "{name}");
    }
    let events =
        std::fs::read(place.path("run/tensorboard").read_dir().unwrap().next().unwrap().unwrap().path()).unwrap();
    // The length 24 and its checksum, with which TensorFlow's own event files begin.
    assert_eq!(events[..12], [24, 0, 0, 0, 0, 0, 0, 0, 0xa3, 0x7f, 0x4b, 0x22]);
}
