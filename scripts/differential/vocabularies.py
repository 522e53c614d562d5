"""Special tokens, in each way that a model's files declare them, against transformers' tokenizer and TRL's stop tokens.

Each input is a model's folder. Its ids are compared for a text or a conversation. Some are then trained and exported,
and transformers must give the export the same ids. Others are given a teacher whose tokens are a little different.
"""

import json
import random
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from tokenizers import AddedToken, Tokenizer, processors
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from differential.narrow import SMALL, DryRuns, stored_tokenizer, write_model
from differential.outcome import Outcome

# Each kind, the class that its models name, and that class's own tokens for the start and the end.
KINDS = [
    ("gpt2", "GPT2Tokenizer", "<|endoftext|>", "<|endoftext|>"),
    ("digits", "GPT2Tokenizer", "<|endoftext|>", "<|endoftext|>"),
    ("qwen", "Qwen2Tokenizer", "<s>", "<|endoftext|>"),
    ("llama", "LlamaTokenizer", "<s>", "</s>"),
    ("older llama", "LlamaTokenizer", "<s>", "</s>"),
    ("gemma", "GemmaTokenizer", "<bos>", "<eos>"),
]
USUAL = ["<unk>", "<pad>", "<mask>", "<|turn|>", "<|over|>"]
OTHERS = ["<|one|>", "<two>", "[THREE]", "four", "<|one|>s", "<é>"]
PIECES = ["the", " tide", "\n\n1", "  2019", " ", "\n", "é", "e\u0301", "😀", "x", "<", "|>"]
FLAGS = ["lstrip", "rstrip", "single_word", "normalized"]
ROWS = 704


def drawn_token(draw: random.Random, text: str, special: bool) -> dict[str, Any]:
    return {"content": text, "special": special} | {flag: draw.random() < 0.15 for flag in FLAGS}


def write_tokenizer(draw: random.Random, folder: Path) -> list[str]:
    """Gives the texts of the tokens that some file declares."""
    kind, own_class, bos, eos = draw.choice(KINDS)
    backend = Tokenizer.from_str(stored_tokenizer(kind))
    backend.add_special_tokens([bos, eos, *USUAL])
    first, second, third, fourth, *_ = draw.sample(OTHERS, len(OTHERS))
    backend.add_tokens([AddedToken(**drawn_token(draw, first, draw.random() < 0.5))])
    if draw.random() < 0.5:
        single = f"{bos} $A" + f" {eos}" * (draw.random() < 0.2)
        marks = [(text, backend.token_to_id(text)) for text in {bos, eos}]
        backend.post_processor = processors.TemplateProcessing(single=single, special_tokens=marks)
    if draw.random() < 0.1:
        backend.enable_truncation(5)
        backend.enable_padding(length=90, pad_token="<pad>", pad_id=backend.token_to_id("<pad>"))
    backend.save(str(folder / "tokenizer.json"))

    name = draw.choice([own_class, f"{own_class}Fast", "PreTrainedTokenizerFast", "TokenizersBackend"])
    config: dict[str, Any] = {"tokenizer_class": name, "add_bos_token": draw.random() < 0.5}
    named: dict[str, Any] = {"bos_token": bos, "eos_token": draw.choice([eos, eos, "<|over|>"])}
    if name.startswith(own_class) and kind in ("gpt2", "llama", "gemma") and draw.random() < 0.3:
        named = {}
    if draw.random() < 0.4:
        named[draw.choice(["pad_token", "sep_token", "own_token"])] = draw.choice([second, "<pad>"])
    if draw.random() < 0.4:
        named[draw.choice(["additional_special_tokens", "extra_special_tokens"])] = [third, "<|turn|>"]
    elif draw.random() < 0.2:
        named["extra_special_tokens"] = {"more_token": third}
    files: dict[str, Any] = {"tokenizer_config.json": config}
    later = {fourth: backend.get_vocab_size()} if draw.random() < 0.4 else {}
    if draw.random() < 0.5:
        listed = {id: token.__getstate__() for id, token in backend.get_added_tokens_decoder().items()}
        listed |= {id: drawn_token(draw, text, draw.random() < 0.5) for text, id in later.items()}
        if draw.random() < 0.3:
            listed[backend.token_to_id("<|turn|>")] = drawn_token(draw, "<|turn|>", True)
        config |= {"added_tokens_decoder": listed, **named}
        if draw.random() < 0.3:
            files["special_tokens_map.json"] = {"bos_token": "<mask>"}
    else:
        files["added_tokens.json"] = later
        if draw.random() < 0.5:
            config |= named
        else:
            config |= {"eos_token": "<mask>"} if named and draw.random() < 0.3 else {}
            as_object = {role: {"content": text} for role, text in named.items() if isinstance(text, str)}
            files["special_tokens_map.json"] = named | (as_object if draw.random() < 0.5 else {})

    end = draw.choice(["<|over|>", "<|over|>\n", "{{ eos_token }}", "\n"])
    template = (
        "{{ bos_token }}{{ pad_token }}{{ own_token }}{{ more_token }}{% for m in messages %}<|turn|>{{ m.role }}"
    )
    template += "\n{{ m.content }}" + end + "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    if end == "\n":
        template = template.replace("<|turn|>", "## ")
    place = draw.choice(["file", "config", "list"])
    if place == "file":
        (folder / "chat_template.jinja").write_text(template)
    else:
        config["chat_template"] = template if place == "config" else [{"name": "default", "template": template}]
    for file, contents in files.items():
        (folder / file).write_text(json.dumps(contents))
    return [bos, eos, first, second, third, fourth, *USUAL]


