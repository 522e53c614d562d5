//! Folders of format 1, as the two releases that had it really wrote them. Their README gives the commands.

use serde_json::Value;
use tch::Tensor;

use crate::harness::{FIXTURES, Place, column, write_wide_model};

const FIRST: &str = "b8770e5";
const SECOND: &str = "9ab6f66";
const SMALL: &str = "--model FIXTURES/pytorch/qwen2 --lora-rank 1 --data rows.csv --reward python:odd.py:odd --lr 0.01 \
    --max-new-tokens 4 --prompts-per-step 2 --group-size 4 --deterministic --single-node --threads 1 --steps 2";

/// With all that this release wrote, as if it had run here.
fn stored_by(release: &str) -> Place {
    let place = Place::with_python();
    let stored = format!("{FIXTURES}/format-1/{release}/");
    for path in glob::glob(&format!("{}**/*.*", glob::Pattern::escape(&stored))).unwrap().map(Result::unwrap) {
        let located =
            |text: String| text.replace("FIXTURES", FIXTURES).replace("HERE/", place.path("").to_str().unwrap());
        let bytes = std::fs::read(&path).unwrap();
        let is_text = path.extension().unwrap() != "bin";
        let bytes = if is_text { located(String::from_utf8(bytes).unwrap()).into_bytes() } else { bytes };
        place.write(path.strip_prefix(&stored).unwrap().to_str().unwrap(), bytes);
    }
    place
}

/// `step-3.json` has the metrics that the release itself went on to.
fn goes_on_as_it_would_have(place: &Place, run: &str, flags: &str) {
    let stderr = place.run(&format!("--resume --steps 3 {flags} --out {run}")).ok().stderr;
    assert!(stderr.contains("resuming after step 2") && !stderr.contains("the release"), "{stderr}");
    let expected: Value = serde_json::from_str(&place.text(&format!("{run}/step-3.json"))).unwrap();
    for name in ["entropy", "kl", "grad_norm", "logprob_gap_max", "lag_mean"] {
        let ours = *column(&place.metrics(run), name).last().unwrap();
        assert!((ours / expected[name].as_f64().unwrap() - 1.0).abs() < 1e-3, "{name}: {ours} against {expected}");
    }
    let config = place.text(&format!("{run}/config.toml"));
    assert!(config.starts_with("format = 2\n") && !config.contains("legacy"), "{config}");
}

#[test]
fn a_run_of_either_release_is_read_without_a_change_and_resumes() {
    for release in [FIRST, SECOND] {
        let place = stored_by(release);
        let before = place.read("run/config.toml");
        place.run("report run").ok();
        assert_eq!(place.run("export run --out exported --json").json()["step"], 2);
        place.run("--from run --steps 3 --out twig").ok();
        place.run("--config run/config.toml --out again").ok();
        assert!(place.read("run/config.toml") == before);
        goes_on_as_it_would_have(&place, "run", "");
        assert!(place.text("run/config.toml").contains(&format!("keep_best = {}", release == SECOND)));
    }
}

#[test]
fn a_run_of_two_learners_resumes_under_any_layout() {
    for flags in ["", "--learners 3 --set learner.shard=parameters"] {
        goes_on_as_it_would_have(&stored_by(FIRST), "two-learners", flags);
    }
}

#[test]
fn a_branch_resumes_and_exports() {
    let place = stored_by(SECOND);
    assert_eq!(place.run("export branch --out exported --json").json()["step"], 3);
    place.run("--resume --steps 4 --out branch").ok();
    assert_eq!(column(&place.metrics("branch"), "step"), [3.0, 4.0]);
}

