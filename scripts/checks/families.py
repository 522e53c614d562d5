"""Checks the families of models against transformers and PEFT themselves.

With no arguments, each small model in the tests' fixtures is trained, whole and with LoRA. transformers must load the
export and PEFT the adapter, and both must give Stagger's greedy tokens. With Hub ids or folders, each of those models
must give transformers' greedy text, and take RL steps with its sampler and its learner in agreement.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from support.runner import FIXTURES, launch, records, write_prompts

QUESTIONS = [
    "What is the capital of Australia, and why was it chosen?",
    "Write a Python function that reverses a list.",
]
# Any reward will do that seldom ties within a group, since a tie has no gradient.
REWARD = "def score(completion_ids, **_):\n    return [sum(ids) % 97 for ids in completion_ids]\n"
RL = "--single-node --staleness 0 --steps 2 --group-size 4 --checkpoint-every 0 --set learner.skip_zero_advantage=false"


def load(model: Path | str, base: Path | None = None) -> Any:
    config = transformers.AutoConfig.from_pretrained(base or model)
    options = {"dtype": torch.float32, "experts_implementation": "eager", "output_loading_info": True}
    loaded, info = getattr(transformers, config.architectures[0]).from_pretrained(base or model, **options)
    assert not info["missing_keys"] and not info["unexpected_keys"], info
    return peft.PeftModel.from_pretrained(loaded, model) if base else loaded


def generate(model: Path | str, data: Path, tokens: int) -> list[Any]:
    return launch(
        "generate --temperature 0 --precision fp32 --json", model=model, data=data, max_new_tokens=tokens
    ).rows()


def largest_gap(theirs: Any, rows: list[Any]) -> float:
    """Between the two log-probabilities of any token. Each must be the likeliest for both."""
    gaps = []
    for row in rows:
        prompt, ours = row["prompt_ids"], row["completion_ids"]
        with torch.no_grad():
            logits = theirs(torch.tensor([prompt + ours]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        best = logits.log_softmax(-1).max(-1)
        assert best.indices.tolist() == ours, (best.indices.tolist(), ours)
        gaps.append(float((best.values - torch.tensor(row["logprobs"])).abs().max()))
    assert max(gaps) < 2e-3, gaps
    return max(gaps)


def train(model: Path | str, data: Path, flags: str, scratch: Path) -> Path:
    (scratch / "reward.py").write_text(REWARD)
    out = Path(tempfile.mkdtemp(dir=scratch))
    launch(f"{RL} {flags}", model=model, data=data, reward=f"python:{scratch}/reward.py:score", out=out)
    steps = records(out / "metrics.jsonl")
    assert all(step["grad_norm"] > 0 for step in steps), steps
    return out


def check_small(fixture: Path, scratch: Path) -> dict[str, float]:
    base, data = scratch / "base", write_prompts(scratch / "rows.jsonl", ["xy", "xyz" * 30])
    shutil.copytree(fixture, base)
    for file in (FIXTURES / "qwen2").glob("tokenizer*"):
        shutil.copy(file, base)
    whole, adapted = (train(base, data, f"--lr 0.01 {flags}", scratch) for flags in ("", "--lora-rank 2"))
    before, after = generate(base, data, 12), generate(adapted / "adapter", data, 12)
    assert before != after, "the adapter changed nothing"
    return {
        "whole": largest_gap(load(whole / "model"), generate(whole / "model", data, 12)),
        "merged": largest_gap(load(adapted / "model"), generate(adapted / "model", data, 12)),
        "adapter": largest_gap(load(adapted / "adapter", base), after),
    }


def check_real(model: str, scratch: Path) -> dict[str, Any]:
    data = scratch / "rows.jsonl"
    data.write_text("".join(json.dumps({"question": question}) + "\n" for question in QUESTIONS))
    rows = generate(model, data, 32)
    gap = largest_gap(load(model), rows)
    # At temperature 1, a model that thinks aloud opens all its samples alike.
    flags = "--lora-rank 8 --prompts-per-step 1 --max-new-tokens 16 --temperature 2"
    steps = records(train(model, data, flags, scratch) / "metrics.jsonl")
    assert all(step["logprob_gap_mean"] < 0.05 for step in steps), steps
    figures = {name: [step[name] for step in steps] for name in ("logprob_gap_mean", "expert_flip_share")}
    return {"text": rows[0]["text"], "gap": gap, **figures}


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for model in sys.argv[1:] or sorted(map(str, (FIXTURES / "families").iterdir())):
        with tempfile.TemporaryDirectory() as scratch:
            found = check_real(model, Path(scratch)) if sys.argv[1:] else check_small(Path(model), Path(scratch))
        print(json.dumps({"model": Path(model).name, **found}), flush=True)


if __name__ == "__main__":
    main()
