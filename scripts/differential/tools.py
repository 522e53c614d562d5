"""Tools and environments, against TRL's GRPOTrainer: the replies that the model gets, and all that rewards get.

Both sides have a model that says what each case scripts. Ours has no blocks, and reads its turn off the last token of
its prompt, which the chat template chooses.
"""

from __future__ import annotations

import contextlib
import importlib.util
import io
import json
import math
import os
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl

from differential.outcome import Outcome
from differential.tool_cases import HEAD, MOST_CHARS, TIMEOUT_S, Case, Tool, case_of

BATCH = 50
END = "<|im_end|>"


@dataclass
class Batch:
    folder: Path
    shared: list[Tool]
    cases: list[Case]
    has_environments: bool
    template: str

    def write_code(self, name: str, is_ours: bool) -> Path:
        classes = [case.source(is_ours) for case in self.cases if self.has_environments]
        (self.folder / name).write_text("\n".join([HEAD, *(tool.source(is_ours) for tool in self.shared), *classes]))
        return self.folder / name


def batch_of(number: int, seeds: range, work: Path) -> Batch:
    rng, has_environments, is_xml = random.Random(f"batch {number}"), number % 3 > 0, number % 4 == 1
    shared = [Tool.of(rng, f"tool{index}", False) for index in range(3 if has_environments else 16)]
    cases = [case_of(seed, shared, has_environments, is_xml) for seed in seeds if seed // BATCH == number]
    template = Path(trl.__file__).parent / "chat_templates" / ("qwen3_5_think.jinja" if is_xml else "qwen3.jinja")
    (work / str(number)).mkdir()
    return Batch(work / str(number), shared, cases, has_environments, template.read_text())


def cue(case: Case, turn: int) -> str:
    """Rare kinds of white space, so that the prompt still ends as its template has it."""
    return "".join(chr(0x2000 + int(digit)) for digit in f"{case.seed % BATCH * 4 + turn:03o}")


def write_model(batch: Batch) -> tuple[Any, Any]:
    follows = {cue(case, turn): text for case in batch.cases for turn, text in enumerate(case.turns)}
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    letters = {letter: index for index, letter in enumerate(sorted(bytewise.alphabet()))}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    core.pre_tokenizer, core.decoder = bytewise, tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", END])
    # A turn's token is spelled in the alphabet of bytes, and no text is ever merged into it.
    spelled = {text: bytewise.pre_tokenize_str(text)[0][0] for text in follows.values()}
    stored = json.loads(core.to_str())
    vocabulary = stored["model"]["vocab"]
    for token in ["<|im_start|>", END, *spelled.values()]:
        vocabulary.setdefault(token, len(vocabulary))
    core = tokenizers.Tokenizer.from_str(json.dumps(stored))
    core.add_tokens(list(follows))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, pad_token=END)
    cues = {str(case.seed): [cue(case, turn) for turn in range(len(case.turns))] for case in batch.cases}
    tokenizer.chat_template = batch.template + (
        "{%- set marked = (messages | tojson).split('#') %}{%- if add_generation_prompt and marked | length > 2 %}"
        "{%- set turn = messages | selectattr('role', 'eq', 'assistant') | list | length %}"
        "{{- " + json.dumps(cues, ensure_ascii=False) + "[marked[1]][turn] }}{%- endif %}"
    )
    tokenizer.save_pretrained(batch.folder / "model")
    tokenizer.chat_template = batch.template

    end = core.token_to_id(END)
    shape = {"hidden_size": 256, "intermediate_size": 1, "num_hidden_layers": 0, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=1 << 15, bos_token_id=None, eos_token_id=end, **shape
    )
    model = transformers.LlamaForCausalLM(config)
    embedding, head = model.model.embed_tokens.weight.data.zero_(), model.lm_head.weight.data.zero_()
    embedding[:, 0] = head[end, 0] = 1
    for place, (token, text) in enumerate(follows.items(), 1):
        embedding[core.token_to_id(token)] = torch.eye(256)[place]
        head[vocabulary[spelled[text]], place] = 1
    model.save_pretrained(batch.folder / "model")
    return model, tokenizer


def seen_in(path: Path) -> dict[int, Any]:
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {record["case"]: record for record in map(json.loads, lines)}


def ours(launch: Path, batch: Batch) -> dict[int, Any]:
    code, folder = batch.write_code("ours.py", True), batch.folder
    (folder / "rows.jsonl").write_text("".join(json.dumps(case.row) + "\n" for case in batch.cases))
    settings = {
        "episodes.tool_timeout_s": TIMEOUT_S,
        "episodes.max_tool_chars": MOST_CHARS,
        "episodes.max_tokens": 1 << 17,
        "prompts.max_tokens": 1 << 14,
        "rewards.python": sys.executable,
    }
    command = [
        *f"{launch} eval --model model --data rows.jsonl --temperature 0 --threads 1 --completions all.jsonl".split(),
        *(f"--set={key}={value}" for key, value in settings.items()),
        *(f"--tools=python:{code}:{tool.name}" for tool in batch.shared),
        *(f"--env=python:{code}:Desk{case.seed}" for case in batch.cases if batch.has_environments),
        f"--reward=python:{code}:watch",
    ]
    variables = {**os.environ, "SEEN": str(folder / "ours.jsonl")}
    ended = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=200)
    (folder / "log").write_text(ended.stderr)
    if ended.returncode:
        return {case.seed: {"error": ended.stderr[-500:]} for case in batch.cases}
    seen, lines = seen_in(folder / "ours.jsonl"), (folder / "all.jsonl").read_text().split("\n")[:-1]
    scored = zip(batch.cases, map(json.loads, lines), strict=True)
    return {
        case.seed: {**seen.get(case.seed, {}), **{key: line.get(key) for key in ("reward", "logged", "error")}}
        for case, line in scored
    }


