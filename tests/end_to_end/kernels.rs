//! The choice of kernels, their check, and the sizes that fit a run to its memory.

use crate::harness::{Place, column};

#[test]
fn a_run_on_the_gpu_s_kernels_draws_the_tokens_and_finds_the_gradient_of_a_portable_one() {
    let place = Place::with_python();
    let common = "--single-node --threads 1 --staleness 0 --steps 2 --prompts-per-step 2 --group-size 4 --seed 3";
    for kernels in ["portable", "interpreted"] {
        place
            .run(&format!(
                "{common} --set learner.logged_samples=8 --set eval.every=0 --kernels {kernels} --out {kernels}"
            ))
            .ok();
    }
    assert!(place.read("portable/samples.jsonl") == place.read("interpreted/samples.jsonl"));
    let [expected, ours] = ["portable", "interpreted"].map(|run| column(&place.metrics(run), "grad_norm"));
    assert_eq!([ours.len(), expected.len()], [2, 2]);
    assert!(expected[0] > 0.0 && ours.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= 1e-4 * b), "{ours:?}");
}

#[test]
fn doctor_checks_the_kernels_on_a_model_s_shapes_and_says_what_stands_in_their_way() {
    let (place, doctor) = (Place::with_python(), "doctor --json --model FIXTURES/pytorch/qwen3 --device cpu");
    let report = place.run(&format!("{doctor} --deterministic")).json();
    assert!(report["kernel_checks_passed"].as_str().unwrap().ends_with("batch invariance"), "{report}");

    let report = place.run(&format!("{doctor} --kernels interpreted")).json();
    assert!(report["kernels"] == "interpreted" && report["kernel_problem"].is_null(), "{report}");
    assert!(report["kernel_checks_passed"].as_str().unwrap().contains("decode attention"));

    let broken = place.with("PYTHONHOME", "/nowhere");
    let report = broken.run(&format!("{doctor} --kernels interpreted")).json();
    assert!(report["kernels"] == "portable" && report["kernel_problem"].as_str().unwrap().contains("needs triton"));
    assert_eq!(broken.run("--kernels interpreted").code, Some(2));
}

#[test]
fn a_deterministic_run_keeps_its_bytes_with_any_lanes_and_a_cache_that_overflows() {
    let place = Place::new();
    let common = "--deterministic --threads 1 --staleness 2 --steps 8 --set eval.every=3 --set prompts.max_tokens=8";
    place.run(&format!("{common} --single-node --out one")).ok();
    place.run(&format!("{common} --rollouts 3 --set rollout.lanes=20 --out narrow")).ok();
    place.run(&format!("{common} --set rollout.cache_gb=0.00003 --out full")).ok();
    assert!(place.text("full/logs/rollout-0.log").contains("the KV cache is full"));
    for run in ["narrow", "full"] {
        assert!(place.read("one/model/model.safetensors") == place.read(&format!("{run}/model/model.safetensors")));
        let [ours, expected] = [run, "one"].map(|run| column(&place.rows(&format!("{run}/eval.jsonl")), "reward"));
        assert_eq!(ours, expected, "{run}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn running_out_of_memory_names_the_settings_to_change_and_the_run_resumes_with_others() {
    let place = Place::new();
    place.run("--single-node --threads 1 --steps 2 --max-new-tokens 200 --set eval.every=0 --out run").ok();
    // The cache would take 240 GB, and the process may address 60.
    let huge = "--resume --out run --steps 4 --set rollout.cache_gb=inf --set rollout.lanes=1000000";
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", &format!("ulimit -v 60000000 && exec \"$0\" {huge}"), env!("CARGO_BIN_EXE_launch")]);
    let ended = limited.current_dir(place.path("")).output().unwrap();
    let stderr = String::from_utf8_lossy(&ended.stderr);
    assert!(ended.status.code() == Some(1) && stderr.contains("out of memory"), "{stderr}");
    assert!(stderr.contains("lower `rollout.cache_gb`") && stderr.contains("--resume --out run"), "{stderr}");
    place.run("--resume --out run --set rollout.cache_gb=0 --set rollout.lanes=0").ok();
    assert_eq!(column(&place.metrics("run"), "step"), [1.0, 2.0, 3.0, 4.0]);
}
