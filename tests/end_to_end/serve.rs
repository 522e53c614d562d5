//! What `launch serve` and Prometheus's page do with odd requests, and beyond loopback.

use serde_json::{Value, json};

use crate::harness::{FIXTURES, Place, Running, until};

const CLIENT: &str = r#"
import json, os, ssl, sys, urllib.error, urllib.request
def get(url, key, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Authorization": f"Bearer {key}"})
    trust = ssl.create_default_context(cafile="cert.pem") if url.startswith("https") else None
    try:
        reply = urllib.request.urlopen(request, context=trust)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    return reply.status, reply.read().decode()
def complete(**body):
    status, text = get(sys.argv[1] + "/completions", open("key").read(), {"return_token_ids": True} | body)
    return json.loads(text)["choices"][0] if status == 200 else (status, json.loads(text)["error"]["message"])
"#;

pub fn serve<'a>(place: &'a Place, flags: &str) -> (Running<'a>, String) {
    let server = place.start(&format!("serve --listen 127.0.0.1:0 --token-file key --threads 1 {flags}"));
    let url = until("its address", || server.stream("stdout").strip_suffix('\n').map(str::to_owned));
    (server, url)
}

fn with_certificate(place: &Place) -> &'static str {
    let made = rcgen::generate_simple_self_signed(["localhost".into(), "127.0.0.1".into()]).unwrap();
    place.write("cert.pem", made.cert.pem());
    place.write("key.pem", made.signing_key.serialize_pem());
    "--set tls.certificate=cert.pem --set tls.key=key.pem"
}

#[test]
fn odd_settings_are_honoured_or_refused_by_name_under_tls() {
    let place = Place::with_python();
    let (_server, url) = serve(&place, with_certificate(&place));
    assert!(url.starts_with("https://"));
    let script = r#"
import socket, urllib.parse
silent = socket.create_connection(("127.0.0.1", urllib.parse.urlparse(sys.argv[1]).port))
greedy = complete(prompt="12+30=", temperature=0)
for odd in [{"temperature": 1e-45}, {"temperature": 1e-38}, {"top_p": 1e-300}, {"top_k": 1, "temperature": 100, "user": "u"}]:
    assert complete(prompt="12+30=", **odd) == greedy, odd
for name, value in {"guided_choice": ["1"], "truncate_prompt_tokens": 2, "messages": [], "made_up": 0, "stop": "1" * 2000}.items():
    status, message = complete(prompt="1", **{name: value})
    assert status == 400 and f"`{name}`" in message, message
"#;
    place.python(&format!("{CLIENT}{script}"), &[&url]);
    place.refuses("serve --listen 0.0.0.0:0 --token-file key", "needs TLS");
}

#[test]
fn a_request_that_the_model_cannot_compute_fails_alone() {
    let place = Place::with_python();
    let fixture = |file: &str| format!("{FIXTURES}/pytorch/qwen3/{file}");
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        place.write(&format!("spoilt/{file}"), std::fs::read(fixture(file)).unwrap());
    }
    let tensors = tch::Tensor::read_safetensors(fixture("model.safetensors")).unwrap();
    let _ = tensors.iter().find(|(name, _)| name.contains("embed_tokens")).unwrap().1.get(7).fill_(f64::NAN);
    tch::Tensor::write_safetensors(&tensors, place.path("spoilt/model.safetensors")).unwrap();
    let (_server, url) = serve(&place, "--model spoilt");
    let script = r#"
before = complete(prompt=[5, 6], temperature=0, max_tokens=3)
assert complete(prompt=[5, 7, 9, 9, 9, 9])[0] == 500
assert complete(prompt=[5, 6], temperature=0, max_tokens=3) == before and len(before["token_ids"]) == 3, before
"#;
    place.python(&format!("{CLIENT}{script}"), &[&url]);
}

/// That model's short context has 60 tokens. Asking for one token at a time computes everything again, as transformers does.
#[test]
fn an_answer_goes_on_past_long_rope_s_short_context() {
    let place = Place::with_python();
    let model = ["families/phi3/config.json", "families/phi3/model.safetensors"];
    for file in model.into_iter().chain(["qwen2/tokenizer.json", "qwen2/tokenizer_config.json"]) {
        let name = file.rsplit('/').next().unwrap();
        place.write(&format!("long/{name}"), std::fs::read(format!("{FIXTURES}/pytorch/{file}")).unwrap());
    }
    let (_server, url) = serve(&place, "--model long --max-new-tokens 4 --precision fp32");
    let script = r#"
ids = list(range(10, 65))
whole = complete(prompt=ids, temperature=0, max_tokens=12, logprobs=0)
assert len(whole["token_ids"]) == 12, whole
for token, logprob in zip(whole["token_ids"], whole["logprobs"]["token_logprobs"], strict=True):
    one = complete(prompt=ids, temperature=0, max_tokens=1, logprobs=0)
    assert one["token_ids"] == [token] and abs(one["logprobs"]["token_logprobs"][0] - logprob) < 1e-4, len(ids)
    ids.append(token)
"#;
    place.python(&format!("{CLIENT}{script}"), &[&url]);
}

/// It runs in a network of its own, which has nothing but loopback.
#[cfg(target_os = "linux")]
#[test]
fn metrics_beyond_loopback_take_tls_and_a_token_of_their_own() {
    let place = Place::with_python().with("XDG_CONFIG_HOME", "config");
    let public = "--single-node --threads 1 --steps 100000 --set prometheus.address=0.0.0.0:0 --out run";
    place.refuses(public, "`prometheus.address` reaches beyond loopback, which needs TLS");
    let script = r#"
import fcntl, socket, struct, subprocess, time
# Brings the interface up.
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 1))
run = subprocess.Popen(json.loads(sys.argv[1]))
try:
    while not os.path.exists("run/metrics.jsonl"):
        assert run.poll() is None
        time.sleep(0.02)
    [group] = json.load(open("run/prometheus/learner-0.json"))
    url = f"{group['labels']['__scheme__']}://localhost:{group['targets'][0].rpartition(':')[2]}/metrics"
    assert url.startswith("https") and get(url, "wrong") == (401, "")
    assert "stagger_steps_total" in get(url, open("config/stagger/metrics-token").read())[1]
finally:
    run.kill()
"#;
    place.write("scrape.py", format!("{CLIENT}{script}"));
    let flags = format!("{public} {}", with_certificate(&place));
    let command = Value::from_iter([env!("CARGO_BIN_EXE_launch")].into_iter().chain(flags.split(' ')));
    let inside = json!(["unshare", "--map-root-user", "--net", "python3", "scrape.py", command.to_string()]);
    place.python(&format!("import subprocess; subprocess.run({inside}, check=True)"), &[]);
}
