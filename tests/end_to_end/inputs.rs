//! A run knows its inputs by their content, and says when they change, leak or cannot fit.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{FIXTURES, Place, column, signal};

const SMALL: &str = "--single-node --threads 1 --prompts-per-step 2 --group-size 2";

fn sums(numbers: std::ops::Range<u32>) -> String {
    numbers.map(|n| format!("{}\n", json!({"prompt": format!("{n}+10="), "answer": n + 10}))).collect()
}

#[test]
fn a_run_that_moved_with_its_inputs_resumes_and_one_whose_inputs_changed_says_so() {
    let place = Place::with_python();
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        place
            .write(&format!("here/base/{name}"), std::fs::read(format!("{FIXTURES}/../../model/tiny/{name}")).unwrap());
    }
    place.write("here/a.jsonl", sums(10..20));
    place
        .write("here/r.py", "from helper import SIGN\ndef f(completions): return [SIGN * len(c) for c in completions]");
    place.write("here/helper.py", "SIGN = 1");
    let inputs = "--model here/base --data here/*.jsonl --reward python:here/r.py:f --lora-rank 2";
    place.run(&format!("{SMALL} {inputs} --steps 1 --out here/runs/one")).ok();
    std::fs::rename(place.path("here"), place.path("there")).unwrap();
    assert!(!place.run("--resume --steps 2 --out there/runs/one").ok().stderr.contains("warning"));

    place.write("there/helper.py", "SIGN = -1");
    place.refuses("--resume --steps 3 --out there/runs/one", "helper.py has changed");
    place.write("there/helper.py", "SIGN = 1");
    place.run("--resume --steps 3 --out there/runs/one").ok();
    let mut weights = place.read("there/base/model.safetensors");
    *weights.iter_mut().nth_back(1000).unwrap() ^= 1;
    place.write("there/base/model.safetensors", weights);
    place.refuses("--resume --steps 4 --out there/runs/one", "the model's weights or config.json differ");
    assert_eq!(place.metrics("there/runs/one").len(), 3);
}

#[test]
fn a_sweep_follows_its_inputs_and_runs_again_what_an_edited_helper_scored() {
    let place = Place::with_python();
    place.write("here/a.jsonl", sums(10..20));
    place
        .write("here/r.py", "from helper import SIGN\ndef f(completions): return [SIGN * len(c) for c in completions]");
    place.write("here/helper.py", "SIGN = 1");
    let sweep = |at: &str| {
        format!("sweep {SMALL} --steps 1 --seeds 1,2 --data {at}/a.jsonl --reward python:{at}/r.py:f --out {at}/s")
    };
    place.run(&format!("{} --ids seed-1", sweep("here"))).ok();
    std::fs::rename(place.path("here"), place.path("there")).unwrap();
    place.run("sweep --resume --out there/s").ok();
    let would_run =
        || place.run(&format!("{} --resume --dry-run --json", sweep("there"))).json()[0]["would_run"].take();
    assert_eq!(would_run(), false);
    place.write("there/helper.py", "SIGN = -1");
    assert_eq!(would_run(), true);
}

#[test]
fn a_hang_up_saves_a_checkpoint_and_an_export_never_passes_for_newer_weights() {
    let place = Place::new();
    place.run(&format!("{SMALL} --steps 1 --out run")).ok();
    let first = place.read("run/model/model.safetensors");
    let mut run = place.start("--resume --steps 1000000 --checkpoint-every 1000000 --out run");
    run.reach("run", 3);
    signal(run.pid(), if cfg!(target_os = "linux") { Signal::SIGHUP } else { Signal::SIGINT });
    assert_eq!(run.wait().code, Some(130));
    assert!(place.path(&format!("run/checkpoints/step-{:08}", place.metrics("run").len())).exists());
    assert!(!place.path("run/model").exists() && place.read("run/model.earlier/model.safetensors") == first);
}

#[test]
fn a_deterministic_run_that_replaces_groups_repeats_its_metrics_across_servers_and_a_resume() {
    let place = Place::new();
    let common = "--recipe dapo --deterministic --threads 1 --staleness 2 --prompts-per-step 4 --steps 12";
    place.run(&format!("{common} --single-node --out whole")).ok();
    place.run(&format!("{common} --rollouts 2 --checkpoint-every 6 --out cut")).ok();
    std::fs::remove_dir_all(place.path("cut/checkpoints/step-00000012")).unwrap();
    place.run("--resume --out cut").ok();
    let [whole, cut] = ["whole", "cut"]
        .map(|run| ["reward", "filtered_groups", "replaced_groups"].map(|name| column(&place.metrics(run), name)));
    assert!(whole == cut && whole[1].iter().sum::<f64>() > 0.0, "{whole:?}\n{cut:?}");
}

#[test]
fn repeated_data_adds_up_and_held_out_prompts_are_left_out() {
    let place = Place::new();
    place.write("a.jsonl", sums(10..20));
    place.write("b.jsonl", sums(20..25));
    place.write("test.jsonl", sums(23..29));
    let ended = place.run("--data a.jsonl --data b.jsonl --set eval.data=test.jsonl --dry-run").ok();
    assert!(
        ended.stdout.contains("The first of 13 prompts") && ended.stderr.contains("2 rows of `data` repeat a held-out")
    );
}

#[test]
fn escape_codes_in_data_never_reach_the_terminal() {
    let place = Place::new();
    place.write("bad.csv", "prompt,answer\n1,2,\x1b]0;title\x07\n");
    place.write("rows.jsonl", json!({"prompt": "\x1b[2J\u{9b}2J", "answer": "\u{9b}2J"}).to_string());
    let chat = "--model FIXTURES/pytorch/qwen2 --data rows.jsonl --dry-run";
    for command in ["--data bad.csv".to_owned(), chat.into(), format!("{chat} --json")] {
        let ended = place.run(&command);
        assert!(!(ended.stdout + &ended.stderr).contains(['\x1b', '\x07', '\u{9b}']), "{command}");
    }
    assert_eq!(place.run(&format!("{chat} --json")).json()["first_prompt"]["answer"], "\u{9b}2J");
}

#[test]
fn too_many_processes_are_refused_and_a_flag_of_trl_s_or_verl_s_suggests_ours() {
    let place = Place::new();
    place.refuses("--rollouts 4096 --learners 4096 --device cpu", "8192 processes need at least");
    for (theirs, ours) in
        [("--num_generations 4", "--group-size"), ("data.max_prompt_length=9", "--set prompts.max_tokens=")]
    {
        assert!(place.run(theirs).stderr.contains(ours), "{}", place.run(theirs).stderr);
    }
}

#[test]
fn a_system_message_does_not_hide_a_held_out_prompt() {
    let place = Place::new();
    let row = |n: u32| {
        let prompt = json!([{"role": "system", "content": "Add."}, {"role": "user", "content": format!("{n}+10=")}]);
        format!("{}\n", json!({"prompt": prompt, "answer": n + 10}))
    };
    place.write("train.jsonl", String::from_iter((10..20).map(row)));
    place.write("test.jsonl", sums(17..25));
    let ended =
        place.run("--model FIXTURES/pytorch/qwen2 --data train.jsonl --set eval.data=test.jsonl --dry-run").ok();
    assert!(ended.stdout.contains("The first of 7 prompts"), "{}", ended.stdout);
}
