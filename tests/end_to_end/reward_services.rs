//! Rewards behind a URL: what their replies mean, and where their keys may and may not go.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::harness::{Place, mock};

#[test]
fn a_service_s_reply_means_what_the_same_value_means_in_python() {
    let replies = ["NaN", r#"{"why": "NaN \" Infinity", "score": 2, "x": NaN}"#, r#"{"reward": -Infinity}"#, "true"];
    let url = mock(|_, body| {
        (200, String::new(), serde_json::from_str::<Value>(body).unwrap()["completion"].as_str().unwrap().into())
    });
    let place = Place::new();
    place.write("rows.jsonl", replies.map(|reply| format!("{}\n", json!({"completion": reply}))).concat());
    let rows = place.run(&format!("score --data rows.jsonl --reward {url} --json")).lines();
    let found: Vec<_> = rows.iter().map(|row| (row["reward"].as_f64(), row["error"].is_string())).collect();
    assert_eq!(found, [(None, false), (Some(2.0), false), (None, true), (Some(1.0), false)]);
}

/// The files under `folder` that have the word in them.
fn holding(word: &str, folder: &std::path::Path) -> Vec<std::path::PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let has_it = |path: &std::path::PathBuf| String::from_utf8_lossy(&std::fs::read(path).unwrap()).contains(word);
    paths
        .flat_map(|path| if path.is_dir() { holding(word, &path) } else { Vec::from_iter(Some(path).filter(has_it)) })
        .collect()
}

#[test]
fn keys_reach_the_service_and_one_private_file_and_nothing_else() {
    let url =
        mock(|head, body| match head.contains("/hooks/sesame3?key=sesame1") && head.contains("x-key: is sesame2") {
            true if !body.contains("\"answer\":\"1\"") => {
                (200, String::new(), json!({"reward": body.len() % 3, "cost": 0.5}).to_string())
            }
            _ => (400, String::new(), format!("no sesame3: {head}")),
        });
    let place = Place::new().with("JUDGE", "sesame2");
    place
        .write("rows.jsonl", (0..4).map(|n| format!("{}\n", json!({"prompt": "1=", "answer": n}))).collect::<String>());
    place.write("judge.toml", "rewards.http_headers = 'X-Key: is $JUDGE'");
    let common = format!(
        "--config judge.toml --data rows.jsonl --reward {url}/hooks/sesame3?key=sesame1 --threads 1 --steps 2 --prompts-per-step 2"
    );
    let mut said = Vec::new();
    for command in [
        format!("{common} --dry-run"),
        format!("{common} --out out/run"),
        "--resume --steps 3 --out out/run".into(),
        "--config out/run/config.toml --single-node --out out/again".into(),
        format!("sweep {common} --single-node --set eval.every=0 --seeds 1,2 --ids seed-1 --out out/sweep"),
        "sweep --resume --out out/sweep".into(),
        format!("slurm {common} --device cpu --out out/job"),
        "--config out/job/slurm/settings.toml --out out/job".into(),
    ] {
        let ended = place.run(&command).ok();
        said.extend([ended.stdout, ended.stderr]);
    }
    assert!(said.concat().contains("400 Bad Request") && !said.concat().contains("sesame"), "{said:?}");
    assert_eq!(place.metrics("out/run")[0]["logged"], json!({"cost": 0.5}));
    let is_private = |path: &std::path::PathBuf| path.metadata().unwrap().permissions().mode() & 0o077 == 0;
    let files = holding("sesame", &place.path("out"));
    assert!(files.iter().all(|path| path.ends_with("reward-keys.json") && is_private(path)), "{files:?}");

    place.refuses(&format!("--resume --reward {url}/other --out out/run"), "`reward` was");
    place.refuses(&format!("--reward {url} --set rewards.http_headers=X-Key:sesame4"), "`X-Key` seems to hold a key");
    place.write("shared.toml", place.read("out/run/config.toml"));
    place.refuses("--config shared.toml", "give `--reward` again");
    Place::new()
        .refuses(&format!("--reward {url} --set rewards.http_headers=A:$JUDGE"), "the environment has no JUDGE");
}
