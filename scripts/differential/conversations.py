"""Conversations under real chat templates, against transformers' ids and the masks of TRL's training templates.

The templates are those that the installed TRL keeps for our families, and three from the Hub. A row is read as a
prompt, as a pair, or by SFT. It must be refused just when transformers raises or leaves some of it out.
"""

import datetime
import functools
import json
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers
import trl
from tokenizers import AddedToken, Tokenizer, normalizers

from differential.conversations_drawn import HIDDEN, Drawn, Message
from differential.narrow import DryRuns, stored_tokenizer, write_model
from differential.outcome import Outcome

KEPT = Path(trl.__file__).parent / "chat_templates"
CHATML = "qwen2 qwen2_5 qwen2_5_base qwen3 qwen3_v2 qwen3_instruct_2507 qwen3_thinking_2507 qwen3_coder qwen3_coder_v2"
CHATML += " qwen3_coder_next qwen3_5_think qwen3_5_nothink qwen3_6 qwen3_8 smollm2 nemotron_3_nano olmo3_instruct"
# Each kind of tokenizer, the token that ends a turn, and the templates that have both.
FAMILIES = [
    ("qwen", "<|im_end|>", f"{CHATML} phi4 HuggingFaceTB/SmolLM3-3B"),
    ("qwen", "<|eot_id|>", "llama3 llama3_1 llama3_2"),
    ("qwen", "<｜end▁of▁sentence｜>", "deepseek_r1_distill"),  # noqa: RUF001
    ("digits", "<|end_of_text|>", "ibm-granite/granite-3.1-1b-a400m-instruct"),
    ("gpt2", "<|endoftext|>", "allenai/OLMo-2-0425-1B-Instruct"),
    ("gpt2", "<|end|>", "phi4_mini"),
    ("older llama", "<|end|>", "phi3 phi3_5"),
    ("llama", "</s>", "mistral mistral_v2 mistral_v3 mistral_medium_3_5"),
    ("gemma", "<end_of_turn>", "gemma gemma3"),
]
TEMPLATES = [(name, kind, stop) for kind, stop, names in FAMILIES for name in names.split()]
SPECIAL = r"<[|｜][\w▁/]+[|｜]>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


class Differs(Exception):
    pass


@dataclass
class Model:
    folder: Path
    tokenizer: Any
    stop: int
    # TRL's variant of the template, which marks the assistant's text.
    marked: str | None


@functools.cache
def model_of(work: Path, name: str, kind: str, stop: str, is_marked: bool) -> Model:
    if "/" in name:
        template, marked = transformers.AutoTokenizer.from_pretrained(name).chat_template, None
    else:
        variant = KEPT / f"{name}_training.jinja"
        template, marked = (KEPT / f"{name}.jinja").read_text(), variant.read_text() if variant.exists() else None
    template = marked if is_marked and marked else template
    backend = Tokenizer.from_str(stored_tokenizer(kind))
    special = sorted({stop, *re.findall(SPECIAL, template)})
    backend.add_special_tokens([AddedToken(text, rstrip=kind == "older llama", normalized=False) for text in special])
    backend.add_tokens([AddedToken(text, normalized=False) for text in TAGS])
    # As in a base model, no config names the end of a turn, unless the template takes it from there.
    eos = stop if "eos_token" in template and stop != "<|end|>" else "<eos>"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, bos_token="<s>")
    tokenizer.chat_template = template
    folder = work / f"{Path(name).name}-{is_marked}"
    write_model(folder, len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(folder)
    own = tokenizer.backend_tokenizer.normalizer
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(HIDDEN, ""), *[own] * bool(own)])
    marked = template if "endgeneration" in template else marked
    return Model(folder, tokenizer, tokenizer.convert_tokens_to_ids(stop), marked)


