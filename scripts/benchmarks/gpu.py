"""The workloads for a GPU, on random weights in the shapes of Qwen2.5. They need transformers, and no network."""

import json
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean

from support.runner import FIXTURES, Figures, decode_rate, launch, records, run, write_prompts

FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    # For a rehearsal on a CPU.
    "sliver": dict(zip(FIELDS, (2, 128, 192, 4, 2), strict=True), vocab_size=2048),
    "1.5b": dict(zip(FIELDS, (28, 1536, 8960, 12, 2), strict=True), vocab_size=151936),
    "7b": dict(zip(FIELDS, (28, 3584, 18944, 28, 4), strict=True), vocab_size=152064),
}
# 96 tokens.
PROMPT = "12 + 34 " * 12
# Any reward that varies will do. With none, the gradients would be zeros, which a GPU multiplies faster.
REWARD = "def reward(completion_ids, **_):\n    return [float(sum(ids) % 2) for ids in completion_ids]\n"


@dataclass
class Workloads:
    shape: str
    device: str
    scratch: Path

    def model(self, mean_length: int | None = None) -> Path:
        """Its completions never stop or, given a mean length, stop at random."""
        folder = self.scratch / self.shape
        if not folder.exists():
            # In a process of its own, which gives the GPU's memory back.
            run([sys.executable, __file__, self.shape, self.device, folder])
        count = SHAPES[self.shape]["vocab_size"] // mean_length if mean_length else 0
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(count))}))
        return folder

    def common(self, prompts: int, new: int, mean_length: int | None = None) -> dict[str, object]:
        data = write_prompts(self.scratch / "prompts.jsonl", [PROMPT] * prompts)
        model = self.model(mean_length)
        return {"model": model, "data": data, "max_new_tokens": new, "device": self.device, "precision": "bf16"}

    def decode(self, sequences: int, new: int, flags: str = "", mean_length: int | None = None) -> Figures:
        result = launch(f"generate --json {flags}", **self.common(sequences, new, mean_length))
        lengths = [len(row["completion_ids"]) for row in result.rows()]
        steps = int(re.findall(r"in (\d+) steps", result.stderr)[-1])
        # If all start together and none is paused, the longest takes part in every step.
        return {"tokens_per_s": decode_rate(result), "length": mean(lengths), "all_at_once": steps == max(lengths) - 1}

    def step(self, prompts: int, new: int, flags: str = "--single-node --staleness 0", steps: int = 3) -> Figures:
        out, reward = self.scratch / "timed", self.scratch / "reward.py"
        shutil.rmtree(out, ignore_errors=True)
        reward.write_text(REWARD)
        flags += f" --steps {steps} --checkpoint-every 0 --json --set learner.skip_zero_advantage=false"
        values = self.common(prompts, new) | {"prompts_per_step": prompts, "reward": f"python:{reward}:reward"}
        result = launch(flags, out=out, **values)
        spans, last = records(out / "timeline.jsonl"), records(out / "metrics.jsonl")[-1]
        return {
            "tokens_per_s": result.rows()[0]["tokens_per_s"],
            "learner_s": [span["end_s"] - span["start_s"] for span in spans if span["role"] == "learner"][-1],
            **{key: sum(span.get(key, 0.0) for span in spans) / steps for key in ("decode_s", "prefill_s", "swap_s")},
            **{key: last[key] for key in ("logprob_gap_mean", "learner_peak_share", "sampler_bandwidth_share")},
            "tuning": re.findall(r"(?:learning|sampling) with (.*)", result.stderr),
        }


def measure(work: Workloads) -> None:
    """With default settings. The sliver is a rehearsal."""
    prompts, new = (2, 8) if work.shape == "sliver" else (32, 512)
    timed: dict[str, Callable[[], Figures]] = {
        **{f"decode {count}": partial(work.decode, count, new) for count in (8, 64, 256)},
        "decode 256 with a long tail": partial(work.decode, 256, 8 * new, mean_length=new),
        "decode 256, portable": partial(work.decode, 256, new, "--kernels portable"),
    }
    if work.shape != "7b":
        timed |= {
            "step": partial(work.step, prompts, new),
            "step, deterministic": partial(work.step, prompts, new, "--single-node --staleness 0 --deterministic"),
            "step, portable": partial(work.step, prompts, new, "--single-node --staleness 0 --kernels portable"),
            "step with long sequences": partial(work.step, prompts // 2, 8 * new, steps=2),
            "steps in two processes at k = 1": partial(work.step, prompts, new, "--staleness 1", steps=10),
        }
    for name, figures in timed.items():
        print(json.dumps({"name": name, "shape": work.shape, **figures()}), flush=True)


def make_model(shape: str, device: str, folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, Qwen2Config

    config = Qwen2Config(**SHAPES[shape], tie_word_embeddings=shape != "7b")
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    shutil.copy(FIXTURES / "qwen2/tokenizer.json", folder)


if __name__ == "__main__":
    make_model(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
