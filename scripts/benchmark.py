"""Times Stagger beside its peers and beside this machine's limits, on the CPU. Prints a line of JSON for each figure.

`train` needs GSM8K's training set, or any JSONL file of `question` and `answer`.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peers
from runner import decode_rate, launch, records, write_prompts

WORKLOAD = "--device cpu --prompts-per-step 4 --max-new-tokens 128 --lr 1e-6 --checkpoint-every 0 --json"
NO_SKIPPING = "--set learner.skip_zero_advantage=false"
PROMPT_TOKENS, NEW_TOKENS = 90, 128


def show(name: str, **figures: float) -> None:
    print(json.dumps({"name": name} | {key: float(f"{value:.4g}") for key, value in figures.items()}), flush=True)


@dataclass
class Bench:
    model: Path
    data: Path
    steps: int
    scratch: Path

    def parameters(self) -> float:
        return float(launch("plan --json", model=self.model).rows()[0]["parameters"])

    def run(self, flags: str, **values: object) -> tuple[dict[str, float], Path]:
        out = self.scratch / "run"
        shutil.rmtree(out, ignore_errors=True)
        result = launch(flags, out=out, **values)
        return {"tokens_per_s": result.rows()[0]["tokens_per_s"], "peak_gb": result.peak_gb}, out

    def workload(self, flags: str) -> tuple[dict[str, float], Path]:
        return self.run(f"{WORKLOAD} {flags}", model=self.model, data=self.data, steps=self.steps)

    def train(self) -> None:
        limit, has_bf16 = peers.limits(), launch("doctor --device cpu --json").rows()[0]["cpu_has_bf16"]
        theirs = peers.trl(self.model, self.data, self.steps, "bf16" if has_bf16 else "fp32")
        show("TRL", **theirs)
        for name, flags in [
            ("one process, no sample skipped", f"--single-node --staleness 0 {NO_SKIPPING}"),
            ("one process, defaults", "--single-node"),
            ("4 servers and 2 learners, defaults", "--rollouts 4 --learners 2"),
        ]:
            ours, out = self.workload(flags)
            steps = records(out / "metrics.jsonl")
            sampled, computed = (sum(step[key] for step in steps) for key in ("completion_tokens", "computed_tokens"))
            # Two operations for each parameter and token in sampling, and six in training.
            most = limit["flop_per_s"] / (self.parameters() * (2 + 6 * computed / sampled))
            show(name, **ours, times_trl=ours["tokens_per_s"] / theirs["tokens_per_s"], limit=most)

    def decode(self) -> None:
        limit, parameters = peers.limits(), self.parameters()
        theirs = peers.llama_cpp(self.model, [8, 32], PROMPT_TOKENS, NEW_TOKENS, self.scratch)
        # With no stop token, every sequence runs to its end, as llama.cpp's do.
        endless = self.scratch / "endless"
        endless.mkdir()
        for name in ("model.safetensors", "tokenizer.json"):
            (endless / name).symlink_to(self.model / name)
        config = json.loads((self.model / "config.json").read_text())
        (endless / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))
        for count, peer in theirs.items():
            data = write_prompts(self.scratch / "prompts.jsonl", [" one" * PROMPT_TOKENS] * count)
            result = launch("generate --device cpu --json", model=endless, data=data, max_new_tokens=NEW_TOKENS + 1)
            assert {len(row["prompt_ids"]) for row in result.rows()} == {PROMPT_TOKENS}
            most = min(limit["flop_per_s"], count * limit["bytes_per_s"]) / (2 * parameters)
            ours = decode_rate(result)
            show(f"decode {count}", tokens_per_s=ours, llama_cpp=peer, limit=most, peak_gb=result.peak_gb)

    def sync(self) -> None:
        # On sums, nearly every step has a gradient. A step without one would flatter the deltas.
        figures, out = self.run(f"{WORKLOAD} --precision bf16 --max-new-tokens 16 --steps 20", model=self.model)
        steps = records(out / "metrics.jsonl")
        shares = [step["sync_bytes"] / (2 * self.parameters()) for step in steps[2:] if step["sync_bytes"]]
        swaps = sum(span.get("swap_s", 0.0) for span in records(out / "timeline.jsonl"))
        show("sync", first=shares[0], mean=sum(shares) / len(shares), paused=swaps / steps[-1]["time_s"], **figures)

    def scale(self) -> None:
        """With the built-in model, whose own memory hides nothing."""
        tiny = f"--single-node --device cpu --checkpoint-every 0 --json {NO_SKIPPING}"
        for batch in (320, 3200):
            show(f"batch {batch}", **self.run(tiny, steps=5, prompts_per_step=batch)[0])
        for rows in (100_000, 1_000_000):
            data = write_prompts(self.scratch / "rows.jsonl", [f"{row % 97}+{row % 89}=" for row in range(rows)])
            start = time.perf_counter()
            self.run(tiny, steps=2, data=data)
            show(f"{rows} rows", seconds=time.perf_counter() - start)
        for steps in (500, 5000):
            show(f"{steps} steps", **self.run(tiny, steps=steps)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["train", "decode", "sync", "scale"])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    arguments: Any = parser.parse_args()
    if arguments.data is None and "train" in arguments.parts:
        parser.error("train needs --data")
    from huggingface_hub import snapshot_download

    model = arguments.model
    if not Path(model).is_dir():
        model = snapshot_download(
            model, allow_patterns=["*.json", "*.jinja", "model.safetensors"], ignore_patterns="*/*"
        )
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(model).resolve(), arguments.data, arguments.steps, Path(scratch))
        for part in arguments.parts:
            print(f"benchmark: {part}", file=sys.stderr)
            getattr(bench, part)()


if __name__ == "__main__":
    main()
