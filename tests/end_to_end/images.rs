//! Images through whole runs and commands. model/tests/vision.rs compares the arithmetic with transformers'.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::harness::{FIXTURES, Place, column};
use crate::serve::serve;

const FAMILIES: [&str; 2] = ["gemma3", "qwen3.5"];
const VISION: &str = "FIXTURES/pytorch/vision";

fn read(name: &str) -> Vec<u8> {
    std::fs::read(format!("{FIXTURES}/pytorch/vision/{name}")).unwrap()
}

fn expected(family: &str) -> Value {
    serde_json::from_slice(&read(&format!("{family}/expected.json"))).unwrap()
}

fn write_rows(place: &Place, name: &str, rows: &[Value]) {
    place.write(name, String::from_iter(rows.iter().map(|row| format!("{row}\n"))));
}

#[test]
fn greedy_answers_are_those_of_transformers_on_two_ranks_with_a_cache_that_pauses_them() {
    for family in FAMILIES {
        let (place, expected) = (Place::new(), expected(family));
        let flags = "--temperature 0 --max-new-tokens 6 --gpus-per-rollout 2 --set prompts.max_tokens=100 --set rollout.cache_gb=1e-9";
        let lines =
            place.run(&format!("generate --model {VISION}/{family} --data {VISION}/rows.jsonl {flags} --json")).lines();
        assert_eq!(lines.len(), 4);
        for (index, line) in lines.iter().enumerate() {
            assert_eq!(line["prompt_ids"], expected["groups"][index][0], "{family}");
            assert_eq!(line["completion_ids"], expected["greedy"][index], "{family}");
        }
    }
}

#[test]
fn each_layout_of_a_row_shows_the_same_image_and_a_bad_one_is_refused_by_its_row() {
    let (place, file) = (Place::new(), read("images/photo.jpg"));
    place.write("set/photo.jpg", &file);
    place.write("set/0a1b", &file);
    let (base64, text) = (BASE64_STANDARD.encode(&file), " What is this? ");
    let url = format!("data:image/jpeg;base64,{base64}");
    let asked =
        |part: Value| json!([{"role": "user", "content": [part, {"type": "text", "text": text, "image": null}]}]);
    let rows = [
        json!({"question": text, "image": "0a1b", "image_path": "coco/1.jpg"}),
        json!({"question": text, "file_name": "photo.jpg"}),
        json!({"prompt": [{"role": "user", "content": text}], "image": {"bytes": base64, "path": "elsewhere.jpg"}}),
        json!({"prompt": format!("<image>{text}"), "images": [{"bytes": null, "path": "set/photo.jpg"}]}),
        json!({"prompt": asked(json!({"type": "image", "text": null})), "images": [{"bytes": file}]}),
        json!({"messages": asked(json!({"type": "image", "image": "file://photo.jpg"}))}),
        json!({"prompt": asked(json!({"type": "image_url", "image_url": {"url": url}})).to_string()}),
    ];
    write_rows(&place, "set/rows.jsonl", &rows);
    let generate = format!("generate --model {VISION}/qwen3.5 --temperature 0 --max-new-tokens 6 --json --data");
    let lines = place.run(&format!("{generate} set/rows.jsonl")).lines();
    assert_eq!(lines.len(), rows.len());
    assert!(lines.iter().all(|line| line["completion_ids"] == expected("qwen3.5")["greedy"][0]), "{lines:?}");
    let length = |line: &Value| line["prompt_ids"].as_array().unwrap().len();
    let smaller = place.run(&format!("{generate} set/rows.jsonl --set prompts.max_pixels=100")).lines();
    // 61 by 37 pixels become 6 by 3 tokens, and then 3 by 1.
    assert_eq!(length(&lines[0]) - length(&smaller[0]), 18 - 3);

    place.write("set/cut.jpg", &file[..file.len() - 50]);
    let mut huge = read("images/plain.bmp");
    huge[18..26].copy_from_slice(&[20_000i32.to_le_bytes(); 2].concat());
    place.write("set/huge.bmp", huge);
    let folder = place.path("set/").display().to_string();
    for (row, cause) in [
        (json!({"question": text, "image": "cut.jpg"}), "set/cut.jpg: the image is broken"),
        (json!({"question": text, "image": "huge.bmp"}), "set/huge.bmp: the image has 20000 by 20000 pixels"),
        (json!({"question": text, "image": "gone.png"}), "there is no image set/gone.png"),
        (json!({"question": text, "image": "http://127.0.0.1:9/a.png"}), "an image is a URL, and none is ever fetched"),
    ] {
        write_rows(&place, "set/bad.jsonl", &[rows[0].clone(), row]);
        place.refuses(
            &format!("{generate} set/bad.jsonl"),
            &format!("line 2: `image`: {cause}").replace("set/", &folder),
        );
    }
    write_rows(&place, "set/bad.jsonl", &[json!({"question": "<image><image>", "image": "photo.jpg"})]);
    place.refuses(&format!("{generate} set/bad.jsonl"), "places for 2 images, and the row has 1");
}

