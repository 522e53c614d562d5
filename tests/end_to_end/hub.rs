//! Models and data from a mock of the Hub.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::json;

use crate::harness::{FIXTURES, Place, mock, until};

#[test]
fn a_hub_data_set_is_found_by_subset_and_split_and_then_works_offline() {
    let files = ["README.md", "easy/train.jsonl", "easy/test.jsonl", "hard/train.jsonl"];
    let hub = mock(move |request, _| match files.iter().position(|file| request.contains(&format!("/{file} "))) {
        Some(at) => {
            let headers = format!("etag: \"{at:040}\"\r\nx-repo-commit: {:040}\r\n", 7);
            (200, headers, json!({"prompt": format!("{at}+{at}="), "answer": 2 * at}).to_string())
        }
        None if request.contains("/api/datasets/us/sums/tree/") => (
            200,
            String::new(),
            json!(files.map(|path| json!({"type": "file", "oid": "0", "size": 1, "path": path}))).to_string(),
        ),
        None => (404, String::new(), String::new()),
    });
    let place = Place::new().with("HF_ENDPOINT", hub).with("HF_HOME", "cache");
    let first = |place: &Place, name| {
        place.run(&format!("--data {name} --dry-run --json")).json()["first_prompt"]["text"].take()
    };
    assert_eq!([first(&place, "us/sums:easy:test"), first(&place, "us/sums:hard")], ["2+2=", "3+3="]);
    place.refuses("--data us/sums", r#"its subsets are {"easy", "hard"}"#);
    place.refuses("--data us/none", "the Hub did not give it");
    assert_eq!(first(&place.with("HF_HUB_OFFLINE", "1"), "us/sums:easy:test"), "2+2=");
}

#[test]
fn a_data_set_s_readme_decides_what_is_trained_on() {
    let readme = "---\nconfigs:\n- config_name: default\n  data_files: {train: b.jsonl, test: a.jsonl}\n---\n";
    let files = ["README.md", "a.jsonl", "b.jsonl"];
    let hub = mock(move |request, _| match files.iter().position(|file| request.contains(&format!("/{file} "))) {
        Some(at) => {
            let row = json!({"prompt": format!("{at}="), "answer": at}).to_string();
            (
                200,
                format!("etag: \"{at:040}\"\r\nx-repo-commit: {:040}\r\n", 7),
                if at == 0 { readme.into() } else { row },
            )
        }
        None => (
            200,
            String::new(),
            json!(files.map(|path| json!({"type": "file", "oid": "0", "size": 1, "path": path}))).to_string(),
        ),
    });
    let place = Place::new().with("HF_ENDPOINT", hub).with("HF_HOME", "cache");
    assert!(
        place
            .run("--data us/sums --dry-run")
            .ok()
            .stdout
            .ends_with("1 prompts, as the model will see it (2 tokens):\n#   2=\n")
    );
}

/// A safetensors file that is all text, as the mock needs: a model in fp16 whose every weight is two of these letters.
fn weights(letter: char) -> String {
    let stored = std::fs::read(format!("{FIXTURES}/pytorch/qwen2/model.safetensors")).unwrap();
    let length = u64::from_le_bytes(stored[..8].try_into().unwrap()) as usize;
    let mut header: serde_json::Value = serde_json::from_slice(&stored[8..8 + length]).unwrap();
    for tensor in header.as_object_mut().unwrap().values_mut().filter(|tensor| tensor["shape"].is_array()) {
        tensor["dtype"] = "F16".into();
    }
    // The length's two bytes must be text too.
    format!("\0\x20\0\0\0\0\0\0{:8192}{}", header.to_string(), letter.to_string().repeat(stored.len() - 8 - length))
}

/// Serves `us/model`, whose `main` is commit 1 or 2 as `state` says, and nothing while that is 0.
fn model_hub(state: Arc<AtomicUsize>) -> Place {
    let files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"];
    let hub = mock(move |request, _| {
        let named = [1, 2].into_iter().find(|commit| request.contains(&format!("/{commit:040}")));
        let commit = named.or(request.contains("/v1").then_some(1)).unwrap_or(state.load(SeqCst));
        match files.iter().position(|file| request.contains(&format!("/{file} "))) {
            _ if state.load(SeqCst) == 0 => (503, String::new(), String::new()),
            Some(at) => {
                let small = || std::fs::read_to_string(format!("{FIXTURES}/pytorch/qwen2/{}", files[at])).unwrap();
                let headers = format!("etag: \"{commit}{at:039}\"\r\nx-repo-commit: {commit:040}\r\n");
                (200, headers, if at == 3 { weights(['0', '1'][commit - 1]) } else { small() })
            }
            None if request.contains("/tree/") => {
                let listed = files.map(|path| json!({"type": "file", "oid": "0", "size": 1, "path": path}));
                (200, String::new(), json!(listed).to_string())
            }
            None => (200, String::new(), json!({"id": "us/model", "sha": format!("{commit:040}")}).to_string()),
        }
    });
    Place::new().with("HF_ENDPOINT", hub).with("HF_HOME", "cache")
}

const RUN: &str = "--single-node --threads 1 --lora-rank 2 --steps 1 --prompts-per-step 1 --max-new-tokens 2";

#[test]
fn a_run_keeps_its_model_s_commit_and_goes_on_from_the_cache_when_the_hub_is_down() {
    let state = Arc::new(AtomicUsize::new(1));
    let place = model_hub(state.clone());
    let commit = |run: &str| {
        let inputs: serde_json::Value = serde_json::from_slice(&place.read(&format!("{run}/inputs.json"))).unwrap();
        inputs["models"]["model"]["commit"].as_str().unwrap().parse::<u32>().unwrap()
    };
    place.run(&format!("{RUN} --model us/model --out first")).ok();
    state.store(2, SeqCst);
    place.run("--resume --steps 2 --out first").ok();
    place.run(&format!("{RUN} --model us/model --out second")).ok();
    place.run(&format!("{RUN} --model us/model@v1 --out tagged")).ok();
    assert_eq!(["first", "second", "tagged"].map(commit), [1, 2, 1]);
    assert!(place.text("tagged/adapter/adapter_config.json").contains(r#""base_model_name_or_path": "us/model","#));

    state.store(0, SeqCst);
    assert!(place.run("--model us/model --dry-run").ok().stderr.contains("us/model comes from the cache"));
    place.refuses("--model us/other", "the Hub did not give it");
}

#[test]
fn a_second_process_waits_for_a_download_however_long_it_takes() {
    let place = model_hub(Arc::new(AtomicUsize::new(1)));
    let lock = format!("cache/hub/.locks/models--us--model/1{:039}.lock", 3);
    place.write(&lock, "");
    let held = std::fs::File::open(place.path(&lock)).unwrap();
    held.lock().unwrap();
    let run = place.start("--model us/model --dry-run");
    until("its patience", || run.stream("stderr").contains("waiting for it").then_some(()));
    drop(held);
    run.wait().ok();
}
