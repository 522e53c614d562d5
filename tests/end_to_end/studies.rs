use serde_json::Value;

use crate::harness::Place;

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

fn last(arm: &Value, name: &str) -> f64 {
    number(&arm[name]["last"]["mean"])
}

#[test]
fn tis_gives_the_figures_of_an_enumeration_in_numpy() {
    let place = Place::new();
    let found = place.run("study tis --out tis --json").json();
    let rows = found["results"].as_array().unwrap().iter().filter(|row| row["mismatch"] == 0.3);
    let figures: Vec<_> = rows.map(|row| format!("{:.4}/{:.4}", number(&row["bias"]), number(&row["rmse"]))).collect();
    assert_eq!(figures, ["1.8530/1.9737", "0.1359/0.9081", "0.6000/1.0198", "0.0000/0.9896", "0.4988/0.9448"]);
    assert!(place.text("tis/report.html").contains("<svg") && place.path("tis/plots/bias.svg").exists());
    place.refuses("study tis --out tis", "already holds");
}

#[test]
fn best_of_n_gives_the_exact_curves_also_for_a_file() {
    let place = Place::new();
    let found = place.run("study best-of-n --json").json();
    let fit =
        |pool: &Value| format!("{:.3} {:.3} {}", number(&pool["alpha"]), number(&pool["beta"]), pool["peak"]["n"]);
    assert_eq!(
        found["pools"].as_array().unwrap().iter().map(fit).collect::<Vec<_>>(),
        ["1.171 0.495 10", "0.913 -0.010 3000", "0.893 0.314 22"]
    );

    // Of two draws, the tied pair gives the pick 3 times in 4, so the gold gain is 3/4 x 3 + 1/4 x 1 - 2.
    place.write("own.csv", "Proxy;Gold\n1,5;0\n0;1\n1,5;6\n-2;1\n");
    let own = place.run("study best-of-n --data own.csv --json").json();
    assert!((number(&own["pools"][0]["points"][1]["gold"]) - 0.5).abs() < 1e-12, "{own}");

    let verdicts = |found: Value| found["findings"].to_string().matches(": over-optimised").count();
    assert_eq!(verdicts(found), 2);
    // The true curve of a noisy proxy only rises, though a small pool's may dip.
    for seed in 0..10 {
        let draw = |at: u64| stagger_common::random::Seed::new(seed).normal(at);
        let rows: String = (0..1000).map(|row| format!("{},{}\n", draw(row) + draw(1000 + row), draw(row))).collect();
        place.write("noisy.csv", format!("proxy,gold\n{rows}"));
        assert_eq!(verdicts(place.run("study best-of-n --data noisy.csv --json").json()), 0, "{seed}");
    }
}

#[test]
fn the_proxy_is_hacked_without_a_penalty_and_held_with_one() {
    let found = Place::with_python().run("study reward-hacking --seeds 1 --ids proxy,held --threads 1 --json").json();
    let (free, held) = (&found["arms"][0], &found["arms"][1]);
    assert!(
        free["hacked"] == true && last(free, "gold") < 0.1 && held["hacked"] == false && last(held, "gold") > 0.5,
        "{found}"
    );
}

#[test]
fn a_copied_recipe_can_be_changed_and_the_clip_falls_on_rare_tokens() {
    let place = Place::new();
    place.run("study entropy --copy mine").ok();
    place.write("mine/runs.csv", place.text("mine/runs.csv").replace("Upper clip 0.2,0.2", "Mine,0.1"));
    let flags = "study entropy --from mine --seeds 1 --ids narrow,none --steps 20 --threads 1 --out study";
    place.run(&format!("{flags} --dry-run")).ok();
    assert!(!place.path("study").exists());
    let found = place.run(&format!("{flags} --json")).json();
    let share = |arm: usize, name: &str| number(&found["arms"][arm][name]["mean"]);
    assert!(
        found["arms"][0]["name"] == "Mine" && share(0, "rare_clipped") > 5.0 * share(0, "common_clipped"),
        "{found}"
    );
    assert_eq!(share(1, "rare_clipped"), 0.0);
}

#[test]
fn the_reward_model_learns_sevens_and_ppo_exploits_that_unless_it_is_held() {
    let found = Place::with_python().run("study rlhf --seeds 1 --ids free,strong --steps 40 --threads 1 --json").json();
    let (model, free, held) = (&found["reward_model"], &found["arms"][0], &found["arms"][1]);
    assert!(
        number(&model["weights"][7]) > 1.0 && number(&model["accuracy"]) > number(&model["ceiling"]) - 0.03,
        "{model}"
    );
    assert!(free["hacked"] == true && free["greedy"][0]["9+8="].as_str().unwrap().contains("77"), "{free}");
    assert!(last(held, "accuracy") > 0.3 && last(held, "kl") < last(free, "kl") / 3.0, "{held}");
}

#[test]
fn precision_runs_a_stage_at_a_time_and_skips_a_run_with_no_model() {
    let place = Place::new();
    let flags = "--model FIXTURES/../../model/tiny --seeds 1,2 --steps 20 --lr 1e-5 --threads 1 --set eval.prompts=20";
    place.run(&format!("study precision {flags} --stage train --out p")).ok();
    std::fs::remove_dir_all(place.path("p/runs/bf16__seed-2/model")).unwrap();
    let sparse = place.run("study precision --stage sparsity --out p --json").json();
    assert!(sparse["skipped"][0] == "bf16__seed-2" && sparse["measures"]["on-task KL"].is_null());
    let sparsity = |arm: &str| number(&sparse["measures"]["sparsity"][arm]["mean"]);
    assert!(
        sparsity("bf16-pure") > sparsity("fp32") + 0.05 && (sparsity("bf16") - sparsity("fp32")).abs() < 0.05,
        "{sparse}"
    );
    let all = place.run("study precision --stage evaluate --out p --json").json();
    assert!(
        number(&all["measures"]["reversal KL"]["fp32"]["mean"]) > 0.0 && all["tests"][0]["welch_t"].is_number(),
        "{all}"
    );
}

#[test]
fn a_resumed_study_keeps_its_flags_and_runs_again_only_when_its_reward_changes() {
    let place = Place::with_python();
    place.run("study entropy --copy mine").ok();
    place.write("mine/runs.csv", "id,reward\nown,python:{recipe}/own.py:f + 0*{reward}\n");
    let reward_after = |value: u32, flags: &str| {
        place.write("mine/own.py", format!("def f(solution_str):\n    return {value}\n"));
        place.run(&format!("study entropy --from mine --out a,b {flags}")).ok();
        let metrics = place.metrics("a,b/runs/own__seed-4");
        (metrics.len(), number(&metrics[0]["reward"]), place.path("a,b/runs/own__seed-4~1").exists())
    };
    assert_eq!(reward_after(1, "--steps 2 --seeds 4 --threads 1"), (2, 1.0, false));
    assert_eq!(reward_after(1, "--resume --threads 1"), (2, 1.0, false));
    assert_eq!(reward_after(5, "--resume"), (2, 5.0, true));
    place.refuses("study tis --resume --out a,b/runs/own__seed-4", "already holds a run");
    place.refuses("study reward-hacking --reward exact --reward math", "takes one `--reward`");
}