def theirs(batch: Batch, model: Any, tokenizer: Any) -> dict[int, Any]:
    spec = importlib.util.spec_from_file_location("theirs", batch.write_code("theirs.py", False))
    assert spec is not None and spec.loader is not None
    module = sys.modules["theirs"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    os.environ.update(SEEN=str(batch.folder / "theirs.jsonl"), TRL_EXPERIMENTAL_SILENCE="1")
    classes = {f"Desk{case.seed}": getattr(module, f"Desk{case.seed}", None) for case in batch.cases}
    settings = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 1 << 14}
    trainer = trl.GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        args=trl.GRPOConfig(str(batch.folder / "trl"), use_cpu=True, bf16=False, report_to=[], **settings),
        train_dataset=datasets.Dataset.from_list([case.row for case in batch.cases]),
        reward_funcs=module.watch,
        tools=[getattr(module, tool.name) for tool in batch.shared],
        environment_factory=classes if batch.has_environments else None,
    )
    script: list[str] = []
    rewards: list[float] = []
    calculate = trainer._calculate_rewards

    def generate(prompts: list[Any], *_: Any, **__: Any) -> tuple[Any, None, None]:
        ids = tokenizer.encode(script.pop(0) + END)
        return [list(ids) for _ in prompts], None, None

    def score(*arguments: Any) -> Any:
        """The trainer would go on to advantages and a pass of the model."""
        rewards.append(calculate(*arguments)[0].nansum().item())
        raise StopIteration

    trainer._generate_single_turn, trainer._calculate_rewards = generate, score
    logged = []
    for case in batch.cases:
        script[:] = case.turns
        with contextlib.suppress(StopIteration):
            trainer._generate_and_score_completions([case.row])
        logged.append({"turns": trainer._pending_extra_logs.pop("turns")[0]})
    seen = seen_in(batch.folder / "theirs.jsonl")
    results = zip(batch.cases, rewards, logged, strict=True)
    return {case.seed: {**seen[case.seed], "reward": reward, "logged": own} for case, reward, own in results}


def comparable(message: dict[str, Any]) -> dict[str, Any]:
    """Without the ids of calls, which some templates need and TRL has not."""
    calls = [{key: call[key] for key in ("type", "function")} for call in message.get("tool_calls", [])]
    content = re.sub("there is no tool absent; there is tool0.*'", "Tool absent not found.'", message["content"])
    if "reasoning_content" in message:
        # TRL leaves the stop token in a thought that never ends.
        message = {**message, "reasoning_content": message["reasoning_content"].removesuffix(END)}
    # A tool gets every digit of a whole number beyond 64 bits, and in the messages it is a float.
    rounded = json.loads(json.dumps(calls), parse_int=lambda digits: (float if len(digits) > 20 else int)(digits))
    return {**message, "tool_call_id": None, "tool_calls": json.dumps(rounded), "content": content}


def difference(one: Any, other: Any) -> str:
    if isinstance(one, dict) and isinstance(other, dict):
        key = min(key for key in one | other if one.get(key, ...) != other.get(key, ...))
        return f"`{key}` is {difference(one.get(key), other.get(key))}"
    return f"{one!r}, and in TRL {other!r}"


def outcome_of(case: Case, our: Any, their: Any) -> Outcome:
    if case.is_fatal:
        is_as_promised = our.get("reward") is None and "its process ended with status 3" in (our["error"] or "")
        if is_as_promised:
            return Outcome(case.seed, "departed", "a call ends its environment's process, and the episode")
    if our["error"] or case.is_fatal:
        return Outcome(case.seed, "failed", f"its error is {our['error']}")
    pairs = [(key, our[key], their[key]) for key in ("prompt", "state", "logged")]
    messages = zip(our["messages"], their["messages"], strict=False)
    pairs = [(f"message {at}", comparable(a), comparable(b)) for at, (a, b) in enumerate(messages)] + pairs
    for name, one, other in pairs:
        if one != other:
            return Outcome(case.seed, "failed", f"{name}: {difference(one, other)}")
    if not math.isclose(our["reward"], their["reward"], abs_tol=1e-6):
        return Outcome(case.seed, "failed", f"the reward is {our['reward']}, and in TRL {their['reward']}")
    return Outcome(case.seed, "departed", min(case.departures)) if case.departures else Outcome(case.seed, "agreed")


def check(launch: Path, work: Path, seeds: range) -> Iterator[Outcome]:
    transformers.utils.logging.disable_progress_bar()
    for number in sorted({seed // BATCH for seed in seeds}):
        batch = batch_of(number, seeds, work)
        model, tokenizer = write_model(batch)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            expected = theirs(batch, model, tokenizer)
        found = ours(launch, batch)
        yield from (outcome_of(case, found[case.seed], expected[case.seed]) for case in batch.cases)