#[test]
fn the_endpoint_takes_data_urls_alone_and_its_cache_tells_images_apart() {
    let script = r#"
import base64, json, sys, openai
url, folder, family = sys.argv[1:]
client, expected = openai.OpenAI(base_url=url, api_key=open("key").read()), json.load(open(f"{folder}/{family}/expected.json"))
def data(name):
    return "data:image/png;base64," + base64.b64encode(open(f"{folder}/images/{name}", "rb").read()).decode()
def ask(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": " What is this? "}]
    return client.chat.completions.create(model="m", messages=[{"role": "user", "content": parts}], temperature=0, max_tokens=6, extra_body={"return_token_ids": True})
first, other, again = ask(data("photo.jpg")), ask(data("few.gif")), ask(data("photo.jpg"))
assert [each.choices[0].token_ids for each in (first, other, again)] == [expected["greedy"][at] for at in (0, 3, 0)]
assert first.prompt_token_ids == expected["groups"][0][0]
assert other.usage.prompt_tokens_details.cached_tokens <= first.prompt_token_ids.index(5)
assert family != "gemma3" or again.usage.prompt_tokens_details.cached_tokens == len(first.prompt_token_ids) - 1
parts = [{"type": "input_image", "image_url": data("photo.jpg")}, {"type": "input_text", "text": " What is this? "}]
response = client.responses.create(model="m", input=[{"role": "user", "content": parts}], temperature=0, max_output_tokens=6)
assert response.output_text == first.choices[0].message.content
for bad, cause in [(url, "ever fetched"), (f"{folder}/images/photo.jpg", "must be a data URL"), (data("photo.jpg")[:823], "broken")]:
    try:
        ask(bad)
        sys.exit(f"{bad} was taken")
    except openai.BadRequestError as refusal:
        assert cause in str(refusal) and "messages[0]" in str(refusal), refusal
"#;
    for family in FAMILIES {
        let place = Place::with_clients();
        let (_server, url) = serve(&place, &format!("--model {VISION}/{family}"));
        place.python(script, &[&url, &format!("{FIXTURES}/pytorch/vision"), family]);
    }
}

#[test]
fn sampler_and_learner_agree_on_what_an_environment_and_an_agent_show() {
    let programs = format!(
        r#"
import base64, json, urllib.request
def part(name):
    return {{"type": "image", "image": "{FIXTURES}/pytorch/vision/images/" + name}}
class Gallery:
    def reset(self, **_):
        return ("And ", part("clear.png"), {{"type": "image", "path": part("plain.bmp")["image"]}})
def odd(completion_ids, prompts, **_):
    assert "\ufdd2" not in str(prompts) and max(map(max, completion_ids)) < 275
    return [sum(ids) % 2 for ids in completion_ids]
def play(row, base_url, api_key):
    messages = []
    for turn, name in enumerate(["photo.jpg", "few.gif", "clear.png", "photo.jpg"]):
        url = "data:image/png;base64," + base64.b64encode(open(part(name)["image"], "rb").read()).decode()
        messages.append({{"role": "user", "content": [{{"type": "image_url", "image_url": {{"url": url}}}}, {{"type": "text", "text": "This?"}}]}})
        body = json.dumps({{"messages": messages, "stop": list("abcdefghijklm")}}).encode()
        request = urllib.request.Request(base_url + "/chat/completions", body, {{"Authorization": "Bearer " + api_key}})
        messages.append(json.load(urllib.request.urlopen(request))["choices"][0]["message"])
        if turn == 2:
            del messages[2:4]
"#
    );
    let ppo = "--algo ppo --kl-beta 0.1 --lora-rank 2 --deterministic";
    for (family, env_flags, agent_flags) in
        [("gemma3", ppo, "--learners 2"), ("qwen3.5", "--single-node", "--deterministic")]
    {
        let place = Place::with_python();
        place.write("own.py", &programs);
        let rl = format!(
            "--model {VISION}/{family} --data {VISION}/rows.jsonl --reward python:own.py:odd --steps 2 --prompts-per-step 4 \
             --group-size 4 --max-new-tokens 12 --threads 1 --staleness 0 --set learner.skip_zero_advantage=false"
        );
        for (run, flags, fewest) in [
            ("env", format!("--env python:own.py:Gallery {env_flags}"), 2),
            ("agent", format!("--agent python:own.py:play {agent_flags}"), 3),
        ] {
            place.run(&format!("{rl} {flags} --out {run}")).ok();
            let metrics = place.metrics(run);
            assert!(column(&metrics, "logprob_gap_max").iter().all(|gap| *gap < 1e-3), "{family}: {metrics:?}");
            for sample in place.rows(&format!("{run}/samples.jsonl")) {
                assert!(
                    sample["reward"].is_number() && sample["images"].as_array().unwrap().len() >= fewest,
                    "{sample}"
                );
            }
        }
    }
}

#[test]
fn a_tool_s_image_reaches_the_sampler_and_the_learner() {
    let place = Place::with_python();
    let tool = format!(
        "def look():\n    'Looks.'\n    return [{{'type': 'image', 'image': '{FIXTURES}/pytorch/vision/images/photo.jpg'}}]\n"
    );
    place.write("own.py", tool);
    place.write("rows.jsonl", r#"{"question": "Look.", "answer": "a"}"#);
    let episodes = "--data rows.jsonl --tools python:own.py:look --max-new-tokens 70 --max-turns 2 --threads 1";
    let first = place.run(&format!("generate --model {VISION}/qwen3.5 {episodes}")).ok().stdout;
    // The model learns the call by heart, after the very prompt that it is given.
    let prompt = first.split_once("1  ").unwrap().1.split_once("  ->  ").unwrap().0.replace("\\n", "\n");
    let call = r#"<tool_call>{"name":"look","arguments":{}}</tool_call>"#;
    write_rows(&place, "call.jsonl", &[json!({"prompt": prompt, "completion": call})]);
    place.run(&format!("sft --model {VISION}/qwen3.5 --data call.jsonl --steps 150 --lr 0.02 --prompts-per-step 1 --threads 1 --out sft")).ok();
    let flags = "--steps 1 --prompts-per-step 1 --temperature 0.2 --set learner.skip_zero_advantage=false";
    place.run(&format!("--model sft/model {episodes} {flags} --out run")).ok();
    let sample = &place.rows("run/samples.jsonl")[0];
    assert!(
        sample["messages"][1]["content"] == "<image>" && sample["images"].as_array().unwrap().len() == 1,
        "{sample}"
    );
    assert!(column(&place.metrics("run"), "logprob_gap_max")[0] < 5e-3);
}

#[test]
fn sft_and_dpo_learn_answers_that_only_the_image_tells_apart() {
    let place = Place::new();
    let row = |image: &str, good: &str, bad: &str| {
        let image = format!("{FIXTURES}/pytorch/vision/images/{image}");
        json!({"question": "Which?", "image": image, "completion": good, "chosen": good, "rejected": bad})
    };
    write_rows(&place, "rows.jsonl", &[row("photo.jpg", "a", "b"), row("few.gif", "b", "a")]);
    let flags =
        format!("--model {VISION}/gemma3 --data rows.jsonl --prompts-per-step 2 --steps 80 --lr 0.01 --threads 1");
    place.run(&format!("sft {flags} --out sft")).ok();
    let lines = place.run("generate --model sft/model --data rows.jsonl --temperature 0 --json").lines();
    assert_eq!([&lines[0]["text"], &lines[1]["text"]], ["a", "b"]);
    // Without the images, the two pairs would cancel, and the loss stay at ln 2.
    place.run(&format!("dpo {flags} --out dpo")).ok();
    assert!(column(&place.metrics("dpo"), "loss")[79] < 0.4);

    let chat = |image: &str| {
        let part = json!({"type": "image", "image": format!("{FIXTURES}/pytorch/vision/images/{image}")});
        json!([{"role": "user", "content": [part]}, {"role": "assistant", "content": "a"}])
    };
    write_rows(&place, "rows.jsonl", &[json!({"chosen": chat("photo.jpg"), "rejected": chat("few.gif")})]);
    place.refuses(&format!("dpo {flags} --dry-run"), "line 1: an image stands after the place where the answers part");
}

#[test]
fn the_example_learns_its_colours_from_the_images_and_the_report_shows_them() {
    let (place, example) = (Place::with_python(), format!("{FIXTURES}/../../examples/colours"));
    place.python(
        "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')",
        &[&format!("{example}/rows.py"), "."],
    );
    let flags = "--rollouts 4 --learners 2 --deterministic --data train.jsonl --out run";
    place.run(&format!("--config {example}/settings.toml --model {example}/model {flags}")).ok();
    let [right, shuffled] = ["test.jsonl", "shuffled.jsonl"].map(|rows| {
        let lines = place
            .run(&format!("generate --model run/model --data {rows} --temperature 0 --max-new-tokens 1 --json"))
            .lines();
        lines.iter().zip(place.rows(rows)).filter(|(line, row)| line["text"] == row["answer"]).count()
    });
    assert!(right > 270 && shuffled < 75, "{right} and {shuffled} of 300");
    assert!(place.text("run/report.html").contains("<img src=\"data:image/jpeg;base64,"));
}
