use std::collections::HashMap;

use nix::sys::signal::Signal::{SIGINT, SIGKILL};
use serde_json::Value;

use crate::harness::{Place, column, is_alive, mean, signal, until, write_wide_model};

fn statuses(rows: &Value) -> Vec<&str> {
    rows.as_array().unwrap().iter().map(|row| row["status"].as_str().unwrap()).collect()
}

#[test]
fn a_grid_runs_every_combination_and_its_report_stands_alone() {
    let place = Place::new();
    let parallel = std::thread::available_parallelism().unwrap().get().min(2);
    let grid =
        "--grid staleness=0,3 --grid tis=none,token-tis --seeds 1,2 --deterministic --steps 6 --prompts-per-step 4";
    let rows = place.run(&format!("sweep {grid} --parallel {parallel} --out sweep --json")).json();
    assert_eq!(statuses(&rows), ["done"; 8]);
    assert_eq!(column(rows.as_array().unwrap(), "lag_max"), [0.0, 0.0, 3.0, 3.0].repeat(2));
    assert_eq!(column(rows.as_array().unwrap(), "seed"), [[1.0; 4], [2.0; 4]].concat());
    let results = place.text("sweep/results.csv");
    assert!(
        results.starts_with(
            "id,name,phase,staleness,tis,seed,status,reward,held_out_reward,tokens_per_s,lag_mean,lag_max"
        )
    );
    assert_eq!(results.lines().count(), 9);
    let report = place.text("sweep/report.html");
    assert!(
        report.contains(&place.text("sweep/plots/lag-k.svg")) && !report.contains("src=") && !report.contains("href=")
    );
    std::fs::remove_file(place.path("sweep/report.html")).unwrap();
    place.run("report sweep").ok();
    assert_eq!(place.text("sweep/report.html"), report);
    place.refuses(&format!("sweep {grid} --out sweep"), "already holds a sweep");
}

#[test]
fn a_file_s_runs_fail_alone_and_a_resume_repeats_only_the_unfinished_and_the_changed() {
    let place = Place::new();
    let sheet =
        |rows: &str| place.write("plan.csv", format!("\u{feff}id,name,phase,steps,lr,optimizer.weight_decay\n{rows}"));
    let sweep = "sweep plan.csv --single-node --threads 1 --prompts-per-step 2 --out sweep --json";
    sheet("good,=1+1,a,2\nlast,,a,2,-1\n");
    place.refuses(sweep, "plan.csv, row 3, column `lr`");
    assert!(!place.path("sweep").exists());

    // A decay above 2 / lr makes the weights overflow.
    sheet("good,=1+1,a,2\n../boom,,a,500,1,100\nslow,<b>x</b>,b,100000000\nchanged,,a,2\n");
    let ended = place.run(&format!("{sweep} --phase a"));
    assert_eq!(
        (ended.code, statuses(&serde_json::from_str(&ended.stdout).unwrap())),
        (Some(1), vec!["done", "failed", "pending", "done"])
    );
    assert!(
        place.text("sweep/results.csv").contains("good,'=1+1,")
            && place.text("sweep/results.csv").contains("not finite")
    );
    let ended = place.run(&format!("{sweep} --resume --ids slow --timeout 1"));
    assert_eq!((ended.code, statuses(&serde_json::from_str(&ended.stdout).unwrap())[2]), (Some(1), "timeout"));
    assert!(
        place.text("sweep/runs/slow/config.toml").contains("steps = 100000000")
            && place.path("sweep/runs/slow/logs/launch.log").exists()
    );

    sheet("good,=1+1,a,2\nslow,<b>x</b>,b,2,1e-5\nchanged,,a,3\n");
    let [results, good] = ["results.csv", "runs/good/logs/launch.log"].map(|name| place.text(&format!("sweep/{name}")));
    assert_eq!(statuses(&place.run(&format!("{sweep} --resume --dry-run")).json()), ["done", "pending", "pending"]);
    assert_eq!((place.text("sweep/results.csv"), place.metrics("sweep/runs/changed").len()), (results, 2));
    assert_eq!(statuses(&place.run(&format!("{sweep} --resume")).json()), ["done"; 3]);
    assert_eq!(place.text("sweep/runs/good/logs/launch.log"), good);
    assert_eq!([place.metrics("sweep/runs/changed").len(), place.metrics("sweep/runs/changed~1").len()], [3, 2]);
    assert!(
        place.text("sweep/report.html").contains("&lt;b&gt;x") && !place.text("sweep/report.html").contains("<b>x")
    );
}

#[test]
fn a_killed_sweep_leaves_no_process_and_goes_on_from_its_folder_alone() {
    let place = Place::new();
    let mut sweep = place.start("sweep --seeds 1 --steps 400 --prompts-per-step 4 --checkpoint-every 20 --out sweep");
    sweep.reach("sweep/runs/seed-1", 30);
    signal(sweep.pid(), SIGKILL);
    until("the workers to end", || (!place.workers("sweep/runs/seed-1", "").into_iter().any(is_alive)).then_some(()));
    assert_eq!(statuses(&place.run("sweep --resume --out sweep --json").json()), ["done"]);
    assert!(place.text("sweep/runs/seed-1/logs/launch.log").contains("resuming after step"));
    assert_eq!(place.metrics("sweep/runs/seed-1").len(), 400);
}

