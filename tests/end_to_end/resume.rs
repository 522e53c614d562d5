use std::collections::BTreeSet;

use crate::harness::{Place, column};

const SMALL: &str = "--threads 1 --prompts-per-step 4 --set learner.logged_samples=32";

#[test]
fn steps_before_and_after_a_restart_equal_an_unbroken_run_even_at_the_end_of_the_data() {
    let place = Place::new();
    place.write(
        "eight.jsonl",
        (40..48).map(|n| format!("{{\"prompt\": \"{n}+19=\", \"answer\": {}}}\n", n + 19)).collect::<String>(),
    );
    let common = format!("{SMALL} --single-node --deterministic --data eight.jsonl --kl-beta 0.1 --precision bf16");
    place.run(&format!("{common} --steps 6 --out whole")).ok();
    for stop in [2, 3] {
        place.run(&format!("{common} --steps {stop} --out cut{stop}")).ok();
        place.run(&format!("--resume --steps 6 --out cut{stop}")).ok();
        for file in ["samples.jsonl", "model/model.safetensors", "checkpoints/step-00000006/optimizer-0.bin"] {
            assert!(
                place.read(&format!("whole/{file}")) == place.read(&format!("cut{stop}/{file}")),
                "{file} after {stop}"
            );
        }
    }
    place.refuses("--resume --out whole --lr 0.1", "`lr` was 0.0003 and cannot become 0.1");
    place.write("eight.jsonl", "{\"prompt\": \"1+1=\", \"answer\": 2}");
    place.refuses("--resume --out whole", "have changed since the run began");
}

#[test]
fn a_checkpoint_moves_between_numbers_of_learners_without_losing_a_bit() {
    let place = Place::new();
    let common = format!("{SMALL} --deterministic --staleness 0 --checkpoint-every 2 --steps 3");
    place.run(&format!("{common} --learners 3 --out run")).ok();
    let [model, samples] = ["model/model.safetensors", "samples.jsonl"].map(|file| place.read(&format!("run/{file}")));
    place.run("--resume --learners 2 --out run").ok();
    assert!(place.read("run/model/model.safetensors") == model);

    // The third step again, by one learner, depends on the moments too.
    std::fs::remove_dir_all(place.path("run/checkpoints/step-00000003")).unwrap();
    let weights = || tch::Tensor::read_safetensors(place.path("run/model/model.safetensors")).unwrap();
    let expected: std::collections::HashMap<_, _> = weights().into_iter().collect();
    place.run("--resume --single-node --out run").ok();
    assert!(weights().iter().all(|(name, ours)| ours.allclose(&expected[name], 0.0, 2e-5, false)));
    assert!(place.read("run/samples.jsonl") == samples);
}

#[test]
fn a_damaged_or_unfinished_checkpoint_is_passed_over_and_each_slot_is_still_trained_once() {
    let place = Place::new();
    place
        .run(&format!("{SMALL} --rollouts 2 --staleness 2 --late drop --steps 30 --checkpoint-every 20 --out run"))
        .ok();
    let newest = "run/checkpoints/step-00000030/optimizer-0.bin";
    place.write(newest, &place.read(newest)[..1000]);
    place.write("run/checkpoints/partial/optimizer-0.bin", "half");
    let stderr = place.run("--resume --steps 40 --out run").ok().stderr;
    assert!(stderr.contains("step-00000030 is damaged") && stderr.contains("resuming after step 20"), "{stderr}");
    let metrics = place.metrics("run");
    assert_eq!(column(&metrics, "step"), (1..=40).map(f64::from).collect::<Vec<_>>());
    assert!(column(&metrics, "lag_max").iter().all(|lag| *lag <= 2.0) && column(&metrics, "time_s").is_sorted());
    let slots: BTreeSet<_> =
        place.rows("run/samples.jsonl").iter().map(|sample| sample["slot"].as_u64().unwrap()).collect();
    assert_eq!(slots, (0..160).collect());

    for step in [20, 40] {
        std::fs::remove_file(place.path(&format!("run/checkpoints/step-{step:08}/optimizer-0.bin"))).unwrap();
    }
    let ended = place.run("--resume --out run");
    assert!(ended.code == Some(2) && ended.stderr.contains("optimizer-0.bin") && place.metrics("run").len() == 40);
}

#[test]
fn a_run_that_is_still_going_cannot_be_resumed() {
    let place = Place::new();
    let mut run = place.start("--single-node --threads 1 --steps 100000 --checkpoint-every 0 --out run");
    run.reach("run", 1);
    place.refuses("--resume --out run", "in use by a run that is still going");
}

#[test]
fn resuming_a_run_that_finished_without_a_checkpoint_erases_nothing() {
    let place = Place::new();
    place.run(&format!("{SMALL} --single-node --steps 3 --checkpoint-every 0 --out run")).ok();
    let before = place.read("run/metrics.jsonl");
    assert!(place.run("--resume --out run").ok().stderr.contains("already finished"));
    place.refuses("--resume --steps 9 --out run", "--model run/model");
    assert!(place.read("run/metrics.jsonl") == before);
}
