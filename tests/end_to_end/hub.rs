//! Models and data from a mock of the Hub.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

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

const ROW: &str = r#"{"prompt": "2+2=", "answer": 4}"#;
const SNAPSHOT: &str = "cache/hub/datasets--us--sums/snapshots/0000000000000000000000000000000000000007";

/// Serves `us/sums`, whose files `a.jsonl` and `b.jsonl` both hold [`ROW`]. `get` answers each request for their contents.
fn data_hub(get: impl Fn(&str) -> (u16, String, String) + Send + Sync + 'static) -> Place {
    let hub = mock(move |request, _| {
        let etag = if request.contains("/a.jsonl") { "a" } else { "b" };
        match request {
            _ if request.contains("/tree/") => (
                200,
                String::new(),
                json!(["a.jsonl", "b.jsonl"].map(|path| json!({"type": "file", "path": path}))).to_string(),
            ),
            _ if request.starts_with("HEAD") => {
                (200, format!("etag: \"{etag}\"\r\nx-repo-commit: {:040}\r\n", 7), ROW.into())
            }
            _ => get(request),
        }
    });
    Place::new().with("HF_ENDPOINT", hub).with("HF_HOME", "cache")
}

#[test]
fn a_failed_download_never_enters_the_cache_and_an_error_page_that_is_there_is_replaced() {
    let status = Arc::new(AtomicUsize::new(0));
    let given = status.clone();
    let place = data_hub(move |request| match given.load(SeqCst) {
        status @ 1.. if request.contains("/b.jsonl") => (status as u16, String::new(), "Sorry".into()),
        _ => (200, String::new(), ROW.into()),
    });
    let blob = "cache/hub/datasets--us--sums/blobs/b";
    for (code, cause) in [(403, "error (403"), (429, "error (429"), (502, "error (502"), (200, "5 bytes came")] {
        status.store(code, SeqCst);
        place.refuses("--data us/sums --dry-run", cause);
        assert!(!place.path(blob).exists() && !place.path(SNAPSHOT).exists(), "{code}");
    }
    status.store(0, SeqCst);
    place.write(blob, "Sorry");
    place.run("--data us/sums --dry-run").ok();
    assert_eq!(place.text(&format!("{SNAPSHOT}/b.jsonl")), ROW);
    assert_eq!(place.text("cache/hub/datasets--us--sums/refs/main"), format!("{:040}", 7));

    std::fs::remove_file(place.path(&format!("{SNAPSHOT}/b.jsonl"))).unwrap();
    place.with("HF_HUB_OFFLINE", "1").refuses("--data us/sums --dry-run", "it is not on this machine");
}

#[test]
fn a_download_that_stalls_or_is_cut_goes_on_where_it_was_and_the_token_stays_with_the_hub() {
    let store = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, heads) = (store.local_addr().unwrap(), Arc::new(Mutex::new(Vec::new())));
    let seen = heads.clone();
    std::thread::spawn(move || {
        let mut stalled = Vec::new();
        for (mut socket, (from, to)) in store.incoming().flatten().zip([(0, 5), (5, 9), (9, ROW.len())]) {
            let head = BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            seen.lock().unwrap().push(Vec::from_iter(head).join("\n"));
            let (status, length) = (if from == 0 { 200 } else { 206 }, ROW.len() - from);
            write!(socket, "HTTP/1.1 {status} Mock\r\ncontent-length: {length}\r\n\r\n{}", &ROW[from..to]).unwrap();
            stalled.extend((from == 0).then_some(socket));
        }
    });
    let place = data_hub(move |request| match request.contains("/b.jsonl") {
        true => (302, format!("location: http://{address}/b\r\n"), String::new()),
        false => (200, String::new(), ROW.into()),
    });
    let place = place.with("HF_HUB_DOWNLOAD_TIMEOUT", "2").with("HF_TOKEN", "mine");
    place.run("--data us/sums --dry-run").ok();
    assert_eq!(place.text(&format!("{SNAPSHOT}/b.jsonl")), ROW);
    let heads = heads.lock().unwrap().join("\n");
    assert!(
        heads.contains("range: bytes=5-") && heads.contains("range: bytes=9-") && !heads.contains("mine"),
        "{heads}"
    );
}

