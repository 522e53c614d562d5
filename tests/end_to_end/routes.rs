//! What today's clients ask of the endpoint: several answers, a schema, forced calls, the Responses API and token ids.

use crate::harness::{FIXTURES, Place, column};
use crate::serve::serve;

const CLIENT: &str = r#"
import json, sys, openai, pydantic, typing
client = openai.OpenAI(base_url=sys.argv[1], api_key=open("key").read(), max_retries=0)
def ask(*messages, **options):
    messages = [{"role": "user", "content": each} if isinstance(each, str) else each for each in messages]
    return client.chat.completions.create(model="any", messages=messages, **options)
def refusal(call):
    try:
        call()
    except openai.BadRequestError as error:
        return error.body["message"]
"#;

const CALCULATOR: &str = r#"
QUESTION = "What is 738*915+26?"
schema = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
tools = [{"type": "function", "function": {"name": "calculator", "parameters": schema}}]

first = ask(QUESTION, temperature=0)
second = ask(QUESTION, first.choices[0].message, "What is 1?", temperature=0)
assert [each.usage.prompt_tokens_details.cached_tokens for each in (first, second)] == [0, first.usage.total_tokens - 1]

several = ask(QUESTION, n=6, seed=1, logprobs=True)
texts = [choice.message.content for choice in several.choices]
assert [choice.index for choice in several.choices] == list(range(6)) and len(set(texts)) > 1
assert several.usage.completion_tokens == sum(len(choice.logprobs.content) for choice in several.choices)
with client.chat.completions.stream(model="any", messages=[{"role": "user", "content": QUESTION}], n=6, seed=1) as stream:
    assert [choice.message.content for choice in stream.until_done().current_completion_snapshot.choices] == texts

def calls(**options):
    return [bool(choice.message.tool_calls) for choice in ask(QUESTION, tools=tools, n=20, seed=0, **options).choices]
assert not all(calls()) and all(calls(tool_choice="required"))
assert all(calls(tool_choice={"type": "function", "function": {"name": "calculator"}}))
assert "does not list" in refusal(lambda: calls(tool_choice={"type": "function", "function": {"name": "other"}}))

flat = [{"type": "function", **tools[0]["function"]}]
asked = dict(model="any", input=[{"role": "user", "content": QUESTION}], tools=flat, temperature=0)
[call] = client.responses.create(tool_choice="required", **asked).output
with client.responses.stream(tool_choice="required", **asked) as stream:
    [streamed] = stream.get_final_response().output
assert json.loads(call.arguments) == json.loads(streamed.arguments) == {"expression": "738*915+26"}
asked["input"] += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "675296"}]
with client.responses.stream(**asked) as stream:
    deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
answer = client.responses.create(**asked)
assert answer.output_text == "".join(deltas) == "675296" and answer.status == "completed"
openai.types.responses.Response.model_validate(answer.to_dict())
assert client.responses.create(max_output_tokens=2, **asked).incomplete_details.reason == "max_output_tokens"
assert "whole `input`" in refusal(lambda: client.responses.create(previous_response_id=answer.id, **asked))

chat = ask(QUESTION, temperature=0, logprobs=True, extra_body={"return_token_ids": True})
def generate(**params):
    body = {"token_ids": chat.prompt_token_ids, "sampling_params": {"temperature": 0, "logprobs": 1} | params}
    return client.post(sys.argv[1].removesuffix("/v1") + "/inference/v1/generate", body=body, cast_to=object)["choices"][0]
ids, drawn = chat.choices[0].token_ids, generate()
assert [entry["token"] for entry in drawn["logprobs"]["content"]] == [f"token_id:{id}" for id in ids]
assert [entry["logprob"] for entry in drawn["logprobs"]["content"]] == [each.logprob for each in chat.choices[0].logprobs.content]
assert drawn["token_ids"] == ids and generate(stop_token_ids=ids[:1])["token_ids"] == ids[:1]
assert refusal(lambda: ask("1" * 600)).startswith("This model's maximum context length is exceeded (context_length_exceeded)")
"#;

#[test]
fn openai_s_client_gets_cached_tokens_several_answers_forced_calls_responses_and_ids() {
    let place = Place::with_clients();
    let (_server, url) = serve(&place, "--model tiny-calculator");
    place.python(&format!("{CLIENT}{CALCULATOR}"), &[&url]);
}

