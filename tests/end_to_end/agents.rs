//! The chat endpoint, through OpenAI's own client: under agents in training, and as `launch serve`.

use std::collections::BTreeMap;

use nix::sys::signal::Signal::SIGINT;
use serde_json::Value;

use crate::harness::{Place, column, signal, until};

/// Plays `turns` turns, streamed or not, and writes down what it was given and billed for.
const AGENT: &str = r#"
import json, openai, threading, time
lock, pool = threading.Lock(), openai.DefaultHttpxClient()
def play(row, base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=pool)
    messages, ids, billed, given, restarts = [{"role": "user", "content": row["question"]}], [], [], 0, 0
    for turn in range(row["turns"]):
        options = dict(model="any", messages=messages, max_tokens=5, temperature=0, extra_body={"return_token_ids": True})
        if turn % 2:
            chunks = list(client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **options))
            choices, usage, prompt = [c.choices[0] for c in chunks[:-1]], chunks[-1].usage, chunks[-2].prompt_token_ids
            text, sampled = "".join(c.delta.content for c in choices), [id for c in choices for id in c.token_ids]
        else:
            reply = client.chat.completions.create(**options)
            choice, usage, prompt = reply.choices[0], reply.usage, reply.prompt_token_ids
            text, sampled = choice.message.content, choice.token_ids
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), len(sampled))
        extends = prompt[: len(ids)] == ids
        given, restarts = given + len(prompt) - extends * len(ids), restarts + (not extends)
        ids, billed = prompt + sampled, billed + sampled
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Sure?"}]
        if turn == row["forgets"]:
            messages = messages[:1] + messages[-1:]
    with lock, open("bills.jsonl", "a") as bills:
        print(json.dumps({"billed": billed, "given": given, "restarts": restarts}), file=bills)
    return sum(billed) % 3
"#;

fn counted(lists: impl Iterator<Item = Value>) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    lists.for_each(|list| *counts.entry(list.to_string()).or_default() += 1);
    counts
}