@dataclass
class Reference:
    """What transformers makes of the first messages of a conversation."""

    model: Model
    drawn: Drawn

    def apply(self, messages: list[Message], **options: Any) -> Any:
        return self.model.tokenizer.apply_chat_template(messages, self.drawn.tools, **self.drawn.variables, **options)

    def text(self, count: int, asks: bool = False) -> str | None:
        try:
            return str(self.apply(self.drawn.messages[:count], tokenize=False, add_generation_prompt=asks))
        except Exception:
            return None

    def ids(self, text: str | None) -> list[int]:
        return list(self.model.tokenizer.encode(text or "", add_special_tokens=False))

    def show(self, ids: list[int]) -> str:
        return str(self.model.tokenizer.decode(ids))

    def fault_before(self, count: int) -> str:
        """Why the model could not be asked for message `count`."""
        text = self.text(count, asks=True)
        if text is None:
            return "raises"
        needed = ["wtoolw"] * bool(self.drawn.tools)
        for words in self.drawn.words[:count]:
            calls = [word for part, word in words.items() if part.startswith("call")]
            needed += calls or [word for part, word in words.items() if part == "content"]
        return "drops" * any(word not in text for word in needed)

    def fault_in(self, index: int) -> str:
        text = self.text(index + 1)
        if text is None:
            return "raises"
        # Thinking that a template cuts out on purpose is learned all the same.
        cut = "inline" if "</think>" in self.model.tokenizer.chat_template else None
        return "drops" * any(word not in text for part, word in self.drawn.words[index].items() if part != cut)

    def fault_in_asking(self, index: int) -> str:
        prompt = self.text(index, asks=True)
        if prompt is None:
            return "raises"
        ends = (self.model.stop, self.model.tokenizer.eos_token_id)
        before, after = (sum(id in ends for id in self.ids(text)) for text in (prompt, self.text(index + 1)))
        return "joins two turns" * (self.drawn.messages[index - 1]["role"] == "assistant" and 0 < after <= before)

    def scored_ids(self) -> list[int]:
        """TRL pads with the end token where there is no other, and a scorer pools before any padding."""
        ids = self.ids(self.text(len(self.drawn.messages)))
        while ids[-1] == self.model.tokenizer.eos_token_id:
            ids.pop()
        return ids

    def learned(self, first: int) -> list[int]:
        """The turns that SFT should learn. A greeting that the template cannot ask for is none."""
        roles = [message["role"] for message in self.drawn.messages]
        turns = [at for at in range(first, len(roles)) if roles[at] == "assistant" and at not in self.drawn.marked_out]
        return [at for at in turns if "user" in roles[:at] or self.text(at, asks=True) is not None]

    def compare_turns(self, turns: list[int], trajectories: list[dict[str, Any]]) -> str:
        """Gives the name of a departure, if there is one."""
        left, departure = list(turns), ""
        for trajectory in trajectories:
            ids, spans = trajectory["ids"], trajectory["trained"]
            own = []
            for start, end in spans:
                fitting = [at for at in left if self.is_turn(at, ids[:start], ids[start:end])]
                if not fitting:
                    raise Differs(f"{self.show(ids[start:end])!r} after {self.show(ids[:start])[-200:]!r} is no turn")
                own.append(fitting[0])
                left.remove(fitting[0])
            departure = self.compare_text(own, ids, spans) or departure
        if left:
            raise Differs(f"the turns {left} are not learned")
        return departure or "a turn that later text drops has a text of its own" * (len(trajectories) > 1)

    def is_turn(self, index: int, before: list[int], trained: list[int]) -> bool:
        """Whether these are all its words and no others, up to a stop token, after the prompt that it will be given."""
        text, words = self.show(trained), set(self.drawn.words[index].values())
        visible = [id for id in trained if self.show([id]).strip()]
        stops = [id for id in visible if id in (self.model.stop, self.model.tokenizer.eos_token_id)]
        prompt, given = ("".join(self.show(ids).split()) for ids in (self.ids(self.text(index, asks=True)), before))
        # A turn may open its thinking otherwise than the generation prompt does.
        opening = r"(<think>)?(</think>)?$"
        is_asked = re.sub(opening, "", prompt) == re.sub(opening, "", given)
        found = set(re.findall(r"w\d+[a-z]+?\d?w", text))
        # Some templates mark no reasoning as the assistant's when thinking is off. Their mask is compared.
        if self.model.marked == self.model.tokenizer.chat_template and given.endswith("</think>"):
            words, is_asked = found & words, given.startswith(re.sub(opening, "", prompt))
        return found == words and stops == visible[-1:] != [] and is_asked

    def compare_text(self, turns: list[int], ids: list[int], spans: list[list[int]]) -> str:
        text = self.text(turns[-1] + 1) or ""
        if ids != self.ids(text)[: len(ids)]:
            prompt = self.ids(self.text(turns[-1], asks=True))
            inline = self.drawn.words[turns[-1]].get("inline", "")
            if inline not in text:
                return "reasoning that the template cuts out is learned"
            if ids[: len(prompt) - 1] == prompt[:-1] != self.ids(text)[: len(prompt) - 1]:
                return "a turn follows its own generation prompt"
            raise Differs(f"{self.show(ids)!r} against {text!r}")
        if self.model.marked is None:
            return ""
        try:
            messages = self.drawn.messages[: turns[-1] + 1]
            theirs = self.apply(messages, chat_template=self.model.marked, return_assistant_tokens_mask=True)
        except Exception:
            return ""
        if theirs["input_ids"][: len(ids)] != ids:
            return ""
        mask = theirs["assistant_masks"]
        trained = {at for start, end in spans for at in range(start, end)}
        extra = [ids[at] for at in sorted(trained) if not mask[at] and ids[at] != self.model.stop]
        is_whole = len(turns) == sum(message["role"] == "assistant" for message in messages)
        lacking = [ids[at] for at in range(len(ids)) if mask[at] and at not in trained and is_whole]
        # TRL's takes in a header that has swallowed the turn's first space, and tags that the prompt already has.
        only_theirs = re.sub(r"</?think>|<\|assistant\|>", "", self.show(lacking)).strip()
        only_ours = self.show(extra).strip()
        if only_theirs or (only_ours and not only_ours.endswith("</think>")):
            raise Differs(f"TRL's mask lacks {only_ours!r} and has {only_theirs!r} of {self.show(ids)!r}")
        return "reasoning is learned though thinking is off" * bool(only_ours)