const THINKER: &str = r#"
for seed in range(8):
    options = dict(seed=seed, max_tokens=30, extra_body={"return_token_ids": True, "chat_template_kwargs": {"thinks": True}})
    message = ask("Why?", **options).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in ask("Why?", stream=True, **options)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == message.reasoning_content
    assert message.content == "" == "".join(delta.content for delta in deltas)
thought = client.responses.create(model="any", input="Why?", max_output_tokens=30, extra_body=options["extra_body"] | {"seed": seed})
assert thought.output[0].content[0].text == message.reasoning_content and thought.output_text == ""

class Verdict(pydantic.BaseModel):
    sure: bool
    kind: typing.Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=2, le=8)
parsed = client.chat.completions.parse(model="any", messages=[{"role": "user", "content": "?"}], response_format=Verdict, n=12)
assert len({choice.message.parsed.model_dump_json() for choice in parsed.choices}) > 3
assert isinstance(client.responses.parse(model="any", input="?", text_format=Verdict).output_parsed, Verdict)
odd = {"type": "json_schema", "json_schema": {"name": "odd", "strict": True, "schema": {"type": "array", "uniqueItems": True}}}
assert "uniqueItems" in refusal(lambda: ask("?", response_format=odd))
"#;

#[test]
fn thinking_comes_apart_from_the_content_and_a_random_model_keeps_to_a_schema() {
    let place = Place::with_clients();
    for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        place.write(&format!("thinker/{file}"), std::fs::read(format!("{FIXTURES}/pytorch/qwen2/{file}")).unwrap());
    }
    place.write("thinker/chat_template.jinja", "{{ messages[0].content }}{{ '<think>' if thinks else ':' }}");
    let (_server, url) = serve(&place, "--model thinker --max-new-tokens 200");
    place.python(&format!("{CLIENT}{THINKER}"), &[&url]);
}

/// The model alone calls its tool about a third of the time, so the grammar often has to force a call's first token.
#[test]
fn several_answers_are_all_trained_and_a_token_that_a_grammar_forced_is_not() {
    let place = Place::with_clients();
    let agent = r#"
import openai
pool = openai.DefaultHttpxClient()
tools = [{"type": "function", "function": {"name": "calculator"}}]
def play(row, base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=pool)
    reply = client.chat.completions.create(
        model="any", messages=[{"role": "user", "content": row["question"]}], n=3, tools=tools, tool_choice="required",
        extra_body={"return_token_ids": True},
    )
    ids = [id for choice in reply.choices for id in choice.token_ids]
    return {"score": sum(ids) % 2, "ids": ids}
"#;
    place.write("agent.py", agent);
    let flags =
        "--single-node --staleness 0 --steps 1 --prompts-per-step 2 --set learner.log_tokens=true --set eval.every=0";
    place.run(&format!("--data calculator --agent python:agent.py:play {flags} --out run")).ok();
    let mut forced = 0;
    for sample in place.rows("run/tokens.jsonl") {
        let [trained, drawn] = [&sample["tokens"], &sample["logged"]["ids"]].map(|ids| ids.as_array().unwrap());
        let mut rest = drawn.iter();
        assert!(trained.iter().all(|id| rest.any(|own| own == id)) && 2 * trained.len() > drawn.len(), "{sample}");
        forced += drawn.len() - trained.len();
    }
    let metrics = place.metrics("run");
    assert!(forced > 10 && column(&metrics, "turns") == [1.0] && column(&metrics, "logprob_gap_max")[0] < 1e-3);
}

#[test]
fn a_system_prompt_that_all_rows_share_is_read_once_for_each_version() {
    let place = Place::new();
    let system = "1234567890".repeat(30);
    let sizes = "--staleness 0 --single-node --steps 3 --prompts-per-step 8 --set eval.every=0";
    place.run(&format!("--model tiny-calculator --data addition --set prompts.system={system} {sizes} --out run")).ok();
    let read: u64 = place.rows("run/timeline.jsonl").iter().filter_map(|span| span["prefill_tokens"].as_u64()).sum();
    // A question has about ten tokens.
    assert!((3 * 300..3 * (300 + 8 * 14)).contains(&read), "{read}");
    assert!(column(&place.metrics("run"), "prefix_hit_share").iter().all(|share| (0.8..0.875).contains(share)));
}