#[test]
fn a_sweep_ends_in_an_answer_that_its_runs_bear_out() {
    let place = Place::new();
    let grid = "--grid staleness=0,4 --grid tis=trust,none --seeds 1,2 --single-node --deterministic --threads 1";
    let shown = place.run(&format!("sweep {grid} --steps 40 --lr 1e-3 --out sweep")).ok().stdout;
    let summary: Value = serde_json::from_slice(&place.read("sweep/summary.json")).unwrap();
    let runs = place.run("sweep --resume --out sweep --json").json();
    let mean_of = |tis: &str, k: u64, field: &str| {
        let own = runs.as_array().unwrap().iter().filter(|run| run["tis"] == tis && run["staleness"] == k);
        mean(&column(&own.cloned().collect::<Vec<_>>(), field))
    };
    let settings = summary["settings"].as_array().unwrap();
    assert_eq!(settings.len(), 4);
    for (setting, (tis, k)) in settings.iter().zip([("trust", 0), ("trust", 4), ("none", 0), ("none", 4)]) {
        let figures = [&setting["start_reward"], &setting["held_out_reward"]["mean"], &setting["synchronous_reward"]];
        let expected =
            [mean_of(tis, k, "start_reward"), mean_of(tis, k, "held_out_reward"), mean_of(tis, 0, "held_out_reward")];
        assert_eq!(figures.map(|figure| figure.as_f64().unwrap()), expected, "{setting}");
    }
    assert!(settings.len() == 4 && summary.get("recommended_staleness").is_some());
    let (reason, report) = (summary["recommendations"][0]["reason"].as_str().unwrap(), place.text("sweep/report.html"));
    assert!(shown.contains(reason) && report.contains(reason), "{shown}");
    assert!(mean_of("none", 4, "held_out_reward") < mean_of("none", 4, "start_reward"));
    assert!(report.contains("that it started from") && report.contains(&place.text("sweep/plots/masked-lag.svg")));
}

#[test]
fn a_run_that_was_cut_short_has_a_starting_score_and_no_final_one() {
    let place = Place::new();
    let mut sweep = place.start("sweep --seeds 1 --steps 100000 --single-node --threads 1 --out sweep");
    sweep.reach("sweep/runs/seed-1", 3);
    signal(sweep.pid(), SIGINT);
    assert_eq!(sweep.wait().code, Some(130));
    let results = place.text("sweep/results.csv");
    let [header, row] = [0, 1].map(|line| results.lines().nth(line).unwrap().split(','));
    let cells: HashMap<&str, &str> = header.zip(row).collect();
    let start = place.rows("sweep/runs/seed-1/eval.jsonl")[0]["reward"].as_f64();
    assert_eq!((cells["held_out_reward"], cells["start_reward"].parse().ok()), ("", start));
}

#[test]
fn sft_can_be_swept() {
    let rows = Place::new()
        .run("sweep --command sft --grid lr=0,3e-3 --steps 40 --threads 1 --set sft.from_scratch=true --json")
        .json();
    let losses = column(rows.as_array().unwrap(), "loss");
    assert!(losses[0] > 2.5 && losses[1] < 2.0, "{losses:?}");
}

#[test]
fn the_study_finds_that_a_long_lag_hurts_unless_it_is_corrected() {
    let place = Place::new();
    let small =
        "--seeds 1 --ids none-16,trust-16,sync-single --deterministic --threads 1 --steps 60 --set eval.every=60";
    let found = place.run(&format!("study sync-vs-async {small} --set eval.prompts=200 --out study --json")).json();
    let reward = |arm: usize| found["arms"][arm]["held_out_reward"]["mean"].as_f64().unwrap();
    assert!(found["uncorrected_degrades"] == true && reward(1) + 0.15 < reward(0), "{found}");
    assert_eq!(serde_json::from_slice::<Value>(&place.read("study/summary.json")).unwrap(), found);
    assert!(place.text("study/report.html").contains("Uncorrected training degrades"));
}

#[test]
fn a_run_s_report_escapes_its_text_and_its_timings_feed_the_simulator() {
    let place = Place::new();
    place.write("tags.jsonl", r#"{"prompt": "<script>alert(1)</script>", "answer": "1"}"#);
    let summary =
        place.run("--model FIXTURES/pytorch/qwen2 --data tags.jsonl --steps 4 --staleness 0 --out run --json").json();
    let report = place.text("run/report.html");
    assert!(report.contains("&lt;script&gt;alert(1)") && !report.contains("<script") && report.contains("rollout 0"));
    let predicted = place.run("simulate --run run --staleness 0,1 --json").json();
    assert_eq!(column(predicted["predictions"].as_array().unwrap(), "lag_mean")[0], summary["lag_mean"]);
    assert!(predicted["predictions"][1]["speed_up"].as_f64() > Some(1.0));
}

#[test]
fn a_run_that_cannot_fit_is_told_so() {
    let place = Place::new();
    write_wide_model(&place, 500_000);
    let crowd = "--model wide --device cpu --precision fp32 --rollouts 4096 --learners 4096 --kl-beta 1";
    // By hand, of 128 MB: a learner has its weights, a gradient and a reference, and a server the embedding twice, once in panels.
    place.refuses(&format!("{crowd} --dry-run"), "weights and optimizer state alone need 2621.7 GB");
    assert!(place.run(&format!("plan {crowd} --json")).json()["problem"].as_str().unwrap().contains("2621.7 GB"));
    let crowded = place.with("LOCAL_WORLD_SIZE", "4096");
    crowded.refuses("learner --model wide --device cpu --precision fp32", "alone need 2097.2 GB");
}