def compare(dry_run: DryRuns, work: Path, seed: int) -> Outcome:
    draw = random.Random(seed)
    model = model_of(work, *draw.choice(TEMPLATES), draw.random() < 0.15)
    drawn = Drawn(draw, sorted(model.tokenizer.get_added_vocab()), "tool_calls" in model.tokenizer.chat_template)
    reference, last = Reference(model, drawn), len(drawn.messages) - 1
    use = draw.choice(["sft", "sft", "sft", "sft", "completion", "prompt", "pair"])
    if use == "completion" and drawn.messages[last - 1]["role"] == "assistant":
        use = "sft"
    layouts: dict[str, tuple[list[str], dict[str, Any]]] = {
        "sft": (["sft"], {"messages": drawn.stored}),
        "completion": (["sft"], {"prompt": drawn.stored[:last], "completion": drawn.stored[last:]}),
        "prompt": ([], {"messages": drawn.stored, "answer": "1"}),
        "pair": (["reward-model"], {"chosen": drawn.stored, "rejected": drawn.stored}),
    }
    command, row = layouts[use]
    turns = {"sft": reference.learned(1), "completion": reference.learned(last), "prompt": [], "pair": [last]}[use]
    faults = [reference.fault_before(max(turns, default=last)), *map(reference.fault_in, turns)]
    if command == ["sft"]:
        faults += map(reference.fault_in_asking, turns)
    expected = {"chat template": f"the template {max(faults)}"} if any(faults) else {}
    if drawn.fault:
        expected[drawn.fault] = "pictures"
    if command == ["sft"] and not turns:
        expected["no turn of the assistant's"] = "no turn to learn"

    data = work / f"{seed}.jsonl"
    data.write_text(json.dumps(row | drawn.columns))
    ours, refusal = dry_run(*command, "--model", model.folder, "--data", data)
    if refusal or expected:
        for words, name in expected.items():
            if words in refusal:
                return Outcome(seed, "refused", name)
        raise Differs(f"{model.folder.name}, {use}: expected {list(expected.values())}, and got {refusal!r}")

    departure = ""
    try:
        if command == ["sft"]:
            departure = reference.compare_turns(turns, ours["trajectories"])
        else:
            ids = reference.scored_ids() if use == "pair" else reference.ids(reference.text(last, asks=True))
            if ours["ids"] != ids:
                raise Differs(f"{ours['text']!r} against {reference.show(ids)!r}")
    except Differs as difference:
        raise Differs(f"{model.folder.name}, {use}: {difference}") from None
    departure = departure or next(
        (how for at, how in drawn.departures.items() if at <= max(turns, default=last - 1)), ""
    )
    return Outcome(seed, "departed" if departure else "agreed", departure)


def outcome_of(dry_run: DryRuns, work: Path, seed: int) -> Outcome:
    try:
        return compare(dry_run, work, seed)
    except Differs as difference:
        return Outcome(seed, "failed", str(difference))


def check(launch: Path, work: Path, seeds: range) -> Iterator[Outcome]:
    # Stagger's date stands still.
    transformers.utils.chat_template_utils.datetime = SimpleNamespace(now=lambda: datetime.datetime(2024, 7, 26))
    dry_run = DryRuns(launch)
    with dry_run.process:
        yield from (outcome_of(dry_run, work, seed) for seed in seeds)