def write_stops(draw: random.Random, folder: Path, tokenizer: Any, rows: int = ROWS) -> set[int]:
    """Writes the model's own configs, and gives the ids that TRL would then stop at."""
    choices = tokenizer.convert_tokens_to_ids([tokenizer.eos_token] * 4 + ["<|over|>", "<pad>"])
    first, more = draw.choice(choices), draw.sample(choices, draw.choice([0, 0, 1, 2]))
    write_model(folder, rows, eos_token_id=draw.choice([first, [first]]))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [first, *more]}))
    return {tokenizer.eos_token_id, first, *more, get_chat_template_end_of_turn_token_id(tokenizer)} - {None}


def ids_of(tokenizer: Any, prompt: Any) -> list[int]:
    if isinstance(prompt, str):
        return list(tokenizer(prompt)["input_ids"])
    return list(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])


def with_teacher(
    dry_run: DryRuns, seed: int, draw: random.Random, folder: Path, tokenizer: Any, stops: set[int]
) -> Outcome:
    teacher = shutil.copytree(folder, folder.with_name("teacher"))
    stored = json.loads((teacher / "tokenizer.json").read_text())
    vocabulary = stored["model"]["vocab"]
    change = draw.choice(["none", "none", "none", "swap", "bytes", "more"])
    if change in ("swap", "bytes"):
        # Two bytes that are no text alone decode alike.
        halves = ["<0xF8>", "<0xF9>"] if "<0xF8>" in vocabulary else ["ø", "ù"]
        one, other = draw.sample(sorted(vocabulary), 2) if change == "swap" else halves
        vocabulary[one], vocabulary[other] = vocabulary[other], vocabulary[one]
    (teacher / "tokenizer.json").write_text(json.dumps(stored))
    theirs = transformers.AutoTokenizer.from_pretrained(teacher)
    if change == "more":
        theirs.add_tokens(["<think>"])
        theirs.save_pretrained(teacher)
    rows = draw.choice([ROWS, ROWS, ROWS + 64, ROWS - 8])
    their_stops = write_stops(draw, teacher, theirs, rows)
    faults = {
        "another tokenizer": theirs.get_vocab() != tokenizer.get_vocab(),
        "`vocab_size`": rows < ROWS,
        "no stop token": not their_stops <= stops,
    }
    _, refusal = dry_run("--model", folder, "--teacher", teacher, "--data", folder.with_name("row.jsonl"))
    for words, is_there in faults.items():
        if is_there and words in refusal:
            return Outcome(seed, "refused", f"a teacher with {words}")
    if refusal or any(faults.values()):
        return Outcome(seed, "failed", f"a teacher with {faults} gave {refusal!r}")
    return Outcome(seed, "agreed")


def fault_of_export(launch: Path, folder: Path, prompt: Any, ids: list[int], stops: set[int], tokenizer: Any) -> str:
    rows, out = folder.with_name("sft.jsonl"), folder.with_name("run")
    rows.write_text(json.dumps({"prompt": "a", "completion": "b"}))
    command = [
        str(word) for word in [launch, "sft", "--model", folder, "--data", rows, "--steps", 1, "--out", out, *SMALL]
    ]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    if ended.returncode:
        return ended.stderr
    exported = transformers.AutoTokenizer.from_pretrained(out / "model")
    listed = transformers.GenerationConfig.from_pretrained(out / "model").eos_token_id
    if set(listed) != stops:
        return f"the export stops at {listed}, and TRL at {stops}"
    if (exported.bos_token, exported.eos_token) != (tokenizer.bos_token, tokenizer.eos_token):
        return f"the export has {exported.special_tokens_map}, and its base {tokenizer.special_tokens_map}"
    return f"the export gives {ids_of(exported, prompt)}, and we gave {ids}" * (ids_of(exported, prompt) != ids)


def compare(dry_run: DryRuns, folder: Path, seed: int) -> Outcome:
    draw = random.Random(seed)
    write_model(folder, ROWS)
    declared = write_tokenizer(draw, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    stops = write_stops(draw, folder, tokenizer)
    text = "a" + "".join(draw.choices([*declared, *PIECES], k=40))
    prompt = draw.choice([text, [{"role": "user", "content": text}]])
    folder.with_name("row.jsonl").write_text(json.dumps({"prompt": prompt, "answer": "1"}))
    if draw.random() < 0.25:
        return with_teacher(dry_run, seed, draw, folder, tokenizer, stops)

    first, refusal = dry_run("--model", folder, "--data", folder.with_name("row.jsonl"))
    if refusal:
        return Outcome(seed, "failed", refusal)
    ours, ids, departure = first["ids"], ids_of(tokenizer, prompt), ""
    if ours != ids[: len(ours)] or len(ids) > len(ours) + 1:
        # Without its class, transformers keeps the file's rules.
        named = {role: getattr(tokenizer, role) for role in ["bos_token", "eos_token", "pad_token"]}
        plain = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **named)
        ids, departure = ids_of(plain, prompt), "tokenizer.json's rules hold, and not those of a class"
    if ours == ids[:-1] and ids[-1] in tokenizer.convert_tokens_to_ids(declared[:2]) and isinstance(prompt, str):
        departure = "a prompt gets no stop token after it"
    elif ours != ids:
        return Outcome(seed, "failed", f"{prompt!r} has {ours}, against {ids}")
    if draw.random() < 0.08 and (fault := fault_of_export(dry_run.launch, folder, prompt, ids, stops, tokenizer)):
        return Outcome(seed, "failed", fault)
    return Outcome(seed, "departed" if departure else "agreed", departure)


def check(launch: Path, work: Path, seeds: range) -> Iterator[Outcome]:
    transformers.logging.set_verbosity_error()
    dry_run = DryRuns(launch)
    with dry_run.process:
        yield from (compare(dry_run, work / str(seed) / "model", seed) for seed in seeds)