#[test]
fn the_token_the_cache_and_offline_mode_come_from_where_python_finds_them() {
    let requests = Arc::new(Mutex::new(Vec::new()));
    let seen = requests.clone();
    let hub = mock(move |request, _| {
        seen.lock().unwrap().push(request.to_owned());
        (404, String::new(), String::new())
    });
    let place = Place::new().with("HF_ENDPOINT", hub).with("HOME", "home").with("ROOT", "root");
    for (file, token) in
        [("home/.cache/huggingface/token", "usual"), ("home/hf/token", "own"), ("root/huggingface/token", "xdg")]
    {
        place.write(file, format!("{token}\r\n"));
    }
    // Nothing if the Hub is not asked.
    let token = |variables: &[(&str, &str)]| {
        assert_eq!(place.start_with("--model us/model --dry-run", variables).wait().code, Some(2));
        let request = requests.lock().unwrap().pop()?;
        Some(request.lines().find_map(|line| line.strip_prefix("authorization: Bearer ")).unwrap_or("none").to_owned())
    };
    for (variables, expected) in [
        (&[("HF_TOKEN", ""), ("HF_HUB_OFFLINE", "0"), ("TRANSFORMERS_OFFLINE", "1")][..], Some("usual")),
        (&[("HF_TOKEN", " first\n"), ("HUGGING_FACE_HUB_TOKEN", "second")], Some("first")),
        (&[("HUGGING_FACE_HUB_TOKEN", "second"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")], Some("second")),
        (&[("HF_HOME", "~/hf"), ("XDG_CACHE_HOME", "root")], Some("own")),
        (&[("XDG_CACHE_HOME", "${ROOT}")], Some("xdg")),
        (&[("HF_TOKEN_PATH", "$ROOT/absent")], Some("none")),
        (&[("HF_TOKEN", "first"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "on")], Some("none")),
        (&[("HF_HUB_OFFLINE", "Yes")], None),
        (&[("TRANSFORMERS_OFFLINE", "ON")], None),
    ] {
        assert_eq!(token(variables).as_deref(), expected, "{variables:?}");
    }
    let place = data_hub(|_| (200, String::new(), ROW.into())).with("HF_HUB_CACHE", "elsewhere");
    place.run("--data us/sums --dry-run").ok();
    assert!(place.path("elsewhere/datasets--us--sums").exists() && !place.path("cache").exists());
}

#[test]
fn a_hub_that_never_answers_is_given_up() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let place = Place::new().with("HF_ENDPOINT", format!("http://{}", silent.local_addr().unwrap()));
    place.with("HF_HOME", "cache").with("HF_HUB_DOWNLOAD_TIMEOUT", "1").refuses("--model us/model", "timed out");
}

#[test]
fn the_token_stays_with_the_hub_however_often_a_download_is_redirected() {
    let row = json!({"prompt": "1+1=", "answer": 2}).to_string();
    let store = mock(move |request, _| match request {
        _ if request.contains("sesame") => (400, String::new(), String::new()),
        _ if request.contains("/one ") => (302, "location: /two\r\n".into(), String::new()),
        _ => (200, String::new(), row.clone()),
    });
    let hub = mock(move |request, _| match request {
        _ if !request.contains("Bearer sesame") => (401, String::new(), String::new()),
        _ if request.contains("/tree/") => {
            (200, String::new(), json!([{"type": "file", "path": "a.jsonl"}]).to_string())
        }
        _ => (302, format!("location: {store}/one\r\netag: {0:040}\r\nx-repo-commit: {0:040}\r\n", 7), String::new()),
    });
    let place = Place::new().with("HF_ENDPOINT", hub).with("HF_HOME", "cache").with("HF_TOKEN", "sesame");
    assert_eq!(place.run("--data us/sums --dry-run --json").json()["first_prompt"]["text"], "1+1=");
}
