use crate::harness::Place;

const SMALL: &str = "--single-node --threads 1 --deterministic --steps 20";

/// The one warning of a run, which is the same on the terminal, in its logs and in its report.
fn warning(place: &Place, flags: &str, out: &str) -> String {
    let stderr = place.run(&format!("{SMALL} {flags} --out {out}")).ok().stderr;
    let shown = Vec::from_iter(stderr.lines().filter(|line| line.starts_with("warning")));
    assert_eq!(Vec::from_iter(place.text(&format!("{out}/logs/warnings.log")).lines()), shown);
    let [only] = shown[..] else { panic!("{stderr}") };
    let report = place.text(&format!("{out}/report.html")).replace("&#x27;", "'");
    let place = report.find(&only.replace("warning: ", "Warning at "));
    assert!(place.is_some() && place < report.find("<h2>"), "{only}");
    only.into()
}

#[test]
fn each_trouble_is_named_at_its_step_and_nothing_else_is_blamed() {
    let place = Place::with_python();
    let high = warning(&place, "--lr 0.1 --staleness 0", "high");
    assert!(high.contains("step 2: the reward collapsed") && high.contains("rate is too high"), "{high}");
    let low = warning(&place, "--lr 1e-8", "low");
    assert!(low.contains("step 10: the learning rate is too low"), "{low}");
    place.write("r.py", "def tidy(completions, **_): return [0.1] * len(completions)");
    place.write("two.toml", "reward = 'exact + python:r.py:tidy'");
    let same = warning(&place, "--config two.toml", "same");
    assert!(same.contains("step 1: the reward `tidy` is always the same: it gave 0.1 to"), "{same}");

    // Adam's first update moves each weight that has a gradient by the rate itself.
    let weights = tch::Tensor::read_safetensors(place.path("low/model/model.safetensors")).unwrap();
    let all = tch::Tensor::cat(&Vec::from_iter(weights.iter().map(|(_, own)| own.view(-1))), 0);
    let expected = 3e-4 / all.square().mean(None).sqrt().double_value(&[]);
    let ratio = place.metrics("same")[0]["update_ratio"].as_f64().unwrap();
    assert!((ratio / expected - 1.0).abs() < 0.1, "{ratio} against {expected}");
}

#[test]
fn a_sweep_that_learns_nothing_recommends_nothing() {
    let place = Place::new();
    let shown = place.run(&format!("sweep --grid staleness=0,4 {SMALL} --lr 1e-8 --out sweep")).ok().stdout;
    let summary: serde_json::Value = serde_json::from_slice(&place.read("sweep/summary.json")).unwrap();
    assert!(summary["recommended_staleness"].is_null() && summary["settings"][1]["verdict"].is_null(), "{summary}");
    assert!(shown.contains("Nothing was learned") && !shown.contains("Use k"), "{shown}");
}