#[test]
fn an_agent_trains_on_just_the_tokens_that_it_was_billed_for() {
    let place = Place::with_clients().with("HTTP_PROXY", "http://127.0.0.1:9");
    place.write("agent.py", AGENT);
    place.write("rows.jsonl", r#"{"question": "What is 123*456+78?", "turns": 4, "forgets": 1}"#);
    let flags = "--staleness 0 --steps 3 --prompts-per-step 2 --set learner.log_tokens=true --out run";
    let run =
        place.run(&format!("--model tiny-calculator --data rows.jsonl --agent python:agent.py:play {flags}")).ok();
    assert_eq!(run.stderr.matches("the run's settings hold instead").count(), 1, "{}", run.stderr);

    let (bills, trained, metrics) = (place.rows("bills.jsonl"), place.rows("run/tokens.jsonl"), place.metrics("run"));
    let billed = counted(bills.iter().map(|bill| bill["billed"].clone()));
    assert!(billed.len() > 30, "the run's temperature must hold");
    assert_eq!(billed, counted(trained.iter().map(|sample| sample["tokens"].clone())));
    for sample in &trained {
        let sum: u64 = sample["tokens"].as_array().unwrap().iter().map(|id| id.as_u64().unwrap()).sum();
        assert_eq!(sample["reward"], (sum % 3) as f64);
    }
    let tokens = trained.iter().map(|sample| sample["tokens"].as_array().unwrap().len()).sum::<usize>();
    assert_eq!(column(&metrics, "completion_tokens").iter().sum::<f64>(), tokens as f64);
    assert_eq!((column(&metrics, "turns"), column(&metrics, "restarts")), (vec![4.0; 3], vec![16.0; 3]));
    assert!(column(&metrics, "logprob_gap_max").iter().all(|gap| *gap < 1e-3));
}

#[test]
fn ten_turns_prefill_each_token_once() {
    let place = Place::with_clients();
    place.write("agent.py", AGENT);
    place.write("rows.jsonl", r#"{"question": "What is 123*456+78?", "turns": 10, "forgets": null}"#);
    let flags = "--steps 1 --prompts-per-step 1 --group-size 1 --recipe reinforce++ --out run";
    place.run(&format!("--model tiny-calculator --data rows.jsonl --agent python:agent.py:play {flags}")).ok();
    let spans = place.rows("run/timeline.jsonl");
    let prefilled: u64 = spans.iter().filter_map(|span| span["prefill_tokens"].as_u64()).sum();
    // The last token that a turn samples is read with the next one's prompt.
    let bill = &place.rows("bills.jsonl")[0];
    assert_eq!((&bill["given"], &bill["restarts"]), (&(prefilled - 9).into(), &0.into()));
}

#[test]
fn an_agent_that_fails_has_no_reward_and_one_that_runs_into_a_limit_ranks_last() {
    let place = Place::with_clients();
    let agent = r#"
import asyncio, openai
pool, keys = openai.DefaultAsyncHttpxClient(), []
async def play(row, base_url, api_key):
    def ask(key):
        client = openai.AsyncOpenAI(base_url=base_url, api_key=key, http_client=pool)
        return client.chat.completions.create(model="any", messages=[{"role": "user", "content": "What is 1?"}])
    keys.append(api_key)
    kind = len(keys) % 4
    if kind == 0:
        raise KeyError("lost")
    if kind == 1:
        await asyncio.sleep(999)
    if kind == 2:
        try:
            await ask("sk-wrong")
        except openai.AuthenticationError:
            await ask(api_key)
            return {"score": 5, "tries": 2}
    while True:
        await ask(api_key)
"#;
    place.write("agent.py", agent);
    let flags =
        "--max-turns 2 --set episodes.timeout_s=5 --set episodes.python_workers=1 --set learner.log_tokens=true";
    let small = "--steps 1 --prompts-per-step 1 --set learner.logged_samples=8 --set eval.every=0";
    place.run(&format!("--data calculator --agent python:agent.py:play {flags} {small} --out run")).ok();
    let rewards = counted(place.rows("run/samples.jsonl").iter().map(|sample| sample["reward"].clone()));
    assert_eq!(rewards, [("null", 4), ("0.0", 2), ("5.0", 2)].map(|(reward, count)| (reward.to_owned(), count)).into());
    assert_eq!(place.metrics("run")[0]["logged"]["tries"], 2.0);
    let limits = &place.metrics("run")[0]["limits_reached"];
    assert!(limits["max_turns"] == 2 && limits["episodes.timeout_s"] == 2, "{limits}");

    // This one gives no rewards of its own, and keeps only the last of its history.
    let agent = r#"
import openai
def play(row, base_url, api_key):
    client, messages = openai.OpenAI(base_url=base_url, api_key=api_key), [{"role": "user", "content": row["question"]}]
    for turn in range(99):
        said = client.chat.completions.create(model="any", messages=messages[-3:]).choices[0].message
        messages += [said, {"role": "user", "content": str(turn)}]
"#;
    place.write("window.py", agent);
    place.run(&format!("--data calculator --agent python:window.py:play --max-turns 4 {small} --out window")).ok();
    for sample in place.rows("window/samples.jsonl") {
        assert!(sample["reward"] == 0.0 && sample["messages"].as_array().unwrap().len() == 7, "{sample}");
    }
}

#[test]
fn a_stream_that_an_agent_leaves_early_is_trained_whole_and_repeats() {
    let place = Place::with_clients();
    let agent = r#"
import openai
pool = openai.DefaultHttpxClient()
def play(row, base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=pool)
    for question in [row["question"], "What is 1?"]:
        with client.chat.completions.create(model="any", messages=[{"role": "user", "content": question}], stream=True) as stream:
            first = next(stream).choices[0].delta.content
    return first == "1"
"#;
    place.write("agent.py", agent);
    let [calm, strict] = ["", "--deterministic"].map(|flag| {
        let flags = format!("--steps 1 --prompts-per-step 4 {flag} --out run{flag}");
        place.run(&format!("--data calculator --agent python:agent.py:play {flags}")).ok();
        place.metrics(&format!("run{flag}")).remove(0)
    });
    assert!(strict["turns"] == 2.0 && calm["completion_tokens"] == strict["completion_tokens"], "{calm} {strict}");
}

#[test]
fn a_stream_that_is_left_and_asked_for_again_is_trained_once_and_one_that_was_read_is_kept() {
    let place = Place::with_python();
    let agent = r#"
import json, urllib.request
def play(row, base_url, api_key):
    def stream():
        body = {"messages": [{"role": "user", "content": row["question"]}], "stream": True, "return_token_ids": True}
        headers = {"Authorization": f"Bearer {api_key}"}
        return urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", json.dumps(body).encode(), headers))
    with stream() as left:
        left.readline()
    chunks = [json.loads(line[6:]) for _ in range(2) for line in stream() if line.startswith(b"data: {")]
    return {"score": 0, "read": [id for chunk in chunks for id in chunk["choices"][0]["token_ids"]]}
"#;
    place.write("agent.py", agent);
    let flags = "--single-node --steps 1 --prompts-per-step 1 --group-size 2 --set learner.log_tokens=true --out run";
    place.run(&format!("--data calculator --agent python:agent.py:play --set eval.every=0 {flags}")).ok();
    assert_eq!(place.metrics("run")[0]["turns"], 2.0);
    for sample in place.rows("run/tokens.jsonl") {
        assert_eq!(sample["tokens"], sample["logged"]["read"]);
    }
}

const CLIENT: &str = r#"
import json, math, sys, openai
from concurrent.futures import ThreadPoolExecutor
client = openai.OpenAI(base_url=sys.argv[1], api_key=open("key").read(), max_retries=0)
assert [model.id for model in client.models.list()] == ["tiny-calculator"]
def ask(question, **options):
    return client.chat.completions.create(model="any", messages=[{"role": "user", "content": question}], **options)
def streamed(question, **options):
    with client.chat.completions.stream(model="any", messages=[{"role": "user", "content": question}], **options) as stream:
        return stream.until_done().current_completion_snapshot.choices[0]

def check(pair):
    question, expected = json.loads(pair[0])["question"], json.loads(pair[1])
    choice = ask(question, temperature=0, logprobs=True, top_logprobs=3).choices[0]
    assert choice.message.content == streamed(question, temperature=0).message.content == expected["text"]
    assert [token.logprob for token in choice.logprobs.content] == expected["logprobs"]
    for token in choice.logprobs.content:
        assert token.top_logprobs[0].token == token.token and abs(token.top_logprobs[0].logprob - token.logprob) < 1e-4
    plain = client.completions.create(model="any", prompt=expected["prompt_ids"], temperature=0)
    assert plain.choices[0].text == ask(question, top_p=1e-6).choices[0].message.content == expected["text"]
    stop = expected["text"][2:4]
    for choice in [ask(question, temperature=0, stop=stop).choices[0], streamed(question, temperature=0, stop=[stop])]:
        assert (choice.message.content, choice.finish_reason) == (expected["text"].split(stop)[0], "stop")
    assert ask(question, temperature=0, max_completion_tokens=2).choices[0].finish_reason == "length"
list(ThreadPoolExecutor(8).map(check, zip(open("rows.jsonl"), open("generated.jsonl"), strict=True)))

tools, calls = [{"type": "function", "function": {"name": "calculator"}}], 0
for seed in range(20):
    whole, parts = ask("What is 738*915+26?", tools=tools, seed=seed).choices[0], streamed("What is 738*915+26?", tools=tools, seed=seed)
    assert (whole.finish_reason, whole.message.content or "") == (parts.finish_reason, parts.message.content or "")
    for ours, theirs in zip(whole.message.tool_calls or [], parts.message.tool_calls or [], strict=True):
        assert (ours.id, ours.function.arguments, whole.finish_reason) == (theirs.id, theirs.function.arguments, "tool_calls")
        calls += json.loads(ours.function.arguments) == {"expression": "738*915+26"}
assert 0 < calls < 20

for status, said, question, options in [
    (400, "`n`", "1", {"n": 0}),
    (400, "`temperature` is -1", "1", {"temperature": -1}),
    (400, "`max_tokens`", "1", {"max_tokens": 0, "stream": True}),
    (400, "context_length_exceeded", "1" * 600, {"stream": True}),
    (400, "cannot be shown an image", [{"type": "image_url", "image_url": {"url": "data:,"}}], {}),
    (413, "request_too_large", "1" * 9_000_000, {}),
    (401, "invalid_api_key", "1", {"extra_headers": {"Authorization": "Bearer wrong"}}),
]:
    try:
        ask(question, **options)
        raise AssertionError(said)
    except openai.APIStatusError as error:
        assert error.status_code == status and said in json.dumps(error.body) and error.body["message"], error
"#;

#[test]
fn a_served_model_gives_generate_s_text_streamed_or_not_and_refuses_in_openai_s_shape() {
    let place = Place::with_clients();
    place.write(
        "rows.jsonl",
        (100..110).map(|a| format!("{{\"question\": \"What is {a}*987+65?\"}}\n")).collect::<String>(),
    );
    let generated = place.run("generate --model tiny-calculator --data rows.jsonl --temperature 0 --threads 1 --json");
    place.write("generated.jsonl", generated.ok().stdout);
    let server = place.start("serve --model tiny-calculator --listen 127.0.0.1:0 --token-file key --threads 1");
    let url = until("its address", || server.stream("stdout").strip_suffix('\n').map(str::to_owned));
    place.python(CLIENT, &[&url]);
    signal(server.pid(), SIGINT);
    assert_eq!(server.wait().code, Some(130));
}
