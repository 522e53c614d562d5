"""Compares the ids and the trained tokens of `launch sft` with transformers and TRL, on real chat templates.

The templates are those that the installed TRL keeps, and the Hub's own for SmolLM2 and SmolLM3. TRL trains on a marked
variant of each, which is compared too. scripts/template-check runs this.
"""

import datetime
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tokenizers
import transformers
import trl

from support.runner import LAUNCH

BYTE_LEVEL, SENTENCEPIECE = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
# Each template's name in TRL, its stop token, and the model whose tokenizer stands in for its own.
TEMPLATES = [
    ("qwen2_5", "<|im_end|>", BYTE_LEVEL),
    ("qwen3", "<|im_end|>", BYTE_LEVEL),
    ("qwen3_coder", "<|im_end|>", BYTE_LEVEL),
    ("llama3", "<|eot_id|>", SMOLLM3),
    ("llama3_1", "<|eot_id|>", SMOLLM3),
    ("llama3_2", "<|eot_id|>", SMOLLM3),
    ("smollm2", "<|im_end|>", BYTE_LEVEL),
    ("deepseek_r1_distill", "<｜end▁of▁sentence｜>", BYTE_LEVEL),  # noqa: RUF001
    ("mistral", "</s>", SENTENCEPIECE),
]
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "If < 3 m & it's calm, é"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": PARAMETERS}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Avon", "margin": 1e-05}}}


def chat(*contents: str) -> list[dict[str, Any]]:
    return [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(contents)]


ROWS: dict[str, dict[str, Any]] = {
    "ten turns": {"messages": chat(*(f"Turn {number}: é <b>" for number in range(20)))},
    "system": {"messages": [{"role": "system", "content": "Be brief."}, *chat("Sky?", " Blue.\n")]},
    "inline reasoning": {"messages": chat("2+3?", "<think>\ncount on\n</think>\n\n5")},
    "reasoning field": {"messages": [*chat("2+3?"), {"role": "assistant", "content": "5", "reasoning_content": "on"}]},
    "no thinking": {"messages": chat("2+3?", "5"), "chat_template_kwargs": {"enable_thinking": False}},
    "two, no thinking": {
        "messages": chat("2+3?", "5", "And 1?", "6"),
        "chat_template_kwargs": {"enable_thinking": False},
    },
    "tools": {
        "tools": TOOLS,
        "messages": [
            *chat("Tide?"),
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "low"},
            {"role": "assistant", "content": "Low."},
        ],
    },
}


def make_model(folder: Path, donor: str, stop: str, template: str) -> Any:
    """A model of one narrow block, since only its tokenizer is used."""
    backend = tokenizers.Tokenizer.from_pretrained(donor)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=stop, bos_token="<s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return tokenizer


def apply(tokenizer: Any, template: str, row: dict[str, Any]) -> tuple[list[int], list[int]]:
    """The ids, and the places of those that the template marks."""
    variables = row.get("chat_template_kwargs", {})
    is_marked = "endgeneration" in template
    found = tokenizer.apply_chat_template(
        row["messages"], row.get("tools"), chat_template=template, return_assistant_tokens_mask=is_marked, **variables
    )
    return found["input_ids"], [at for at, marked in enumerate(found.get("assistant_masks", [])) if marked]


def compare(folder: Path, tokenizer: Any, marked: str, row: dict[str, Any]) -> str:
    (folder / "row.jsonl").write_text(json.dumps(row))
    command = [LAUNCH, "sft", "--model", str(folder), "--data", str(folder / "row.jsonl"), "--dry-run", "--json"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    try:
        whole, _ = apply(tokenizer, tokenizer.chat_template, row)
    except Exception:
        return "both refuse" if ended.returncode == 2 else "DIFFERS: transformers refuses it"
    if ended.returncode:
        lacks_call = "tools" in row and "Avon" not in tokenizer.decode(whole)
        return "refused, as the template drops the call" if lacks_call else f"DIFFERS: {ended.stderr.strip()}"
    *earlier, ours = json.loads(ended.stdout)["first_prompt"]["trajectories"]
    if earlier:
        # The whole text lacks some of what came before an earlier turn, so each must be its own conversation's end.
        cuts = [{**row, "messages": row["messages"][: 2 * turn + 2]} for turn in range(len(earlier) + 1)]
        wholes = [apply(tokenizer, tokenizer.chat_template, cut)[0] for cut in cuts]
        same = all(one["ids"] == ids[: len(one["ids"])] for one, ids in zip([*earlier, ours], wholes, strict=True))
        return "as transformers, a turn at a time" if same else "DIFFERS: in an earlier turn"
    trained = [at for start, end in ours["trained"] for at in range(start, end)]
    ids, mask = apply(tokenizer, marked, row)
    if (ours["ids"], trained) == (ids[: len(ours["ids"])], mask):
        return "as TRL"
    if ours["ids"] == ids[: len(ours["ids"])] and set(trained) < set(mask):
        if not tokenizer.decode([ids[at] for at in mask if at not in trained]).strip():
            return "as TRL, less the line break after each stop token"
    elif ids != whole and ours["ids"] == whole[: len(ours["ids"])]:
        return "as transformers; TRL's variant writes another text"
    return f"DIFFERS: {tokenizer.decode(ours['ids'])!r} {trained} against {tokenizer.decode(ids)!r} {mask}"


def main() -> None:
    kept = Path(trl.__file__).parent / "chat_templates"
    transformers.logging.disable_progress_bar()
    # Stagger's date stands still.
    transformers.utils.chat_template_utils.datetime = SimpleNamespace(now=lambda: datetime.datetime(2024, 7, 26))
    own = transformers.AutoTokenizer.from_pretrained(SMOLLM3).chat_template
    cases = [("smollm3", own, own, "<|im_end|>", SMOLLM3)]
    for name, stop, donor in TEMPLATES:
        plain, marked = ((kept / f"{name}{variant}.jinja").read_text() for variant in ["", "_training"])
        cases += [(name, plain, marked, stop, donor), (f"{name}, marked", marked, marked, stop, donor)]
    differences = 0
    for name, template, marked, stop, donor in cases:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = make_model(Path(folder), donor, stop, template)
            for kind, row in ROWS.items():
                verdict = compare(Path(folder), tokenizer, marked, row)
                differences += verdict.startswith("DIFFERS")
                print(f"{name:28} {kind:17} {verdict}", flush=True)
    sys.exit(differences > 0)


if __name__ == "__main__":
    main()