/// The first release took the header of a second file for a row. The second kept that for the runs that it took over.
#[test]
fn a_run_whose_rows_were_misread_goes_on_with_the_right_ones_and_says_so_once() {
    for release in [FIRST, SECOND] {
        let place = stored_by(release);
        place.refuses("--resume --data rows.csv --out misread", "have changed");
        let stderr = place.run("--from misread --steps 4 --out twig").ok().stderr;
        assert!(stderr.contains("misread some") && stderr.contains("changed: steps\n"), "{stderr}");
        let resume = |steps: u64| place.run(&format!("--resume --steps {steps} --out misread")).ok().stderr;
        let first = resume(4);
        assert!(first.contains("on 3 rows") && first.matches("misread some").count() == 1, "{first}");
        assert!(!resume(5).contains("misread some"));
        assert_eq!(column(&place.metrics("misread"), "step"), [1.0, 2.0, 3.0, 4.0, 5.0]);
        place.write("joined.csv", "prompt,answer\n9+9=,18\n");
        place.refuses("--resume --steps 6 --out misread", "have changed");
    }
}

#[test]
fn a_run_that_lacked_its_model_s_output_layer_gets_it() {
    let place = stored_by(FIRST);
    let fixture = |file: &str| format!("{FIXTURES}/pytorch/qwen3/{file}");
    for file in ["model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        place.write(&format!("tied/{file}"), std::fs::read(fixture(file)).unwrap());
    }
    let tensor = |file: &str, wanted: &str| {
        let all = Tensor::read_safetensors(place.path(file)).unwrap();
        all.into_iter().find(|(name, _)| name == wanted).unwrap().1.to_kind(tch::Kind::Float)
    };
    let change = |model: &str, name: &str| {
        let difference = tensor(&format!("{model}/model.safetensors"), name) - tensor("tied/model.safetensors", name);
        difference.abs().max().double_value(&[])
    };
    place.run("export headless --out exported").ok();
    assert!(change("exported", "lm_head.weight") == 0.0 && change("exported", "model.norm.weight") > 0.0);
    place.run("--resume --steps 3 --out headless").ok();
    // One step of Adam at a rate of 0.01.
    assert!((0.001..0.02).contains(&change("headless/model", "lm_head.weight")));
}

fn statuses(place: &Place, sweep: &str) -> Vec<Value> {
    let listed = place.run(&format!("sweep {sweep} --resume --dry-run --json")).json();
    listed.as_array().unwrap().iter().map(|run| run["status"].clone()).collect()
}

#[test]
fn a_sweep_of_either_release_reports_and_goes_on_with_the_defaults_that_it_had() {
    for (release, tis) in [(FIRST, "token-tis"), (SECOND, "trust")] {
        let place = stored_by(release);
        place.run("report sweep").ok();
        assert_eq!(statuses(&place, "--out sweep"), ["done", "pending"]);
        let wider = format!("{SMALL} --seeds 1,2,3 --out sweep");
        assert_eq!(statuses(&place, &wider), ["done", "pending", "pending"]);
        place.run(&format!("sweep {wider} --resume")).ok();
        assert_eq!(statuses(&place, &wider), ["done", "done", "done"]);
        assert!(place.text("sweep/runs/seed-3/config.toml").contains(&format!("tis = \"{tis}\"")));
    }
}

#[test]
fn a_sweep_that_began_in_fp32_stays_in_it_where_bf16_is_now_the_default() {
    let place = stored_by(FIRST);
    // Too large for the built-in model's presets, which include fp32.
    write_wide_model(&place, 20_000);
    let sweep = "--model wide --data rows.csv --max-new-tokens 2 --steps 1 --single-node --device cpu --threads 1 \
                 --checkpoint-every 0 --set eval.every=0 --seeds 1,2 --out in-fp32";
    assert_eq!(statuses(&place, sweep), ["done", "pending"]);
    assert_eq!(statuses(&place, &format!("{sweep} --precision bf16")), ["pending", "pending"]);
}

#[test]
fn a_sweep_whose_rows_were_misread_keeps_its_runs_until_they_really_change() {
    let place = stored_by(FIRST);
    let sweep = format!("{} --seeds 1,2 --out misread-sweep", SMALL.replace("rows.csv", "joined.csv"));
    let stderr = place.run(&format!("sweep {sweep} --resume")).ok().stderr;
    assert!(stderr.contains("misread some") && stderr.contains("[1/1] seed-2: done"), "{stderr}");
    place.write("joined.csv", "prompt,answer\n9+9=,18\n8+8=,16\n");
    assert_eq!(statuses(&place, &sweep), ["pending", "pending"]);
}
